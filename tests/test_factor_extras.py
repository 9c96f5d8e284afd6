"""Factor analysers whose rows have covariates and known errors."""

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score as ari
from support import with_holes

import ppmix
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows
from ppmix.models import dnw

FACTOR = dnw(covariance="factor")


def regressed(n, d, errors="sds"):
    """Two clusters of ranks 1 and 2 with psi = 0.25, their extras, their slopes and z."""
    rng = np.random.default_rng(1)
    z = np.arange(n) % 2
    c = rng.normal(5, 2, (n, 2)) + z[:, None]
    slopes = rng.normal(0, 0.5, (2, d, 2))
    loadings = rng.normal(0, 1.5, (2, d, 2)) * np.tri(2)[:, None]
    x = rng.normal(0, 3, (2, d))[z] + 0.5 * rng.standard_normal((n, d))
    x += (slopes[z] @ (c[..., None] - 5) + loadings[z] @ rng.standard_normal((n, 2, 1)))[..., 0]
    extras = {"covariates": c}
    if errors is not None:
        root = rng.lognormal(-0.8, 0.6, (n, d, 1)) * np.eye(d)
        if errors == "matrices":
            root += rng.normal(0, 0.15, (n, d, d))
        x += (root @ rng.standard_normal((n, d, 1)))[..., 0]
        extras["errors"] = root @ root.mT if errors == "matrices" else root.sum(2)
    return x, extras, slopes, z


def error_matrices(extras, n, d):
    errors = extras.get("errors", np.zeros((n, d)))
    return errors if errors.ndim == 3 else errors[..., None] ** 2 * np.eye(d)


def test_it_finds_the_clusters_their_ranks_and_slopes_and_what_the_errors_leave(tmp_path):
    x, extras, slopes, z = regressed(300, 40)
    fit = ppmix.fit(x, **extras, max_components=4)
    assert "covariance='factor' was chosen" in fit.notes[-1]
    assert fit.n_components == 2 and ari(z, fit.predict(x, **extras)) == 1
    assert fit.routes["analysers"] == "closed form (LinearAnalysers)"
    assert np.diff(fit.history).min() > -1e-7
    order = fit.predict(x, **extras)[:2]
    assert np.count_nonzero(fit.hyper_parameters["relevance"], axis=1)[order].tolist() == [1, 2]
    assert np.std(fit.parameters["coefficients"][order] - slopes) < 0.1
    assert np.mean(1 / fit.density.components.precision) == pytest.approx(0.25, rel=0.12)

    scores = fit.score_samples(x, **extras)
    drawn = fit.sample(len(x), seed=0, **extras)
    assert fit.score_samples(drawn, **extras).mean() == pytest.approx(scores.mean(), abs=2)
    fit.save(tmp_path / "fit")
    np.testing.assert_array_equal(ppmix.load(tmp_path / "fit").score_samples(x, **extras), scores)
    assert "slope" in str(fit.summary())


@pytest.fixture(scope="module", params=[None, "sds", "matrices"])
def small(request):
    x, extras, *_, z = regressed(80, 5, request.param)
    x = x if request.param is None else with_holes(x, 0.1)
    fit = ppmix.fit(x, FACTOR, **extras, n_components=2, init=z)
    assert fit.hyper_parameters["relevance"].any(1).all()
    return x, extras, fit


def test_the_declared_density_and_the_pass_are_scipys(small):
    x, extras, fit = small
    values = fit.declaration.guide.values() | fit.hyper_parameters
    loadings = np.sqrt(values["relevance"])[..., None] * values["unit_loadings"]
    psi = np.diag(fit.data.spread / values["unit_precisions"])
    shifts = (extras["covariates"] - extras["covariates"].mean(0)) @ values["coefficients"].mT
    errors = error_matrices(extras, *x.shape)
    joint = np.tile(np.log(values["weights"]), (len(x), 1))
    for n, k in np.ndindex(joint.shape):
        seen = ~np.isnan(x[n])
        covariance = (loadings[k].T @ loadings[k] + psi + errors[n])[np.ix_(seen, seen)]
        mean = values["means"][k] + shifts[k, n]
        joint[n, k] += multivariate_normal.logpdf(x[n, seen], mean[seen], covariance)
    expected = logsumexp(joint, axis=1)

    def declared():
        site = handlers.trace(handlers.substitute(fit.model, values)).get_trace(x, **extras)["x"]
        return site["fn"].log_prob(site["value"])

    with jax.enable_x64(True):
        np.testing.assert_allclose(jax.jit(declared)(), expected, rtol=1e-8)
    at = fit.declaration.guide.components()
    at = at._replace(doubt=0 * at.doubt, log_gap=0.0, log_weight=np.log(at.weight))
    assert swept(fit, x, extras)(at).value == pytest.approx(expected.sum(), rel=1e-10)


def swept(fit, x, extras):
    return DataPass(
        fit.density.rows(x, **extras).take(slice(None)), fit.declaration.guide.observation
    )


def test_the_sums_give_the_slope_of_the_bound(small):
    """Fisher's identity, against central differences."""
    x, extras, fit = small
    sweep, at = swept(fit, x, extras), fit.declaration.guide.components()
    at = at._replace(coefficients=1.1 * at.coefficients)
    stats = sweep(at)
    a = at.coefficients - np.eye(at.coefficients.shape[1], 1) * at.origin
    design, cross, squares = (stats.sums[name] for name in ("design", "cross", "squares"))
    residual = squares - ((2 * cross - design @ a) * a).sum(1)
    slopes = {
        "coefficients": (cross - design @ a) * at.precision[:, None],
        "precision": (stats.mass[:, None] / at.precision - residual) / 2,
    }
    for name, slope in slopes.items():
        step = 1e-6 * np.random.default_rng(0).standard_normal(slope.shape)
        up, down = (sweep(at._replace(**{name: getattr(at, name) + s})) for s in (step, -step))
        assert (up.value - down.value) / 2 == pytest.approx(np.vdot(slope, step), rel=1e-4)


@pytest.mark.parametrize("covariance", ["factor", "tied_factor"])
def test_the_guides_kl_and_doubt_are_those_of_its_numpyro_draws(covariance):
    x, extras, *_, z = regressed(40, 4)
    fit = ppmix.fit(x, dnw(covariance=covariance), **extras, n_components=2, init=z)

    def one(key):
        trace = handlers.trace(handlers.seed(fit.guide, key)).get_trace()
        values = {name: site["value"] for name, site in trace.items()}
        log_prior = log_density(fit.declaration.mixture, (), {}, values)[0]
        return values, log_density(fit.guide, (), {}, values)[0] - log_prior

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.PRNGKey(0), 10_000)
        draws, kl = jax.tree.map(np.asarray, jax.jit(lambda keys: jax.lax.map(one, keys))(keys))
    assert kl.mean() == pytest.approx(fit.declaration.guide.penalty(), abs=0.2)

    at = fit.declaration.guide.components()
    loadings = np.sqrt(fit.hyper_parameters["relevance"])[..., None] * draws["unit_loadings"]
    slopes = fit.data.basis.slopes(draws.get("coefficients", draws.get("shared_coefficients"))).mT
    rest = np.concatenate([slopes, loadings], axis=2)
    rest = np.broadcast_to(rest, (len(rest), 2, *rest.shape[2:]))
    a = np.concatenate([draws["means"][:, :, None], rest], axis=2)
    offsets = a[:, :, : at.doubt.shape[1]] - at.coefficients
    tau = draws["unit_precisions"] / fit.data.spread
    doubt = (offsets * tau[:, None, None] @ offsets.mT).mean(0)
    np.testing.assert_allclose(doubt, at.doubt, atol=0.03 * at.doubt.max())


@pytest.mark.parametrize("small", ["sds"], indirect=True)
def test_the_compiled_pass_sums_as_numpy_does(small):
    x, extras, fit = small
    rows, guide = fit.density.rows(x, **extras), fit.declaration.guide
    many = Rows(x, extras=rows.extras).take(np.arange(33_600) % len(x))
    few, compiled = (DataPass(r, guide.observation)(guide.components()) for r in (rows, many))
    for name, sums in few.sums.items():
        np.testing.assert_allclose(compiled.sums[name] / 420, sums, rtol=1e-7, atol=1e-8)


def test_diagonal_regressions_in_many_columns_find_lines_that_cross(rng):
    z, c = np.arange(600) % 3, rng.normal(size=(600, 2))
    x = np.einsum("nr,nrd->nd", c, rng.normal(size=(3, 2, 150))[z]) + rng.normal(size=(600, 150))
    fit = ppmix.fit(x, dnw(covariance="diag"), covariates=c)
    assert fit.n_components == 3 and ari(z, fit.predict(x, covariates=c)) > 0.9
