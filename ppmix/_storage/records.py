"""The only classes that a saved file can bring into being, by names that never change.

A record is stored as its fields, by name. Files of every format must open for good, so a class may
move or be renamed, but its fields keep their names and meanings, and a new one needs a default.
"""

from ppmix import guides, models
from ppmix._fitted.density import Density
from ppmix._fitted.marginals import Marginals
from ppmix._reading.autodiff import Climber
from ppmix._reading.general.approximate import Approximation
from ppmix._reading.general.factor import General
from ppmix._reading.general.newton import Arrow
from ppmix._reading.general.program import Layout
from ppmix._reading.general.sites import Slot
from ppmix._storage.own_factors import SavedFactor
from ppmix._storage.own_models import SavedModel
from ppmix.data.basis import Basis
from ppmix.data.categories import Categories
from ppmix.data.census import Census
from ppmix.data.columns import Columns
from ppmix.data.covariates import Design
from ppmix.data.extras import Extras
from ppmix.data.kinds import Kinds, Power
from ppmix.data.profile import Profile
from ppmix.data.summary import Summary
from ppmix.distributions import NoiseBox, ProductNoise
from ppmix.families import Autodiff, Expectations, Linear, LinearLowRank, LowRank, Product
from ppmix.families.autodiff.records import Moments, Position
from ppmix.families.covariances import Covariances
from ppmix.families.low_rank.records import Analysers
from ppmix.families.product.records import Parts
from ppmix.guides.factor import Learned
from ppmix.guides.group_weights import GroupBelief
from ppmix.guides.levels import Levels
from ppmix.guides.normal_wishart import Belief
from ppmix.guides.rates import Rates
from ppmix.guides.regressions import Regressions
from ppmix.guides.tails import Tails
from ppmix.guides.weights import Simplex

RECORDS: dict[str, type] = {
    "analysers": Analysers,
    "autodiff": Autodiff,
    "basis": Basis,
    "census": Census,
    "columns": Columns,
    "components": guides.Components,
    "covariances": Covariances,
    "density": Density,
    "expectations": Expectations,
    "design": Design,
    "extras": Extras,
    "linear": Linear,
    "linear low rank": LinearLowRank,
    "low rank": LowRank,
    "marginals": Marginals,
    "noise box": NoiseBox,
    "observation": guides.Observation,
    "profile": Profile,
    "summary": Summary,
    # Column kinds
    "categories": Categories,
    "kinds": Kinds,
    "level probabilities factor": guides.LevelProbabilities,
    "levels": Levels,
    "parts": Parts,
    "poisson rates factor": guides.PoissonRates,
    "power": Power,
    "product": Product,
    "product noise": ProductNoise,
    "rates": Rates,
    # Models
    "dnw model": models.DNW,
    "improper model": models.Improper,
    "student-t model": models.StudentT,
    "own model": SavedModel,
    # Factors
    "autodiff factor": Climber,
    "dirichlet factor": guides.Dirichlet,
    "equal weights factor": guides.EqualWeights,
    "factor analysers factor": guides.FactorAnalysers,
    "fixed tails factor": guides.FixedTails,
    "gamma tails factor": guides.GammaTails,
    "general factor": General,
    "group sticks factor": guides.GroupSticks,
    "group weights factor": guides.GroupWeights,
    "linear analysers factor": guides.LinearAnalysers,
    "matrix normal-wishart factor": guides.MatrixNormalWishart,
    "normal-wishart factor": guides.NormalWishart,
    "stick-breaking factor": guides.StickBreaking,
    "tied analysers factor": guides.TiedAnalysers,
    "tied linear analysers factor": guides.TiedLinearAnalysers,
    "own factor": SavedFactor,
    # Their parts
    "approximation": Approximation,
    "arrow": Arrow,
    "belief": Belief,
    "group belief": GroupBelief,
    "layout": Layout,
    "learned": Learned,
    "moments": Moments,
    "position": Position,
    "regressions": Regressions,
    "simplex": Simplex,
    "site": guides.Site,
    "slot": Slot,
    "tails": Tails,
}
