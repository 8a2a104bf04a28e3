"""The fast objective for fitting a triangular map to samples.

With a standard normal reference the loss is quadratic in the offsets, so least squares eliminates them, and the
gradient in the slopes at the best offsets is the gradient of what is left. The slopes' coefficients are whitened by
the Gram matrix of their terms. L-BFGS then needs 10 to 20 steps, in any dimension.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from tmjax.core.arrays import matmul
from tmjax.core.chunks import accumulate
from tmjax.fit.minimize import Objective
from tmjax.fit.objective import FixedPoints
from tmjax.fit.standardize import Standardized
from tmjax.maps.triangular.features import Nested, TermList, products, ranks, scatter, take
from tmjax.maps.triangular.map import TriangularMap
from tmjax.maps.triangular.plan import Plan

_MOST_ENTRIES = 50_000_000  # in the Gram matrices of either part


def can_profile(T: Any) -> bool:
    """Whether `Profiled` applies to a map."""
    if not (isinstance(T, TriangularMap) and T.plan.is_monotone and T.structure.sizes.any(axis=0).all()):
        return False
    offset, (_, rows, columns) = T.plan.offset, T.plan.offset.shape
    entries = max(columns**2 * (1 if isinstance(offset, Nested) else rows), T.dim * T.structure.sizes[:, 1].max() ** 2)
    return rows == T.dim and bool((offset.terms.scale == 1).all()) and entries <= _MOST_ENTRIES


class Profiled(Objective):
    """`full`, as a function of whitened changes to the slopes alone.

    Attributes:
        offset_roots: inverse Cholesky factors of the Gram matrices of the offsets' features. A dense map has one,
            whose leading blocks serve all its components.
        slope_roots: the same for the terms of each component's slope.
    """

    full: FixedPoints
    offset_roots: Array
    slope_roots: Array
    start: Array

    @classmethod
    def build(cls, full: FixedPoints) -> "Profiled":
        plan = _triangular(full.template).plan
        assert plan.slope is not None
        points, weights, _ = full.chunks
        l2 = full.penalties.l2

        def gram(chunk: tuple[Array, Array]) -> tuple[Array, None]:
            features = _offset_features(plan, plan.table(chunk[0].T)) * jnp.sqrt(chunk[1])[None, None]
            return matmul(features, features.swapaxes(1, 2)), None

        grams = accumulate(gram, (points, weights))[0]
        used = _used(plan)[-len(grams) :]
        offset_roots = _inverse_roots(grams, used, 2 * l2, (10 + used.shape[1]) * jnp.finfo(grams.dtype).eps)
        slope_roots = _slope_roots(plan, plan.slope.terms, points.reshape(-1, points.shape[-1]), weights.ravel(), l2)
        return cls(full, offset_roots, slope_roots, jnp.zeros(len(plan.slope.terms.slot), points.dtype))

    @property
    def well_scaled(self) -> bool:
        return True

    def default_tol(self) -> float:
        # In these units sampling noise is 1 / sqrt(n), and the loss is within about tol^2 of its minimum.
        return 1e-5 if self.start.dtype == np.float64 else 1e-3

    def coefficients(self, parameters: Array) -> Array:
        """All the coefficients, with the best offsets for these slopes."""
        plan = _triangular(self.full.template).plan
        offset, slope, integral = plan.offset, plan.slope, plan.integral
        assert slope is not None and integral is not None
        places = (slope.terms.component, ranks(slope.terms.component))
        padded = jnp.zeros(self.slope_roots.shape[:2], parameters.dtype).at[places].set(parameters)
        change = jnp.einsum("kij,ki->kj", self.slope_roots, padded, precision="highest")[places]
        coefficients = self.full.start.at[slope.terms.coefficient].add(change)
        slope_weights = slope.weights(jax.lax.stop_gradient(coefficients))

        def correlate(chunk: tuple[Array, Array, Any]) -> tuple[Array, None]:
            x, weights, (moments, _) = chunk[0].T, *chunk[1:]
            table = plan.table(x)
            area = integral(slope.contract(slope_weights, table), x, moments)[0] * weights[None]
            features = _offset_features(plan, table)
            return matmul(area.reshape(len(features), -1, len(weights)), features.swapaxes(1, 2)), None

        products_with_area = accumulate(correlate, self.full.chunks)[0]
        whitened = matmul(products_with_area, self.offset_roots.swapaxes(1, 2))
        best = -matmul(jnp.where(_used(plan).reshape(whitened.shape), whitened, 0), self.offset_roots)
        return coefficients.at[offset.terms.coefficient].set(best.reshape(offset.shape)[offset.places])

    def loss(self, parameters: Array, step: Array) -> Array:
        return self.full.loss(self.coefficients(parameters), step)

    def solution(self, parameters: Array) -> Standardized:
        return self.full.solution(self.coefficients(parameters))


def _triangular(template: Standardized) -> Any:
    return template.split_fixed()[1]


def _offset_features(plan: Plan, table: Array) -> Array:
    """``(groups, features, n)``: one group for a dense map, and one for each component of a sparse one."""
    features = products(table, plan.offset.factors)
    return features.reshape(-1, *features.shape[-2:])


def _used(plan: Plan) -> np.ndarray:
    """Which columns of the offsets' layout each component uses."""
    return scatter(plan.offset.shape[1:], plan.offset.places[1:], np.array(True))


def _inverse_roots(grams: Array, used: np.ndarray, ridge: Any, jitter: Any) -> Array:
    """Inverse Cholesky factors, with `jitter` relative to the diagonal so that collinear features do no harm."""
    eye = jnp.broadcast_to(jnp.eye(used.shape[1], dtype=grams.dtype), grams.shape)
    grams = jnp.where(used[:, :, None] & used[:, None, :], grams, eye)
    return solve_triangular(jnp.linalg.cholesky(grams + eye * (ridge + jitter * (grams + 1e-3))), eye, lower=True)


def _slope_roots(plan: Plan, terms: TermList, points: Array, weights: Array, l2: Any) -> Array:
    places = (terms.component, ranks(terms.component))
    shape = (terms.dim, int(places[1].max()) + 1)
    stride = max(1, len(points) // max(2048, 16 * shape[1]))  # This is only a preconditioner: some points will do.
    x, weights = points[::stride].T, weights[::stride]
    table, own = plan.table(x), jnp.stack(terms.own(x), axis=1)
    root_weights = jnp.sqrt(weights / jnp.maximum(weights.sum(), jnp.finfo(weights.dtype).tiny))

    def gram(component: tuple[Array, ...]) -> Array:
        functions, factors, slots = component
        values = products(table, factors) * take(functions, slots) * root_weights[None]
        return matmul(values, values.T)

    factors = scatter((*shape, terms.factors.shape[1]), places, terms.factors)
    grams = jax.lax.map(gram, (own, factors, scatter(shape, places, terms.slot)))
    return _inverse_roots(grams, scatter(shape, places, np.array(True)), l2 / 2, 1e-4)
