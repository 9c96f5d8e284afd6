"""Simulation-based calibration of the default draws (Talts and others 2018).

python benchmarks/calibration.py [dnw] [learned] [own] [--data-sets 200] [--rows 80]

Parameters are drawn from the prior, and rows from them. Right draws then give each true value a
uniform rank. The quantities do not depend on the order of the components.
"""

import argparse
import time
import warnings
from collections import Counter

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import ppmix

K = 2
N_DRAWS = 199
N_BINS = 10
PRIOR = {"concentration": 2.0, "mean": 0.0, "mean_precision": 0.1, "dof": 6.0, "scatter": 6.0}


def own_model(x, k):
    weights = numpyro.sample("w", dist.Dirichlet(np.full(k, 2.0)))
    with numpyro.plate("components", k):
        mu = numpyro.sample("mu", dist.Normal(0.0, 4.0))
        sigma = numpyro.sample("sigma", dist.LogNormal(0.0, 0.4))
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(mu, sigma))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", mixture, obs=x)


def from_dnw(rng):
    sds = rng.gamma(PRIOR["dof"] / 2, 2 / PRIOR["scatter"], K) ** -0.5
    return rng.normal(PRIOR["mean"], sds / np.sqrt(PRIOR["mean_precision"])), sds


def from_own(rng):
    return rng.normal(0, 4, K), rng.lognormal(0, 0.4, K)


# Each case's model, and its prior on the means and sds. "learned" fits the rows of "dnw" with the
# prior left to the rows, so its ranks can be uniform only roughly.
CASES = {
    "dnw": (ppmix.models.dnw(**PRIOR), from_dnw),
    "learned": (None, from_dnw),
    "own": (own_model, from_own),
}


def quantities(weights, means, sds, x):
    """Of (S, K) parameters."""
    order = np.argsort(means, axis=1)
    weights, means, sds = (np.take_along_axis(v, order, 1) for v in (weights, means, sds))
    density = (weights * stats.norm.pdf(x[:, None, None], means, sds)).sum(2)
    return {
        "lower weight": weights[:, 0],
        "lower mean": means[:, 0],
        "upper mean": means[:, 1],
        "lower sd": sds[:, 0],
        "upper sd": sds[:, 1],
        "log likelihood": np.log(density + 1e-300).sum(0),
    }


def ranks_of_one(case, n_rows, rng, posterior):
    model, from_prior = CASES[case]
    weights = rng.dirichlet(np.full(K, 2.0))
    means, sds = from_prior(rng)
    z = rng.choice(K, n_rows, p=weights)
    x = rng.normal(means[z], sds[z])
    fit = ppmix.fit(x, model, n_components=K)
    found = fit.to_arviz(x, N_DRAWS, posterior, log_likelihood=False, seed=rng).posterior
    drawn = (found[name].values.reshape(-1, K) for name in ("weights", "means", "covariances"))
    drawn = quantities(next(drawn), next(drawn), np.sqrt(next(drawn)), x)
    true = quantities(weights[None], means[None], sds[None], x)
    method = found.attrs["method"] + (", resampled" if found.attrs.get("resampled") else "")
    return {name: int((drawn[name] < true[name]).sum()) for name in true}, method


def calibrate(case, n_data_sets, n_rows, seed, posterior):
    began = time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        rngs = (np.random.default_rng([seed, i]) for i in range(n_data_sets))
        ranks, methods = zip(*(ranks_of_one(case, n_rows, rng, posterior) for rng in rngs))
    cautions = sum("The draws" in str(warning.message) for warning in caught)
    print(f"\n{case}: {dict(Counter(methods))}, {cautions} with a warning")
    print(f"{'':16}{'p of uniform ranks':>20}{'90% covers':>12}   ranks in {N_BINS} bins")
    p_values = []
    for name in ranks[0]:
        shares = (np.array([one[name] for one in ranks]) + 0.5) / (N_DRAWS + 1)
        counts = np.histogram(shares, N_BINS, (0, 1))[0]
        p_values.append(stats.chisquare(counts).pvalue)
        covers = np.mean(np.abs(shares - 0.5) < 0.45)
        print(f"{name:16}{p_values[-1]:20.3f}{covers:12.1%}   {counts}")
    passes = min(p_values) > 0.05 / len(p_values)
    print(f"{'passes' if passes else 'FAILS'} at 5%, in {time.process_time() - began:.0f} CPU s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--data-sets", type=int, default=200)
    parser.add_argument("--rows", type=int, default=80)
    parser.add_argument("--posterior", default="corrected")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for case in args.cases:
        calibrate(case, args.data_sets, args.rows, args.seed, args.posterior)
