"""The export, through whichever ArviZ is installed."""

import subprocess
import sys

import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_t
from support import blobs, with_holes

import ppmix
from ppmix import models

matplotlib.use("agg")
IS_OLD = az.__version__.startswith("0.")
X, Z = blobs(150)
FRAME = pd.DataFrame(X, columns=["height", "a/b $c"])


@pytest.fixture(scope="module")
def fit():
    return ppmix.fit(FRAME, n_components=3)


@pytest.fixture(scope="module")
def exported(fit):
    return fit.to_arviz(FRAME, 400, prior_predictive=True, posterior_predictive=True)


def elpd(data):
    found = az.loo(data)
    return found.elpd_loo if IS_OLD else found.elpd


def test_arviz_imports_on_its_own_and_only_when_used():
    code = (
        "import sys, ppmix; ppmix.fit([1., 2, 4, 7]).summary(); "
        "assert not {'arviz', 'arviz_stats', 'xarray'} & set(sys.modules); import arviz"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)


def test_summary_names_components_and_columns(fit, exported):
    table = az.summary(exported, kind="stats", round_to="none")
    names = [name.replace(" ", "") for name in table.index]
    assert table["mean"].iloc[names.index("means[1,height]")] == pytest.approx(
        fit.means[1, 0], abs=0.03
    )
    assert exported.posterior["covariances"].dims[2:] == ("component", "column", "column_bis")
    np.testing.assert_array_equal(exported.observed_data["x"], X)


def test_independent_draws_get_no_r_hat(exported):
    assert exported.posterior.sizes["chain"] == 1
    assert az.summary(exported, var_names="weights")["r_hat"].astype(float).isna().all()


def test_loo_and_compare_agree_with_the_table(fit, exported):
    one = ppmix.fit(FRAME, n_components=1)
    ours = ppmix.compare({"three": fit, "one": one}, FRAME, draws=1000).to_frame()
    assert elpd(exported) == pytest.approx(ours.loc["three", "loo"], abs=1.5)
    assert list(az.compare({"one": one.to_arviz(FRAME), "three": exported}).index) == list(
        ours.index
    )


def test_predictive_checks_plot(exported):
    for group in ("posterior", "prior"):
        if IS_OLD:
            az.plot_ppc(exported, group=group, num_pp_samples=5)
        else:
            az.plot_ppc_dist(exported, group=f"{group}_predictive", num_samples=5)
        assert sum(len(axes.lines) for axes in plt.gcf().axes) >= 5
        plt.close("all")
    drawn = exported.posterior_predictive["x"].values
    np.testing.assert_allclose(drawn.mean((0, 1, 2)), X.mean(0), atol=0.15)
    np.testing.assert_allclose(drawn.std((0, 1, 2)), X.std(0), rtol=0.05)
    weights = exported.prior["weights"].values
    assert weights.std() > 3 * exported.posterior["weights"].values.std()


def test_netcdf_keeps_classes_weights_and_missing_cells(tmp_path):
    x, weight = with_holes(X, 0.1), np.arange(150) % 3
    labels = [["a", 1, (2, 3)][j] if i % 2 else None for i, j in enumerate(Z)]
    fit = ppmix.fit(x, models.student_t(noise=True), labels=labels, sample_weight=weight)
    data = fit.to_arviz(x, 50, posterior_predictive=True)
    data.to_netcdf(str(tmp_path / "fit.nc"))
    back = az.from_netcdf(str(tmp_path / "fit.nc"))
    assert set(back.posterior["component"].values) == {"a", "1", "(2, 3)"}
    assert set(back.posterior.data_vars) == {
        "weights",
        "means",
        "covariances",
        "df",
        "noise_weight",
    }
    np.testing.assert_array_equal(back.log_likelihood["x"], data.log_likelihood["x"])
    rows = back.observed_data["row"].values
    np.testing.assert_array_equal(back.observed_data["x"], x[rows])
    # Rows without a value have no weight, and the others have Kish's effective size.
    weight = weight * ~np.isnan(x).all(1)
    effective = weight * weight.sum() / (weight @ weight)
    np.testing.assert_allclose(back.constant_data["sample_weight"], effective[rows])
    assert weight[rows].all()


def test_pointwise_log_likelihood_is_scipys():
    x, weight = with_holes(X, 0.1)[:60], 1 + np.arange(60) % 2
    label = np.where(np.arange(60) < 20, Z[:60], np.nan)
    options = {"labels": label, "sample_weight": weight, "weighting": "counts"}
    fit = ppmix.fit(x, models.student_t(), n_components=3, **options)
    data = fit.to_arviz(x, 3)
    np.testing.assert_array_equal(np.bincount(data.log_likelihood["row"]), weight)
    weights, means, scales, df = (
        data.posterior[name].values[0, 2] for name in ("weights", "means", "covariances", "df")
    )
    for i, found in zip(data.log_likelihood["row"].values, data.log_likelihood["x"].values[0, 2]):
        seen = ~np.isnan(x[i])
        joint = np.log(weights) + [
            multivariate_t(means[k, seen], scales[k][seen][:, seen], df[k]).logpdf(x[i, seen])
            for k in range(3)
        ]
        assert found == pytest.approx(joint[Z[i]] if i < 20 else logsumexp(joint))


def test_columns_set_aside_are_reported():
    x = np.column_stack([X, X.sum(1), np.full(150, 7.0)])
    means = ppmix.fit(x, n_components=3).to_arviz(x, 20).posterior["means"].values
    np.testing.assert_allclose(means[..., 2], means[..., :2].sum(-1), atol=1e-6)
    np.testing.assert_allclose(means[..., 3], 7)


def test_four_chains_agree_on_old_faithful():
    x = ppmix.datasets.faithful()
    fit = ppmix.fit(x, n_components=2)
    chains, default = fit.to_arviz(x, posterior="nuts"), fit.to_arviz(x, 4000)
    assert chains.posterior.sizes["chain"] == 4 and not chains.sample_stats["diverging"].any()
    rhat = az.rhat(chains)
    for name in ("weights", "means", "covariances"):
        assert rhat[name].max() < 1.01
        sds = [data.posterior[name].values.std((0, 1)) for data in (default, chains)]
        np.testing.assert_allclose(*sds, rtol=0.1)
    assert elpd(chains) == pytest.approx(elpd(default), abs=1)
    assert fit.diagnose(x).khat < 0.7
    found = fit.diagnose(x, posterior="nuts")
    assert found.ok and found.khat is None and "R-hat" in repr(found)


def test_many_rows_get_no_pointwise_array_unasked():
    x, _ = blobs(8000)
    fit = ppmix.fit(x, init=[[0, 0], [8, 0], [4, 7]], n_components=3)
    with pytest.warns(UserWarning, match="left out"):
        assert not hasattr(fit.to_arviz(x, 3000), "log_likelihood")
    with pytest.raises(ValueError, match="fewer draws"):
        fit.to_arviz(x, 100_000, log_likelihood=True)


def test_a_seed_fixes_the_draws(fit):
    one, same, other = (fit.to_arviz(X, 5, seed=s).posterior["means"].values for s in (1, 1, 2))
    assert (one == same).all() and (one != other).all()
