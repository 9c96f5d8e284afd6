"""A conjugate factor of one's own: Normal means, for measurements whose error is known."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix
from ppmix.guides import Factor, emit, emit_point, register


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(n_components)))
    with numpyro.plate("components", n_components):
        means = numpyro.sample("means", dist.Normal(3.0, 2.0))
    components = dist.Normal(means, 0.4)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


class Belief(NamedTuple):
    mean: np.ndarray  # (K,)
    variance: np.ndarray  # (K,); zero at a point


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class KnownScale(Factor):
    """mean_k ~ Normal(loc, scale), and each row has a known precision."""

    roles = ("components",)
    n_tied = 1  # the precision is no parameter, so BIC and MML do not charge for it
    loc: float
    scale: float
    precision: float

    @classmethod
    def recognise(cls, trace):
        latent = trace.find(trace.means, dist.Normal)
        if latent is None or trace.means.shape[1] > 1 or np.ptp(trace.precisions):
            return None
        loc, scale = latent.parameter("loc"), latent.parameter("scale")
        if loc.ndim or scale.ndim:
            return None
        # If any of these depends on a latent site, the reader will see it change and refuse it.
        return cls(sites=(latent.site,), loc=loc, scale=scale, precision=trace.precisions.flat[0])

    def posterior(self, stats):
        # `first` sums the rows' offsets from `at.mean`, and `pull` their weights.
        total = stats.first[:, 0] + stats.pull * stats.at.mean[:, 0]
        variance = 1 / (self.scale**-2 + self.precision * stats.pull)
        mean = variance * (self.loc / self.scale**2 + self.precision * total)
        return replace(self, q=Belief(mean, variance))

    def mode(self, stats, tilt=None):
        mean = self.posterior(stats).q.mean
        return replace(self, q=Belief(mean, np.zeros_like(mean)))

    def expected(self):
        precision = np.full(len(self.q.mean), self.precision)
        return {
            "mean": self.q.mean[:, None],
            "precision": precision.reshape(-1, 1, 1, 1),
            "log_det": np.log(precision),
            "excess": precision * self.q.variance,
        }

    def penalty(self):
        mean, variance = self.q
        squares = ((mean - self.loc) ** 2 + variance) / self.scale**2
        entropy = 0 if self.is_point else np.log(2 * np.pi * np.e * variance)
        return float((squares + np.log(2 * np.pi * self.scale**2) - entropy).sum() / 2)

    def values(self):
        return {site.name: self.q.mean.reshape(site.shape) for site in self.sites}

    def sample(self):
        (site,) = self.sites
        mean, variance = (part.reshape(site.shape) for part in self.q)
        if self.is_point:
            emit_point(site, mean)
        else:
            emit(site, dist.Normal(mean, np.sqrt(variance)))

    @property
    def is_point(self):
        return not self.q.variance.any()


if __name__ == "__main__":
    fit = ppmix.fit(np.asarray(ppmix.datasets.faithful())[:, 0], model)
    print(fit.summary(), fit.routes, sep="\n")
