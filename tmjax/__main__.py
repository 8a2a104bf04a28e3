"""`python -m tmjax`: fit the BOD posterior, compare its moments with the known ones, and save a picture."""

import itertools
import time
from pathlib import Path

import jax
import numpy as np

import tmjax as tm

_DATA = [0.18, 0.32, 0.42, 0.49, 0.54]
_KNOWN = {"mean": (0.04364, 0.92651), "variance": (0.16928, 0.39952)}  # from a converged grid


def main() -> None:
    from matplotlib.figure import Figure

    jax.config.update("jax_enable_x64", True)
    target = tm.examples.bod_posterior(_DATA)
    print("Fitting a degree-5 map to the BOD posterior of five observations")
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        fit = tm.fit_density(tm.triangular_map(2, 5), target, tm.quadrature.gauss_hermite(2, 12))
        seconds.append(time.perf_counter() - start)
    print(f"{fit.status}, after {fit.steps} steps")
    print(f"time: {seconds[0]:.2f} s with compilation, then {seconds[1]:.3f} s")

    rule = tm.quadrature.gauss_hermite(2, 60)
    x, weights = np.asarray(fit.map(rule.nodes)), np.asarray(rule.weights)
    found = {"mean": weights @ x, "variance": weights @ (x - weights @ x) ** 2}
    print(f"\n{'':20}{'fitted':>9}{'known':>9}")
    for name, j in itertools.product(_KNOWN, range(2)):
        print(f"{f'{name} of theta{j + 1}':20}{found[name][j]:9.4f}{_KNOWN[name][j]:9.4f}")
    print(f"\nvariance diagnostic: {tm.variance_diagnostic(fit.map, target, rule):.4f} (0 for an exact map)")

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    tm.plot.contours(
        target, fit.distribution.sample(jax.random.key(0), 1000), labels=[r"$\theta_1$", r"$\theta_2$"], ax=left
    )
    tm.plot.contours(tm.pullback(fit.map, target), labels=["$z_1$", "$z_2$"], ax=right)
    left.set_title("The posterior, and samples from the map")
    right.set(title="Its pullback, ideally standard normal", aspect="equal")
    names = (Path(f"tmjax_bod{f'_{i}' if i else ''}.png") for i in itertools.count())
    path = next(name for name in names if not name.exists())
    figure.savefig(path, dpi=110)
    print(f"saved {path}")


if __name__ == "__main__":
    main()
