"""Logistic-normal weights. The means and precisions keep their closed form."""

import numpyro
import numpyro.distributions as dist

import ppmix


def model(x, n_components):
    with numpyro.plate("components", n_components):
        logits = numpyro.sample("logits", dist.Normal(0.0, 1.0))
        precisions = numpyro.sample("precisions", dist.Gamma(2.0, x.var(0) / 4).to_event(1))
        means = numpyro.sample(
            "means", dist.Normal(x.mean(0), (0.1 * precisions) ** -0.5).to_event(1)
        )
    choice, components = dist.Categorical(logits=logits), dist.Normal(means, precisions**-0.5)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(choice, components.to_event(1)), obs=x)


if __name__ == "__main__":
    fit = ppmix.fit(ppmix.datasets.faithful(), model, n_components=2)
    print(fit.summary(), fit.routes, sep="\n")
