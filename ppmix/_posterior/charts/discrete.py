"""Level probabilities as normalised Gammas, and Poisson rates as Gammas.

Their guides count only the observed cells, so a row hides nothing of them but its component.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln

from ppmix._posterior.charts.base import Chart, Point, Scores
from ppmix.data.categories import Categories, normalised, totals
from ppmix.data.rows import Rows
from ppmix.guides.levels import LevelProbabilities
from ppmix.guides.rates import PoissonRates

_LEAST_RATE = 1e-300


@dataclass(frozen=True, eq=False, kw_only=True)
class LevelsChart(Chart):
    """(K, F) coordinates, for F levels."""

    factor: LevelProbabilities
    categories: Categories
    counts: np.ndarray  # (K,) the rows in each component

    @cached_property
    def concentration(self) -> np.ndarray:
        """(K, F). A point becomes the Dirichlet that its counts would give."""
        q = self.factor.q
        if q.concentration is not None:
            return q.concentration
        return self.factor.prior() + self.counts[:, None] * q.mean

    @property
    def gamma_shapes(self) -> np.ndarray:
        return self.concentration.ravel()

    def scores(self, k: int, rows: Rows) -> Scores | None:
        """Whether the row shows each level, less its probability, in the observed categories."""
        if k >= len(self.counts):
            return None
        sizes = self.factor.sizes
        concentration = self.concentration[k]
        n_levels = len(concentration)
        levels = self.categories.levels(np, rows.x).repeat(sizes, axis=1)
        surprise = (levels == np.arange(n_levels)) - normalised(concentration, sizes)
        scores = np.where(levels < n_levels, surprise / np.sqrt(concentration), 0)
        return Scores(self.where.reshape(-1, n_levels)[k], scores)

    def point(self, coordinates: np.ndarray) -> Point:
        sizes = self.factor.sizes
        concentration = self.concentration
        change = (coordinates * self.scale).reshape(-1, *concentration.shape)
        probabilities = normalised(concentration * np.exp(change), sizes)
        log = np.log(probabilities)

        def log_dirichlet(concentration: np.ndarray) -> np.ndarray:
            log_beta = gammaln(concentration).sum(-1) - gammaln(totals(concentration, sizes)).sum(
                -1
            )
            return (np.vecdot(log, concentration - 1) - log_beta).sum(1)

        return Point(
            {"probabilities": probabilities, "log_probabilities": log},
            self.factor.by_site(probabilities),
            log_dirichlet(self.factor.prior()) - log_dirichlet(concentration),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class RatesChart(Chart):
    """(K, c) coordinates, for c columns of counts."""

    factor: PoissonRates
    columns: np.ndarray  # (c,)
    counts: np.ndarray  # (K,) the rows in each component

    @cached_property
    def shape(self) -> np.ndarray:
        """(K, c). A point becomes the Gamma that its counts would give."""
        q = self.factor.q
        return self.factor.shape + self.counts[:, None] * q.mean if q.shape is None else q.shape

    @property
    def gamma_shapes(self) -> np.ndarray:
        return self.shape.ravel()

    def scores(self, k: int, rows: Rows) -> Scores | None:
        """Each observed count, less its rate."""
        if k >= len(self.counts):
            return None
        surprise = np.nan_to_num(rows.x[:, self.columns] - self.factor.q.mean[k])
        return Scores(self.where.reshape(self.shape.shape)[k], surprise / np.sqrt(self.shape[k]))

    def point(self, coordinates: np.ndarray) -> Point:
        mean = self.factor.q.mean
        log = np.log(mean) + (coordinates * self.scale).reshape(-1, *mean.shape)
        rates = np.maximum(np.exp(log), _LEAST_RATE)

        def log_gamma(shape: np.ndarray, mean: np.ndarray) -> np.ndarray:
            decay = shape / mean
            each = shape * np.log(decay) - gammaln(shape) + (shape - 1) * log - decay * rates
            return each.sum((1, 2))

        ratio = log_gamma(self.factor.shape, self.factor.mean) - log_gamma(self.shape, mean)
        return Point({"rates": rates, "log_rates": log}, {self.factor.sites[0].name: rates}, ratio)
