"""A sweep with known errors beside one of pygmmis, and the held-out density of both fits.

python benchmarks/errors.py [--rows 100000] [--fitted-rows 5000] [--seed 0] [--no-peer]

A sweep's time is the difference between a short run and a longer one, so neither method pays for
its start. For the density pygmmis is given the true K and a k-means start, and ppmix finds K.
"""

import argparse
import importlib.util
import time

import numpy as np

import ppmix

SHAPES = [(2, 3), (3, 10), (5, 10)]  # d and K


def draw(means, n, rng):
    """Unit clusters, seen through correlated errors of about their own size: rows, covariances."""
    k, d = means.shape
    root = rng.standard_normal((n, d, d)) * rng.lognormal(0, 0.5, (n, 1, 1)) / np.sqrt(d)
    errors = (root @ rng.standard_normal((n, d, 1)))[..., 0]
    return means[rng.integers(k, size=n)] + rng.standard_normal((n, d)) + errors, root @ root.mT


def ppmix_sweeps(x, covariances, means, n):
    options = {"n_components": len(means), "init": means, "tol": 0, "max_iter": n}
    ppmix.fit(x, errors=covariances, **options)


def pygmmis_sweeps(x, covariances, means, n):
    import pygmmis

    k, d = means.shape
    gmm = pygmmis.GMM(k, d)
    gmm.amp[:], gmm.mean[:], gmm.covar[:] = 1 / k, means, 2 * np.eye(d)
    pygmmis.fit(gmm, x, covar=covariances, init_method="none", tol=0, miniter=n, maxiter=n)


def seconds_a_sweep(sweeps, more, *arguments):
    def seconds(n):
        start = time.perf_counter()
        sweeps(*arguments, n)
        return time.perf_counter() - start

    seconds(1)  # compiles
    return (seconds(1 + more) - seconds(1)) / more


def ppmix_held_out(rows, new, k):
    fit = ppmix.fit(rows[0], errors=rows[1])
    return fit.score_samples(new[0], errors=new[1]).mean()


def pygmmis_held_out(rows, new, k):
    import pygmmis

    np.random.seed(0)
    gmm = pygmmis.GMM(k, rows[0].shape[1])
    pygmmis.fit(gmm, rows[0], covar=rows[1], init_method="kmeans", tol=1e-5)
    return gmm.logL(new[0], covar=new[1]).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--fitted-rows", type=int, default=5000, help="0 skips the density")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    methods = {"ppmix": (ppmix_sweeps, 40, ppmix_held_out)}
    if importlib.util.find_spec("pygmmis") and not options.no_peer:
        methods["pygmmis"] = (pygmmis_sweeps, 4, pygmmis_held_out)
    rng = np.random.default_rng(options.seed)
    print("| d, K | Method | Milliseconds a sweep | Held-out log density |\n|---|---|---|---|")
    for d, k in SHAPES:
        means = 5 * rng.standard_normal((k, d))
        timed = draw(means, options.rows, rng)
        rows, new = draw(means, options.fitted_rows, rng), draw(means, 20_000, rng)
        for label, (sweeps, more, held_out) in methods.items():
            seconds = seconds_a_sweep(sweeps, more, *timed, means)
            density = held_out(rows, new, k) if options.fitted_rows else np.nan
            print(f"| {d}, {k} | {label} | {1000 * seconds:.1f} | {density:.4f} |", flush=True)


if __name__ == "__main__":
    main()
