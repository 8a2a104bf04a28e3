"""Batches of fits, a streamed fit, and the compilation cache: `python -m benchmarks.batches [--no-peer]`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import ndtr

from benchmarks import peer_transportmaps as peer
from benchmarks.chain import chain
from benchmarks.harness import header, measure, row, verdict

PEER_MEMBERS = 10


def observations(n):
    """`n` data sets of five days from the BOD model's prior."""
    rng = np.random.default_rng(0)
    quantiles, noise = np.split(rng.normal(size=(n, 7)), [2], axis=1)
    limit, rate = 0.4 + 0.8 * ndtr(quantiles[:, :1]), 0.01 + 0.3 * ndtr(quantiles[:, 1:])
    return limit * (1 - np.exp(-rate * np.arange(1, 6))) + 1e-3**0.5 * noise


def posteriors(n, route):
    import jax

    import tmjax as tm

    T, rule, data = tm.triangular_map(2, 3), tm.quadrature.gauss_hermite(2, 10), observations(n)
    one = lambda y: tm.fit_density(T, tm.examples.bod_posterior(y), rule)
    vectorised = jax.jit(jax.vmap(one))

    def answer(fits):
        single = np.array([one(y).loss for y in data[:PEER_MEMBERS]])
        return np.mean(fits.converged), np.abs(np.asarray(fits.loss)[:PEER_MEMBERS] - single).max(), single

    return lambda: tm.fit_many(one, data, progress=False) if route == "fit_many" else vectorised(data), answer


def streamed(path, degree):
    import tmjax as tm

    rows, (test, log_density) = np.load(path, mmap_mode="r"), chain(1, 20_000, 10)
    call = lambda: tm.fit_samples(tm.triangular_map(10, degree), rows, progress=False)
    return call, lambda fit: (bool(fit.converged), np.mean(log_density - fit.distribution.log_prob(test)))


def first_fit(work, cache):
    import jax

    if cache:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    import tmjax as tm

    if work == "fit_samples":
        x = chain(0, 10_000, 5)[0]
        return lambda: tm.fit_samples(tm.triangular_map(5, 3), x)
    target = tm.examples.bod_posterior(observations(1)[0])
    return lambda: tm.fit_density(tm.triangular_map(2, 3), target, tm.quadrature.gauss_hermite(2, 10))


def main(with_peer):
    import jax

    n, target = (1000, 5) if jax.default_backend() == "cpu" else (10_000, 1)
    header("route", "fits", "warm, s", "cold, s", "peak, MB", "converged", "loss less a single fit's", f"{target} s")
    for route in ("fit_many", "jit of vmap"):
        ours = measure(posteriors, n, route, repeats=3)
        share, difference, losses = ours.answer
        row(
            route, n, ours.warm, ours.cold, ours.peak, f"{share:.1%}", f"{difference:.1g}", verdict(ours.warm <= target)
        )
    if with_peer:
        theirs = measure(peer.fit_posteriors, observations(PEER_MEMBERS), repeats=1)
        excess = f"{np.median(theirs.answer - losses):.1g}"
        row("TransportMaps, in a loop", PEER_MEMBERS, theirs.warm, theirs.cold, theirs.peak, "", excess, "")

    with tempfile.TemporaryDirectory() as folder:
        header("first call", "no cache, s", "from the cache, s")
        for work in ("fit_samples", "fit_density"):
            times = [measure(first_fit, work, cache, repeats=0).cold for cache in (None, folder, folder)]
            row(work, times[0], times[2])

        path = Path(folder) / "rows.npy"
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10)})
            for seed in range(100):
                chain(2 + seed, 10**5, 10)[0].tofile(file)
        header("streamed rows, dim, degree", "cold, s", "peak, MB", "converged", "held-out KL", "2 GB")
        ours = measure(streamed, path, 2, repeats=0)
        row("10,000,000, 10, 2", ours.cold, ours.peak, ours.answer[0], float(ours.answer[1]), verdict(ours.peak < 2000))


if __name__ == "__main__":
    main("--no-peer" not in sys.argv)
