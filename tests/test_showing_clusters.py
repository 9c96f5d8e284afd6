"""Clusters in the summary, the pictures, the command and the estimator."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics import roc_auc_score
from support import blobs
from test_clusters import joined, mixture

import ppmix
from ppmix import plots
from ppmix._clusters import clusters as finding
from ppmix.cli import main
from ppmix.sklearn import MixtureModel

# Two Gaussians that blend, and one far from them.
X, Z = blobs(900, [[0, 0], [3, 0], [20, 0]])


@pytest.fixture(scope="module")
def fit():
    return ppmix.fit(X, n_components=3)


@pytest.fixture
def no_pairs(monkeypatch):
    monkeypatch.setattr(finding, "measure_pairs", lambda _: pytest.fail("pairs were measured"))


def owners(summary):
    """The cluster and the component that head each block of the table."""
    heads = [line.split() for line in summary.splitlines() if " weight " in line]
    return [tuple(words[:2]) for words in heads]


def test_the_summary_leads_with_the_clusters(fit):
    assert repr(fit).startswith("Fit(2 clusters, of 3 Gaussian components on")
    assert fit.summary().startswith("2 clusters, of 3 ")
    assert owners(fit.summary()) == [("0", "0"), ("0", "1"), ("1", "2")]
    assert fit.summary(n_clusters=1).startswith("1 cluster, of 3 ")


def test_classes_need_no_pairs(no_pairs, monkeypatch):
    monkeypatch.setattr(finding, "_MOST_QUICK_WORK", 0)
    labelled = ppmix.fit(X, labels=np.array(list("cba"))[Z], n_components=3)
    assert owners(labelled.summary()) == [("a", "0"), ("b", "1"), ("c", "2")]
    assert joined([9] * 3, [0, 1, 9], class_of=[1, 0, 1], names=("a", "b")).members == (
        (1,),
        (0, 2),
    )


def test_a_class_of_two_components_is_one_cluster(ax):
    labels = np.array(list("aba"))[Z]
    labelled = ppmix.fit(X, labels=labels)
    assert repr(labelled).startswith("Fit(2 clusters, of 3 ")
    assert [cluster for cluster, _ in owners(labelled.summary())] == ["a", "a", "b"]
    np.testing.assert_array_equal(labelled.clusters().predict(X), labelled.predict(X))
    plots.mixture(labelled, X, ax=ax)
    assert [text.get_text()[0] for text in ax.get_legend().get_texts()[:2]] == ["a", "b"]


def test_a_huge_fit_prints_without_its_clusters(fit, no_pairs, monkeypatch):
    for k, d in [(2000, 2), (30, 300)]:
        huge = replace(fit, density=mixture([9] * k, np.zeros((k, d))), weights=np.ones(k))
        assert repr(huge).startswith(f"Fit({k} Gaussian components")
    monkeypatch.setattr(finding, "_MOST_QUICK_WORK", 0)
    assert "call fit.clusters()" in fit.summary()


def test_predicting_holds_no_probabilities_of_all_rows(rng):
    k, n = 100, 200_000
    clusters = joined([100] * k, np.arange(k) * 1.5 + np.arange(k) // 2 * 10)
    x = rng.uniform(0, 640, (n, 1))
    clusters.predict(x)  # compiles
    tracemalloc.start()
    best, probability = clusters.most_probable(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n * k * 8 / 5
    chances = clusters.density.predict_proba(x[:999]).reshape(999, -1, 2).sum(2)
    np.testing.assert_array_equal(best[:999], chances.argmax(1))
    np.testing.assert_allclose(probability[:999], chances.max(1))


def test_small_clusters_are_anomalies(rng):
    ordinary = blobs(600, [[-12, 0], [12, 0]])[0]
    x = np.r_[ordinary, 0.1 * rng.standard_normal((20, 2))]
    is_anomaly = np.arange(620) >= 600
    fit = ppmix.fit(x)
    clusters = fit.clusters()
    assert roc_auc_score(is_anomaly, fit.outlier_score(x)) < 0.8
    assert roc_auc_score(is_anomaly, clusters.outlier_score(x)) == 1
    np.testing.assert_allclose(clusters.outlier_score(x, 0.001), fit.outlier_score(x))
    with pytest.raises(ValueError, match="weight of the largest cluster"):
        clusters.outlier_score(x, 0.9)


def test_rows_are_coloured_and_doubted_by_their_cluster(fit, ax):
    plots.mixture(fit, [[0, 0], [1.5, 0], [3, 0], [20, 0]], ax=ax)
    colours = list(map(tuple, ax.collections[0].get_facecolors()))
    assert colours[0] == colours[1] == colours[2] != colours[3]
    assert [text.get_text()[:3] for text in ax.get_legend().get_texts()] == ["0 (", "1 ("]


def test_the_tree_is_cut_between_its_joins(fit, ax):
    within, between, cut = plots.tree(fit, ax=ax).lines
    heights = [max(line.get_ydata()) for line in (within, between)]
    np.testing.assert_array_equal(heights, fit.clusters().linkage[:, 2])
    assert heights[0] < cut.get_ydata()[0] < heights[1]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "1", "2"]


@pytest.mark.parametrize("labels", [None, np.array(["_a", "$b^", "c"])[Z]], ids=["one", "classes"])
def test_a_tree_without_joins(ax, labels):
    k = 1 if labels is None else 3
    plots.tree(ppmix.fit(X, labels=labels, n_components=k), ax=ax)
    assert not ax.lines
    assert len(ax.get_legend().get_texts()) == k


def test_the_command_writes_clusters_beside_components(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(X, columns=["u", "v"]).to_csv("x.csv", index=False)
    assert main(["fit", "x.csv", "-k", "3", "--save", "f", "-o", "out.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["clusters"]["members"] == [[0, 1], [2]]
    written, fit = pd.read_csv("out.csv"), ppmix.load("f")
    assert ari(Z == 2, written.cluster) == 1
    np.testing.assert_array_equal(written.component, fit.predict(X))
    np.testing.assert_allclose(written.probability, 1)

    assert main(["predict", "f", "x.csv", "--n-clusters", "3", "-o", "three.csv"]) == 0
    three = pd.read_csv("three.csv")
    np.testing.assert_array_equal(three.cluster, written.component)
    np.testing.assert_allclose(three.probability, fit.predict_proba(X).max(1))

    written.drop(columns="component").to_csv("old.csv", index=False)
    for scored in ("out.csv", "old.csv"):
        assert main(["fit", scored, "-k", "2", "--n-clusters", "1"]) == 0
        printed = capsys.readouterr().out
        assert "Columns used: u, v\n" in printed
        assert "1 cluster, of 2" in printed
    assert main(["fit", "x.csv", "-k", "2", "--n-clusters", "3", "--save", "f"]) == 1
    assert "at most 2" in capsys.readouterr().err
    assert ppmix.load("f").n_components == 3


def test_the_estimator_offers_both():
    assert set(MixtureModel(3).fit_predict(X)) == {0, 1, 2}
    model = MixtureModel(3, clusters="auto").fit(X)
    assert ari(Z == 2, model.predict(X)) == 1
    assert model.predict_proba(X).shape == (900, 2)
    assert model.predict_proba(X).max() <= 1
    rows, cluster = model.sample(50)
    np.testing.assert_array_equal(cluster, rows[:, 0] > 11)
    assert set(MixtureModel(3, clusters=1).fit_predict(X)) == {0}
    with pytest.raises(ValueError, match="None, 'auto' or a number"):
        MixtureModel(clusters="yes").fit(X)
