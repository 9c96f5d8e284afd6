"""Frames, series and masked arrays, as rows, labels and weights."""

import datetime
from dataclasses import replace
from decimal import Decimal
from functools import cache

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray
from support import blobs, with_holes

import ppmix
from ppmix.data.table import as_labels, as_numeric_table, as_table

X, Z = blobs(90)
TABLE = pd.DataFrame(X, columns=["a", "b"])
QUICK = {"n_components": 3, "tol": 0, "max_iter": 3}
DAY = datetime.date(2020, 1, 1)
KINDS = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "batch": pa.record_batch,
}
kinds = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@cache
def fitted():
    return ppmix.fit(TABLE, **QUICK)


@kinds
def test_each_column_is_read_in_its_own_type(kind):
    columns = {
        "n": [1, None],
        "yes": [None, True],
        "price": [Decimal("1.5"), None],
        "u": [0.5, 2.0],
    }
    table = as_table(kind(columns))
    assert table.names == tuple(columns)
    np.testing.assert_array_equal(table.values, [[1, np.nan, 1.5, 0.5], [np.nan, 1, np.nan, 2]])


@kinds
@pytest.mark.parametrize(
    "cell", [DAY, datetime.datetime(2020, 1, 1), datetime.time(3), datetime.timedelta(1), [1]]
)
def test_times_and_lists_are_no_measurements(kind, cell):
    for column in ([cell, cell], [None, cell]):
        frame = kind({"u": [0.5, 2.0], "when": column})
        with pytest.raises(ValueError, match="column 'when' is not numeric"):
            as_table(frame)
        assert as_table(frame, ("u",)).values.tolist() == [[0.5], [2.0]]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.Categorical([1, None, 5])),
        pd.Series([1, None, 5], dtype="Int64"),
        pd.Series([1, None, 5], dtype="int64[pyarrow]"),
        pd.Series([1, np.nan, 5], dtype="Sparse[float]"),
        pl.Series([1, None, 5]),
        pa.array([1, None, 5]).dictionary_encode(),
        pa.chunked_array([pa.array([1, None, 5]).dictionary_encode()]),
        np.ma.array([1, 3, 5], mask=[0, 1, 0]),
        list(np.ma.array([1, 3, 5], mask=[0, 1, 0])),
    ],
    ids=range(9),
)
def test_a_gap_among_integers_is_missing(column):
    frames = [pd.DataFrame({"a": column})] if isinstance(column, pd.Series) else []
    for x in (column, {"a": column}, *frames):
        np.testing.assert_array_equal(as_numeric_table(x).values, [[1], [np.nan], [5]])
    classes, codes = as_labels(column, 3)
    assert classes == [1, 5] and codes.tolist() == [0, -1, 1]


def test_a_list_of_masked_rows_keeps_its_masks():
    holes = with_holes(X)
    masked = np.ma.array(np.nan_to_num(holes, nan=99), mask=np.isnan(holes))
    np.testing.assert_array_equal(as_table([[0, 0], *masked]).values[1:], holes)


def test_a_named_array_has_no_column_name(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for x in (file.create_dataset("rows", data=X), xarray.DataArray(X, name="rows")):
            assert as_table(x).names is None
            np.testing.assert_array_equal(fitted().predict(x), fitted().predict(X))


def test_an_index_that_pandas_stored_is_no_column():
    for name in ("patient", None):
        stored = pa.Table.from_pandas(TABLE.set_index(pd.Index(Z, name=name)))
        assert as_table(stored).names == ("a", "b")


def test_what_is_no_table_is_named():
    with pytest.raises(ValueError, match=r"(?s)two columns.*'a'"):
        as_table(TABLE[["a", "a"]])
    with pytest.raises(TypeError, match="Collect it"):
        as_table(pl.LazyFrame(X))


def test_numbers_as_column_names_are_names():
    frame = pd.DataFrame(X)
    fit = ppmix.fit(frame, **QUICK)
    assert fit.columns == (0, 1)
    for same in (frame[[1, 0]], frame[[1, 0]].rename(columns=str), X):
        np.testing.assert_array_equal(fit.predict(same), fitted().predict(X))
    with pytest.raises(ValueError, match=r"lacks the fitted columns \[0\]"):
        ppmix.fit(frame[0], **QUICK).predict(frame[1])
    with pytest.raises(ValueError, match="no column 0"):
        fit.condition({0: 1.0}).columns.index(0)


def test_a_fit_without_names_refuses_its_own_numbers_in_another_order():
    fit, frame = ppmix.fit(X, **QUICK), pd.DataFrame(X)
    np.testing.assert_array_equal(fit.predict(frame), fit.predict(TABLE))
    with pytest.raises(ValueError, match=r"calls its own \[1, 0\]"):
        fit.predict(frame[[1, 0]])


@pytest.mark.parametrize("argument", ["labels", "sample_weight", "init"])
def test_a_series_must_have_the_index_of_the_rows(argument):
    shuffled, series = TABLE.sample(frac=1, random_state=0), pd.Series(Z + 1)
    for x in (shuffled, shuffled.a, dict(shuffled)):
        with pytest.raises(ValueError, match=f"index of {argument} differs"):
            ppmix.fit(x, **{argument: series})
    series = series.reindex(shuffled.index)
    fits = [ppmix.fit(shuffled, **QUICK, **{argument: same}) for same in (series, list(series))]
    np.testing.assert_array_equal(fits[0].means, fits[1].means)


def test_the_columns_of_a_mapping_must_have_one_index():
    with pytest.raises(ValueError, match="index of column 'b' differs"):
        as_table({"a": TABLE.a, "b": TABLE.b[::-1]})


@pytest.mark.parametrize("argument", ["labels", "init"])
@pytest.mark.parametrize("names", [[-1, 0, 1], [-1.0, 0.0, 1.0], ["-1", "0", "1"], [-1, "a", "b"]])
def test_minus_one_is_refused_where_it_is_ambiguous(argument, names):
    given = {argument: [names[z] for z in Z]}
    with pytest.raises(ValueError, match=f"In {argument}, -1 .* unlabelled=-1"):
        ppmix.fit(X, **given)
    for unlabelled, k in ((-1, 2), (None, 3)):
        fit = ppmix.fit(X, **given, **QUICK | {"n_components": k}, unlabelled=unlabelled)
        assert len(fit.classes or fit.weights) == k


@pytest.mark.parametrize("mark", [-1, 3, "?"])
def test_a_mark_is_the_same_as_none_in_fitting_and_loading(mark, tmp_path):
    x, z = blobs(120, [[0, 0], [9, 0], [0, 9], [9, 9]])
    marked, plain = ([int(j) if j < 3 else each for j in z] for each in (mark, None))
    fit = ppmix.fit(x, labels=marked, unlabelled=mark)
    np.testing.assert_array_equal(fit.means, ppmix.fit(x, labels=plain).means)
    fit.save(tmp_path / "fit")
    for labels in (marked, plain):
        loaded = ppmix.load(tmp_path / "fit", labels=labels)
        np.testing.assert_array_equal(loaded.declaration.label, np.where(z < 3, z, -1))
    with pytest.raises(ValueError, match=r"row for row.*index"):
        ppmix.load(tmp_path / "fit", labels=pd.Series(marked)[::-1])


def test_a_saved_fit_takes_back_minus_one_as_a_class(tmp_path):
    ppmix.fit(X, labels=Z - 1, unlabelled=None).save(tmp_path / "fit")
    np.testing.assert_array_equal(ppmix.load(tmp_path / "fit", labels=Z - 1).declaration.label, Z)


def test_times_in_nanoseconds_are_classes_by_their_own_names(tmp_path):
    labels = np.array(["2020-01-01", "2021-01-01", "NaT"], "datetime64[ns]")[Z]
    fit = ppmix.fit(X, labels=labels, **QUICK)
    assert fit.classes[:2] == (datetime.datetime(2020, 1, 1), datetime.datetime(2021, 1, 1))
    counted = replace(fit, classes=(*np.unique(labels)[:2].tolist(), 0))  # as 0.1.0 saved them
    for each in (fit, counted):
        each.save(tmp_path / "fit")
        label = ppmix.load(tmp_path / "fit", labels=pd.Series(labels)).declaration.label
        np.testing.assert_array_equal(label, np.where(Z < 2, Z, -1))


@kinds
def test_impute_returns_the_kind_of_frame_and_changes_only_its_gaps(kind):
    big = [17 * 10**17 + 1, 17 * 10**17 + 3]
    frame = kind({"id": big, "b": [7, 0], "a": [None, 0.25], "day": [DAY, None]})
    filled = fitted().impute(frame)
    assert type(filled) is type(frame) and pa.table(filled).schema == pa.table(frame).schema
    expected = fitted().impute([[None, 7]])[0, 0]
    assert pa.table(filled).to_pydict() == pa.table(frame).to_pydict() | {"a": [expected, 0.25]}
    assert pa.table(frame)["a"].null_count == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        *((kept, kept) for kept in ("float32", "Float32", "double[pyarrow]", "object")),
        *((whole, "float64") for whole in ("Int64", "boolean", "category")),
    ],
)
def test_impute_widens_a_type_only_to_hold_a_fraction(before, after):
    frame = pd.DataFrame({"a": [1, None, 0], "b": np.int8([0, 7, 1])}, index=[5, 5, 2])
    filled = fitted().impute(frame.astype({"a": before}))
    assert list(filled.dtypes) == [after, "int8"] and list(filled.index) == [5, 5, 2]
    np.testing.assert_allclose(filled.astype(float), fitted().impute(frame.to_numpy()), rtol=1e-6)


def test_impute_keeps_observed_cells_that_no_float_holds():
    big, price = 2**53 + 1, Decimal("1.10")
    columns = {"a": [big, None, 1], "b": [price, price, None]}
    for frame in (pl.DataFrame(columns), pa.table(columns)):
        for same in (frame, pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype)):
            filled = pa.table(fitted().impute(same)).to_pydict()
            assert filled["a"][::2] == [big, 1] and filled["b"][:2] == [price, price]
            assert None not in filled["a"] + filled["b"]


def test_an_imputed_arrow_table_goes_back_to_pandas():
    frame = pd.DataFrame({"a": pd.array([1, None], "Int64"), "b": [0.0, 7.0]}, index=["u", "v"])
    filled = fitted().impute(pa.Table.from_pandas(frame)).to_pandas()
    pd.testing.assert_frame_equal(filled, fitted().impute(frame))


def test_impute_keeps_the_type_of_an_array_and_a_series():
    whole = np.array([[2**53 + 1, 0]])
    assert fitted().impute(whole).tolist() == whole.tolist()
    assert fitted().impute(np.float32([[np.nan, 1]])).dtype == np.float32
    one = ppmix.fit(TABLE.a, **QUICK)
    for series in (pd.Series([2.0, None], name="a"), pl.Series("a", [2.0, None])):
        filled = one.impute(series)
        assert type(filled) is type(series) and filled.name == "a"
        np.testing.assert_allclose(filled.to_numpy(), [2, one.weights @ one.means[:, 0]])
