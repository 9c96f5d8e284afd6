"""ppmix among another program's threads, forks, handlers and settings."""

import copy
import dataclasses
import datetime
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from own_models import SHORT, X, dirichlet, normal_gamma, observe
from support import MANY, blobs
from threadpoolctl import threadpool_info

import ppmix
from ppmix.data import processes
from ppmix.guides import Site

ROWS, Y = blobs(200)[0], X[:, 0]


def conjugate(x, k):
    observe(x, dirichlet(k), dist.Normal(*normal_gamma(x, k)))


def general(x, k):
    means = numpyro.sample("means", dist.Laplace(3.0, 1.0).expand([k]))
    observe(x, dirichlet(k), dist.Normal(means, 0.4))


def settings():
    threads = [library["num_threads"] for library in threadpool_info()]
    return threads, vars(dist.Distribution)["_validate_args"], id(numpyro.primitives._PYRO_STACK)


def test_threads_get_the_results_of_one_and_change_no_setting():
    def elbo(start):
        return ppmix.fit(ROWS[start:], n_components=3).elbo

    expected = [elbo(start) for start in range(12)]
    before = settings()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(elbo, range(12))) == expected
    assert settings() == before


def test_another_thread_keeps_its_handlers_and_its_checks_while_a_model_is_read():
    reading, resume = threading.Event(), threading.Event()

    def waiting(x, k):
        reading.set()
        assert resume.wait(60)
        conjugate(x, k)

    with ThreadPoolExecutor(1) as pool, numpyro.handlers.trace() as sites:
        fit = pool.submit(ppmix.fit, Y, waiting, n_components=2)
        assert reading.wait(60)
        with numpyro.handlers.scope(prefix="outer"):
            numpyro.deterministic("own", 1.0)
            with pytest.raises(ValueError, match="invalid scale"):
                dist.Normal(0.0, -1.0)
            resume.set()
            assert fit.result().elbo == ppmix.fit(Y, conjugate, n_components=2).elbo
    assert list(sites) == ["outer/own"]


def test_the_callers_handlers_and_settings_reach_only_the_model_and_the_guide(tmp_path):
    def results():
        ppmix.fit(Y, general, n_components=2, init=SHORT).save(tmp_path / "fit")
        fit = ppmix.load(tmp_path / "fit", model=general)
        return fit, fit.to_arviz(Y, 5, "mean_field").posterior["means"].values

    expected, expected_draws = results()
    with (
        numpyro.handlers.trace() as sites,
        numpyro.handlers.scale(scale=3.0),
        numpyro.handlers.condition(data={"means": np.zeros(2)}),
        jax.default_prng_impl("rbg"),
        jax.legacy_prng_key("error"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
    ):
        fit, draws = results()
    assert not sites and fit.elbo == expected.elbo
    np.testing.assert_array_equal(draws, expected_draws)
    values = fit.declaration.guide.values()
    with numpyro.handlers.trace() as sites, numpyro.handlers.substitute(data=values):
        fit.model(Y)
    assert {"means", "weights", "x"} <= set(sites)


def test_a_model_may_fit_another():
    def piloted(x, k):
        assert ppmix.fit(x, n_components=1, tol=0, max_iter=1).n_components == 1
        conjugate(x, k)

    one, other = (ppmix.fit(Y, m, n_components=2, init=SHORT) for m in (piloted, conjugate))
    assert one.elbo == other.elbo


FORKING = f"""
import multiprocessing, jax.numpy as jnp, numpy as np, ppmix, pytest
from own_models import example
from support import blobs

x, z = blobs({MANY})
sticks = ppmix.models.dnw(weights="stick_breaking")

def work():
    return ppmix.fit(x, sticks, n_components=3, init=z).score_samples(x)

def own():
    ppmix.fit(x[:99], example("lkj"))

jnp.arange(3).block_until_ready()
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_allclose(pool.apply_async(work).get(100), work())
    with pytest.raises(RuntimeError, match="spawn"):
        pool.apply_async(own).get(100)
"""


def test_a_forked_worker_fits_many_rows_or_says_what_it_cannot_do():
    command = [sys.executable, "-W", "ignore", "-c", FORKING]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, timeout=300)


def test_processes_exchange_no_objects(monkeypatch):
    monkeypatch.setattr(processes, "_gathered", lambda message: [message + b"  "])
    value = [Site("a", (2,), 1), {datetime.date(2020, 1, 1): None}, np.float64(2), 2**100]
    assert processes.together(lambda: value) == [value]
    with pytest.raises(TypeError, match="cannot exchange"):
        processes.together(lambda: np.array([object()]))


def writeable(value):
    """The arrays and dicts within a value that can be changed."""
    if isinstance(value, np.ndarray):
        return [value] if value.flags.writeable else []
    if type(value) is dict:
        return [value]
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    parts = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, dict | list | tuple)
    return [found for part in parts for found in writeable(part)] if is_nested else []


def test_nothing_in_a_fit_can_be_written_to_and_the_callers_arrays_still_can(tmp_path):
    mean, weight = np.zeros(2), np.ones(200)
    fit = ppmix.fit(ROWS, ppmix.models.dnw(mean=mean, noise=True), sample_weight=weight)
    fit.save(tmp_path / "fit")
    loaded = ppmix.load(tmp_path / "fit")
    for each in (fit, loaded, pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)):
        assert not writeable(each) and not writeable(each.condition({0: 1.0}))
        assert each.path == dict(fit.path) and repr(each.path) == repr(dict(fit.path))
        with pytest.raises(TypeError, match="read-only"):
            each.path[1] = 0.0
    mean[0] = weight[0] = 7
    assert fit.declaration.function.mean[0] == 0
