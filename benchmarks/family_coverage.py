"""How often the 90% intervals of each closed-form family cover, on overlapping components.

    python benchmarks/family_coverage.py [--cases groups ...] [--data-sets 200] [--draws]

Each fit is given K, and starts from the true assignments so that its components can be matched to
the true ones. `--draws` adds the intervals of the linear response and mean-field draws.
"""

import argparse
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

import ppmix
from ppmix._posterior import sampling
from ppmix._posterior.conjugate import Conjugate
from ppmix.models import dnw, student_t

WEIGHTS = np.array([0.6, 0.4])
MEANS = np.array([[0.0, 0.0], [3.0, 0.5]])
LEVELS = np.array([[0.6, 0.3, 0.1], [0.2, 0.35, 0.45]])
RATES = np.array([[2.0, 5.0, 0.5], [5.0, 2.5, 1.2]])


class Case(NamedTuple):
    x: object
    z: np.ndarray
    truth: dict  # by a field of `Intervals` or a site, each with the components first
    model: object = None
    extras: dict = {}  # noqa: RUF012


def assigned(rng, n):
    return rng.choice(2, n, p=WEIGHTS)


def residuals(rng, shape, df=None):
    scale = 1 if df is None else np.sqrt(df / rng.chisquare(df, (shape[0], 1)))
    return scale * rng.standard_normal(shape)


def levels(rng, z, n_columns):
    codes = (LEVELS.cumsum(1)[z, None] < rng.random((len(z), n_columns, 1))).sum(2)
    return pd.DataFrame(np.array(list("abc"))[codes]).add_prefix("level")


def with_gaps(rng, x):
    return pd.DataFrame(x).mask(rng.random(x.shape) < 0.1)


def in_groups(rng, weights, size):
    groups = np.arange(len(weights)).repeat(size)
    z = (rng.random(len(groups)) > weights[groups, 0]).astype(int)
    return z, groups, {"weights": weights.mean(0), "group_weights": weights.T}


def groups(rng, n_groups=2, size=400, concentration=8, means=MEANS, sds=((1, 1), (1, 1))):
    z, group, truth = in_groups(rng, rng.dirichlet(concentration * WEIGHTS, n_groups), size)
    truth |= {"means": np.array(means), "sds": np.array(sds)}
    x = truth["means"][z] + truth["sds"][z] * residuals(rng, (len(z), 2))
    return Case(x, z, truth, extras={"groups": group})


def categories(rng):
    z = assigned(rng, 600)
    truth = {"weights": WEIGHTS, "probabilities_3": LEVELS[:, None].repeat(6, 1)}
    return Case(with_gaps(rng, levels(rng, z, 6)), z, truth)


def counts(rng):
    z = assigned(rng, 500)
    model = dnw(kinds=dict.fromkeys(range(3), "count"))
    return Case(
        with_gaps(rng, rng.poisson(RATES[z])), z, {"weights": WEIGHTS, "rates": RATES}, model
    )


def product(rng, df=None):
    z = assigned(rng, 600)
    x = levels(rng, z, 2).assign(
        size=2.0 * z + residuals(rng, (600, 1), df)[:, 0], count=rng.poisson(RATES[z, 0])
    )
    truth = {
        "weights": WEIGHTS,
        "means": np.column_stack([[0, 2], RATES[:, 0]]),
        "sds": np.column_stack([[1, 1], np.sqrt(RATES[:, 0])]),
        "probabilities_3": LEVELS[:, None].repeat(2, 1),
    }
    model = (dnw if df is None else student_t)(kinds={"count": "count"})
    return Case(with_gaps(rng, x), z, truth, model)


def regressions(rng, df=None):
    """Lines that cross, with a continuous covariate and a binary one."""
    z = assigned(rng, 400)
    c = np.column_stack([rng.uniform(-2, 2, 400), rng.random(400) < 0.3])
    slopes = np.array([[1.2, 0.5], [-0.8, 1.0]])
    x = np.vecdot(slopes[z], c) + residuals(rng, (400, 1), df)[:, 0]
    truth = {"weights": WEIGHTS, "sds": np.ones((2, 1)), "coefficients": slopes[:, None]}
    return Case(x, z, truth, df and student_t(), {"covariates": c})


def errors(rng, df=None):
    z = assigned(rng, 600)
    sds = rng.lognormal(-0.3, 0.6, (600, 2))
    means = 1.4 * MEANS
    x = means[z] + residuals(rng, (600, 2), df) + sds * rng.standard_normal((600, 2))
    truth = {"weights": WEIGHTS, "means": means, "sds": np.ones((2, 2))}
    return Case(with_gaps(rng, x), z, truth, df and student_t(), {"errors": sds})


def everything(rng):
    """Regressions with errors and categories, in groups."""
    z, group, truth = in_groups(rng, rng.dirichlet(8 * WEIGHTS, 4), 150)
    c = rng.normal(size=600)
    sds = np.column_stack([np.zeros((600, 2)), rng.lognormal(-0.5, 0.5, 600)])
    y = np.array([1.0, -1.0])[z] * c + z + np.hypot(1, sds[:, 2]) * rng.standard_normal(600)
    truth |= {"sds": np.ones((2, 1)), "coefficients": np.array([[[1.0]], [[-1.0]]])}
    truth |= {"probabilities_3": LEVELS[:, None].repeat(2, 1)}
    extras = {"covariates": c, "errors": sds, "groups": group}
    return Case(levels(rng, z, 2).assign(y=y), z, truth, None, extras)


CASES = {
    "2 groups": groups,
    "2 alike groups": lambda rng: groups(rng, concentration=1e6),
    "2 groups, unequal": lambda rng: groups(
        rng, means=((0, 0), (2.3, 0.5)), sds=((1, 0.6), (0.6, 1.5))
    ),
    "20 groups": lambda rng: groups(rng, 20, 50),
    "100 groups": lambda rng: groups(rng, 100, 10),
    "100 near groups": lambda rng: groups(rng, 100, 20, concentration=40),
    "categories": categories,
    "counts": counts,
    "product": product,
    "t product": lambda rng: product(rng, df=5),
    # The default prior on the df, above the least value that a fit takes.
    "t product, any df": lambda rng: product(rng, df=1 + rng.exponential(2 / 0.03)),
    "regressions": regressions,
    "t regressions": lambda rng: regressions(rng, df=5),
    "errors": errors,
    "t errors": lambda rng: errors(rng, df=5),
    "everything": everything,
}


def quick_intervals(fit):
    found = fit.intervals()
    ends = found.parameters | found._asdict()
    if found.group_weights is not None:
        ends["group_weights"] = np.stack(list(found.group_weights.values()), axis=1)
    return ends


def of_sites(sites):
    ends = {
        name: np.moveaxis(np.quantile(v, [0.05, 0.95], axis=0), 0, -1) for name, v in sites.items()
    }
    if "group_weights" in ends:
        ends["group_weights"] = ends["group_weights"].swapaxes(0, 1)
    return ends


def drawn_intervals(fit, case, rng):
    rows = sampling.fitted_rows(fit, case.x, **case.extras)
    corrected = sampling.independent_draws(fit, rows, "linear_response", 1000, rng)
    q = Conjugate.of(fit.posterior.guide, fit.counts, fit.data.total)
    raw = q.point(q.sample(1000, rng))
    return {"draws": of_sites(corrected.sites), "mean field": of_sites(raw.sites)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--data-sets", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--draws", action="store_true")
    args = parser.parse_args()
    for name in args.cases:
        covered = defaultdict(lambda: defaultdict(list))
        for seed in range(args.first_seed, args.first_seed + args.data_sets):
            rng = np.random.default_rng(seed)
            case = CASES[name](rng)
            fit = ppmix.fit(case.x, case.model, n_components=2, init=case.z, **case.extras)
            agrees = np.mean(fit.predict(case.x, **case.extras) == case.z) > 0.5
            methods = {"intervals()": quick_intervals(fit)}
            if args.draws:
                methods |= drawn_intervals(fit, case, rng)
            for method, ends in methods.items():
                for quantity, truth in case.truth.items():
                    if np.shape(ends.get(quantity)) == (*truth.shape, 2):
                        low, high = np.moveaxis(ends[quantity][:: 1 if agrees else -1], -1, 0)
                        covered[method][quantity].append(np.mean((low < truth) & (truth < high)))
        for method, each in covered.items():
            shares = ", ".join(f"{what} {np.mean(hits):.1%}" for what, hits in each.items())
            print(f"{name:19}{method:12}{shares}", flush=True)


if __name__ == "__main__":
    main()
