"""Pictures. Each function takes `ax=`, returns the axes that it drew on, and never calls `show`."""

from tmjax.plot.densities import aligned_conditionals, contours, marginals
from tmjax.plot.fits import convergence, sparsity

__all__ = ["aligned_conditionals", "contours", "convergence", "marginals", "sparsity"]
