"""The factor for weights that differ between groups."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import numpyro.distributions as dist

from ppmix.distributions import GroupDirichlet
from ppmix.families.records import OwnStatistics, reordered
from ppmix.guides.abilities import Learns
from ppmix.guides.factor import Factor, Learned, Tilt, emit, register
from ppmix.guides.hierarchy import Climb, Hierarchy, Table, n_concentrations
from ppmix.guides.trace import Trace
from ppmix.guides.weights import Dirichlet, StickBreaking, by_stick, expected_weights

_FIELD = "group_concentration"


class GroupBelief(NamedTuple):
    """Dirichlet guides for the base measure and for each group. Any noise counts among the K."""

    base: np.ndarray  # (K,) concentration
    concentration: np.ndarray  # (K, G)
    log: np.ndarray  # (K, G) E ln weight
    divergence: float  # KL(q || prior)

    @property
    def mean(self) -> np.ndarray:
        """(K, G) E weight."""
        return self.concentration / self.concentration.sum(0)


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class GroupWeights(Dirichlet, Learns):
    """base ~ Dirichlet(concentration), and weights_g ~ Dirichlet(group_concentration_g x base).

    The module `hierarchy` has the update. A learned `group_concentration` is one number for all
    the groups, except any that are far from the rest. The weights are never held as a point: the
    mode of a sparse Dirichlet is on the boundary, and that of the concentration is infinite.
    """

    group_concentration: np.ndarray  # (G,)
    shares: np.ndarray  # (G,) of all the rows that each group holds

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        for latent in trace.of_type(GroupDirichlet):
            prior = latent.prior
            base = cls._base(trace._replace(weights=np.asarray(prior.base)))
            if base is not None and trace.close(prior.pooled(latent.value), trace.weights):
                base["sites"] += (latent.site,)
                return cls(
                    **base,
                    group_concentration=np.asarray(prior.concentration, dtype=float),
                    shares=np.asarray(prior.shares, dtype=float),
                )
        return None

    @staticmethod
    def _base(trace: Trace) -> dict[str, Any] | None:
        """The fields that describe the prior of the base measure, which is the trace's weights."""
        base = Dirichlet.recognise(trace)
        return None if base is None else {"sites": base.sites, **base.hyper_parameters()}

    def posterior(self, stats: OwnStatistics) -> Self:
        table = self._table(stats)
        how = self.learned.get(_FIELD)
        bounds = how and (how.low, how.high)
        last = vars(self).get("_climb")
        climb = last.updated(table, bounds) if last else Climb.of(self._first(table), bounds)
        best = climb.best
        divergence = float(np.vdot(table.counts, best.log_weights)) - best.value
        q = GroupBelief(best.base, best.concentration, best.log_weights, divergence)
        updated = replace(self, group_concentration=best.alpha, q=q)
        # It is no field, so any other change of the factor forgets it, and no file holds it.
        vars(updated)["_climb"] = climb
        return updated

    def _first(self, table: Table) -> Hierarchy:
        alpha = self.group_concentration
        if self.q is None:
            # After a move, other groups may be the odd ones.
            alpha = np.full(len(alpha), alpha.max()) if self.learned else alpha
            base = table.prior + table.counts @ (1 / (1 + table.sizes / alpha))
        else:
            base = self.q.base
        return Hierarchy(table, base / base.sum(), alpha)

    def _table(self, stats: OwnStatistics) -> Table:
        """A sample may lack the last groups, and an extrapolation moves only the pooled shares."""
        counts = np.zeros((len(stats.share), len(self.shares)))
        swept = stats.group_share
        scale = stats.share / np.maximum(swept.sum(1), 1e-300)
        counts[:, : swept.shape[1]] = swept * scale[:, None]
        return Table(counts, counts.sum(0), self.prior(len(counts)), self.normalised)

    @property
    def counts(self) -> np.ndarray:
        """(K, G) the rows that the groups' guides hold besides their prior."""
        prior = np.outer(self.q.base / self.q.base.sum(), self.group_concentration)
        return np.maximum(self.q.concentration - prior, 0)

    def worth(self, stats: OwnStatistics) -> float:
        q = self.posterior(stats).q
        return float(np.vdot(self._table(stats).counts, q.log)) - q.divergence

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> Self:
        return self.posterior(stats)

    def expected(self) -> dict[str, Any]:
        """The pooled weights, which are those of a row whose group is unknown."""
        pooled = self.q.mean @ self.shares
        return expected_weights(pooled, np.log(pooled), len(self.noise_concentration) > 0)

    def offsets(self, predictive: bool = False) -> np.ndarray:
        """(K, G) what each group adds to the pooled log weights: of E ln w, or else of ln E w."""
        mean = self.q.mean
        return (np.log(mean) if predictive else self.q.log) - np.log(mean @ self.shares)[:, None]

    def penalty(self) -> float:
        return self.q.divergence

    def values(self) -> dict[str, np.ndarray]:
        base, groups = self.sites
        return {base.name: self.q.base / self.q.base.sum(), groups.name: self.q.mean.T}

    def sample(self) -> None:
        base, groups = self.sites
        emit(base, self._base_guide())
        emit(groups, dist.Dirichlet(self.q.concentration.T))

    def _base_guide(self) -> dist.Distribution:
        return dist.Dirichlet(self.q.base)

    def take(self, order: np.ndarray) -> Self:
        if self.q is None:
            return self
        k = len(self.q.base) - len(self.noise_concentration)
        arrays = (reordered(values, order, k) for values in self.q[:-1])
        return replace(self, q=GroupBelief._make((*arrays, self.q.divergence)))

    @property
    def is_point(self) -> bool:
        return False

    @property
    def is_flat(self) -> bool:
        return False

    # The learned concentration

    def claim(self, name: str, how: Learned) -> bool:
        is_plain = how.slope == 1 and not how.intercept.any()
        return name == _FIELD and is_plain and 0 < how.low < how.high < np.inf

    def follow(self, how: Learned, value: np.ndarray, moved: Factor) -> None:
        return None

    def learn(self) -> Self:
        """`posterior` learns it, with the groups' weights integrated out."""
        return self

    def has_joint_mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> bool:
        return True

    def inherit(self, other: Factor) -> Self:
        assert isinstance(other, GroupWeights)
        return replace(self, group_concentration=other.group_concentration)

    def params(self) -> dict[str, np.ndarray]:
        return {how.site: self.group_concentration for how in self.learned.values()}

    @property
    def n_learned(self) -> int:
        """With one weight, the concentration has no effect."""
        if not self.learned or (self.q is not None and len(self.q.base) == 1):
            return 0
        return n_concentrations(self.group_concentration)


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class GroupSticks(GroupWeights):
    """The same, with a base measure whose sticks are Beta(concentration, left).

    Its guide is still a Dirichlet, whose sticks are Betas too.
    """

    left: float

    @staticmethod
    def _base(trace: Trace) -> dict[str, Any] | None:
        base = StickBreaking.recognise(trace)
        if base is None or base.taken.ndim or base.left.ndim:
            return None
        return {
            "sites": base.sites,
            "concentration": base.taken[None],
            "noise_concentration": np.full(int(base.noise), base.left),
            "normalised": True,
            "left": float(base.left),
        }

    def prior(self, size: int) -> np.ndarray:
        """The powers of the weights in the sticks' density."""
        return np.append(np.full(size - 1, self.concentration), self.left)

    def sticks(self, size: int) -> np.ndarray:
        """(size - 1, 2) the prior's concentrations."""
        return np.tile([*self.concentration, self.left], (size - 1, 1))

    def _table(self, stats: OwnStatistics) -> Table:
        return super()._table(stats)._replace(sticks=self.sticks(len(stats.share)))

    def values(self) -> dict[str, np.ndarray]:
        sticks = by_stick(self.q.base)
        return super().values() | {self.sites[0].name: sticks[:, 0] / sticks.sum(1)}

    def _base_guide(self) -> dist.Distribution:
        return dist.Beta(*by_stick(self.q.base).T)

    def arrange(self, stats: OwnStatistics) -> np.ndarray:
        return np.argsort(-stats.count, kind="stable")

    def kinds(self, k: int) -> np.ndarray:
        return np.arange(k)

    @property
    def is_exchangeable(self) -> bool:
        return False
