"""Users' log-densities, and what maps make of them."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from tmjax.core.arrays import (
    as_points,
    promote,
)
from tmjax.core.chunks import map_points
from tmjax.core.devices import on_any_mesh
from tmjax.core.jit import jit
from tmjax.core.tracing import Traced, trace_scalar
from tmjax.maps.base import Map, check_map
from tmjax.maps.compose import then

LogDensity = Callable[[Array], Any]


def pullback(T: Map, log_density: LogDensity) -> Callable[[Any], Array]:
    """The log-density ``z -> log_density(T(z)) + log |det T'(z)|``, which takes points ``(..., dim)``.

    If T fits the target well, this is close to the reference, up to a constant.
    """
    check_map(T, "T")

    @on_any_mesh
    def pulled(z: Any) -> Array:
        S, z = promote((T, as_points(z, T.dim, "z")))
        return pulled_back(S, trace_density(log_density, T.dim, z.dtype), z)

    return pulled


def trace_density(log_density: Any, dim: int, dtype: Any) -> Traced:
    """Snapshot a user's log-density, or a distribution's, as a pytree that evaluates one point."""
    point = jax.ShapeDtypeStruct((dim,), dtype)
    return trace_scalar(getattr(log_density, "log_prob", log_density), point, name="log_density")


@jit
def pulled_back(T: Map, target: Traced, z: Array) -> Array:
    """`pullback` at points of the map's dtype, for a target that has been traced."""

    def evaluate(chunk: Array) -> Array:
        return then(T.push(chunk), lambda x: (x, jax.vmap(target)(x)))[1]

    return map_points(evaluate, z, max(T.width, target.width))
