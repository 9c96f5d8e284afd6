"""LKJ correlations with half-normal scales. The weights keep their closed form."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(n_components)))
    with numpyro.plate("components", n_components):
        means = numpyro.sample("means", dist.Normal(x.mean(0), 2 * x.std(0)).to_event(1))
        scales = numpyro.sample("scales", dist.HalfNormal(x.std(0)).to_event(1))
        correlations = numpyro.sample("correlations", dist.LKJCholesky(x.shape[1], 2.0))
    components = dist.MultivariateNormal(means, scale_tril=scales[..., None] * correlations)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


if __name__ == "__main__":
    fit = ppmix.fit(ppmix.datasets.faithful(), model, n_components=2)
    print(fit.summary(), fit.routes, sep="\n")
