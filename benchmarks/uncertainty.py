"""Are the intervals honest? Coverage, agreement with NUTS, k-hat and time.

python benchmarks/uncertainty.py [coverage] [nuts] [faithful] [--cases ...] [--data-sets 200]
"""

import argparse
import time

import numpy as np

import ppmix

SITES = ("weights", "means", "covariances")
LEVEL = 0.9
# Each case's title, and its arguments to `simulate`.
CASES = {
    "apart": ("3.5 sd apart, N = 1000", (1000, 3.5)),
    "close": ("2.4 sd apart, N = 1000", (1000, 2.4)),
    "one": ("K = 1, N = 100", (100, None)),
    "large": ("K = 1, N = 1000", (1000, None)),
    "small": ("K = 1, N = 20", (20, None)),
    "correlated": ("K = 1, N = 100, r = 0.25", (100, None, 0.25)),
    "unequal": ("3.5 apart, sds 1 and 1.15", (1000, 3.5, 0.0, 1.15)),
    "few": ("4.5 apart, sds 1, 1.25, N = 200", (200, 4.5, 0.0, 1.25)),
}


def simulate(rng, n, gap, correlation=0.0, second_sd=1.0):
    """Rows in two columns from one unit Gaussian, or from two `gap` apart; and the truth."""
    means = np.zeros((1, 2)) if gap is None else np.array([[0, 0], [gap, 0]])
    k, covariance = len(means), np.array([[1, correlation], [correlation, 1]])
    z, sd = rng.integers(k, size=n), np.array([1, second_sd])[:k, None]
    x = means[z] + sd[z] * rng.multivariate_normal([0, 0], covariance, n)
    truth = (np.full(k, 1 / k), means, sd[..., None] ** 2 * covariance)
    return x, dict(zip(SITES, truth))


def draws_of(fit, x, posterior, **options):
    found = fit.to_arviz(x, posterior=posterior, log_likelihood=False, **options).posterior
    return {site: np.concatenate(found[site].values) for site in SITES}


def distinct(site, values):
    """Each entry once: a matrix's lower triangle."""
    return values[..., *np.tril_indices(2)] if site == "covariances" else values


def coverage(cases, n_data_sets, seed):
    print(f"\nShare of {LEVEL:.0%} intervals that cover the truth, over {n_data_sets} data sets")
    print(f"{'':48}{'weights':>9}{'means':>9}{'covariances':>13}")
    for name, case in (CASES[key] for key in cases):
        hits = {}
        for i in range(n_data_sets):
            x, truth = simulate(np.random.default_rng([seed, i]), *case)
            fit = ppmix.fit(x, n_components=len(truth["weights"]))
            for posterior in ("corrected", "mean_field"):
                for site, draws in draws_of(fit, x, posterior, seed=i).items():
                    low, high = np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
                    inside = distinct(site, (low <= truth[site]) & (truth[site] <= high))
                    hits.setdefault(posterior, {}).setdefault(site, []).append(inside)
            found = fit.intervals(LEVEL)
            sds = np.sqrt(truth["covariances"].diagonal(axis1=1, axis2=2))
            wanted = (truth["weights"], truth["means"], sds)
            for site, ends, value in zip(SITES, (found.weights, found.means, found.sds), wanted):
                inside = (ends[..., 0] <= value) & (value <= ends[..., 1])
                hits.setdefault("summary (sds)", {}).setdefault(site, []).append(inside)
        for method, by_site in hits.items():
            weights, means, covariances = (f"{np.mean(by_site[site]):.1%}" for site in SITES)
            weights = weights if fit.n_components > 1 else "-"
            print(f"{name:32}{method:16}{weights:>9}{means:>9}{covariances:>13}", flush=True)


def against_nuts(n_data_sets, seed):
    print(f"\nsd / that of NUTS over all parameters and {n_data_sets} data sets, 4,000 draws")
    print(f"{'':30}{'lowest':>8}{'highest':>9}{'k-hat':>14}{'cold s':>9}{'warm s':>9}")
    for gap in (3.5, 2.4):
        ratios, khats, times = {}, {}, {}
        for i in range(n_data_sets):
            x, _ = simulate(np.random.default_rng([seed, i]), 1000, gap)
            fit, sds = ppmix.fit(x, n_components=2), {}
            draws_of(fit, x, "mean_field")  # imports ArviZ
            for posterior in ("linear_response", "mean_field", "laplace", "nuts"):
                n = 1000 if posterior == "nuts" else 4000
                for _ in range(1 if i else 2):
                    start = time.perf_counter()
                    draws = draws_of(fit, x, posterior, draws=n)
                    times.setdefault(posterior, []).append(time.perf_counter() - start)
                sds[posterior] = np.concatenate([v.std(0).ravel() for v in draws.values()])
                if posterior != "nuts":
                    khats.setdefault(posterior, []).append(fit.diagnose(x, None, posterior).khat)
            for posterior, sd in sds.items():
                ratios.setdefault(posterior, []).append(sd / sds["nuts"])
        for posterior, ratio in ratios.items():
            khat = khats.get(posterior)
            span = f"{min(khat):.2f} to {max(khat):.2f}" if khat else "-"
            print(
                f"{gap} sd apart  {posterior:16}{np.min(ratio):8.2f}{np.max(ratio):9.2f}{span:>14}"
                f"{times[posterior][0]:9.3f}{times[posterior][1]:9.3f}",
                flush=True,
            )
    print("NUTS reuses the Hessian that Laplace compiled, so its cold time leaves that out.")


def faithful():
    x = ppmix.datasets.faithful()
    fit = ppmix.fit(x, n_components=2)
    khats = [fit.diagnose(x, seed=seed).khat for seed in range(10)]
    chains = fit.diagnose(x, posterior="nuts")
    print(f"\nOld Faithful, K = 2: k-hat {min(khats):.2f} to {max(khats):.2f} over 10 seeds")
    print(f"NUTS: R-hat {chains.rhat:.4f}, ESS {chains.ess:.0f}, {chains.divergences} divergences")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["coverage", "nuts", "faithful"])
    parser.add_argument("--data-sets", type=int, default=200, help="for the coverage")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:3])
    parser.add_argument("--nuts-data-sets", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    if "nuts" in arguments.parts:
        against_nuts(arguments.nuts_data_sets, arguments.seed)
    if "faithful" in arguments.parts:
        faithful()
    if "coverage" in arguments.parts:
        coverage(arguments.cases, arguments.data_sets, arguments.seed)


if __name__ == "__main__":
    main()
