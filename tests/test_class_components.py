"""A labelled class takes several components where the evidence wants them."""

import numpy as np
import pytest
from support import blobs, numpyro_elbo

import ppmix
from ppmix.models import dnw

# Each class holds two opposite corners, so one Gaussian for each cannot tell them apart.
X, CORNER = blobs(400, [[0, 0], [9, 0], [9, 9], [0, 9]])
Y = np.array(["a", "b"])[CORNER % 2]
FEW = np.where(np.arange(400) % 8 == 0, Y, None)


@pytest.fixture(scope="module")
def fit():
    return ppmix.fit(X, labels=Y)


@pytest.mark.parametrize("objective", ["vb", "byy", "mml"])
@pytest.mark.parametrize("labels", [Y, FEW], ids=["all", "few"])
def test_each_class_gets_both_of_its_corners(labels, objective):
    fit = ppmix.fit(X, objective=objective, labels=labels)
    assert fit.classes == ("a", "b")
    assert fit.component_classes.tolist() == [0, 1, 0, 1]
    assert (fit.predict(X) == Y).all()
    assert fit.predict_proba(X).shape == (400, 2)
    assert fit.clusters().members == ((0, 2), (1, 3))


def test_a_corner_without_labels_is_a_new_cluster():
    fit = ppmix.fit(X, dnw(noise=True), labels=np.where(CORNER == 3, None, FEW))
    assert fit.classes == ("a", "b", "new 1", None)
    assert fit.component_names == ["a", "b", "new 1", "a (2)"]
    assert np.mean(fit.predict(X) == np.where(CORNER == 3, "new 1", Y)) > 0.99


def test_a_given_k_is_shared_among_the_classes(fit):
    assert ppmix.fit(X, labels=Y, n_components=4).elbo == pytest.approx(fit.elbo, abs=0.01)
    assert ppmix.fit(X, labels=Y, n_components=2).component_classes.tolist() == [0, 1]


def test_the_bound_is_that_of_the_rows_with_their_classes(fit):
    for explicit in (True, False):
        assert fit.elbo == pytest.approx(numpyro_elbo(fit, X, explicit, draws=20)[0], abs=1e-3)
    charge = fit.declaration.guide.n_learned / 2 * np.log(400)
    assert fit.log_evidence == pytest.approx(fit.elbo + 2 * np.log(2) - charge)


def test_weights_and_proportions_are_those_of_the_classes(fit):
    batch = X[(Y == "a") | (CORNER == 1)]
    np.testing.assert_allclose(fit.proportions(batch), [2 / 3, 1 / 3], atol=0.01)
    between = [[4.5, 0.0]]
    odds = [np.divide(*fit.predict_proba(between, weights=w)[0]) for w in ([3, 1], "equal")]
    assert odds[0] == pytest.approx(3 * odds[1])


def test_draws_and_saved_files_keep_the_classes(fit, tmp_path):
    fit.save(tmp_path / "fit.ppmix")
    loaded = ppmix.load(tmp_path / "fit.ppmix", labels=Y)
    np.testing.assert_array_equal(loaded.predict_proba(X), fit.predict_proba(X))
    np.testing.assert_allclose(np.ptp(loaded.intervals().means, axis=2), 0.33, rtol=0.2)
    draws = loaded.to_arviz(X, draws=200)
    assert draws.posterior["component"].values.tolist() == ["a", "b", "a (2)", "b (2)"]
    pointwise = draws.log_likelihood["x"].mean(("chain", "draw")).values
    np.testing.assert_allclose(pointwise, fit.score_samples(X), atol=0.5)


def test_a_warm_start_keeps_them(fit):
    again = ppmix.fit(X, labels=Y, n_components=4, init=fit)
    assert again.elbo == pytest.approx(fit.elbo, abs=0.01)


@pytest.mark.parametrize("kind", ["fit", "clusters", "means"])
def test_a_start_without_classes_is_matched_to_them_by_the_labelled_rows(kind):
    blind = ppmix.fit(X)
    init = {"fit": blind, "clusters": blind.predict(X), "means": blind.means}[kind]
    fit = ppmix.fit(X, labels=FEW, n_components=4, init=init)
    assert (fit.predict(X) == Y).all()
    assert fit.elbo == pytest.approx(ppmix.fit(X, labels=FEW).elbo, abs=0.01)


def test_a_class_loses_its_first_component_when_those_rows_are_gone(fit):
    kept = np.linalg.norm(X - fit.means[0], axis=1) > 4.5
    later = ppmix.fit(X[kept], labels=Y[kept], init=fit, search="prune")
    assert later.n_components == 3 and later.counts.min() > 90
    assert (later.predict(X[kept]) == Y[kept]).all()


def test_labelled_rows_without_weight_leave_the_clusters():
    labels, weight = np.where(np.arange(400) == 0, "a", None), np.r_[0, np.ones(399)]
    assert np.sum(ppmix.fit(X, labels=labels, sample_weight=weight).counts > 90) == 4
