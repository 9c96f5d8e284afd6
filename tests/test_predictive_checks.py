"""Distribution functions, quantiles, multiple imputation and the intervals of proportions."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from support import blobs

import ppmix
from ppmix import models

X, Z = blobs(300)
MODELS = {
    "full": models.dnw(),
    "diag": models.dnw(covariance="diag"),
    "factor": models.dnw(covariance="factor"),
    "tails and noise": models.student_t(4, noise=True),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_cdf_integrates_the_marginal_density(name):
    fit = ppmix.fit(X, MODELS[name], n_components=3)
    grid = np.linspace(-9, 25, 4001)
    density = np.exp(fit.score_samples(np.column_stack([np.full(len(grid), np.nan), grid])))
    cdf = fit.cdf(np.column_stack([grid, grid]))[:, 1]
    assert np.allclose(
        cdf - cdf[0], integrate.cumulative_simpson(density, x=grid, initial=0), atol=2e-5
    )
    q = np.array([1e-9, 0.3, 0.999])
    assert np.allclose(fit.cdf(fit.quantile(q)), q[:, None], rtol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_columns_that_were_set_aside_have_quantiles(name):
    fit = ppmix.fit(np.column_stack([X, X[:, 0] - 2 * X[:, 1], np.full(300, 7.0)]), MODELS[name])
    q = [0.1, 0.5, 0.95]
    found = fit.quantile(q)
    assert np.allclose((fit.sample(40_000, 1)[:, None, :3] <= found[:, :3]).mean(0).T, q, atol=0.01)
    assert (found[:, 3] == 7).all()


def test_quantiles_of_a_conditional_density_and_at_the_ends():
    fit = ppmix.fit(X, n_components=3)
    given = fit.condition({0: 1.0})
    assert abs((given.sample(40_000, 0) <= given.quantile(0.2)).mean() - 0.2) < 0.01
    assert fit.quantile([0, 1]).tolist() == [[-np.inf] * 2, [np.inf] * 2]
    assert np.allclose(fit.cdf([[np.nan, np.inf]]), [[np.nan, 1]], equal_nan=True)


@pytest.mark.parametrize("q", [-0.1, [0.5, 50], np.nan, [[0.5]]])
def test_a_quantile_needs_a_probability(q):
    with pytest.raises(ValueError, match="q must be"):
        ppmix.fit(X, n_components=1).quantile(q)


def test_text_has_no_quantiles():
    frame = pd.DataFrame({"size": X[:, 0], "colour": np.array(["red", "green", "blue"])[Z]})
    fit = ppmix.fit(frame, n_components=3)
    with pytest.raises(ValueError, match=r"'colour' is text.*columns=\['size'\]"):
        fit.quantile([0.5])
    assert abs(fit.quantile([0.2], columns=["size"]).item() - np.quantile(X[:, 0], 0.2)) < 0.3


@pytest.mark.parametrize("name", MODELS)
def test_imputations_follow_the_conditional_density(name):
    rng = np.random.default_rng(0)
    x = blobs(3000)[0] @ [[1, 0.8], [0, 1]]
    fit = ppmix.fit(x, MODELS[name], n_components=3)
    for value in (0.5, -3.5):
        rows = np.tile([value, np.nan], (1000, 1))
        filled = fit.impute(rows, draws=4, seed=rng)
        assert filled.shape == (4, 1000, 2) and (filled[..., 0] == value).all()
        uniform = fit.condition({0: value}).cdf(filled[..., 1].ravel())
        assert stats.kstest(uniform.ravel(), "uniform").statistic < 0.04


def test_imputed_frames_keep_their_form_and_their_seed():
    frame = pd.DataFrame(X, columns=["u", "v"], index=np.arange(300)[::-1]).assign(note="kept")
    frame.loc[:20, "v"] = np.nan
    fit = ppmix.fit(frame[["u", "v"]].iloc[::-1], n_components=3)
    one, other = fit.impute(frame, draws=2, seed=3)
    assert one.where(frame.notna()).equals(frame) and one.notna().all().all()
    assert not one.equals(other) and one.equals(fit.impute(frame, draws=2, seed=3)[0])
    with pytest.raises(ValueError, match="draws must be at least 1"):
        fit.impute(frame, draws=0)


def test_proportions_of_distant_components_have_beta_intervals():
    x, z = blobs(200, [[0, 0], [40, 0]])
    batch = np.vstack([x[z == 0][:8], x[z == 1][:32]])
    found = ppmix.fit(x, n_components=2).proportions(batch, level=0.9)
    assert np.allclose(found[0], stats.beta(9, 33).ppf([0.05, 0.95]), atol=0.003)


def test_imputations_differ_by_the_uncertainty_of_the_fit():
    """Rubin's rules need the copies' means to vary as the posterior of the mean does."""
    x = np.random.default_rng(0).standard_normal((2000, 2))
    x[100:, 1] = np.nan
    means = ppmix.fit(x, n_components=1).impute(x, draws=150, seed=0)[..., 1].mean(1)
    assert 0.75 < means.std() / (np.nanstd(x[:, 1]) * np.sqrt(1 / 100 - 1 / 2000)) < 1.3


def test_intervals_of_proportions_include_the_doubt_about_the_components():
    rng = np.random.default_rng(0)
    z = rng.integers(2, size=60)
    fit = ppmix.fit(2 * z + rng.standard_normal(60), labels=z, n_components=2)
    batch = 2 * (rng.random(5000) < 0.7) + rng.standard_normal(5000)
    refitted = []
    for _ in range(30):
        other = ppmix.fit(2 * z + rng.standard_normal(60), labels=z, init=fit, n_components=2)
        refitted.append(other.proportions(batch)[1])
    width = np.ptp(fit.proportions(batch, level=0.9)[1])
    assert 0.6 < width / (3.29 * np.std(refitted)) < 1.6


def test_a_table_with_every_extra_is_completed_and_ranked():
    rng = np.random.default_rng(0)
    z, t = rng.integers(2, size=400), rng.standard_normal(400)
    errors = rng.uniform(0.1, 0.6, (400, 2))
    amounts = (6 * z + t)[:, None] + rng.normal(0, np.hypot(0.5, errors))
    frame = pd.DataFrame(amounts, columns=["u", "v"]).assign(kind=np.array(["a", "b"])[z])
    extras = {"covariates": t, "errors": errors, "groups": rng.integers(3, size=400)}
    fit = ppmix.fit(frame, models.dnw(noise=True), n_components=2, **extras)
    for uniform in fit.cdf(frame, ["u", "v"], **extras).T:
        assert stats.kstest(uniform, "uniform").statistic < 0.07
    gaps = frame.assign(v=np.nan, kind=frame.kind.where(t > 0))
    filled = fit.impute(gaps, draws=2, seed=0, **extras)[0]
    assert (filled.kind == frame.kind).mean() > 0.97
    assert 0.4 < (filled.v - 6 * z - t).clip(-2, 2).std() < 0.7
    assert np.ptp(fit.proportions(frame, level=0.9, **extras), axis=1).max() < 0.12
