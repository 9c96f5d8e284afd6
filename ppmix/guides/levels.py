"""The Dirichlet factor of each component's level probabilities."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import numpyro.distributions as dist
from scipy.special import digamma, gammaln

from ppmix.data.categories import normalised, totals
from ppmix.families.categorical import Categorical
from ppmix.families.records import OwnStatistics
from ppmix.guides.discrete import LearnsWeight
from ppmix.guides.factor import Tilt, emit, emit_point, register
from ppmix.guides.trace import Trace

# The best weight hardly moves before this share of the rows has changed its component.
_MOVED = 0.03


class Levels(NamedTuple):
    """(K, F) Dirichlet distributions or points, with the categories side by side."""

    mean: np.ndarray
    log: np.ndarray  # E ln
    concentration: np.ndarray | None = None  # None at a point
    learned_on: np.ndarray | None = None  # the rows at each level when `level_rows` was last set


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class LevelProbabilities(LearnsWeight):
    """probabilities_kc ~ Dirichlet(1 + level_rows_c x shares_c), for component k and category c.

    A site holds all categories of L levels, as (K, C_L, L).
    """

    roles = (Categorical.role,)
    weight_field = "level_rows"

    sizes: np.ndarray  # (C,)
    shares: np.ndarray  # (F,)
    level_rows: np.ndarray  # (C,)

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        latents = [one for one in trace.of_type(dist.Dirichlet) if len(one.site.shape) == 3]
        k = trace.n_components
        if not latents or any(one.site.shape[0] != k for one in latents):
            return None
        drawn = np.concatenate([one.value.reshape(k, -1) for one in latents], axis=1)
        priors = [np.asarray(one.prior.concentration, dtype=float) for one in latents]
        is_shared = all(p.shape == one.site.shape[1:] for p, one in zip(priors, latents))
        if not (is_shared and np.array_equal(drawn, trace.parameters["probabilities"])):
            return None
        sizes = np.concatenate([np.full(len(prior), prior.shape[1]) for prior in priors])
        rows = np.concatenate([prior.ravel() for prior in priors]) - 1
        if rows.min() <= 0:
            return None
        return cls(
            sites=tuple(one.site for one in latents),
            sizes=sizes,
            shares=normalised(rows, sizes),
            level_rows=totals(rows, sizes),
        )

    def prior(self, level_rows: np.ndarray | None = None) -> np.ndarray:
        """(F,) concentrations, for its own `level_rows` or for others."""
        level_rows = self.level_rows if level_rows is None else level_rows
        return 1 + level_rows.repeat(self.sizes) * self.shares

    def log_evidence(self, rows: np.ndarray) -> np.ndarray:
        """ln B(prior + rows) - ln B(prior), for components with (..., F) rows at the levels."""
        prior = self.prior()
        return self._log_beta(prior + rows) - self._log_beta(prior)

    def given(self, rows: np.ndarray) -> Levels:
        """The posterior of components with (K, F) rows at the levels."""
        concentration = self.prior() + rows
        total = totals(concentration, self.sizes)
        mean = concentration / total.repeat(self.sizes, axis=1)
        log = digamma(concentration) - digamma(total).repeat(self.sizes, axis=1)
        return Levels(mean, log, concentration)

    def posterior(self, stats: OwnStatistics) -> Self:
        rows = stats.sums[Categorical.role]
        factor, learned_on = self, self.q and self.q.learned_on
        if learned_on is None or np.abs(rows - learned_on).sum() > 2 * _MOVED * rows.sum():
            factor, learned_on = replace(self, level_rows=self._best_level_rows(rows)), rows
        return replace(factor, q=factor.given(rows)._replace(learned_on=learned_on))

    def _best_level_rows(self, rows: np.ndarray) -> np.ndarray:
        """The evidence of a category is sum_k ln B(prior + its levels' rows in k) - ln B(prior)."""
        sizes = self.sizes
        # The prior's own term is that of a component with no rows.
        times = np.append(np.ones(len(rows)), -len(rows))
        rows = np.vstack([rows, np.zeros(rows.shape[1])])
        seen = totals(rows, sizes) + sizes

        def log_evidence(level_rows: np.ndarray) -> np.ndarray:
            of_levels = times @ gammaln(self.prior(level_rows) + rows)
            return totals(of_levels, sizes) - times @ gammaln(level_rows + seen)

        return self.best_weight(log_evidence)

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> Self:
        """A message length is that of the probabilities' roots, which adds 1/2 to each power."""
        powers = self.prior() - (0.5 if tilt else 1) + np.maximum(stats.sums[Categorical.role], 0)
        mean = normalised(powers, self.sizes)
        return replace(self, q=Levels(mean, np.log(mean)))

    def log_jacobian(self) -> float:
        """Of the roots, in which the Fisher information is constant."""
        return -float(self.q.log.sum()) / 2

    def expected(self) -> dict[str, Any]:
        return {"probabilities": self.q.mean, "log_probabilities": self.q.log}

    def penalty(self) -> float:
        q, prior = self.q, self.prior()
        penalty = len(q.mean) * self._log_beta(prior)
        if q.concentration is None:
            return float(penalty - ((prior - 1) * q.log).sum())
        penalty += np.vdot(q.concentration - prior, q.log)
        return float(penalty - self._log_beta(q.concentration).sum())

    def _log_beta(self, concentration: np.ndarray) -> np.ndarray:
        """Of (..., F) concentrations, summed over the categories."""
        return gammaln(concentration).sum(-1) - gammaln(totals(concentration, self.sizes)).sum(-1)

    def by_site(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """(..., K, F) values as each site's (..., K, C_L, L)."""
        ends = np.cumsum([site.shape[1] * site.shape[2] for site in self.sites])
        parts = zip(self.sites, np.split(values, ends, axis=-1))
        return {site.name: v.reshape(*v.shape[:-1], *site.shape[1:]) for site, v in parts}

    def values(self) -> dict[str, np.ndarray]:
        return self.by_site(self.q.mean)

    def sample(self) -> None:
        if self.is_point:
            for site, value in zip(self.sites, self.values().values()):
                emit_point(site, value)
            return
        for site, concentration in zip(self.sites, self.by_site(self.q.concentration).values()):
            emit(site, dist.Dirichlet(concentration))

    @property
    def is_point(self) -> bool:
        return self.q.concentration is None
