"""The NumPyro distributions that ppmix's models are declared with."""

from ppmix.distributions.groups import GroupDirichlet, Grouped
from ppmix.distributions.linear import LinearMixture, Slopes
from ppmix.distributions.log_linear import LogLinearMixture
from ppmix.distributions.low_rank import LinearLowRankMixture, LowRankMixture
from ppmix.distributions.mixture import Mixture, as_mixture, unwrap
from ppmix.distributions.noise import NoiseBox
from ppmix.distributions.priors import (
    Beta,
    ImproperDirichlet,
    ImproperNormal,
    ImproperWishart,
    MultivariateNormal,
    Wishart,
)
from ppmix.distributions.product import ProductMixture, ProductNoise

__all__ = [
    "Beta",
    "GroupDirichlet",
    "Grouped",
    "ImproperDirichlet",
    "ImproperNormal",
    "ImproperWishart",
    "LinearLowRankMixture",
    "LinearMixture",
    "LogLinearMixture",
    "LowRankMixture",
    "Mixture",
    "MultivariateNormal",
    "NoiseBox",
    "ProductMixture",
    "ProductNoise",
    "Slopes",
    "Wishart",
    "as_mixture",
    "unwrap",
]
