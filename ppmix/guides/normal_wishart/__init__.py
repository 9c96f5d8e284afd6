"""The conjugate factor for means and precisions, under every covariance structure."""

from ppmix.guides.normal_wishart.conjugate import Belief
from ppmix.guides.normal_wishart.learning import NormalWishart

__all__ = ["Belief", "NormalWishart"]
