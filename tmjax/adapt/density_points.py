"""Points of the reference for an adaptive density fit, and the figures by which its rounds are compared."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.special import ndtr

from tmjax.core.arrays import check_key

_SALT = 0x7F4A7C15  # Without it, key 0 would draw nodes equal to the data that users simulate from NumPy's seed 0.
_WIDE = 2.0
_FARTHEST = 5.5  # One standard normal number in 26 million is larger.


class Record(NamedTuple):
    """The account of a round. `error` is the standard error of the diagnostic."""

    loss: float
    diagnostic: float
    error: float
    coefficients: int = 0
    nodes: int = 0
    gradient_norm: float = np.nan
    evaluations: int = 0

    @classmethod
    def measure(cls, log_pullback: np.ndarray, z: np.ndarray, weights: np.ndarray) -> "Record":
        """The figures of a map whose pullback has these values at weighted points of the reference."""
        with np.errstate(invalid="ignore", over="ignore"):
            log_reference = -(z.astype(float) ** 2).sum(axis=1) / 2
            ratio = log_pullback - log_reference
            halves = (ratio - weights @ ratio) ** 2 / 2
            diagnostic = np.inf if weights @ ratio == -np.inf else weights @ halves
            error = float(np.linalg.norm(weights * (halves - diagnostic)))
            return cls(
                z.shape[1] / 2 - weights @ ratio, diagnostic, error
            )  # The reference's part of the loss is known.


def as_seed(key: Array) -> list[int]:
    """The numbers in a key, from which NumPy draws nodes of any shape with nothing to compile."""
    check_key(key)
    return [_SALT, *np.asarray(jax.random.key_data(key)).tolist()]


def wide_points(rng: np.random.Generator, n: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """At least `n` weighted Sobol points that stand for the standard normal, and visit its tails far more often.

    A polynomial map errs most in the tails, where a few points rule the variance diagnostic. So about one coordinate
    of each point is drawn twice as wide. No weight is more than 4 times the mean.
    """
    from scipy.stats import qmc  # slow to import

    share, grid = min(0.5, 1 / dim), np.linspace(-_FARTHEST, _FARTHEST, 2001)
    levels = (1 - share) * ndtr(grid) + share * ndtr(grid / _WIDE)
    uniform = qmc.Sobol(dim, rng=rng).random_base2((n - 1).bit_length())
    z = np.interp(levels[0] + uniform * (levels[-1] - levels[0]), levels, grid)
    weights = 1 / (1 - share + share / _WIDE * np.exp(z**2 * (1 - _WIDE**-2) / 2)).prod(axis=1)
    return z, weights / weights.sum()


def has_stalled(records: list[Record], patience: int) -> bool:
    """Whether the last `patience` rounds have gained less than a tenth of the diagnostic."""
    if len(records) <= patience:
        return False
    if np.isinf((all_scores := scores(records))[:-patience].min()):
        return not np.isfinite(all_scores).any()
    gain = all_scores[:-patience].min() - all_scores[-patience:].min()
    return not gain > records[all_scores.argmin()].diagnostic / 10


def scores(records: list[Record]) -> np.ndarray:
    """Two measures of the KL divergence, added. The loss shows what the diagnostic cannot: a part left uncovered."""
    sums = np.array([record.loss + record.diagnostic + 2 * record.error for record in records])
    return np.where(np.isfinite(sums), sums, np.inf)
