"""Prior covariances of vectors, inside compiled code. A sequence of vectors stands for their entries end to end."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tmjax.core.chunks import map_chunks
from tmjax.gp.latents import Latent
from tmjax.gp.points import count, pairwise
from tmjax.gp.vectors import Term, Vector


def covariance(rows: Sequence[Vector], columns: Sequence[Vector], dtype: Any) -> Array:
    """The matrix of covariances."""

    def block(a: Vector, b: Vector) -> Array:
        return sum((_matrix(s, t, dtype) for s, t in _related(a, b)), jnp.zeros((a.size, b.size), dtype))

    return jnp.block([[block(a, b) for b in columns] for a in rows])


def variance(vector: Vector, dtype: Any) -> Array:
    """The variance of each entry, which forms no matrix unless entries mix values."""
    total = jnp.zeros(vector.size, dtype)
    for s, t in _related(vector, vector):
        if s.mixes or t.mixes:
            total += jnp.diagonal(_matrix(s, t, dtype))
        else:
            total += s.weights * t.weights * _matched(s.latent, t.latent, dtype)
    return total


def magnitude(vectors: Sequence[Vector], dtype: Any) -> Array:
    """The variances if no values cancelled or reinforced each other: what rounding errors are relative to."""

    def one(term: Term) -> Array:
        return Term(term.latent, term.weights**2).apply(_matched(term.latent, term.latent, dtype)[None])[0]

    return jnp.concatenate([sum(one(term) for term in vector.terms) for vector in vectors])


def map_entries(function: Callable[[Vector], Array], vector: Vector, others: Sequence[Vector]) -> Array:
    """A function of each entry of a vector, a chunk at a time. `others` are what it takes covariances with."""

    def chunk(rows: Any) -> Array:
        terms = (
            Term(term.latent if term.mixes else term.latent.at(points), weights)
            for term, (points, weights) in zip(vector.terms, rows)
        )
        return function(Vector(tuple(terms), (count(rows),)))

    rows = [
        (None, term.weights) if term.mixes else (term.latent.points, jnp.broadcast_to(term.weights, (vector.size,)))
        for term in vector.terms
    ]
    mixed = sum(term.weights.shape[1] for term in vector.terms if term.mixes)
    return map_chunks(chunk, rows, 1 + mixed + sum(other.size for other in others)).reshape(vector.shape)


def _related(a: Vector, b: Vector) -> list[tuple[Term, Term]]:
    return [(s, t) for s in a.terms for t in b.terms if s.latent.name == t.latent.name]


def _matched(a: Latent, b: Latent, dtype: Any) -> Array:
    """The covariance of each value with the value in the same place."""
    return jax.vmap(a.covariance_with(b))(a.points, b.points).astype(dtype)


def _matrix(s: Term, t: Term, dtype: Any) -> Array:
    function = s.latent.covariance_with(t.latent)

    def rows(points: Any) -> Array:
        return t.apply(pairwise(function, points, t.latent.points).astype(dtype))

    half = map_chunks(rows, s.latent.points, 1 + count(t.latent.points)) if t.mixes else rows(s.latent.points)
    return s.apply(half.T).T
