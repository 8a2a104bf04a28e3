"""Optimisers that choose a direction and search along it (Nocedal and Wright, *Numerical Optimization*)."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from tmjax.core.arrays import matmul
from tmjax.fit.solvers.base import Evaluations, Loss, Move, Point, Solver, dot, moved, select
from tmjax.fit.solvers.line_search import line_search


class _Memory(NamedTuple):
    previous: Point
    method: Any
    restart: Array


class Descent(Solver):
    """A direction, then a line search. A direction that leads nowhere makes it forget what it has learned."""

    curvature: float = eqx.field(static=True, default=0.9)
    patience: ClassVar[float] = 20
    knows_length: ClassVar[bool] = True

    def forget(self, parameters: Array) -> Any:
        """The method's memory when it knows nothing."""
        return None

    @abc.abstractmethod
    def direction(self, loss: Loss, point: Point, previous: Point, memory: Any) -> tuple[Array, Any, Any]:
        """A direction, the new memory, and the number of Hessian products used. After a restart `previous` is `point`."""

    def start(self, loss: Loss, parameters: Array) -> _Memory:
        nowhere = Point(parameters, jnp.zeros((), parameters.dtype), jnp.zeros_like(parameters))
        return _Memory(nowhere, self.forget(parameters), jnp.array(True))

    def step(self, loss: Loss, point: Point, memory: _Memory, first: Array) -> Move:
        previous, method = select(memory.restart, (point, self.forget(point.parameters)), memory[:2])
        direction, method, products = self.direction(loss, point, previous, method)
        downhill = dot(direction, point.gradient) < 0
        direction = jnp.where(downhill, direction, -point.gradient)

        # Guess that the loss will fall as much as it did last time, but trust a method that knows better.
        cautious = 1 / jnp.maximum(jnp.linalg.norm(direction), 1)
        guess = 2.02 * (point.loss - previous.loss) / dot(direction, point.gradient)
        length = jnp.where(guess > 0, jnp.minimum(guess, 1) if self.knows_length else guess, 1)
        new, count = line_search(loss, point, direction, jnp.where(memory.restart, cautious, length), self.curvature, first)
        stuck = (new.parameters == point.parameters).all()
        return moved(point, new, _Memory(point, method, stuck | ~downhill), Evaluations(count, count, products))


class GradientDescent(Descent):
    """Steepest descent."""

    curvature: float = eqx.field(static=True, default=0.1)
    knows_length: ClassVar[bool] = False

    def direction(self, loss: Loss, point: Point, previous: Point, memory: None) -> tuple[Array, None, int]:
        return -point.gradient, None, 0


class ConjugateGradient(GradientDescent):
    """Nonlinear conjugate gradients, with Polak and Ribiere's coefficient kept non-negative."""

    def forget(self, parameters: Array) -> Array:
        return jnp.zeros_like(parameters)

    def direction(self, loss: Loss, point: Point, previous: Point, memory: Any) -> tuple[Array, Any, int]:
        beta = dot(point.gradient, point.gradient - previous.gradient) / dot(previous.gradient, previous.gradient)
        direction = jnp.where(beta > 0, beta, 0) * memory - point.gradient
        return direction, direction, 0


class BFGS(Descent):
    """BFGS, with a dense estimate of the inverse Hessian."""

    def forget(self, parameters: Array) -> Array:
        return jnp.eye(len(parameters), dtype=parameters.dtype)

    def direction(self, loss: Loss, point: Point, previous: Point, memory: Array) -> tuple[Array, Array, int]:
        s, y = point.parameters - previous.parameters, point.gradient - previous.gradient
        rho = jnp.where(dot(s, y) > 0, 1 / dot(s, y), 0)
        image = matmul(memory, y)
        u = rho * ((1 + rho * dot(y, image)) / 2 * s - image)
        inverse = memory + jnp.outer(u, s) + jnp.outer(s, u)
        return -matmul(inverse, point.gradient), inverse, 0


class LBFGS(Descent):
    """Limited-memory BFGS."""

    memory: int = eqx.field(static=True, default=40)

    def forget(self, parameters: Array) -> Any:
        return optax.scale_by_lbfgs(self.memory).init(parameters)

    def direction(self, loss: Loss, point: Point, previous: Point, memory: Any) -> tuple[Array, Any, int]:
        uphill, memory = optax.scale_by_lbfgs(self.memory).update(point.gradient, memory, point.parameters)
        return -uphill, memory, 0


class NewtonCG(Descent):
    """Newton's method, with its equations solved by conjugate gradients until they meet negative curvature."""

    def direction(self, loss: Loss, point: Point, previous: Point, memory: None) -> tuple[Array, None, Array]:
        _, hessian = jax.linearize(jax.grad(loss), point.parameters)
        size = jnp.linalg.norm(point.gradient)
        enough = jnp.minimum(0.1, jnp.sqrt(size)) * size

        def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            step, residual, search, count, _ = state
            image = hessian(search)
            convex = dot(search, image) > 0
            length = jnp.where(convex, dot(residual, residual) / dot(search, image), 0)
            left = residual - length * image
            search = left + dot(left, left) / dot(residual, residual) * search
            go_on = convex & (jnp.linalg.norm(left) > enough) & (count < 4 * len(step))
            return step + length * state[2], left, search, count + 1, go_on

        state = (jnp.zeros_like(point.gradient), -point.gradient, -point.gradient, jnp.int32(0), size > 0)
        step, _, _, count, _ = jax.lax.while_loop(lambda state: state[-1], improve, state)
        return step, None, count
