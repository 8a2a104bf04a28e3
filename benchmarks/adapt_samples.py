"""adapt_samples beside flowjax's masked autoregressive flow: `python -m benchmarks.adapt_samples [--tiny]`.

Both run in float32 with their defaults, which for the flow include early stopping. Times are cold, each in a new
process. The flow gets standardised columns, and the log-likelihoods of tables are in those units.
"""

import sys

import numpy as np

from benchmarks.chain import chain
from benchmarks.harness import header, measure, row, verdict

TABLES = ("wine", "diabetes", "breast_cancer", "iris")


def table(name):
    """Four fifths of one of scikit-learn's tables to train on, and the rest."""
    from sklearn import datasets

    rows = np.random.default_rng(0).permutation(getattr(datasets, f"load_{name}")().data)
    return np.split(rows, [len(rows) * 4 // 5])


def ours(train, test):
    import jax

    import tmjax as tm

    key = jax.random.key(0)
    return lambda: tm.adapt_samples(key, train, progress=False), lambda fit: fit.distribution.log_prob(test)


def flow(train, test):
    import jax
    from flowjax.distributions import Normal
    from flowjax.flows import masked_autoregressive_flow
    from flowjax.train import fit_to_data

    first, second = jax.random.split(jax.random.key(0))
    mean, deviation = train.mean(axis=0), train.std(axis=0)

    def call():
        start = masked_autoregressive_flow(first, base_dist=Normal(jax.numpy.zeros(train.shape[1])))
        return fit_to_data(second, start, (train - mean) / deviation, show_progress=False)[0]

    return call, lambda fitted: fitted.log_prob((test - mean) / deviation) - np.log(deviation).sum()


def cold(setup, train, test):
    return measure(setup, train, test, x64=False, repeats=0)


def main(tiny=False):
    header("chain: dim, points", "KL", "cold, s", "flow's KL", "flow's cold, s", "target", "")
    for dim, n, most in [(3, 200, 0.25)] if tiny else [(10, 1000, 0.25), (10, 10_000, 0.05)]:
        train, (test, truth) = chain(0, n, dim)[0], chain(1, 20_000, dim)
        a, b = cold(ours, train, test), cold(flow, train, test)
        kl, flow_kl = (float(np.mean(truth - timing.answer)) for timing in (a, b))
        met = verdict(kl <= most and a.cold <= b.cold)
        row(f"{dim}, {n:,}", kl, a.cold, flow_kl, b.cold, f"KL {most}, in the flow's time", met)
    dim, n = (4, 200) if tiny else (100, 10_000)
    test, truth = chain(1, 20_000, dim)
    a = cold(ours, chain(0, n, dim)[0], test)
    row(f"{dim}, {n:,}", float(np.mean(truth - a.answer)), a.cold, "", "", "60 s", verdict(a.cold <= 60))

    header("table", "held-out log-likelihood", "worst row", "cold, s", "flow's", "worst row", "cold, s", "no worse")
    for name in TABLES[-1:] if tiny else TABLES:
        train, test = table(name)
        a, b = cold(ours, train, test), cold(flow, train, test)
        units = np.log(train.std(axis=0)).sum()
        cells = [float(v) for t in (a, b) for v in (t.answer.mean() + units, t.answer.min() + units, t.cold)]
        row(name, *cells, verdict(np.isfinite(a.answer).all() and a.answer.mean() >= b.answer.mean()))


if __name__ == "__main__":
    main("--tiny" in sys.argv)
