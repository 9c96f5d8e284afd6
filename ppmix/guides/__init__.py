"""Hand-written conjugate factors, and the guides that are made of them."""

from ppmix.families import Elliptical as Observation
from ppmix.families.elliptical.records import Components, Statistics
from ppmix.guides.factor import Factor, Tilt, emit, emit_point, register
from ppmix.guides.factor_analysers import FactorAnalysers
from ppmix.guides.group_weights import GroupSticks, GroupWeights
from ppmix.guides.guide import Guide
from ppmix.guides.levels import LevelProbabilities
from ppmix.guides.linear_analysers import LinearAnalysers, TiedLinearAnalysers
from ppmix.guides.normal_wishart import MatrixNormalWishart, NormalWishart
from ppmix.guides.rates import PoissonRates
from ppmix.guides.tails import FixedTails, GammaTails
from ppmix.guides.tied_analysers import TiedAnalysers
from ppmix.guides.trace import Site, Trace
from ppmix.guides.weights import Dirichlet, EqualWeights, StickBreaking

__all__ = [
    "Components",
    "Dirichlet",
    "EqualWeights",
    "Factor",
    "FactorAnalysers",
    "FixedTails",
    "GammaTails",
    "GroupSticks",
    "GroupWeights",
    "Guide",
    "LevelProbabilities",
    "LinearAnalysers",
    "MatrixNormalWishart",
    "NormalWishart",
    "Observation",
    "PoissonRates",
    "Site",
    "Statistics",
    "StickBreaking",
    "TiedAnalysers",
    "TiedLinearAnalysers",
    "Tilt",
    "Trace",
    "emit",
    "emit_point",
    "register",
]
