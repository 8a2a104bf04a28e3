"""Working through long batches in chunks, inside compiled code, so that memory stays bounded and in cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero


def chunk_size(n: int, width: int) -> int:
    """How many of `n` rows to take at once when each needs `width` numbers of working memory."""
    budget, most = (2**19, max(2560, 2**16 // width)) if jax.default_backend() == "cpu" else (2**26, 2**20)
    fewest = min(256, max(1, 2**24 // width))
    size = min(max(budget // width, fewest), most)
    count = -(-n // size)
    return n if count <= 1 else min(size, -(-n // (8 * count)) * 8)


def split(rows: Any, size: int, padding: str = "edge") -> Any:
    """Reshape each leaf from ``(n, ...)`` to ``(chunks, size, ...)``, by default repeating the last row to fill."""

    def one(leaf: Array) -> Array:
        extra = -len(leaf) % size
        padded = jnp.pad(leaf, [(0, extra)] + [(0, 0)] * (leaf.ndim - 1), mode=padding) if extra else leaf
        return padded.reshape(len(padded) // size, size, *leaf.shape[1:])

    return jax.tree.map(one, rows)


def split_weighted(rows: Array, weights: Array, width: int) -> tuple[Array, Array]:
    """Split weighted rows into chunks; the rows added to fill the last chunk weigh nothing."""
    size = chunk_size(len(rows), width)
    return split(rows, size), split(weights, size, "constant")


def map_chunks(function: Callable[[Any], Any], rows: Any, width: int) -> Any:
    """``function(rows)``, for a function that treats each row on its own."""
    n = len(jax.tree.leaves(rows)[0])
    size = chunk_size(n, width)
    if size == n:
        return function(rows)
    results = jax.lax.map(jax.checkpoint(function, prevent_cse=False), split(rows, size))
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * size, *leaf.shape[2:])[:n], results)


def map_points(function: Callable[[Array], Any], points: Array, width: int) -> Any:
    """`map_chunks` over points of shape ``(..., dim)``, keeping the leading axes."""
    results = map_chunks(function, points.reshape(-1, points.shape[-1]), width)
    return jax.tree.map(lambda leaf: leaf.reshape(points.shape[:-1] + leaf.shape[1:]), results)


def accumulate(function: Callable[[Any], tuple[Any, Any]], chunks: Any) -> tuple[Any, Any]:
    """Sum the first result of `function` over the chunks, and stack the second."""
    first = jax.tree.map(lambda leaf: leaf[0], chunks)
    if len(jax.tree.leaves(chunks)[0]) == 1:
        total, kept = function(first)
        return total, jax.tree.map(lambda leaf: leaf[None], kept)
    function = jax.jit(function, inline=True)  # traced once, for both its shapes and the loop

    def add(total: Any, chunk: Any) -> tuple[Any, Any]:
        term, kept = function(chunk)
        return jax.tree.map(jnp.add, total, term), kept

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first)[0]), chunks)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def sum_chunks(function: Callable[[Any, Any], tuple[Array, Array]], shared: Any, chunks: Any) -> tuple[Array, Array]:
    """Sum ``function(shared, chunk)`` over the chunks: a scalar, and a second that counts as constant.

    The derivative is taken chunk by chunk in the same pass, so a gradient stores nothing and recomputes nothing.
    The function must not close over traced values.
    """
    return accumulate(lambda chunk: (function(shared, chunk), None), chunks)[0]


@partial(sum_chunks.defjvp, symbolic_zeros=True)
def _sum_chunks_jvp(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    shared, chunks = primals
    moving = jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)

    def value_and_gradients(chunk: Any) -> tuple[Any, Any]:
        free, fixed = eqx.partition((shared, chunk), moving)
        values, gradients = jax.value_and_grad(lambda free: function(*eqx.combine(free, fixed)), has_aux=True)(free)
        return (values, gradients[0]), gradients[1]

    (values, shared_gradient), chunk_gradients = accumulate(value_and_gradients, chunks)
    pairs = zip(jax.tree.leaves((shared_gradient, chunk_gradients)), jax.tree.leaves(eqx.filter(tangents, moving)))
    change = sum((jnp.sum(g * t).astype(values[0].dtype) for g, t in pairs), jnp.zeros_like(values[0]))
    return values, (change, jnp.zeros_like(values[1]))
