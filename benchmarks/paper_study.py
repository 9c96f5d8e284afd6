"""The study of Shi, Tu and Xu (2011): how often each objective and prior finds the true K.

python benchmarks/paper_study.py OUT --search prune --trials 5 --trials-2d 30

prints a table and draws the paper's Figures 2 and 4 to 8 in the folder OUT.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import paper_figures
import table7
from paper_cells import finders
from table7 import Setting
from threadpoolctl import threadpool_limits
from tqdm import tqdm

FIVE_CLUSTERS = Setting(n=300, d=2, k=5, beta=0)
EVERY_POINT = [
    *(Setting(n=n) for n in range(300, 29, -10)),
    *(Setting(d=d) for d in range(6, 31)),
    *(Setting(k=k) for k in range(4, 21)),
    *(Setting(beta=tenths / 10) for tenths in range(1, 21)),
]
FIRST_SEED = 7000  # beyond those on which any default was chosen
KEY = ["method", "prior", *Setting._fields, "seed"]


def five_clusters(seed):
    """A stand-in for Figure 1, whose parameters are not given: five ellipses on a circle."""
    rng, turn = np.random.default_rng(seed), np.repeat(np.arange(5), 60) * np.pi / 5
    points = 4 * np.exp(2j * turn) + np.exp(1j * turn) * (rng.standard_normal((300, 2)) @ [1, 0.6j])
    return np.column_stack([points.real, points.imag])


def run(runs, search, log):
    """Append to the log the K that every cell finds on each data set, unless it is there."""
    done = set(pd.read_csv(log)[KEY].itertuples(index=False, name=None))
    for setting, seed in tqdm(runs, disable=None):
        is_2d = setting == FIVE_CLUSTERS
        x = five_clusters(seed) if is_2d else table7.draw(setting, seed)
        for cell, find in finders(search).items():
            if (key := (*cell, *setting, seed)) not in done:
                found = find(x, 20 if is_2d else 25, seed)
                pd.DataFrame([[*key, found]]).to_csv(log, mode="a", header=False, index=False)


def rate(results):
    """The share of true K in percent, with its standard error over the data sets."""
    right, n = results.right.sum(), len(results)
    # One more of each outcome keeps the error from vanishing at 0% and 100%.
    share = (right + 1) / (n + 2)
    return f"{100 * right / n:.0f} ± {100 * np.sqrt(share * (1 - share) / n):.0f}"


def report(flat, series, search):
    print(f"search={search}: true K in percent, and the mean of K / true K")
    print("| Prior | Method | 2-d set | K ratio | Table 7 | K ratio |\n|---|---|---|---|---|---|")
    for method, prior in finders(search):
        row = [prior, method]
        for results in (flat, series):
            own = results[(results.method == method) & (results.prior == prior)]
            row += [rate(own), f"{(own.found / own.k).mean():.2f}"]
        print("|", " | ".join(row), "|")
    sizes = (len(results.drop_duplicates(KEY[2:])) for results in (flat, series))
    print("Data sets a cell: {} and {}".format(*sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the figures and the log of fits")
    parser.add_argument("--search", choices=("prune", "moves"), default="prune")
    parser.add_argument("--trials", type=int, default=2, help="at each setting; the paper has 500")
    parser.add_argument("--trials-2d", type=int, default=10)
    parser.add_argument("--every-point", action="store_true", help="Table 7's 90 settings, not 14")
    parser.add_argument("--resume", action="store_true", help="keep the fits already in the log")
    options = parser.parse_args()
    if min(options.trials, options.trials_2d) < 1:
        parser.error("--trials and --trials-2d must be at least 1")

    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / f"{options.search}.csv"
    if not (options.resume and log.exists()):
        pd.DataFrame(columns=[*KEY, "found"]).to_csv(log, index=False)
    settings = EVERY_POINT if options.every_point else table7.GRID
    runs = [(FIVE_CLUSTERS, FIRST_SEED + trial) for trial in range(options.trials_2d)]
    runs += [(s, FIRST_SEED + trial) for trial in range(options.trials) for s in settings]
    with threadpool_limits(1):
        run(runs, options.search, log)

    wanted = pd.DataFrame([(*setting, seed) for setting, seed in runs], columns=KEY[2:])
    results = pd.read_csv(log).merge(wanted).assign(right=lambda r: r.found == r.k)
    flat, series = results[results.d == 2], results[results.d > 2]
    report(flat, series, options.search)
    for name, figure in paper_figures.draw(flat, series, options.search).items():
        figure.savefig(options.out / f"{options.search}_{name}.png", dpi=110)


if __name__ == "__main__":
    main()
