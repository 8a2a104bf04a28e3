"""Proposing orders for the variables."""

import numpy as np

from tmjax.adapt.samples.rows import Rows

_DEGREE = 3
_LEAST_GAIN = 4.0  # nats, below which a variable is not worth moving


def propose_orders(rows: Rows, leading: int) -> list[tuple[int, ...]]:
    """Distinct orders that keep the first `leading` columns in place; the first is the order given.

    An order is judged here by regressing each column on cubics of those before it. That cannot see a changing spread,
    and may then have the direction of a dependence wrong, so the reverse is proposed too.
    """
    dim, n = len(rows.columns), rows.weights.sum()
    gram = _gram(rows)
    head, path = list(range(leading)), _path(np.abs(gram[::_DEGREE, ::_DEGREE]), leading)
    starts = [head + path, head + path[::-1]]
    best = min((_improved(gram, start, leading, n) for start in starts), key=lambda order: _costs(gram, order)[0].sum())
    return list(dict.fromkeys(map(tuple, [range(dim), best, head + best[leading:][::-1]])))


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


def _path(closeness: np.ndarray, leading: int) -> list[int]:
    """The free variables, each next the one closest to those placed. Of a chain, that makes a sparse order."""
    placed, free = list(range(leading)), list(range(leading, len(closeness)))
    while free:
        pull = closeness[placed][:, free].max(axis=0) if placed else -np.sort(closeness, axis=0)[-3:].sum(axis=0)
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
