"""The conjugate factor for means and precisions, under every covariance structure."""

from ppmix.guides.normal_wishart.conjugate import Belief
from ppmix.guides.normal_wishart.learning import NormalWishart
from ppmix.guides.normal_wishart.regression import MatrixNormalWishart

__all__ = ["Belief", "MatrixNormalWishart", "NormalWishart"]
