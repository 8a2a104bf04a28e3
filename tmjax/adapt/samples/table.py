"""The basis functions at the rows, from which features are multiplied together."""

import math
from itertools import groupby
from typing import Any

import numpy as np

from tmjax.adapt.samples.model import CENTRE, MAX_DEGREE, Term, monomials
from tmjax.basis import Hermite


class Table:
    """The functions of the standardised columns that have been placed so far.

    They come from the basis's own recurrence, on the host, since compiling them would take longer than a small search.
    """

    def __init__(self, basis: Hermite, dim: int, weights: np.ndarray, dtype: Any) -> None:
        self.basis, self.weights = basis, weights
        self.values = np.empty((dim, MAX_DEGREE + 1, len(weights)), dtype)
        self.degrees = np.zeros(dim, int)
        self.covariance = np.zeros((dim, dim))
        self.uses = np.zeros(2, int)  # how often a loss, and a gradient, has been evaluated on it

        # Where a function stops changing: in a product in the centre, and anywhere outside the centre.
        self._cap: float = basis.for_products().cap  # type: ignore[attr-defined]
        self._bound = basis.for_slope(own=False).flat_beyond(MAX_DEGREE)
        self._ends = {limit: self._functions(np.array([-limit, limit])) for limit in (self._cap, self._bound)}
        self._largest = np.abs(self._functions(np.linspace(0, self._bound, 200))).max(axis=1)

    def _functions(self, x: np.ndarray) -> np.ndarray:
        inside, rows = np.clip(x, -self._bound, self._bound), monomials(self.basis, MAX_DEGREE + 1)
        powers, far = np.vander(inside, len(rows), increasing=True).T, np.flatnonzero(x != inside)
        values = rows @ powers
        values[:, far] += (x - inside)[far] * ((rows * np.arange(len(rows)))[:, 1:] @ powers[:-1, far])
        return values

    def place(self, k: int, column: np.ndarray, degree: int = MAX_DEGREE) -> None:
        """Make a standardised column variable k, to be used up to `degree`."""
        self.values[k], self.degrees[k] = self._functions(column), degree
        centred = self.weights * (column - np.average(column, weights=self.weights)) / self.weights.sum()
        self.covariance[k, : k + 1] = self.covariance[: k + 1, k] = self.values[: k + 1, 1] @ centred

    def features(self, terms: list[Term]) -> np.ndarray:
        """What the coefficients of some terms multiply, ``(terms, n)``."""
        features = np.ones((len(terms), len(self.weights)))
        for feature, (channel, index) in zip(features, terms):
            limit = self._bound if channel != CENTRE else self._cap if len(set(index)) > 1 else None
            for variable, repeats in groupby(index):
                factor = self.values[variable, degree := len(list(repeats))]
                if limit is not None:
                    x, factor = self.values[variable, 1], factor.copy()
                    factor[x < -limit], factor[x > limit] = self._ends[limit][degree]
                feature *= factor
        return features

    def largest(self, term: Term) -> float:
        """The largest size, anywhere, of a feature outside the centre."""
        return math.prod(self._largest[term[1].count(variable)] for variable in set(term[1]))
