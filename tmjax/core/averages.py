"""Averages over weighted rows, in which a weight of 0 cancels even a value that is not finite."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tmjax.core.algebra import matmul
from tmjax.core.jit import jit
from tmjax.core.tracing import Traced


def weighted_sum(weights: Array, values: Array) -> Array:
    """The sum of the rows of `values`, each times its weight."""
    weights, values = weights.reshape(-1, *(1,) * (values.ndim - 1)), values.astype(weights.dtype)
    return (weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0, values)).sum(axis=0)


@jit
def expectation(function: Traced, x: Array, weights: Array) -> Any:
    """The mean of a function of one point, which may return a pytree."""
    return jax.tree.map(lambda values: weighted_sum(weights, values), function.at_points(x))


@jit
def moments(x: Array, weights: Array) -> tuple[Array, Array]:
    """The mean and covariance of points."""
    anchor = x[weights.argmax()]  # Sums of large numbers would lose a small spread.
    shift = weighted_sum(weights, x - anchor[None])
    centred = jnp.where((weights == 0)[:, None], 0, x - anchor[None] - shift[None])
    return anchor + shift, matmul(centred.T * weights[None], centred)
