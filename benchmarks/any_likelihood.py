"""The autodiff route: how often it finds K, and how it compares with closed forms and NUTS.

python benchmarks/any_likelihood.py k [--seeds 20] [--rows 2000] [--first-seed 100]
python benchmarks/any_likelihood.py gaussian
python benchmarks/any_likelihood.py speed [--rows 2000] [--steps 1500]
python benchmarks/any_likelihood.py scale [--rows 1000000]

Each timing runs in a process of its own, so that it includes its compilation.
"""

import argparse
import multiprocessing
import resource
import runpy
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import ppmix
from ppmix._reading.reading import by_autodiff


def each(name, prior, k):
    return numpyro.sample(name, prior.expand([k]).to_event(1))


def observe(x, k, components):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(k)))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


def lines(x, k, covariates):
    level = each("level", dist.Normal(0, 5), k)
    slope = each("slope", dist.Normal(0, 5), k)
    sd = each("sd", dist.HalfNormal(2), k)
    observe(x, k, dist.Normal(level + slope * covariates[:, None], sd))


def poisson(x, k):
    observe(x, k, dist.Poisson(each("rate", dist.LogNormal(2, 2), k)))


def von_mises(x, k):
    direction = each("direction", dist.Uniform(-np.pi, np.pi), k)
    observe(x, k, dist.VonMises(direction, each("concentration", dist.LogNormal(2, 1), k)))


def log_normal(x, k):
    level = each("level", dist.Normal(0, 5), k)
    observe(x, k, dist.LogNormal(level, each("sd", dist.HalfNormal(1), k)))


def rows_of(model, n, seed):
    """x, its extras, and the true K."""
    rng = np.random.default_rng(seed)
    z = rng.integers(3, size=n)
    if model is lines:
        t = rng.uniform(-2, 2, n)
        return np.array([2, -2, 0])[z] * t + z + rng.normal(0, 0.4, n), {"covariates": t}, 3
    if model is poisson:
        return rng.poisson(np.array([2, 10, 25])[z]), {}, 3
    if model is von_mises:
        return rng.vonmises(rng.uniform(-np.pi, np.pi) + np.array([0, 1.7, 4])[z], 8), {}, 3
    return rng.lognormal(np.array([0, 1.3, 3])[z], np.array([0.3, 0.3, 0.5])[z]), {}, 3


def true_k(options):
    for model in (lines, poisson, von_mises, log_normal):
        found = []
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            x, extras, k = rows_of(model, options.rows or 2000, seed)
            found.append(ppmix.fit(x, model, **extras).n_components)
        print(f"{model.__name__}: K = {k} in {found.count(k)} of {len(found)}; {found}", flush=True)


def gaussian(options):
    x = np.asarray(ppmix.datasets.faithful())
    model = runpy.run_path(str(Path(__file__).parents[1] / "models/hand_typed_dnw.py"))["model"]
    closed = ppmix.fit(x, model, n_components=2)
    closed_map = ppmix.fit(x, model, "map", n_components=2, tol=1e-9)
    with by_autodiff():
        forced = ppmix.fit(x, model, n_components=2)
        forced_map = ppmix.fit(x, model, "map", n_components=2)
    gaps = (forced_map.parameters[n] / value - 1 for n, value in closed_map.parameters.items())
    print(f"MAP: largest relative difference {max(np.abs(gap).max() for gap in gaps):.1e}")

    def log_weight(key):
        return -numpyro.infer.Trace_ELBO().loss(key, {}, closed.model, closed.guide, x)

    with jax.enable_x64(True), numpyro.validation_enabled(False):
        # One draw at a time: batches of small factorisations can hang XLA on few cores.
        log_weights = jax.lax.map(log_weight, jax.random.split(jax.random.key(0), 10_000))
        sampled = float(jax.nn.logsumexp(log_weights)) - np.log(10_000)
    print(
        f"closed form {closed.elbo:.3f}, autodiff {forced.elbo:.3f} +- {forced.elbo_error:.3f}, "
        f"importance sampling {sampled:.3f}"
    )


def chains(model, x, k, extras, steps):
    """Four chains, one after the other, of which the first third of each is its warm-up."""
    sampler = MCMC(
        NUTS(model),
        num_warmup=steps // 3,
        num_samples=steps - steps // 3,
        num_chains=4,
        chain_method="sequential",
        progress_bar=False,
    )
    sampler.run(jax.random.key(0), x, k, **extras)
    return jax.tree.map(np.asarray, sampler.get_samples())


def timed(job, n, steps, seed):
    """Seconds, CPU seconds, and the peak memory in MB."""
    x, extras, k = rows_of(lines, n, seed)
    fit = ppmix.fit  # imported before the clock starts, as NumPyro is
    wall, cpu = time.perf_counter(), time.process_time()
    if job == "NUTS":
        chains(lines, x, k, extras, steps)
    else:
        found = fit(x, lines, n_components=k if job == "K given" else None, **extras)
        assert np.allclose(np.sort(found.parameters["slope"]), [-2, 0, 2], atol=0.2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return time.perf_counter() - wall, time.process_time() - cpu, peak


def alone(job, n, options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        wall, cpu, peak = pool.submit(timed, job, n, options.steps, options.first_seed).result()
    print(f"{job}, {n:,} rows: {wall:.1f} s, {cpu:.1f} CPU s, {peak:.0f} MB", flush=True)
    return wall


def speed(options):
    n = options.rows or 2000
    given, found, nuts = (alone(job, n, options) for job in ("K given", "K found", "NUTS"))
    print(f"{nuts / given:.1f} and {nuts / found:.1f} times faster than NUTS")


def scale(options):
    most = options.rows or 1_000_000
    for n in (most // 16, most // 4, most):
        alone("K given", n, options)


if __name__ == "__main__":
    jobs = {"k": true_k, "gaussian": gaussian, "speed": speed, "scale": scale}
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    jobs[options.job](options)
