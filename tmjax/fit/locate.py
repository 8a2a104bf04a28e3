"""Finding where a target density is, and how wide: the affine stage of a density fit.

The target may be millions of its own widths from the origin, with very different widths along each axis. An ordinary
optimiser then falls into the nearest curved valley and crawls. So this is Gaussian variational inference by natural
gradients, which no choice of units affects, on the target to the power 1 / temperature. The temperature rises while
the optimum looks more than a couple of standard deviations away, which keeps valleys wide, and then falls to 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tmjax.core.algebra import matmul, select
from tmjax.core.chunks import map_chunks
from tmjax.fit.losses import weighted_sum
from tmjax.fit.standardize import moment_match
from tmjax.maps.affine import Affine

_MOST_STEPS = 400
_MOST_FOR_HESSIAN = 300  # Past this dimension only the diagonal of the Hessian is estimated.
_CLOSE_ENOUGH = 0.03  # in standard deviations, and in their logarithms


class _Frame(NamedTuple):
    """A Gaussian, with the mean energy under it and the energy's derivatives in its whitened coordinates.

    The energy is minus the log-density, and the best node is where it was lowest.
    """

    shift: Array
    factor: Array
    energy: Array
    gradient: Array
    hessian: Array
    best_node: Array
    best_energy: Array


class _State(NamedTuple):
    frame: _Frame
    trial: tuple[Array, Array]
    temperature: Array
    damping: Array
    steps: Array
    forced: Array
    done: Array


def locate(log_density: Callable[[Array], Array], nodes: Array, weights: Array, dense: bool, width: int) -> Affine:
    """An affine map from the nodes to the bulk of a density of chunks; the identity if it is not finite at them."""
    n, dim = nodes.shape
    full = dim <= _MOST_FOR_HESSIAN and n > 2 * dim
    dense = dense and full
    moments = moment_match(nodes, weights, full)
    centred = nodes - moments.shift[None]
    # Summing gradients against `dual` regresses them on the nodes, which gives a quadratic's Hessian with any rule.
    if full:
        dual = jax.scipy.linalg.cho_solve((moments.matrix, True), centred.T).T * weights[:, None]
    else:
        dual = centred / moments.matrix[None] ** 2 * weights[:, None]

    def measure(shift: Array, factor: Array) -> _Frame:
        def chunk(z: Array) -> tuple[Array, Array]:
            values, pull = jax.vjp(lambda z: -log_density(Affine(shift, factor, lower=True).push(z)[0]), z)
            return values, pull(jnp.ones_like(values))[0]

        values, slopes = map_chunks(chunk, nodes, width)
        gradient = matmul(weights, slopes)
        slopes = slopes - gradient[None]
        hessian = matmul(slopes.T, dual) if full else (slopes * dual).sum(axis=0)
        energy, best = weighted_sum(weights, values), values.argmin()
        return _Frame(shift, factor, energy, gradient, (hessian + hessian.T) / 2, nodes[best], values[best])

    def improve(s: _State) -> _State:
        new, first = measure(*s.trial), s.steps == 0
        finite = jnp.isfinite(new.energy + new.hessian.sum())
        gain = (s.frame.energy - new.energy) / s.temperature + _log_det(new.factor) - _log_det(s.frame.factor)
        accept = finite & (s.forced | (gain > 0))
        frame = select(accept, new, s.frame)
        stuck = ~accept & (s.damping < 0.1)
        damping = jnp.where(stuck, 1, jnp.where(accept, jnp.minimum(2 * s.damping, 1), s.damping / 4))

        newton = _newton(frame.gradient, frame.hessian)
        distance = jnp.abs(newton).max()
        remaining = jnp.minimum(-jnp.sum(newton * frame.gradient), s.temperature * distance**2) / 4
        temperature = jnp.where(accept, jnp.clip(remaining, s.temperature / 8, s.temperature * 8), s.temperature)
        temperature = jnp.where(first, jnp.abs(frame.gradient).max() / 4, temperature)
        temperature = jnp.maximum(jnp.where(stuck, temperature / 64, temperature), 1)

        # Seen from afar, a heavy-tailed target is a spike that catches one node. Then close in on that node.
        caught = stuck & ~s.forced & (frame.energy - frame.best_energy > (dim + 3) * s.temperature)
        stretch, change = _stretch(frame.hessian / temperature, damping, dense, temperature == 1)
        step = jnp.where(caught, frame.best_node, damping * newton / jnp.maximum(distance / 3, 1))
        times = matmul if dense else jnp.multiply
        trial = frame.shift + times(frame.factor, step), jnp.where(caught, frame.factor / 4, times(frame.factor, stretch))
        settled = (stuck & ~caught) | (jnp.maximum(distance, change) < _CLOSE_ENOUGH)
        done = (first & ~finite) | (settled & (s.temperature == 1) & (temperature == 1))
        return _State(frame, trial, temperature, damping, s.steps + 1, caught, done)

    zeros, one = jnp.zeros(dim, nodes.dtype), jnp.ones((), nodes.dtype)
    identity = zeros, jnp.diag(zeros + 1) if dense else zeros + 1
    frame = _Frame(*identity, one, zeros, jnp.diag(zeros) if full else zeros, zeros, one)
    state = _State(frame, identity, one, one, jnp.int32(0), jnp.array(True), jnp.array(False))
    state = jax.lax.while_loop(lambda s: ~s.done & (s.steps < _MOST_STEPS), improve, state)
    return Affine(state.frame.shift, state.frame.factor, lower=True)


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix) if matrix.ndim == 2 else matrix


def _log_det(factor: Array) -> Array:
    return jnp.log(_diagonal(factor)).sum()


def _newton(gradient: Array, hessian: Array) -> Array:
    """The Newton step, with every curvature made positive."""
    eps = jnp.finfo(gradient.dtype).eps
    curvature = jnp.maximum(jnp.abs(_diagonal(hessian)), 1e3 * eps * jnp.abs(gradient) + eps**2)
    if hessian.ndim == 1:
        return -gradient / curvature
    scale = curvature**-0.5
    values, vectors = jnp.linalg.eigh(jnp.fill_diagonal(scale[:, None] * hessian * scale[None], 1, inplace=False))
    return -scale * matmul(vectors, matmul(scale * gradient, vectors) / jnp.maximum(jnp.abs(values), 10 * eps))


def _stretch(hessian: Array, damping: Array, dense: bool, cold: Array) -> tuple[Array, Array]:
    """A factor that moves the Hessian towards the identity, and how far that is."""

    def towards_one(curvature: Array) -> Array:
        change = -0.5 * jnp.log(jnp.maximum(curvature, 1 / 64))
        return change * jnp.where(jnp.abs(change) < 0.7, 0.7, jnp.ones_like(change))  # A full step would oscillate.

    if not dense:
        change = towards_one(_diagonal(hessian))
        return jnp.exp(damping * change), jnp.abs(change).max()
    # While hot, stay aligned with the axes: a Gaussian that tilts along a valley feels no pull towards its bottom.
    values, vectors = jnp.linalg.eigh(jnp.where(cold, hessian, jnp.diag(jnp.diagonal(hessian))))
    change = towards_one(values)
    root = jnp.linalg.qr((vectors * jnp.exp(damping * change)[None]).T, mode="r")
    return root.T * jnp.sign(jnp.diagonal(root))[None], jnp.abs(change).max()
