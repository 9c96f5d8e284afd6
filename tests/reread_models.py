"""Models that release 0.1.0 read otherwise than later ones do, and what their fits answer."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.infer.util import log_density
from saved_fits import X, normal_wishart, observe

import ppmix


def bounded(x, k, shares=(1.0, 5.0, 25.0), low=-6.0):
    """Its concentration is at most 20. Equal shares drove the release far above that."""
    prior = dist.TransformedDistribution(dist.Uniform(low, 3.0), dist.transforms.ExpTransform())
    weights = numpyro.sample("w", dist.Dirichlet(numpyro.sample("a", prior) * np.array(shares)))
    observe(x, weights, *normal_wishart(k, np.zeros(2), np.eye(2)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Plain(ppmix.models.Model):
    """It makes no use of `noise` or `resolution`."""

    def prior(self, summary, k):
        weights = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
        return ppmix.Mixture(weights, *normal_wishart(k, summary.centre, np.eye(2)))


class Derived(ppmix.models.DNW):
    """It inherits its prior."""


#: The rows and the model of each file.
REREAD = {
    "own-bounded": (X, bounded),
    "own-out-of-bounds": (X, partial(bounded, shares=np.ones(3), low=-2.3)),
    "subclass-rounded": (X.round(), Plain()),
    "subclass-noise": (X, Plain(noise=True)),
    "subclass-of-dnw": (X.round(), Derived(noise=True, mean=np.zeros(2))),
}


def guide_draw(fit, x):
    """One draw from the guide, and its log density under the guide and under the model."""

    def at_a_draw(key):
        log_guide, trace = log_density(handlers.seed(fit.guide, key), (x,), {}, {})
        drawn = {name: site["value"] for name, site in trace.items() if site["type"] == "sample"}
        log_joint, _ = log_density(fit.model, (x,), {}, drawn)
        return {"log_guide": log_guide, "log_joint": log_joint, "a": drawn["a"]}

    with jax.enable_x64(True):
        return {name: float(v) for name, v in jax.jit(at_a_draw)(jax.random.key(0)).items()}


def log_joint(fit, x):
    """Of `fit.model`, at the guide's central values."""
    with jax.enable_x64(True):
        at = fit.declaration.guide.values()
        return float(jax.jit(lambda at: log_density(fit.model, (x,), {}, at)[0])(at))
