"""Every public operation at three sizes: cold and warm time, peak memory (Linux), and a peer's.

    python benchmarks/operations.py [PATTERN] [--large 10000] [--patience 5]

PATTERN is a regular expression that picks operations by name. Cold is the first call after JAX's
programs have been dropped; for the command it is a new process with an empty cache. Memory is the
rise in the process's own, during that call. The peer is scikit-learn. A size is skipped when a call
is likely to take longer than `--patience` seconds.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import warnings
from functools import cached_property, partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture
from timing import CLOCKS, PeakMemory, clusters, seconds

import ppmix
from ppmix import models

D, K = 6, 4


class Case:
    """The inputs of one size, made when first asked for."""

    def __init__(self, n, folder):
        self.n, self.folder = n, folder
        self.x, self.z = clusters(n, D, K)
        self.holes = clusters(n, D, K, missing=0.1)[0]

    @cached_property
    def fit(self):
        return ppmix.fit(self.x, n_components=K, init=self.z)

    @cached_property
    def peer(self):
        return BayesianGaussianMixture(n_components=K, random_state=0).fit(self.x[:2000])

    @cached_property
    def saved(self):
        self.fit.save(self.folder / "fit.ppmix")
        return self.folder / "fit.ppmix"

    @cached_property
    def csv(self):
        path, header = self.folder / "x.csv", ",".join("abcdef")
        np.savetxt(path, self.x, delimiter=",", header=header, comments="")
        return path

    @cached_property
    def image(self):
        side = max(int(self.n**0.5), 16)
        blocks = np.add.outer(*[np.arange(side) * 2 // side] * 2)
        colours = np.array([[200, 60, 60], [60, 200, 60], [60, 60, 200]])[blocks]
        return (colours + np.random.default_rng(0).normal(0, 10, colours.shape)).astype(np.uint8)


def own_model(conjugate):
    def model(x, k):
        weights = numpyro.sample("weights", dist.Dirichlet(np.ones(k)))
        with numpyro.plate("components", k):
            precisions = numpyro.sample("precisions", dist.Wishart(D + 2.0, np.eye(D) / D))
            tied = dist.MultivariateNormal(np.zeros(D), precision_matrix=0.01 * precisions)
            free = dist.Laplace(np.zeros(D), 10.0).to_event(1)
            means = numpyro.sample("means", tied if conjugate else free)
        parts = dist.MultivariateNormal(means, precision_matrix=precisions)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=x)

    return model


def fit(*arguments, **options):
    return lambda case: partial(ppmix.fit, case.x, *arguments, **options)


def shaped(d, k, **options):
    return lambda case: partial(ppmix.fit, clusters(case.n, d, k)[0], **options)


def peer_fit(kind, d=D, k=K, **options):
    return lambda case: partial(kind(random_state=0, **options).fit, clusters(case.n, d, k)[0])


def on_rows(method, of="fit", **options):
    return lambda case: partial(getattr(getattr(case, of), method), case.x, **options)


def command(case):
    environment = os.environ | {"XDG_CACHE_HOME": str(case.folder)}
    words = [sys.executable, "-m", "ppmix", "fit", case.csv]
    return partial(subprocess.run, words, check=True, capture_output=True, env=environment)


SEARCH = partial(peer_fit, BayesianGaussianMixture, n_components=25)

# Each makes, from a case, the call to time; then the same for a peer, if there is one.
OPERATIONS = {
    "fit": (fit(), SEARCH()),
    "fit K given": (fit(n_components=K), peer_fit(GaussianMixture, n_components=K)),
    "fit d=1": (shaped(1, 3), SEARCH(1, 3)),
    "fit d=200": (
        shaped(200, 3, n_components=3),
        peer_fit(GaussianMixture, 200, 3, n_components=3),
    ),
    "fit K=100": (
        shaped(3, 100, n_components=100),
        peer_fit(GaussianMixture, 3, 100, n_components=100),
    ),
    **{
        f"fit {form}": (fit(models.dnw(covariance=form)), SEARCH(covariance_type=form))
        for form in ("tied", "diag", "spherical")
    },
    "fit noise": (fit(models.dnw(noise=True)),),
    "fit student_t": (fit(models.student_t()),),
    **{f"fit {name}": (fit(objective=name),) for name in ("map", "mml", "byy")},
    **{
        f"fit {name} mml": (fit(getattr(models, name)(), "mml"),)
        for name in ("jeffreys", "dirichlet", "flat")
    },
    "fit labels": (
        lambda c: partial(ppmix.fit, c.x, labels=np.where(np.arange(c.n) % 10, np.nan, c.z)),
    ),
    "fit weights": (lambda c: partial(ppmix.fit, c.x, sample_weight=1 + c.z),),
    "fit missing": (lambda c: partial(ppmix.fit, c.holes),),
    "fit batches": (lambda c: partial(ppmix.fit, np.array_split(c.x, 10)),),
    "fit own conjugate": (fit(own_model(True)),),
    "fit own non-conjugate": (fit(own_model(False), n_components=K),),
    "select": (lambda c: partial(ppmix.select, c.x, family="gaussian", noise=False),),
    "compare": (lambda c: partial(ppmix.compare, {"one": c.fit, "other": c.fit}),),
    **{
        method: (on_rows(method), on_rows(method, "peer"))
        for method in ("predict", "predict_proba", "score_samples")
    },
    "outlier_score": (on_rows("outlier_score"),),
    "proportions": (on_rows("proportions"),),
    "sample": (lambda c: partial(c.fit.sample, c.n), lambda c: partial(c.peer.sample, c.n)),
    "impute": (lambda c: partial(c.fit.impute, c.holes),),
    "condition": (lambda c: partial(c.fit.condition, {0: 1.0}),),
    "summary": (lambda c: c.fit.summary,),
    "to_arviz": (on_rows("to_arviz", draws=100),),
    "diagnose": (on_rows("diagnose"),),
    "save": (lambda c: partial(c.fit.save, c.saved),),
    "load": (lambda c: partial(ppmix.load, c.saved),),
    "estimator": (lambda c: partial(ppmix.sklearn.MixtureModel().fit_predict, c.x),),
    "command": (command,),
    "segment": (lambda c: partial(ppmix.segment, c.image),),
}


def measure(name, cases, args):
    ours, *peers = OPERATIONS[name]
    last = []  # the times at the size before: ours, and the peer's
    for case in cases:
        # From the large size on, time is taken to grow with the rows.
        growth = 10 if case is cases[-1] else 1
        if last and last[0] * growth > args.patience:
            print(f"{name:22}{case.n:9,}   skipped; raise --patience")
            continue
        work = ours(case)
        jax.clear_caches()
        with PeakMemory() as memory:
            cold = seconds(work, args.clock)
        warm = seconds(work, args.clock)
        line = f"{name:22}{case.n:9,}{cold:9.3f}{warm:9.4f}{memory.peak - memory.before:7.0f}"
        if peers and (not last or last[1] * 10 < args.patience):
            peer = seconds(peers[0](case), args.clock)
            line += f"{peer:9.4f}{peer / warm:8.1f}"
        else:
            peer = np.inf
        last = [warm, peer]
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--large", type=int, default=20_000)
    parser.add_argument("--patience", type=float, default=5)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu omits the command's")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # the peer warns that it has not converged
    print(f"{'':22}{'rows':>9}{'cold s':>9}{'warm s':>9}{'MB':>7}{'peer s':>9}{'times':>8}")
    with tempfile.TemporaryDirectory() as root:
        sizes = 300, args.large, 10 * args.large
        cases = [Case(n, Path(tempfile.mkdtemp(dir=root))) for n in sizes]
        for name in filter(re.compile(args.pattern).search, OPERATIONS):
            measure(name, cases, args)


if __name__ == "__main__":
    main()
