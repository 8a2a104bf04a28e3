"""The one optimisation loop.

`advance` is the compiled loop. Under a transformation it runs once, to the end. Called eagerly, `run` calls it in
segments of a fraction of a second, between which Python can draw a progress bar, call back or look at the clock.
"""

import abc
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tmjax.core.arrays import as_count, check_non_negative, is_traced
from tmjax.core.jit import jit
from tmjax.core.module import Module
from tmjax.fit.status import Reason

_SEGMENT_SECONDS = 0.25
_BAR_DELAY_SECONDS = 3.0


class Task(Module):
    """Something to iterate."""

    is_long: ClassVar[bool] = False
    """Whether it runs so long that faster code is worth a slower compilation."""

    @abc.abstractmethod
    def step(self, carry: Any, index: Array) -> tuple[Any, Any, Array]:
        """The next carry, row `index` of the history, and a `Reason` code."""

    @abc.abstractmethod
    def solution(self, carry: Any) -> Any:
        """What has been fitted so far."""

    def report(self, history: Any, rows: int) -> tuple[int, dict[str, float]]:
        """The number of steps that `rows` rows of history stand for, and the figures to show."""
        return rows, {}


class State(NamedTuple):
    """Where the loop is. The first `rows` entries of each array in `history` have been written."""

    carry: Any
    history: Any
    rows: Any = np.int32(0)
    code: Any = np.int32(Reason.RUNNING)


class Progress(NamedTuple):
    """What a callback is told: the steps taken, the seconds since the fit was called, its figures, and its map."""

    step: int
    elapsed: float
    figures: dict[str, float]
    map: Any


class Monitoring(TypedDict, total=False):
    """The options of `Monitor`, as every fit takes them."""

    progress: bool | None
    trace: bool
    callback: Callable[[Progress], bool | None] | None
    every: int
    time_limit: float | None


@dataclass(frozen=True)
class Monitor:
    """How to watch an eager fit.

    Attributes:
        progress: whether to draw a progress bar. By default one appears once the steps have taken 3 seconds.
        trace: whether to print the figures and the elapsed time.
        callback: called with a `Progress`. If it returns True the fit stops.
        every: the number of steps between printed lines and callbacks.
        time_limit: the seconds, compilation included, after which the fit stops.
    """

    progress: bool | None = None
    trace: bool = False
    callback: Callable[[Progress], bool | None] | None = None
    every: int = 1
    time_limit: float | None = None
    started: float = field(default_factory=time.perf_counter, init=False)

    def __post_init__(self) -> None:
        as_count(self.every, "every")
        check_non_negative(self.time_limit or 0, "time_limit")

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def listens(self) -> bool:
        return self.trace or self.callback is not None

    def tell(self, task: Task, state: State, step: int, figures: dict[str, float]) -> bool:
        """Print and call back. Returns whether the callback asks to stop."""
        if self.trace:
            print(f"step {step:5d}  {_format(figures)}  {self.elapsed:.2f} s")
        if self.callback is None:
            return False
        answer = self.callback(Progress(step, self.elapsed, figures, _solution(task, state.carry)))
        return isinstance(answer, bool | np.bool_ | jax.Array) and bool(answer)


def blank_history(row: Any, length: int) -> Any:
    """Room for `length` rows like `row`, filled with NaN."""
    return jax.tree.map(lambda leaf: jnp.full((length, *leaf.shape), jnp.nan, leaf.dtype), row)


def _advance(task: Task, state: State, until: Any) -> State:
    """Step until the task stops or the history has `until` rows."""

    def step(state: State) -> State:
        carry, row, code = task.step(state.carry, state.rows)
        history = jax.tree.map(
            lambda column, value: jax.lax.dynamic_update_index_in_dim(column, value, state.rows, 0), state.history, row
        )
        return State(carry, history, state.rows + 1, code)

    return jax.lax.while_loop(lambda state: (state.code == Reason.RUNNING.value) & (state.rows < until), step, state)


advance = jit(_advance)
_advance_at_length = jax.jit(_advance)


def run(
    task: Task, state: State, steps: int, monitor: Monitor, feed: Callable[[int, int], tuple[Task, int]] | None = None
) -> State:
    """Run a task, which must stop by itself within `steps` steps.

    ``feed(start, stop)``, if given, supplies the task for those rows of the history, and may bring `stop` forward;
    if that leaves no rows, the run ends.
    """
    if is_traced((task, state)):
        if monitor.listens or monitor.time_limit is not None or feed is not None:
            raise ValueError("trace=, callback=, time_limit= and iterators need an eager fit, outside jit and vmap.")
        return advance(task, state, np.int32(steps + 1))

    bar, stepping = None, 0.0
    rows, size, step = 0, 1, None
    try:
        while True:
            until = rows + size
            if monitor.listens and step is not None:
                until = min(until, rows + monitor.every - step % monitor.every)
            began = time.perf_counter()
            if feed is not None:
                task, until = feed(rows, until)
                if until == rows:
                    return state._replace(code=jnp.int32(Reason.NO_DATA))
            state = (_advance_at_length if task.is_long else advance)(task, state, np.int32(until))
            code, took = int(state.code), time.perf_counter() - began
            stepping += took if rows else 0  # The first segment compiles.
            size = int(np.clip((until - rows) * _SEGMENT_SECONDS / took, 1, 16 * (until - rows)))
            rows = int(state.rows)

            if bar is None and (monitor.progress or (monitor.progress is None and stepping > _BAR_DELAY_SECONDS)):
                bar = _progress_bar(steps)
            if bar is not None or monitor.listens:
                step, figures = task.report(jax.device_get(state.history), rows)
                if bar is not None:
                    bar.set_postfix_str(_format(figures), refresh=False)
                    bar.update(step - bar.n)
                due = step % monitor.every == 0 or code != Reason.RUNNING
                if due and monitor.tell(task, state, step, figures) and code == Reason.RUNNING:
                    return state._replace(code=jnp.int32(Reason.CALLBACK))
            if code != Reason.RUNNING:
                return state
            if monitor.time_limit is not None and monitor.elapsed >= monitor.time_limit:
                return state._replace(code=jnp.int32(Reason.TIME_LIMIT))
    finally:
        if bar is not None:
            bar.close()


@jit
def _solution(task: Task, carry: Any) -> Any:
    return task.solution(carry)


def _progress_bar(steps: int) -> Any:
    from tqdm import tqdm  # slow to import

    return tqdm(total=steps, unit="step")


def _format(figures: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.7g}" if name == "loss" else f"{name} {value:.3g}" for name, value in figures.items()
    )
