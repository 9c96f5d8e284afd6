"""A factor that keeps the means apart. It leaves the prior without a known normaliser."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(n_components)))
    with numpyro.plate("components", n_components):
        means = numpyro.sample("means", dist.Normal(x.mean(0), 2 * x.std(0)).to_event(1))
        scales = numpyro.sample("scales", dist.HalfNormal(x.std(0)).to_event(1))
    one, other = np.triu_indices(n_components, 1)
    squared_gaps = (((means[one] - means[other]) / x.std(0)) ** 2).sum(1)
    numpyro.factor("repulsion", -(1 / squared_gaps).sum())
    components = dist.Normal(means, scales).to_event(1)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


if __name__ == "__main__":
    fit = ppmix.fit(ppmix.datasets.faithful(), model, n_components=2)
    print(fit.summary(), fit.routes, sep="\n")
