"""Which columns are set aside, and how new rows that break them score."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import homogeneity_score
from support import blobs, with_holes

import ppmix
from ppmix.data.redundancy import find_redundant
from ppmix.data.rows import Rows

STORED = {
    "float64": lambda x: x,
    "float32": lambda x: x.astype(np.float32),
    "6 decimals": lambda x: x.round(6),
    "7 digits": np.vectorize(lambda value: float(f"{value:.7g}")),
}


def table(seed):
    x = blobs(seed=seed)[0] + np.array([20, -3])
    return np.column_stack([x, x.sum(1), np.full(300, 0.1), np.zeros(300)])


def aside(x):
    return find_redundant(Rows(x), x[:1000], None).aside.tolist()


def start_and_end(rng, n=1500):
    z, start = rng.integers(3, size=n), 1.7e9 + 8e6 * rng.standard_normal(n)
    return np.column_stack([start, start + 60 * (z + 1) + rng.normal(0, 5, n)]), z


@pytest.mark.parametrize("form", STORED)
def test_a_break_is_graded_and_rounding_is_none(form):
    store = STORED[form]
    fit, plain = ppmix.fit(store(table(0))), ppmix.fit(store(table(0))[:, :2])
    for new in (store(table(1)), table(1).astype(np.float32), store(table(1) * [50, 50, 50, 1, 1])):
        if form in ("float64", "float32") or new.dtype == float:
            np.testing.assert_allclose(fit.score_samples(new), plain.score_samples(new[:, :2]))
    for column in (2, 3, 4):
        broken = table(1)[:1] + np.outer([0.01, -1, 1e6, 1e99], np.eye(5)[column])
        scores = np.r_[fit.outlier_score(store(table(0))).max(), fit.outlier_score(broken)]
        assert (np.diff(scores) > 0).all() and np.isfinite(scores).all()


def test_missing_cells_and_conditions_break_nothing():
    fit, new = ppmix.fit(table(0)), table(1)
    assert fit.outlier_score(with_holes(new, 0.4)).max() < 20
    given = fit.condition({0: new[0, 0]})
    kept, broken = given.outlier_score([new[0, 1:], new[0, 1:] + [0, 1, 0, 0]])
    assert kept < 10 < 100 < broken


def test_a_fit_of_format_1_scores_a_broken_total():
    fit = ppmix.load(Path(__file__).with_name("format_1") / "byy.ppmix")
    exact, rounded, broken = fit.outlier_score([[1, 1, 2], [1, 1, 2.0001], [1, 1, 3]])
    assert exact == rounded < broken - 50


def test_only_rounding_is_set_aside(rng):
    x = start_and_end(rng)[0]
    assert aside(x) == aside(x.round()) == []
    assert aside(np.column_stack([x, x[:, 1] - x[:, 0]])) == [2]
    assert aside((rng.standard_normal((500, 3)) / 10 + 1e5).astype(np.float32)) == []
    parts = rng.dirichlet(np.ones(40), 5000)
    assert aside(parts) == aside(parts.astype(np.float32).astype(float)) == [39]
    assert aside(parts.round(8)) == [39]


@pytest.mark.parametrize("labelled", [True, False])
def test_an_end_time_is_fitted_beside_its_start(labelled, rng):
    x, z = start_and_end(rng)
    fit = ppmix.fit(x, labels=z if labelled else None)
    assert fit.n_components == 3 and homogeneity_score(z, fit.predict(x)) > 0.99
    np.testing.assert_allclose(np.sqrt(fit.covariances @ [1, -1] @ [1, -1]), 5, rtol=0.15)
