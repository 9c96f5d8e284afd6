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
