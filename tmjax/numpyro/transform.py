"""A map as a NumPyro transform, and its image as a constraint."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints, transforms

from tmjax.core.arrays import as_points
from tmjax.maps.affine import Affine
from tmjax.maps.base import Map, check_map
from tmjax.maps.bounded import Bounded
from tmjax.maps.compose import Chain, Compose, Inverse
from tmjax.maps.triangular.map import Section, TriangularMap


class Transform(transforms.Transform):
    """A map as a NumPyro transform of vectors, and a pytree whose leaves are the map's coefficients.

    Its domain and codomain follow any `Bounded` layers. A stack of maps, as `jax.vmap` returns, broadcasts against the
    batch axes of the points.
    """

    def __init__(self, T: Map) -> None:
        if not isinstance(T, Map):
            check_map(T, "T")
        self.map = T

    @property
    def domain(self) -> constraints.Constraint:
        return for_each(lambda T: image(Inverse(T)), self.map.batch_shape)(self.map)

    @property
    def codomain(self) -> constraints.Constraint:
        return for_each(image, self.map.batch_shape)(self.map)

    def __call__(self, x: Any) -> Array:
        return self._apply(Map.forward, x)

    def _inverse(self, y: Any) -> Array:
        return self._apply(Map.inverse, y)

    def call_with_intermediates(self, x: Any) -> tuple[Array, Array]:
        return self._apply(Map.forward_and_log_det, x)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return self._apply(Map.log_det, x) if intermediates is None else intermediates

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape[-1:] not in ((1,), (self.map.dim,)):
            raise ValueError(f"The map has dimension {self.map.dim}, but NumPyro gave it points of shape {shape}.")
        return jnp.broadcast_shapes(shape, (*self.map.batch_shape, self.map.dim))

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.forward_shape(shape)

    def tree_flatten(self) -> Any:
        return (self.map,), (("map",), {})

    def _apply(self, method: Callable[[Map, Array], Any], x: Any) -> Any:
        return broadcast(method, self.map, self.map.batch_shape, as_points(x, self.map.dim, "x"))


class Image(constraints.Constraint):
    """The values that a map takes on the set `base`."""

    event_dim = 1

    def __init__(self, T: Map, base: constraints.Constraint) -> None:
        self.map, self.base = T, base

    def __call__(self, x: Any) -> Array:
        z = Transform(self.map).inv(x)
        return jnp.isfinite(z).all(axis=-1) & self.base(z)

    def feasible_like(self, prototype: Any) -> Array:
        return transforms.biject_to(self)(jnp.zeros_like(prototype))

    def tree_flatten(self) -> Any:
        return (self.map, self.base), (("map", "base"), {})

    def __repr__(self) -> str:
        return f"Image({self.map})"


@transforms.biject_to.register(Image)
def _onto_image(constraint: Image) -> transforms.Transform:
    return transforms.ComposeTransform([transforms.biject_to(constraint.base), Transform(constraint.map)])


def image(T: Map, base: constraints.Constraint | None = None) -> constraints.Constraint:
    """The image of `base`, by default all of space, stated with as few of the map's layers as will do."""
    layers = _layers(T, False)
    while base is None and layers and _is_onto(layers[0]):
        layers.pop(0)
    base = constraints.real_vector if base is None else base
    return Image(Compose(*layers), base) if layers else base


def _layers(T: Map, inverted: bool) -> list[Map]:
    """The simple maps, or inverses of them, that T or its inverse applies in turn."""
    if isinstance(T, Inverse):
        return _layers(T.map, not inverted)
    if isinstance(T, Chain):
        return [inner for layer in T.layers[:: -1 if inverted else 1] for inner in _layers(layer, inverted)]
    return [Inverse(T) if inverted else T]


def _is_onto(layer: Map) -> bool:
    """Whether a layer is known to take every value."""
    if isinstance(layer, Inverse):
        return isinstance(layer.map, Affine | Bounded | TriangularMap | Section)
    layer = layer.map if isinstance(layer, Section) else layer
    if isinstance(layer, TriangularMap):
        return layer.structure.rectifier is not None and layer.structure.floor > 0
    return isinstance(layer, Affine)


def for_each(function: Callable[..., Any], batch: tuple[int, ...], axis: int = 0) -> Callable[..., Any]:
    """Vectorise over the members of a stack, which is the first argument.

    Their axes are at `axis` in the results, and lead in the arguments.
    """
    for _ in batch:
        function = jax.vmap(function, out_axes=axis)
    return function


def broadcast(method: Callable[[Any, Array], Any], stack: Any, batch: tuple[int, ...], x: Any) -> Any:
    """``method(member, points)`` for a stack of shape `batch`, which broadcasts against points ``(..., dim)``."""
    if not batch:
        return method(stack, x)
    shape = jnp.broadcast_shapes(x.shape[:-1], batch)
    extra = len(shape) - len(batch)
    stack = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, shape[extra:] + leaf.shape[len(batch) :]), stack)
    x = jnp.moveaxis(jnp.broadcast_to(x, (*shape, x.shape[-1])), range(extra, len(shape)), range(len(batch)))
    return for_each(method, batch, extra)(stack, x)
