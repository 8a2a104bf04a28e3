"""The integral from 0 to x of the slope g(h(t)), where ``h(t) = sum over s of b[s] * own[s](t)``."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.basis.families import Polynomials, clamp
from tmjax.maps.triangular.features import Functions
from tmjax.maps.triangular.rectifiers import Rectifier

_MOST_PANELS = 500


class Integral:
    """Integrates up to `bound`, beyond which the slope is constant and the rest is one product.

    A squared polynomial is integrated exactly, by just enough Gauss nodes, so the result is monotone whatever the
    coefficients. Anything else gets a Gauss rule on each of some fixed panels: a rule that stretched over all of
    ``[0, x]`` would lose the integrand's features as x grows, and could then decrease.
    """

    def __init__(self, own: Functions, rectifier: Rectifier, floor: float, nodes: int | None) -> None:
        self.own, self.rectifier, self.floor = own, rectifier, floor
        self.bounds = {basis.flat_beyond(degrees[-1]) for basis, degrees in zip(own.bases, own.degrees)}
        self.bound = max(self.bounds, default=0.0)
        degree = max((degrees[-1] for degrees in own.degrees), default=0)
        polynomial = len(self.bounds) == 1 and all(
            isinstance(basis, Polynomials) and (basis.bound is None or basis.tail == "constant") for basis in own.bases
        )
        self.exact = degree == 0 == self.bound or (polynomial and rectifier.root is not None)
        self.nodes = degree + 1 if self.exact else nodes or 24 + 2 * degree
        points, weights = np.polynomial.legendre.leggauss(self.nodes)
        self.rule = (points + 1) / 2, weights / 2

    def h(self, b: Any, t: Array) -> Array:
        return jnp.broadcast_to(self.own.combine(b, t), t.shape)

    def slope(self, h: Array) -> Array:
        g = self.rectifier.function(h)
        return self.floor + (1 - self.floor) * g if self.floor else g

    def log_slope(self, h: Array) -> Array:
        if self.floor or self.rectifier.stable_log is None:
            return jnp.log(self.slope(h))
        return self.rectifier.stable_log(h)

    def __call__(self, b: Any, x: Array, moments: Any = None) -> tuple[Array, Array]:
        """The integral up to x, and h there. `moments` may be ``self.moments(x)``."""
        inside = clamp(x, self.bound)
        h = self.h(b, inside)
        if moments is not None:
            root = self.rectifier.signed_root
            shifted = [root(b[0]), *(root(weight) - root(jnp.zeros_like(weight)) for weight in b[1:])]
            square = sum(shifted[i] * shifted[j] * moment for (i, j), moment in zip(self._pairs, moments))
            value = self.floor * inside + (1 - self.floor) * square
        elif self.exact:
            terms = [w * self.slope(self.h(b, u * inside)) for u, w in zip(*(a.tolist() for a in self.rule))]
            value = inside * sum(terms[1:], terms[0])
        else:
            rows = [weight[None] for weight in b]
            (value,) = self._on_panels(lambda t: [self.slope(self.h(rows, t))], inside)
        return value if self.bound == math.inf else value + (x - inside) * self.slope(h), h

    def moments(self, x: Array) -> Any:
        """For a square on panels, the integrals of products of two functions, which leave a fit no quadrature to do."""
        if self.exact or self.rectifier.root is None:
            return None

        def pairs(t: Array) -> list[Array]:
            values = self.own(t)
            return [(1 + (i != j)) * values[i] * values[j] for i, j in self._pairs]

        return self._on_panels(pairs, clamp(x, self.bound))

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        return [(i, j) for i in range(len(self.own)) for j in range(i + 1)]

    @cached_property
    def _edges(self) -> np.ndarray:
        step = min(basis.resolution for basis in self.own.bases)
        even = min(self.bound, 32.0)
        edges = [*np.arange(0, even, max(step, even / _MOST_PANELS)), *(even * 4.0 ** np.arange(9)), self.bound]
        kinks = [basis.bound for basis in self.own.bases if isinstance(basis, Polynomials) and basis.bound]
        return np.unique(np.minimum([*edges, *kinks], self.bound))

    def _on_panels(self, integrands: Callable[[Array], list[Array]], x: Array) -> list[Array]:
        """Integrate from 0 to x, skipping the panels that no point reaches."""
        sign = jnp.where(x < 0, -1, jnp.ones_like(x))
        distance = sign * x
        points, weights = (a.astype(x.dtype).reshape(-1, *[1] * x.ndim) for a in self.rule)

        def panel(low: Any, high: Any) -> list[Array]:
            length = sign * (jnp.where(distance > high, high, distance) - low)
            reached = ~(distance <= low) | (low == 0)
            t = jnp.where(reached[None], (sign * low)[None] + points * length[None], 0)
            return [jnp.where(reached, length * (weights * values).sum(axis=0), 0) for values in integrands(t)]

        def add(totals: list[Array], ends: Array) -> tuple[list[Array], None]:
            skip = (distance < ends[0]).all()
            return jax.lax.cond(skip, lambda: totals, lambda: jax.tree.map(jnp.add, totals, panel(*ends))), None

        ends = np.stack([self._edges[:-1], self._edges[1:]], axis=1).astype(x.dtype)
        if len(ends) == 1:
            return panel(*ends[0])
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(panel, *ends[0]))
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, ends)[0]
