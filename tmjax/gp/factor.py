"""Cholesky factors of covariances that may be singular, and the normal log-density.

A factor is kept as the upper triangle U, with U.T @ U the covariance: LAPACK reads that layout without a copy.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax.linalg import cholesky, triangular_solve

from tmjax.core.algebra import dot, inner, matmul

_GROWTH = 4
_LARGEST_BLOCK = 256


class Factor(NamedTuple):
    """`matrix` is a covariance with `jitter` added to its diagonal, and equals ``upper.T @ upper``."""

    matrix: Array
    upper: Array
    jitter: Array


def factorize(matrix: Array, magnitude: Array, noise: Any = 0.0) -> Factor:
    """Factor ``matrix + diag(noise)``, raising the noise to a fraction of `magnitude` wherever it is less.

    The fraction starts at ``2 sqrt(n) eps``, the size of the rounding errors, and grows until each pivot keeps half
    of it. If ``64 sqrt(eps)`` is not enough, the matrix is no covariance and the factor is NaN.
    """
    n, eps = len(matrix), float(jnp.finfo(matrix.dtype).eps)
    magnitude = jnp.maximum(magnitude, jnp.diagonal(matrix))
    least = float(jnp.finfo(matrix.dtype).tiny) / eps  # A value with no variance still needs a pivot.
    magnitude = jnp.where(magnitude < least, eps * magnitude.max(initial=0) + least / eps, magnitude)

    def raised(level: Array, matrix: Array, magnitude: Array, noise: Array) -> tuple[Array, Array]:
        diagonal = jnp.where(noise < level * magnitude, level * magnitude, noise)
        return matrix + jnp.where(jnp.eye(n, dtype=bool), diagonal[None], 0), diagonal - noise

    fixed = jax.lax.stop_gradient((matrix, magnitude, noise))

    def attempt(level: Array) -> tuple[Array, Array, Array]:
        upper = cholesky(raised(level, *fixed)[0].T, symmetrize_input=False).T
        return level, upper, (jnp.diagonal(upper) ** 2 >= 0.5 * level * fixed[1]).all()

    level, upper, done = jax.lax.while_loop(
        lambda state: ~state[2] & (_GROWTH * state[0] <= 64 * eps**0.5) & jnp.isfinite(fixed[1]).all(),
        lambda state: attempt(_GROWTH * state[0]),
        attempt(jnp.asarray(2 * max(n, 4) ** 0.5 * eps, matrix.dtype)),
    )
    matrix, jitter = raised(level, matrix, magnitude, noise)
    return Factor(matrix, _factor_of(matrix, jnp.where(done, upper, jnp.nan)), jitter)


@jax.custom_jvp
def _factor_of(matrix: Array, upper: Array) -> Array:
    """The factor that has already been found, with its derivative by the matrix."""
    return upper


@_factor_of.defjvp
def _factor_of_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    upper = _factor_of(*primals)
    change = whiten(upper, whiten(upper, tangents[0]).T)
    return upper, matmul(jnp.triu(change) - jnp.diag(jnp.diagonal(change)) / 2, upper)


def whiten(upper: Array, rows: Array) -> Array:
    """``rows @ inverse(upper)``: rows whose covariance has this factor become white."""
    return triangular_solve(upper.T, rows.T, left_side=True, lower=True).T


def back_solve(upper: Array, rows: Array) -> Array:
    """``rows @ inverse(upper).T``. After `whiten`, this completes a solve with the covariance."""
    return triangular_solve(upper.T, rows.T, left_side=True, lower=True, transpose_a=True).T


def _inverse(upper: Array) -> Array:
    """The inverse of ``upper.T @ upper``, by halves: under half the work of solving for the identity."""
    if len(upper) <= _LARGEST_BLOCK:
        root = whiten(upper, jnp.eye(len(upper), dtype=upper.dtype))
        return inner(root, root)
    half = len(upper) // 2
    slope = back_solve(upper[:half, :half], upper[:half, half:].T)
    last = _inverse(upper[half:, half:])
    corner = -matmul(last, slope)
    return jnp.block([[_inverse(upper[:half, :half]) - matmul(slope.T, corner), corner.T], [corner, last]])


@jax.custom_jvp
def log_density(matrix: Array, residual: Array, upper: Array, white: Array) -> Array:
    """log N(residual; 0, matrix), given the matrix's factor and the whitened residual.

    The derivative goes through the inverse matrix, which costs a fraction of going through the factorisation.
    """
    return -0.5 * dot(white, white) - jnp.log(jnp.diagonal(upper)).sum() - 0.5 * len(white) * math.log(2 * math.pi)


@log_density.defjvp
def _log_density_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    upper, white = primals[2:]
    solved = back_solve(upper, white[None])[0]
    change = dot(0.5 * (jnp.outer(solved, solved) - _inverse(upper)), tangents[0]) - dot(solved, tangents[1])
    return log_density(*primals), change
