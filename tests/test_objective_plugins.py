"""The objectives as users meet them: hard input, refusals, schedules and plugins of their own."""

import runpy
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import TRIANGLE, blobs, with_holes

import ppmix
from ppmix._sweep import data_pass
from ppmix.distributions import Mixture, MultivariateNormal, Wishart
from ppmix.models import dirichlet, dnw, flat, jeffreys, student_t
from ppmix.objectives import BYY, DirichletBYY, LaplaceVB, MinibatchBYY, PredictiveBYY

ROOT = Path(__file__).parents[1]
X, Z = blobs(150)
CLOSE = blobs(150, TRIANGLE * 0.55)[0]
AT_THREE = {"n_components": 3, "init": TRIANGLE * 0.55, "tol": 1e-10}
FREE = dnw(mean="free", learn="diagonal")

PAPER_FORMS = [
    (jeffreys(), LaplaceVB()),
    (dirichlet(), DirichletBYY()),
    (dirichlet(), DirichletBYY(learn=True)),
    (FREE, PredictiveBYY()),
    (dnw(learn="diagonal"), MinibatchBYY(batch_size=75)),
]
POINT_FITS = [(m, o) for m in (flat(), jeffreys(), dnw()) for o in ("map", "mml", "byy")]


def assert_same(fit, other, atol):
    for name in ("weights", "means", "covariances"):
        np.testing.assert_allclose(getattr(fit, name), getattr(other, name), atol=atol)


@pytest.mark.parametrize(("model", "objective"), [*PAPER_FORMS, *POINT_FITS[-3:]], ids=repr)
def test_finds_the_clusters_and_predicts_without_a_bound(model, objective):
    fit = ppmix.fit(X, model, objective)
    assert fit.n_components == 3
    assert fit.elbo is None
    assert fit.log_evidence is None
    np.testing.assert_array_equal(fit.predict(X), np.array([0, 2, 1])[Z])
    assert np.isfinite(fit.score_samples(fit.sample(20, seed=0))).all()
    assert fit.impute([[np.nan, 7.0]])[0, 0] == pytest.approx(4, abs=0.5)
    assert fit.condition({1: 7.0}).weights.argmax() == 1
    assert fit.objective in fit.summary()


@pytest.mark.parametrize(("model", "objective"), PAPER_FORMS, ids=repr)
def test_units_and_repeats_do_not_matter(model, objective):
    repeats, scale = 1 + np.arange(150) % 2, np.array([1e4, 1e-3])
    options = {"n_components": 3, "tol": 0, "max_iter": 8}
    weighted = ppmix.fit(X, model, objective, sample_weight=repeats, init=TRIANGLE, **options)
    moved = ppmix.fit(
        X.repeat(repeats, 0) * scale, model, objective, init=TRIANGLE * scale, **options
    )
    np.testing.assert_allclose(moved.means / scale, weighted.means, atol=1e-6)
    np.testing.assert_allclose(moved.weights, weighted.weights, atol=1e-6)


@pytest.mark.parametrize(("model", "objective"), PAPER_FORMS[2:4], ids=repr)
def test_the_compiled_pass_agrees_on_partly_labelled_rows(model, objective, monkeypatch):
    labels = np.where(np.arange(150) % 4, np.nan, Z)
    options = {"labels": labels, "n_components": 3, "tol": 0, "max_iter": 10}
    eager = ppmix.fit(CLOSE, model, objective, **options)
    np.testing.assert_allclose(eager.means, TRIANGLE * 0.55, atol=0.5)
    assert eager.history[-1] > eager.history[0] + 0.1
    monkeypatch.setattr(data_pass, "MOST_EAGER_ROWS", 0)
    assert_same(ppmix.fit(CLOSE, model, objective, **options), eager, 1e-8)


@pytest.mark.parametrize(("model", "objective"), [*POINT_FITS, *PAPER_FORMS], ids=repr)
def test_duplicated_rows_collapse_nothing(model, objective):
    x = np.r_[X, np.tile([20.1, 3.0], (30, 1))]
    start = np.r_[TRIANGLE, x[-1:]]
    options = {"n_components": 4, "init": start, "tol": 0, "max_iter": 60}
    fit = ppmix.fit(x, model, objective, weighting="counts", **options)
    assert fit.counts[-1] == pytest.approx(30, abs=0.1)
    assert np.isfinite(fit.history).all()
    assert np.linalg.eigvalsh(fit.covariances).min() > fit.data.floor.min() / 400


@pytest.mark.parametrize(("model", "objective"), [*POINT_FITS[3:], *PAPER_FORMS], ids=repr)
def test_fewer_rows_than_columns_give_a_covariance_on_their_scale(model, objective, rng):
    fit = ppmix.fit(rng.standard_normal((5, 10)), model, objective)
    assert fit.converged
    assert 0 < np.linalg.eigvalsh(fit.covariances).min() < np.abs(fit.covariances).max() < 100


def test_mml_keeps_clusters_whose_parameters_a_prior_determines():
    fit = ppmix.fit(blobs(60, np.eye(3, 10) * 30)[0], dnw(), "mml")
    np.testing.assert_allclose(fit.weights, [1 / 3] * 3, atol=1e-6)


@pytest.mark.parametrize(("model", "n"), [(dnw(), 24), (jeffreys(), 60)], ids=repr)
def test_mml_says_when_it_cannot_keep_small_clusters(model, n):
    x = blobs(n, np.eye(3, 10) * 30)[0]
    fit = ppmix.fit(x, model, "mml")
    assert fit.n_components == 1
    assert any("MML cannot keep small clusters" in note for note in fit.notes)
    assert not ppmix.fit(X, model, "mml", n_components=3, init=TRIANGLE).notes


def test_mml_on_jeffreys_prior_takes_half_a_row_for_each_parameter():
    fit = ppmix.fit(CLOSE, jeffreys(), "mml", **AT_THREE)
    np.testing.assert_allclose(fit.weights, (fit.counts - 2.5) / (150 - 7.5), atol=1e-6)


def test_bic_does_not_charge_in_full_for_covariances_that_the_prior_ties():
    assert ppmix.fit(blobs(240, np.eye(3, 20) * 14)[0], objective="map").n_components == 3


@pytest.mark.parametrize(
    ("model", "objective"), [(flat(), "vb"), (flat(), "mml"), (jeffreys(True), "mml")], ids=repr
)
def test_cells_that_are_maximum_likelihood(model, objective):
    fit = ppmix.fit(CLOSE, model, objective, **AT_THREE)
    assert_same(fit, ppmix.fit(CLOSE, flat(), "map", **AT_THREE), 1e-5)


@pytest.mark.parametrize(("objective", "dof"), [("vb", 6.0), ("map", 5.0), ("mml", 5.0)])
def test_free_means_are_the_limit_of_a_sharp_prior_on_each(objective, dof):
    """At a point, that prior's |T|^(1/2) remains, which is worth one degree of freedom."""
    free = ppmix.fit(CLOSE, dnw(0.25, "free", dof=6, scatter=2), objective, **AT_THREE)

    def sharp(x, n_components):
        weights = numpyro.sample("weights", dist.Dirichlet(np.full(3, 0.25)))
        prior = Wishart(dof, rate_matrix=2 * np.eye(2)).expand((3,))
        precisions = numpyro.sample("precisions", prior.to_event(1))
        prior = MultivariateNormal(np.array(free.means), precision_matrix=1e9 * precisions)
        means = numpyro.sample("means", prior.to_event(1))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("x", Mixture(weights, means, precisions), obs=x)

    limit = ppmix.fit(CLOSE, sharp, objective, **AT_THREE)
    assert_same(limit, free, 1e-4)


def test_minibatches_of_all_the_rows_lead_where_the_batch_step_does(monkeypatch):
    monkeypatch.setattr(data_pass.DataPass, "minibatches", lambda self, size, rng: [self] * 5)
    model = dnw(learn="diagonal")
    steps = ppmix.fit(CLOSE, model, MinibatchBYY(step_size=0.3), **AT_THREE)
    assert_same(steps, ppmix.fit(CLOSE, model, BYY(), **AT_THREE), 1e-4)


@pytest.mark.parametrize(
    ("model", "size"), [(flat(), 1), (student_t(noise=True), 10), (dnw(covariance="diag"), 10**6)]
)
def test_minibatches_climb_from_a_poor_start_to_near_the_batch_fit(model, size):
    options = {"n_components": 3, "init": [[-1, 2], [2, -1], [5, 5]]}
    steps = ppmix.fit(CLOSE, model, MinibatchBYY(size), **options)
    best = ppmix.fit(CLOSE, model, BYY(), **options)
    assert steps.converged
    assert steps.history[0] < best.history[-1] - 15
    assert best.history[-1] - 8 < steps.history[-1] < best.history[-1] + 0.01


@pytest.mark.parametrize(
    ("model", "objective", "remedy"),
    [
        (dnw(), "laplace-vb", "jeffreys"),
        (flat(), "laplace-vb", "jeffreys"),
        (jeffreys(noise=True), "laplace-vb", "no noise"),
        (jeffreys(), "dirichlet-byy", "Dirichlet prior"),
        (dnw(weights="stick_breaking"), "dirichlet-byy", "Dirichlet prior"),
        (dnw(), "predictive-byy", "mean='free'"),
        (flat(), "predictive-byy", "mean='free'"),
        (student_t(mean="free"), "predictive-byy", "mean='free'"),
        (dnw(mean="free", covariance="diag"), "predictive-byy", "full covariances"),
    ],
    ids=repr,
)
def test_a_plugin_refuses_a_model_that_it_cannot_serve(model, objective, remedy):
    with pytest.raises(ValueError, match=remedy):
        ppmix.fit(X, model, objective)


def test_eq37_refuses_missing_cells():
    with pytest.raises(ValueError, match="missing cells"):
        ppmix.fit(with_holes(X), FREE, PredictiveBYY())


@pytest.mark.parametrize(
    "make",
    [
        lambda: MinibatchBYY(batch_size=0),
        lambda: MinibatchBYY(step_size=0),
        lambda: MinibatchBYY(step_size=2),
        lambda: DirichletBYY(learn="yes"),
        lambda: dnw(mean="free", mean_precision=1),
    ],
)
def test_bad_options_are_named(make):
    with pytest.raises(ValueError, match=r"batch_size|step_size|learn|mean_precision"):
        make()


def test_the_annealing_example(capsys):
    path = ROOT / "guides" / "annealing.py"
    example = runpy.run_path(str(path), run_name="__main__")
    assert len(path.read_text().splitlines()) < 60
    assert "3 Gaussian components" in capsys.readouterr().out
    annealed, x, model = example["fit"], example["x"], example["model"]
    assert annealed.elbo == pytest.approx(ppmix.fit(x, model).elbo, abs=0.01)
    assert annealed.elbo > ppmix.fit(x, model, n_components=3, init=example["start"]).elbo + 100
