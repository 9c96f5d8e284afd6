"""Angles, in radians from -pi to pi. One prevailing wind lies across the cut at pi."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(n_components)))
    with numpyro.plate("components", n_components):
        direction = numpyro.sample("direction", dist.VonMises(0, 0.01))
        steadiness = numpyro.sample("steadiness", dist.LogNormal(2, 1))
    components = dist.VonMises(direction, steadiness)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


rng = np.random.default_rng(0)
x = rng.vonmises(rng.choice([0.8, 3.0], 500), 8)

if __name__ == "__main__":
    fit = ppmix.fit(x, model, n_components=2)
    print(fit.parameters)
