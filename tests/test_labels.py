"""Training with labels, classification, and new proportions."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaln
from support import blobs, exact_evidence

import ppmix
from ppmix.models import dnw, student_t

X, Z = blobs()


def test_with_every_label_the_elbo_is_the_exact_joint_evidence():
    prior = {"mean": np.array([4.0, 2.0]), "mean_precision": 0.1, "dof": 3.0, "scatter": np.eye(2)}
    fit = ppmix.fit(X, dnw(1.0, **prior), labels=Z)
    exact = sum(exact_evidence(X[j == Z], **prior) for j in range(3))
    exact += gammaln(3) - gammaln(303) + 3 * gammaln(101)
    assert fit.elbo == pytest.approx(exact, abs=1e-8)
    assert fit.log_evidence == fit.elbo


@pytest.mark.parametrize("objective", ["vb", "map", "mml", "byy"])
@pytest.mark.parametrize("model", [dnw(), student_t()], ids=repr)
def test_a_few_labels_name_their_clusters_and_the_rest_are_new(model, objective):
    names = np.array(["new 1", "cat", None], dtype=object)
    labels = np.where(np.arange(300) < 20, names[Z], None)
    fit = ppmix.fit(X, model, objective, labels=labels)
    assert fit.classes == ("cat", "new 1", "new 2")
    assert (fit.predict(X) == np.array(["new 1", "cat", "new 2"])[Z]).mean() > 0.99


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (2 * Z - 1, (-1, 1, 3)),
        (np.ma.array(Z, mask=Z == 0), (1, 2, 3)),
        (np.where(Z == 2, np.nan, Z), (0.0, 1.0, "new 1")),
        (pd.Series([[5, -1, None][z] for z in Z], dtype=object), (-1, 5, 6)),
        (pd.Series([["a", "b", None][z] for z in Z], dtype="string"), ("a", "b", "new 1")),
        (pd.Categorical.from_codes(Z, ["a", "b", "c"]), ("a", "b", "c")),
        ([(int(z), "x") for z in Z], tuple(dict.fromkeys((int(z), "x") for z in Z))),
    ],
)
def test_any_hashable_is_a_class(labels, classes):
    fit = ppmix.fit(X, labels=labels)
    assert fit.classes == classes
    assert list(fit.predict(X[:9])) == [classes[j] for j in fit.predict_proba(X[:9]).argmax(1)]
    assert len(set(zip(fit.predict(X), Z))) == 3


def test_noise_is_none_beside_classes():
    fit = ppmix.fit(X, dnw(noise=True), labels=Z - 1, unlabelled=None)
    assert fit.classes == (-1, 0, 1, None)
    assert list(fit.predict([[0, 0], [300, 300]])) == [-1, None]


@pytest.mark.parametrize("objective", ["vb", "map", "mml", "byy"])
def test_a_class_with_one_row_is_kept(objective):
    fit = ppmix.fit(np.vstack([X, [20, 20]]), objective=objective, labels=[*Z, 9])
    assert fit.classes == (0, 1, 2, 9)
    assert fit.predict([[20, 20]]) == 9


def test_a_rare_class_among_many_rows_is_kept():
    x, z = blobs(30_000)
    x[777], z[777] = [20, 20], 3
    assert ppmix.fit(x, labels=z).predict([[20, 20]]) == 3


def test_new_proportions_beat_counting_predictions(rng):
    centres = np.array([[0, 0], [2, 0], [1, 2]])
    x, z = blobs(3000, centres)
    fit = ppmix.fit(x, labels=z)
    shares = np.array([0.8, 0.15, 0.05])
    z = rng.choice(3, 4000, p=shares)
    batch = centres[z] + rng.standard_normal((4000, 2))
    found = fit.proportions(batch)
    np.testing.assert_allclose(found, shares, atol=0.025)
    assert abs((fit.predict(batch) == 0).mean() - 0.8) > 0.08
    assert (fit.predict(batch, found) == z).mean() > (fit.predict(batch) == z).mean() + 0.05


def test_equal_weights_take_the_class_sizes_out():
    fit = ppmix.fit(X, labels=Z, sample_weight=1 + 3 * (Z == 0))
    odds = fit.predict_proba([[4, 2]]) / fit.weights
    np.testing.assert_allclose(fit.predict_proba([[4, 2]], "equal"), odds / odds.sum())


def test_the_posterior_over_k_follows_its_prior():
    fit = ppmix.fit(X)
    even = fit.k_posterior(method="bound")
    keen = fit.k_posterior(lambda k: 1e3**k if k < 5 else 0, method="bound")
    assert max(even, key=even.get) == 3 and sum(even.values()) == pytest.approx(1)
    assert keen[4] / keen[3] == pytest.approx(1e3 * np.exp(fit.path[4] - fit.log_evidence))
    with pytest.raises(ValueError, match="needs the evidence"):
        ppmix.fit(X, objective="map", n_components=3).k_posterior()


@pytest.mark.parametrize("objective", ["vb", "map", "mml", "byy"])
def test_a_class_with_fewer_rows_than_parameters_keeps_a_weight(objective):
    x, z = blobs(150, 6 * np.eye(3, 4))
    kept = (z < 2) | (np.cumsum(z == 2) <= 3)
    fit = ppmix.fit(x[kept], objective=objective, labels=z[kept])
    assert 0.01 < fit.weights[2] < 0.05
    assert np.mean(fit.predict(x) == z) > 0.95
