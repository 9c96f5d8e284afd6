"""The rows and the families that `operations.py` crosses."""

from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from any_likelihood import observe
from timing import clusters

import ppmix
from ppmix import models
from ppmix.families.regression.linear_rows import MOST_COLUMNS_WITH_ERRORS

SIZES = {
    "usual": (2000, 4, 3),
    "10 N": (20_000, 4, 3),
    "10 d": (2000, 40, 3),
    "10 K": (2000, 4, 30),
}
ROWS = ("gaussian", "skewed", "real")


class Case(NamedTuple):
    """The arguments of a fit."""

    x: object
    options: dict = {}  # noqa: RUF012
    extras: dict = {}  # noqa: RUF012

    def fit(self):
        return ppmix.fit(self.x, **self.options, **self.extras)


@cache
def rows_of(kind, size, folder, seed):
    """(N, d) rows and their (N,) clusters."""
    if kind == "real":
        return _real(size, Path(folder), np.random.default_rng(seed))
    x, z = clusters(*SIZES[size], seed)
    if kind == "skewed":
        means = pd.DataFrame(x).groupby(z).transform("mean").to_numpy()
        x = means + np.random.default_rng(seed).gamma(2, 0.5**0.5, x.shape)
    return x, z


def _real(size, folder, rng):
    """The nearest to each size: 2,000 and 15,892 x 4 cells, 569 x 30, and 5,000 x 2 at K = 15."""
    if size in ("10 d", "10 K"):
        table = pd.read_csv(folder / "labelled" / ("wdbc.csv" if size == "10 d" else "s2.csv"))
        return table.to_numpy(float)[:, 1:], pd.factorize(table["label"])[0]
    x = np.vstack([pd.read_csv(folder / f"gvhd_{name}.csv") for name in ("pos", "control")])
    x = rng.permutation(x.astype(float))[: SIZES[size][0]]
    return x, np.digitize(x[:, 2], np.quantile(x[:, 2], [1 / 3, 2 / 3]))


def _standard(x):
    return (x - x.mean(0)) / x.std(0)


def _levels(x):
    quartiles = (x[..., None] > np.quantile(x, [0.25, 0.5, 0.75], axis=0).T).sum(2)
    return pd.DataFrame(np.array(list("abcd"))[quartiles]).add_prefix("level").astype("category")


def _counts(x, rng):
    return pd.DataFrame(rng.poisson(np.exp(2 + _standard(x).clip(-3, 3)))).add_prefix("count")


def with_gaps(x, rng):
    """A tenth of the cells, at random."""
    gaps = rng.random(np.shape(x)) < 0.1
    return x.mask(gaps) if isinstance(x, pd.DataFrame) else np.where(gaps, np.nan, x)


def _plain(x, z, rng, **options):
    return Case(x, options)


def _of_counts(x, z, rng):
    table = _counts(x, rng)
    return Case(table, {"model": models.dnw(kinds=dict.fromkeys(table, "count"))})


def _mixed(x, z, rng):
    quarter = max(x.shape[1] // 4, 1)
    counts = _counts(x[:, :quarter], rng)
    amounts = pd.DataFrame(x[:, quarter:-quarter]).add_prefix("amount")
    table = pd.concat([amounts, _levels(x[:, -quarter:]), counts], axis=1)
    return Case(table, {"model": models.dnw(kinds=dict.fromkeys(counts, "count"))})


def _errors(x, z, rng):
    errors = 0.1 * x.std(0) * rng.uniform(0.2, 1, x.shape)
    model = models.dnw(covariance="diag" if x.shape[1] > MOST_COLUMNS_WITH_ERRORS else "full")
    return Case(x + errors * rng.standard_normal(x.shape), {"model": model}, {"errors": errors})


def _covariates(x, z, rng):
    covariates = rng.standard_normal((len(x), 2))
    slopes = 0.3 * x.std(0) * rng.standard_normal((z.max() + 1, 2, x.shape[1]))
    return Case(x + np.einsum("np,npd->nd", covariates, slopes[z]), {}, {"covariates": covariates})


def _own_conjugate(x, k):
    d = x.shape[1]
    with numpyro.plate("components", k):
        precisions = numpyro.sample("precisions", dist.Wishart(d + 2.0, np.eye(d)))
        prior = dist.MultivariateNormal(np.zeros(d), precision_matrix=0.01 * precisions)
        means = numpyro.sample("means", prior)
    observe(x, k, dist.MultivariateNormal(means, precision_matrix=precisions))


def _own(component):
    """At a given K, since each K costs a compilation. A normal takes the general route."""

    def model(x, k):
        shape = [k, x.shape[1]]
        location = numpyro.sample("location", dist.Normal(0, 3).expand(shape).to_event(2))
        scale = numpyro.sample("scale", dist.LogNormal(-1, 1).expand(shape).to_event(2))
        observe(x, k, component(location, scale).to_event(1))

    return lambda x, z, rng: Case(_standard(x), {"model": model, "n_components": z.max() + 1})


#: Each makes a case from rows, their clusters and a generator. Their fits are put to every use.
FAMILIES = {
    "default": _plain,
    **{
        name: partial(_plain, model=models.dnw(covariance=name))
        for name in ("tied", "diag", "spherical", "factor", "tied_factor")
    },
    "student_t": partial(_plain, model=models.student_t()),
    "missing": lambda x, z, rng: Case(with_gaps(x, rng)),
    "categories": lambda x, z, rng: Case(_levels(x)),
    "counts": _of_counts,
    "mixed": _mixed,
    "groups": lambda x, z, rng: Case(x, {}, {"groups": (z + rng.integers(10, size=len(z))) % 20}),
    "errors": _errors,
    "covariates": _covariates,
    "own prior": _own(dist.Normal),
    "autodiff": _own(dist.Logistic),
}

#: Other ways to fit Gaussians, whose results are used as the default's is.
OPTIONS = {
    "K given": lambda x, z, rng: Case(x, {"n_components": z.max() + 1}),
    "noise": partial(_plain, model=models.dnw(noise=True)),
    "labels": lambda x, z, rng: Case(x, {"labels": np.where(np.arange(len(z)) % 10, np.nan, z)}),
    "weights": lambda x, z, rng: Case(x, {"sample_weight": 1 + z % 3}),
    "batches": lambda x, z, rng: Case(np.array_split(x, 10)),
    **{name: partial(_plain, objective=name) for name in ("map", "mml", "byy")},
    "jeffreys": partial(_plain, model=models.jeffreys(), objective="mml"),
    "own conjugate": lambda x, z, rng: Case(_standard(x), {"model": _own_conjugate}),
}
