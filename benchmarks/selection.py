"""How often does `select` name the family, the covariance structure and K that made the rows?

python benchmarks/selection.py [--data-sets 3] [--seed 1000]

Each data set has 900 rows in 3 columns, from 3 clusters whose centres are 8 apart. Standard
deviations lie between 0.5 and 2, and Student-t clusters have 4 degrees of freedom.
"""

import argparse
import time

import numpy as np

import ppmix

N, D, K = 900, 3, 3
SDS = np.array([0.5, 1.0, 2.0])


def simulate(rng, family, covariance):
    def rotation():
        return np.linalg.qr(rng.standard_normal((D, D)))[0]

    roots = {
        "full": [SDS[:, None] * rotation() for _ in range(K)],
        "tied": [SDS[:, None] * rotation()] * K,
        "diag": [np.diag(np.roll(SDS, k)) for k in range(K)],
        "spherical": [sd * np.eye(D) for sd in SDS],
    }[covariance]
    z = rng.integers(K, size=N)
    offsets = np.einsum("ni,nij->nj", rng.standard_normal((N, D)), np.array(roots)[z])
    if family == "Student-t":
        offsets /= np.sqrt(rng.chisquare(4, (N, 1)) / 4)
    return (8 / np.sqrt(2) * rotation())[z] + offsets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=3, help="for each of the 8 cases")
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    print(f"{'':22}{'family':>8}{'structure':>11}{'both':>7}{'K':>7}{'select s':>10}{'fit s':>8}")
    results = []
    for family in ("Gaussian", "Student-t"):
        for covariance in ("full", "tied", "diag", "spherical"):
            for i in range(arguments.data_sets):
                rng = np.random.default_rng([arguments.seed, len(results), i])
                x, start = simulate(rng, family, covariance), time.perf_counter()
                best, middle = ppmix.select(x).entries[0], time.perf_counter()
                ppmix.fit(x)
                right = [best.family == family, best.covariance == covariance]
                times = [middle - start, time.perf_counter() - middle]
                results.append([*right, all(right), best.n_components == K, *times])
            report(f"{family} {covariance}", results[-arguments.data_sets :])
    report(f"all {len(results)}", results)


def report(name, results):
    row = "{:22}{:8.0%}{:11.0%}{:7.0%}{:7.0%}{:10.2f}{:8.2f}"
    print(row.format(name, *np.mean(results, axis=0)), flush=True)


if __name__ == "__main__":
    main()
