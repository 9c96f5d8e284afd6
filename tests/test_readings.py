"""How often a fit reads a source."""

import numpy as np
import pytest
from support import blobs

import ppmix
from ppmix._sweep import data_pass
from ppmix.data import sources, tally

X, Z = blobs(6000)
HOLES = np.where((np.arange(len(X))[:, None] % 9 == 0) & [True, False], np.nan, X)
ONE_SWEEP = {"n_components": 3, "tol": 0, "max_iter": 1}
N_SWEEPS = 2  # one at the start, and the one that is asked for


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(sources, "PIECE_CELLS", 5000)
    monkeypatch.setattr(sources, "MOST_KEPT_CELLS", 6000)
    monkeypatch.setattr(data_pass, "MOST_EAGER_ROWS", 4096)
    monkeypatch.setattr(data_pass, "_layout", lambda *_: data_pass.slabs.EAGER)


def readings(x, **options):
    """Their number, in a fit that must equal that of the array."""
    calls = []

    def source():
        calls.append(1)
        return iter(np.array_split(x, 7))

    fit = ppmix.fit(source, **options)
    expected = ppmix.fit(x, **options)
    np.testing.assert_array_equal(fit.history, expected.history)
    np.testing.assert_array_equal(fit.means, expected.means)
    np.testing.assert_array_equal(fit.census.fingerprint, expected.census.fingerprint)
    np.testing.assert_array_equal(fit.census.of_cells, expected.census.of_cells)
    return len(calls)


@pytest.mark.parametrize("x", [X, np.column_stack([HOLES.round(1), Z])])
def test_a_small_source_is_read_once(x):
    assert readings(x, **ONE_SWEEP | {"max_iter": 3}) == 1


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (X, {}),
        (HOLES, {}),
        (X, {"labels": np.where(np.arange(len(X)) < 50, Z, np.nan)}),
        (X, {"groups": np.arange(len(X)) % 4}),
    ],
)
def test_a_large_source_is_counted_then_read_once_for_the_set_up(x, options, large):
    assert readings(x, **ONE_SWEEP, **options) == 2 + N_SWEEPS


def test_so_is_one_whose_copies_are_tallied(large, monkeypatch):
    monkeypatch.setattr(tally, "_N_BUCKETS", 4096)
    monkeypatch.setattr(tally, "MOST_TALLIED", 512)
    assert readings(X, **ONE_SWEEP) == 2 + N_SWEEPS


@pytest.mark.parametrize(
    "x",
    [
        np.r_[X, np.full((1, 2), np.nan)],
        np.r_[X, np.tile(X[0], (500, 1))],
        np.column_stack([X, X.sum(1)]),
    ],
    ids=["an empty row", "a pile", "a total"],
)
def test_what_was_read_ahead_is_not_used_once_weights_or_columns_change(x, large):
    assert readings(x, **ONE_SWEEP) > 2 + N_SWEEPS
