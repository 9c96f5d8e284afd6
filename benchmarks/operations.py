"""Every public operation and family: cold and warm seconds, peak memory (Linux), and ratios.

    python benchmarks/operations.py DATA_FOLDER [table] [targets] [--only PATTERN] [--all]

The folder holds gvhd_pos.csv, gvhd_control.csv, labelled/wdbc.csv and labelled/s2.csv.

`table` crosses families, operations, rows and sizes. The usual size is 2,000 x 4 with K = 3, and
the others have ten times its N, d or K. Without `--all`, which takes hours, the crossing is:

    fit                every family at each size on Gaussian rows, and at the usual one on the rest
    the default model  every operation at each size on Gaussian rows, and likewise
    other families     every operation on a fit, at the usual size on Gaussian rows

PATTERN is a regular expression for a line's name, such as "default/diagnose/skewed/10 N".
Cold is a call after JAX's programs have been dropped. Warm is the next, on a copy of the fit that
remembers nothing. MB is the rise in the process's own memory. The ratio is of warm times: to
scikit-learn's `GaussianMixture`, given the true K, where that does the same job, and otherwise to
the fit; a fit with no such peer is set against the default one. Growth is from the usual size.
On so many rows `k_posterior` takes the bound; `k_posterior.py` times its sampling.
Where the default draws go on to NUTS, `diagnose` pays for the chains and later lines reuse them.

`targets` runs `select`, `to_arviz` and `diagnose` on gvhd_pos.csv, each in a new process, and
gives the peak memory of a process that runs `diagnose` on 2,000 x 80.
"""

import argparse
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from operation_cases import FAMILIES, OPTIONS, ROWS, SIZES, rows_of, with_gaps
from threadpoolctl import threadpool_limits
from timing import CLOCKS, PeakMemory, clusters, seconds

import ppmix

PEER_STRUCTURES = {"default": "full", "K given": "full"} | {
    name: name for name in ("tied", "diag", "spherical")
}
# The growth of a shorter time is noise, and nobody waits for it.
NOTICEABLE = 0.05


class Job:
    """One family on one table. What an operation needs is made when it is first asked for."""

    def __init__(self, family, rows, size, args, folder):
        self.family, self.folder = family, folder
        self.rows, z = rows_of(rows, size, args.data, args.seed)
        self.k = z.max() + 1
        self.case = (FAMILIES | OPTIONS)[family](self.rows, z, np.random.default_rng(args.seed))
        self.x, self.extras = self.case.x, self.case.extras
        self.fitted = None
        self.with_chains = None  # a fit whose default draws have gone on to NUTS

    def make_fit(self):
        self.fitted = self.case.fit()

    @property
    def fit(self):
        """A copy, so that it has no draws or intervals in store."""
        return self.with_chains or replace(self.fitted)

    def diagnose(self):
        fit = replace(self.fitted)
        if fit.diagnose(self.x, **self.extras).posterior == "nuts":
            self.with_chains = fit

    @cached_property
    def peer(self):
        from sklearn.mixture import GaussianMixture

        structure = PEER_STRUCTURES[self.family]
        return GaussianMixture(self.k, covariance_type=structure, random_state=0).fit(self.x)

    @cached_property
    def saved(self):
        self.fitted.save(self.folder / "fit.ppmix")
        return self.folder / "fit.ppmix"

    def written(self, name):
        table = pd.DataFrame(self.x).add_prefix("v")
        if name.endswith(".npy"):
            np.save(self.folder / name, self.x)
        else:
            table.to_csv(self.folder / name, index=False)
        return self.folder / name

    @cached_property
    def image(self):
        """As many pixels as rows, each coloured by a row, in bands of like colour."""
        side = int(len(self.x) ** 0.5)
        colours = self.x[np.argsort(self.fitted.predict(self.x))][: side**2, [0, 1, -1]]
        colours = (colours - colours.min(0)) / np.ptp(colours, axis=0)
        return (255 * colours).astype(np.uint8).reshape(side, side, 3)


def on_rows(method, **options):
    return lambda job: partial(getattr(job.fit, method), job.x, **options, **job.extras)


def impute(**options):
    def make(job):
        x = with_gaps(job.x, np.random.default_rng(0))
        return partial(job.fit.impute, x, **options, **job.extras)

    return make


def quantile(job):
    of_one_row = {name: values[:1] for name, values in job.extras.items()}
    return partial(job.fit.quantile, [0.05, 0.5, 0.95], **of_one_row)


def condition(job):
    column, value = next(iter(pd.DataFrame(job.x).dropna().iloc[0].items()))
    return partial(job.fit.condition, {column: value})


def plot(name, arguments=lambda job: [job.fit]):
    def make(job):
        import matplotlib.pyplot as plt

        draw = partial(getattr(ppmix.plots, name), *arguments(job))
        extras = job.extras if name == "mixture" else {}
        return lambda: (draw(**extras), plt.gcf().canvas.draw(), plt.close("all"))

    return make


def command(job, *words):
    """In a new process, whose cache of programs the cold call fills."""
    settings = os.environ | {"XDG_CACHE_HOME": str(job.folder)}
    line = [sys.executable, "-m", "ppmix", *words]
    return partial(subprocess.run, line, check=True, capture_output=True, env=settings)


def picture(job):
    from PIL import Image

    Image.fromarray(job.image).save(job.folder / "image.png")
    return job.folder / "image.png"


# Each makes, from a job, the call to time. These are tried on the fit of every family.
ON_A_FIT = {
    **{name: on_rows(name) for name in ("predict", "predict_proba", "score_samples")},
    **{name: on_rows(name) for name in ("outlier_score", "cdf", "proportions")},
    "proportions level": on_rows("proportions", level=0.9),
    "sample": lambda job: partial(job.fit.sample, len(job.x), **job.extras),
    "quantile": quantile,
    "impute": impute(),
    "impute draws": impute(draws=5),
    "condition": condition,
    "clusters": lambda job: job.fit.clusters,
    "diagnose": lambda job: job.diagnose,
    "intervals": lambda job: job.fit.intervals,
    "summary": lambda job: job.fit.summary,
    "to_arviz": on_rows("to_arviz"),
    "compare": lambda job: partial(ppmix.compare, [job.fit], job.x, **job.extras),
    "save": lambda job: partial(job.fit.save, job.folder / "saved.ppmix"),
    "load": lambda job: partial(ppmix.load, job.saved),
}
# These are tried under the default model.
OTHERS = {
    "k_posterior": lambda job: job.fit.k_posterior,
    "predictive checks": on_rows("to_arviz", draws=100, prior=True, posterior_predictive=True),
    "plot mixture": plot("mixture", lambda job: [job.fit, job.x]),
    **{f"plot {name}": plot(name) for name in ("tree", "path", "convergence")},
    "plot comparison": plot("comparison", lambda job: [{"one": job.fit, "other": job.fit}]),
    "select": lambda job: partial(ppmix.select, job.x),
    "Files": lambda job: partial(ppmix.fit, ppmix.Files(job.written("x.npy"))),
    "MixtureModel": lambda job: partial(ppmix.sklearn.MixtureModel().fit_predict, job.x),
    "MixtureClassifier": lambda job: partial(
        ppmix.sklearn.MixtureClassifier().fit, job.x, job.x[:, 0] > np.median(job.x[:, 0])
    ),
    "segment": lambda job: partial(ppmix.segment, job.image),
}
COMMANDS = {
    "command fit": lambda job: command(job, "fit", job.written("x.csv")),
    "command predict": lambda job: command(job, "predict", job.saved, job.written("x.csv")),
    "command segment": lambda job: command(job, "segment", picture(job)),
}
OPERATIONS = {"fit": lambda job: job.make_fit} | ON_A_FIT | OTHERS | COMMANDS
OPERATIONS["plot groups"] = plot("groups")
PEERS = {
    "fit": lambda job: partial(job.peer.fit, job.x),
    "sample": lambda job: partial(job.peer.sample, len(job.x)),
    **{
        name: lambda job, name=name: partial(getattr(job.peer, name), job.x)
        for name in ("predict", "predict_proba", "score_samples")
    },
}


def operations_of(family, rows, size, everything):
    """The names of those that the crossing has."""
    is_usual = (rows, size) == ("gaussian", "usual")
    if not (everything or rows == "gaussian" or size == "usual"):
        return []
    if family == "default":
        return ["fit", *ON_A_FIT, *OTHERS, *(COMMANDS if is_usual or everything else ())]
    if family in FAMILIES and (is_usual or everything):
        return ["fit", *ON_A_FIT, *["plot groups"] * (family == "groups")]
    return ["fit"]


class Line(NamedTuple):
    name: str
    cold: float
    warm: float
    megabytes: float
    ratio: float
    against: str
    growth: float

    def __str__(self):
        return (
            f"{self.name:46}{self.cold:8.3f}{self.warm:8.3f}{self.megabytes:6.0f}"
            f"{self.ratio:8.2f} {self.against:8}{self.growth:7.1f}"
        )


def measured(make, job, clock):
    """Cold and warm seconds, and megabytes."""
    work = make(job)
    jax.clear_caches()
    with PeakMemory() as memory:
        cold = seconds(work, clock)
    warm = min(seconds(make(job), clock) for _ in range(3 if cold < NOTICEABLE else 1))
    return cold, warm, memory.peak - memory.before


def table(args, folder):
    print(f"{'':46}{'cold s':>8}{'warm s':>8}{'MB':>6}{'ratio':>8} {'to':8}{'growth':>7}")
    lines, warm = [], {}
    for family, rows, size in product(FAMILIES | OPTIONS, ROWS, SIZES):
        names = {
            operation: f"{family}/{operation}/{rows}/{size}"
            for operation in operations_of(family, rows, size, args.all)
        }
        if not (chosen := [each for each in names if re.search(args.only, names[each])]):
            continue
        job = Job(family, rows, size, args, Path(tempfile.mkdtemp(dir=folder)))
        for operation in dict.fromkeys(["fit", *chosen]):
            try:
                cold, took, megabytes = measured(OPERATIONS[operation], job, args.clock)
            except ValueError as error:
                print(f"{names[operation]:46}refused: {error}", flush=True)
                if operation == "fit":
                    break
                continue
            warm[family, operation, rows, size] = took
            if family in PEER_STRUCTURES and operation in PEERS:
                peer = PEERS[operation](job)  # first, so that its libraries are there to limit
                # Threads that spin would be charged to the peer, and to whatever comes next.
                with threadpool_limits(1 if args.clock == "cpu" else None):
                    against, other = "peer", seconds(peer, args.clock, repeats=3)
            elif operation == "fit":
                against, other = "default", warm.get(("default", "fit", rows, size), np.nan)
            else:
                against, other = "fit", warm[family, "fit", rows, size]
            growth = took / warm.get((family, operation, rows, "usual"), np.nan)
            line = Line(names[operation], cold, took, megabytes, took / other, against, growth)
            lines.append(line)
            notes = {
                "fit": f"K = {job.fitted.n_components}",
                "diagnose": job.with_chains and "NUTS",
            }
            print(line, notes.get(operation) or "", flush=True)
    worst([line for line in lines if line.warm > NOTICEABLE])


def worst(lines):
    fits = [line for line in lines if "/fit/" in line.name]
    others = [line for line in lines if line not in fits]
    for (title, some), field in product(
        [("fits", fits), ("other operations", others)], ["ratio", "growth", "megabytes"]
    ):
        print(f"\nThe worst {field} of {title}")
        known = [line for line in some if np.isfinite(getattr(line, field))]
        print(*sorted(known, key=lambda line: -getattr(line, field))[:5], sep="\n")


def after_a_fit(operation, path, clock):
    """The seconds of a process's first fit and first call, and of its second of each."""
    warnings.simplefilter("ignore")
    x = pd.read_csv(path)
    fits = []
    call = {
        "select": lambda: ppmix.select(x),
        "to_arviz": lambda: fits[-1].to_arviz(x),
        "diagnose": lambda: fits[-1].diagnose(x),
    }[operation]
    return [seconds(work, clock) for work in [lambda: fits.append(ppmix.fit(x)), call] * 2]


def wide_diagnosis(seed):
    """The process's peak megabytes."""
    x = clusters(2000, 80, 4, seed)[0]
    ppmix.fit(x, ppmix.models.dnw(), n_components=4).diagnose(x)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def targets(args, folder):
    for operation in filter(re.compile(args.only).search, ("select", "to_arviz", "diagnose")):
        path = args.data / "gvhd_pos.csv"
        cold_fit, cold, fit, warm = in_new_process(after_a_fit, operation, path, args.clock)
        print(
            f"gvhd_pos {operation}: cold {cold:.2f} s, or {cold / cold_fit:.2f} fits of "
            f"{cold_fit:.2f} s; warm {warm:.2f} s, or {warm / fit:.2f} fits of {fit:.2f} s",
            flush=True,
        )
    print(f"diagnose on 2,000 x 80, K = 4: {in_new_process(wide_diagnosis, args.seed):.0f} MB\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help="table, targets; by default both")
    parser.add_argument("--only", default="", metavar="PATTERN")
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu omits the commands'")
    args = parser.parse_args()
    os.environ["MPLBACKEND"] = "Agg"
    warnings.simplefilter("ignore")  # of draws that are approximate, and of the peer's climb
    # A new process inherits this one's peak memory, so the targets come first.
    with tempfile.TemporaryDirectory() as scratch:
        for part in (targets, table):
            if not args.parts or part.__name__ in args.parts:
                part(args, scratch)
