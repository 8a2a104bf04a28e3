"""What the loop asks of an optimiser."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from tmjax.core.module import Module

Loss = Callable[[Array], Array]


class Point(NamedTuple):
    """Parameters, with the loss and its gradient there."""

    parameters: Array
    loss: Array
    gradient: Array

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.loss) & jnp.isfinite(self.gradient).all()


class Evaluations(NamedTuple):
    """How often a fit evaluated its loss, the gradient, and a product with the Hessian."""

    loss: Any = 0
    gradient: Any = 0
    hessian: Any = 0


class Move(NamedTuple):
    """The outcome of a step. `step` and `change` are what step_tol and loss_tol are compared with."""

    point: Point
    memory: Any
    evaluations: Evaluations
    step: Array
    change: Array


class Solver(Module):
    """An optimiser of a flat vector."""

    patience: ClassVar[float] = float("inf")
    """How many steps without any progress mean that it has stalled."""

    @abc.abstractmethod
    def start(self, loss: Loss, parameters: Array) -> Any:
        """The first memory."""

    @abc.abstractmethod
    def step(self, loss: Loss, point: Point, memory: Any, first: Array) -> Move:
        """One step. The `first` only evaluates the start, so that the loss is compiled in one place."""


def evaluate(loss: Loss, parameters: Array) -> Point:
    return Point(parameters, *jax.value_and_grad(loss)(parameters))


def moved(old: Point, new: Point, memory: Any, evaluations: Evaluations) -> Move:
    """A move that is measured by the difference between two points."""
    return Move(new, memory, evaluations, jnp.abs(new.parameters - old.parameters).max(), jnp.abs(new.loss - old.loss))


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` for pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)
