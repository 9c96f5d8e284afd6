"""Rounded columns are described as recorded, and repeated values make no spikes."""

from pathlib import Path

import jax
import numpy as np
import pytest
from numpyro.infer import Predictive
from support import blobs, with_holes

import ppmix
from ppmix.models import dnw, flat, student_t


def coarse(n=4000, sd=0.35, seed=0):
    """Correlated columns, so coarsely rounded that the fit has to keep their dither."""
    covariance = sd**2 * np.array([[1, 0.7], [0.7, 1]])
    return np.random.default_rng(seed).multivariate_normal([0, 0.1], covariance, n).round()


@pytest.mark.parametrize("sd", [0.35, 1.0])
@pytest.mark.parametrize(
    ("model", "objective"),
    [
        (dnw(), "vb"),
        (dnw(), "byy"),
        (dnw(covariance="tied"), "mml"),
        (dnw(mean=0, scatter=0.1, dof=3, resolution=1), "vb"),
        (flat(), "map"),
        (student_t(2000), "vb"),
    ],
    ids=str,
)
def test_one_component_has_the_sample_covariance(model, objective, sd):
    x = coarse(sd=sd)
    fit = ppmix.fit(x, model, objective, n_components=1)
    np.testing.assert_allclose(fit.resolution, 1)
    np.testing.assert_allclose(fit.covariances[0], np.cov(x.T), rtol=0.03)
    np.testing.assert_allclose(np.cov(fit.sample(100_000, 0).T), np.cov(x.T), rtol=0.04)
    found = fit.intervals()
    np.testing.assert_allclose(found.sds[0].mean(1), x.std(0), rtol=0.015)
    np.testing.assert_allclose(np.ptp(found.means[0], axis=1), 3.29 * x.std(0) / 4000**0.5, 0.03)
    np.testing.assert_allclose(np.ptp(found.sds[0], axis=1), 3.29 * x.std(0) / 8000**0.5, 0.06)


@pytest.mark.parametrize("covariance", ["diag", "spherical", "tied"])
def test_each_class_keeps_its_recorded_variance_whatever_it_lacks(covariance):
    x, z = np.r_[coarse(), coarse(seed=1) + 9], np.repeat([0, 1], 4000)
    x[:3000, 1] = np.nan
    x[:, 0] = np.random.default_rng(0).permuted(x[:, 0].reshape(2, -1), axis=1).ravel()
    fit = ppmix.fit(x, dnw(covariance=covariance), labels=z, n_components=2)
    parts = x.reshape(2, -1, 2)
    pooled = {"diag": (), "spherical": (1,), "tied": (0,)}[covariance]
    cells = np.isfinite(parts).sum(1)
    squares = (np.nanvar(parts, axis=1) * cells).sum(pooled, keepdims=True)
    ratio = fit.covariances.diagonal(0, 1, 2) / (squares / cells.sum(pooled, keepdims=True))
    np.testing.assert_allclose(ratio, 1, atol=0.03)


def test_overlapping_clusters_are_not_blurred():
    x, z = blobs(30_000, [[0], [3.5]])
    x = x.round()
    fit = ppmix.fit(x, n_components=2, init=z)
    np.testing.assert_allclose(fit.covariances.ravel(), [x[z == j].var() for j in (0, 1)], 0.025)


@pytest.mark.parametrize("posterior", ["linear_response", "mean_field", "laplace"])
def test_draws_are_of_the_recorded_values(posterior):
    x = coarse(1000)
    fit = ppmix.fit(x, n_components=1)
    data = fit.to_arviz(x, 400, posterior, log_likelihood=False, posterior_predictive=True)
    covariances = data.posterior["covariances"].values[0, :, 0]
    np.testing.assert_allclose(covariances.mean(0), np.cov(x.T), atol=0.005)
    np.testing.assert_allclose(data.posterior["means"].std("draw")[0, 0], x.std(0) / 1000**0.5, 0.1)
    replicas = data.posterior_predictive["x"].values.reshape(-1, 2)
    np.testing.assert_allclose(np.cov(replicas.T), np.cov(x.T), atol=0.005)


@pytest.mark.parametrize("explicit", [False, True])
def test_the_numpyro_model_draws_rows_of_the_recorded_spread(explicit):
    x = coarse(1000)
    fit = ppmix.fit(x, n_components=1)
    with jax.enable_x64(True):
        at = {name: v[None] for name, v in fit.declaration.guide.values().items()}
        draw = jax.jit(lambda key: Predictive(fit.model, at)(key, explicit=explicit)["x"])
        rows = np.concatenate([draw(jax.random.PRNGKey(seed))[0] for seed in range(20)])
    np.testing.assert_allclose(np.cov(rows.T), np.cov(x.T), atol=0.008)


def test_a_rare_flag_has_its_own_variance_and_slope_but_no_spike(rng, tmp_path):
    flag = (rng.random(3000) < 0.03).astype(float)
    x = np.column_stack([flag, flag + rng.standard_normal(3000)])
    ppmix.fit(x, dnw(kinds="numeric"), n_components=1).save(tmp_path / "fit")
    fit = ppmix.load(tmp_path / "fit")
    assert fit.covariances[0, 0, 0] == pytest.approx(flag.var(), rel=0.02)
    assert fit.sample(50_000, 0)[:, 0].var() == pytest.approx(flag.var(), rel=0.04)
    flagged = x[flag == 1, 1].mean()
    assert fit.impute([[1, np.nan]])[0, 1] == pytest.approx(flagged, rel=0.06)
    assert fit.condition({0: 1}).means[0, 0] == pytest.approx(flagged, rel=0.06)
    assert fit.score_samples([[0, np.nan]])[0] <= 0
    assert fit.condition({1: 0.0}).score_samples([0.0])[0] <= 0


@pytest.mark.parametrize("model", [dnw(mean=3), dnw(scatter=0.01, resolution=1)], ids=str)
def test_a_given_prior_makes_no_spikes(model):
    assert ppmix.fit(blobs(600, [[0, 0], [6, 6]])[0].round(), model).n_components == 2


def test_spare_components_do_not_collapse_once_the_dither_is_gone():
    x = with_holes(blobs(600, [[0, 0], [6, 6]])[0].round(), 0.1)
    fit = ppmix.fit(x, dnw(scatter=0.01, dof=2, resolution=1), n_components=5)
    assert fit.score_samples(x[~np.isnan(x).all(1)]).max() < 0


@pytest.mark.parametrize("tied", [2, 5])
def test_partial_ties_give_a_student_t_no_absurd_tails(tied):
    x = blobs(800, [np.zeros(6)], df=4)[0]
    x[:160, :tied] = 0
    fit = ppmix.fit(x, student_t())
    assert fit.df.min() > 2.5 and np.mean(np.abs(fit.sample(50_000, 0)) > 100) < 2e-5


def test_cauchy_tails_are_still_found():
    fit = ppmix.fit(blobs(1000, [[0, 0]], df=1.2)[0], student_t(), n_components=1)
    assert fit.df[0] == pytest.approx(1.2, abs=0.2) and fit.resolution is None


def test_a_file_that_holds_dithered_estimates_keeps_the_intervals_that_go_with_them():
    fit = ppmix.load(Path(__file__).with_name("format_1") / "sticks.ppmix")
    as_saved = [[0.847242, 1.357685], [0.651013, 1.513822], [0.875363, 1.58881]]
    np.testing.assert_allclose(fit.intervals().sds[:, 0], as_saved, atol=1e-5)


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_cells_that_one_cluster_lacks_make_no_spikes_in_another(covariance, rng):
    x = np.r_[rng.normal(0, 0.7, (2000, 2)), rng.normal(9, 0.7, (2000, 2))].round()
    x[:1600, 1] = np.nan
    fit = ppmix.fit(x, dnw(covariance=covariance))
    recorded = np.nanvar(x.reshape(2, -1, 2), axis=1)
    np.testing.assert_allclose(fit.variances, recorded, rtol=0.08)
    np.testing.assert_allclose(fit.resolution, 1)
