"""The Dirichlet-Normal-Wishart model in plain NumPyro. It is fitted in closed form."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(n_components)))
    with numpyro.plate("components", n_components):
        precisions = numpyro.sample(
            "precisions", dist.Wishart(x.shape[1] + 2.0, rate_matrix=jnp.cov(x.T))
        )
        means = numpyro.sample(
            "means", dist.MultivariateNormal(x.mean(0), precision_matrix=0.1 * precisions)
        )
    components = dist.MultivariateNormal(means, precision_matrix=precisions)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


if __name__ == "__main__":
    fit = ppmix.fit(ppmix.datasets.faithful(), model)
    print(fit.summary(), fit.routes, sep="\n")
