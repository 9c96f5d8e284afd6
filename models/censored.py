"""Readings from an instrument that saturates: one at the limit says only "this much or more"."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix

LIMIT = 4.1


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(n_components)))
    with numpyro.plate("components", n_components):
        mean = numpyro.sample("mean", dist.Normal(3, 3))
        sd = numpyro.sample("sd", dist.HalfNormal(1))
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        reading = dist.RightCensoredDistribution(dist.Normal(mean[z], sd[z]), x >= LIMIT)
        numpyro.sample("x", reading, obs=x)


rng = np.random.default_rng(0)
x = np.minimum(rng.normal(rng.choice([1.5, 3.9], 500), 0.45), LIMIT)

if __name__ == "__main__":
    fit = ppmix.fit(x, model, n_components=2)
    print(fit.parameters)
