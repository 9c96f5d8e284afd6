"""Components before a known error: `errors=` with a built-in model."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO
from quick_jit import average, quickly_jit
from scipy import integrate, optimize, stats
from scipy.special import logsumexp
from support import TRIANGLE, blobs, exact_evidence, with_holes

import ppmix
from ppmix._sweep import slabs
from ppmix._sweep.data_pass import DataPass
from ppmix._sweep.programs import compiled_layout
from ppmix._util.small_matrices import inverse
from ppmix.data.rows import Rows
from ppmix.models import dnw, flat, student_t

PRIOR = {"mean": np.array([1.0, 0.0]), "mean_precision": 0.2, "dof": 4.5, "scatter": np.eye(2)}


def measured(x, sd, seed=5):
    return x + sd * np.random.default_rng(seed).standard_normal(x.shape)


def error_covariances(n, d, seed=6):
    """Of every size, and singular."""
    rng = np.random.default_rng(seed)
    root = rng.standard_normal((n, d, d - 1)) * rng.lognormal(-0.5, 1, (n, 1, 1))
    return root @ root.mT


@pytest.mark.parametrize("size", [1, 2, 5, 8])
def test_small_matrices_are_inverted(size, rng):
    root = rng.standard_normal((3, 7, size, size + 2))
    matrices = root @ root.mT
    inverses, log_det = inverse(np, np.moveaxis(matrices, 1, -1))
    np.testing.assert_allclose(np.moveaxis(inverses, -1, 1), np.linalg.inv(matrices), atol=1e-9)
    np.testing.assert_allclose(log_det, np.linalg.slogdet(matrices)[1], atol=1e-10)


def test_without_error_one_component_has_the_exact_evidence():
    x = blobs(60)[0]
    fit = ppmix.fit(x, dnw(**PRIOR), errors=np.zeros(x.shape), n_components=1)
    assert fit.elbo == pytest.approx(exact_evidence(x, **PRIOR), abs=1e-8)


def test_the_elbo_lies_just_below_the_evidence():
    sd = np.random.default_rng(0).uniform(0, 0.6, 40)
    x = measured(blobs(40, [[1.0]])[0][:, 0], sd)
    model = dnw(mean=0.0, mean_precision=0.2, dof=3.0, scatter=2.0)
    fit = ppmix.fit(x, model, errors=sd, n_components=1)

    def joint(precision):
        covariance = (np.eye(40) + 1 / 0.2) / precision + np.diag(sd**2)
        density = stats.multivariate_normal.logpdf(x, cov=covariance)
        return np.exp(density + stats.gamma.logpdf(precision, 1.5) - fit.elbo)

    assert 0 < np.log(integrate.quad(joint, 0.05, 10)[0]) < 0.4


@pytest.mark.parametrize("model", [dnw(), dnw(covariance="diag"), student_t()], ids=repr)
def test_errors_of_zero_change_nothing(model):
    x = with_holes(blobs(90, df=5)[0])
    options = {"n_components": 3, "init": blobs(90)[1], "tol": 1e-7}
    plain = ppmix.fit(x, model, **options)
    fit = ppmix.fit(x, model, errors=np.zeros(x.shape), **options)
    assert fit.elbo == pytest.approx(plain.elbo, abs=1e-3)
    np.testing.assert_allclose(fit.covariances, plain.covariances, atol=1e-3)
    zeros = np.zeros(x.shape)
    np.testing.assert_allclose(
        fit.score_samples(x, errors=zeros), plain.score_samples(x), atol=3e-3
    )
    np.testing.assert_allclose(fit.impute(x, errors=zeros), plain.impute(x), atol=3e-3)


def test_the_elbo_is_numpyros_with_the_true_values_as_sites():
    sd = np.random.default_rng(0).lognormal(-0.5, 0.5, (70, 2))
    x = measured(blobs(70, [[0, 0], [4, 1]])[0], sd)
    fit = ppmix.fit(x, errors=sd, n_components=2)
    at = fit.declaration.guide.components()
    # Each row's guide, from the textbook's formulas.
    precision = at.precision[:, 0] + np.eye(2) / sd[:, None, :, None] ** 2
    pulled = np.einsum("kij,kj->ki", at.precision[:, 0], at.mean) + (x / sd**2)[:, None]
    mean = np.linalg.solve(precision, pulled[..., None])[..., 0]
    prior_distance = np.einsum("ki,kij,kj->k", at.mean, at.precision[:, 0], at.mean)
    twice = at.log_det - at.excess - prior_distance + np.vecdot(mean, pulled)
    logits = at.log_weight + (twice - np.linalg.slogdet(precision)[1]) / 2

    def model():
        mixture = fit.declaration.mixture()[1]
        with numpyro.plate("rows", 70):
            z = numpyro.sample("z", dist.Categorical(mixture.weights))
            true = dist.MultivariateNormal(mixture.means[z], scale_tril=mixture.scale_tril[z])
            numpyro.sample("x", dist.Normal(numpyro.sample("true", true), sd).to_event(1), obs=x)

    def guide():
        fit.guide()
        with numpyro.plate("rows", 70):
            chosen = np.arange(70), numpyro.sample("z", dist.Categorical(logits=logits))
            root = jnp.asarray(np.linalg.cholesky(np.linalg.inv(precision)))[chosen]
            numpyro.sample(
                "true", dist.MultivariateNormal(jnp.asarray(mean)[chosen], scale_tril=root)
            )

    def one(key):
        return -Trace_ELBO().loss(key, {}, model, guide)

    estimate, error = average(one)
    assert error < 0.1
    assert fit.elbo == pytest.approx(estimate, abs=4 * error)


@pytest.mark.parametrize("df", [None, 3.0])
def test_the_pass_and_the_model_have_the_convolved_density(df):
    errors = error_covariances(24, 3)
    x = with_holes(blobs(24, [[0, 0, 0], [5, 1, 0]], df=2)[0], 0.15)
    seen = ~np.isnan(x)
    errors = errors * seen[:, None] * seen[:, :, None]
    model = dnw() if df is None else student_t(df)
    fit = ppmix.fit(x, model, "map", errors=errors, n_components=2, tol=0, max_iter=5)
    log_scales = np.zeros(1) if df is None else np.linspace(-25, 4, 400)
    log_prior = 0 if df is None else stats.loggamma.logpdf(log_scales + np.log(df / 2), df / 2)
    log_prior = log_prior - logsumexp(log_prior)

    def log_density(row, error, own):
        total = fit.covariances / np.exp(log_scales)[:, None, None, None] + error
        total = 2 * np.pi * total[..., own, :][..., own]
        offset = (row - fit.means)[:, own]
        distance = 2 * np.pi * np.vecdot(np.linalg.solve(total, offset[..., None])[..., 0], offset)
        each = -(distance + np.linalg.slogdet(total)[1]) / 2
        return logsumexp(each.T + log_prior + np.log(fit.weights)[:, None])

    expected = sum(map(log_density, x, errors, seen))
    guide, rows = fit.declaration.guide, Rows(x, extras={"errors": errors})
    eager = DataPass(rows, guide.observation)(guide.components())
    assert eager.value == pytest.approx(expected, abs=1e-5)

    def declared():
        return fit.declaration.mixture(x=x, extras=rows.extras)[1].log_prob(x).sum()

    with jax.enable_x64(True):
        value = quickly_jit(numpyro.handlers.substitute(declared, guide.values()))()
    assert float(value) == pytest.approx(expected, abs=1e-5)


def test_the_compiled_pass_agrees():
    x = blobs(300, df=4)[0]
    extras = {"errors": error_covariances(300, 2), "covariates": np.sin(np.arange(300))[:, None]}
    fit = ppmix.fit(x, student_t(), n_components=2, tol=0, max_iter=2, **extras)
    guide = fit.declaration.guide
    eager, compiled = (
        DataPass(Rows(x, extras=extras), guide.observation, layout)(guide.components())
        for layout in (slabs.EAGER, compiled_layout())
    )
    for name in ("value", "pull", "first", "second", "log_scale", "curvature", "cross"):
        np.testing.assert_allclose(getattr(compiled, name), getattr(eager, name), atol=1e-7)


def test_a_flat_prior_gives_the_maximum_likelihood():
    sd = np.random.default_rng(0).lognormal(0.5, 0.5, 500)
    x = measured(blobs(500, [[3.0]])[0][:, 0], sd)
    fit = ppmix.fit(x, flat(), errors=sd, n_components=1, tol=1e-8)
    best = optimize.minimize(
        lambda p: -stats.norm.logpdf(x, p[0], np.hypot(p[1], sd)).sum(), [0, 1]
    )
    np.testing.assert_allclose([fit.means.item(), fit.variances.item() ** 0.5], best.x, atol=2e-3)


def test_an_ascent_does_not_crawl_where_the_errors_dominate(rng):
    z = np.arange(900) % 3
    sd = rng.uniform(1.5, 2.5, (900, 2))
    x = measured(measured(TRIANGLE[z], 0.3, seed=1), sd)
    fit = ppmix.fit(x, errors=sd, init=z, n_components=3)
    assert fit.converged and fit.n_iter < 80
    assert np.diff(fit.history).min() > -1e-8
    assert np.sqrt(fit.variances).max() < 0.8


ERRORS = {
    "of every size": lambda rng, shape: rng.lognormal(0, 4, shape),
    "often zero": lambda rng, shape: 3.0 * (rng.random(shape) < 0.5),
    "mostly huge": lambda rng, shape: np.where(rng.random((shape[0], 1)) < 0.25, [0.1, 0.1], 40),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors_neither_make_nor_hide_components(name, rng):
    sd = ERRORS[name](rng, (900, 2))
    fit = ppmix.fit(measured(blobs(900)[0], sd), errors=sd)
    assert fit.n_components == 3
    np.testing.assert_allclose(fit.means, TRIANGLE[[0, 2, 1]], atol=0.4)
    np.testing.assert_allclose(fit.covariances, np.tile(np.eye(2), (3, 1, 1)), atol=0.45)


def test_a_student_t_has_its_own_tails_beside_the_errors(rng):
    sd = rng.lognormal(0, 0.7, (1500, 1))
    x = measured(blobs(1500, [[0.0]], df=3)[0], sd)
    fit = ppmix.fit(x, student_t(), errors=sd, n_components=1)
    assert fit.df[0] == pytest.approx(3, abs=0.8)
    assert fit.variances.item() == pytest.approx(1, abs=0.25)
    assert np.diff(fit.history).min() > -1e-6


def test_new_rows_are_judged_by_their_own_errors(rng):
    x = rng.standard_normal((300, 2)) @ [[1, 0.95], [0, 0.3]]
    fit = ppmix.fit(measured(x, 0.2), errors=np.full(x.shape, 0.2), n_components=1)
    (mean,), (covariance,) = fit.means, fit.covariances
    for sd in (0.0, 2.0):
        slope = covariance[0, 1] / (covariance[0, 0] + sd**2)
        imputed = fit.impute([[2.0, np.nan]], errors=[[sd, 0.0]])[0][1]
        assert imputed == pytest.approx(mean[1] + slope * (2 - mean[0]), abs=0.02)
        drawn = fit.sample(5000, seed=0, errors=np.full((5000, 2), sd))
        np.testing.assert_allclose(drawn.var(0), covariance.diagonal() + sd**2, rtol=0.08)


def test_too_many_columns_for_matrices_are_refused(rng):
    x = rng.standard_normal((60, 40))
    with pytest.raises(ValueError, match="limited to 32 columns"):
        ppmix.fit(x, dnw(), errors=np.full(x.shape, 0.1))
    fit = ppmix.fit(x, errors=np.full(x.shape, 0.1), n_components=1)
    assert "'diag'" in fit.notes[-1] and "'factor'" in fit.notes[-1]
    assert "'full'" not in fit.notes[-1]


@pytest.mark.parametrize("model", [ppmix.models.dnw(), ppmix.models.student_t(2)])
def test_the_cdf_with_an_error_is_the_plain_one_smoothed_by_it(model):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 2)) + 5 * (np.arange(200) % 2)[:, None]
    fit = ppmix.fit(x, model, n_components=2, errors=np.full(x.shape, 0.3))
    points = np.array([[-20.0, 0.5], [1.0, 4.0], [5.5, 9.0]])
    sds = np.array([[0.5, 2.0], [0.1, 1.0], [1.5, 0.7]])
    scores = np.linspace(-7, 7, 141)
    weights = np.exp(-(scores**2) / 2)
    expected = np.average([fit.cdf(points - t * sds) for t in scores], 0, weights)
    for errors in (sds, sds[..., None] * [[1, 0.5], [0.5, 1]] * sds[:, None]):
        np.testing.assert_allclose(fit.cdf(points, errors=errors), expected, atol=1e-5)
