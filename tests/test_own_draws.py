"""Draws, intervals and the export of models that the user wrote, and of other families."""

import pickle

import arviz as az
import jax.numpy as jnp
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from scipy import stats
from scipy.special import logsumexp
from support import blobs

import ppmix
from ppmix import models
from ppmix._posterior import sampling
from ppmix._posterior.alignment import aligned
from ppmix._posterior.draws import SiteDraws
from ppmix._posterior.importance import khat_limit
from ppmix._posterior.strata import by_component
from ppmix._posterior.traced import Traced
from ppmix.data.rows import Rows

matplotlib.use("agg")
IS_OLD = az.__version__.startswith("0.")
GALAXIES = np.asarray(ppmix.datasets.galaxies()).ravel() / 1000
X, Z = blobs(150)


def each(name, prior, k):
    return numpyro.sample(name, prior.expand([k]).to_event(1))


def observe(x, k, components, concentration=1.0):
    weights = numpyro.sample("w", dist.Dirichlet(np.ones(k) * concentration))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


def half_normal(x, k):
    means = each("mu", dist.Normal(20, 10), k)
    numpyro.deterministic("reach", means.max() - means.min())
    observe(x, k, dist.Normal(means, each("sigma", dist.HalfNormal(3), k)))


def elpd(data):
    found = az.loo(data)
    return found.elpd_loo if IS_OLD else found.elpd


@pytest.fixture(scope="module")
def galaxies():
    fit = ppmix.fit(GALAXIES, half_normal, n_components=3)
    return fit, fit.to_arviz(GALAXIES)


@pytest.mark.filterwarnings("ignore:Estimated shape")
def test_draws_that_fail_k_hat_give_way_to_nuts(galaxies):
    fit, data = galaxies
    assert data.posterior.attrs["method"] == "nuts" and data.posterior.attrs["khat"] > 0.7
    assert (data.posterior.sizes["chain"], data.posterior.sizes["draw"]) == (1, 1000)
    assert elpd(data) == pytest.approx(-212.5, abs=1.5)
    found = fit.diagnose(GALAXIES, 1000)
    assert found.ok and found.posterior == "nuts" and found.khat == data.posterior.attrs["khat"]


def test_the_limit_of_k_hat_depends_on_the_draws():
    assert [khat_limit(n) for n in (100, 1000, 4000)] == pytest.approx([1 / 2, 2 / 3, 0.7])


def test_the_export_has_the_sites_and_their_log_priors(galaxies):
    posterior, log_prior = galaxies[1].posterior, galaxies[1].log_prior
    mu, sigma = posterior["mu"].values[0], posterior["sigma"].values[0]
    np.testing.assert_allclose(posterior["reach"].values[0], np.ptp(mu, axis=1))
    np.testing.assert_allclose(posterior["means"].values[0, :, :, 0], mu)
    np.testing.assert_allclose(log_prior["mu"].values[0], stats.norm(20, 10).logpdf(mu).sum(1))
    expected = stats.halfnorm(0, 3).logpdf(sigma).sum(1)
    np.testing.assert_allclose(log_prior["sigma"].values[0], expected)
    if IS_OLD:
        assert posterior["mu"].dims[2:] == ("component",)
    else:
        assert len(az.psense_summary(galaxies[1], var_names=["mu"])) == 3


def test_switched_labels_are_undone_only_where_the_model_treats_components_alike(galaxies):
    fit = galaxies[0]
    sites = {name: values[None] for name, values in fit.parameters.items()}
    switched = SiteDraws({name: values[:, [2, 0, 1]] for name, values in sites.items()})
    with sampling.compiled(fit) as model:
        np.testing.assert_equal(aligned(switched, fit, model, Rows(GALAXIES[:, None])).sites, sites)

    unlike = ppmix.fit(X, models.dnw(concentration=[1.0, 2.0, 3.0]), n_components=3)
    switched = SiteDraws({name: v[None, [2, 0, 1]] for name, v in unlike.parameters.items()})
    with sampling.compiled(unlike) as model:
        np.testing.assert_equal(aligned(switched, unlike, model, Rows(X)).sites, switched.sites)


def scoped_conjugate(x, k):
    spread = float(jnp.std(x))
    with handlers.scope(prefix="a"):
        variances = each("means", dist.InverseGamma(2.0, 2.0), k)
    weights = each("weights", dist.Normal(0.0, spread * variances**0.5), k)
    numpyro.deterministic("component", weights**2)
    observe(x, k, dist.Normal(weights, variances**0.5))


def test_site_names_that_clash_or_are_scoped_survive_a_file(tmp_path):
    x = blobs(200, [[0], [9]])[0][:, 0]
    fit = ppmix.fit(x, scoped_conjugate, n_components=2)
    data = fit.to_arviz(x, 4000)
    data.to_netcdf(str(tmp_path / "fit.nc"))
    back = az.from_netcdf(str(tmp_path / "fit.nc")).posterior
    assert back.attrs["method"] == "linear_response"
    np.testing.assert_allclose(back["weights"], back["means"].values[..., 0])
    np.testing.assert_allclose(back["mixture_weights"], back["w"])
    np.testing.assert_allclose(back["a.means"], back["covariances"].values[..., 0, 0])
    np.testing.assert_allclose(back["component_"], back["weights"] ** 2)
    np.testing.assert_allclose(back["a.means"].values[0].mean(0), fit.parameters["a/means"], 0.008)


def gamma_poisson(x, k):
    weights = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
    rates = each("rate", dist.Gamma(2.0, 0.1), k)
    numpyro.deterministic("excess", x[:, None] - rates)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        numpyro.sample("y", dist.Poisson(numpyro.deterministic("own_rate", rates[z])), obs=x)


@pytest.fixture(scope="module")
def counts():
    z = np.arange(120) % 2
    x = np.random.default_rng(0).poisson(np.array([2, 60])[z])
    return ppmix.fit(x, gamma_poisson, n_components=2, init=z), x, z


def test_intervals_of_another_likelihood_are_the_exact_ones_and_are_saved(counts, tmp_path):
    fit, x, z = counts
    exact = stats.gamma(2 + np.bincount(z, x), scale=1 / 60.1)
    ends = fit.intervals(0.8)
    gaps = ends.parameters["rate"].T - exact.ppf([[0.1], [0.9]])
    assert (np.abs(gaps) < 0.12 * exact.std()).all()
    assert (np.abs(fit.parameters["rate"] - exact.mean()) < 0.1 * exact.std()).all()
    np.testing.assert_allclose(ends.means[:, 0], ends.parameters["rate"])
    assert "rate" in fit.summary() and "90% interval" in fit.summary()

    fit.save(tmp_path / "fit")
    for copy in (ppmix.load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_equal(copy.intervals(0.8).parameters, ends.parameters)
    assert ppmix.load(tmp_path / "fit").declaration.kept_rows is None


def test_rows_are_scored_by_the_models_own_likelihood(counts):
    fit, x, _ = counts
    data = fit.to_arviz(x, 30)
    w, rate = (data.posterior[name].values[0, :, None] for name in ("w", "rate"))
    expected = logsumexp(np.log(w) + stats.poisson.logpmf(x[:, None], rate), axis=2)
    np.testing.assert_allclose(data.log_likelihood["x"].values[0], expected)
    np.testing.assert_allclose(data.posterior["excess"].values[0], x[:, None] - rate)
    assert not {"z", "own_rate"} & set(data.posterior.data_vars)
    entry = ppmix.compare([fit], x).entries[0]
    assert entry.loo == pytest.approx(elpd(fit.to_arviz(x)), abs=0.5)


@pytest.mark.parametrize("weighting", ["counts", None])
def test_loo_of_counted_rows_is_that_of_repeated_ones(weighting):
    weight = 1 + np.arange(150) % 3
    repeated = X.repeat(weight, 0)
    one = ppmix.fit(X, n_components=3, sample_weight=weight, weighting=weighting)
    other = ppmix.fit(repeated, n_components=3, weighting=weighting)
    assert elpd(one.to_arviz(X)) == pytest.approx(elpd(other.to_arviz(repeated)), abs=0.3)


def test_the_documented_predictive_plot_has_a_panel_for_each_column():
    frame = pd.DataFrame(X * [1000, 1], columns=["grams", "mm"])
    data = ppmix.fit(frame, n_components=3).to_arviz(frame, 20, posterior_predictive=True)
    if IS_OLD:
        az.plot_ppc(data, flatten=["row"], num_pp_samples=3)
    else:
        az.plot_ppc_dist(data, cols=["column"], num_samples=3)
    widths = [np.ptp(axes.get_xlim()) for axes in plt.gcf().axes if axes.lines]
    plt.close("all")
    assert len(widths) == 2 and widths[0] > 100 * widths[1]


def test_a_rare_component_is_in_the_sample_that_stands_for_many_rows():
    x = np.r_[blobs(20_000, [[0]])[0], blobs(12, [[40]])[0]]
    fit = ppmix.fit(x, n_components=2, init=[[0], [40]])
    sample = by_component(Rows(x), fit.declaration.guide, 500)
    is_rare = sample.x[:, 0] > 20
    assert len(sample) < 500 and is_rare.sum() == 12
    np.testing.assert_allclose(np.bincount(is_rare, sample.weights), [20_000, 12])


def test_functions_share_a_program_only_if_they_differ_in_arrays_alone():
    def traced(array, number):
        return Traced.of(lambda _, x: (x * array).sum() + number, None, np.ones(3))

    one, other, third = (
        traced(np.ones(3), 1.0),
        traced(np.arange(3.0), 1.0),
        traced(np.ones(3), 2.0),
    )
    assert one.program == other.program != third.program
    assert [each.at(np.full(3, 2.0)) for each in (one, third)] == [7, 8]
    assert other.at(np.array([5.0, 0, 1])) == 3


def test_a_comparison_shows_each_fits_notes():
    x = np.column_stack([X, np.ones(150)])
    fits = {"capped": ppmix.fit(x, max_components=2), "free": ppmix.fit(x)}
    shown = repr(ppmix.compare(fits))
    assert "capped: K is at max_components=2" in shown
    assert shown.count("Set aside column 2") == 1 and "Every fit: Set aside" in shown


def test_fits_with_and_without_groups_are_compared_on_the_same_rows():
    groups = np.where(np.arange(150) % 10, Z, 0)
    fits = {"plain": ppmix.fit(X, n_components=3), "by group": ppmix.fit(X, groups=groups)}
    new, z = blobs(90, seed=1)
    table = ppmix.compare(fits, held_out=new, groups=z)
    assert table.by == "log_evidence" and table.best_name == "by group"
    assert table.entries[0].held_out == pytest.approx(
        table.best.score_samples(new, groups=z).mean()
    )
    with pytest.raises(ValueError, match="had groups: pass them too"):
        ppmix.compare(fits, X)
    with pytest.raises(ValueError, match="None of the fits was made with errors="):
        ppmix.compare(fits, held_out=new, errors=np.ones((90, 2)))


def test_a_regression_is_exported_with_its_covariates_names():
    covariates = pd.DataFrame({"dose": X[:, 0]})
    y = np.where(Z == 0, 2, -2) * X[:, 0] + X[:, 1]
    fit = ppmix.fit(y, n_components=2, covariates=covariates)
    posterior = fit.to_arviz(y, 200, "linear_response", covariates=covariates).posterior
    slopes = posterior["coefficients"].sel(covariate="dose").values[0, :, :, 0]
    np.testing.assert_allclose(slopes.mean(0), fit.parameters["coefficients"].ravel(), atol=0.05)
    assert posterior["precisions"].dims[3:] == ("column", "column_bis")


def test_a_probability_is_not_compared_with_a_density():
    x = np.column_stack([X[:, 0], Z % 2])

    def fitted(**options):
        return ppmix.fit(x, models.dnw(**options), n_components=2)

    numeric = {"kinds": {1: "numeric"}}
    with pytest.raises(ValueError, match="column 1 probabilities and 1 densities"):
        ppmix.compare([fitted(), fitted(**numeric, resolution=None)])
    assert ppmix.compare([fitted(), fitted(**numeric, resolution=[0, 1])]).best_name == 0


def test_select_tries_only_the_candidates_that_differ_in_the_numeric_columns():
    frame = pd.DataFrame({name: np.array(list("pqr"))[Z] for name in "abcd"})
    assert len(ppmix.select(frame, noise=False, n_components=3)) == 1
    table = ppmix.select(frame.assign(e=X[:, 0]), family="gaussian", noise=False, n_components=3)
    assert sorted(table) == ["gaussian full", "gaussian tied"]
