"""Counts that are more spread out than a Poisson's."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(n_components)))
    with numpyro.plate("components", n_components):
        mean = numpyro.sample("mean", dist.LogNormal(3, 2))
        shape = numpyro.sample("shape", dist.LogNormal(2, 0.5))
    components = dist.NegativeBinomial2(mean, shape)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


rng = np.random.default_rng(0)
x = rng.negative_binomial(8, 8 / (8 + rng.choice([4, 60], 500)))

if __name__ == "__main__":
    fit = ppmix.fit(x, model, n_components=2)
    print(fit.parameters)
