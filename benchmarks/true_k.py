"""How often the true K is found: on the Table 7 grid, for one Gaussian, and among outliers."""

import argparse
from functools import partial

import numpy as np
import peers
from table7 import GRID, draw

import ppmix

METHODS = {
    "ppmix": peers.timed(ppmix.fit, peers.declared),
    "byy": peers.timed(partial(ppmix.fit, objective="byy"), peers.declared),
    "sklearn-vb": peers.timed(peers.variational, peers.occupied),
    "sklearn-bic": peers.timed(peers.bic_sweep, peers.declared),
    "sklearn-bic-tied": peers.timed(partial(peers.bic_sweep, structures=["tied"]), peers.declared),
}


def grid(seeds, names):
    print(f"| N, d, K, beta | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    rates = []
    for setting in GRID:
        tables = [draw(setting, seed) for seed in seeds]
        rates.append([np.mean([METHODS[n](x, x).k == setting.k for x in tables]) for n in names])
        cells = (f"{rate:.0%}" for rate in rates[-1])
        print(f"| {', '.join(map(str, setting))} | {' | '.join(cells)} |", flush=True)
    rates = np.array(rates)
    errors = np.sqrt((rates * (1 - rates)).sum(0) / len(seeds)) / len(GRID)
    print(f"| all | {' | '.join(f'{r:.1%} ± {e:.1%}' for r, e in zip(rates.mean(0), errors))} |")


def one_gaussian(seeds, names):
    """Every other data set is correlated by a random matrix."""
    right = []
    for n in (30, 100, 300, 3000, 100_000):
        for d in (1, 2, 5, 10, 30):
            found = []
            for seed in seeds[: len(seeds) if n < 1000 else 4]:
                rng = np.random.default_rng([seed, n, d])
                mixing = rng.standard_normal((d, d)) if seed % 2 else np.eye(d)
                found.append(ppmix.fit(rng.standard_normal((n, d)) @ mixing).n_components == 1)
            right += found
            print(f"N = {n}, d = {d}: {sum(found)} of {len(found)}", flush=True)
    print(f"K = 1 in {np.mean(right):.1%} of {len(right)}")


def outliers(seeds, names):
    """Three clusters of 200 rows, 8 apart, under student_t(noise=True)."""
    for d in (2, 5):
        for kind in ("10% gross outliers", "3 degrees of freedom"):
            right = 0
            for seed in seeds:
                rng = np.random.default_rng([seed, d])
                x = rng.standard_normal((600, d))
                if kind.startswith("3"):
                    x *= np.sqrt(3 / rng.chisquare(3, (600, 1)))
                x[:, :2] += np.tile([[0, 0], [8, 0], [4, 7]], (200, 1))
                if kind.startswith("10"):
                    x[:60] = rng.uniform(-30, 30, (60, d))
                right += ppmix.fit(x, ppmix.models.student_t(noise=True)).n_components == 3
            print(f"d = {d}, {kind}: K = 3 in {right} of {len(seeds)}", flush=True)


if __name__ == "__main__":
    studies = {"grid": grid, "one": one_gaussian, "outliers": outliers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    options = parser.parse_args()
    studies[options.study](
        range(options.first_seed, options.first_seed + options.trials), options.methods
    )
