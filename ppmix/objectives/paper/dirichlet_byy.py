"""Harmony learning with a Dirichlet posterior on the weights: Eq 30 of Shi, Tu and Xu (2011)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import digamma, zeta

from ppmix._util.arguments import check_choice
from ppmix.guides import Dirichlet, Guide, Statistics
from ppmix.guides.weights import Simplex
from ppmix.objectives.base import State, Sweep
from ppmix.objectives.byy import BYY, advanced, harmony_assign

# Where a starved component's weight would make the harmony infinite, it counts as this many rows.
_FEWEST_ROWS = 1e-3


class YingYangWeights(NamedTuple):
    """The prior Dirichlet(strength * yang), and the posterior Dirichlet((strength + N) * ying)."""

    yang: np.ndarray  # the paper's lambda: the weights that assign rows
    strength: float  # xi
    ying: np.ndarray  # lambda*
    total: float  # N

    @classmethod
    def start(cls, guide: Guide, stats: Statistics, learn: bool) -> "YingYangWeights":
        factor = guide.factor("weights")
        if not (isinstance(factor, Dirichlet) and factor.normalised):
            raise ValueError(
                "This form of BYY needs a Dirichlet prior on the weights, as in "
                "ppmix.models.dirichlet() or dnw(). For any other prior use objective='byy'."
            )
        prior = factor.prior(len(stats.share))
        posterior = np.maximum(stats.share, 0) + prior
        ying = posterior / posterior.sum()
        # A learned strength climbs to its cap, so it starts there.
        if learn:
            return cls(ying, stats.total, ying, stats.total)
        return cls(prior / prior.sum(), prior.sum(), ying, stats.total)

    @property
    def posterior(self) -> Simplex:
        return Simplex.dirichlet((self.strength + self.total) * self.ying)

    @property
    def log_prior(self) -> float:
        """Its expectation under the posterior."""
        return -self.posterior._replace(concentration=None).penalty(self.strength * self.yang)

    def stepped(
        self, count: np.ndarray, in_log_yang: np.ndarray, size: float, learn: bool
    ) -> "YingYangWeights":
        """A step up the harmony, given the rows' part of its gradient in ln yang."""
        yang, strength, ying, total = self
        prior = strength * yang
        concentration = strength + total
        powers = np.maximum(count + prior - 1, _FEWEST_ROWS)
        # The best posterior makes powers * trigamma the same for every weight.
        best = 0.5 / concentration + powers / powers.sum()
        for _ in range(5):
            best *= powers * zeta(2, concentration * best / best.sum())
        moved = self._replace(ying=ying + size * (best / best.sum() - ying))
        if not learn:
            return moved
        slope = digamma(strength) - digamma(prior) + self.posterior.log
        step = (in_log_yang + prior * (slope - yang @ slope)) / (count + prior)
        growth = yang @ slope + powers @ (
            ying * zeta(2, concentration * ying) - zeta(2, concentration)
        )
        yang = yang * np.exp(size * np.clip(step, -1, 1))
        strength *= np.exp(size * np.clip(growth * strength / len(yang), -1, 1))
        return moved._replace(yang=yang / yang.sum(), strength=min(strength, total))

    def placed_in(self, guide: Guide) -> Guide:
        """The guide with this posterior on its weights."""
        factors = (
            replace(f, q=self.posterior) if "weights" in f.roles else f for f in guide.factors
        )
        return replace(guide, factors=tuple(factors))


@dataclass(frozen=True)
class DirichletBYY(BYY):
    """BYY in which the prior's mean weights assign the rows, and a Dirichlet posterior scores them.

    Args:
        learn: fit that prior too, in place of the model's, up to the weight of N rows.
    """

    name = "dirichlet-byy"
    takes_groups = False
    learn: bool = False

    def attempt(self, state: State, size: float | None, sweep: Sweep) -> State:
        stats = state.stats
        if size is None:
            weights = YingYangWeights.start(state.guide, stats, self.learn)
        else:
            count = np.append(stats.count, stats.total - stats.count.sum())[: len(stats.share)]
            weights = state.memo.stepped(count, stats.share - count, size, self.learn)
        guide = weights.placed_in(advanced(state.guide, stats, size))
        at = guide.components()
        log_yang = np.log(weights.yang)
        noise = None if at.log_noise is None else log_yang[-1]
        yang = at._replace(log_weight=log_yang[: len(at.weight)], log_noise=noise)
        stats = sweep(yang, harmony_assign, weights.posterior.log - log_yang)
        penalty = sum(f.penalty() for f in guide.factors if "weights" not in f.roles)
        value = stats.value + weights.log_prior - penalty
        return State(guide, stats._replace(at=at), value, weights)

    def __post_init__(self) -> None:
        check_choice("learn", self.learn, (True, False))
