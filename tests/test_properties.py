"""The invariants again, on drawn shapes, units, ties, weights and missing cells."""

import numpy as np
import own_family
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_invariants import MODELS, OBJECTIVES

import ppmix

pytestmark = pytest.mark.filterwarnings("ignore::ppmix.ConvergenceWarning")
models, objectives = st.sampled_from(sorted(MODELS)), st.sampled_from(OBJECTIVES)
FLAWS = ["round", "repeat", "constant", "total", "holes", "wild", "binary"]


@st.composite
def tables(draw):
    """Awkward rows, and integer weights for them."""
    n, d = draw(st.sampled_from([1, 2, 3, 7, 20, 60])), draw(st.sampled_from([1, 2, 3, 8]))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    centres = draw(st.sampled_from([0, 4, 1e5])) * rng.standard_normal((3, d))
    x = centres[rng.integers(3, size=n)] + rng.standard_normal((n, d))
    flaws = draw(st.sets(st.sampled_from(FLAWS)))
    if "round" in flaws:
        x = x.round()
    if "binary" in flaws:
        x[:, 0] = x[:, 0] > np.median(x[:, 0])
    if "repeat" in flaws:
        x[: n // 2] = x[0]
    if "wild" in flaws:
        x[-1] += 1e4
    if "constant" in flaws:
        x = np.column_stack([x, np.full(n, 7.0)])
    if "total" in flaws:
        x = np.column_stack([x, x.sum(1)])
    if "holes" in flaws:
        x[1:][rng.random(x[1:].shape) < 0.2] = np.nan
    weight = rng.integers(0, 4, n)
    weight[0] += 1
    return x, weight


@settings(max_examples=120)
@given(tables(), models, objectives)
def test_any_table_gives_a_sound_fit(table, name, objective):
    x, weight = table
    before = x.copy()
    fit = ppmix.fit(x, MODELS[name], objective, sample_weight=weight, max_iter=100)
    np.testing.assert_array_equal(x, before)
    for values in (fit.weights, fit.means, fit.covariances, fit.history, fit.impute(x)):
        assert np.isfinite(values).all()
    assert np.isfinite(fit.score_samples(x)).all() and np.isfinite(fit.sample(5, seed=0)).all()
    np.testing.assert_allclose(fit.predict_proba(x).sum(1), 1)
    assert fit.means.shape == (fit.n_components, x.shape[1])
    assert np.diff(fit.history).min(initial=0) > -1e-4
    assert fit.summary()


@settings(max_examples=30)
@given(tables(), models, objectives, st.integers(-40, 40))
def test_weights_order_and_units_change_nothing(table, name, objective, power):
    x, weight = table
    # Powers of two leave every digit as it was, so even a tie must break the same way.
    unit = 2.0 ** (power * (1 if name == "spherical" else np.resize([1, -1], x.shape[1])))
    options = {"max_components": 3, "max_iter": 100}
    one = ppmix.fit(x, MODELS[name], objective, sample_weight=weight, **options)
    other = ppmix.fit(np.repeat(x, weight, axis=0)[::-1] * unit, MODELS[name], objective, **options)
    assert one.n_components == other.n_components
    np.testing.assert_allclose(np.sort(one.weights), np.sort(other.weights), atol=0.02)


@st.composite
def count_tables(draw):
    """Counts from nearly all zeros to hundreds of thousands, and integer weights for them."""
    n, d = draw(st.sampled_from([1, 2, 3, 7, 20, 60])), draw(st.sampled_from([1, 2, 8, 30]))
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    rates = draw(st.sampled_from([0.05, 5, 1e5])) * rng.exponential(size=(3, d))
    weight = rng.integers(0, 4, n)
    weight[0] += 1
    return rng.poisson(rates[rng.integers(3, size=n)]), weight


@settings(max_examples=30)
@given(count_tables())
def test_any_counts_give_a_sound_fit_of_a_users_family(table):
    x, weight = table
    with own_family.registered():
        fit = ppmix.fit(x, own_family.example()["model"], sample_weight=weight, max_iter=100)
    assert np.isfinite(fit.means).all() and fit.means.shape == (fit.n_components, x.shape[1])
    assert np.isfinite(fit.score_samples(x)).all() and fit.score_samples(x).max() < 0
    np.testing.assert_allclose(fit.predict_proba(x).sum(1), 1)
    assert np.diff(fit.history).min(initial=0) > -1e-4
