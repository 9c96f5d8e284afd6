"""A default fit of a wide table, with K found, beside one scikit-learn climb that is given K.

python benchmarks/wide.py [--seed 0] [--rows 5000] [--columns 300] [--clusters 10] [--gaps 1 3]

Each cluster has a covariance of rank 8 plus noise. The means' sd in each column is `gap` times the
noise's. scikit-learn climbs for two steps where its k-means start is right, and longer elsewhere.
The script fails unless ppmix finds K and the labels.
"""

import argparse
import sys
import time

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import ppmix

RANK = 8
HELD_OUT = 1000


def simulate(rng, n, d, k, gap):
    z = rng.integers(k, size=n)
    x = rng.standard_normal((n, d))
    for j in range(k):
        factors = rng.standard_normal((np.sum(z == j), RANK))
        x[z == j] += gap * rng.standard_normal(d) + factors @ rng.standard_normal((RANK, d))
    return x, z


def timed(fit, x):
    """The result, and its wall and CPU seconds."""
    start = np.array([time.perf_counter(), time.process_time()])
    result = fit(x)
    return result, np.array([time.perf_counter(), time.process_time()]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--columns", type=int, default=300)
    parser.add_argument("--clusters", type=int, default=10)
    parser.add_argument("--gaps", type=float, nargs="+", default=[1, 3])
    arguments = parser.parse_args()
    n, k = arguments.rows, arguments.clusters
    rng = np.random.default_rng(arguments.seed)
    print(f"{'gap':>4}{'':14}{'K':>4}{'ARI':>7}{'held out':>10}{'wall s':>8}{'CPU s':>8}")
    is_right = True
    for gap in arguments.gaps:
        x, z = simulate(rng, n + HELD_OUT, arguments.columns, k, gap)
        peer, peer_times = timed(GaussianMixture(k, random_state=arguments.seed).fit, x[:n])
        fit, times = timed(ppmix.fit, x[:n])
        for name, found, spent in (("scikit-learn", peer, peer_times), ("ppmix", fit, times)):
            index = adjusted_rand_score(z, found.predict(x))
            print(
                f"{gap:4g}  {name:12}{found.n_components:4}{index:7.3f}"
                f"{found.score_samples(x[n:]).mean():10.2f}{spent[0]:8.2f}{spent[1]:8.2f}"
            )
        is_right &= fit.n_components == k and adjusted_rand_score(z, fit.predict(x)) > 0.99
        wall, cpu = times / peer_times
        print(f"{f'ratio to a climb of {peer.n_iter_} steps':>39}{wall:8.1f}{cpu:8.1f}", flush=True)
    if not is_right:
        sys.exit("ppmix missed K or the labels.")


if __name__ == "__main__":
    main()
