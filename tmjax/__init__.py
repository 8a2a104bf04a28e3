"""Transport maps in JAX."""

from tmjax import basis, examples, gp, grid, ot, plot, quadrature
from tmjax.core.archive import FileError
from tmjax.core.checkpoint import Interrupted
from tmjax.core.warnings import ConvergenceWarning
from tmjax.diagnostics import variance_diagnostic
from tmjax.distributions import Distribution, Normal, Pushforward, StandardNormal, pullback
from tmjax.fit.batch import fit_many
from tmjax.fit.common import Fit
from tmjax.fit.density import fit_density
from tmjax.fit.losses import density_loss, sample_loss
from tmjax.fit.monge import MongeFit, TrainingError, fit_monge
from tmjax.fit.samples import fit_samples
from tmjax.fit.status import Reason
from tmjax.io.xml_format import DescriptorError
from tmjax.io.xml_reader import load_xml
from tmjax.io.xml_writer import save_xml
from tmjax.maps.affine import Affine
from tmjax.maps.base import Map
from tmjax.maps.bounded import Bounded
from tmjax.maps.compose import Compose, Inverse
from tmjax.maps.folds import FoldWarning
from tmjax.maps.function import FunctionMap
from tmjax.maps.neural import NeuralMap
from tmjax.maps.triangular.build import triangular_map
from tmjax.maps.triangular.map import TriangularMap
from tmjax.ot import monge_gap, sinkhorn_divergence

__all__ = [
    "Affine",
    "Bounded",
    "Compose",
    "ConvergenceWarning",
    "DescriptorError",
    "Distribution",
    "FileError",
    "Fit",
    "FoldWarning",
    "FunctionMap",
    "Interrupted",
    "Inverse",
    "Map",
    "MongeFit",
    "NeuralMap",
    "Normal",
    "Pushforward",
    "Reason",
    "StandardNormal",
    "TrainingError",
    "TriangularMap",
    "basis",
    "density_loss",
    "examples",
    "fit_density",
    "fit_many",
    "fit_monge",
    "fit_samples",
    "gp",
    "grid",
    "load_xml",
    "monge_gap",
    "ot",
    "plot",
    "pullback",
    "quadrature",
    "sample_loss",
    "save_xml",
    "sinkhorn_divergence",
    "triangular_map",
    "variance_diagnostic",
]
