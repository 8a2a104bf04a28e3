"""Finding where a target density is, and how wide: the affine stage of a density fit.

This is Gaussian variational inference by natural gradients, which no choice of units affects. If it does not settle
from the origin, it is tried again from the target's mode.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.core.algebra import matmul, select
from tmjax.core.arrays import is_traced
from tmjax.core.chunks import map_chunks
from tmjax.core.devices import member_by_member
from tmjax.core.jit import jit_static
from tmjax.core.module import Module
from tmjax.fit.mode import find_mode, newton_step
from tmjax.maps.affine import Affine
from tmjax.maps.base import Map

_MOST_STEPS = 60
_MOST_FOR_HESSIAN = 300  # Past this dimension only the diagonal of the Hessian is estimated.
_CLOSE = 0.03  # in standard deviations, and in their logarithms
_LOST = 0.2


class Energy(Module):
    """Minus the log-density of a target, for chunks, pulled back through any fixed map that comes last."""

    target: Any
    tail: Map | None

    def __call__(self, x: Array) -> Array:
        y, log_det = (x, 0) if self.tail is None else self.tail.push(x)
        return -jax.vmap(self.target)(y) - log_det


class _Frame(NamedTuple):
    """A Gaussian; its KL divergence, up to a constant; and the mean derivatives of the energy in its coordinates."""

    shift: Array
    factor: Array
    divergence: Array
    gradient: Array
    hessian: Array


class _State(NamedTuple):
    frame: _Frame
    trial: tuple[Array, Array]
    damping: Array
    distance: Array
    steps: Array


def locate(energy: Energy, dim: int, dtype: Any, dense: bool, *, precise: bool = False) -> Affine:
    """An affine map from white noise to the bulk of a target; the identity if none is found where it is finite.

    `precise` takes more nodes and steps, for a caller that cannot correct the result in every direction.
    """
    dense = dense and dim <= _MOST_FOR_HESSIAN
    frame, lost = _descend(energy, np.zeros(dim, dtype), np.ones(dim, dtype), np.True_, dense, precise)
    if dim <= _MOST_FOR_HESSIAN and (is_traced(lost) or lost):
        again = _descend(energy, *mode_of(energy, lost, dim, np.dtype(dtype)), lost, dense, precise)[0]
        frame = select(lost & (again.divergence < frame.divergence), again, frame)
    return Affine(frame.shift, frame.factor, lower=True)


@jit_static(2, 3)
@member_by_member
def mode_of(energy: Energy, wanted: Array, dim: int, dtype: Any) -> tuple[Array, Array]:
    """`find_mode` from the origin, compiled."""
    return find_mode(energy, jnp.zeros(dim, dtype), wanted)


@jit_static(4, 5)
@member_by_member
def _descend(energy: Energy, shift: Any, scale: Any, wanted: Any, dense: bool, precise: bool) -> tuple[_Frame, Array]:
    """The best Gaussian found from this start, and whether that is still far from stationary."""
    dim = len(shift)
    full = dim <= _MOST_FOR_HESSIAN
    nodes = jnp.asarray(_nodes(dim, full, precise), shift.dtype)
    times = matmul if dense else jnp.multiply

    def measure(shift: Array, factor: Array) -> _Frame:
        def chunk(z: Array) -> tuple[Array, Array]:
            values, pull = jax.vjp(lambda z: energy(Affine(shift, factor, lower=True).push(z)[0]), z)
            return values, pull(jnp.ones_like(values))[0]

        values, slopes = map_chunks(chunk, nodes, max(8 * dim, getattr(energy.target, "width", 1)))
        hessian = matmul(slopes.T, nodes) / len(nodes) if full else (slopes * nodes).mean(axis=0)  # Stein's identity
        hessian = jnp.tril(hessian) + jnp.tril(hessian, -1).T if full else hessian  # the half that moves the factor
        divergence = values.mean() - jnp.log(_diagonal(factor)).sum()
        return _Frame(shift, factor, divergence, slopes.mean(axis=0), hessian)

    def improve(s: _State) -> _State:
        new = measure(*s.trial)
        accept = jnp.isfinite(new.divergence + new.hessian.sum()) & (new.divergence < s.frame.divergence)
        frame = select(accept, new, s.frame)
        damping = jnp.where(accept, jnp.minimum(2 * s.damping, 1), s.damping / 4)
        # A noisy Hessian can be nearly singular, and then no fraction of its step is any good.
        ridge = (1 - damping) * jnp.abs(_diagonal(frame.hessian))
        step = newton_step(frame.gradient, frame.hessian + (jnp.diag(ridge) if full else ridge))
        # Where the energy is nearly flat, a Newton step means nothing beyond the frame that measured it.
        step = step / jnp.maximum(jnp.where(_diagonal(frame.hessian) < 0.01, jnp.abs(step), 0).max() / 8, 1)
        stretch, change = _stretch(frame.hessian, damping, dense)
        trial = frame.shift + times(frame.factor, damping * step), times(frame.factor, stretch)
        distance = jnp.where(jnp.isfinite(frame.divergence), jnp.maximum(jnp.abs(step).max(), change), 0)
        return _State(frame, trial, damping, distance, s.steps + 1)

    def unfinished(s: _State) -> Array:
        return (
            wanted & (s.distance > (_CLOSE / 10 if precise else _CLOSE)) & (s.damping > 0.01) & (s.steps < _MOST_STEPS)
        )

    zeros, far = jnp.zeros_like(shift), jnp.full((), jnp.inf, shift.dtype)
    start = shift, jnp.diag(scale) if dense else scale
    frame = _Frame(*start, far, zeros, jnp.diag(zeros) if full else zeros)
    end = jax.lax.while_loop(unfinished, improve, _State(frame, start, jnp.ones_like(far), far, jnp.int32(0)))
    return end.frame, ~((end.distance < _LOST) & jnp.isfinite(end.frame.divergence))


def _nodes(dim: int, full: bool, precise: bool) -> np.ndarray:
    """Fixed points with mean 0 and unit covariance. Unlike a Gauss rule's, none is heavy enough to rule an average."""
    rng = np.random.default_rng(0x2545F491)  # Nodes equal to data simulated from a small seed would add bias.
    half = rng.normal(size=((64 + 2 * dim * full) * (16 if precise else 1), dim)).clip(-2.5, 2.5)
    half = np.linalg.qr(half)[0] * len(half) ** 0.5 if full else half / np.sqrt((half**2).mean(axis=0))
    return np.concatenate([half, -half])


def _diagonal(matrix: Array) -> Array:
    return jnp.diagonal(matrix) if matrix.ndim == 2 else matrix


def _stretch(hessian: Array, damping: Array, dense: bool) -> tuple[Array, Array]:
    """A factor that moves the Hessian towards the identity, and how far that is."""
    values, vectors = jnp.linalg.eigh(hessian) if dense else (_diagonal(hessian), None)
    change = -0.5 * jnp.log(jnp.maximum(values, 1 / 64))
    factors = jnp.exp(damping * change * jnp.where(jnp.abs(change) < 0.7, 0.7, jnp.ones_like(change)))  # 1 oscillates.
    if vectors is None:
        return factors, jnp.abs(change).max()
    root = jnp.linalg.qr((vectors * factors[None]).T, mode="r")
    return root.T * jnp.sign(jnp.diagonal(root))[None], jnp.abs(change).max()
