"""One component of an adapted map, with the derivatives that its search needs.

With u the standardised columns, output k is

    r = (u_k - centre) * exp(scale)
    y = offset + integral from 0 to r of (1 + sum over j of shape_j He_j(t) / 4)^2 dt
    z = LogTails(sinh(power * arcsinh(y)) / power),    power = 3 / (1 + 2 exp(-tail))

The named quantities are *channels*. Each is a sum of terms: coefficients times products of functions of u_<k.
`assemble` builds the same function from the library's maps.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from tmjax.adapt.margin import Index
from tmjax.basis import Hermite
from tmjax.maps.elementwise import LogTails
from tmjax.maps.triangular.rectifiers import RECTIFIERS

TAIL, CENTRE, SCALE, OFFSET, SHAPE = range(5)  # Channel SHAPE + j multiplies He_j.
MAX_DEGREE = 12
_BOUND = 2.5
SHAPE_BASIS = Hermite(bound=_BOUND, tail="constant")
_ROOT_SCALE = -RECTIFIERS["shifted_square"].root  # type: ignore[operator]
FLOOR = 0.03  # of both slopes: it bounds how far a draw can stray where there are no data
TAIL_LIMIT, _MOST_POWER = 1000.0, 3.0  # The tail's curve is straight beyond this y, so that no far row overflows.

Term = tuple[int, Index]
"""A channel and a multi-index."""

CONSTANTS: list[Term] = [(channel, ()) for channel in range(SHAPE + 1)]


class Rates(NamedTuple):
    """The derivatives of z and of log dz/du_k by each channel, ``(channels, n)``."""

    value: np.ndarray
    log_slope: np.ndarray


class Curve(NamedTuple):
    """An increasing function at some points: its value and slope, and the derivative of the slope's logarithm."""

    value: np.ndarray
    slope: np.ndarray
    bend: np.ndarray


def tail_power(tail: np.ndarray) -> np.ndarray:
    return _MOST_POWER / (1 + (_MOST_POWER - 1) * np.exp(-tail))


def sinh_arcsinh(
    x: np.ndarray, power: np.ndarray, lower: float = -np.inf, upper: float = np.inf
) -> tuple[Curve, Rates]:
    """`SinhArcsinh`, and its derivatives by the logarithm of the power."""
    if x.min() < lower or x.max() > upper:
        inside = np.clip(x, lower, upper)
        curve, rates = sinh_arcsinh(inside, power)
        rise = (x - inside) * curve.slope
        curve = Curve(curve.value + rise, curve.slope, curve.bend * (x == inside))
        return curve, Rates(rates.value + rise * rates.log_slope, rates.log_slope)
    radius = np.sqrt(1 + x * x)
    angle = power * np.copysign(np.log(np.abs(x) + radius), x)
    grown = np.exp(angle)
    cosh = 0.5 * (grown + 1 / grown)
    sinh = grown - cosh
    tanh, value = sinh / cosh, sinh / power
    curve = Curve(value, cosh / radius, (power * tanh - x / radius) / radius)
    return curve, Rates(angle * cosh / power - value, angle * tanh)


class Output:
    """A component at its own variable ``(n,)`` and the values of its channels ``(channels, n)``.

    Attributes:
        z: its value.
        losses: the negative log-density of each row.
    """

    def __init__(self, own: np.ndarray, channels: np.ndarray) -> None:
        self._stretch = FLOOR + (1 - FLOOR) * np.exp(channels[SCALE])
        self._r = (own - channels[CENTRE]) * self._stretch
        self._inside = np.clip(self._r, -_BOUND, _BOUND)

        # The root of the slope as a polynomial in t, whose square has a closed-form integral.
        self._polynomial = _monomials(len(channels) - SHAPE).T @ channels[SHAPE:]
        self._polynomial[0] += 1
        self._powers, self._overlaps = self._integrals(len(self._polynomial))
        self._root = np.einsum("jn,jn->n", self._polynomial, self._powers)
        self._slope = FLOOR + (1 - FLOOR) * self._root**2
        area = FLOOR * self._r + (1 - FLOOR) * np.einsum("jn,jn->n", self._polynomial, self._overlaps)

        self._power = tail_power(channels[TAIL])
        curve, self._by_power = sinh_arcsinh(channels[OFFSET] + area, self._power, -TAIL_LIMIT, TAIL_LIMIT)
        self._curve, self._guard = curve, _log_tails(curve.value)
        self.z = self._guard.value
        slope = self._stretch * self._slope * curve.slope * self._guard.slope
        self.losses = 0.5 * self.z**2 - np.log(slope) + 0.5 * math.log(2 * math.pi)

    def _integrals(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The first `count` powers of the clipped r, and the integrals from 0 to r of their products with the root."""
        size = len(self._polynomial)
        powers = np.ones((count + size - 1, len(self._r)))
        for j in range(1, len(powers)):
            np.multiply(powers[j - 1], self._inside, out=powers[j])
        moments = powers * (self._r - self._inside * (1 - 1 / np.arange(1.0, len(powers) + 1))[:, None])
        overlaps = [np.einsum("jn,jn->n", self._polynomial, moments[j : j + size]) for j in range(count)]
        return powers[:count], np.array(overlaps)

    def rates(self, channels: int) -> Rates:
        """The derivatives by that many channels, which may be more than are in use."""
        size, count = len(self._polynomial), channels - SHAPE
        powers, overlaps = (self._powers, self._overlaps) if count == size else self._integrals(count)
        value, log_slope = np.zeros((2, channels, len(self._r)))

        # First those of y and of log dy/du_k.
        by_root = 2 * (1 - FLOOR) * self._root / self._slope
        rising = np.einsum("j,jn,jn->n", np.arange(1.0, size), self._polynomial[1:], powers[: size - 1])
        bend, share = by_root * rising * (self._r == self._inside), 1 - FLOOR / self._stretch
        value[CENTRE], log_slope[CENTRE] = -self._stretch * self._slope, -self._stretch * bend
        value[SCALE], log_slope[SCALE] = share * self._r * self._slope, share * (1 + self._r * bend)
        value[OFFSET] = 1
        value[SHAPE:] = 2 * (1 - FLOOR) * _monomials(count) @ overlaps
        log_slope[SHAPE:] = by_root * (_monomials(count) @ powers)

        curve, guard = self._curve, self._guard
        log_slope += (curve.bend + guard.bend * curve.slope) * value
        value *= curve.slope * guard.slope
        by_tail = 1 - self._power / _MOST_POWER
        value[TAIL] = by_tail * guard.slope * self._by_power.value
        log_slope[TAIL] = by_tail * (self._by_power.log_slope + guard.bend * self._by_power.value)
        return Rates(value, log_slope)


def _log_tails(x: np.ndarray) -> Curve:
    guard = LogTails
    value, slope, bend = x.copy(), np.ones_like(x), np.zeros_like(x)
    if (far := np.flatnonzero(np.abs(x) > guard.knee)).size:
        knee = np.copysign(guard.knee, x[far])
        beyond = (x[far] - knee) / guard.scale
        value[far], slope[far] = knee + guard.scale * np.arcsinh(beyond), 1 / np.hypot(1, beyond)
        bend[far] = -beyond * slope[far] ** 2 / guard.scale
    return Curve(value, slope, bend)


@cache
def monomials(basis: Hermite, count: int) -> np.ndarray:
    """Row j holds the coefficients of 1, t, t^2, ... in function j of a basis."""
    rows = np.zeros((count + 1, count))
    rows[1, 0] = basis.constant
    for j in range(1, count):
        a, b = basis.recurrence(j - 1)
        rows[j + 1] = a * np.roll(rows[j], 1) - b * rows[j - 1]
    return rows[1:]


def _monomials(count: int) -> np.ndarray:
    """How the shape's channels move the coefficients of the slope's root."""
    return monomials(SHAPE_BASIS, count) / _ROOT_SCALE
