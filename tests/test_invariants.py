"""What holds for every model and objective. A new one joins by adding a line to a table."""

from functools import cache

import numpy as np
import pytest
from support import MANY, blobs

import ppmix
from ppmix.models import dirichlet, dnw, flat, jeffreys, student_t

MODELS = {
    "dnw": dnw(),
    "held": dnw(learn=False),
    "shared mean": dnw(mean="shared"),
    "free mean": dnw(mean="free"),
    "diag": dnw(covariance="diag"),
    "spherical": dnw(covariance="spherical"),
    "tied": dnw(covariance="tied"),
    "sticks": dnw(weights="stick_breaking"),
    "noise": dnw(noise=True),
    "t": student_t(),
    "t, fixed, diag": student_t(4, covariance="diag"),
    "t, free, noise": student_t("free", noise=True),
    "flat": flat(),
    "jeffreys": jeffreys(),
    "jeffreys weights": jeffreys(weights_only=True),
    "dirichlet": dirichlet(),
}
OBJECTIVES = ["vb", "map", "mml", "byy"]

X, Z = blobs(150, seed=3)
X[:, 1] += 0.3 * X[:, 0]
OVERLAPPING = blobs(240, [[0, 0], [3, 0.5], [1, 3.5]], seed=4, df=8)[0]


def every_cell(test):
    return pytest.mark.parametrize("objective", OBJECTIVES)(
        pytest.mark.parametrize("name", MODELS)(test)
    )


@cache
def reference(name, objective):
    return ppmix.fit(X, MODELS[name], objective, max_components=4)


@every_cell
def test_the_objective_never_falls_and_converged_means_converged(name, objective):
    options = {"n_components": 3, "init": OVERLAPPING[:3]}
    fit = ppmix.fit(OVERLAPPING, MODELS[name], objective, **options)
    long = ppmix.fit(OVERLAPPING, MODELS[name], objective, **options, tol=0, max_iter=250)
    assert len(long.history) == long.n_iter == 250
    assert np.diff(long.history).min() > -1e-8
    assert np.diff(fit.history).min() > -1e-8
    assert fit.converged and fit.history[-1] > long.history[-1] - 1


@every_cell
def test_clear_clusters_are_found(name, objective):
    fit = reference(name, objective)
    assert fit.n_components == 3
    assert len(set(zip(Z, fit.predict(X)))) <= 4
    assert fit.weights.sum() + fit.noise_weight == pytest.approx(1)
    assert np.isfinite(fit.means).all() and np.linalg.eigvalsh(fit.covariances).min() > 0.1
    assert max(fit.path, key=fit.path.get) == 3


@every_cell
def test_units_offsets_and_float32_do_not_matter(name, objective):
    unit = np.array([1e-6, 1e-6 if name == "spherical" else 1e4])
    moved = ((X + np.array([100, -30])) * unit).astype(np.float32)
    fit, same = (
        ppmix.fit(moved, MODELS[name], objective, max_components=4),
        reference(name, objective),
    )
    np.testing.assert_array_equal(fit.predict(moved), same.predict(X))
    np.testing.assert_allclose(fit.covariances / np.outer(unit, unit), same.covariances, atol=0.01)
    assert fit.means.dtype == np.float64
    if same.log_evidence is not None:
        assert fit.elbo + len(X) * np.log(unit).sum() == pytest.approx(same.elbo, abs=0.02)


@every_cell
def test_weights_equal_repeats_in_any_order_on_every_run(name, objective, rng):
    weight = rng.integers(0, 4, len(X))
    repeated = rng.permutation(np.repeat(X, weight, axis=0))
    one = ppmix.fit(X, MODELS[name], objective, sample_weight=weight, max_components=4)
    other = ppmix.fit(repeated, MODELS[name], objective, max_components=4)
    assert one.history[-1] == pytest.approx(other.history[-1], abs=1e-6)
    np.testing.assert_allclose(one.means, other.means, atol=1e-6)
    np.testing.assert_allclose(one.weights, other.weights, atol=1e-6)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("n", [300, MANY])
def test_a_seed_repeats_exactly_and_another_keeps_the_order(objective, n):
    x = blobs(n)[0]
    first, again, other = (ppmix.fit(x, objective=objective, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.history, again.history)
    np.testing.assert_array_equal(first.covariances, again.covariances)
    np.testing.assert_allclose(first.means, other.means, atol=1e-2)


def test_starved_sticks_do_not_lower_the_message_length():
    fit = ppmix.fit(X, MODELS["sticks"], "mml", n_components=6, tol=0, max_iter=40)
    assert np.diff(fit.history).min() > -1e-6
