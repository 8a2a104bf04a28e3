"""Joint draws. The distinct latent values are drawn once, so every linear relation between vectors holds."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tmjax.core.algebra import matmul
from tmjax.core.jit import jit_static
from tmjax.gp.covariance import magnitude
from tmjax.gp.evidence import Evidence
from tmjax.gp.factor import factorize
from tmjax.gp.latents import Latent
from tmjax.gp.points import are_same, coincide, count, pairwise
from tmjax.gp.vectors import Term, Vector, latents_of


def draw(evidence: Evidence, key: Array, vectors: Sequence[Vector], shape: tuple[int, ...]) -> list[Array]:
    """Draws of shape ``(*shape, *vector.shape)`` for each vector."""
    latents = latents_of(vectors)
    sources: list[int] = []
    for latent in latents:
        same = (i for i, other in enumerate(latents) if _alike(latent, other) and are_same(latent.points, other.points))
        sources.append(next(same, len(sources)))
    return _draw(evidence, key, vectors, tuple(sources), shape)


def _alike(a: Latent, b: Latent) -> bool:
    return a.name == b.name and a.directions == b.directions


@jit_static(3, 4)
def _draw(
    evidence: Evidence, key: Array, vectors: Sequence[Vector], sources: tuple[int, ...], shape: tuple[int, ...]
) -> list[Array]:
    """`sources` gives, for each term, the first term known to have the same latent values."""
    evidence, vectors, dtype = evidence.prepare(vectors)
    latents = latents_of(vectors)
    groups: dict[str, list[int]] = {}
    for source in sorted(set(sources)):  # Names are independent until data couple them.
        groups.setdefault("" if evidence.observed else latents[source].name, []).append(source)
    values: dict[int, Array] = {}
    for group, part in zip(groups.values(), jax.random.split(key, len(groups))):
        values |= zip(group, _draw_latents(evidence, part, [latents[i] for i in group], math.prod(shape), dtype))
    remaining = iter(sources)
    totals: list[Any] = [sum(term.apply(values[next(remaining)]) for term in vector.terms) for vector in vectors]
    return [total.reshape(shape + vector.shape) for total, vector in zip(totals, vectors)]


def _draw_latents(evidence: Evidence, key: Array, latents: Sequence[Latent], n: int, dtype: Any) -> list[Array]:
    vectors = [Vector((Term(latent, jnp.ones((), dtype)),), (count(latent.points),)) for latent in latents]
    mean, matrix, _ = evidence.moments(vectors, dtype)
    prior = magnitude(vectors, dtype)
    spread = matmul(jax.random.normal(key, (n, len(mean)), dtype), factorize(matrix, prior).upper)
    values = mean[None] + jnp.where(prior[None] == 0, 0, spread)
    starts = [sum(vector.size for vector in vectors[:i]) for i in range(len(vectors))]

    def first_places(index: int) -> Array:
        """Where each value first occurs, so that the jitter cannot tell repeats apart."""
        latent, places = latents[index], starts[index] + jnp.arange(vectors[index].size)
        for other, start in zip(latents[: index + 1], starts):
            if _alike(latent, other):
                there = start + jnp.arange(count(other.points))
                equal = pairwise(coincide, latent.points, other.points)
                places = jnp.minimum(places, jnp.where(equal, there[None], len(mean)).min(axis=1, initial=len(mean)))
        return places

    return [values[:, first_places(index)] for index in range(len(latents))]
