"""Regression lines, with weights that depend on the covariate: a mixture of experts."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components, covariates):
    with numpyro.plate("components", n_components):
        level = numpyro.sample("level", dist.Normal(0, 5))
        slope = numpyro.sample("slope", dist.Normal(0, 5))
        sd = numpyro.sample("sd", dist.HalfNormal(2))
        share = numpyro.sample("share", dist.Normal(0, 1))
        trend = numpyro.sample("trend", dist.Normal(0, 2))
    t = covariates[:, None]
    weights = dist.Categorical(logits=share + trend * t)
    lines = dist.Normal(level + slope * t, sd)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(weights, lines), obs=x)


rng = np.random.default_rng(0)
t = rng.uniform(-2, 2, 500)
is_rising = rng.random(500) < 1 / (1 + np.exp(-1.5 * t))
x = np.where(is_rising, 1 + 2 * t, -1 - t) + 0.4 * rng.standard_normal(500)

if __name__ == "__main__":
    fit = ppmix.fit(x, model, covariates=t, n_components=2)
    print(fit.parameters, fit.predict_proba([3.0, -2.0], covariates=[1.0, 1.0]), sep="\n")
