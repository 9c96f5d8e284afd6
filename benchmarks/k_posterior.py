"""p(K | x) against known answers.

python benchmarks/k_posterior.py galaxies [--seeds 3]   # Richardson and Green's posterior, timed
python benchmarks/k_posterior.py defaults [--seeds 3]   # the default model, where K is known
python benchmarks/k_posterior.py exact [--rows 8]       # sums over every partition
python benchmarks/k_posterior.py bound --data FOLDER    # many rows: seeds, and clean clusters
"""

import argparse
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats
from scipy.special import gammaln, logsumexp, softmax

import ppmix

#: K = 3, 4, 5, 6 and above (Richardson and Green 1997).
PUBLISHED = [0.06, 0.12, 0.19, 0.20, 0.43]
CENTRE, REACH = 21.7, 25.1
SHAPE, RATE = 0.2, 10 / REACH**2


def richardson_green(x: np.ndarray, k: int) -> None:
    rate = numpyro.sample("rate", dist.Gamma(SHAPE, RATE))
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(k)))
    with numpyro.plate("components", k):
        means = numpyro.sample("means", dist.Normal(CENTRE, REACH))
        precisions = numpyro.sample("precisions", dist.Gamma(2.0, rate))
    mixture = dist.MixtureSameFamily(
        dist.Categorical(weights), dist.Normal(means, precisions**-0.5)
    )
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", mixture, obs=x)


def galaxies(seeds: range) -> None:
    x = np.asarray(ppmix.datasets.galaxies()) / 1000
    started = time.perf_counter()
    fit = ppmix.fit(x, richardson_green)
    print(f"fit: {time.perf_counter() - started:.0f} s")
    for seed in seeds:
        started, cpu = time.perf_counter(), time.process_time()
        found = fit.k_posterior(seed=seed)
        seconds = f"{time.perf_counter() - started:.0f} s, {time.process_time() - cpu:.0f} CPU s"
        binned = [found[k] for k in (3, 4, 5, 6)] + [sum(p for k, p in found.items() if k > 6)]
        distance = np.abs(np.subtract(binned, PUBLISHED)).sum() / 2
        print(f"seed {seed}: total variation {distance:.3f} in {seconds}; {np.round(binned, 3)}")


def conjugate_evidence(x: np.ndarray) -> np.ndarray:
    """(1,) of one cluster under dnw(mean=CENTRE, mean_precision=0.05, dof=3, scatter=4)."""
    shape = 4 / 3 * (np.eye(len(x)) + 1 / 0.05)
    return np.atleast_1d(stats.multivariate_t(np.full(len(x), CENTRE), shape, df=3).logpdf(x))


def own_evidence(x: np.ndarray) -> np.ndarray:
    """Of one cluster, at equally likely values of Richardson and Green's rate."""
    rates = stats.gamma(SHAPE, scale=1 / RATE).ppf((np.arange(400) + 0.5) / 400)
    log_unit = np.arange(-25, 4, 0.1)  # of a precision times the rate
    mass = 0.1 * np.exp(2 * log_unit - np.exp(log_unit))
    precision = np.exp(log_unit) / rates[:, None]
    of_mean = stats.norm.logpdf(x.mean(), CENTRE, np.sqrt(REACH**2 + 1 / (len(x) * precision)))
    within = (len(x) - 1) * np.log(precision / (2 * np.pi)) - precision * len(x) * x.var()
    return logsumexp(of_mean + (within - np.log(len(x))) / 2, axis=1, b=mass)


def enumerated(x: np.ndarray, evidence: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """p(K | x) for K = 1 to N under Dirichlet(1) weights, by adding one component at a time."""
    n = len(x)
    subsets = np.array(list(product([False, True], repeat=n)))
    one = np.array([evidence(x[subset]) + gammaln(1 + subset.sum()) for subset in subsets[1:]])
    one = np.r_[np.zeros_like(one[:1]), one]
    codes = np.arange(2**n)
    parts = [codes[codes & whole == codes] for whole in codes]
    sums, totals = one, []
    for k in range(1, n + 1):
        totals.append(logsumexp(sums[-1]) + gammaln(k) - gammaln(k + n))
        sums = np.array([logsumexp(one[p] + sums[c ^ p], axis=0) for c, p in enumerate(parts)])
    return softmax(totals)


def exact(seeds: range, n_rows: int) -> None:
    built_in = ppmix.models.dnw(1.0, CENTRE, mean_precision=0.05, dof=3.0, scatter=4.0)
    cases = ("built-in", built_in, conjugate_evidence), ("own", richardson_green, own_evidence)
    for seed, (name, model, evidence) in product(seeds, cases):
        rng = np.random.default_rng(seed)
        x = rng.choice([10.0, 20.0, 24.0], n_rows) + rng.standard_normal(n_rows)
        found = ppmix.fit(x, model).k_posterior(seed=seed)
        gaps = [abs(found.get(k, 0) - p) for k, p in enumerate(enumerated(x, evidence), 1)]
        error = sum(found.standard_error.values()) / 2
        print(f"seed {seed}, {name}: total variation {sum(gaps) / 2:.3f}; stated {error:.3f}")


def defaults(seeds: range) -> None:
    for seed, (n, d, k) in product(seeds, [(100, 1, 1), (100, 2, 1), (150, 2, 3), (1000, 5, 3)]):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((n, d))
        x[:, 0] += 8 * rng.integers(k, size=n)
        fit = ppmix.fit(x)
        start = time.process_time()
        chance = fit.k_posterior(seed=seed)[k]
        seconds = time.process_time() - start
        print(f"seed {seed}, K = {k} in {n} x {d}: {chance:.2f}, in {seconds:.1f} CPU seconds")
    print(f"the galaxies: {ppmix.fit(ppmix.datasets.galaxies()).k_posterior()}")


def bound(seeds: range, data: Path | None) -> None:
    for seed, (n, d, k) in product(seeds, [(1500, 1, 3), (2000, 2, 6), (5000, 5, 4)]):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal((n, d))
        x[:, 0] += 8 * rng.integers(k, size=n)
        print(f"seed {seed}, {k} clean clusters in {n} x {d}: {ppmix.fit(x).k_posterior()[k]:.3f}")
    for seed in seeds if data else ():
        fit = ppmix.fit(np.loadtxt(data / "gvhd_pos.csv", delimiter=",", skiprows=1), seed=seed)
        print(f"seed {seed}, cytometry: K = {fit.n_components}, {fit.k_posterior()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["galaxies", "defaults", "exact", "bound"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    chosen = range(options.first_seed, options.first_seed + options.seeds)
    if options.what == "galaxies":
        galaxies(chosen)
    elif options.what == "defaults":
        defaults(chosen)
    elif options.what == "exact":
        exact(chosen, options.rows)
    else:
        bound(chosen, options.data)
