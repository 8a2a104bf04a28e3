"""What the reader and the writer of TransportMaps' XML descriptors share."""

from tmjax.basis import Basis, Hermite, HermiteFunctions

MAP_NAMESPACE = "TransportMaps"
BASIS_NAMESPACE = "SpectralToolbox"
DEFAULT_MULTIPLIER = 6

INTEGRATED = {"intsq": ("square", "squared"), "intexp": ("exp", "exponential")}
"""For each integrated kind, its rectifier and the element that holds its slope."""

ORTHOGONAL_BASES: dict[str, Basis] = {
    "HermiteProbabilistsPolynomial": Hermite(normalization="weight"),
    "ConstantExtendedHermiteProbabilistsFunction": HermiteFunctions(linear=False),
}

RADIAL_BASES = [
    "HermiteProbabilistsRadialBasisFunction",
    "ConstantExtendedHermiteProbabilistsRadialBasisFunction",
    "LinearExtendedHermiteProbabilistsRadialBasisFunction",
]
"""In the order of `RadialBasis.leading`."""


class DescriptorError(ValueError):
    """A descriptor is wrong, or a map cannot be written as one."""
