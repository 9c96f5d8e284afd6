"""Corduneanu and Bishop (2001): independent Normal and Wishart priors, and learned weights."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

import ppmix


def model(x, n_components):
    even = jnp.ones(n_components) / n_components
    weights = numpyro.param("weights", even, constraint=constraints.simplex)
    with numpyro.plate("components", n_components):
        means = numpyro.sample("means", dist.MultivariateNormal(x.mean(0), 10 * np.cov(x.T)))
        precisions = numpyro.sample(
            "precisions", dist.Wishart(x.shape[1] + 2.0, rate_matrix=np.cov(x.T))
        )
    components = dist.MultivariateNormal(means, precision_matrix=precisions)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


if __name__ == "__main__":
    fit = ppmix.fit(ppmix.datasets.faithful(), model, n_components=2)
    print(fit.summary(), fit.routes, sep="\n")
