"""Proposing orders for the variables."""

import numpy as np

from tmjax.adapt.samples.rows import Rows

_DEGREE = 3
_LEAST_GAIN = 4.0  # nats, below which a variable is not worth moving


def propose_orders(rows: Rows, leading: int) -> list[tuple[int, ...]]:
    """Distinct orders that keep the first `leading` columns in place; the first is the order given.

    An order is judged here by regressing each column on cubics of those before it. That cannot see a changing spread,
    and may then have the direction of a dependence wrong. So its best order is joined by the reverse, and by one that
    starts from the variable on which the others depend most.
    """
    dim, n = len(rows.columns), rows.weights.sum()
    gram = _gram(rows)
    head, closeness = list(range(leading)), _closeness(rows)
    ties = np.sort(closeness, axis=0)
    path, from_hub = _path(closeness, leading, -ties[-4:].sum(axis=0)), _path(closeness, leading, ties.sum(axis=0))
    starts = [head + path, head + path[::-1]]
    best = min((_improved(gram, start, leading, n) for start in starts), key=lambda order: _costs(gram, order)[0].sum())
    return list(dict.fromkeys(map(tuple, [range(dim), best, head + best[leading:][::-1], head + from_hub])))


def _gram(rows: Rows) -> np.ndarray:
    """The correlations of the powers of the columns, with each column's powers side by side."""
    weights = rows.weights / rows.weights.sum()

    def standardised(a: np.ndarray) -> np.ndarray:
        a = a - (a @ weights)[:, None]
        return a / np.sqrt(a**2 @ weights)[:, None]

    u = standardised(rows.columns)
    powers = np.stack([u * np.clip(u, -4, 4) ** j for j in range(_DEGREE)], axis=1)
    features = standardised(powers.reshape(-1, len(weights)))
    crowding = min(len(features) / rows.weights.sum(), 1.0)
    return (features * weights) @ features.T + max(0.1 * crowding**4, 1e-9) * np.eye(len(features))


def _closeness(rows: Rows) -> np.ndarray:
    """How strongly each two columns are related, in rank and in distance from the median."""
    ranks = rows.columns.argsort(axis=1).argsort(axis=1) / len(rows.weights) - 0.5
    covariance = np.cov(np.concatenate([ranks, np.abs(ranks)]), aweights=rows.weights)
    squares = covariance**2 / np.outer(np.diagonal(covariance), np.diagonal(covariance))
    return squares.reshape(2, len(ranks), 2, len(ranks)).sum(axis=(0, 2))


def _path(closeness: np.ndarray, leading: int, first: np.ndarray) -> list[int]:
    """The free variables, each next the closest to those placed. With none placed, the highest in `first` starts."""
    placed, free = list(range(leading)), list(range(leading, len(closeness)))
    while free:
        pull = closeness[placed][:, free].max(axis=0) if placed else first
        placed.append(free.pop(int(pull.argmax())))
    return placed[leading:]


def _costs(gram: np.ndarray, order: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The log-deviation of each variable given those before it; and of the last, given each run of leading ones."""
    at = (_DEGREE * np.array(order)[:, None] + np.arange(_DEGREE)).ravel()
    factor = np.linalg.cholesky(gram[np.ix_(at, at)])
    left = np.cumsum(factor[-_DEGREE, ::-1] ** 2)[::-1]
    return np.log(np.diagonal(factor)[::_DEGREE]), 0.5 * np.log(left[::_DEGREE])


def _improved(gram: np.ndarray, order: list[int], leading: int, n: float) -> list[int]:
    """Move one variable at a time to its best place. Two factorisations price every place."""
    for _ in range(5):
        before = order
        for v in before[leading:]:
            others = [w for w in order if w != v]
            (without, own), with_it = _costs(gram, [*others, v]), _costs(gram, [v, *others])[0]
            totals = n * (own + np.concatenate([[0], np.cumsum(without[:-1] - with_it[1:])]))
            place = leading + int(totals[leading:].argmin())
            if totals[place] < totals[order.index(v)] - _LEAST_GAIN:
                order = [*others[:place], v, *others[place:]]
        if order == before:
            break
    return order
