"""Newton's method for inverses, with gradients by the implicit function theorem.

Both solvers return a finite root even when they fail, so that one failure cannot spoil the gradient of a batch,
and a verdict to add to the log-determinant: 0 if solved, -inf if there is no root, and NaN if the solve failed.
"""

from tmjax.maps.roots.scalars import Bracket, solve_scalars
from tmjax.maps.roots.systems import solve_vectors

__all__ = ["Bracket", "solve_scalars", "solve_vectors"]
