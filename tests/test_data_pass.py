"""Every route through the data pass gives the statistics of a plain loop over the rows."""

import jax
import numpy as np
import pytest
from scipy.special import digamma, logsumexp
from scipy.stats import multivariate_normal, multivariate_t
from support import MANY, blobs, with_holes

import ppmix
from ppmix._sweep import bodies, compiled_math, data_pass, programs, slabs
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.families.elliptical import geometry
from ppmix.guides import Components, Observation
from ppmix.objectives.byy import harmony_assign

K, D = 3, 5


def by_hand(x, weight, at):
    covariances = blocks.dense(blocks.inverse(at.precision))
    logits, sums = np.zeros((len(x), K)), [np.zeros(s) for s in (K, K, (K, D), (K, D, D), K)]
    for n, row in enumerate(x):
        o, terms = ~np.isnan(row), []
        for k, (mean, cov) in enumerate(zip(at.mean, covariances)):
            gain = np.linalg.solve(cov[o][:, o], cov[o]).T
            offset, left = gain @ (row - mean)[o], cov - gain @ cov[o]
            if at.shape is None:
                density, scale, log_scale = multivariate_normal(mean[o], cov[o][:, o]), 1, 0
            else:
                density = multivariate_t(mean[o], cov[o][:, o], df=2 * at.shape[k])
                shape = at.shape[k] + o.sum() / 2
                rate = at.rate[k] + offset @ np.linalg.solve(cov, offset) / 2
                scale, log_scale = shape / rate, digamma(shape) - np.log(rate)
            logits[n, k] = at.log_weight[k] + density.logpdf(row[o])
            terms.append(
                (1, scale, scale * offset, scale * np.outer(offset, offset) + left, log_scale)
            )
        for k, r in enumerate(weight[n] * np.exp(logits[n] - logsumexp(logits[n]))):
            for total, term in zip(sums, terms[k]):
                total[k] += r * term
    return logits, sums


LAYOUTS = {
    "eager": slabs.EAGER,
    "wide": slabs.WIDE,
    "compiled": programs.compiled_layout(),
    "mixed": programs.compiled_layout(),
    "accelerator": slabs.ACCELERATOR._replace(devices=programs.compiled_layout().devices),
}
ROUTES = [("expanded", False), ("centred", True), ("holes", False), ("holes", True)]


@pytest.mark.parametrize(
    ("layout", "size", "route", "student"),
    [
        *(("eager", size, *route) for size in (D, 1) for route in [*ROUTES, ("far holes", True)]),
        ("wide", D, "centred", True),
        ("wide", D, "holes", False),
        ("compiled", D, "centred", False),
        ("compiled", D, "holes", True),
        ("mixed", D, "holes", True),
        ("compiled", 1, "holes", False),
        ("accelerator", D, "expanded", True),
    ],
)
def test_statistics(layout, size, route, student, rng, monkeypatch):
    x, weight = 2 * rng.standard_normal((300, D)) + 50, rng.random(300)
    if "holes" in route:
        x = with_holes(x, 0.15)
        x[:70] = np.where([0, 1, 0, 1, 0], np.nan, 49 + rng.standard_normal((70, D)))
    if route in ("centred", "far holes"):
        monkeypatch.setattr(geometry, "_MOST_CANCELLATION", 0)
    if layout == "wide":
        monkeypatch.setattr(geometry, "WIDE_BLOCK", D)
        monkeypatch.setattr(geometry, "_BAND", 2)
    root = rng.standard_normal((K, D, D))
    precision = blocks.from_dense(root @ root.mT / 10 + np.eye(D) / 4, size)
    at = Components.gaussian(np.array([0.2, 0.3, 0.5]), 50 + rng.standard_normal((K, D)), precision)
    if student:
        at = at._replace(shape=np.array([1.5, 3, 20]), rate=np.array([1.5, 3, 20]))
    eager_rows = 100 if layout == "mixed" else 0
    layout = LAYOUTS[layout]._replace(common_rows=32, scratch_cells=4000, eager_rows=eager_rows)
    data = DataPass(Rows(x, weight), Observation(D, size, (), None, None), layout)

    logits, (count, pull, first, second, log_scale) = by_hand(x, weight, at)
    stats = data(at)
    np.testing.assert_allclose(data.each_row(at, bodies.log_joint), logits, atol=1e-10)
    assert stats.value == pytest.approx(weight @ logsumexp(logits, axis=1), abs=1e-9)
    np.testing.assert_allclose(stats.count, count, atol=1e-10)
    np.testing.assert_allclose(stats.pull, pull, atol=1e-10)
    np.testing.assert_allclose(stats.first, first, atol=1e-9)
    np.testing.assert_allclose(stats.second, blocks.from_dense(second, size), atol=1e-9)
    if student:
        np.testing.assert_allclose(stats.log_scale, log_scale, atol=1e-9)


@pytest.mark.parametrize("gap", [1, 30])
def test_wide_rows_with_signed_weights(gap, rng, monkeypatch):
    """At the larger gap, each component skips the other's rows."""
    d = geometry.WIDE_BLOCK + 10
    x, means = blobs(1200, gap * np.eye(2, d))[0], gap * np.eye(2, d)
    root = np.eye(d) + rng.standard_normal((2, 1, d, d)) / 30
    at = Components.gaussian(np.array([0.4, 0.6]), means, root @ root.mT)

    def swept():
        return DataPass(Rows(x), Observation(d, d, (), None, None))(at, harmony_assign)

    wide = swept()
    monkeypatch.setattr(geometry, "WIDE_BLOCK", d + 1)
    for name in ("value", "count", "pull", "first", "second"):
        np.testing.assert_allclose(getattr(wide, name), getattr(swept(), name), atol=1e-8)


def test_a_long_search_moves_to_the_compiled_pass(monkeypatch):
    monkeypatch.setattr(data_pass, "_MOST_EAGER_WORK", 1500)
    at = Components.gaussian(np.ones(1), np.zeros((1, 2)), np.eye(2)[None, None])
    data = DataPass(Rows(blobs(3000)[0]), Observation(2, 2, (), None, None))
    first = data(at)
    assert not data.layout.compiled
    np.testing.assert_allclose(data(at).second, first.second, rtol=1e-13)
    assert data.layout.compiled


def test_kept_features_do_not_outlive_their_origin(rng):
    """A first sweep far from the rows costs the next one no digits."""
    x = rng.standard_normal((50, D))
    observation = Observation(D, D, (), None, None)
    at = Components.gaussian(np.ones(1), np.zeros((1, D)), np.eye(D)[None, None])
    data = DataPass(Rows(x), observation)
    data(at._replace(mean=at.mean + 1e9))
    np.testing.assert_allclose(data(at).second[0, 0], x.T @ x, atol=1e-12)


def test_compiled_logarithm(rng):
    x = np.r_[np.exp(rng.uniform(-700, 700, 5000)), rng.uniform(0.5, 2, 5000), 1 + 1e-12, 1]
    x = np.r_[x, 0, -1, np.inf, np.nan]
    with jax.enable_x64(True), np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(compiled_math.log)(x), np.log(x), rtol=1e-15)


def test_compiled_exponential(rng):
    x = np.r_[rng.uniform(-700, 700, 5000), rng.uniform(-2, 2, 5000)]
    x = np.r_[x, 0, -800, 800, -np.inf, np.inf, np.nan]
    with jax.enable_x64(True), np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(compiled_math.exp)(x), np.exp(x), rtol=1e-15)


def test_a_second_fit_compiles_nothing():
    compiled = []

    def listen(event, duration, **details):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    def fit(n, seed, **prior):
        # No other test has this many columns, so the first fit has programs to compile.
        x = blobs(n, 9 * np.eye(2, 11), seed)[0]
        ppmix.fit(x[:200], ppmix.models.student_t(**prior), seed=seed).predict(x)
        ppmix.fit(x, ppmix.models.dnw(**prior), seed=seed)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        fit(MANY, 0)
        first = len(compiled)
        fit(MANY + 3456, 1, concentration=0.7, mean_precision=0.02)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert 0 < first <= 4
    assert len(compiled) == first
