"""The draws and the intervals, against closed forms, importance sampling and NUTS."""

import tracemalloc

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from scipy import stats
from support import blobs, with_holes
from threadpoolctl import threadpool_info, threadpool_limits

import ppmix
from ppmix import models
from ppmix._posterior import importance, sampling, strata
from ppmix._posterior.alignment import aligned
from ppmix._posterior.conjugate import Conjugate
from ppmix._posterior.draws import SiteDraws, log_likelihood
from ppmix._posterior.information import MissingInformation
from ppmix._posterior.pareto import smoothed
from ppmix._posterior.scatter import free_scatter
from ppmix._posterior.stretch import stretch
from ppmix._posterior.variables import fitted_variables
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows

NEAR = [[0, 0], [3.5, 1]]
X, Z = blobs(600, NEAR, seed=1)
X = X @ [[1, 0.5], [0, 1]]
HEAVY = blobs(600, NEAR, seed=1, df=5)[0]
NOISY = np.r_[X, np.random.default_rng(0).uniform(-8, 10, (60, 2))]
KINDS = {
    "full": (X, models.dnw(), {}),
    "full scatter": (X, models.dnw(learn="full"), {}),
    "tied": (X, models.dnw(covariance="tied"), {}),
    "diag": (X, models.dnw(covariance="diag"), {}),
    "spherical": (X, models.dnw(covariance="spherical"), {}),
    "sticks": (NOISY, models.dnw(weights="stick_breaking", noise=True), {}),
    "noise": (NOISY, models.dnw(noise=True), {}),
    "rounded": (X.round(), models.dnw(), {}),
    "holes": (with_holes(X, 0.3), models.dnw(), {}),
    "labels": (X, models.dnw(), {"labels": np.where(np.arange(600) < 200, Z, np.nan)}),
    "weights": (X, models.dnw(), {"sample_weight": np.arange(600) % 3}),
    "fixed df": (HEAVY, models.student_t(5), {}),
    "student-t": (with_holes(HEAVY), models.student_t(covariance="diag"), {}),
    "jeffreys": (X, models.jeffreys(), {}),
    "map": (X, models.dnw(), {"objective": "map"}),
    "byy": (X, models.dnw(), {"objective": "byy"}),
}


def weighted(fit, x, how="linear_response", n=3000):
    """The draws as `to_arviz` names them, and their normalised importance weights."""
    rows = sampling.fitted_rows(fit, x)
    draws, log_weights = importance.weighted_draws(fit, rows, how, n, np.random.default_rng(0))
    return draws.sites | fitted_variables(fit, draws, rows), np.exp(smoothed(log_weights)[0])


def sd(values, weights=None):
    centred = values - np.average(values, 0, weights)
    return np.sqrt(np.average(centred**2, 0, weights))


@pytest.mark.parametrize("kind", KINDS)
def test_corrected_draws_need_no_reweighting_and_match_the_intervals(kind):
    x, model, options = KINDS[kind]
    fit = ppmix.fit(x, model, n_components=2, **options)
    draws, weights = weighted(fit, x)
    assert 1 / (weights @ weights) / len(weights) > (0.3 if kind == "student-t" else 0.85)
    draws["sds"] = np.sqrt(draws["covariances"].diagonal(axis1=2, axis2=3))
    for name in ("weights", "means", "sds"):
        np.testing.assert_allclose(sd(draws[name]), sd(draws[name], weights), rtol=0.1)
        width = np.diff(getattr(fit.intervals(), name))[..., 0]
        np.testing.assert_allclose(width, 3.29 * sd(draws[name]), rtol=0.15)


def test_linear_response_and_laplace_agree_with_nuts_where_mean_field_does_not():
    x = blobs(1000, [[0], [3.5]], seed=2)[0]
    fit = ppmix.fit(x, n_components=2)
    rows, rng = sampling.fitted_rows(fit, x), np.random.default_rng(0)
    exact = fitted_variables(fit, sampling.nuts_draws(fit, rows, 1500, 2, rng)[0], rows)
    for name, values in exact.items():
        for how in ("linear_response", "laplace"):
            np.testing.assert_allclose(sd(weighted(fit, x, how)[0][name]), sd(values), rtol=0.15)
        assert (sd(weighted(fit, x, "mean_field")[0][name]) < 0.88 * sd(values)).all()


@pytest.mark.parametrize("kind", ["sticks", "student-t"])
def test_the_density_ratio_averages_to_the_guides_kl(kind):
    x, model, _ = KINDS[kind]
    fit = ppmix.fit(x, model, n_components=2)
    rows, guide, rng = sampling.fitted_rows(fit, x), fit.declaration.guide, np.random.default_rng(0)
    ours = sampling.independent_draws(fit, rows, "mean_field", 20_000, rng, hold_scatter=True)
    assert ours.log_ratio.mean() == pytest.approx(-guide.penalty(), abs=0.1)


def test_one_gaussian_under_a_given_prior_is_exact():
    x = X[:12]
    fit = ppmix.fit(x, models.dnw(mean=0, mean_precision=0.5, dof=4, scatter=2), n_components=1)
    mean = x.sum(0) / 12.5
    scatter = 2 + (x**2).sum(0) - 12.5 * mean**2
    found, ends = fit.intervals(0.8), np.array([[0.1], [0.9]])
    exact = stats.t(15, mean, np.sqrt(scatter / 15 / 12.5)).ppf(ends)
    np.testing.assert_allclose(found.means[0].T, exact)
    np.testing.assert_allclose(
        found.sds[0].T ** 2, stats.invgamma(7.5, scale=scatter / 2).ppf(ends)
    )
    assert fit.diagnose(x).khat == 0


def test_a_learned_scatter_does_not_narrow_one_gaussians_intervals():
    x = blobs(100, [[0, 0]], seed=3)[0] @ [[1, 0.15], [0, 1]]
    fit = ppmix.fit(x, n_components=1)
    sample = np.cov(x.T)
    wishart_sd = np.sqrt((sample**2 + np.outer(sample.diagonal(), sample.diagonal())) / 100)
    draws = weighted(fit, x)[0]["covariances"][:, 0]
    np.testing.assert_allclose(sd(draws), wishart_sd, rtol=0.12)
    np.testing.assert_allclose(draws.mean(0), sample, atol=0.04)
    assert (sd(weighted(fit, x, "mean_field")[0]["covariances"][:, 0]) < 0.85 * wishart_sd).all()


def test_a_learned_dof_does_not_pool_two_widths_in_the_intervals():
    """Clusters far apart have the intervals of their own rows alone: the chi-square's."""
    x, z = blobs(200, [[0], [40]], seed=2)
    x[z == 0] *= 1.3
    fit = ppmix.fit(x, n_components=2)
    sds = np.array([x[z == j].std(ddof=1) for j in range(2)])
    assert fit.covariances[0] / fit.covariances[1] < 0.9 * (sds[0] / sds[1]) ** 2
    alone = sds[:, None] * np.sqrt(99 / stats.chi2(99).ppf([0.95, 0.05]))
    np.testing.assert_allclose(fit.intervals(0.9).sds[:, 0], alone, rtol=0.025)
    for how in ("linear_response", "laplace"):
        drawn = np.sqrt(weighted(fit, x, how)[0]["covariances"][:, :, 0, 0])
        np.testing.assert_allclose(np.quantile(drawn, [0.05, 0.95], axis=0).T, alone, rtol=0.03)


def test_coordinates_beyond_the_coupled_ones_are_still_corrected():
    fit = ppmix.fit(with_holes(X, 0.4), n_components=1)
    guide = fit.declaration.guide
    q, rows = Conjugate.of(guide, fit.counts, fit.data.total), Rows(with_holes(X, 0.4))
    information = MissingInformation(
        q, guide.components(), rows.without_empty(), free_scatter(guide)
    )
    whole, part = (np.linalg.norm(stretch(information, c)(np.eye(6)), axis=0) for c in (6, 2))
    assert (whole[1:] > 1.05).all()
    np.testing.assert_allclose(part, whole, rtol=0.1)


def test_the_likelihood_of_many_draws_at_once_is_that_of_each():
    x, model, _ = KINDS["noise"]
    fit = ppmix.fit(x, model, n_components=2)
    rows, seen = sampling.fitted_rows(fit, x), fit.declaration.guide.observation
    draws = sampling.independent_draws(fit, rows, "mean_field", 150, np.random.default_rng(0))
    each = [DataPass(rows, seen)(draws.components(s)).value for s in range(150)]
    np.testing.assert_allclose(log_likelihood(draws, rows, ppmix.guides.Guide((), seen)), each)


@pytest.mark.parametrize("n", [100, 400, 4000])
def test_pareto_smoothing_is_arvizs(n):
    log_weights = np.random.default_rng(n).standard_t(5, (4, n)) * [[0.01], [0.3], [1], [3]]
    ours, khats = smoothed(log_weights)
    for row, found, khat in zip(log_weights, ours, khats):
        expected, expected_khat = array_stats.psislw(-row)
        np.testing.assert_allclose(found, expected)
        assert khat == pytest.approx(expected_khat)


def test_equal_weights_have_no_tail_and_a_lone_weight_has_no_finite_one():
    log_weights = np.zeros((2, 500))
    log_weights[1, 1:] = -1e300
    found, khats = smoothed(log_weights)
    assert khats.tolist() == [0, np.inf]
    np.testing.assert_allclose(np.exp(found), [np.full(500, 1 / 500), np.eye(500)[0]])


def test_equal_rows_are_scored_once_with_the_same_result(monkeypatch):
    x = (X / 2).round()
    fit = ppmix.fit(x, n_components=2, labels=np.where(np.arange(600) % 2, Z, np.nan))
    assert len(strata.without_repeats(sampling.fitted_rows(fit, x))) <= 128

    def figures():
        entry = ppmix.compare([fit], x, draws=400).entries[0]
        return entry.loo, entry.loo_se, entry.loo_khat, entry.sampled_evidence

    merged = figures()
    monkeypatch.setattr(strata, "_MOST_SORTED", 0)
    np.testing.assert_allclose(merged, figures(), rtol=1e-6)


def test_diagnose_holds_a_few_draws_at_a_time(monkeypatch):
    x = np.random.default_rng(0).standard_normal((100, 20))
    fit = ppmix.fit(x, models.dnw(), n_components=1)
    monkeypatch.setattr(sampling, "_BATCH_ENTRIES", 20_000)
    tracemalloc.start()
    fit.diagnose(x, 4000, "mean_field")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * fit.covariances.nbytes / 2


def test_work_on_a_fit_runs_on_one_blas_thread(monkeypatch):
    fit = ppmix.fit(X, n_components=2)
    each_row, seen = DataPass.each_row, set()

    def watched(*arguments, **options):
        seen.update(lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas")
        return each_row(*arguments, **options)

    monkeypatch.setattr(DataPass, "each_row", watched)
    with threadpool_limits(2, "blas"):
        fit.intervals()
        fit.to_arviz(X, 100, "linear_response")
        fit.diagnose(X, 100, "linear_response")
        fit.proportions(X)
        ppmix.compare([fit], X, draws=100)
    assert seen == {1 for lib in threadpool_info() if lib["user_api"] == "blas"}


def hierarchical(x, k):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(k)))
    spread = numpyro.sample("spread", dist.HalfNormal(5.0))
    with numpyro.plate("components", k):
        mu = numpyro.sample("mu", dist.Normal(0.0, spread))
        sigma = numpyro.sample("sigma", dist.LogNormal(0.0, 1.0))
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(mu, sigma))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", mixture, obs=x)


def test_a_prior_with_no_closed_form_gets_laplace_and_its_own_sites():
    x = blobs(500, [[-2], [2]], seed=4)[0][:, 0]
    fit = ppmix.fit(x, hierarchical, n_components=2)
    found = fit.diagnose(x)
    assert found.posterior == "laplace" and found.efficiency > 0.6
    draws, _ = weighted(fit, x, "laplace", 4000)
    np.testing.assert_allclose(draws["mu"], draws["means"][..., 0])
    width = np.ptp(fit.intervals().parameters["mu"], axis=1)
    np.testing.assert_allclose(width, 3.29 * sd(draws["mu"]), rtol=0.1)
    assert 0 < ppmix.compare([fit], x).entries[0].sampled_evidence - fit.log_evidence < 1.5
    with pytest.raises(ValueError, match="conjugate"):
        fit.diagnose(x, posterior="linear_response")

    rows, rng = sampling.fitted_rows(fit, x), np.random.default_rng(0)
    raw = sampling.independent_draws(fit, rows, "mean_field", 200, rng)
    assert (sd(raw.means) < sd(draws["means"])).all()
    flip = np.where(np.arange(200)[:, None] % 2, [1, 0], [0, 1])

    def switched(values):
        return values[np.arange(200)[:, None], flip] if values.shape[1:2] == (2,) else values

    sites = {name: switched(values) for name, values in raw.sites.items()}
    with sampling.compiled(fit) as model:
        back = aligned(SiteDraws(sites), fit, model, rows)
    np.testing.assert_equal(back.sites, raw.sites)


def test_diagnose_flags_the_mean_field_guide_and_says_what_to_do():
    x = blobs(1000, [[0], [2.4]], seed=5)[0]
    fit = ppmix.fit(x, n_components=2)
    raw, default = fit.diagnose(x, posterior="mean_field"), fit.diagnose(x)
    assert raw.khat > 0.7 and not raw.ok and "too narrow" in raw.verdict
    assert default.efficiency > 3 * raw.efficiency
    assert default.max_overlap == pytest.approx(0.16, abs=0.05)
    assert "predict_proba" in repr(default) and "R-hat" not in repr(default)
    with pytest.warns(ppmix.ConvergenceWarning):
        stopped = ppmix.fit(x, init=[[0.0], [0.5]], n_components=2, max_iter=2).diagnose(x)
    assert not stopped.ok and "max_iter" in stopped.advice[0]


def test_other_rows_are_noticed():
    fit = ppmix.fit(X, n_components=2)
    labelled = ppmix.fit(X, n_components=2, **KINDS["labels"][2])
    nudged = X.copy()
    nudged[17, 1] += 1e-9
    for one, wrong in [(fit, X[1:]), (fit, nudged), (fit, X[:, ::-1]), (labelled, X[::-1])]:
        for call in (one.diagnose, one.to_arviz):
            with pytest.raises(ValueError, match="not the fitted rows"):
                call(wrong)
    holes = with_holes(X, 0.3)
    assert ppmix.fit(holes, n_components=2).diagnose(holes[::-1]).ok


def test_bad_requests_name_the_remedy():
    fit, point = ppmix.fit(X, n_components=2), ppmix.fit(X, models.flat(), n_components=2)
    for call, message in [
        (lambda: fit.to_arviz(X, posterior="gibbs"), "one of"),
        (lambda: fit.to_arviz(X, draws=0), "at least 1"),
        (lambda: fit.to_arviz(X, draws=10**9, log_likelihood=False), "or fewer"),
        (lambda: fit.diagnose(X, draws=10), "at least 100"),
        (lambda: fit.summary(90), "between 0 and 1"),
        (lambda: point.to_arviz(X, posterior="mean_field"), "no spread"),
        (lambda: point.to_arviz(X, prior=True), "improper"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_summary_shows_the_intervals_and_a_saved_fit_gives_the_same(tmp_path):
    x, model, _ = KINDS["student-t"]
    fit = ppmix.fit(x, model, n_components=2)
    line = next(line for line in fit.summary(0.5).splitlines() if " weight " in line).split()
    assert "50% interval" in fit.summary(0.5)
    np.testing.assert_allclose(
        [float(line[-3]), float(line[-1])], fit.intervals(0.5).weights[0], atol=1e-3
    )
    fit.save(tmp_path / "fit")
    loaded = ppmix.load(tmp_path / "fit")
    assert loaded.summary() == fit.summary()
    assert loaded.diagnose(x, 200).khat == fit.diagnose(x, 200).khat


@pytest.mark.parametrize("covariance", ["full", "diag"])
@pytest.mark.parametrize("n_observed", [0, 3, 40])
def test_a_column_is_known_only_from_the_rows_that_observe_it(covariance, n_observed):
    """With the covariance as good as given, a mean's variance is 1 / (prior rows + its cells)."""
    x, z = blobs(900)
    x[np.flatnonzero(z == 0)[n_observed:], 1] = np.nan
    model = models.dnw(mean_precision=0.05, dof=1e4, scatter=1e4, covariance=covariance)
    fit = ppmix.fit(x, model, labels=z)
    exact = (0.05 + np.array([n_observed, 300, 300])) ** -0.5
    np.testing.assert_allclose(np.ptp(fit.intervals().means[:, 1], axis=1), 3.29 * exact, rtol=0.1)
    np.testing.assert_allclose(sd(weighted(fit, x)[0]["means"][:, :, 1]), exact, rtol=0.1)


def test_a_width_that_no_row_observed_is_the_priors():
    x, z = blobs(900)
    x[z == 0, 1] = np.nan
    fit = ppmix.fit(x, models.dnw(dof=8, scatter=8, covariance="diag"), labels=z)
    prior = np.sqrt(stats.invgamma(4, scale=4).ppf([0.05, 0.95]))
    np.testing.assert_allclose(fit.intervals().sds[0, 1], prior, rtol=0.1)
    drawn = np.sqrt(weighted(fit, x)[0]["covariances"][:, 0, 1, 1])
    assert np.ptp(np.log(np.quantile(drawn, [0.05, 0.95]))) > 0.85 * np.ptp(np.log(prior))


@pytest.mark.parametrize("objective", ["byy", "mml", "map"])
def test_every_objective_has_the_posteriors_intervals(objective, tmp_path):
    x, z = blobs(3000, [[0], [3]], seed=6)
    ppmix.fit(x, objective=objective, n_components=2, init=z).save(tmp_path / "fit")
    found, exact = ppmix.load(tmp_path / "fit"), ppmix.fit(x, n_components=2, init=z)
    for name in ("weights", "means", "sds"):
        ends = [getattr(fit.intervals(), name) for fit in (found, exact)]
        np.testing.assert_allclose(*ends, atol=0.01)
