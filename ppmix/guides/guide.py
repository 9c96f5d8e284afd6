"""A guide: one factor for each block of the parameters."""

from dataclasses import dataclass, replace
from math import lgamma
from typing import Self, TypeGuard

import numpy as np

from ppmix.families import Elliptical, Family
from ppmix.families.abilities import Ellipsoids, Structured, required
from ppmix.families.elliptical.base import EllipticalBase
from ppmix.families.records import OwnComponents, OwnStatistics
from ppmix.guides.abilities import Learns
from ppmix.guides.factor import Factor, Tilt
from ppmix.guides.group_weights import GroupWeights


@dataclass(frozen=True, eq=False)
class Guide:
    """The model's prior, as factors, together with their current fit."""

    factors: tuple[Factor, ...]
    observation: Family  # of the observed site
    owner: np.ndarray | None = None  # (K,) as `AnyComponents` has it

    def posterior(self, stats: OwnStatistics) -> Self:
        """An H-step, then the coordinate update of variational Bayes."""
        factors = self.factors
        for _ in range(self.observation.n_rounds):
            learned = (f.learn() if _can_learn(f) else f for f in factors)
            factors = tuple(f.posterior(self._own(f, stats)) for f in learned)
        return replace(self, factors=factors)

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> Self:
        """An H-step, then the most probable point. A block without a prior takes no tilt."""
        factors = self.factors
        for _ in range(self.observation.n_rounds):
            learned = (
                f.learn() if _can_learn(f) and f.has_joint_mode(self._own(f, stats), tilt) else f
                for f in factors
            )
            factors = tuple(
                f.mode(self._own(f, stats), None if f.is_flat else tilt) for f in learned
            )
        return replace(self, factors=factors)

    def leap(self, stats: OwnStatistics) -> Self | None:
        """A bolder form of the update just made, which may lose; None if no factor has one."""
        factors = self.factors
        for index in range(len(factors)):
            factors = factors[index].leap(self._own(factors[index], stats), factors)
        return None if factors is self.factors else replace(self, factors=factors)

    def _own(self, factor: Factor, stats: OwnStatistics) -> OwnStatistics:
        return self.observation.statistics_for(factor.roles, stats)

    @property
    def of_amounts(self) -> Self:
        """The guide of the weights and the numeric columns alone, which there must be."""
        family = self.observation.of_amounts
        if family is self.observation:
            return self
        assert family is not None
        roles = {"weights", *family.roles}
        factors = tuple(factor for factor in self.factors if roles.intersection(factor.roles))
        return replace(self, factors=factors, observation=family)

    def components(self) -> OwnComponents:
        """The expectations that the data pass takes."""
        expected = {name: v for factor in self.factors for name, v in factor.expected().items()}
        at = self.observation.components(**expected)
        if self.groups is not None:
            at = at._replace(group_offset=self.groups.offsets())
        return at if self.owner is None else at._replace(owner=self.owner)

    @property
    def groups(self) -> GroupWeights | None:
        """The factor of the weights, if those differ between groups."""
        return next((f for f in self.factors if isinstance(f, GroupWeights)), None)

    def penalty(self) -> float:
        """KL(guide || prior), or -ln prior at a point."""
        return sum(factor.penalty() for factor in self.factors)

    def factor(self, role: str) -> Factor:
        """The factor that fits the "weights", or one of the family's roles.

        Without numeric columns, the "components" are the levels or else the counts.
        """
        if role == "components" and self.observation.of_amounts is None:
            return next(factor for factor in self.factors if "weights" not in factor.roles)
        return next(factor for factor in self.factors if role in factor.roles)

    def values(self) -> dict[str, np.ndarray]:
        """A central value of each latent site."""
        return {k: v for factor in self.factors for k, v in factor.values().items()}

    def means(self) -> dict[str, np.ndarray]:
        """The mean of each latent site."""
        return {k: v for factor in self.factors for k, v in factor.means().items()}

    def params(self) -> dict[str, np.ndarray]:
        """The learned value of each `numpyro.param` site."""
        return {k: v for factor in self.factors for k, v in factor.params().items()}

    def take(self, order: np.ndarray) -> Self:
        factors = tuple(factor.take(order) for factor in self.factors)
        return replace(
            self, factors=factors, owner=None if self.owner is None else self.owner[order]
        )

    def cleared(self) -> Self:
        """The prior alone, with the hyper-parameters learned so far."""
        return replace(self, factors=tuple(replace(factor, q=None) for factor in self.factors))

    def n_parameters(self, k: int) -> int:
        """The number of free parameters in k components, their weights aside."""
        learns_df = any("tails" in factor.roles and factor.sites for factor in self.factors)
        n_df = k if learns_df else 0
        return self.observation.n_parameters(k) + n_df - sum(f.n_tied for f in self.factors)

    @property
    def prior_rows(self) -> float:
        """How many rows the prior on a component's covariance is worth."""
        return sum(factor.prior_rows for factor in self.factors)

    @property
    def elliptical(self) -> Elliptical:
        """The family, for code that serves Gaussians and Student-t's alone."""
        return required(self.observation, Ellipsoids, "This")

    @property
    def structured(self) -> EllipticalBase:
        """The same, for code that also serves their residuals from lines and before errors."""
        return required(self.observation, Structured, "This")

    def log_n_modes(self, stats: OwnStatistics, n_classes: int) -> float:
        """ln of how many modes of the posterior are this one, with the clusters named otherwise.

        m clusters that the prior treats alike give m!, and so does each set of m sorted latents.
        """
        if self.owner is not None:
            # Only the components of one class, or of none, can change places.
            groups = (np.flatnonzero(self.owner == owner) for owner in np.unique(self.owner))
            sizes = [self.observation.n_distinct(stats.take(group), 0) for group in groups]
            return sum(lgamma(size + 1) for size in sizes) if self.is_exchangeable else 0.0
        n_distinct = self.observation.n_distinct(stats, n_classes)
        if self.is_exchangeable:
            return lgamma(n_distinct + 1)
        k = len(stats.count)
        kinds = np.column_stack([f.kinds(k) for f in self.factors if not f.is_exchangeable])
        alike: dict[tuple[float, ...], list[int]] = {}
        for j in range(n_classes, k):
            # Hyper-parameters that were read off a model agree only up to rounding.
            alike.setdefault(tuple(float(f"{v:.7g}") for v in kinds[j]), []).append(j)
        sizes = [self.observation.n_distinct(stats.take(np.array(js)), 0) for js in alike.values()]
        sizes += [n_classes + n_distinct] * sum(factor.n_sorted for factor in self.factors)
        return sum(lgamma(size + 1) for size in sizes)

    @property
    def n_learned(self) -> int:
        return sum(factor.n_learned for factor in self.factors)

    @property
    def is_proper(self) -> bool:
        return all(factor.is_proper for factor in self.factors)

    @property
    def is_point(self) -> bool:
        return any(factor.is_point for factor in self.factors)

    @property
    def is_exchangeable(self) -> bool:
        return all(factor.is_exchangeable for factor in self.factors)

    @property
    def min_count(self) -> float:
        return max(factor.min_count for factor in self.factors)


def _can_learn(factor: Factor) -> TypeGuard[Learns]:
    return bool(factor.learned) and factor.q is not None
