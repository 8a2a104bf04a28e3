"""What `fit_monge` minimises, and one step of its training."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.core.algebra import select
from tmjax.core.module import Module
from tmjax.core.tracing import Keyed
from tmjax.fit.clouds import Batches
from tmjax.fit.loop import Task
from tmjax.fit.solvers.optax import like
from tmjax.fit.status import Reason, first_reason
from tmjax.maps.base import Map
from tmjax.ot.costs import Cost, SquaredEuclidean
from tmjax.ot.kernel import Problem
from tmjax.ot.losses import divergence, gap

_MOST_SINKHORN_STEPS = 2000
_DIVERGED = 1e6  # times the first loss


class Model(Module):
    """Any equinox module as a pytree of arrays: those to train, the others, and everything else as static data."""

    trained: Any
    held: Any
    rest: Keyed = eqx.field(static=True)

    @classmethod
    def of(cls, module: Any) -> "Model":
        arrays, rest = eqx.partition(module, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        return cls(*eqx.partition(arrays, eqx.is_inexact_array), Keyed((tuple(leaves), structure), rest))

    @property
    def module(self) -> Any:
        return eqx.combine(self.trained, self.held, self.rest.value)

    def with_trained(self, trained: Any) -> "Model":
        return Model(trained, self.held, self.rest)

    def __call__(self, x: Array) -> Array:
        module = self.module
        return module.push(x)[0] if isinstance(module, Map) else jax.vmap(module)(x)


class Scores(NamedTuple):
    """The loss on some points: ``total = fitting + strength * gap``. The gap is NaN where a strength of 0 skips it.

    `iterations` counts the steps of all the Sinkhorn solves, and `error` is the largest error of their marginals.
    """

    fitting: Array
    gap: Array
    total: Array
    iterations: Array
    error: Array


class MongeLoss(Module):
    """The loss for batches of one shape. `strength` is a function of the step, a number, or `None` for no gap."""

    fitting: Callable[[Array, Array], Array] | None
    cost: Cost
    strength: Any
    epsilon: Array
    gap_epsilon: Array
    tol: Array
    exact_gap: bool = eqx.field(static=True)

    def __call__(self, model: Model, x: Array, y: Array, step: Array) -> tuple[Array, Scores]:
        mapped, zero = model(x).astype(x.dtype), jnp.zeros((), x.dtype)

        def solve(loss: Any, x: Array, y: Array, cost: Cost, epsilon: Array, exact: bool) -> tuple[Array, Array, Array]:
            a, b = (jnp.full(len(cloud), 1 / len(cloud), x.dtype) for cloud in (x, y))
            problem = Problem(x, y, a, b, cost, epsilon, self.tol, jnp.int32(_MOST_SINKHORN_STEPS), None)
            value, convergence = loss(problem, False, exact)
            return value, convergence.steps.astype(x.dtype), convergence.error

        def with_gap() -> tuple[Array, Array, Array]:
            return solve(gap, x, mapped, self.cost, self.gap_epsilon, self.exact_gap)

        if self.fitting is None:
            fitting, steps, error = solve(divergence, mapped, y, SquaredEuclidean(), self.epsilon, False)
        else:
            fitting, steps, error = self.fitting(mapped, y), zero, zero
        if self.strength is None:
            return fitting, Scores(fitting, zero + jnp.nan, fitting, steps, error)
        if callable(self.strength):
            strength = self.strength(step).astype(x.dtype)
            value, more, worst = jax.lax.cond(strength == 0, lambda: (zero, zero, zero), with_gap)
        else:
            strength, (value, more, worst) = self.strength, with_gap()
        total = fitting + strength * value
        return total, Scores(
            fitting, jnp.where(strength == 0, jnp.nan, value), total, steps + more, jnp.maximum(error, worst)
        )


class Validation(Module):
    """Fixed clouds that are scored after every so many steps."""

    loss: MongeLoss
    x: Array
    y: Array
    every: Any


class Carry(NamedTuple):
    """The coefficients, the last ones with a sound loss, the optimiser's state, and the loss that means divergence."""

    trained: Any
    sound: Any
    state: Any
    ceiling: Array


class Training(Task):
    """One update of the model on fresh batches at each step. `done` counts the steps of earlier calls."""

    model: Model
    loss: MongeLoss
    source: Batches
    target: Batches
    validation: Validation | None
    key: Array
    done: Any
    steps: Any
    optimizer: Keyed = eqx.field(static=True)
    is_long: ClassVar[bool] = True

    def step(self, carry: Carry, index: Array) -> tuple[Carry, tuple[Scores, Scores | None], Array]:
        step = self.done + index
        source_key, target_key = jax.vmap(jax.random.fold_in, (None, 0))(
            self.key, 2 * step + jnp.arange(2, dtype=jnp.int32)
        )
        x, y = self.source(source_key, index), self.target(target_key, index)

        def loss(trained: Any) -> tuple[Array, Scores]:
            return self.loss(self.model.with_trained(trained), x, y, step)

        (total, scores), gradient = jax.value_and_grad(loss, has_aux=True)(carry.trained)
        extra = {"value": total, "grad": gradient, "value_fn": lambda trained: loss(trained)[0]}
        update, state = self.optimizer.value.update(gradient, carry.state, carry.trained, **extra)
        trained, state = like((eqx.apply_updates(carry.trained, update), state), (carry.trained, carry.state))

        ceiling = jnp.where(index == 0, _DIVERGED * (jnp.abs(total) + self.loss.epsilon), carry.ceiling)
        good_points = jnp.isfinite(x.sum() + y.sum())
        sound = jnp.abs(total) <= ceiling
        sound &= jnp.isfinite(total)
        code = first_reason(
            (~good_points, Reason.BAD_BATCH), (~sound, Reason.DIVERGED), (index + 1 >= self.steps, Reason.FINISHED)
        )
        last = select(sound | ~good_points, carry.trained, carry.sound)
        return (
            Carry(trained, last, select(sound, state, carry.state), ceiling),
            (scores, self._validate(trained, index, scores)),
            code,
        )

    def _validate(self, trained: Any, index: Array, like: Scores) -> Scores | None:
        if (v := self.validation) is None:
            return None
        return jax.lax.cond(
            ((index + 1) % v.every == 0) | (index + 1 == self.steps),
            lambda: v.loss(self.model.with_trained(trained), v.x, v.y, self.done + index)[1],
            lambda: jax.tree.map(lambda score: jnp.full_like(score, jnp.nan), like),
        )

    def solution(self, carry: Carry) -> Model:
        return self.model.with_trained(carry.trained)

    def report(self, history: tuple[Scores, Scores | None], rows: int) -> tuple[int, dict[str, float]]:
        figures: dict[str, float] = {}
        for prefix, scores in zip(("", "validation_"), history):
            if scores is not None and (scored := np.flatnonzero(~np.isnan(scores.total[:rows]))).size:
                figures |= {prefix + name: float(getattr(scores, name)[scored[-1]]) for name in Scores._fields[:4]}
        return rows, figures
