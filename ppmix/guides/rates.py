"""The Gamma factor of each component's Poisson rates."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import numpyro.distributions as dist
from scipy.special import digamma, gammaln

from ppmix.families.counts import Poisson
from ppmix.families.records import OwnStatistics
from ppmix.guides.discrete import LearnsWeight
from ppmix.guides.factor import Tilt, emit, emit_point, register
from ppmix.guides.trace import Trace

# Where a prior would push a rate to zero, it stops at this share of one event.
_LEAST_EVENTS = 1e-10


class Rates(NamedTuple):
    """(K, c) Gamma distributions, or points."""

    mean: np.ndarray
    log: np.ndarray  # E ln
    shape: np.ndarray | None  # None at a point


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class PoissonRates(LearnsWeight):
    """rate_kj ~ Gamma(shape_j, shape_j / mean_j), for component k and column j."""

    roles = (Poisson.role,)
    weight_field = "shape"

    shape: np.ndarray  # (c,)
    mean: np.ndarray  # (c,)

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        rates = trace.parameters["rates"]
        latent = trace.find(rates, dist.Gamma)
        if latent is None or latent.site.shape != rates.shape:
            return None
        shape, decay = (
            np.broadcast_to(latent.parameter(name), rates.shape)
            for name in ("concentration", "rate")
        )
        if np.ptp(shape, axis=0).any() or np.ptp(decay, axis=0).any():
            return None
        return cls(sites=(latent.site,), shape=shape[0], mean=shape[0] / decay[0])

    def posterior(self, stats: OwnStatistics) -> Self:
        """With e events in n cells, q is Gamma(shape + e, shape / mean + n)."""
        events, cells = Poisson.parts(stats.sums[Poisson.role])

        def log_evidence(a: np.ndarray) -> np.ndarray:
            b = a / self.mean
            gain = gammaln(a + events) - gammaln(a) - a * np.log1p(cells / b)
            return (gain - events * np.log(b + cells)).sum(0)

        prior = self.best_weight(log_evidence)
        shape, decay = prior + events, prior / self.mean + cells
        q = Rates(shape / decay, digamma(shape) - np.log(decay), shape)
        return replace(self, shape=prior, q=q)

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> Self:
        """A message length is that of the rates' roots, which adds 1/2 to each power."""
        events, cells = Poisson.parts(np.maximum(stats.sums[Poisson.role], 0))
        power = np.maximum(self.shape - (0.5 if tilt else 1) + events, _LEAST_EVENTS)
        mean = power / (self.shape / self.mean + cells)
        return replace(self, q=Rates(mean, np.log(mean), None))

    def log_jacobian(self) -> float:
        """Of the roots, in which the Fisher information is constant."""
        return -float(self.q.log.sum()) / 2

    def expected(self) -> dict[str, Any]:
        terms = {"rates": self.q.mean, "log_rates": self.q.log}
        return terms if self.is_point else terms | {"rate_shapes": self.q.shape}

    def penalty(self) -> float:
        q = self.q

        def expected_log_gamma(shape: np.ndarray, mean: np.ndarray) -> float:
            normaliser = shape * np.log(shape / mean) - gammaln(shape)
            return float((normaliser + (shape - 1) * q.log - shape * q.mean / mean).sum())

        own = 0.0 if self.is_point else expected_log_gamma(q.shape, q.mean)
        return own - expected_log_gamma(self.shape, self.mean)

    def values(self) -> dict[str, np.ndarray]:
        return {self.sites[0].name: self.q.mean}

    def sample(self) -> None:
        if self.is_point:
            emit_point(self.sites[0], self.q.mean)
        else:
            emit(self.sites[0], dist.Gamma(self.q.shape, self.q.shape / self.q.mean))

    @property
    def is_point(self) -> bool:
        return self.q.shape is None
