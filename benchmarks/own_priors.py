"""A modeller's own prior: the general route against closed forms, NUTS and NumPyro's SVI.

python benchmarks/own_priors.py [accuracy | speed] [--svi-seconds 150]
"""

import argparse
import runpy
import time
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, init_to_median, init_to_value
from numpyro.infer.autoguide import AutoNormal

import ppmix

_STEPS = 25
EXAMPLES = Path(__file__).parents[1] / "models"
DNW, LKJ = (runpy.run_path(str(EXAMPLES / f"{n}.py"))["model"] for n in ("hand_typed_dnw", "lkj"))


def against_closed_forms(x):
    built_in = ppmix.models.dnw(1.0, x.mean(0), 0.1, 4.0, np.cov(x.T))
    gap = ppmix.fit(x, DNW).elbo - ppmix.fit(x, built_in).elbo
    print(f"hand-typed DNW less the built-in: {gap:.1e} nats")
    for objective in ("vb", "map", "mml", "byy"):
        closed = ppmix.fit(x, DNW, objective, n_components=2, tol=1e-9)
        with mock.patch("ppmix._reading.reading.FACTORS", []):
            general = ppmix.fit(x, DNW, objective, n_components=2, tol=1e-9)
        parts = ("weights", "means", "covariances")
        worst = max(np.abs(getattr(general, p) - getattr(closed, p)).max() for p in parts)
        print(f"general less closed form, {objective}: parameters within {worst:.1e}", end="")
        if closed.elbo is not None:
            print(f", ELBO {general.elbo - closed.elbo:.3f} +- {general.elbo_error:.3f}", end="")
        print()


def against_nuts(x):
    fit = ppmix.fit(x, LKJ, n_components=2)
    key = jax.random.PRNGKey(0)
    ours = Predictive(fit.guide, num_samples=4000)(key, x)
    start = {name: ours[name][0] for name in ("weights", "means", "scales", "correlations")}
    kernel = NUTS(LKJ, init_strategy=init_to_value(values=start))
    chain = MCMC(kernel, num_warmup=500, num_samples=4000, progress_bar=False)
    chain.run(key, x, 2)
    for name, draws in chain.get_samples().items():
        draws, mine = np.asarray(draws), np.asarray(ours[name])
        free = draws.std(0) > 1e-9
        gap = np.abs(mine.mean(0) - draws.mean(0))[free] / draws.std(0)[free]
        ratio = mine.std(0)[free] / draws.std(0)[free]
        print(
            f"LKJ {name}: means within {gap.max():.2f} sd of NUTS's; "
            f"sd {ratio.min():.2f} to {ratio.max():.2f} of NUTS's"
        )


def clusters(n=100_000, d=8, k=10, seed=1):
    rng = np.random.default_rng(seed)
    centres, roots = rng.normal(0, 3, (k, d)), np.eye(d) + rng.normal(0, 0.2, (k, d, d))
    z = rng.integers(k, size=n)
    return centres[z] + np.einsum("nij,nj->ni", roots[z], rng.standard_normal((n, d)))


def clocks():
    return np.array([time.perf_counter(), time.process_time()])


def against_svi(seconds, k=10):
    """Both times include compilation. SVI's bound sums the assignments out, so it is tighter."""
    x = clusters(k=k)
    began = clocks()
    fit = ppmix.fit(x, LKJ, n_components=k)
    ours = clocks() - began
    print(
        f"ppmix: ELBO {fit.elbo:,.1f} +- {fit.elbo_error:.3f} after {ours[0]:.1f} s "
        f"({ours[1]:.1f} of CPU)",
        flush=True,
    )

    began, model = clocks(), partial(LKJ, n_components=k)
    guide = AutoNormal(model, init_loc_fn=init_to_median)
    svi = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    state, step = svi.init(jax.random.PRNGKey(0), x), jax.jit(lambda state: svi.update(state, x))
    elbos, spent = [], np.zeros(2)
    while spent[0] < seconds:
        for _ in range(_STEPS):
            state, loss = step(state)
            elbos.append(-float(loss))
        spent, elbo = clocks() - began, np.mean(elbos[-_STEPS:])
        wall, cpu = spent / ours
        print(
            f"SVI: ELBO {elbo:,.0f} ({elbo - fit.elbo:+,.0f}) after {len(elbos)} steps and "
            f"{spent[0]:.0f} s: {wall:.0f} times ppmix's time, {cpu:.0f} times its CPU",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["accuracy", "speed"], default="speed")
    parser.add_argument("--svi-seconds", type=float, default=150)
    options = parser.parse_args()
    if options.part == "speed":
        against_svi(options.svi_seconds)
    else:
        jax.config.update("jax_enable_x64", True)
        faithful = np.asarray(ppmix.datasets.faithful())
        against_closed_forms(faithful)
        against_nuts(faithful)
