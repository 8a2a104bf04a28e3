"""Pictures. Each function takes `ax=`, returns the axes that it drew on, and never calls `show`."""

from tmjax.plot.clouds import training, transport
from tmjax.plot.components import components
from tmjax.plot.densities import aligned_conditionals, contours, marginals
from tmjax.plot.fits import convergence, sparsity
from tmjax.plot.grids import joint, scale_factor, sheet, warped_density

__all__ = [
    "aligned_conditionals",
    "components",
    "contours",
    "convergence",
    "joint",
    "marginals",
    "scale_factor",
    "sheet",
    "sparsity",
    "training",
    "transport",
    "warped_density",
]
