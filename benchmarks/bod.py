"""The BOD fit of TransportMaps' tutorial, in both libraries: `python -m benchmarks.bod`.

TransportMaps 3.2.0 centres its penalty on the identity, so the two are compared on that objective as well.
"""

from pathlib import Path

from benchmarks import peer_transportmaps as peer
from benchmarks.harness import header, measure, row, verdict

DESCRIPTOR = Path(__file__).parents[1] / "notebooks" / "descriptors" / "bod.xml"


def fit(centred):
    import tmjax as tm

    def call():
        T = tm.load_xml(DESCRIPTOR)
        penalty = (
            {"penalty": lambda S: 0.01 * ((S.coefficients - T.coefficients) ** 2).sum()} if centred else {"l2": 0.01}
        )
        return tm.fit_density(
            T, tm.examples.bod_joint(2), tm.quadrature.gauss_hermite(4, 8), standardize=False, **penalty
        )

    return call, lambda result: result.loss


def main():
    import tmjax as tm

    header("library", "penalty centre", "minimum", "warm, s", "cold, s", "target: 0.6 s and 5 s")
    for centred in (False, True):
        ours = measure(fit, centred)
        met = verdict(ours.warm <= 0.6 and ours.cold <= 5)
        row("tmjax", "identity" if centred else "zero", f"{ours.answer:.6f}", ours.warm, ours.cold, met)
    for name, derivatives in (("BFGS", 1), ("Newton-CG", 2)):
        theirs = measure(peer.fit_bod, tm.load_xml(DESCRIPTOR).terms, derivatives, repeats=0)
        row(f"TransportMaps, {name}", "identity", f"{theirs.answer:.6f}", "", theirs.cold, "")


if __name__ == "__main__":
    main()
