"""The options of `fit`, what it reports, and what it refuses."""

import dataclasses
import io
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from support import TRIANGLE, blobs

import ppmix
from ppmix._search import progress
from ppmix._search.search import Search
from ppmix.models import dnw, student_t

X, Z = blobs()
TABLE = pd.DataFrame(X, columns=["a", "b"])


def changed(row, column, value):
    table = TABLE.astype(object if isinstance(value, str) else float)
    table.loc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (changed(7, "b", np.inf), {}, "infinite in row 7, column 'b'"),
        (changed(7, "b", 1e300), {}, "row 7, column 'b'"),
        (changed(9, "a", "n/a"), {}, "column 'a' is not numeric: row 9"),
        ([[1, "two"], [3, 4]], {}, "column 1 is not numeric"),
        (TABLE.assign(c=np.nan), {}, "no value in column 'c'"),
        (TABLE.assign(c=pd.Timestamp("2020-01-01")), {}, "column 'c' is not numeric"),
        (np.empty((0, 2)), {}, "no rows"),
        (np.zeros((3, 3, 3)), {}, "3 dimensions"),
        ([[1, 2], [3]], {}, "differ in length"),
        (X + 1j, {}, "complex"),
        (np.zeros((3, 9000)), {"model": dnw()}, "would not fit in memory: the limit is"),
        (X, {"sample_weight": -np.ones(300)}, "not negative"),
        (X, {"sample_weight": np.ones(5)}, "sample_weight has shape"),
        (X, {"sample_weight": np.zeros(300)}, "zero"),
        (X, {"labels": Z[:5]}, "labels has shape"),
        (X, {"labels": Z, "n_components": 2}, "3 classes, more than n_components=2"),
        (np.tile(X[:4], (9, 1)), {"n_components": 5}, "above the 4 distinct rows"),
        (X, {"n_components": 0}, "at least 1"),
        (X, {"n_components": 2.5}, "whole number"),
        (X, {"n_components": 3, "max_components": 2}, "above max_components"),
        (X, {"objective": "em"}, "objective must be one of"),
        (X, {"model": dnw}, "Call the model's factory"),
        (X, {"model": dnw(dof=0.5)}, "dof must be above 1"),
        (X, {"model": dnw(mean=[1, 2, 3])}, "mean has shape"),
        (X, {"model": dnw(scatter=np.eye(3))}, "scatter has shape"),
        (X, {"tol": -1}, "tol must be"),
        (X, {"init": TRIANGLE, "n_components": 2}, "init has 3 components"),
        (X, {"init": np.zeros((3, 5))}, "init must hold means"),
        (X, {"init": Z, "max_components": 1}, "more than max_components=1"),
        (changed(7, "b", 9.97e36), {}, "column 'b' run from .* to 9.97e"),
        (X, {"init": "kmeans"}, "init must be"),
    ],
)
def test_bad_input_is_named(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ppmix.fit(x, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"concentration": 0},
        {"mean_precision": -1},
        {"mean": np.nan},
        {"scatter": [[1, 2], [2, 1]]},
        {"covariance": "banded"},
        {"df": -2},
        {"resolution": -1},
        {"noise": 0.05},
    ],
)
def test_an_invalid_prior_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        student_t(**options)


def test_wrong_columns_at_prediction_are_named():
    fit = ppmix.fit(TABLE, n_components=3)
    with pytest.raises(ValueError, match=r"lacks the fitted columns \['b'\]"):
        fit.predict(TABLE.rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match="has 2 columns, but x has 3"):
        fit.score_samples(np.zeros((4, 3)))
    with pytest.raises(ValueError, match="infinite in row 7"):
        fit.predict_proba(changed(7, "a", -np.inf))
    with pytest.raises(ValueError, match="no column 'c'"):
        fit.condition({"c": 1})


@pytest.mark.parametrize(
    "x", [X[:, 0], X[:, 0].tolist(), X[:, :1], TABLE["a"], TABLE[["a"]].astype("Float64")]
)
def test_one_column_in_any_form(x):
    np.testing.assert_array_equal(
        ppmix.fit(x, n_components=2).means, ppmix.fit(X[:, 0], n_components=2).means
    )


def test_max_components_is_a_ceiling_and_is_lowered_to_the_rows():
    capped = ppmix.fit(X, max_components=2)
    assert max(capped.path) == capped.n_components == 2
    assert "max_components=2" in capped.summary()
    assert ppmix.fit(X[:4], max_components=50).n_components <= 4


@pytest.mark.parametrize("init", [Z, np.array(list("abc"))[Z], TRIANGLE[::-1], TRIANGLE[:1]])
def test_warm_starts_reach_the_same_fit(init):
    assert ppmix.fit(X, init=init).elbo == pytest.approx(ppmix.fit(X).elbo, abs=0.01)


def test_a_given_k_is_searched_for_only_where_k_means_may_have_failed(monkeypatch):
    searched = []
    improve = Search.improve
    monkeypatch.setattr(
        Search, "improve", lambda search, **how: searched.append(k) or improve(search, **how)
    )
    for k in (2, 3, 4):
        assert ppmix.fit(blobs()[0], n_components=k).n_components == k
    assert searched == [2, 4]


@pytest.mark.parametrize("seed", range(4))
def test_the_fit_is_the_best_of_its_path(seed):
    x = blobs(30, 6 * np.eye(3, 5), seed)[0]
    fit = ppmix.fit(x, objective="byy")
    assert max(fit.path, key=fit.path.get) == fit.n_components


@pytest.mark.parametrize("model", [ppmix.models.dnw(), ppmix.models.student_t()])
def test_overlapping_clusters_converge_in_a_fraction_of_the_plain_sweeps(model):
    x = blobs(4000, [[0, 0], [2, 0]])[0]
    options = {"n_components": 2, "init": [[1, -0.5], [1.1, 0.5]]}
    fit, plain = (
        ppmix.fit(x, model, **options),
        ppmix.fit(x, model, **options, tol=0, max_iter=1500),
    )
    assert fit.elbo > plain.elbo - 0.01
    assert fit.n_iter < np.count_nonzero(plain.history < plain.elbo - 0.01) / 3


def test_a_long_extrapolated_ascent_never_falls(rng):
    x = rng.standard_t(8, size=(2000, 2)) + rng.normal(size=(2, 2))[np.arange(2000) % 2]
    fit = ppmix.fit(x, n_components=4, init=x[:4], search="prune")
    assert fit.n_iter > 40 and np.diff(fit.history).min() > -1e-8


def test_a_plateau_with_spare_components_is_crossed():
    rng = np.random.default_rng(4)
    d, k = rng.choice([2, 5]), rng.integers(1, 5)
    x = rng.normal(size=(2000, d)) + 5 * rng.normal(size=(k, d))[rng.integers(0, k, 2000)]
    fit = ppmix.fit(x, n_components=k + 3)
    assert fit.elbo > ppmix.fit(x, n_components=k + 3, init=fit, tol=1e-7).elbo - 1


def test_pruning_alone_tries_one_k():
    fit = ppmix.fit(X, dnw(0.25), search="prune", max_components=8)
    assert list(fit.path) == [fit.n_components]
    assert 3 <= fit.n_components < 8


def test_running_out_of_sweeps_is_reported():
    with pytest.warns(ppmix.ConvergenceWarning, match="max_iter=2"):
        fit = ppmix.fit(X, n_components=3, init=X[:3], max_iter=2)
    assert not fit.converged and fit.n_iter == 2
    assert "not converged" in repr(fit)


def test_a_fit_cannot_be_changed():
    fit = ppmix.fit(X, n_components=3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.elbo = 0
    with pytest.raises(ValueError, match="read-only"):
        fit.means[0] = 0


def test_the_evidence_adds_the_relabellings_and_charges_for_what_was_learned():
    fit = ppmix.fit(X, dnw(learn="diagonal"))
    assert fit.log_evidence == pytest.approx(fit.elbo + np.log(6) - 4 / 2 * np.log(300))
    assert fit.path[3] == fit.log_evidence
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    ppmix.fit(X, n_components=3)
    assert ("sweeps" in stream.getvalue()) == terminal


def test_a_fit_imports_no_optional_library():
    code = (
        "import sys, ppmix; ppmix.fit(ppmix.datasets.faithful()).summary();"
        "print(*{'arviz', 'matplotlib', 'sklearn', 'pandas', 'skimage'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
