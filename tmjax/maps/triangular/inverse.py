"""Inverting a triangular map, one component after another."""

import math
from collections.abc import Sequence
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


def invert(parts: Sequence[tuple[Plan, Array]], y: Array, head: Array | None = None) -> tuple[Array, Array]:
    """Solve T(x) = y for y ``(n, dim)``, giving x and the inverse's log-determinant.

    `parts` are plans with their coefficients, which T applies in turn to each component's own variable. With `head`,
    the leading inputs are known, and y and the results cover only the remaining components.
    """
    plans, known, n = [plan for plan, _ in parts], 0 if head is None else len(head), len(y)
    inputs = jnp.zeros((known + y.shape[1], n), y.dtype)
    if head is not None:
        inputs = inputs.at[:known].set(head[:, None])
    layouts = [(i, layout) for i, plan in enumerate(plans) for layout in plan.layouts]
    fixed, carried = zip(*(layout.start(layout.weights(parts[i][1]), n) for i, layout in layouts))
    tables = [jnp.stack(plan.earlier(inputs)) for plan in plans]

    def contract(carried: Any, k: Array, tables: list[Array]) -> tuple[Any, ...]:
        return tuple(zip(*(layout.step(f, c, k, tables[i]) for (i, layout), f, c in zip(layouts, fixed, carried))))

    def solve(state: Any, item: Any) -> tuple[Any, Array]:
        (carried, tables, log_det, verdict), (k, x) = state, item
        carried, contracted = contract(carried, k, tables)
        for i, plan in reversed([*enumerate(plans)]):
            b = tuple(part for (owner, _), part in zip(layouts, contracted) if owner == i)
            x, outcome = _solve(plan, b, x)
            log_det, verdict = log_det - plan.component(b, x).log_slope, jnp.where(verdict == 0, outcome, verdict)
        rows = [jnp.stack(plan.earlier(x)) for plan in plans]
        tables = [jax.lax.dynamic_update_index_in_dim(table, row, k, axis=1) for table, row in zip(tables, rows)]
        return (carried, tables, log_det, verdict), x

    if known:
        carried = jax.lax.fori_loop(0, known, lambda k, carried: contract(carried, k, tables)[0], carried)
    zeros, items = jnp.zeros(n, y.dtype), (jnp.arange(known, len(inputs)), y.T)
    (_, _, log_det, verdict), x = jax.lax.scan(solve, (carried, tables, zeros, zeros), items)
    return jnp.where((verdict == 0)[None], x, jnp.nan).T, jnp.where(verdict == 0, log_det, verdict)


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
