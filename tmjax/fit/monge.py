"""Learning an optimal-transport map between two point clouds, with the Monge gap."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from tmjax.core.algebra import select
from tmjax.core.archive import PathLike
from tmjax.core.arrays import as_count, cast, check_key, check_non_negative, common_dtype, is_traced, is_zero
from tmjax.core.checkpoint import Checkpoint, Interrupted
from tmjax.core.jit import jit, jit_static
from tmjax.core.tracing import Keyed, trace, trace_scalar
from tmjax.core.warnings import ConvergenceWarning
from tmjax.fit.clouds import Batches, Stream, as_batches, as_points_of
from tmjax.fit.loop import Monitor, Monitoring, State, blank_history, run
from tmjax.fit.monge_loss import Carry, Model, MongeLoss, Scores, Training, Validation
from tmjax.fit.resume import resumed_state
from tmjax.fit.solvers.optax import keyed_optimizer, like
from tmjax.fit.status import Outcome, Reason, Status
from tmjax.maps.base import Map
from tmjax.ot.costs import Cost, SquaredEuclidean, as_cost

_DEFAULTS = {"cost": "sqeuclidean", "strength": 0.1, "batch_size": 256, "tol": 1e-3, "optimizer": optax.adam(1e-3)}


class MongeHistory(NamedTuple):
    """`Scores` for each step: of its batch before the update, and of the validation clouds after it, or NaN."""

    training: Scores
    validation: Scores | None


class MongeFit(Outcome):
    """The result of `fit_monge`. Pass it back in place of the map to go on training.

    Attributes:
        loss: the total loss of the last batch.
        steps: the steps of this call, which `history` covers.
        total_steps: those of all calls.
    """

    total_steps: Array
    history: MongeHistory
    model: Model
    optimizer_state: Any
    numbers: dict[str, Any]
    options: Keyed = eqx.field(static=True)

    @property
    def map(self) -> Any:
        """The map or module passed in, trained."""
        return self.model.module

    def __repr__(self) -> str:
        return f"MongeFit(loss={self.loss}, steps={self.steps}, status={self.status})"


class TrainingError(ValueError):
    """`fit_monge` had to stop. `fit` holds the last good map, and training can go on from it."""

    def __init__(self, reason: str, fit: MongeFit) -> None:
        super().__init__(
            f"fit_monge stopped after {fit.steps} steps: {reason}. This error's .fit has the last good map."
        )
        self.reason, self.fit = reason, fit

    def __reduce__(self) -> Any:
        return type(self), (self.reason, self.fit)


def fit_monge(
    key: Array,
    T: Any,
    source: Any,
    target: Any,
    *,
    cost: Any = None,
    strength: Any = None,
    epsilon: Any = None,
    gap_epsilon: Any = None,
    optimizer: Any = None,
    steps: int = 5000,
    batch_size: int | None = None,
    fitting_loss: Callable[[Array, Array], Array] | None = None,
    validation: tuple[Any, Any] | None = None,
    validate_every: int = 100,
    tol: Any = None,
    checkpoint: PathLike | None = None,
    **monitoring: Unpack[Monitoring],
) -> MongeFit:
    """Train T to minimise ``sinkhorn_divergence(T(x), y) + strength * monge_gap(x, T(x))`` on batches x and y.

    Args:
        key: for drawing batches.
        T: a tmjax map, or any equinox module of one point. Or an earlier result: training then goes on with its
            optimiser's state and its step count, and with its options wherever none are given.
        source, target: each an array ``(n, dim)``; a distribution; a function that returns a batch from a key, or
            from a key and `batch_size`; or an iterator of batches.
        cost: the gap's: ``"sqeuclidean"`` (the default), ``"euclidean"``, a `PNorm` or a function of two points.
        strength: a number, 0.1 by default, or a function of the step. Where it is 0 the gap is not computed.
        epsilon: the fitting loss's. The default follows the mean and nearest-neighbour costs in the target.
        gap_epsilon: the gap's. The default does too; 0 makes the gap exact.
        optimizer: an optax optimiser; by default Adam at 1e-3.
        steps: how many batches to train on.
        batch_size: 256 by default. It does not apply to iterators, or to functions of a key alone.
        fitting_loss: a function of the batches T(x) and y, in place of the Sinkhorn divergence.
        validation: source and target arrays, scored every `validate_every` steps and at the end.
        tol: the marginal error at which each Sinkhorn solve stops; 1e-3 by default.
        checkpoint: a file in which the training is kept, so that the same call goes on from there.
        **monitoring: `progress`, `trace`, `callback`, `every` and `time_limit` watch an eager fit: see `Monitor`.

    Raises:
        TrainingError: if an eager fit meets a bad batch, the end of an iterator or a diverging loss.
        Interrupted: on Ctrl-C, with the training so far.
    """
    check_key(key)
    monitor, steps = Monitor.check(monitoring), as_count(steps, "steps", 1, 10**8)
    earlier = T if isinstance(T, MongeFit) else None
    given = {"cost": cost, "strength": strength, "epsilon": epsilon, "gap_epsilon": gap_epsilon, "tol": tol}
    given |= {"optimizer": optimizer, "batch_size": batch_size, "fitting_loss": fitting_loss}
    inherited = earlier.options.value | earlier.numbers if earlier else _DEFAULTS
    options = inherited | {name: value for name, value in given.items() if value is not None}

    model = earlier.model if earlier else _as_model(T)
    dtype, size = common_dtype(model.trained), as_count(options["batch_size"], "batch_size")
    chosen = batch_size is not None or size != _DEFAULTS["batch_size"]
    named = {"source": source, "target": target}
    clouds = tuple(as_batches(cloud, key, size, chosen, dtype, name) for name, cloud in named.items())
    source, target = (cloud.peek() if isinstance(cloud, Stream) else cloud for cloud in clouds)
    x, y = _first_batches(source, target, key)
    loss = _as_loss(options, model, x, y)
    options |= {"epsilon": loss.epsilon, "gap_epsilon": 0 if loss.exact_gap else loss.gap_epsilon}
    held_out = None
    if validation is not None:
        vx, vy = (as_points_of(cloud, dtype, "validation") for cloud in validation)
        held_out = Validation(
            _as_loss(options, model, vx, vy), vx, vy, np.int32(as_count(validate_every, "validate_every"))
        )

    done = earlier.total_steps if earlier else np.int32(0)
    keyed = keyed_optimizer(options["optimizer"], model.trained)
    task = Training(model, loss, source, target, held_out, key, done, np.int32(steps), keyed)
    state = _begin(task, resumed_state(earlier.optimizer_state, keyed.value, model.trained) if earlier else None, steps)
    streams = [cloud for cloud in clouds if isinstance(cloud, Stream)]
    kept = (
        None if checkpoint is None else Checkpoint(checkpoint, "fit_monge", (key, model, source, target, done, steps))
    )
    state = run(task, state, steps, monitor, _feeder(task, clouds) if streams else None, kept)

    numbers = {name: value for name, value in eqx.filter(options, eqx.is_array).items() if jax.tree.leaves(value)}
    others = {name: value for name, value in options.items() if name not in numbers}
    fit = MongeFit(**_finish(task, state), numbers=numbers, options=Keyed(None, others))
    if not is_traced(fit.status):
        _raise_or_warn(fit, streams, loss.tol)
    return fit


def _as_model(T: Any) -> Model:
    if isinstance(T, Map):
        T.check_single()
    model = Model.of(T)
    if not callable(T) or not jax.tree.leaves(model.trained):
        raise TypeError(f"T must be a map or an equinox module with coefficients, such as a NeuralMap, but is {T!r}.")
    return cast(model, common_dtype(model.trained))


def _as_loss(options: dict[str, Any], model: Model, x: Array, y: Array) -> MongeLoss:
    """The loss for clouds shaped like x and y, which also set any epsilon that is not given."""
    dtype, strength, fitting = x.dtype, options["strength"], options.get("fitting_loss")
    for name in ("strength", "epsilon", "gap_epsilon", "tol"):
        if options.get(name) is not None and not callable(options[name]):
            check_non_negative(options[name], name)
    if is_zero(options.get("epsilon")):
        raise ValueError("epsilon must be positive. Only gap_epsilon may be 0.")
    mapped = _check_dimensions(model, x, y, needs_gap=not is_zero(options["strength"]))
    cost = as_cost(options["cost"], y.shape[1], dtype)
    if fitting is not None:
        fitting = trace_scalar(fitting, mapped, y, name="fitting_loss")
    if callable(strength):
        strength = trace(lambda step: jnp.asarray(options["strength"](step), dtype), np.int32(0), name="strength")
    numbers = [options.get("epsilon"), options.get("gap_epsilon")]
    if any(number is None for number in numbers):
        numbers = [d if n is None else n for n, d in zip(numbers, _default_epsilons(cost, y))]
    strength = (
        None if is_zero(options["strength"]) else strength if callable(strength) else jnp.asarray(strength, dtype)
    )
    epsilon, gap_epsilon, tol = (jnp.asarray(number, dtype) for number in (*numbers, options["tol"]))
    return MongeLoss(fitting, cost, strength, epsilon, gap_epsilon, tol, is_zero(options.get("gap_epsilon")))


def _check_dimensions(model: Model, x: Array, y: Array, needs_gap: bool) -> Any:
    """The shape of T(x), if it fits the clouds."""
    dims = f"The source has dimension {x.shape[1]} and the target {y.shape[1]}"
    if needs_gap and x.shape[1] != y.shape[1]:
        raise ValueError(f"{dims}, but the Monge gap needs them equal. Points are rows: check for a transposed array.")
    if isinstance(model.module, Map) and model.module.dim != x.shape[1]:
        raise ValueError(f"{dims}, but T has dimension {model.module.dim}.")
    try:
        shape = jax.eval_shape(Model.__call__, model, x).shape
    except (TypeError, ValueError) as error:
        raise ValueError(f"{dims}, but T failed on a point of the source: {error}") from error
    if shape != (len(x), y.shape[1]):
        raise ValueError(f"{dims}, but T returns points of shape {shape[1:]}.")
    return jax.ShapeDtypeStruct(shape, x.dtype)


def _feeder(task: Training, clouds: tuple[Batches | Stream, ...]) -> Callable[[int, int], tuple[Training, int]]:
    def feed(start: int, stop: int) -> tuple[Training, int]:
        streams = {i: cloud for i, cloud in enumerate(clouds) if isinstance(cloud, Stream)}
        stop = min(stop, int(task.steps), *(start + stream.capacity for stream in streams.values()))
        sources: list[Any] = list(clouds)
        for i, stream in streams.items():
            sources[i], stop = stream.read(start, stop)
        return replace(task, source=sources[0], target=sources[1]), stop

    return feed


def _raise_or_warn(fit: MongeFit, streams: list[Stream], tol: Array) -> None:
    if int(fit.status) == Reason.INTERRUPTED:
        raise Interrupted(fit)
    reasons = {
        Reason.BAD_BATCH: "a batch holds NaN or infinite points. Remove them",
        Reason.DIVERGED: "the loss diverged. Lower the learning rate, or clip the gradients",
        Reason.NO_DATA: next((stream.fault for stream in streams if stream.fault), ""),
    }
    if reason := reasons.get(Reason(int(fit.status))):
        raise TrainingError(reason, fit)
    errors = np.asarray(fit.history.training.error)[: int(fit.steps)]
    if np.mean(errors[len(errors) * 9 // 10 :] > np.asarray(tol)) > 0.5:
        message = "fit_monge: most of the last Sinkhorn solves did not converge. Raise epsilon, gap_epsilon or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


@jit
def _first_batches(source: Batches, target: Batches, key: Array) -> tuple[Array, Array]:
    keys = jax.random.split(key)
    return source(keys[0], jnp.int32(0)), target(keys[1], jnp.int32(0))


@jit
def _default_epsilons(cost: Cost, y: Array) -> tuple[Array, Array]:
    """Fractions of the mean cost within a batch, plus multiples of the cost to a nearest neighbour.

    The second part matters in high dimension. An epsilon that does not reach several neighbours lets the fitting loss
    shrink the mapped cloud, and leaves the gap blind, since any pairing of so sparse a batch is nearly optimal.
    """

    def epsilon(cost: Cost, of_mean: float, of_nearest: float) -> Array:
        costs = jnp.abs(cost.matrix(y[:256], y))
        nearest = jnp.where(costs > 0, costs, costs.max()).min(axis=1)
        return jnp.where(costs.any(), of_mean * costs.mean() + of_nearest * nearest.mean(), 1)

    return epsilon(SquaredEuclidean(), 0.1, 4), epsilon(cost, 0.025, 0.3)


@jit_static(2)
def _begin(task: Training, earlier: Any, steps: int) -> State:
    trained, zero = task.model.trained, jnp.zeros_like(task.loss.tol)
    state = task.optimizer.value.init(trained)
    shapes = [jax.tree.map(jnp.shape, s) for s in (state, earlier)]
    state = like(earlier if shapes[0] == shapes[1] else state, state)  # Another kind of optimiser starts afresh.
    row = Scores(*[zero] * len(Scores._fields))
    return State(Carry(trained, trained, state, zero), blank_history((row, task.validation and row), steps))


@jit
def _finish(task: Training, state: State) -> dict[str, Any]:
    carry, history = state.carry, MongeHistory(*state.history)
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(carry.trained)]).all()
    failed = (state.code == Reason.BAD_BATCH.value) | (state.code == Reason.DIVERGED.value)
    code = jnp.where(failed | finite, state.code, Reason.DIVERGED.value)
    steps = jnp.where(failed, state.rows - 1, state.rows)
    model = task.model.with_trained(select(failed | ~finite, carry.sound, carry.trained))
    loss = history.training.total[jnp.maximum(steps - 1, 0)]
    counts = {"steps": steps, "total_steps": task.done + steps}
    return dict(loss=loss, status=Status(code), history=history, model=model, optimizer_state=carry.state, **counts)
