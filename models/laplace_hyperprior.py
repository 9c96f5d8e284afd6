"""Laplace means, shrunk to the data's centre by a scale that has a hyperprior of its own."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(n_components)))
    reach = numpyro.sample("reach", dist.LogNormal(0.0, 1.0))
    with numpyro.plate("components", n_components):
        means = numpyro.sample("means", dist.Laplace(x.mean(0), reach * x.std(0)).to_event(1))
        scales = numpyro.sample("scales", dist.HalfNormal(x.std(0)).to_event(1))
    components = dist.Normal(means, scales).to_event(1)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


if __name__ == "__main__":
    fit = ppmix.fit(ppmix.datasets.faithful(), model, n_components=2)
    print(fit.summary(), fit.routes, sep="\n")
