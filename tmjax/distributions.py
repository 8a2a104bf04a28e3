"""Distributions: the normal, and what maps make of it."""

import abc
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.core.algebra import matmul
from tmjax.core.arrays import (
    as_count,
    as_points,
    as_real,
    cast,
    check_finite,
    check_key,
    common_dtype,
    is_traced,
    promote,
)
from tmjax.core.chunks import map_points
from tmjax.core.devices import on_any_mesh
from tmjax.core.jit import jit, jit_static
from tmjax.core.module import Module
from tmjax.core.tracing import Keyed, trace_scalar
from tmjax.folding import check_folds, checked_log_prob
from tmjax.maps.affine import Affine
from tmjax.maps.base import Map, can_see_folds, check_map
from tmjax.maps.compose import then

Shape = int | Sequence[int]
LogDensity = Callable[[Array], Any]


class Distribution(Module):
    """A distribution on R^dim. A subclass gives `dim`, `draw` and `log_density`."""

    if TYPE_CHECKING:

        @property
        def dim(self) -> int: ...

    else:
        dim: eqx.AbstractVar[int]

    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Draw points of shape ``(*shape, dim)``."""
        check_key(key)
        return _sample(self, key, as_shape(shape), False)

    def sample_and_log_prob(self, key: Array, shape: Shape = ()) -> tuple[Array, Array]:
        """The draws of `sample` with their log-densities, for less work than two calls."""
        check_key(key)
        return _sample(self, key, as_shape(shape), True)

    def log_prob(self, x: Any) -> Array:
        """The log-density at x ``(..., dim)``: -inf outside the support, and NaN where x is or a solve failed."""
        return _log_prob(self, as_points(x, self.dim, "x"))

    def condition(self, values: Any) -> "Distribution":
        """The distribution of the remaining coordinates, given that the leading ones equal `values`."""
        values = jnp.atleast_1d(as_real(values, "values"))
        if values.ndim != 1 or len(values) >= self.dim:
            raise ValueError(
                f"values has shape {values.shape}, but must be a vector of fewer than dim={self.dim} leading "
                "coordinates. To condition on many vectors, use jax.vmap."
            )
        check_finite(values, "values")
        return self.given(values) if len(values) else self

    def marginal(self, count: int) -> "Distribution":
        """The distribution of the first `count` coordinates."""
        return self if as_count(count, "count", 1, self.dim) == self.dim else self.leading(int(count))

    # What a subclass states.

    @abc.abstractmethod
    def draw(self, key: Array, n: int, dtype: Any) -> tuple[Array, Array]:
        """`n` points and their log-densities."""

    @abc.abstractmethod
    def log_density(self, x: Array) -> Array:
        """`log_prob` for a chunk ``(n, dim)``."""

    @property
    def width(self) -> int:
        """Roughly how many numbers the evaluation of one point holds at once."""
        return self.dim

    def given(self, head: Array) -> "Distribution":
        """`condition`, after its checks."""
        raise self._lacks("conditionals")

    def leading(self, count: int) -> "Distribution":
        """`marginal`, after its checks."""
        raise self._lacks("marginals")

    def from_normal(self) -> list[Map]:
        """The maps that carry the standard normal to this distribution."""
        raise self._lacks("map from the standard normal, which would carry a rule's nodes to it")

    def _lacks(self, what: str) -> Exception:
        return ValueError(f"This {type(self).__name__} has no {what}. Use a Normal, or a Pushforward of one.")


class StandardNormal(Distribution):
    """N(0, I) in `dim` dimensions."""

    dim: int = eqx.field(static=True, converter=partial(as_count, name="dim"))

    def draw(self, key: Array, n: int, dtype: Any) -> tuple[Array, Array]:
        x = jax.random.normal(key, (n, self.dim), dtype)
        return x, self.log_density(x)

    def log_density(self, x: Array) -> Array:
        return -0.5 * (x**2).sum(axis=1) - 0.5 * self.dim * math.log(2 * math.pi)

    def given(self, head: Array) -> Distribution:
        return StandardNormal(self.dim - len(head))

    def leading(self, count: int) -> Distribution:
        return StandardNormal(count)

    def from_normal(self) -> list[Map]:
        return []


class Foreign(Distribution):
    """Another library's distribution of vectors, with ``sample(key, shape)`` and ``log_prob(x)``, held fixed."""

    distribution: Keyed = eqx.field(static=True)
    dim: int = eqx.field(static=True)

    def draw(self, key: Array, n: int, dtype: Any) -> tuple[Array, Array]:
        x = jnp.asarray(self.distribution.value.sample(key, (n,)), dtype).reshape(n, self.dim)
        return x, self.log_density(x)

    def log_density(self, x: Array) -> Array:
        # A batch of independent scalars gives one term for each coordinate.
        return jax.vmap(lambda point: self.distribution.value.log_prob(point).sum())(x).astype(x.dtype)


def as_distribution(distribution: Any, dim: int, name: str) -> Distribution:
    """Check a base or a reference; `None` is the standard normal."""
    if distribution is None:
        return StandardNormal(dim)
    if isinstance(distribution, Distribution):
        found = distribution.dim
    elif hasattr(distribution, "sample") and hasattr(distribution, "log_prob"):
        found = jax.eval_shape(lambda: distribution.sample(jax.random.key(0), ())).size
        distribution = Foreign(Keyed(id(distribution), distribution), dim)
    else:
        raise TypeError(
            f"{name} must be a distribution, with sample and log_prob, but is a {type(distribution).__name__}."
        )
    if found != dim:
        raise ValueError(f"{name} has dimension {found}, but the map has dimension {dim}.")
    return distribution


class Pushforward(Distribution):
    """The distribution of T(z) for z from `base`, by default the standard normal.

    Its log-density at x is ``base.log_prob(z) - log |det T'(z)|``, where T(z) = x.
    """

    map: Map
    base: Distribution

    def __init__(self, T: Map, base: Any = None) -> None:
        check_map(T, "T")
        self.map, self.base = T, as_distribution(base, T.dim, "base")

    @property
    def dim(self) -> int:
        return self.map.dim

    @property
    def width(self) -> int:
        return max(self.map.width, self.base.width)

    def log_prob(self, x: Any) -> Array:
        x = as_points(x, self.dim, "x")
        return checked_log_prob(self, x, stacklevel=2) if can_see_folds(self, x) else _log_prob(self, x)

    def sample_and_log_prob(self, key: Array, shape: Shape = ()) -> tuple[Array, Array]:
        if can_see_folds(self, key):
            check_folds(self, stacklevel=2)
        return super().sample_and_log_prob(key, shape)

    def draw(self, key: Array, n: int, dtype: Any) -> tuple[Array, Array]:
        z, log_prob = self.base.draw(key, n, dtype)
        x, log_det = self.map.forward_and_log_det(z)
        return x, jnp.where(log_det == -jnp.inf, jnp.nan, log_prob - log_det)

    def log_density(self, x: Array) -> Array:
        self.map.check_single()
        return then(self.map.pull(x), lambda z: (z, self.base.log_density(z)))[1]

    def given(self, head: Array) -> Distribution:
        z = self.map.leading(len(head)).inverse(head)
        if not is_traced(z) and not np.isfinite(z).all():
            raise ValueError(f"Cannot condition on {head}: these values are outside the support of the distribution.")
        return Pushforward(self.map.given(z), self.base.given(z))

    def leading(self, count: int) -> Distribution:
        return Pushforward(self.map.leading(count), self.base.leading(count))

    def from_normal(self) -> list[Map]:
        return [*self.base.from_normal(), self.map]


class Normal(Pushforward):
    """N(mean, cov). `cov` is ``(dim, dim)``, or a scalar or ``(dim,)`` of variances."""

    map: Affine

    def __init__(self, mean: Any, cov: Any) -> None:
        mean, cov = jnp.atleast_1d(as_real(mean, "mean")), jnp.asarray(as_real(cov, "cov"))
        if mean.ndim != 1 or cov.shape not in ((), mean.shape, mean.shape * 2):
            raise ValueError(f"mean has shape {mean.shape} and cov {cov.shape}; (dim,) and (dim, dim) were expected.")
        check_finite(mean, "mean")
        factor = jnp.linalg.cholesky(cov) if cov.ndim == 2 else jnp.sqrt(jnp.where(cov > 0, cov, jnp.nan))
        if not is_traced(factor):
            known = np.asarray(cov)
            symmetric = np.abs(known - known.T).max() <= 1e-4 * np.abs(known).max()
            if not (np.isfinite(factor).all() and symmetric):
                raise ValueError(
                    "cov must be symmetric and positive definite. Pass the covariance, not a factor of it."
                )
        self.map, self.base = Affine(mean, factor, lower=True), StandardNormal(len(mean))

    @property
    def mean(self) -> Array:
        return self.map.shift

    @property
    def cov(self) -> Array:
        factor = jnp.tril(self.map.matrix) if self.map.is_dense else jnp.diag(self.map.matrix)
        return matmul(factor, factor.T)


def pullback(T: Map, log_density: LogDensity) -> Callable[[Any], Array]:
    """The log-density ``z -> log_density(T(z)) + log |det T'(z)|``, which takes points ``(..., dim)``.

    If T fits the target well, this is close to the reference, up to a constant.
    """
    check_map(T, "T")

    @on_any_mesh
    def pulled(z: Any) -> Array:
        S, z = promote((T, as_points(z, T.dim, "z")))
        return _pulled(S, trace_density(log_density, T.dim, z.dtype), z)

    return pulled


def trace_density(log_density: Any, dim: int, dtype: Any) -> Callable[[Array], Array]:
    """Snapshot a user's log-density, or a distribution's, as a pytree that evaluates one point."""
    point = jax.ShapeDtypeStruct((dim,), dtype)
    return trace_scalar(getattr(log_density, "log_prob", log_density), point, name="log_density")


def as_shape(shape: Shape) -> tuple[int, ...]:
    """The shape of some draws, from one integer or several."""
    return tuple(as_count(n, "shape", 0) for n in (shape if np.iterable(shape) else (shape,)))


@jit
def _pulled(T: Map, target: Callable[[Array], Array], z: Array) -> Array:
    return map_points(lambda chunk: then(T.push(chunk), lambda x: (x, jax.vmap(target)(x)))[1], z, T.width)


@jit_static(2, 3)
def _sample(distribution: Distribution, key: Array, shape: tuple[int, ...], with_log_prob: bool) -> Any:
    dtype = common_dtype(distribution)
    x, log_prob = cast(distribution, dtype).draw(key, math.prod(shape), dtype)
    x = x.reshape(*shape, distribution.dim)
    return (x, log_prob.reshape(shape)) if with_log_prob else x


@jit
def _log_prob(distribution: Distribution, x: Array) -> Array:
    distribution, x = promote((distribution, x))

    def evaluate(chunk: Array) -> Array:
        at_infinity = jnp.abs(chunk).sum(axis=1) == jnp.inf
        return jnp.where(at_infinity, -jnp.inf, distribution.log_density(chunk))

    return map_points(evaluate, x, distribution.width)
