"""Looking for folds in the maps of a distribution.

The preimages of a batch do not show a fold if the inverse keeps to one branch, as it does for x^2. So the
determinant is also checked at fixed points that are typical of the base distribution.
"""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from tmjax.core.arrays import common_dtype, promote
from tmjax.core.chunks import map_points
from tmjax.core.jit import jit
from tmjax.maps.base import Map
from tmjax.maps.compose import Compose, then
from tmjax.maps.folds import warn_if_folded, with_orientation

if TYPE_CHECKING:
    from tmjax.distributions import Distribution

_PROBES = 1024


def checked_log_prob(distribution: "Distribution", x: Any, stacklevel: int) -> Array:
    """The `log_prob` of a pushforward, called eagerly, with a warning if its map is seen to fold."""
    T, base = _unwind(distribution)
    if T is None:
        return distribution.log_prob(x)
    log_prob, signs = _log_prob_with_orientation(T, base, x)
    warn_if_folded(signs, _typical_orientations(T, base), stacklevel=stacklevel + 1)
    return log_prob


def check_folds(distribution: "Distribution", stacklevel: int) -> None:
    """Warn if the map of a pushforward folds where its base has mass."""
    T, base = _unwind(distribution)
    if T is not None:
        warn_if_folded(_typical_orientations(T, base), stacklevel=stacklevel + 1)


def _unwind(distribution: Any) -> tuple[Map | None, "Distribution"]:
    """The maps of nested pushforwards as one, if there are any, and the distribution beneath them."""
    layers: list[Map] = []
    while isinstance(getattr(distribution, "map", None), Map) and hasattr(distribution, "base"):
        layers.insert(0, distribution.map)
        distribution = distribution.base
    return Compose(*layers) if layers else None, distribution


def _typical_orientations(T: Map, base: "Distribution") -> Array:
    try:
        layers = base.from_normal()
    except ValueError:  # The draws only look for a fold, so any fixed key serves.
        return _orientations(T, base.sample(jax.random.key(0), _PROBES))
    normal = np.random.default_rng(0).normal(size=(_PROBES, T.dim)).astype(common_dtype(T))
    return _orientations(T, Compose(*layers)(normal) if layers else normal)


@jit
def _orientations(T: Map, z: Any) -> Array:
    T, z = promote((T, z))
    return map_points(lambda chunk: with_orientation(T.push, chunk)[1], z, T.width)


@jit
def _log_prob_with_orientation(T: Map, base: "Distribution", x: Array) -> tuple[Array, Array]:
    T, base, x = promote((T, base, x))

    def evaluate(chunk: Array) -> tuple[Array, Array]:
        result, signs = with_orientation(T.pull, chunk)
        return then(result, lambda z: (z, base.log_density(z)))[1], signs

    return map_points(evaluate, x, max(T.width, base.width))
