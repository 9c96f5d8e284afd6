"""Do 90% intervals cover on rounded columns, and under BYY?

python benchmarks/intervals.py [--data-sets 200] [--seed 2000]
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

import ppmix

LEVEL = 0.9
ENDS = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]


class Case(NamedTuple):
    """Two columns of one Gaussian, or of two that lie `gap` standard deviations apart."""

    sd: float = 1.0
    gap: float | None = None
    rounded: bool = True
    missing: float = 0.0
    objective: str = "vb"
    n: int = 1000


CASES = {
    "K = 1, sd 0.5 steps": Case(0.5),
    "K = 1, sd 1 step": Case(1.0),
    "K = 1, sd 2 steps": Case(2.0),
    "K = 1, sd 0.5 steps, 30% missing": Case(0.5, missing=0.3),
    "K = 1, sd 0.5 steps, N = 100": Case(0.5, n=100),
    "6 sd apart, sd 0.5 steps": Case(0.5, 6),
    "3.5 sd apart, sd 1 step": Case(1.0, 3.5),
    "3.5 sd apart, not rounded, BYY": Case(gap=3.5, rounded=False, objective="byy"),
}


def recorded_moments(means, sd):
    """The means and standard deviations of normals that were rounded to whole numbers."""
    levels = np.arange(-40, 41)
    offsets = levels - means[..., None]
    chances = ndtr((offsets + 0.5) / sd) - ndtr((offsets - 0.5) / sd)
    centre = chances @ levels
    return centre, np.sqrt(chances @ levels**2 - centre**2)


def hits(case, rng):
    """The share of one data set's intervals that cover: means and sds, then the same from draws."""
    means = rng.random(2) + case.sd * np.array([[0, 0], [case.gap, 0]] if case.gap else [[0, 0]])
    x = means[rng.integers(len(means), size=case.n)] + case.sd * rng.standard_normal((case.n, 2))
    sds = np.full(means.shape, case.sd)
    if case.rounded:
        x = x.round()
        means, sds = recorded_moments(means, case.sd)
    x[rng.random(x.shape) < case.missing] = np.nan
    fit = ppmix.fit(x, objective=case.objective, n_components=len(means))
    found, drawn = fit.intervals(LEVEL), fit.to_arviz(x, log_likelihood=False, seed=rng).posterior
    drawn_sds = np.sqrt(drawn["covariances"].values[0].diagonal(axis1=2, axis2=3))
    ends = [
        np.moveaxis(found.means, -1, 0),
        np.moveaxis(found.sds, -1, 0),
        np.quantile(drawn["means"].values[0], ENDS, axis=0),
        np.quantile(drawn_sds, ENDS, axis=0),
    ]
    truths = [means, sds] * 2
    return [np.mean((low <= truth) & (truth <= high)) for (low, high), truth in zip(ends, truths)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-sets", type=int, default=200)
    parser.add_argument("--seed", type=int, default=2000)
    arguments = parser.parse_args()
    print("| Rows | Means | Sds | Means, from draws | Sds, from draws |\n|---|---|---|---|---|")
    for number, (name, case) in enumerate(CASES.items()):
        rngs = np.random.default_rng([arguments.seed, number]).spawn(arguments.data_sets)
        shares = np.mean([hits(case, rng) for rng in rngs], axis=0)
        print(f"| {name} | {' | '.join(f'{share:.1%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
