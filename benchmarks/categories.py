"""Latent classes with K unknown: one ppmix fit against StepMix's sweep over K, ranked by BIC.

    python benchmarks/categories.py DATA_FOLDER [--rows 20000] [--tables zoo soybean] [--no-peer]

The folder holds zoo.csv, housevotes84.csv and soybean.csv. Both are timed on four fifths of each
table, and scored on the rest.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

import ppmix

CLASS_COLUMN = {"zoo": "type", "housevotes84": "Class", "soybean": "Class"}


def simulated(n, rng):
    """Five classes in twelve categories of four levels."""
    probabilities = rng.dirichlet(np.ones(4), (5, 12))
    z = rng.integers(5, size=n)
    levels = (rng.random((n, 12, 1)) > probabilities[z].cumsum(2)).sum(2)
    return pd.DataFrame(levels, dtype="category"), z


def ours(train, test):
    fit = ppmix.fit(train)
    return fit.n_components, lambda: (fit.predict(train), fit.score_samples(test).mean())


def stepmix(train, test):
    """Four starts at each K, until two K's in a row lose."""
    from stepmix.stepmix import StepMix

    train, test = (x.apply(lambda c: c.cat.codes).replace(-1, np.nan) for x in (train, test))
    measurement = "categorical_nan" if train.isna().any(axis=None) else "categorical"
    best, least, k = None, np.inf, 0
    while best is None or k < best.n_components + 2:
        k += 1
        quiet = {"verbose": 0, "progress_bar": 0}
        model = StepMix(k, measurement=measurement, n_init=4, random_state=0, **quiet).fit(train)
        if (bic := model.bic(train)) < least:
            best, least = model, bic
    return best.n_components, lambda: (best.predict(train), best.score(test))


def compare(name, frame, z, methods, rng):
    order = rng.permutation(len(frame))
    kept, held = np.split(order, [4 * len(frame) // 5])
    train, test = frame.iloc[kept], frame.iloc[held]
    # ppmix scores a level that it has not seen as unknown, and StepMix as impossible.
    test = test[np.all([test[c].isin(train[c]) | test[c].isna() for c in frame], axis=0)]
    for method in methods:
        began, began_cpu = time.perf_counter(), time.process_time()
        k, results = method(train, test)
        seconds, cpu = time.perf_counter() - began, time.process_time() - began_cpu
        labels, density = results()
        agreement = adjusted_rand_score(z[kept], labels)
        print(
            f"{name:14}{method.__name__:9} K = {k:2}  ARI {agreement:.2f}"
            f"  held-out {density:8.3f}  {seconds:7.2f} s  ({cpu:.2f} s of CPU)",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=20_000, help="simulated ones to fit")
    parser.add_argument("--tables", nargs="*", default=[*CLASS_COLUMN, "simulated"])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    methods = [ours] if arguments.no_peer else [ours, stepmix]
    ppmix.fit(simulated(100, np.random.default_rng(0))[0])  # so that no import is timed
    for name in arguments.tables:
        rng = np.random.default_rng(arguments.seed)
        if name == "simulated":
            frame, z = simulated(5 * arguments.rows // 4, rng)
        else:
            frame = pd.read_csv(arguments.folder / f"{name}.csv", dtype="category")
            z = frame.pop(CLASS_COLUMN[name]).to_numpy()
        compare(name, frame, z, methods, rng)


if __name__ == "__main__":
    main()
