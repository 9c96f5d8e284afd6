"""Factors for the mixing weights."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import numpyro.distributions as dist
from scipy.special import digamma, gammaln

from ppmix.distributions import Beta, ImproperDirichlet
from ppmix.families.records import OwnStatistics
from ppmix.guides.factor import Constant, Factor, Tilt, emit, emit_point, register
from ppmix.guides.trace import Trace, shared

# Where a prior would push a weight to zero or below, it stops at this.
_STARVED = 1e-10


class Simplex(NamedTuple):
    """Dirichlet distributions, or points, along the last axis."""

    mean: np.ndarray
    log: np.ndarray  # E ln
    concentration: np.ndarray | None  # None at a point

    @classmethod
    def dirichlet(cls, concentration: np.ndarray) -> "Simplex":
        total = concentration.sum(-1, keepdims=True)
        return cls(concentration / total, digamma(concentration) - digamma(total), concentration)

    @classmethod
    def point(cls, powers: np.ndarray) -> "Simplex":
        """The maximum of prod w^powers."""
        top = powers.max(-1, keepdims=True)
        # With no positive power the maximum is a corner: all to the entry that loses least by it.
        corner = np.arange(powers.shape[-1]) == powers.argmax(-1, keepdims=True)
        powers = np.where(top > 0, np.maximum(powers, 0), corner)
        powers = np.maximum(powers, _STARVED * powers.sum(-1, keepdims=True))
        mean = powers / powers.sum(-1, keepdims=True)
        return cls(mean, np.log(mean), None)

    def penalty(self, prior: np.ndarray, normalised: bool = True) -> float:
        """The KL from Dirichlet(prior), or minus its log density at a point."""
        penalty = -((prior - 1) * self.log).sum()
        if normalised:
            penalty += _log_beta(prior)
        if self.concentration is not None:
            penalty += ((self.concentration - 1) * self.log).sum() - _log_beta(self.concentration)
        return float(penalty)


def _log_beta(concentration: np.ndarray) -> float:
    return gammaln(concentration).sum() - gammaln(concentration.sum(-1)).sum()


def by_stick(values: np.ndarray) -> np.ndarray:
    """(K - 1, 2) each of K values but the last, and the sum of the later ones.

    The sticks of Dirichlet(values) are independent Betas with these concentrations.
    """
    return np.stack([values[:-1], np.cumsum(values[::-1])[::-1][1:]], axis=1)


class _Weights(Factor):
    """A factor whose `q` is a `Simplex`."""

    roles = ("weights",)

    @property
    def is_point(self) -> bool:
        return self.q.concentration is None


def expected_weights(mean: np.ndarray, log: np.ndarray, noise: bool) -> dict[str, Any]:
    """The fields of `Components`, from arrays whose last entry may be the noise's."""
    if noise:
        return {"weight": mean[:-1], "log_weight": log[:-1], "log_noise": float(log[-1])}
    return {"weight": mean, "log_weight": log}


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class EqualWeights(Constant):
    """Weights that the model fixes at 1 / K."""

    roles = ("weights",)

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        k = trace.n_components
        are_equal = len(trace.weights) == k and trace.close(trace.weights, np.array(1 / k))
        return cls() if are_equal else None

    def posterior(self, stats: OwnStatistics) -> Self:
        return replace(self, q=Simplex.point(np.ones(len(stats.share))))

    def expected(self) -> dict[str, Any]:
        return expected_weights(self.q.mean, self.q.log, noise=False)


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class Dirichlet(_Weights):
    """weights ~ Dirichlet(concentration), which may be unnormalised or flat."""

    concentration: np.ndarray  # (1,) or (K,)
    noise_concentration: np.ndarray  # (1,), or empty without noise
    normalised: bool

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        latent = trace.find(trace.weights, dist.Dirichlet, ImproperDirichlet, dist.ImproperUniform)
        if latent is None or latent.site.shape != trace.weights.shape:
            return None
        if type(latent.prior) is not dist.ImproperUniform:
            concentration = np.asarray(latent.prior.concentration, dtype=float)
        elif latent.prior.support.base_constraint is dist.constraints.simplex:
            concentration = np.ones(len(trace.weights))
        else:
            return None
        if not (concentration > 0).all():
            raise ValueError(f"The concentration at site {latent.site.name!r} must be positive.")
        k = trace.n_components
        return cls(
            sites=(latent.site,),
            concentration=shared(concentration[:k]),
            noise_concentration=concentration[k:],
            normalised=type(latent.prior) is dist.Dirichlet,
        )

    def prior(self, size: int) -> np.ndarray:
        """The concentration of all `size` weights."""
        prior = np.empty(size)
        k = size - len(self.noise_concentration)
        prior[:k] = self.concentration
        prior[k:] = self.noise_concentration
        return prior

    def is_jeffreys(self, rho: float) -> bool:
        """Whether it is Jeffreys' prior for the weights of components with rho parameters each."""
        return not self.normalised and bool((self.concentration == (rho + 1) / 2).all())

    def posterior(self, stats: OwnStatistics) -> Self:
        if self.is_flat:
            return self.mode(stats)
        return replace(self, q=Simplex.dirichlet(self.prior(len(stats.share)) + stats.share))

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> Self:
        powers = self.prior(len(stats.share)) - 1 + stats.share
        return replace(self, q=Simplex.point(powers + (tilt.log_weight if tilt else 0)))

    def expected(self) -> dict[str, Any]:
        return expected_weights(self.q.mean, self.q.log, len(self.noise_concentration) > 0)

    def penalty(self) -> float:
        return self.q.penalty(self.prior(len(self.q.mean)), self.normalised)

    def values(self) -> dict[str, np.ndarray]:
        return {self.sites[0].name: self.q.mean}

    def sample(self) -> None:
        if self.is_point:
            emit_point(self.sites[0], self.q.mean)
        else:
            emit(self.sites[0], dist.Dirichlet(self.q.concentration))

    def arrange(self, stats: OwnStatistics) -> np.ndarray | None:
        if self.is_exchangeable:
            return None
        return np.argsort(stats.count)[np.argsort(np.argsort(self.concentration))]

    @property
    def is_proper(self) -> bool:
        return self.normalised

    @property
    def is_flat(self) -> bool:
        return not self.normalised and bool((self.concentration == 1).all())

    @property
    def is_exchangeable(self) -> bool:
        return len(self.concentration) == 1

    def kinds(self, k: int) -> np.ndarray:
        return self.concentration


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class StickBreaking(_Weights):
    """Each weight takes a Beta(taken, left) share of what the earlier ones left."""

    taken: np.ndarray  # () or one for each stick
    left: np.ndarray
    noise: bool

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        for latent in trace.of_type(Beta, dist.Beta):
            sticks = latent.value
            if sticks.shape == (len(trace.weights) - 1,) and trace.close(
                np.append(sticks, 1) * np.append(1, np.cumprod(1 - sticks)), trace.weights
            ):
                return cls(
                    sites=(latent.site,),
                    taken=latent.parameter("concentration1"),
                    left=latent.parameter("concentration0"),
                    noise=len(trace.weights) > trace.n_components,
                )
        return None

    def prior(self, n_sticks: int) -> np.ndarray:
        """(n_sticks, 2) concentrations."""
        return np.stack([np.broadcast_to(p, n_sticks) for p in (self.taken, self.left)], axis=1)

    def _with_rows(self, share: np.ndarray) -> np.ndarray:
        """(n_sticks, 2) posterior concentrations."""
        return self.prior(len(share) - 1) + by_stick(share)

    def posterior(self, stats: OwnStatistics) -> Self:
        return replace(self, q=Simplex.dirichlet(self._with_rows(stats.share)))

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> Self:
        powers = self._with_rows(stats.share + (tilt.log_weight if tilt else 0)) - 1
        if tilt:
            # The Fisher information is that of the weights, so the prior must be theirs too.
            powers[:, 1] -= np.arange(len(powers))[::-1]
        return replace(self, q=Simplex.point(powers))

    def log_jacobian(self) -> float:
        return float(np.arange(len(self.q.log))[::-1] @ self.q.log[:, 1])

    def expected(self) -> dict[str, Any]:
        mean = np.append(self.q.mean[:, 0], 1) * np.append(1, np.cumprod(self.q.mean[:, 1]))
        log = np.append(self.q.log[:, 0], 0) + np.append(0, np.cumsum(self.q.log[:, 1]))
        return expected_weights(mean, log, self.noise)

    def penalty(self) -> float:
        return self.q.penalty(self.prior(len(self.q.mean)))

    def values(self) -> dict[str, np.ndarray]:
        return {self.sites[0].name: self.q.mean[:, 0]}

    def sample(self) -> None:
        if self.is_point:
            emit_point(self.sites[0], self.q.mean[:, 0])
        else:
            emit(self.sites[0], dist.Beta(*self.q.concentration.T))

    def arrange(self, stats: OwnStatistics) -> np.ndarray | None:
        return np.argsort(-stats.count, kind="stable")

    @property
    def is_exchangeable(self) -> bool:
        return False
