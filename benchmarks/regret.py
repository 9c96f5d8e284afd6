"""Regret: how far a fit's score falls below that of a fit started from the true clusters.

Every problem has clusters at least 8 standard deviations apart, so regret is the search's fault.
A problem depends on its seed alone, and `--seeds` runs chosen ones again.
"""

import argparse
import time
import warnings
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

import ppmix

KINDS = (
    "plain",
    "unequal sizes",
    "unequal widths",
    "long and thin",
    "heavy tails",
    "missing cells",
)
MODELS = {
    "dnw": ppmix.models.dnw(),
    "diag": ppmix.models.dnw(covariance="diag"),
    "tied": ppmix.models.dnw(covariance="tied"),
    "held": ppmix.models.dnw(learn=False),
    "noise": ppmix.models.dnw(noise=True),
    "student_t": ppmix.models.student_t(),
}
LIMIT = 5  # nats
# The most columns x clusters, which keeps a problem within seconds: 100 x 6, or 10 x 60.
LARGEST = 600


class Problem(NamedTuple):
    x: np.ndarray
    z: np.ndarray
    kind: str
    description: str


def centres(rng, k, d, used):
    """At least 1 apart in the first `used` columns: on a lattice, or scattered."""
    means, lead = np.zeros((k, d)), min(used, 5)
    if rng.random() < 0.6:
        side = int(np.ceil(k ** (1 / lead))) + 1
        cells = rng.choice(side**lead, k, replace=False)
        means[:, :lead] = np.transpose(np.unravel_index(cells, (side,) * lead))
        means[:, lead:used] = rng.standard_normal((k, used - lead)) / 3
        return means, "lattice"
    # The points that lie furthest from those before them, among a few times as many.
    pool = rng.standard_normal((4 * k, used))
    nearest = np.full(len(pool), np.inf)
    for j in range(k):
        means[j, :used] = pool[nearest.argmax()]
        nearest = np.minimum(nearest, np.linalg.norm(pool - means[j, :used], axis=1))
    return means / pdist(means).min(), "scattered"


def draw(seed):
    rng, kind = np.random.default_rng([13, seed]), KINDS[seed % len(KINDS)]
    d = k = LARGEST
    while d * k > LARGEST:
        d = rng.choice([1, 2, 3, 5, 10, 20, 30, 50, 100])
        k = rng.choice([2, 3, 4, 6, 9, 16, 30, 60])
    used, gap = min(d, rng.choice([1, 2, 3, 5, d])), rng.choice([8, 15, 50])
    means, layout = centres(rng, k, d, used)

    sizes = rng.integers(40, 160, k)
    if kind == "unequal sizes":
        sizes = np.exp(rng.uniform(np.log(15), np.log(min(1500, 12_000 / k)), k)).astype(int)
    z = np.repeat(np.arange(k), sizes)
    offsets = rng.standard_normal((len(z), d))
    if kind == "unequal widths":
        offsets *= np.exp(rng.uniform(np.log(0.05), 0, k))[z, None]
    if kind == "heavy tails":
        offsets *= np.sqrt(3 / rng.chisquare(5, (len(z), 1)))
    if kind == "long and thin":
        # Each has its own long axis; where columns are left over, they share a far longer one.
        axes = rng.standard_normal((k, d))
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        offsets = 0.15 * offsets + axes[z] * rng.standard_normal((len(z), 1))
        offsets[:, used : used + 1] *= 300
    x = gap * means[z] + offsets

    rotated = rng.random() < 0.3
    if rotated:
        x = x @ np.linalg.qr(rng.standard_normal((d, d)))[0]
    if kind == "missing cells":
        x[rng.random(x.shape) < min(0.1, 1 / d)] = np.nan
    order = rng.permutation(len(z))
    x = (x * rng.lognormal(0, 2, d))[order][:, rng.permutation(d)]
    words = f"{len(x)} x {d}, {k} clusters {gap} apart in {used} columns, {layout}"
    return Problem(x, z[order], kind, words + ", rotated" * rotated)


def score(fit):
    return fit.path[fit.n_components]


def study(seeds, model, objectives, given):
    regrets, seconds, lines = defaultdict(list), defaultdict(float), []
    for seed in seeds:
        x, z, kind, description = draw(seed)
        k = z.max() + 1
        for objective in objectives:
            from_truth = ppmix.fit(x, model, objective, n_components=k, init=z)
            # MML drives the weight of a cluster with few rows for its parameters to zero.
            vanished = objective == "mml" and from_truth.weights.min() < 1e-9
            for n_components in (None, k)[: 1 + (objective in given)]:
                name = f"{objective}, K {'given' if n_components else 'found'}"
                start = time.process_time()
                fit = ppmix.fit(x, model, objective, n_components=n_components)
                took = time.process_time() - start
                seconds[name] += took
                regret = score(from_truth) - score(fit)
                regrets[name, kind].append(regret)
                line = f"seed {seed}, {name}: {regret:.1f} nats at K = {fit.n_components}"
                line += " (a true cluster's weight vanishes)" if vanished else ""
                lines.append((regret, f"{line} in {took:.1f} s; {kind}, {description}"))
                if regret > LIMIT:
                    print(lines[-1][1], flush=True)

    print(f"\nProblems with a regret above {LIMIT} nats\n\n| Kind | {' | '.join(seconds)} |")
    print("|" + "---|" * (len(seconds) + 1))
    for kinds in (*([kind] for kind in KINDS), KINDS):
        cells = [np.concatenate([regrets[name, kind] for kind in kinds]) for name in seconds]
        counts = " | ".join(f"{(cell > LIMIT).sum()} of {len(cell)}" for cell in cells)
        print(f"| {kinds[0] if len(kinds) == 1 else 'all'} | {counts} |")
    print(f"| CPU seconds | {' | '.join(f'{took:.0f}' for took in seconds.values())} |\n\nWorst:")
    for _, line in sorted(lines, reverse=True)[:5]:
        print(line)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--model", choices=MODELS, default="dnw")
    parser.add_argument("--objectives", nargs="+", default=["vb", "byy", "mml"])
    parser.add_argument("--given", nargs="*", default=["vb"], help="objectives also run at true K")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ppmix.ConvergenceWarning)
    first = options.first_seed
    seeds = options.seeds or range(first, first + options.problems)
    study(seeds, MODELS[options.model], options.objectives, options.given)
