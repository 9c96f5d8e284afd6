"""Factor analysers that share their loadings. `test_factor` checks their ELBO."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics import homogeneity_score

import ppmix
from ppmix.data.cuts import pursued_cut
from ppmix.models import dnw

TIED = dnw(covariance="tied_factor")


def shared(seed, n, d, k, rank, gap=2.0):
    rng = np.random.default_rng(seed)
    z = np.arange(n) % k
    common = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d))
    return rng.normal(0, gap, (k, d))[z] + common + rng.normal(size=(n, d)), z


X, Z = shared(0, 300, 10, 3, 2, gap=3)


@pytest.fixture(scope="module")
def fit():
    return ppmix.fit(X, TIED)


@pytest.mark.parametrize(
    "n, d, k, rank",
    [
        (400, 200, 3, 10),
        (240, 60, 4, 8),
        (1100, 100, 4, 15),
        (1500, 140, 3, 12),
        (400, 60, 8, 6),
        (2000, 100, 10, 10),
    ],
    ids=[
        "short",
        "short and searched in full",
        "long",
        "long and over 128 columns",
        "many",
        "many and long",
    ],
)
def test_by_default_shared_factors_hide_no_clusters(n, d, k, rank):
    x, z = shared(1, n, d, k, rank)
    found = ppmix.fit(x)
    assert ari(z, found.predict(x)) == 1
    assert "covariance='tied_factor' was chosen" in found.notes[-1]
    assert np.count_nonzero(found.hyper_parameters["relevance"]) == rank


def test_nor_do_they_at_a_given_k():
    x, z = shared(2, 400, 200, 3, 10, gap=1)
    assert ari(z, ppmix.fit(x, n_components=3).predict(x)) == 1


@pytest.mark.parametrize("seed", [7, 8, 9])
@pytest.mark.parametrize(
    "shape", [(240, 60, 4, 8), (300, 150, 2, 20, 1), (600, 150, 12, 20)], ids=str
)
def test_nor_a_gap_that_a_factor_has_taken_up(seed, shape):
    x, z = shared(seed, *shape)
    assert ari(z, ppmix.fit(x).predict(x)) == 1


@pytest.mark.parametrize("flaw", ["gaps", "text", "labels"])
def test_nor_in_a_long_table_that_is_not_plain(flaw, rng):
    x, z = shared(5, 750, 50, 2, 7, gap=1)
    x, labels = pd.DataFrame(x).add_prefix("x"), None
    if flaw == "gaps":
        x = x.mask(rng.random(x.shape) < 0.05)
    elif flaw == "text":
        x["site"] = rng.choice(["north", "south"], len(x))
    else:
        labels = ["known" if n < 20 and j == 0 else None for n, j in enumerate(z)]
    assert ari(z, ppmix.fit(x, labels=labels).predict(x)) == 1


@pytest.mark.parametrize("n, d", [(300, 200), (900, 50)])
@pytest.mark.parametrize("flaw", ["outliers", "near copies", "batches", "heavy tails"])
def test_nor_do_the_flaws_of_real_tables_merge_them(flaw, n, d, rng):
    x, z = shared(6, n, d, 3, 6, gap=1.5)
    if flaw == "outliers":
        x[:4] += rng.normal(0, 30, (4, d))
    elif flaw == "near copies":
        x = np.column_stack([x, x[:, :5] + rng.normal(0, 0.01, (n, 5))])
    elif flaw == "batches":
        x += rng.normal(0, 0.7, (3, d))[rng.integers(3, size=n)]
    else:
        means = np.array([x[z == j].mean(0) for j in range(3)])[z]
        x = means + (x - means) / np.sqrt(rng.gamma(4, 1 / 4, (n, 1)))
    assert homogeneity_score(z, ppmix.fit(x).predict(x)) > 0.97


@pytest.mark.parametrize("share, count", [(0.5, 1), (0.1, 1), (0.5, 5)])
def test_pursuit_finds_a_gap_in_any_direction_and_none_in_a_gaussian(share, count, rng):
    n, d = 300, 20
    x, side = rng.normal(size=(n, d)), np.arange(n) < share * n
    mixing, weight, rounding = rng.normal(size=(d, d)), np.full(n, count), np.zeros(d)
    cut = pursued_cut(x @ mixing, weight, rounding)
    assert cut.z < cut.chance_z
    x[:, 0] += 10 * side
    cut = pursued_cut(x @ mixing, weight, rounding)
    assert cut.z > cut.chance_z and ari(side, cut.side) == 1


@pytest.mark.parametrize("n, d", [(200, 100), (600, 40)])
def test_one_gaussian_with_factors_is_one_component(n, d):
    assert ppmix.fit(shared(3, n, d, 1, 6)[0]).n_components == 1


@pytest.mark.parametrize("seed", range(3))
def test_nor_is_one_with_a_chain_of_correlations_tiled(seed):
    lags = np.abs(np.subtract.outer(np.arange(200), np.arange(200)))
    x = np.random.default_rng(seed).normal(size=(300, 200)) @ np.linalg.cholesky(0.6**lags).T
    assert ppmix.fit(x).n_components == 1


def test_the_covariance_is_the_pooled_one(fit):
    assert ari(Z, fit.predict(X)) == 1 and np.diff(fit.history).min() > -1e-7
    pooled = np.mean([np.cov(X[j == Z].T) for j in range(3)], axis=0)
    sd = np.sqrt(pooled.diagonal())
    assert np.abs((fit.covariances - pooled) / np.outer(sd, sd)).max() < 0.15


def test_one_component_has_the_bound_of_untied_analysers():
    tied, own = (
        ppmix.fit(X, dnw(covariance=name, learn=False), n_components=1, tol=1e-7)
        for name in ("tied_factor", "factor")
    )
    assert tied.elbo == pytest.approx(own.elbo, abs=1e-3)


def test_mean_precision_is_at_its_peak(fit):
    best = float(fit.hyper_parameters["mean_precision"])
    for value in (best / 1.5, best * 1.5):
        held = dnw(covariance="tied_factor", mean_precision=value)
        assert ppmix.fit(X, held, init=fit, n_components=3).elbo < fit.elbo - 0.2


def test_the_declared_likelihood_against_dense_gaussians(fit):
    with jax.enable_x64(True):
        mixture = handlers.substitute(fit.declaration.mixture, fit.declaration.guide.values())()[1]
        declared = np.asarray(mixture.component_log_probs(X[:9]))
        rows = np.asarray(mixture.sample(jax.random.PRNGKey(0), (20_000,)))
    each = zip(fit.weights, fit.means, fit.covariances)
    expected = [np.log(w) + multivariate_normal(m, c).logpdf(X[:9]) for w, m, c in each]
    np.testing.assert_allclose(declared.T, expected)
    np.testing.assert_allclose(np.cov(rows.T), np.cov(X.T), atol=0.8)


def test_units_weights_and_batches(fit):
    unit = np.geomspace(1e-5, 1e6, 10)
    moved = ppmix.fit((X + 1e5) * unit, TIED)
    assert moved.elbo + len(X) * np.log(unit).sum() == pytest.approx(fit.elbo, abs=0.01)
    counts = 1 + np.arange(len(X)) % 2
    weighted = ppmix.fit(X, TIED, sample_weight=counts, weighting="counts")
    repeated = ppmix.fit(X.repeat(counts, 0), TIED, weighting="counts")
    assert weighted.elbo == pytest.approx(repeated.elbo)
    assert ppmix.fit(lambda: iter([X[:99], X[99:]]), TIED).elbo == pytest.approx(fit.elbo)


def test_gaps_text_errors_groups_and_noise_together(rng):
    x = pd.DataFrame(np.where(rng.random(X.shape) < 0.1, np.nan, X)).add_prefix("x")
    x["colour"] = np.where(rng.random(len(X)) < 0.5, "red", "blue")
    extras = {"errors": 0.3, "groups": np.arange(len(X)) % 2}
    found = ppmix.fit(x, dnw(covariance="tied_factor", noise=True), **extras)
    assert found.n_components == 3 and ari(Z, found.predict(x, **extras)) > 0.98
    assert not found.impute(x, **extras).isna().any(axis=None)


def test_labels_and_a_spare_component():
    labels = [f"class {j}" if n < 6 else None for n, j in enumerate(Z)]
    assert list(ppmix.fit(X, TIED, labels=labels).predict(X)) == [f"class {j}" for j in Z]
    assert ari(Z, ppmix.fit(X, TIED, n_components=5).clusters(3).predict(X)) == 1


def test_draws_give_each_mean_the_standard_error_of_its_rows(fit):
    means = fit.to_arviz(X, 400, "laplace", log_likelihood=False).posterior["means"].values[0]
    errors = np.sqrt(fit.variances / fit.counts[:, None])
    np.testing.assert_allclose(means.std(0), errors, rtol=0.25)


def test_select_tries_it_in_many_columns():
    both = {"covariance": ("factor", "tied_factor"), "noise": False}
    assert list(ppmix.select(X, **both)) == ["gaussian factor"]
    table = ppmix.select(shared(4, 200, 50, 3, 6)[0], **both)
    assert next(iter(table)) == "gaussian tied_factor" and table.best.n_components == 3


@pytest.mark.parametrize("n, d, k, rank", [(300, 150, 3, 6), (300, 150, 2, 20), (900, 50, 3, 6)])
@pytest.mark.parametrize("kind", ["random", "confounded", "along the factors", "beside text"])
def test_batches_as_covariates_hide_no_clusters(kind, n, d, k, rank, rng):
    x, z = shared(11, n, d, k, rank, gap=1.5)
    batch, effects = rng.integers(3, size=n), rng.normal(0, 2, (3, d))
    if kind == "confounded":
        batch = np.where(rng.random(n) < 0.6, z, batch)
    elif kind == "along the factors":
        effects = 5 * x[[0, k, 2 * k]]
    x = pd.DataFrame(x + effects[batch]).add_prefix("x")
    if kind == "beside text":
        x["sex"] = rng.choice(["f", "m"], n)
    given = {"covariates": {"batch": np.array(["a", "b", "c"])[batch]}}
    assert ari(z, ppmix.fit(x, **given).predict(x, **given)) == 1


def test_the_shared_slopes_are_those_of_least_squares_within_the_clusters(rng):
    c = rng.normal(size=(len(X), 2)) + Z[:, None]
    x = X + c @ rng.normal(0, 3, (2, 10))
    found = ppmix.fit(x, TIED, covariates=c)
    assert ari(Z, found.predict(x, covariates=c)) == 1 and np.diff(found.history).min() > -1e-7
    design = np.column_stack([c, np.eye(3)[Z]])
    expected, squares, *_ = np.linalg.lstsq(design, x)
    np.testing.assert_allclose(found.parameters["coefficients"], [expected[:2].T] * 3, atol=0.05)
    order = found.predict(x, covariates=c)[:3]
    np.testing.assert_allclose(found.parameters["intercepts"][order], expected[2:], atol=0.15)

    errors = np.sqrt(np.outer(squares / len(x), np.linalg.inv(design.T @ design).diagonal()[:2]))
    widths = np.diff(found.intervals(0.9).parameters["coefficients"])[..., 0]
    np.testing.assert_allclose(widths, [2 * 1.645 * errors] * 3, rtol=0.2)


def test_one_regression_has_the_bound_of_untied_analysers(rng):
    c = rng.normal(size=(len(X), 2))
    x = X + c @ rng.normal(size=(2, 10))
    tied, own = (
        ppmix.fit(x, dnw(covariance=name, learn=False), covariates=c, n_components=1, tol=1e-7)
        for name in ("tied_factor", "factor")
    )
    assert tied.elbo == pytest.approx(own.elbo, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "n, d, levels, k, n_strays",
    [(1200, 40, 24, None, 0), (60, 500, 3, None, 0), (80, 500, 3, 3, 0), (200, 40, 3, None, 3)],
    ids=["many batches", "few rows", "a given K", "outliers"],
)
def test_batches_do_not_lead_the_search_astray(n, d, levels, k, n_strays, seed):
    x, z = shared(seed, n, d, 3, 4, gap=1.5)
    rng = np.random.default_rng(100 + seed)
    batch = rng.integers(levels, size=n)
    x += rng.normal(0, 1.5, (levels, d))[batch]
    x[:n_strays] += rng.normal(0, 20, (n_strays, d))
    given = {"covariates": {"batch": [f"batch {b}" for b in batch]}}
    found = ppmix.fit(x, TIED if n < 100 else None, n_components=k, **given)
    assert ari(z[n_strays:], found.predict(x, **given)[n_strays:]) == 1
