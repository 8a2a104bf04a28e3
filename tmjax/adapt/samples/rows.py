"""The samples as the search sees them: distinct, weighted rows in folds, and the basis functions at them."""

from itertools import groupby
from statistics import NormalDist
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.adapt.samples.model import CENTRE, MAX_DEGREE, Term
from tmjax.basis import Basis, Hermite
from tmjax.core.arrays import X64_ADVICE
from tmjax.core.jit import jit_static

FOLDS = 10


class Rows(NamedTuple):
    """Shuffled rows, which make `FOLDS` runs of equal length; the rows added to fill them weigh nothing.

    Attributes:
        columns: ``(dim, n)``.
        weights: they sum to the effective number of rows, so that a weighted loss counts nats of evidence.
        degrees: the highest degree that each column's distinct values can tell apart.
    """

    columns: np.ndarray
    weights: np.ndarray
    degrees: np.ndarray

    @property
    def basis(self) -> Hermite:
        """Polynomials as far out as a few rows reach, and straight lines beyond."""
        reach = NormalDist().inv_cdf(1 - 2 / max(self.weights.sum(), 100))
        return Hermite(bound=min(round(4 * reach) / 4, 4.0))


def as_folds(rng: np.random.Generator, samples: np.ndarray, weights: np.ndarray, dtype: Any) -> Rows:
    """Merge equal rows, so that none is validated against its copy; blur ties; and shuffle."""
    distinct, owner = np.unique(samples[weights > 0], axis=0, return_inverse=True)
    weights = np.bincount(owner.ravel(), weights[weights > 0])
    weights = weights * weights.sum() / (weights**2).sum()
    if weights.sum() < FOLDS - 1e-6:
        raise ValueError(
            f"samples has {len(distinct)} distinct rows, worth {weights.sum():.1f} of equal weight, but "
            f"cross-validation needs at least {FOLDS}. Add samples, or use fit_samples with a map of degree 1."
        )
    columns, levels = zip(*(_blurred(rng, column, dtype) for column in distinct.T))
    slots = np.arange(len(distinct) + -len(distinct) % FOLDS).reshape(-1, FOLDS).T.ravel()
    chosen = rng.permutation(len(distinct))[slots % len(distinct)]
    weights = np.where(slots < len(distinct), weights[chosen], 0)
    return Rows(np.array([column[chosen] for column in columns]), weights, np.minimum(np.array(levels) - 1, MAX_DEGREE))


def _blurred(rng: np.random.Generator, column: np.ndarray, dtype: Any) -> tuple[np.ndarray, int]:
    """A column with a little noise, and its number of distinct values.

    The likelihood of tied values has no maximum, and a density finer than rounding could not be evaluated.
    """
    values, owner, counts = np.unique(column, return_inverse=True, return_counts=True)
    tied = np.maximum(0.03 * np.median(np.diff(values)), 0.02 * spread(column) * counts / len(column)) * (counts > 1)
    rounding = 2 * np.finfo(dtype).eps * spread(column)
    return column + np.maximum(tied[owner], rounding) * rng.normal(size=len(column)), len(values)


def spread(column: np.ndarray) -> float:
    """A standard deviation that a few wild values do not sway."""
    low, high = np.quantile(column, [0.01, 0.99], method="nearest")
    return float((np.clip(column, low, high) if low < high else column).std())


def check_independent(samples: np.ndarray, dtype: Any) -> None:
    """Raise if a column is a linear function of those before it. The limit is the rounding of the data themselves."""
    if len(np.unique(samples, axis=0)) <= samples.shape[1] + 1:
        return
    scaled = samples / np.abs(samples).max(axis=0)
    left = np.abs(np.diagonal(np.linalg.qr(scaled - scaled.mean(axis=0), mode="r")))
    eps = np.finfo(dtype).eps
    if (collinear := np.flatnonzero(left < max(4 * eps, 1e-12) * np.linalg.norm(scaled, axis=0))).size:
        raise ValueError(
            f"Column {collinear[0]} of samples is a linear function of the columns before it, to rounding, so the data "
            f"have no density. Drop that column{'' if eps < 1e-10 else ', or ' + X64_ADVICE}."
        )


class Table:
    """The functions of the columns that have been placed so far, from which features are multiplied together."""

    def __init__(self, rows: Rows, dtype: Any) -> None:
        dim, n = rows.columns.shape
        self.basis, self.weights = rows.basis, rows.weights
        self.values = np.empty((3, dim, MAX_DEGREE + 1, n), dtype)
        self.degrees = np.zeros(dim, int)
        self.covariance = np.zeros((dim, dim))
        self._largest = np.abs(_functions(self.basis, np.linspace(0, 4, n, dtype=dtype))).max(axis=-1)[2]

    def place(self, k: int, column: np.ndarray, degree: int) -> None:
        """Make a standardised column variable k."""
        self.values[:, k], self.degrees[k] = _functions(self.basis, column.astype(self.values.dtype)), degree
        centred = column - np.average(column, weights=self.weights)
        products = self.values[0, : k + 1, 1] @ (self.weights * centred / self.weights.sum())
        self.covariance[k, : k + 1] = self.covariance[: k + 1, k] = products

    def features(self, terms: list[Term]) -> np.ndarray:
        """What the coefficients of some terms multiply, ``(terms, n)``."""
        features = np.ones((len(terms), self.values.shape[-1]))
        for feature, (channel, index) in zip(features, terms):
            family = int(len(set(index)) > 1) if channel == CENTRE else 2
            for variable, repeats in groupby(index):
                feature *= self.values[family, variable, len(list(repeats))]
        return features

    def largest(self, term: Term) -> float:
        """The largest size, anywhere, of a feature outside the centre."""
        return float(np.prod([self._largest[term[1].count(variable)] for variable in set(term[1])]))


@jit_static(0)
def _functions(basis: Basis, x: Array) -> Array:
    """The basis as it stands alone in a centre, in a product there, and anywhere else."""
    families = basis, basis.for_products(), basis.for_slope(own=False)
    return jnp.stack([jnp.stack(family.functions(x, MAX_DEGREE)) for family in families])
