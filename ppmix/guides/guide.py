"""A guide: one factor for each block of the parameters."""

from dataclasses import dataclass, replace
from math import lgamma
from typing import NamedTuple, Self

import numpy as np

from ppmix._util import blocks
from ppmix.distributions import NoiseBox
from ppmix.families.elliptical.records import Components, Statistics
from ppmix.guides.factor import Factor, Tilt


class Observation(NamedTuple):
    """What the observed site declares besides its parameters."""

    n_columns: int
    block_size: int  # d for matrices, 1 for diagonals
    pooled: tuple[int, ...]  # the block axes along which precisions are shared
    noise: NoiseBox | None
    resolution: np.ndarray | None

    def excess(self, at: Components) -> np.ndarray:
        """(K,) what rounding and the means' uncertainty add to each squared distance."""
        if self.resolution is None:
            return at.excess
        return at.excess + blocks.diagonal(at.precision) @ (self.resolution**2 / 12)

    def n_free_blocks(self, k: int) -> int:
        across = 1 if 1 in self.pooled else self.n_columns // self.block_size
        return across * (1 if 0 in self.pooled else k)

    def n_precision_parameters(self, k: int) -> int:
        return self.n_free_blocks(k) * self.block_size * (self.block_size + 1) // 2


@dataclass(frozen=True, eq=False)
class Guide:
    """The model's prior, as factors, together with their current fit."""

    factors: tuple[Factor, ...]
    observation: Observation

    def posterior(self, stats: Statistics) -> Self:
        """An H-step, then the coordinate update of variational Bayes."""
        return replace(self, factors=tuple(_learned(f).posterior(stats) for f in self.factors))

    def mode(self, stats: Statistics, tilt: Tilt | None = None) -> Self:
        """An H-step, then the most probable point. A block without a prior takes no tilt."""
        factors = (_learned(f) if f.has_joint_mode(stats, tilt) else f for f in self.factors)
        modes = (factor.mode(stats, None if factor.is_flat else tilt) for factor in factors)
        return replace(self, factors=tuple(modes))

    def leap(self, stats: Statistics) -> Self | None:
        """A bolder form of the update just made, which may lose; None if no factor has one."""
        factors = self.factors
        for index in range(len(factors)):
            factors = factors[index].leap(stats, factors)
        return None if factors is self.factors else replace(self, factors=factors)

    def components(self) -> Components:
        return Components(**{k: v for factor in self.factors for k, v in factor.expected().items()})

    def penalty(self) -> float:
        """KL(guide || prior), or -ln prior at a point."""
        return sum(factor.penalty() for factor in self.factors)

    def factor(self, role: str) -> Factor:
        """The factor that fits the "weights", the "components" or the "tails"."""
        return next(factor for factor in self.factors if role in factor.roles)

    def values(self) -> dict[str, np.ndarray]:
        """A central value of each latent site."""
        return {k: v for factor in self.factors for k, v in factor.values().items()}

    def params(self) -> dict[str, np.ndarray]:
        """The learned value of each `numpyro.param` site."""
        return {k: v for factor in self.factors for k, v in factor.params().items()}

    def take(self, order: np.ndarray) -> Self:
        return replace(self, factors=tuple(factor.take(order) for factor in self.factors))

    def cleared(self) -> Self:
        """The prior alone, with the hyper-parameters learned so far."""
        return replace(self, factors=tuple(replace(factor, q=None) for factor in self.factors))

    def n_parameters(self, k: int) -> int:
        """The number of free parameters in k components, their weights aside."""
        tails = any("tails" in factor.roles and factor.sites for factor in self.factors)
        free = k * (self.observation.n_columns + tails) + self.observation.n_precision_parameters(k)
        return free - sum(factor.n_tied for factor in self.factors)

    def log_n_modes(self, stats: Statistics, n_classes: int) -> float:
        """ln of how many modes of the posterior are this one, with the clusters named otherwise.

        m clusters that the prior treats alike give m!, and so does each set of m sorted latents.
        """
        n_distinct = stats.n_distinct(n_classes)
        if self.is_exchangeable:
            return lgamma(n_distinct + 1)
        k = len(stats.count)
        kinds = np.column_stack([f.kinds(k) for f in self.factors if not f.is_exchangeable])
        alike: dict[tuple[float, ...], list[int]] = {}
        for j in range(n_classes, k):
            # Hyper-parameters that were read off a model agree only up to rounding.
            alike.setdefault(tuple(float(f"{v:.7g}") for v in kinds[j]), []).append(j)
        sizes = [stats.take(np.array(js)).n_distinct(0) for js in alike.values() if len(js) > 1]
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


def _learned(factor: Factor) -> Factor:
    return factor.learn() if factor.learned and factor.q is not None else factor
