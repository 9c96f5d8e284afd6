"""Mixtures of factor analysers, and the choice of a structure for wide tables."""

import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score as ari

import ppmix
from ppmix._sweep import programs, slabs
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows
from ppmix.families.low_rank.misfit import misfit
from ppmix.models import dnw
from ppmix.sklearn import MixtureModel

FACTOR = dnw(covariance="factor")


def subspaces(seed, n, d, ranks, gap=0.0):
    rng = np.random.default_rng(seed)
    z = np.arange(n) % len(ranks)
    x = 0.5 * rng.standard_normal((n, d))
    for j, rank in enumerate(ranks):
        factors = rng.standard_normal(((z == j).sum(), rank))
        x[z == j] += factors @ rng.standard_normal((rank, d)) + gap * rng.standard_normal(d)
    return x, z


def embeddings(seed, n, d, k):
    x, z = subspaces(seed, n, d, [0] * k, gap=0.3)
    return x / np.linalg.norm(x, axis=1, keepdims=True), z


def with_holes(x):
    return np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)


def ranks(fit):
    return sorted(np.count_nonzero(fit.hyper_parameters["relevance"], axis=1))


@pytest.fixture(scope="module")
def small():
    x, z = subspaces(1, 300, 8, [1, 2], gap=2)
    return x, z, ppmix.fit(x, FACTOR)


def test_finds_clusters_that_differ_only_in_their_subspace_and_each_rank():
    x, z = subspaces(2, 600, 60, [1, 2, 5])
    fit = ppmix.fit(x, FACTOR)
    assert ranks(fit) == [1, 2, 5]
    assert ari(z, fit.predict(x)) > 0.95
    assert np.diff(fit.history).min() > -1e-7
    assert fit.clusters().n_clusters == 3
    again = ppmix.fit(x, FACTOR, init=fit, n_components=3)
    assert again.log_evidence == pytest.approx(fit.log_evidence, abs=0.1)


def test_one_gaussian_is_one_component_without_factors():
    fit = ppmix.fit(np.random.default_rng(0).standard_normal((60, 200)), FACTOR)
    assert ranks(fit) == [0]


def test_covariances_are_near_those_of_the_rows(small):
    x, _, fit = small
    for j, covariance in enumerate(fit.covariances):
        expected = np.cov(x[fit.predict(x) == j].T)
        sd = np.sqrt(expected.diagonal())
        assert np.abs((covariance - expected) / np.outer(sd, sd)).max() < 0.25
    np.testing.assert_allclose(fit.variances, fit.covariances.diagonal(axis1=1, axis2=2))


@pytest.mark.parametrize("covariance, found", [("factor", [1, 2]), ("tied_factor", [2])])
def test_elbo_against_numpyro(covariance, found):
    """NumPyro gives the KL. The rows' bound is worked out from the moments of its draws."""
    x = with_holes(subspaces(3, 60, 5, [1, 2], gap=3)[0].round(1))
    fit = ppmix.fit(x, dnw(covariance=covariance), n_components=2)
    assert ranks(fit) == found and fit.resolution.all()

    def one(key):
        trace = handlers.trace(handlers.seed(fit.guide, key)).get_trace()
        values = {name: site["value"] for name, site in trace.items()}
        log_prior = log_density(fit.declaration.mixture, (), {}, values)[0]
        return values, log_density(fit.guide, (), {}, values)[0] - log_prior

    with jax.enable_x64(True):
        draws, kl = jax.jit(jax.vmap(one))(jax.random.split(jax.random.PRNGKey(0), 40_000))
    penalty = fit.declaration.guide.penalty()
    assert np.asarray(kl).mean() == pytest.approx(penalty, abs=0.1)

    draws = {name: np.asarray(values) for name, values in draws.items()}
    tau = draws["unit_precisions"] / fit.data.spread
    loadings = np.sqrt(fit.hyper_parameters["relevance"])[..., None] * draws["unit_loadings"]
    loadings = np.broadcast_to(loadings, (len(tau), 2, *loadings.shape[2:]))
    a = np.concatenate([draws["means"][:, :, None], loadings], axis=2)
    first = np.einsum("sj,skaj->kaj", tau, a) / len(tau)
    second = np.einsum("skaj,skbj->kab", tau[:, None, None] * a, a) / len(tau)
    log_tau, tau = np.log(tau).mean(0), tau.mean(0)
    dither = tau @ (0.1**2 / 12 * (~np.isnan(x)).mean(0))
    bounds = np.zeros((len(x), 2))
    for n, k in np.ndindex(bounds.shape):
        # E ln p is a quadratic form in (1, factors, missing cells), which integrates exactly.
        hole, row = np.isnan(x[n]), np.nan_to_num(x[n])
        form = np.block([[second[k], -first[k]], [-first[k].T, np.diag(tau)]])
        form[1:3, 1:3] += np.eye(2)
        point, free = np.r_[1, 0, 0, row], np.r_[False, True, True, hole]
        inner, pull = form[free][:, free], form[free] @ point
        square = point @ form @ point - pull @ np.linalg.solve(inner, pull)
        constant = log_tau.sum() - (~hole).sum() * np.log(2 * np.pi) - dither
        bounds[n, k] = (constant - square - np.linalg.slogdet(inner)[1]) / 2
    of_rows = logsumexp(bounds + np.log(draws["weights"]).mean(0), axis=1).sum()
    assert fit.elbo == pytest.approx(of_rows - penalty, abs=0.1)


@pytest.mark.parametrize("holes", [False, True])
def test_the_declared_likelihood_against_dense_gaussians(small, holes):
    x, _, fit = small
    x = with_holes(x[:20]) if holes else x[:20]
    values = fit.declaration.guide.values()
    with jax.enable_x64(True):
        mixture = handlers.substitute(fit.declaration.mixture, values)()[1]
        declared = np.asarray(jax.jit(lambda: mixture.component_log_probs(x))())
        if not holes:
            rows = jax.jit(lambda key: mixture.sample(key, (20_000,)))(jax.random.PRNGKey(0))
            np.testing.assert_allclose(np.cov(np.asarray(rows).T), np.cov(small[0].T), atol=0.5)
    for n, k in np.ndindex(declared.shape):
        seen = ~np.isnan(x[n])
        normal = multivariate_normal(fit.means[k, seen], fit.covariances[k][seen][:, seen])
        assert declared[n, k] == pytest.approx(np.log(fit.weights[k]) + normal.logpdf(x[n, seen]))


def test_units_and_offsets_do_not_matter(small):
    x, _, fit = small
    unit = np.geomspace(1e-5, 1e6, 8)
    moved = ppmix.fit((x + 1e5) * unit, FACTOR)
    assert ari(fit.predict(x), moved.predict((x + 1e5) * unit)) == 1
    assert moved.elbo + len(x) * np.log(unit).sum() == pytest.approx(fit.elbo, abs=0.01)


def test_weights_batches_and_labels(small):
    x, z, fit = small
    counts = 1 + np.arange(len(x)) % 3
    weighted = ppmix.fit(x, FACTOR, sample_weight=counts, weighting="counts")
    repeated = ppmix.fit(x.repeat(counts, 0), FACTOR, weighting="counts")
    assert weighted.elbo == pytest.approx(repeated.elbo)
    assert ppmix.fit(lambda: iter([x[:99], x[99:]]), FACTOR).elbo == pytest.approx(fit.elbo)
    labels = [f"class {j}" if n < 10 else None for n, j in enumerate(z)]
    predicted = ppmix.fit(x, FACTOR, labels=labels).predict(x)
    assert list(predicted) == [f"class {j}" for j in z]


def test_a_class_may_have_several_components():
    x, z = subspaces(8, 300, 20, [1, 1, 1], gap=3)
    labels = np.minimum(z, 1)
    fit = ppmix.fit(x, FACTOR, labels=labels)
    assert fit.n_components == 3 and (fit.predict(x) == labels).all()
    again = ppmix.fit(x, FACTOR, labels=labels, init=fit, n_components=3)
    assert again.elbo == pytest.approx(fit.elbo, abs=0.1)


@pytest.mark.parametrize("holes", [False, True])
def test_the_compiled_pass_agrees(small, holes):
    x, _, fit = small
    guide, rows = fit.declaration.guide, Rows(with_holes(x) if holes else x)
    layouts = slabs.EAGER, programs.compiled_layout()._replace(eager_rows=0)
    one, other = (DataPass(rows, guide.observation, how)(guide.components()) for how in layouts)
    assert one.value == pytest.approx(other.value)
    for name, sums in one.sums.items():
        np.testing.assert_allclose(sums, other.sums[name], atol=1e-7)


def test_prediction_against_dense_gaussians(small):
    x, _, fit = small
    parts = list(zip(fit.weights, fit.means, fit.density.covariances))

    def joint(rows, seen):
        return np.transpose(
            [
                w * multivariate_normal(m[seen], c[seen, seen]).pdf(rows[:, seen])
                for w, m, c in parts
            ]
        )

    np.testing.assert_allclose(fit.score_samples(x), np.log(joint(x, slice(8)).sum(1)))
    partial = np.where(np.arange(8) < 3, x, np.nan)
    marginal = joint(x, slice(3))
    np.testing.assert_allclose(fit.score_samples(partial), np.log(marginal.sum(1)))
    guesses = [m[3:] + (x - m)[:, :3] @ np.linalg.solve(c[:3, :3], c[:3, 3:]) for _, m, c in parts]
    expected = np.einsum("nk,knj->nj", marginal / marginal.sum(1, keepdims=True), guesses)
    np.testing.assert_allclose(fit.impute(partial)[:, 3:], expected)
    given = fit.condition(dict(enumerate(x[0, :3])))
    conditional = fit.score_samples(x[:1]) - np.log(marginal[0].sum())
    np.testing.assert_allclose(given.score_samples(x[:1, 3:]), conditional)
    np.testing.assert_allclose(np.cov(fit.sample(50_000, seed=0).T), np.cov(x.T), atol=0.4)


def test_missing_cells_and_noise(small):
    x, z, _ = small
    dirty = np.vstack([with_holes(x), np.random.default_rng(0).uniform(-15, 15, (15, 8))])
    fit = ppmix.fit(dirty, dnw(covariance="factor", noise=True))
    assert ranks(fit) == [1, 2]
    assert ari(np.r_[z, [-1] * 15], fit.predict(dirty)) > 0.98
    assert np.diff(fit.history).min() > -1e-7


def test_rounding_is_taken_out_of_the_variances():
    x = subspaces(4, 3000, 6, [1])[0].round()
    fit = ppmix.fit(x, FACTOR, n_components=1)
    np.testing.assert_allclose(fit.variances[0], x.var(0), rtol=0.01)


def test_saving(small, tmp_path):
    x, _, fit = small
    fit.save(tmp_path / "fit")
    loaded = ppmix.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.score_samples(x), fit.score_samples(x))
    np.testing.assert_array_equal(loaded.covariances, fit.covariances)
    assert loaded.summary() == fit.summary()
    assert loaded.declaration.x.shape == (1, 8)  # so its model was read again


def test_a_saved_file_still_opens():
    """It holds the fit of `small`. Never write it again: if this fails, mend the reader."""
    fit = ppmix.load(Path(__file__).with_name("format_2") / "factor.ppmix")
    x, z = subspaces(1, 300, 8, [1, 2], gap=2)
    assert ari(z, fit.predict(x)) == 1
    assert fit.score_samples(x).mean() == pytest.approx(-8.6758564, abs=1e-6)


def test_a_fit_starts_another_with_its_columns_in_another_order(small):
    x = pd.DataFrame(small[0], columns=list("abcdefgh")).assign(constant=1.0)
    first = ppmix.fit(x, FACTOR)
    for model in (FACTOR, dnw(covariance="diag")):
        second = ppmix.fit(x.iloc[:, ::-1], model, init=first, n_components=2)
        assert ari(first.predict(x), second.predict(x)) == 1


def test_a_given_rank(small):
    assert ranks(ppmix.fit(small[0], dnw(covariance="factor", rank=1), n_components=2)) == [1, 1]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x, fit: ppmix.fit(x, dnw(covariance="factor", rank=8)), "below .* columns, 8"),
        (lambda x, fit: dnw(covariance="factor", rank=0), "rank"),
        (lambda x, fit: dnw(rank=2), "rank needs covariance='factor'"),
        (lambda x, fit: dnw(covariance="factor", scatter=1), "from the rows"),
        (lambda x, fit: ppmix.models.student_t(covariance="factor"), "for Gaussians"),
        (lambda x, fit: ppmix.fit(x, FACTOR, "map"), "needs objective='vb'"),
        (lambda x, fit: ppmix.fit(x, FACTOR, "byy"), "'byy' is not available"),
        (lambda x, fit: ppmix.fit(x, FACTOR, "mml"), "'mml' is not available"),
    ],
)
def test_what_it_cannot_do_is_an_error(small, call, message):
    with pytest.raises(ValueError, match=message):
        call(small[0], small[2])


@pytest.mark.parametrize("objective", ["mml", "byy"])
def test_what_it_cannot_do_is_the_same_error_beside_a_flag(small, objective):
    x = small[0]
    with pytest.raises(ValueError, match=f"'{objective}' is not available for LowRank"):
        ppmix.fit(np.c_[x, np.arange(len(x)) % 2], FACTOR, objective)


def test_draws_give_each_mean_the_standard_error_of_its_rows(small):
    x, fit = small[0], small[2]
    means = fit.to_arviz(x, 400, "laplace", log_likelihood=False).posterior["means"].values[0]
    errors = np.sqrt(fit.variances / fit.counts[:, None])
    np.testing.assert_allclose(means.std(0), errors, rtol=0.25)


def test_compare_samples_an_evidence_above_the_bound(small):
    x, fit = small[0], small[2]
    (entry,) = ppmix.compare([fit], x, draws=400).entries
    assert entry.log_evidence < entry.sampled_evidence < entry.loo
    assert entry.loo < fit.score_samples(x).sum()


def test_select_and_the_estimator(small):
    x = small[0]
    table = ppmix.select(x, covariance=("diag", "factor"), noise=False, n_components=2)
    assert list(table.fits) == ["gaussian factor", *(n for n in table.fits if "diag" in n)]
    assert MixtureModel(covariance_type="factor").fit(x).covariances_.shape == (2, 8, 8)


@pytest.mark.parametrize("n, d, k", [(200, 256, 4), (40, 1000, 2)])
def test_a_wide_table_gets_its_structure_by_evidence(n, d, k):
    x, z = embeddings(5, n, d, k)
    fit = ppmix.fit(x)
    assert ari(z, fit.predict(x)) == 1
    assert "covariance='factor' was chosen" in fit.notes[-1]
    for options in ({"n_components": k}, {"init": z}):
        assert ppmix.fit(x, **options).log_evidence == pytest.approx(fit.log_evidence, abs=1)


def test_the_choice_loses_no_evidence_to_full_covariances():
    x, z = subspaces(6, 120, 32, [0, 0], gap=1)
    x *= np.where(z, 1, 0.1)[:, None]
    fit = ppmix.fit(x)
    assert fit.log_evidence >= ppmix.fit(x, dnw()).log_evidence
    assert "'factor' was chosen" not in fit.notes[-1]


def test_the_misfit_is_what_the_true_covariance_would_gain():
    rng = np.random.default_rng(0)
    d, n = 30, 40_000
    coefficients, psi = rng.normal(size=(1, 3, d)), rng.uniform(0.5, 2, d)
    fitted = coefficients[0, 1:].T @ coefficients[0, 1:] + np.diag(psi)
    root = np.linalg.cholesky(fitted) @ (np.eye(d) + 0.02 * rng.normal(size=(d, d)))
    x = coefficients[0, 0] + rng.normal(size=(n, d)) @ root.T
    ratios = np.linalg.eigvals(np.linalg.solve(fitted, root @ root.T)).real
    divergence = (ratios - 1 - np.log(ratios)).sum() / 2
    rows = Rows(x, rng.uniform(0.5, 2, n), label=np.zeros(n, int))
    assert misfit(rows, coefficients, psi) == pytest.approx(divergence, rel=0.1)


@pytest.mark.parametrize(
    "k, widths, chosen", [(12, [1, 1], "factor"), (12, [1, 1.25], "full"), (3, [1, 1], "full")]
)
def test_many_columns_keep_their_matrices_for_a_better_density_or_intervals(k, widths, chosen):
    rng = np.random.default_rng(3)
    d, z = 130, np.arange(1320) % k
    x = np.einsum("nr,nrd->nd", rng.normal(size=(len(z), 1)), rng.normal(size=(k, 1, d))[z])
    x += 2 * rng.normal(size=(k, d))[z] + rng.normal(size=x.shape) * np.take(widths, z % 2)[:, None]
    fit = ppmix.fit(x, n_components=None if chosen == "factor" else k)
    assert fit.density.family.structure_name == chosen
    assert ari(z, fit.predict(x)) == 1


def test_a_long_table_keeps_full_covariances(small):
    fit = ppmix.fit(small[0], n_components=2)
    assert fit.density.family.structure_name == "full" and not fit.notes


@pytest.mark.parametrize("model", [dnw(covariance="factor", rank=2), dnw(covariance="diag")])
def test_nothing_is_as_large_as_one_matrix(model, tmp_path):
    x, z = subspaces(7, 12, 1300, [0, 0], gap=3)
    x[:, 0] = 1
    tracemalloc.start()
    fit = ppmix.fit(x, model, n_components=2, init=z)
    assert fit.summary() and fit.clusters().n_clusters == 2
    fit.save(tmp_path / "fit")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 1300**2 / 2


def test_far_more_columns_than_rows_give_no_spare_factors():
    x, _ = embeddings(0, 12, 3000, 2)
    assert ranks(ppmix.fit(x, FACTOR, n_components=2, search="prune")) == [0, 0]


def test_analysers_too_large_to_correct_give_the_guide_s_draws_with_a_warning(rng):
    z = np.arange(200) % 2
    x = rng.normal(size=(200, 4)) @ rng.normal(size=(4, 300)) + rng.normal(size=(200, 300))
    x += 3 * z[:, None]
    fit = ppmix.fit(x, ppmix.models.dnw(covariance="factor", rank=4), n_components=2, init=z)
    with pytest.warns(UserWarning, match="may be too narrow"):
        draws = fit.to_arviz(x, draws=50, log_likelihood=False)
    assert float(draws.posterior["weights"].std()) == pytest.approx((0.25 / 200) ** 0.5, rel=0.3)
    with pytest.raises(ValueError, match="posterior='mean_field'"):
        fit.diagnose(x)
