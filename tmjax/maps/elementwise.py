"""Bijections of the whole line that reshape each coordinate's tails."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from tmjax.core.arrays import as_real, promote
from tmjax.maps.base import ChunkMap


class SinhArcsinh(ChunkMap):
    """T(x) = sinh(power * arcsinh(x)) / power in each coordinate, continued linearly outside ``[lower, upper]``.

    This is the transformation of Jones and Pewsey (2009). Far from 0 it acts like |x|^power: the identity at power 1,
    and a logarithm as the power falls to 0. Each argument is ``(dim,)``, or a scalar for all coordinates.
    """

    power: Array
    lower: Array
    upper: Array

    def __init__(self, power: Any, lower: Any, upper: Any) -> None:
        given = {"power": power, "lower": lower, "upper": upper}
        parts = promote([jnp.atleast_1d(as_real(value, name)) for name, value in given.items()])
        if any(part.ndim > 1 for part in parts) or len({part.size for part in parts} - {1}) > 1:
            raise ValueError(f"power, lower and upper must be (dim,), but have shapes {[p.shape for p in parts]}.")
        self.power, self.lower, self.upper = jnp.broadcast_arrays(*parts)

    @property
    def dim(self) -> int:
        return self.power.shape[-1]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.power.shape[:-1]

    @property
    def width(self) -> int:
        return 4 * self.dim

    @property
    def is_dense(self) -> bool:
        return False

    def _curve(self, x: Array) -> tuple[Array, Array]:
        """The value and the slope, with no linear tails."""
        power = self.power[None]
        value = jnp.sinh(power * jnp.arcsinh(x))
        return value / power, jnp.hypot(value, 1) / jnp.hypot(x, 1)

    def push(self, x: Array) -> tuple[Array, Array]:
        inside = _clip(x, self.lower[None], self.upper[None])
        value, slope = self._curve(inside)
        return value + (x - inside) * slope, jnp.log(slope).sum(axis=1)

    def pull(self, y: Array) -> tuple[Array, Array]:
        power, ends = self.power[None], self._curve(jnp.stack([self.lower, self.upper]))[0]
        inside = _clip(y, ends[:1], ends[1:])
        x = jnp.sinh(jnp.arcsinh(power * inside) / power)
        slope = jnp.hypot(power * inside, 1) / jnp.hypot(x, 1)
        return x + (y - inside) / slope, -jnp.log(slope).sum(axis=1)

    def leading(self, count: int) -> "SinhArcsinh":
        return jax.tree.map(lambda leaf: leaf[:count], self)

    def given(self, head: Array) -> "SinhArcsinh":
        return jax.tree.map(lambda leaf: leaf[len(head) :], self)


class LogTails(ChunkMap):
    """The identity on ``[-knee, knee]``, and ``knee + scale * arcsinh((x - knee) / scale)`` beyond, in each coordinate.

    As the last layer on the way to the standard normal, it changes hardly any draw, but makes the log-density of a
    far point fall like the square of its logarithm. It has no coefficients.
    """

    dim: int = eqx.field(static=True)
    knee: float = eqx.field(static=True, default=4.0)
    scale: float = eqx.field(static=True, default=1.0)

    @property
    def width(self) -> int:
        return 2 * self.dim

    def _split(self, x: Array) -> tuple[Array, Array]:
        inside = _clip(x, -self.knee, self.knee)
        return inside, (x - inside) / self.scale

    def push(self, x: Array) -> tuple[Array, Array]:
        inside, beyond = self._split(x)
        return inside + self.scale * jnp.arcsinh(beyond), -jnp.log(jnp.hypot(beyond, 1)).sum(axis=1)

    def pull(self, y: Array) -> tuple[Array, Array]:
        inside, beyond = self._split(y)
        stretched = jnp.sinh(beyond)
        return inside + self.scale * stretched, jnp.log(jnp.hypot(stretched, 1)).sum(axis=1)

    def leading(self, count: int) -> "LogTails":
        return LogTails(count, self.knee, self.scale)

    def given(self, head: Array) -> "LogTails":
        return LogTails(self.dim - len(head), self.knee, self.scale)


def _clip(x: Array, lower: Any, upper: Any) -> Array:
    """Clip, keeping NaN, with derivative 1 at the limits themselves."""
    return jnp.where(x > upper, upper, jnp.where(x < lower, lower, x))
