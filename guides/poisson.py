"""A family of one's own: independent Poisson counts, with a conjugate Gamma factor.

    weights  ~ Dirichlet(1)
    rate_kj  ~ Gamma(shape_j, decay_j)
    x_nj | k ~ Poisson(rate_kj)

The two classes are all that ppmix needs to find K, and to take labels, weights and streamed rows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.scipy.special
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import digamma, gammaln

import ppmix
from ppmix import families, guides


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(n_components)))
    prior = dist.Gamma(1.0, 0.05).expand((n_components, *x.shape[1:]))
    rates = numpyro.sample("rates", prior.to_event())
    components = dist.Poisson(rates).to_event(x.ndim - 1)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


def log_gamma(xp, values):
    return gammaln(values) if xp is np else jax.scipy.special.gammaln(values)


@families.register
@dataclass(frozen=True)
class Poisson(families.PlainFamily):
    """Its terms are the (K, d) `shape` and `decay` of q(rate), and E rate and E ln rate."""

    roles = ("rates",)
    n_columns: int

    @classmethod
    def recognise(cls, component, n_columns):
        return cls(n_columns) if type(component) is dist.Poisson else None

    def is_possible(self, x):
        return (x >= 0) & (x == np.floor(x))

    def log_density(self, xp, terms, chunk):
        """sum_j x_j E ln rate_j - E rate_j - ln x_j!"""
        constant = log_gamma(xp, chunk.x + 1).sum(1)
        return terms["log_rate"] @ chunk.x.T - terms["rate"].sum(1)[:, None] - constant

    def accumulate(self, xp, terms, chunk, weight):
        return {"counts": weight @ chunk.x}

    def log_predictive(self, xp, terms, chunk):
        """A negative binomial in each column."""
        shape, decay, x = terms["shape"][:, None], terms["decay"][:, None], chunk.x
        ways = log_gamma(xp, shape + x) - log_gamma(xp, shape) - log_gamma(xp, x + 1)
        return (ways - shape * xp.log1p(1 / decay) - x * xp.log1p(decay)).sum(2)

    def draw(self, terms, z, rng):
        return rng.poisson(rng.gamma(terms["shape"][z], 1 / terms["decay"][z]))

    def moments(self, terms):
        return terms["rate"], terms["rate"][:, :, None] * np.eye(self.n_columns)

    def n_parameters(self, k):
        return k * self.n_columns

    def embed(self, x):
        """Anscombe's transform, after which every component has a variance near 1."""
        return 2 * np.sqrt(x + 3 / 8)


class Belief(NamedTuple):
    shape: np.ndarray  # (K, d)
    decay: np.ndarray  # (K, d)


@guides.register
@dataclass(frozen=True, eq=False, kw_only=True)
class GammaRates(guides.Factor):
    """rate_kj ~ Gamma(shape_j, decay_j), the same for every component. q is Gamma too."""

    roles = ("rates",)
    shape: np.ndarray  # (d,)
    decay: np.ndarray  # (d,)

    @classmethod
    def recognise(cls, trace):
        latent = trace.find(trace.parameters["rate"], dist.Gamma)
        if latent is None:
            return None
        ones = np.ones(latent.site.shape)
        shape = (ones * latent.parameter("concentration")).reshape(trace.n_components, -1)
        decay = (ones * latent.parameter("rate")).reshape(trace.n_components, -1)
        if (shape != shape[0]).any() or (decay != decay[0]).any():
            return None
        return cls(sites=(latent.site,), shape=shape[0], decay=decay[0])

    def posterior(self, stats):
        shape = self.shape + stats.sums["counts"]
        decay = self.decay + stats.mass[:, None]
        return replace(self, q=Belief(shape, decay))

    def expected(self):
        shape, decay = self.q
        log_rate = digamma(shape) - np.log(decay)
        return {"shape": shape, "decay": decay, "rate": shape / decay, "log_rate": log_rate}

    def penalty(self):
        """KL(q || prior) = E ln q - E ln prior."""
        expected = self.expected()

        def expected_log_gamma(shape, decay):
            normaliser = shape * np.log(decay) - gammaln(shape)
            return normaliser + (shape - 1) * expected["log_rate"] - decay * expected["rate"]

        return float(
            (expected_log_gamma(*self.q) - expected_log_gamma(self.shape, self.decay)).sum()
        )

    def values(self):
        (site,) = self.sites
        return {site.name: self.expected()["rate"].reshape(site.shape)}

    def sample(self):
        (site,) = self.sites
        guides.emit(site, dist.Gamma(*(part.reshape(site.shape) for part in self.q)))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    rates = np.array([[1.0, 12.0], [8.0, 2.0], [25.0, 20.0]])
    print(ppmix.fit(rng.poisson(rates[rng.integers(3, size=600)]), model).summary())
