"""One entropic solve and its gradient in x, beside OTT-JAX and POT: `python -m benchmarks.sinkhorn [POINTS ...]`.

All run in float32 to an L1 marginal error of 1e-3, on squared Euclidean costs. Each peer runs on the kernel matrix and
in logarithms, and the faster mode with the right answer counts. POT's gradient is formed from its plan.
"""

import itertools
import sys
import warnings

import numpy as np

from benchmarks.harness import header, measure, number, row, verdict

TOL = 1e-3
PEER_LIMIT, PEER_COMPILATION = 8, 3  # seconds: a first call cut off at the one gives a lower bound, less the other
RELATIVE_EPSILONS = (0.05, 0.005)


def clouds(n, dim, relative):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(n, dim)), 0.5 + 3 * (rng.random((n, dim)) - 0.5)
    mean_cost = x.var(0).sum() + y.var(0).sum() + ((x.mean(0) - y.mean(0)) ** 2).sum()
    return x.astype(np.float32), y.astype(np.float32), float(relative * mean_cost)


def flat(result):
    return np.concatenate(result, axis=None)


def ours(*case):
    import jax

    import tmjax as tm

    x, y, epsilon = jax.device_put(clouds(*case))
    both = jax.jit(jax.value_and_grad(lambda x, y: tm.ot.sinkhorn(x, y, epsilon=epsilon, tol=TOL).value))
    return lambda: both(x, y), flat


def ott(logarithms, *case):
    import jax
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers import linear

    x, y, epsilon = jax.device_put(clouds(*case))
    solve = lambda x, y: linear.solve(
        PointCloud(x, y, epsilon=epsilon), lse_mode=logarithms, threshold=TOL, max_iterations=20_000
    )
    both = jax.jit(jax.value_and_grad(lambda x, y: solve(x, y).reg_ot_cost))
    return lambda: both(x, y), flat


def pot(logarithms, *case):
    import ot

    warnings.simplefilter("ignore")
    x, y, epsilon = clouds(*case)
    a = np.full(len(x), 1 / len(x), np.float32)

    def both():
        # POT measures the error in the 2-norm, which is about the L1 error over the root of n.
        options = {
            "method": "sinkhorn_log" if logarithms else "sinkhorn",
            "stopThr": TOL / len(x) ** 0.5,
            "numItermax": 20_000,
        }
        plan, log = ot.sinkhorn(a, a, ot.dist(x, y), epsilon, log=True, **options)
        potentials = log["log_u"] + log["log_v"] if logarithms else np.log(log["u"]) + np.log(log["v"])
        return epsilon * (potentials.mean() + 2 * np.log(len(x))), 2 * (a[:, None] * x - plan @ y)

    return both, flat


def gradient_of_divergence(n):
    import jax

    import tmjax as tm

    x, y, _ = clouds(n, 2, 1)
    return lambda: jax.value_and_grad(tm.sinkhorn_divergence)(x, y)


def ratio(mine, peer, case, modes=(False, True)):
    """How many times slower a peer is, and whether that is only a lower bound."""
    times = []
    for logarithms in modes:
        theirs = measure(peer, logarithms, *case, x64=False, seconds=0.5, limit=PEER_LIMIT)
        if theirs is None:
            times.append((PEER_LIMIT - PEER_COMPILATION, True))
            continue
        error = np.abs(theirs.answer - mine.answer)
        if error[0] < 1e-3 * mine.answer[0] and error[1:].sum() < 0.02 * np.abs(mine.answer[1:]).sum():
            times.append((theirs.warm, False))
    assert times, f"{peer.__name__} disagrees at {case}"
    return min(times)[0] / mine.warm, min(times)[1]


def main(sizes):
    header("points, dim, epsilon / mean cost", "warm, ms", "cold, s", "x OTT", "x POT", "target: faster")
    for case in itertools.product(sizes, (2, 50), RELATIVE_EPSILONS):
        mine = measure(ours, *case, x64=False, seconds=1)
        ratios = [ratio(mine, peer, case) for peer in (ott, pot)]
        cells = ("over " * bound + number(value) for value, bound in ratios)
        row("{:,}, {}, {}".format(*case), 1e3 * mine.warm, mine.cold, *cells, verdict(min(ratios)[0] > 1))

    large = measure(gradient_of_divergence, 20_000, x64=False, repeats=0)
    print(f"\nThe divergence and its gradient at 20,000 points: {number(large.cold)} s cold,", end=" ")
    print(f"and a peak of {number(large.peak)} MB, against 1 GB: {verdict(large.peak < 1000)}")


if __name__ == "__main__":
    main([int(n) for n in sys.argv[1:]] or [100, 1000, 10_000])
