"""The example models, and the pieces that tests build others from."""

import runpy
from functools import cache
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix

ROOT = Path(__file__).parents[1]
X = np.asarray(ppmix.datasets.faithful())
SHORT = (X[:, 0] < 3).astype(int)
CENTRE, SCATTER = X.mean(0), np.cov(X.T)


@cache
def example(name):
    return runpy.run_path(str(ROOT / "models" / f"{name}.py"))["model"]


def observe(x, weights, components):
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


def dirichlet(k, concentration=1.0):
    return numpyro.sample("weights", dist.Dirichlet(np.full(k, concentration)))


def normal_gamma(x, k, strength=0.1):
    """Conjugate means and scales for one column."""
    with numpyro.plate("components", k):
        precisions = numpyro.sample("precisions", dist.Gamma(2.0, 1.0))
        means = numpyro.sample("means", dist.Normal(3.0, (strength * precisions) ** -0.5))
    return means, precisions**-0.5


def routes(fit):
    return {role: route.split(" (")[0] for role, route in fit.routes.items()}
