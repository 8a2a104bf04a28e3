"""The affine stages that make a fit indifferent to location and units."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tmjax.core.algebra import matmul
from tmjax.core.jit import jit_static
from tmjax.fit.points import Points
from tmjax.maps.affine import Affine
from tmjax.maps.base import Map
from tmjax.maps.compose import Chain, Compose, layers_of


class Standardized(Chain):
    """A map with fixed affine stages just `before` and `after` its core.

    The core is the largest run of layers that have coefficients. Layers such as `Bounded` stay outside the stages,
    where they still hold the support.
    """

    inner: Map
    before: Map | None = None
    after: Map | None = None

    @property
    def layers(self) -> tuple[Map, ...]:
        head, core, tail = split_core(self.inner)
        return tuple(layer for layer in (*head, self.before, *core, self.after, *tail) if layer is not None)

    @property
    def dim(self) -> int:
        return self.inner.dim

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.inner.batch_shape

    def with_inner(self, inner: Map) -> "Standardized":
        return Standardized(inner, self.before, self.after)

    def split_fixed(self) -> tuple[list[Map], Map]:
        """The leading layers that a fit does not change, and the rest as one map."""
        layers = self.layers
        count = next(i for i, layer in enumerate(layers) if layer is not self.before and jax.tree.leaves(layer))
        return list(layers[:count]), Compose(*layers[count:]) if count < len(layers) - 1 else layers[-1]


def split_core(T: Map) -> tuple[tuple[Map, ...], ...]:
    """The layers before the core, in it, and after it."""
    layers = layers_of(T)
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(layer)) for layer in layers]
    gaps = [-1, *(i for i, size in enumerate(sizes) if not size), len(layers)]
    start, stop = max(((a + 1, b) for a, b in pairwise(gaps)), key=lambda run: sum(sizes[run[0] : run[1]]))
    return layers[:start], layers[start:stop], layers[stop:]


@jit_static(1)
def moment_match(points: Points, dense: bool) -> Affine:
    """The lower-triangular or diagonal map from white noise to the mean and covariance of some points."""

    def mean(function: Callable[[Array, Array], Any], centre: Any) -> Any:
        return points.total(lambda x, w: function(jnp.where((w != 0)[:, None], x - centre, 0), w))

    anchor = mean(lambda x, w: matmul(w, x), 0)[None]  # Sums of large numbers lose a small spread: this is only near.
    shift, square = mean(lambda x, w: (matmul(w, x), matmul(w, x**2)), anchor)
    centre, scale = anchor + shift[None], jnp.sqrt(square - shift**2)
    if not dense:
        return Affine(centre[0], scale)
    correlation = mean(lambda x, w: matmul((x / scale[None]).T * w[None], x / scale[None]), centre)
    return Affine(centre[0], scale[:, None] * _cholesky(correlation), lower=True)


def _cholesky(correlation: Array) -> Any:
    jitter = 4 * len(correlation) * jnp.finfo(correlation.dtype).eps
    return jnp.linalg.cholesky(correlation + jitter * jnp.eye(len(correlation), dtype=correlation.dtype))
