"""Every public operation, sorted by its worst gap: `python -m benchmarks.surface [--no-peer] [word of a name ...]`.

Each operation runs in one process for each dtype, and JAX's caches are emptied between its measurements. A gap is a
figure over its limit: 100 microseconds for a warm eager call on one point; 1 s cold, or 3 s for a fit; 15 times the
time for ten times the work; and a peer's time.
"""

import subprocess
import sys
import time
import warnings

from benchmarks.harness import Timing, header, measure, number, row, run_alone, time_calls
from benchmarks.operations import OPERATIONS

_QUADRATIC = {"sinkhorn_divergence": 100, "monge_gap": 100, "gp sample": 1000, "smolyak": 30}  # work at ten times n


def timings(name, x64):
    """By size and by whether the call is under `jit`."""
    import jax

    jax.config.update("jax_enable_x64", x64)
    import tmjax as tm

    warnings.simplefilter("ignore")  # The slow optimisers are cut short.
    operation, found = OPERATIONS[name], {}
    traceable = operation.kind in ("point", "fit")
    cases = [("small", False), ("small", True), ("tenth", False), ("large", False)]
    for size, compiled in cases if x64 else [("small", False), ("large", traceable)]:
        if traceable or not compiled:
            n = operation.large // 10 if size == "tenth" else getattr(operation, size)
            function, *args = operation.prepare(tm, n)
            function, args = jax.jit(function) if compiled else function, jax.device_put(args)
            jax.clear_caches()
            times = time_calls(lambda f=function, args=args: f(*args), 200, 0.3)[0]
            found[size, compiled] = Timing.of(times, None)
    return found


def peer_call(name):
    return OPERATIONS[name].peer[1](OPERATIONS[name].large // 100)


def own_call(name):
    import jax

    import tmjax as tm

    function, *args = OPERATIONS[name].prepare(tm, OPERATIONS[name].large // 100)
    args = jax.device_put(args)
    return lambda: function(*args)


def survey(name, with_peer):
    """The worst gap of an operation, and its row."""
    operation, wide, narrow = OPERATIONS[name], run_alone(timings, name, True), run_alone(timings, name, False)
    small, large, jitted = wide["small", False], wide["large", False], wide.get(("small", True))
    growth = large.warm / wide["tenth", False].warm
    gaps = {"growth": growth / (1.5 * _QUADRATIC.get(name, 10))}
    if operation.kind != "search":
        gaps["cold"] = small.cold / (3 if operation.kind == "fit" else 1)
    if operation.kind == "point":
        gaps["one point"] = small.warm / 1e-4
    against = ""
    if with_peer and operation.peer:
        ours, theirs = (measure(call, name, seconds=0.5, limit=10) for call in (own_call, peer_call))
        gaps["peer"] = ours.warm / (theirs.warm if theirs else 10)
        against = f"{'' if theirs else 'over '}{number(1 / gaps['peer'])} x {operation.peer[0]}"
    worst = max(gaps, key=gaps.get)
    pair = lambda *values: " / ".join("-" if value is None else number(value) for value in values)
    big = next(timing for (size, _), timing in narrow.items() if size == "large")
    return gaps[worst], (
        name,
        f"{operation.small:,} / {operation.large:,}",
        pair(small.cold, jitted and jitted.cold, narrow["small", False].cold),
        pair(1e3 * small.warm, jitted and 1e3 * jitted.warm, 1e3 * narrow["small", False].warm),
        pair(1e3 * large.warm, 1e3 * big.warm),
        growth,
        large.peak,
        against,
        f"{worst} {gaps[worst]:.1f}" if gaps[worst] > 1 else "",
    )


def import_seconds(module):
    def once():
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import {module}"], check=True)
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def main(words, with_peer):
    print(f"import tmjax: {import_seconds('tmjax'):.2f} s, of which JAX {import_seconds('jax'):.2f} s")
    found = []
    for name in OPERATIONS:
        if not words or any(word in name for word in words):
            found.append(survey(name, with_peer))
            print(*found[-1][1], sep=" | ", file=sys.stderr, flush=True)
    ways = "eager / jit / float32"
    header(
        *("operation", "small / large", f"small, cold s: {ways}", f"small, warm ms: {ways}"),
        *("large, warm ms: eager / float32 jit", "growth", "peak, MB", "speed against a peer", "worst gap"),
    )
    for _, cells in sorted(found, reverse=True):
        row(*cells)


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--no-peer"], "--no-peer" not in sys.argv)
