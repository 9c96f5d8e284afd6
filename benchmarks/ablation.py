"""What each move and main setting of the search, and each acceleration of an ascent, buys.

Each is switched off in turn, and paired with the full search on the same problems. A loss is the
fall in the fit's own score, in nats. The first row changes only the seed, to show what chance does.
Problems come in a fixed order until the time is spent, so a longer run extends a shorter one.
"""

import argparse
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import regret
import table7
from sklearn.datasets import load_digits, load_iris, load_wine

import ppmix
from ppmix._search.settings import SETTINGS
from ppmix._sweep.data_pass import DataPass
from ppmix.guides import Factor, GammaTails, NormalWishart

MODELS = {
    "dnw": ppmix.models.dnw(),
    "noise": ppmix.models.dnw(noise=True),
    "t": ppmix.models.student_t(),
}
MOST_CELLS = 6000  # in a problem of the regret benchmark


class Problem(NamedTuple):
    kind: str
    seed: int
    x: np.ndarray
    model: str = "dnw"
    given_k: int | None = None
    true_k: int | None = None  # for Table 7's rate


class Switch(NamedTuple):
    off: Callable[[], AbstractContextManager]
    models: tuple[str, ...] = ("dnw",)
    needs_given_k: bool = False
    seed: int = 0

    def concerns(self, problem: Problem) -> bool:
        return problem.model in self.models and bool(problem.given_k or not self.needs_given_k)


class Run(NamedTuple):
    score: float
    k: int
    sweeps: int
    seconds: float


class Pair(NamedTuple):
    problem: Problem
    full: Run
    without: Run

    @property
    def loss(self) -> float:
        return self.full.score - self.without.score


def setting(**values):
    return partial(patch.multiple, SETTINGS, **values)


def no_newton_step():
    """The leap still rescales T, and the df is left to plain updates."""
    leap = GammaTails.leap

    def keeping_df(self, stats, factors):
        return tuple(self if isinstance(f, GammaTails) else f for f in leap(self, stats, factors))

    return patch.multiple(GammaTails, leap=keeping_df, df_steps="plain")


def no_rescaling():
    """The leap still moves the df, and T is left to plain updates."""
    leap = GammaTails.leap

    def keeping_t(self, stats, factors):
        bolder = leap(self, stats, factors)
        return tuple(new if old is self else old for old, new in zip(factors, bolder))

    return patch.object(GammaTails, "leap", keeping_t)


SWITCHES = {
    "nothing (another seed)": Switch(nullcontext, tuple(MODELS), seed=1),
    **{
        kind: Switch(setting(moves=tuple(other for other in SETTINGS.moves if other != kind)))
        for kind in SETTINGS.moves
    },
    "starts_by_cuts": Switch(setting(starts_by_cuts=False)),
    # k-means then starts just above the fewest components allowed.
    "first_k": Switch(setting(first_k=0)),
    "apart": Switch(setting(apart=np.inf), needs_given_k=True),
    "patience": Switch(setting(patience=1e12)),
    "blind_splits": Switch(setting(blind_splits=0)),
    "clear_splits": Switch(setting(clear_splits=0)),
    "secants": Switch(setting(crawl=0.0, crawl_alone=0.0)),
    "leap of the Wishart prior": Switch(partial(patch.object, NormalWishart, "leap", Factor.leap)),
    "Newton step on df": Switch(no_newton_step, ("t",)),
    "rescaling of T": Switch(no_rescaling, ("t",)),
}


def clump_in_field(rng):
    clump = rng.normal(rng.uniform(-3, 3, 2), 0.05, (25, 2))
    return np.vstack([3 * rng.standard_normal((800, 2)), clump])


def rare_far_cluster(rng):
    """So rare that the search's first sample holds a row of it or none."""
    x = rng.standard_normal((20_000, 2))
    x[:10_000, 0] += 8
    x[-8:] += rng.uniform(10, 20, 2)
    return x


def overlapping(rng):
    """Four Gaussians of their own shapes, whose means are two or three sds apart."""
    z = rng.integers(4, size=1000)
    roots = np.eye(2) + 0.4 * rng.standard_normal((4, 2, 2))
    means = 2 * rng.standard_normal((4, 2))
    return means[z] + np.einsum("nij,nj->ni", roots[z], rng.standard_normal((1000, 2)))


def skewed_lumps(rng):
    z = rng.integers(4, size=600)
    return 5 * rng.standard_normal((4, 3))[z] + rng.lognormal(0, 0.6, (600, 3))


def heavy_tails(rng):
    z = rng.integers(4, size=400)
    scale = np.sqrt(2.5 / rng.chisquare(2.5, (400, 1)))
    return 5 * rng.standard_normal((4, 3))[z] + scale * rng.standard_normal((400, 3))


def with_outliers(rng):
    z = rng.integers(4, size=360)
    clusters = 3 * rng.standard_normal((4, 3))[z] + rng.standard_normal((360, 3))
    return np.vstack([clusters, rng.uniform(-30, 30, (40, 3))])


def problems() -> Iterator[Problem]:
    """Real data, and then rounds of drawn problems. K is given in every other round."""
    real = {"iris": load_iris().data, "wine": load_wine().data, "digits": load_digits().data[:300]}
    for kind, x in real.items():
        yield Problem(kind, 0, x)
    for kind in ("iris", "wine"):
        yield Problem(kind, 0, real[kind], given_k=3)
        yield Problem(kind, 0, real[kind], "t")
    drawn = ((seed, regret.draw(seed)) for seed in count(10_000))
    small = ((seed, one) for seed, one in drawn if one.x.size <= MOST_CELLS)
    grid = ((seed, cell) for seed in count() for cell in table7.GRID)
    for turn in count():
        rng = np.random.default_rng([15, turn])
        given_k = 4 if turn % 2 else None
        for is_given in (False, True):
            seed, one = next(small)
            yield Problem("regret", seed, one.x, given_k=one.z.max() + 1 if is_given else None)
        for _ in range(len(table7.GRID) // 2):
            seed, cell = next(grid)
            yield Problem("Table 7", seed, table7.draw(cell, seed), true_k=cell.k)
        yield Problem("clump", turn, clump_in_field(rng))
        yield Problem("rare", turn, rare_far_cluster(rng))
        yield Problem("overlapping", turn, overlapping(rng), given_k=given_k)
        yield Problem("skewed", turn, skewed_lumps(rng), given_k=given_k)
        for given_k in (None, 4):
            yield Problem("heavy tails", turn, heavy_tails(rng), "t", given_k)
            yield Problem("outliers", turn, with_outliers(rng), "noise", given_k)


def run(problem: Problem, seed: int = 0) -> Run:
    sweep = DataPass.__call__
    sweeps = count()

    def counted(*args, **kwargs):
        next(sweeps)
        return sweep(*args, **kwargs)

    start = time.process_time()
    with patch.object(DataPass, "__call__", counted):
        fit = ppmix.fit(problem.x, MODELS[problem.model], n_components=problem.given_k, seed=seed)
    return Run(regret.score(fit), fit.n_components, next(sweeps), time.process_time() - start)


def study(names: list[str], minutes: float) -> Iterator[tuple[str, Pair]]:
    for problem in problems():
        if time.process_time() > 60 * minutes:
            return
        concerned = [name for name in names if SWITCHES[name].concerns(problem)]
        if not concerned:
            continue
        if problem.kind == "rare":
            run(problem)  # compiles the pass
        full = run(problem)
        for name in concerned:
            with SWITCHES[name].off():
                pair = Pair(problem, full, run(problem, SWITCHES[name].seed))
            if abs(pair.loss) > regret.LIMIT:
                print(
                    f"Without {name}: {-pair.loss:+.1f} nats, K = {pair.without.k} for {full.k}; "
                    f"{problem.kind} {problem.seed}, {problem.x.shape}, given K {problem.given_k}",
                    flush=True,
                )
            yield name, pair


def row(name: str, pairs: list[Pair]) -> list[str]:
    lost = Counter(pair.problem.kind for pair in pairs if pair.loss > regret.LIMIT)
    graded = [pair for pair in pairs if pair.problem.true_k]
    right = sum(pair.without.k == pair.problem.true_k for pair in graded)
    right_in_full = sum(pair.full.k == pair.problem.true_k for pair in graded)
    sweeps = sum(pair.without.sweeps for pair in pairs) / sum(pair.full.sweeps for pair in pairs)
    seconds = sum(pair.without.seconds for pair in pairs) / sum(pair.full.seconds for pair in pairs)
    return [
        name,
        f"{lost.total()} of {len(pairs)}",
        str(sum(pair.loss < -regret.LIMIT for pair in pairs)),
        f"{np.mean([pair.loss for pair in pairs]):.2f}",
        f"{right} ({right_in_full}) of {len(graded)}" if graded else "-",
        f"{sweeps:.2f}",
        f"{seconds:.2f}",
        ", ".join(f"{kind} {n}" for kind, n in lost.items()),
    ]


def report(results: list[tuple[str, Pair]]) -> None:
    by_switch = defaultdict(list)
    for name, pair in results:
        by_switch[name].append(pair)
    print(
        f"\n| Off | Lose over {regret.LIMIT} nats | Gain as much | Mean loss "
        "| Table 7, right K (full search) | Sweeps / full | CPU / full | Lost on |"
    )
    print("|" + "---|" * 8)
    for name in filter(by_switch.get, SWITCHES):
        print(f"| {' | '.join(row(name, by_switch[name]))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time")
    parser.add_argument("--switches", nargs="+", choices=SWITCHES, default=list(SWITCHES))
    options = parser.parse_args()
    warnings.simplefilter("ignore", ppmix.ConvergenceWarning)
    report(list(study(options.switches, options.minutes)))
