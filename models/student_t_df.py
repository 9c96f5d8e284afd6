"""Student-t components with a log-normal prior on their degrees of freedom."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components):
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(n_components)))
    with numpyro.plate("components", n_components):
        shapes = numpyro.sample("shapes", dist.InverseWishart(x.shape[1] + 2.0, np.cov(x.T)))
        means = numpyro.sample("means", dist.MultivariateNormal(x.mean(0), shapes / 0.1))
        df = numpyro.sample("df", dist.LogNormal(2.0, 1.0))
    components = dist.MultivariateStudentT(df, means, jnp.linalg.cholesky(shapes))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


if __name__ == "__main__":
    fit = ppmix.fit(ppmix.datasets.faithful(), model, n_components=2)
    print(fit.summary(), fit.routes, sep="\n")
