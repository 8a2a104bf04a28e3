"""Inverting a triangular map, one component after another."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.maps.roots import Bracket, solve_scalars
from tmjax.maps.triangular.plan import Plan

# Where a component that may not be monotone is searched for a crossing.
_GRID = np.concatenate([[-1e12], np.sinh(np.linspace(-8, 8, 129)), [1e12]])


def invert(plan: Plan, coefficients: Array, y: Array, head: Array | None = None) -> tuple[Array, Array]:
    """Solve T(x) = y for y ``(dim, n)``, giving x and the inverse's log-determinant.

    With `head`, the leading inputs are known, and y and the results cover only the remaining components.
    """
    known, n = 0 if head is None else len(head), y.shape[1]
    dim = known + len(y)
    fixed, carried = zip(*(layout.start(layout.weights(coefficients), n) for layout in plan.layouts))
    inputs = jnp.zeros((dim, n), y.dtype)
    if head is not None:
        inputs = inputs.at[:known].set(head[:, None])
    table = jnp.stack(plan.earlier(inputs))

    def contract(carried: Any, k: Array, table: Array) -> tuple[Any, Any]:
        steps = (layout.step(f, c, k, table) for layout, f, c in zip(plan.layouts, fixed, carried))
        return tuple(zip(*steps))

    def solve(state: Any, item: Any) -> tuple[Any, Array]:
        (carried, table, log_det, verdict), (k, target) = state, item
        carried, b = contract(carried, k, table)
        x, outcome = _solve(plan, b, target)
        table = jax.lax.dynamic_update_index_in_dim(table, jnp.stack(plan.earlier(x)), k, axis=1)
        log_det = log_det - plan.component(b, x).log_slope
        return (carried, table, log_det, jnp.where(verdict == 0, outcome, verdict)), x

    if known:
        carried = jax.lax.fori_loop(0, known, lambda k, carried: contract(carried, k, table)[0], carried)
    zeros = jnp.zeros(n, y.dtype)
    (_, _, log_det, verdict), x = jax.lax.scan(solve, (carried, table, zeros, zeros), (jnp.arange(known, dim), y))
    return jnp.where((verdict == 0)[None], x, jnp.nan), jnp.where(verdict == 0, log_det, verdict)


def _value_and_slope(plan: Plan, b: Any, x: Array) -> tuple[Array, Array]:
    return plan.component(b, x)[:2]


def _solve(plan: Plan, b: Any, y: Array) -> tuple[Array, Array]:
    f = partial(_value_and_slope, plan)
    far = jnp.full_like(y, jnp.inf)
    anywhere = Bracket(jnp.zeros_like(y), -far, far, jnp.ones_like(y))
    if plan.integral is None or not plan.is_monotone:
        return solve_scalars(f, math.inf, b, y, jax.lax.stop_gradient(_search_grid(f, b, y, anywhere)))
    # Moving the offset to the other side keeps a large one from drowning the integral in rounding.
    offset, slope = b
    return solve_scalars(f, plan.integral.bound, (jnp.zeros_like(offset), slope), y - offset[0], anywhere)


def _search_grid(f: Any, b: Any, y: Array, otherwise: Bracket) -> Bracket:
    """Bracket the rising crossing nearest to 0, or failing that the nearest falling one."""
    grid = jnp.asarray(_GRID, y.dtype)
    values = f(jax.tree.map(lambda part: part[:, None], b), jnp.broadcast_to(grid[:, None], (len(grid), len(y))))[0]
    miss = values - y[None]
    rises, falls = (miss[:-1] < 0) & (miss[1:] >= 0), (miss[:-1] > 0) & (miss[1:] <= 0)
    cells = jnp.abs(jnp.arange(len(grid) - 1, dtype=y.dtype) - (len(grid) - 2) / 2)[:, None]
    cost = jnp.where(rises, cells, jnp.where(falls, cells + len(grid), jnp.inf))
    cell, best = cost.argmin(axis=0), cost.min(axis=0)
    lower, upper = grid[cell], grid[cell + 1]
    start = jnp.where(lower < 0, upper, lower)
    found = Bracket(start, lower, upper, jnp.where(best < len(grid), 1, -jnp.ones_like(y)))
    return jax.tree.map(partial(jnp.where, best < jnp.inf), found, otherwise)
