"""Mixtures of linear regressions: `covariates=` with a built-in model."""

import jax
import numpy as np
import numpyro
import pytest
from numpyro.infer import Trace_ELBO
from quick_jit import average, quickly_jit
from scipy.special import multigammaln
from sklearn.metrics import adjusted_rand_score
from support import with_holes

import ppmix
from ppmix._sweep import slabs
from ppmix._sweep.data_pass import DataPass
from ppmix._sweep.programs import compiled_layout
from ppmix.data.rows import Rows
from ppmix.families.records import Holes
from ppmix.families.regression import expanded
from ppmix.models import dnw, flat, student_t


def lines(n, slopes, intercepts, sd, seed=0, weights=None):
    """One response on uniform covariates: the response, the covariates and each row's line."""
    rng = np.random.default_rng(seed)
    slopes = np.reshape(slopes, (len(intercepts), -1))
    z = rng.choice(len(slopes), n, p=weights)
    c = rng.uniform(-2, 2, (n, slopes.shape[1]))
    noise = np.broadcast_to(sd, len(slopes))[z] * rng.standard_normal(n)
    return np.vecdot(slopes[z], c) + np.asarray(intercepts)[z] + noise, c, z


def planes(n, seed=0):
    """Two responses on two correlated covariates, in two components."""
    rng = np.random.default_rng(seed)
    c = rng.standard_normal((n, 2)) @ [[1, 0.6], [0, 2]] + [5, -3]
    slopes = np.array([[[1, 0], [0.5, 1]], [[-1, 0.5], [1, 0]]])[np.arange(n) % 2]
    noise = rng.standard_normal((n, 2)) @ [[0.8, 0.3], [0, 0.6]]
    return np.einsum("ndp,np->nd", slopes, c - [5, -3]) + noise, c


PRIOR = {"mean": np.array([1.0, -2.0]), "mean_precision": 0.3, "dof": 4.5}
SCATTER = np.array([[2.0, 0.5], [0.5, 1.0]])


def exact_evidence(x, c, fitted_c, slope_precision, mean, mean_precision, dof, scatter):
    """ln p(x | c), a matrix Student-t over all the rows, under a g-prior from `fitted_c`."""
    n, d = x.shape
    c = c - fitted_c.mean(0)
    prior_precision = slope_precision * np.cov(fitted_c.T, bias=True)
    rows = np.eye(n) + 1 / mean_precision + c @ np.linalg.solve(prior_precision, c.T)
    after = scatter + (x - mean).T @ np.linalg.solve(rows, x - mean)
    return (
        -d / 2 * (np.linalg.slogdet(rows)[1] + n * np.log(np.pi))
        + (dof * np.linalg.slogdet(scatter)[1] - (dof + n) * np.linalg.slogdet(after)[1]) / 2
        + multigammaln((dof + n) / 2, d)
        - multigammaln(dof / 2, d)
    )


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_one_regression_has_the_exact_evidence_and_predictive_density(covariance):
    x, c = planes(31)
    scatter = SCATTER if covariance == "full" else SCATTER.diagonal()
    model = dnw(**PRIOR, scatter=scatter, covariance=covariance)
    fit = ppmix.fit(x[:30], model, covariates=c[:30], n_components=1)
    fitted = (c[:30], fit.hyper_parameters["slope_precision"])

    def exact(n):
        if covariance == "full":
            return exact_evidence(x[:n], c[:n], *fitted, **PRIOR, scatter=SCATTER)
        each = ((x[:n, [j]], PRIOR["mean"][j], scatter[j, None, None]) for j in range(2))
        return sum(exact_evidence(y, c[:n], *fitted, m, 0.3, 4.5, s) for y, m, s in each)

    assert fit.elbo == pytest.approx(exact(30), abs=1e-7)
    new = fit.score_samples(x[30:], covariates=c[30:])[0]
    assert new == pytest.approx(exact(31) - exact(30), abs=1e-7)


def test_the_elbo_is_numpyros_with_a_constant_covariate_too():
    x, c = planes(80)
    c = np.column_stack([c, np.full(80, 7.0)])
    fit = ppmix.fit(x, covariates=c, n_components=2)

    def one(key):
        return -Trace_ELBO().loss(key, {}, fit.model, fit.guide, x, explicit=True, covariates=c)

    estimate, error = average(one)
    assert error < 0.1
    assert fit.elbo == pytest.approx(estimate, abs=4 * error)


def test_a_flat_prior_gives_least_squares():
    x, c = planes(60)
    fit = ppmix.fit(x, flat(), covariates=c, n_components=1)
    design = np.column_stack([np.ones(60), c])
    solution = np.linalg.lstsq(design, x)[0]
    np.testing.assert_allclose(fit.parameters["coefficients"][0], solution[1:].T, atol=1e-6)
    np.testing.assert_allclose(fit.parameters["intercepts"][0], solution[0], atol=1e-6)
    np.testing.assert_allclose(fit.means[0], x.mean(0), atol=1e-6)
    residuals = x - design @ solution
    np.testing.assert_allclose(fit.covariances[0], residuals.T @ residuals / 60, atol=1e-3)


SHAPES = {
    "crossing": (400, [1, -1], [0, 0], 0.3),
    "parallel and steep": (400, [50, 50, 50], [0, 1, 2], 0.12),
    "tight": (200, [1, -1, 3], [0, 0, 1], 1e-4),
    "one": (100, [1], [0], 1.0),
    "many covariates": (600, np.random.default_rng(5).standard_normal((2, 8)), [0, 0], 0.3),
}


@pytest.mark.parametrize("name", SHAPES)
def test_lines_are_found_with_their_own_widths(name):
    _, slopes, intercepts, sd = SHAPES[name]
    y, c, z = lines(*SHAPES[name], seed=11)
    fit = ppmix.fit(y, covariates=c)
    assert fit.n_components == fit.clusters().n_clusters == len(intercepts)
    assert adjusted_rand_score(z, fit.predict(y, covariates=c)) > 0.7
    found = np.sort(fit.parameters["coefficients"].ravel())
    np.testing.assert_allclose(found, np.sort(np.ravel(slopes)), atol=0.3 * sd)
    np.testing.assert_allclose(np.sqrt(fit.variances), sd, rtol=0.25)


def test_a_held_prior_takes_its_scale_from_the_residuals():
    y, c, _ = lines(300, [40, -40], [0, 0], 0.01, seed=12)
    fit = ppmix.fit(y, dnw(learn=False), covariates=c)
    np.testing.assert_allclose(np.sqrt(fit.variances), [[0.01], [0.01]], rtol=0.25)


def test_a_narrow_line_within_a_wide_one_is_found():
    y, c, _ = lines(500, [1, 1.1], [0, 0], [1, 0.02], seed=13, weights=[0.8, 0.2])
    sds = np.sort(np.sqrt(ppmix.fit(y, covariates=c).variances.ravel()))
    np.testing.assert_allclose(sds, [0.02, 1], rtol=0.3)


def test_units_offsets_constants_and_collinear_covariates_change_nothing():
    x, c = planes(150)
    fit = ppmix.fit(x, covariates=c)
    unit = np.array([1e-6, 1e5])
    moved = (c + np.array([2000, -50])) * unit
    rescaled = ppmix.fit(x, covariates=moved)
    np.testing.assert_allclose(
        rescaled.parameters["coefficients"] * unit, fit.parameters["coefficients"], atol=1e-3
    )
    more = np.column_stack([c, np.full(150, 0.1), c.sum(1)])
    for other, covariates in ((rescaled, moved), (ppmix.fit(x, covariates=more), more)):
        assert other.log_evidence == pytest.approx(fit.log_evidence, abs=1e-3)
        ours = other.score_samples(x, covariates=covariates)
        np.testing.assert_allclose(ours, fit.score_samples(x, covariates=c), atol=1e-2)


def test_student_t_lines_ignore_outliers():
    y, c, _ = lines(400, [2, -1], [0, 1], 0.2, seed=14)
    y[::25] += 15 * np.random.default_rng(0).standard_normal(16)
    fit = ppmix.fit(y, student_t(), covariates=c, n_components=2)
    np.testing.assert_allclose(np.sort(fit.parameters["coefficients"].ravel()), [-1, 2], atol=0.05)


def test_imputed_and_drawn_rows_follow_their_covariates():
    y, c, _ = lines(200, [3], [1], 0.1, seed=15)
    x = np.column_stack([y, -y + 0.1 * np.random.default_rng(0).standard_normal(200)])
    fit = ppmix.fit(with_holes(x), covariates=c)
    new = np.array([-1.0, 2.0])
    expected = np.outer(3 * new + 1, [1, -1])
    imputed = fit.impute(np.full((2, 2), np.nan), covariates=new)
    np.testing.assert_allclose(imputed, expected, atol=0.06)
    drawn = fit.sample(4000, seed=0, covariates=np.tile(new, 2000)).reshape(-1, 2, 2)
    np.testing.assert_allclose(drawn.mean(0), expected, atol=0.06)
    np.testing.assert_allclose(drawn[..., 0].std(0), 0.1, rtol=0.2)
    np.testing.assert_allclose(fit.quantile(0.5, covariates=new[1:]), expected[1], atol=0.06)


def test_a_rating_is_regressed_as_a_number():
    y, c, _ = lines(300, [0.8], [0], 0.5, seed=16)
    x = np.column_stack([y, np.clip(np.round(c[:, 0] + np.sin(np.arange(300))), -2, 2)])
    fit = ppmix.fit(x, covariates=c, n_components=1)
    assert fit.parameters["coefficients"][0, 1, 0] == pytest.approx(1, abs=0.15)


def test_common_and_rare_gaps_have_the_density_of_the_model_when_compiled_too():
    x, c = planes(700)
    x = np.column_stack([x, x[:, 0] - c[:, 1] + np.sin(np.arange(700))])
    x[:300, 1] = np.nan
    x[300:] = with_holes(x[300:], 0.1)
    fit = ppmix.fit(x, student_t(5), "map", covariates=c, n_components=2, max_iter=5, tol=0)
    guide, rows = fit.declaration.guide, Rows(x, extras={"covariates": c})
    at = guide.components()
    eager = DataPass(rows, guide.observation, slabs.EAGER)(at)
    with jax.enable_x64(True):
        mixture = quickly_jit(
            numpyro.handlers.substitute(
                lambda: fit.declaration.mixture(x=x, extras=rows.extras)[1].log_prob(x).sum(),
                guide.values(),
            )
        )
        assert eager.value == pytest.approx(float(mixture()), abs=1e-7)
    common = rows.take(np.arange(300))
    eager, compiled = (
        DataPass(common, guide.observation, layout)(at)
        for layout in (slabs.EAGER, compiled_layout()._replace(eager_rows=0))
    )
    for name in ("value", "first", "second", "design", "cross"):
        np.testing.assert_allclose(getattr(compiled, name), getattr(eager, name), atol=1e-8)


@pytest.mark.parametrize("covariance", ["full", "factor"])
def test_a_regression_cannot_be_conditioned(covariance):
    x, c = planes(60)
    with pytest.raises(ValueError, match="cannot be conditioned"):
        ppmix.fit(x, dnw(covariance=covariance), covariates=c, n_components=1).condition({0: 1.0})


def test_counts_alone_are_regressed_by_autodiff(rng):
    c = rng.uniform(-1, 1, 300)
    y = rng.poisson(np.exp(2 + c))
    fit = ppmix.fit(y, dnw(kinds="count"), covariates=100 * c, n_components=1)
    assert fit.routes["components"].startswith("autodiff")
    assert fit.kinds == {0: "count"}
    assert 100 * fit.parameters["coefficients"].item() == pytest.approx(1, abs=0.1)
    assert fit.means.item() == pytest.approx(np.exp(2 + c.mean()), rel=0.06)
    imputed = fit.impute([np.nan, np.nan], covariates=[-100.0, 100.0])
    np.testing.assert_allclose(np.ravel(imputed), np.exp([1, 3]), rtol=0.15)


@pytest.mark.parametrize("model", [dnw(), dnw(covariance="diag"), student_t(5)])
def test_the_expanded_sweep_agrees_with_the_centred_one(model, monkeypatch):
    x, c = planes(300)
    fit = ppmix.fit(x + 50, model, covariates=c, n_components=3, max_iter=3, tol=0)
    guide, rows = fit.declaration.guide, Rows(x + 50, extras={"covariates": c})
    at, sweep = guide.components(), DataPass(rows, guide.observation)
    kernel = sweep._job(at, None).plan_for(Holes.NONE)[0].kernel
    assert isinstance(kernel, expanded.ExpandedKernel)
    found = sweep(at)
    monkeypatch.setattr(expanded, "fastest", lambda kernel, terms, *_: (kernel, terms))
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(sweep(at)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9)


def test_steep_and_tight_lines_keep_their_widths():
    y, c, _ = lines(400, [1e3, -1e3], [0, 0], 1e-5)
    fit = ppmix.fit(y, covariates=c)
    np.testing.assert_allclose(np.sqrt(fit.variances).ravel(), [1e-5, 1e-5], rtol=0.2)


@pytest.mark.parametrize("more", [{}, {"colour": ["red", "blue"] * 50}], ids=["numbers", "text"])
def test_a_response_that_the_covariates_determine_is_refused(more, rng):
    age = rng.uniform(20, 80, 100)
    x = more | {"size": rng.normal(size=100), "months": 12 * age + 1}
    with pytest.raises(ValueError, match="determine column 'months' exactly"):
        ppmix.fit(x, covariates=age)
    x["months"] = np.where(np.arange(100) < 50, 12 * age, 900 - age)
    assert ppmix.fit(x, covariates=age).n_components == 2
