"""Posterior means and sds of own likelihoods, against NumPyro's NUTS on the model as written.

python benchmarks/against_nuts.py [regression] [censored] [--rows 2000] [--draws 2000] [--seed 0]
"""

import argparse
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from any_likelihood import each, lines
from numpyro.infer import MCMC, NUTS, init_to_value

import ppmix


def regression(rng, n):
    t, z = rng.uniform(-2, 2, n), rng.integers(3, size=n)
    x = np.array([2, -2, 0])[z] * t + z + 0.4 * rng.standard_normal(n)
    return lines, lines, x, 3, {"covariates": t}


def censored(rng, n):
    true = rng.normal(np.array([1.5, 3.9])[rng.integers(2, size=n)], 0.45)
    clipped = true > 4.1

    def prior(k):
        w = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
        return w, each("m", dist.Normal(3, 3), k), each("sd", dist.HalfNormal(1), k)

    def model(x, k):
        w, means, sds = prior(k)
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Categorical(w))
            reading = dist.RightCensoredDistribution(dist.Normal(means[z], sds[z]), clipped)
            numpyro.sample("y", reading, obs=x)

    def summed_out(x, k):
        w, means, sds = prior(k)
        exact = dist.Normal(means, sds).log_prob(x[:, None])
        beyond = jax.scipy.stats.norm.logsf(x[:, None], means, sds)
        joint = jax.numpy.log(w) + jax.numpy.where(clipped[:, None], beyond, exact)
        numpyro.factor("y", jax.nn.logsumexp(joint, 1).sum())

    return model, summed_out, np.minimum(true, 4.1), 2, {}


CASES = {"regression": regression, "censored": censored}


def compare(case, n_rows, n_draws, seed):
    model, reference, x, k, extras = CASES[case](np.random.default_rng(seed), n_rows)
    fit = ppmix.fit(x, model, n_components=k, **extras)
    began = time.process_time()
    ours = fit.to_arviz(x, 4000, log_likelihood=False, **extras).posterior
    spent = time.process_time() - began
    with jax.enable_x64(True):
        kernel = NUTS(reference, init_strategy=init_to_value(values=fit.parameters))
        chain = MCMC(kernel, num_warmup=500, num_samples=n_draws, progress_bar=False)
        chain.run(jax.random.PRNGKey(seed), x, k, **extras)
        exact = {site: np.asarray(values) for site, values in chain.get_samples().items()}

    def flat(by_site):
        return np.concatenate([np.ravel(by_site(site)) for site in fit.parameters])

    mean, sd = flat(lambda s: exact[s].mean(0)), flat(lambda s: exact[s].std(0))
    ratios = flat(lambda s: ours[s].values[0].std(0)) / sd
    drawn = np.abs(flat(lambda s: ours[s].values[0].mean(0)) - mean) / sd
    reported = np.abs(flat(fit.parameters.get) - mean) / sd
    print(
        f"{case}: {ours.attrs['method']} draws in {spent:.0f} CPU s; means within "
        f"{drawn.max():.2f} sd, fit.parameters within {reported.max():.2f} sd; "
        f"sds {ratios.min():.2f} to {ratios.max():.2f} of NUTS's"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for case in args.cases:
        compare(case, args.rows, args.draws, args.seed)
