"""The posterior of the number of components: by sampling on few rows, and else by the bound."""

from ppmix._k_posterior.estimate import TOL, k_posterior, rows_for_k
from ppmix._k_posterior.prior import KPrior
from ppmix._k_posterior.record import KPosterior

__all__ = ["TOL", "KPosterior", "KPrior", "k_posterior", "rows_for_k"]
