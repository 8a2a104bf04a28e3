"""Densities on grids of one to three dimensions. A grid is given by its axes: one increasing vector for each."""

from tmjax.grid.axes import points
from tmjax.grid.coverage import GridWarning
from tmjax.grid.densities import GridDensity, density, from_values
from tmjax.grid.warped import remesh

__all__ = ["GridDensity", "GridWarning", "density", "from_values", "points", "remesh"]
