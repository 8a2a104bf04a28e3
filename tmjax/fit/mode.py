"""Finding the mode of a target that is very far away, in units that nothing is known about.

An ordinary optimiser falls into the nearest curved valley and crawls, or overshoots on a heavy tail. Here every line
search tries steps of all sizes at once, and a run of full Newton steps may leave a valley if a later one lands lower.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.core.algebra import matmul

_ROUNDS = 4
_NEWTON_STEPS = 4
_SCOUTS = 8
_ZOOMS = 24
_RAYS = 64
_LADDER = np.concatenate([[0], *(sign * 3.0 ** np.arange(-28, 29) for sign in (1, -1))])


def find_mode(energy: Callable[[Array], Array], start: Array, wanted: Array) -> tuple[Array, Array]:
    """A minimum of an energy of chunks, and its width along each axis. It does no work unless `wanted`."""
    dim = len(start)
    start = finite_start(energy, start, wanted)

    @jax.jit
    def descend(x: Array, direction: Array) -> tuple[Array, Array]:
        def zoom(_: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            return line_minimum(energy, best[0], direction)

        return jax.lax.fori_loop(0, _ZOOMS, zoom, (x, jnp.zeros((), x.dtype)))

    @jax.jit
    def newton(x: Array) -> tuple[Array, Array]:
        gradient, hessian = jax.linearize(jax.grad(lambda x: energy(x[None])[0]), x)
        matrix = jax.vmap(hessian)(jnp.eye(dim, dtype=x.dtype))
        return newton_step(gradient, matrix), jnp.abs(jnp.diagonal(matrix)) ** -0.5

    def leap(_: Array, x: Array) -> Array:
        x = descend(x, newton(x)[0])[0]
        scouts = jax.lax.scan(lambda x, _: (x + newton(x)[0], x), x, length=_SCOUTS)[1]
        return _lowest(scouts, energy)[0]

    def search(axes: Array) -> tuple[Array, Array]:
        def round(state: tuple[Array, Array]) -> tuple[Array, Array]:
            x = jax.lax.scan(lambda x, axis: descend(x, axis), state[0], axes)[0]
            return jax.lax.fori_loop(0, _NEWTON_STEPS, leap, x), state[1] + 1

        x = jax.lax.while_loop(lambda state: wanted & (state[1] < _ROUNDS), round, (start, jnp.int32(0)))[0]
        return x, energy(x[None])[0]

    # Which axis goes first decides how far out a valley is entered, so both orders are tried.
    axes = jnp.eye(dim, dtype=start.dtype)
    modes, values = jax.lax.map(search, jnp.stack([axes, axes[::-1]]))
    mode = modes[values.argmin()]
    widths = newton(mode)[1]
    return mode, jnp.where(jnp.isfinite(widths) & (widths > 0), widths, 1)


def line_minimum(energy: Callable[[Array], Array], x: Array, direction: Array) -> tuple[Array, Array]:
    """The lowest of some points on a line, at distances of all sizes, and its energy. Ties go to x."""
    finite = jnp.nan_to_num(direction, posinf=0, neginf=0)
    return _lowest(x[None] + _LADDER.astype(x.dtype)[:, None] * finite[None], energy)


def finite_start(energy: Callable[[Array], Array], start: Array, wanted: Any) -> Array:
    """`start` if the energy is finite there; or else the first such point found along diagonals and other rays."""
    rng, dim = np.random.default_rng(0), len(start)
    signs, spread = rng.choice([-1.0, 1.0], (_RAYS, dim)), rng.normal(size=(_RAYS, dim))
    rising = np.arange(1.0, dim + 1)[None]  # for a support of ordered coordinates
    rays = [np.zeros((1, dim)), np.ones((1, dim)), rising, signs, np.abs(spread), spread * 10 ** (2 * spread[::-1])]
    directions = jnp.asarray(np.concatenate(rays), start.dtype)

    def look(state: tuple[Array, ...]) -> Any:
        return *line_minimum(energy, start, directions[state[2]]), state[2] + 1

    def lost(state: tuple[Array, ...]) -> Array:
        return wanted & jnp.isinf(state[1]) & (state[2] < len(directions))

    return jax.lax.while_loop(lost, look, (start, jnp.full((), jnp.inf, start.dtype), jnp.int32(0)))[0]


def _lowest(points: Array, energy: Callable[[Array], Array]) -> tuple[Array, Array]:
    values = energy(points)
    values = jnp.where(jnp.isfinite(values), values, jnp.inf)
    return points[values.argmin()], values.min()


def newton_step(gradient: Array, hessian: Array) -> Array:
    """The Newton step, with every curvature made positive. `hessian` may be just a diagonal."""
    eps = jnp.finfo(gradient.dtype).eps
    diagonal = jnp.diagonal(hessian) if hessian.ndim == 2 else hessian
    curvature = jnp.maximum(jnp.abs(diagonal), eps * jnp.abs(gradient) + eps**3)
    if hessian.ndim == 1:
        return -gradient / curvature
    scale = curvature**-0.5
    values, vectors = jnp.linalg.eigh(jnp.fill_diagonal(scale[:, None] * hessian * scale[None], 1, inplace=False))
    return -scale * matmul(vectors, matmul(scale * gradient, vectors) / jnp.maximum(jnp.abs(values), 10 * eps))
