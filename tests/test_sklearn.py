import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import TRIANGLE, blobs, with_holes

import ppmix
from ppmix.sklearn import MixtureClassifier, MixtureModel


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("estimator", [MixtureModel(), MixtureClassifier()], ids=repr)
def test_scikit_learns_own_checks(estimator):
    check_estimator(estimator, on_skip=None)


def test_the_estimator_is_the_librarys_fit():
    frame = pd.DataFrame(with_holes(blobs()[0], 0.1), columns=["u", "v"])
    model = ppmix.models.student_t(df=5)
    estimator = clone(MixtureModel(3, model=model, objective="map")).fit(frame)
    fit = ppmix.fit(frame, model, "map", n_components=3)
    np.testing.assert_allclose(estimator.predict_proba(frame), fit.predict_proba(frame), atol=1e-9)
    assert estimator.fit_.columns == ("u", "v")


def test_a_grid_search_over_a_pipeline_finds_k():
    pipeline = make_pipeline(StandardScaler(), MixtureModel())
    search = GridSearchCV(pipeline, {"mixturemodel__n_components": [1, 2, 3]}, cv=2)
    assert search.fit(blobs()[0]).best_estimator_[-1].n_components_ == 3


def test_samples_come_with_their_components():
    estimator = MixtureModel(3).fit(blobs()[0])
    x, z = estimator.sample(3000)
    means = [x[z == j].mean(0) for j in range(3)]
    np.testing.assert_allclose(means, estimator.means_, atol=0.15)


def test_options_that_a_given_model_would_ignore_are_refused():
    with pytest.raises(ValueError, match="given by name"):
        MixtureModel(model=ppmix.models.dnw(), covariance_type="diag").fit(blobs()[0])


def test_the_classifier_on_iris():
    iris = load_iris()
    scores = cross_val_score(MixtureClassifier(), iris.data, iris.target_names[iris.target], cv=3)
    assert scores.mean() > 0.95


@pytest.mark.parametrize("marker", [-1, np.nan, None])
def test_unlabelled_rows_inform_the_classes(marker):
    x, z = blobs(600)
    y = np.where(np.arange(600) < 12, z, marker)
    classifier = MixtureClassifier(unlabelled=marker).fit(x, y)
    assert classifier.classes_.tolist() == [0, 1, 2]
    np.testing.assert_allclose(classifier.means_, TRIANGLE, atol=0.2)
    assert classifier.score(x, z) > 0.99


def test_minus_one_beside_zero_is_a_class_only_if_that_is_said():
    x, z = blobs()
    with pytest.raises(ValueError, match="unlabelled=-1"):
        MixtureClassifier().fit(x, z - 1)
    assert clone(MixtureClassifier(unlabelled=None)).fit(x, z - 1).score(x, z - 1) > 0.99
    assert MixtureClassifier().fit(x, np.where(z, 1, -1)).classes_.tolist() == [-1, 1]


DAYS = pd.to_datetime(["2024-06-01", "2023-01-01", "2022-03-01"])


@pytest.mark.parametrize(
    "names",
    [
        DAYS,
        DAYS.as_unit("ns"),
        DAYS.tz_localize("CET"),
        DAYS.date,
        DAYS - DAYS[2],
        [b"c", b"b", b"a"],
    ],
    ids=range(6),
)
def test_classes_of_any_type_keep_their_components(names, tmp_path):
    x, z = blobs(90)
    x, z = x[np.argsort(z)], np.sort(z)  # the classes appear in descending order
    y = pd.Series(names)[z].reset_index(drop=True)
    classifier = MixtureClassifier().fit(x, y)
    assert classifier.score(x, y) == 1
    np.testing.assert_allclose(classifier.means_, TRIANGLE[::-1], atol=0.6)
    assert list(classifier.fit_.predict(x)) == list(y)
    classifier.fit_.save(tmp_path / "fit")
    assert ppmix.load(tmp_path / "fit", labels=y).declaration.label.tolist() == (2 - z).tolist()


def test_an_index_in_another_order_is_refused_but_a_fresh_one_is_not():
    x, z = blobs(90)
    frame, y = pd.DataFrame(x), pd.Series(z)
    shuffled = frame.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="index of y"):
        MixtureClassifier().fit(shuffled, y)
    with pytest.raises(ValueError, match="index of sample_weight"):
        MixtureModel(3).fit(shuffled, sample_weight=1 + y)
    classifier = MixtureClassifier().fit(frame[30:].reset_index(drop=True), y[30:])
    assert classifier.score(frame[[1, 0]], y) == 1
    with pytest.raises(ValueError, match="index of y"):
        classifier.score(shuffled[:30], y[30:60])


def test_frames_and_masks_are_read_as_the_library_reads_them():
    x, z = blobs(90)
    holes = with_holes(x, 0.1)
    masked = np.ma.array(np.nan_to_num(holes, nan=99), mask=np.isnan(holes))
    expected = MixtureModel(3).fit(holes).means_
    for same in (masked, list(masked), pl.DataFrame(holes)):
        np.testing.assert_allclose(MixtureModel(3).fit(same).means_, expected)
    with pytest.raises(TypeError, match="'day' is not numeric"):
        MixtureModel().fit(pl.DataFrame(x).with_columns(day=pl.date(2020, 1, 1)))
    y = np.ma.array(np.where(z == 2, 7, z), mask=z == 2)
    assert MixtureClassifier().fit(x, y).classes_.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("marker", "container"),
    [
        (-1, list),
        (np.nan, list),
        (np.nan, lambda y: pd.Series(y, dtype="string")),
        (pd.NA, pd.Series),
    ],
)
def test_a_marker_among_names_is_no_class(marker, container):
    x, z = blobs()
    y = container(["abc"[j] if i % 2 else marker for i, j in enumerate(z)])
    assert MixtureClassifier(unlabelled=marker).fit(x, y).classes_.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("dtype", [float, object, "string"])
def test_empty_labels_without_a_marker_name_the_argument(dtype):
    x, z = blobs()
    y = pd.Series(z).astype(dtype).mask(np.arange(300) == 7)
    with pytest.raises(ValueError, match=r"row 7.*unlabelled=np\.nan"):
        MixtureClassifier().fit(x, y)


@pytest.mark.parametrize("marker", [-1, np.nan, None])
def test_the_score_leaves_out_unlabelled_rows(marker):
    x, z = blobs()
    y = np.where(np.arange(300) % 2, z, marker)
    classifier = MixtureClassifier(unlabelled=marker).fit(x, y)
    assert classifier.score(x, y) == 1
    y[1] = (y[1] + 1) % 3
    assert classifier.score(x, y, 1 + 50 * (np.arange(300) == 1)) == pytest.approx(149 / 200)


def test_weighting_reaches_the_fit():
    x, z = blobs()
    weight = np.full(len(x), 2.5)
    for estimator in (MixtureModel(n_components=3), MixtureClassifier()):
        for weighting, size in ((None, len(x)), ("counts", weight.sum())):
            fit = estimator.set_params(weighting=weighting).fit(x, z, weight).fit_
            assert fit.counts.sum() == pytest.approx(size)
