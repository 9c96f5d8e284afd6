"""`compare` and `select`."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaln, logsumexp
from support import blobs, exact_evidence, with_holes

import ppmix
from ppmix import models

X, Z = blobs(150)
NEW = blobs(300, seed=1)[0]
PRIOR = {"mean": np.zeros(2), "mean_precision": 0.05, "dof": 6.0, "scatter": 4 * np.eye(2)}


@pytest.fixture(scope="module")
def fits():
    return {f"K = {k}": ppmix.fit(X, n_components=k) for k in (1, 3, 2)}


def enumerated_evidence(x, k, concentration):
    """ln p(x), summed over every assignment of the rows."""
    terms = []
    for z in map(np.array, product(range(k), repeat=len(x))):
        counts = np.bincount(z, minlength=k)
        term = (gammaln(concentration + counts) - gammaln(concentration)).sum()
        terms.append(term + sum(exact_evidence(x[z == j], **PRIOR) for j in np.unique(z)))
    return logsumexp(terms) + gammaln(k * concentration) - gammaln(k * concentration + len(x))


@pytest.mark.parametrize(("gap", "slack"), [(10, 0.01), (5, 0.5)])
def test_the_evidence_is_that_of_exact_enumeration(gap, slack):
    x = blobs(10, [[-gap / 2, 0], [gap / 2, 0]], seed=3)[0]
    model = models.dnw(concentration=1.0, **PRIOR)
    table = ppmix.compare({k: ppmix.fit(x, model, n_components=k) for k in (1, 2)}, x)
    for entry in table.entries:
        exact = enumerated_evidence(x, entry.name, 1.0)
        assert -1e-9 < exact - entry.log_evidence < (slack if entry.name == 2 else 1e-9)
        assert entry.sampled_evidence == pytest.approx(exact, abs=slack / 2)


def test_loo_is_that_of_exact_refits():
    x = X[:40]
    whole = exact_evidence(x, **PRIOR)
    exact = sum(whole - exact_evidence(np.delete(x, i, 0), **PRIOR) for i in range(40))
    entry = ppmix.compare([ppmix.fit(x, models.dnw(**PRIOR), n_components=1)], x).entries[0]
    assert entry.loo == pytest.approx(exact, abs=0.2) and entry.loo_khat < 0.7


def test_loo_of_many_rows_is_estimated_from_a_sample():
    x = blobs(5000, [[0, 0]], seed=2)[0]
    fit = ppmix.fit(x, models.dnw(**PRIOR), n_components=1)
    # Each of the 5 parameters costs one nat.
    expected = fit.score_samples(x).sum() - 5
    assert ppmix.compare([fit], x, draws=500).entries[0].loo == pytest.approx(expected, abs=3)


def test_the_table_ranks_by_evidence(fits):
    table = ppmix.compare(fits, held_out=NEW)
    frame = table.to_frame()
    assert table.best is fits["K = 3"] is table[table.best_name] and table.by == "log_evidence"
    assert list(frame.index) == list(table) == sorted(fits, key=lambda n: -fits[n].log_evidence)
    assert frame.difference.iloc[0] == 0 and frame.probability.sum() == pytest.approx(1)
    for name, fit in fits.items():
        assert frame.log_evidence[name] == fit.log_evidence
        assert frame.held_out[name] == pytest.approx(fit.score_samples(NEW).mean())
    assert f"{table.best.log_evidence:.2f}" in repr(table).splitlines()[1]


def test_names_stay_text(fits):
    table = ppmix.compare({"<script>&\n\x1b[2J": fits["K = 3"], ("a", 1): fits["K = 1"]})
    assert "&lt;script&gt;&amp;" in table._repr_html_() and "<script" not in table._repr_html_()
    assert "\x1b" not in repr(table) and len(repr(table).splitlines()) == 4
    assert table.to_frame().index[1] == ("a", 1)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (lambda: ppmix.fit(X[1:]), "different rows or weights"),
        (lambda: ppmix.fit(X * [1, -1]), "different rows or weights"),
        (lambda: ppmix.fit(X, sample_weight=np.resize([0.5, 1.5], 150)), "rows or weights"),
        (lambda: ppmix.fit(X, labels=Z), "different labels"),
        (lambda: ppmix.fit(X, models.jeffreys()), "improper prior"),
        (lambda: ppmix.fit(X, objective="byy"), "no bound"),
    ],
)
def test_evidences_that_mean_different_things_are_refused(fits, other, reason):
    pair = {"one": fits["K = 1"], "other": other()}
    with pytest.raises(ValueError, match=f"{reason}.*held_out="):
        ppmix.compare(pair)
    table = ppmix.compare(pair, held_out=NEW)
    assert table.by == "held_out" and "log_evidence" not in table.to_frame()
    assert table.entries[0].held_out > table.entries[1].held_out and reason in table.notes[0]


def test_order_and_repeats_are_the_same_data():
    x, weight = with_holes(X), np.arange(150) % 3
    label = np.where(np.arange(150) % 2, Z, np.nan)
    one = ppmix.fit(x, sample_weight=weight, labels=label)
    other_nans = np.where(np.isnan(x), -np.nan, x)
    other = ppmix.fit(other_nans.repeat(weight, 0)[::-1], labels=label.repeat(weight)[::-1])
    assert ppmix.compare([one, other]).entries[1].difference == pytest.approx(0, abs=0.05)


def test_point_estimates_are_ranked_by_loo(fits):
    point = ppmix.fit(X, models.flat(), n_components=3)
    assert ppmix.compare([fits["K = 1"], point], X, by="loo", draws=500).best is point


def test_bad_input_names_the_remedy(fits):
    frame = pd.DataFrame(X, columns=["a", "b"])
    for call, error, message in [
        (lambda: ppmix.compare({}), ValueError, "no fits"),
        (lambda: ppmix.compare(fits["K = 1"]), TypeError, "name: fit"),
        (lambda: ppmix.compare({"a": 3}), TypeError, "not the result"),
        (lambda: ppmix.compare(fits, NEW), ValueError, "not the fitted rows.*held_out"),
        (lambda: ppmix.compare(fits, by="loo"), ValueError, "needs the fitted rows"),
        (lambda: ppmix.compare([ppmix.fit(frame[[c]]) for c in "ab"]), ValueError, "columns"),
        (lambda: ppmix.select(X, covariance="round"), ValueError, "one of"),
        (lambda: ppmix.select(X, family=[]), ValueError, "one of"),
        (lambda: ppmix.select(X, objective="byy"), TypeError, "ppmix.compare"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_select_finds_the_family_the_structure_and_k():
    x = blobs(600, seed=4, df=3)[0] * [1, 0.5]
    x[:, 1] += 0.4 * x[:, 0]
    table = ppmix.select(x)
    best = table.entries[0]
    assert len(table) == 16 and (best.family, best.n_components) == ("Student-t", 3)
    assert best.covariance == "tied"
    assert table.best.log_evidence > ppmix.fit(x, models.student_t()).log_evidence - 1


def test_select_leaves_only_the_hopeless_unfinished_and_says_so():
    x = blobs(600, seed=4)[0] @ [[1, 0.9], [0, 0.1]]
    table = ppmix.select(x, family="gaussian", covariance=["full", "tied", "spherical"])
    left = [entry for entry in table.entries if not table[entry.name].converged]
    assert {entry.covariance for entry in left} == {"spherical"}
    for entry in left:
        assert entry.difference < -30 and "unfinished" in table[entry.name].stop_reason
        assert any(entry.name in note and "too low" in note for note in table.notes)


def test_select_follows_a_structure_that_wins_only_with_more_components():
    rng = np.random.default_rng(0)
    centres = np.array([(2.8 * i, 9 * j) for i in range(4) for j in range(3)])
    x = centres[np.arange(1200) % 12] + rng.normal(size=(1200, 2))
    x = x @ [[1, 1], [-1, 1]]
    table = ppmix.select(x, family="gaussian", covariance=["full", "spherical"], noise=False)
    alone = ppmix.fit(x, models.dnw(covariance="spherical"))
    assert table["gaussian full"].n_components < alone.n_components
    assert table.best_name == "gaussian spherical"
    assert table.best.log_evidence > alone.log_evidence - 1


def test_as_many_equal_spheres_as_columns_are_not_read_as_tied():
    half = np.random.default_rng(0).normal(size=(100, 2)) + 5
    fit = ppmix.fit(np.r_[half, -half], models.dnw(covariance="spherical"), n_components=2)
    assert fit.routes == ppmix.fit(X, models.dnw(covariance="spherical"), n_components=2).routes


def test_select_passes_options_on_and_skips_twins_in_one_column():
    table = ppmix.select(X[:, 0], family="gaussian", noise=False, max_components=2)
    assert list(table.to_frame().covariance.sort_values()) == ["full", "tied"]
    assert table.best.n_components <= 2
