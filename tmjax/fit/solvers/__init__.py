"""The optimisers that `optimizer=` selects."""

from collections.abc import Callable
from typing import Any

from optax import adam, cosine_decay_schedule

from tmjax.core.arrays import choose
from tmjax.fit.solvers.base import Solver
from tmjax.fit.solvers.descent import BFGS, LBFGS, ConjugateGradient, GradientDescent, NewtonCG
from tmjax.fit.solvers.nelder_mead import NelderMead
from tmjax.fit.solvers.optax import Optax

_MOST_FOR_BFGS = 600  # beyond this many parameters, updating a dense matrix costs more than it saves

_NAMED: dict[str, Callable[[], Solver]] = {
    "gradient_descent": GradientDescent,
    "cg": ConjugateGradient,
    "nelder_mead": NelderMead,
    "bfgs": lambda: BFGS(curvature=0.1),
    "lbfgs": lambda: LBFGS(curvature=0.1),
    "newton_cg": NewtonCG,
}


def as_solver(optimizer: Any, parameters: Any, max_steps: int, stochastic: bool, well_scaled: bool) -> Solver:
    """The solver for a name, an optax optimiser or `None`, given the shape and dtype of the parameters."""
    if optimizer is None and not stochastic:
        if well_scaled:
            return LBFGS(memory=10)
        return BFGS() if parameters.size <= _MOST_FOR_BFGS else LBFGS()
    if optimizer is None or (isinstance(optimizer, str) and optimizer == "adam"):
        optimizer = adam(cosine_decay_schedule(0.02, max(max_steps, 1)), b2=0.99)
    if not isinstance(optimizer, str):
        return Optax.wrap(optimizer, parameters)
    solver = choose(_NAMED | {"adam": BFGS}, optimizer, "optimizer")()
    if stochastic:
        raise ValueError(
            f"optimizer={optimizer!r} needs the same loss at every step. Use 'adam' or an optax optimiser."
        )
    return solver
