"""A narrow peak on a skewed background: a list of unlike components, with K written in."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x):
    share = numpyro.sample("share", dist.Beta(1, 1))
    mode = numpyro.sample("mode", dist.Normal(0, 10))
    spread = numpyro.sample("spread", dist.LogNormal(1, 0.5))
    centre = numpyro.sample("centre", dist.Normal(0, 10))
    width = numpyro.sample("width", dist.HalfNormal(0.5))
    weights = dist.Categorical(jnp.stack([1 - share, share]))
    components = [dist.Gumbel(mode, spread), dist.Normal(centre, width)]
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.Mixture(weights, components), obs=x)


rng = np.random.default_rng(0)
x = np.where(rng.random(500) < 0.2, rng.normal(7, 0.3, 500), rng.gumbel(2, 2, 500))

if __name__ == "__main__":
    fit = ppmix.fit(x, model)
    print(fit.parameters)
