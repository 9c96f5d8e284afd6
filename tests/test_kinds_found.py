"""Which kind a column gets, and that a column that is unrelated to the clusters splits none."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score as ari
from support import blobs

import ppmix
from ppmix.data.describing import describe
from ppmix.data.rows import Rows
from ppmix.data.table import as_table
from ppmix.models import DNW, dnw, flat

N = 900
X, Z = blobs(N)
UNRELATED = {
    "flag": lambda rng: rng.random(N) < 0.1,
    "one-hot": lambda rng: np.eye(4)[rng.integers(4, size=N)],
    "Likert": lambda rng: rng.choice(5, (N, 3), p=[0.05, 0.1, 0.15, 0.3, 0.4]),
    "zeros": lambda rng: np.where(rng.random(N) < 0.4, 0, rng.gamma(2, 2, N)),
    "limit": lambda rng: np.minimum(rng.normal(50, 8, N).round(), 55),
}


def kinds_of(*columns, model=None):
    table = as_table(np.column_stack(columns))
    return describe(Rows(table.values), table, (model or dnw()).rules, False).summary.kinds


def groups_in(kinds):
    return sorted(sorted(set(one.column.tolist())) for _, one in kinds.categories.each())


@pytest.mark.parametrize("name", UNRELATED)
def test_an_unrelated_column_splits_nothing(name, rng):
    x = np.column_stack([X, UNRELATED[name](rng)])
    for k in (None, 3):
        fit = ppmix.fit(x, n_components=k)
        assert fit.means.shape == (3, x.shape[1]) and ari(Z, fit.predict(x)) > 0.99
    np.testing.assert_allclose(fit.weights @ fit.means, x.mean(0), rtol=0.03, atol=0.01)


@pytest.mark.parametrize("name", UNRELATED)
@pytest.mark.parametrize("extra", ["covariates", "one error", "each cell's error"])
def test_nor_does_it_with_covariates_or_errors(name, extra, rng):
    x = np.column_stack([X, UNRELATED[name](rng)])
    extras = {
        "covariates": {"covariates": rng.normal(50, 9, N)},
        "one error": {"errors": 0.1},
        "each cell's error": {"errors": 0.02 * np.abs(x)},
    }[extra]
    fit = ppmix.fit(x, **extras)
    assert ari(Z, fit.clusters().predict(x, **extras)) > 0.97
    assert fit.kinds == ppmix.fit(x, n_components=1).kinds


def test_the_errors_of_a_category_change_nothing(rng):
    x = np.column_stack([X, UNRELATED["Likert"](rng), UNRELATED["zeros"](rng)])
    on_numbers = np.where(x == 0, 0, [0.3] * X.shape[1] + [0, 0, 0, 0.3])
    fit, other = (ppmix.fit(x, errors=errors, n_components=3) for errors in (0.3, on_numbers))
    assert fit.elbo == pytest.approx(other.elbo, abs=0.01)
    scores = [fit.score_samples(x, errors=errors) for errors in (0.3, on_numbers)]
    np.testing.assert_allclose(*scores)
    drawn = fit.sample(500, seed=0, errors=0.3)
    assert set(drawn[:, -2]) == {0, 1, 2, 3, 4}
    assert np.mean(drawn[:, -1] == 0) == pytest.approx(0.4, abs=0.08)


def test_a_rating_is_a_measurement_only_if_that_is_said(rng):
    items = UNRELATED["Likert"](rng)
    x = {"u": X[:, 0], "q": items[:, 0]}
    fit = ppmix.fit(x, errors={"q": 0.5}, n_components=1)
    assert fit.kinds["q"] == "categorical" and "errors of ['q'] are not used" in fit.notes[0]
    said = ppmix.fit(x, dnw(kinds="numeric"), errors={"q": 0.5}, n_components=1)
    assert said.variances[0, 1] == pytest.approx(x["q"].var() - 0.25, rel=0.05)
    with pytest.raises(ValueError, match="errors= needs a numeric column"):
        ppmix.fit(items, errors=0.5)


@pytest.mark.parametrize("slopes", [(0, 0), (1, 1), (1, -1)])
def test_amounts_that_have_slopes_keep_their_units(slopes, rng):
    c, z = rng.uniform(0, 4, N) - 2, np.arange(N) % 2
    amounts = 2 * any(slopes) + np.take(slopes, z) * c + rng.lognormal(0, 0.8, N)
    x = np.column_stack([8 * z + rng.normal(size=N), np.where(rng.random(N) < 0.4, 0, amounts)])
    fit = ppmix.fit(x, covariates=c, n_components=2)
    assert ("a power of the distance" in "".join(fit.notes)) == (not any(slopes))
    found = fit.parameters["coefficients"][fit.means[:, 0].argsort(), 1, 0]
    np.testing.assert_allclose(found, slopes, atol=0.2)
    drawn = fit.sample(N, seed=5, covariates=c)
    assert drawn[:, 1].mean() == pytest.approx(x[:, 1].mean(), rel=0.15)


def test_an_unrelated_text_of_many_levels_merges_nothing(rng):
    x, z = blobs(N, [[0, 0], [3.5, 0]])
    frame = pd.DataFrame(x).assign(town=rng.zipf(1.3, N).clip(max=150)).astype({"town": "category"})
    fit = ppmix.fit(frame)
    assert fit.n_components == 2 and ari(z, fit.predict(frame)) > 0.8


def test_related_flags_and_spikes_inform(rng):
    x, z = blobs(N, [[0, 0], [2, 0]])
    is_on = rng.random((N, 2)) < np.array([0.1, 0.9])[z, None]
    table = np.column_stack([x, is_on[:, 0], is_on[:, 1] * rng.gamma(4, 2, N)])
    fit = ppmix.fit(table)
    assert fit.n_components == 2 and ari(z, fit.predict(table)) > 0.8


@pytest.mark.parametrize("first", [0, 1], ids=["all levels", "no reference"])
def test_indicators_are_one_category_in_any_order_and_unit(first, rng):
    hot = np.hstack([np.eye(m)[rng.integers(m, size=N)][:, first:] for m in (3, 20)])
    order = rng.permutation(hot.shape[1])
    few = np.flatnonzero(order < 3 - first).tolist()
    many = np.flatnonzero(order >= 3 - first).tolist()
    kinds = kinds_of(3 * hot[:, order] - 1)
    assert groups_in(kinds) == sorted([few, many]) and kinds.categories.sizes.tolist() == [3, 20]


def test_rare_flags_that_miss_each_other_by_chance_stay_apart(rng):
    assert len(groups_in(kinds_of(X, rng.random((N, 30)) < 0.01))) == 30
    hot = np.eye(8)[rng.integers(8, size=N)][:, 1:]
    assert groups_in(kinds_of(np.arange(N) < 3, hot)) == [[0], list(range(1, 8))]


def test_units_and_offsets_do_not_matter(rng):
    x = np.column_stack([X, *(make(rng) for name, make in UNRELATED.items() if name != "limit")])
    unit = 10.0 ** rng.integers(-4, 4, x.shape[1])
    one, moved = (ppmix.fit(rows, n_components=3, init=Z) for rows in (x, (x + 7) * unit))
    np.testing.assert_allclose(moved.means / unit - 7, one.means, atol=1e-5)
    np.testing.assert_allclose(moved.predict_proba((x + 7) * unit), one.predict_proba(x), atol=1e-5)


def test_a_copy_of_a_flag_is_set_aside(rng):
    flag = rng.random(N) < 0.5
    fit = ppmix.fit(np.column_stack([X, flag, flag]), max_components=6)
    assert fit.n_components == 3 and "column 3: it is a combination" in fit.notes[0]
    assert fit.kinds[3] == "categorical" and set(fit.sample(100, seed=0)[:, 3]) == {0, 1}


@pytest.mark.parametrize("sd", [0.4, 1, 3])
def test_rounded_measurements_stay_numeric(sd):
    assert kinds_of(X[:, 0], (sd * blobs(N, [[0]])[0]).round(), (0.7 * X).round()) is None


def test_a_value_that_only_later_rows_have_counts(rng):
    flag = np.r_[rng.random(29_999) < 0.1, 2]
    kinds = kinds_of(rng.standard_normal(30_000), flag, np.arange(30_000) == 29_000)
    assert kinds.categories.value.tolist() == [0, 1, 0, 1, 2]


def test_a_sparse_table_has_no_hurdles(rng):
    assert kinds_of(rng.gamma(2, 1, (200, 30)) * (rng.random((200, 30)) < 0.4)) is None


class Wider(DNW):
    def prior(self, summary, k):
        assert len(summary.centre) == 3
        return super().prior(summary, k)


@pytest.mark.parametrize(
    "model",
    [dnw(mean=[0, 0, 0.5]), dnw(scatter=np.ones(3)), flat(), Wider(), dnw(kinds="numeric")],
    ids=repr,
)
def test_a_prior_that_was_written_for_every_column_keeps_them_numeric(model, rng):
    x = np.column_stack([X, rng.random(N) < 0.5])
    assert set(ppmix.fit(x, model, n_components=3, init=Z).kinds.values()) == {"numeric"}


def test_an_improper_prior_takes_text_beside_numbers_or_alone():
    frame = pd.DataFrame(X).assign(word=np.array(["a", "b", "c"])[Z])
    assert ppmix.fit(frame, flat(), n_components=3, init=Z).kinds["word"] == "categorical"
    assert ppmix.fit(frame[["word"]], flat()).kinds == {"word": "categorical"}


def test_rows_that_repeat_for_their_kinds_are_counted_in_full(rng):
    uneven = rng.choice(40, (20_000, 2), p=rng.dirichlet(np.ones(40)))
    towns = ppmix.fit(pd.DataFrame(uneven, dtype="category"), n_components=1)
    assert towns.counts[0] == pytest.approx(20_000)
    zeros = np.column_stack([Z == 0, UNRELATED["zeros"](rng)])
    assert ppmix.fit(zeros, n_components=1).counts[0] == pytest.approx(N)


def test_memory_does_not_grow_with_rows_times_levels(rng):
    frame = pd.DataFrame({"town": rng.integers(4000, size=20_000)}, dtype="category")
    frame["size"] = blobs(20_000, [[0], [8]])[0][:, 0]
    tracemalloc.start()
    ppmix.fit(frame, n_components=2, tol=0, max_iter=2).predict(frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 4000 * 8 / 5


def test_latent_classes_are_found_without_a_numeric_column(rng):
    z = rng.integers(4, size=N)
    answers = np.where(rng.random((N, 8)) < 0.7, z[:, None], rng.integers(4, size=(N, 8)))
    frame = pd.DataFrame(np.array(list("abcd"))[answers]).mask(rng.random((N, 8)) < 0.1)
    fit = ppmix.fit(frame)
    assert fit.n_components == fit.clusters().n_clusters == 4 and fit.means.shape == (4, 0)
    assert ari(z, fit.predict(frame)) > 0.95
    assert ppmix.fit(frame.apply(rng.permutation)).n_components == 1


@pytest.mark.parametrize("seed", [4, 5, 8])
def test_the_search_reaches_classes_that_overlap(seed):
    rng = np.random.default_rng(seed)
    k = 3 + seed % 3
    z = rng.integers(k, size=600)
    flags = rng.random((600, 10)) < rng.beta(0.4, 0.4, (k, 10))[z]
    from_truth = ppmix.fit(flags, init=z, n_components=k)
    assert ppmix.fit(flags).log_evidence > from_truth.log_evidence - 1
