"""The adjusted Rand index of `fit.clusters()` with K unknown, beside HDBSCAN and mclust.

FOLDER/shapes/*.csv and FOLDER/labelled/*.csv hold a header, and the reference class in their first
column. In `shapes`, class 0 is noise and is not scored. HDBSCAN's noise counts as one cluster.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import peers
import table7
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score

import ppmix


def tables(folder, group, with_mclust):
    names = ["clusters", "components", "HDBSCAN"] + ["mclust"] * with_mclust
    print(f"\nEach cell: the number found, and the index.\n| {group} | {' | '.join(names)} |")
    print(f"|{'---|' * (len(names) + 1)}")
    indices, costs = [], []
    for file in sorted(folder.glob(f"{group}/*.csv")):
        table = np.loadtxt(file, delimiter=",", skiprows=1)
        truth, x = table[:, 0], table[:, 1:]
        scored = (truth != 0) | (group != "shapes")
        start = time.process_time()
        fit = ppmix.fit(x)
        fitted = time.process_time()
        clusters = fit.clusters()
        costs.append((time.process_time() - fitted) / (fitted - start))
        found = [clusters.predict(x), fit.predict(x)]
        found.append(HDBSCAN(min_cluster_size=15, copy=True).fit_predict(x))
        if with_mclust:
            found.append(peers.mclust(x, x).labels)
        indices.append([adjusted_rand_score(truth[scored], labels[scored]) for labels in found])
        cells = (f"{len(set(f) - {-1})}, {index:.2f}" for f, index in zip(found, indices[-1]))
        print(f"| {file.stem} ({len(set(truth[scored]))}) | {' | '.join(cells)} |", flush=True)
    if not indices:
        raise SystemExit(f"There is no CSV file in {folder / group}.")
    print(f"| mean | {' | '.join(f'{mean:.3f}' for mean in np.mean(indices, axis=0))} |")
    print(f"clusters() took at most {max(costs):.1%} of the fit's processor time.")


def grid(seeds):
    print("\n| N, d, K, beta | true K: clusters | components |\n|---|---|---|")
    rates = []
    for setting in (setting for setting in table7.GRID if setting.beta <= 0.2):
        fits = [ppmix.fit(table7.draw(setting, seed)) for seed in seeds]
        found = np.array([(fit.clusters().n_clusters, fit.n_components) for fit in fits])
        rates.append((found == setting.k).mean(0))
        cells = (f"{rate:.0%}" for rate in rates[-1])
        print(f"| {', '.join(map(str, setting))} | {' | '.join(cells)} |", flush=True)
    print(f"| all | {' | '.join(f'{rate:.1%}' for rate in np.mean(rates, axis=0))} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=20, help="for each setting of Table 7")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--no-mclust", action="store_true")
    options = parser.parse_args()
    with_mclust = not options.no_mclust and peers.has_mclust()
    for group in ("shapes", "labelled"):
        tables(options.folder, group, with_mclust)
    if options.trials:
        grid(range(options.first_seed, options.first_seed + options.trials))


if __name__ == "__main__":
    main()
