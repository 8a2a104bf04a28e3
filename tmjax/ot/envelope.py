"""The minimum of a transport problem, with its derivative from the plan alone, by the envelope theorem."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from tmjax.core.algebra import dot
from tmjax.core.chunks import sum_chunks
from tmjax.ot.kernel import Problem, entries
from tmjax.ot.solver import Solution


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def optimal_cost(problem: Problem, solver: Callable[[Problem], Solution]) -> tuple[Array, Solution]:
    """The minimum, and the solution, which counts as constant."""
    solution = solver(problem)
    return _dual(problem, solution), solution


@partial(optimal_cost.defjvp, symbolic_zeros=True)
def _optimal_cost_jvp(solver: Callable[[Problem], Solution], primals: Any, tangents: Any) -> Any:
    (fixed,), (tangent,) = primals, tangents
    solution = solver(fixed)
    value, kernel = _dual(fixed, solution), solution.kernel
    p, q = solution.scalings(fixed)
    moving = jax.tree.map(lambda leaf: not isinstance(leaf, SymbolicZero), tangent)
    free, rest = eqx.partition(fixed, moving)

    def lagrangian(free: Problem) -> tuple[Array, Array]:
        problem = eqx.combine(free, rest)
        shared = (problem.cost, problem.y, fixed, kernel.g, kernel.epsilon, q)
        transport = sum_chunks(_block_cost, shared, (problem.blocks()[0], *fixed.blocks(kernel.f, p), kernel.matrix))[0]
        return transport + _dual(problem, solution), transport

    _, change, transport = jax.jvp(lagrangian, (free,), (eqx.filter(tangent, moving),), has_aux=True)
    if moving.epsilon:
        change = change + tangent.epsilon * (value - transport) / fixed.epsilon
    return (value, solution), (change, zero_from_primal(solution, symbolic_zeros=True))


def _dual(problem: Problem, solution: Solution) -> Array:
    f, g = solution.potentials()
    return dot(problem.a, f) + dot(problem.b, g)


def _block_cost(shared: Any, rows: Any) -> tuple[Array, Array]:
    """The cost of a block of a fixed plan, as the clouds and the cost move."""
    (cost, y, fixed, g, epsilon, q), (x, fixed_x, f, p, matrix) = shared, rows
    total = cost.total(x, y, p, entries(fixed.costs(fixed_x), f, g, epsilon) if matrix is None else matrix, q)
    return total, jnp.zeros_like(total)
