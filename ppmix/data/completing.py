"""A copy of a user's table with its gaps filled in, and nothing else changed."""

import json
from collections.abc import Hashable, Mapping
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pyarrow

from ppmix.data.cells import as_numbers, unmasked
from ppmix.data.columns import Columns
from ppmix.data.frames import as_frame, cells_of, named_columns
from ppmix.data.levels import as_cells_of, as_level, decoded, factorised, is_category
from ppmix.data.processes import is_global
from ppmix.data.sources import Source
from ppmix.data.table import Table, batches_of, fitted_places, is_source

_EXACT_IN_FLOAT = 2**53


def completed(x: Any, columns: Columns, values: np.ndarray) -> Any:
    """x with its missing cells taken from `values`, which is (N, d) and has codes for levels.

    A level that the fit has not seen is no gap, and stays. Rows that are not one table here give
    an array, and so does a mapping of numbers.
    """
    if isinstance(x, Table | Source) or is_global(x):
        return decoded(values, columns.levels)
    if not (columns.levels or columns.left_out) and (is_source(x) or isinstance(x, Mapping)):
        return values
    if is_source(x):
        return _of_batches(x, columns, values)
    frame = as_frame(x)
    if isinstance(frame, nw.DataFrame) or isinstance(x, Mapping):
        given = (named_columns(x, columns.names) or {}).items()
        filled = {
            name: _column(column, values[:, j], columns.levels.get(j))
            for j, (name, column) in enumerate(given)
        }
        return (
            _with_columns(x, frame, filled) if isinstance(frame, nw.DataFrame) else {**x, **filled}
        )
    if frame is not None and values.shape[1] == 1:
        return _column(x, values, columns.levels.get(0))
    if not (columns.levels or columns.left_out):
        return _like(x, values)
    cells = np.array(unmasked(cells_of(x)), dtype=object)
    matrix = cells.reshape(len(cells), -1)
    for j, place in enumerate(fitted_places(matrix.shape[1], columns.names, columns.left_out)):
        matrix[:, place] = _column(matrix[:, place], values[:, j], columns.levels.get(j))
    return cells


def _of_batches(x: Any, columns: Columns, values: np.ndarray) -> np.ndarray:
    """(N, d) the fitted columns of a source."""
    cells = decoded(values, columns.levels)
    start = 0
    for _, batch in batches_of(x):
        named = named_columns(batch, columns.names)
        if named is None:
            matrix = cells_of(batch)
            places = fitted_places(matrix.shape[1], columns.names, columns.left_out)
            named = {place: matrix[:, place] for place in places}
        given = list(named.values())
        rows = slice(start, start + len(given[0]))
        for j, levels in columns.levels.items():
            cells[rows, j] = _with_levels(given[j], values[rows, j], levels)
        start = rows.stop
    return cells


def _column(x: Any, values: np.ndarray, levels: tuple[Hashable, ...] | None) -> Any:
    """One column with its gaps filled, as a series if it was one."""
    if levels is None:
        return _like(x, values)
    cells = _with_levels(x, values.ravel(), levels)
    series = as_frame(x)
    if not isinstance(series, nw.Series):
        return cells
    if series.implementation.is_pandas_like():
        return _pandas_levels(series.to_native(), cells)
    if not factorised(x, "x").gaps.any():
        return series.to_native()
    new = nw.new_series(series.name, cells.tolist(), backend=series.implementation)
    if series.dtype == nw.Enum:
        known = series.dtype.categories  # type: ignore[attr-defined]
        new = new.cast(nw.Enum(dict.fromkeys([*known, *cells])))
    elif series.implementation.is_pyarrow() and is_category(x):
        return new.to_native().dictionary_encode().cast(series.to_native().type)
    elif series.null_count() < len(series):  # an empty column's type is a reader's guess
        native = series.to_native()
        return new.to_native().cast(
            native.type if series.implementation.is_pyarrow() else native.dtype
        )
    return new.to_native()


def _with_levels(x: Any, codes: np.ndarray, levels: tuple[Hashable, ...]) -> np.ndarray:
    """(n,) objects: the cells of a column, and the levels of `codes` in its gaps."""
    found = factorised(x, "x")
    given = np.fromiter([*found.values, None], object)[found.places]
    return np.where(found.gaps, as_cells_of(codes, levels), given)


def _pandas_levels(native: Any, cells: np.ndarray) -> Any:
    if native.dtype == "category":
        own = {as_level(category): category for category in native.cat.categories}
        lacking = [level for level in dict.fromkeys(cells) if level not in own]
        dtype = native.cat.add_categories(lacking).dtype if lacking else native.dtype
        cells = np.fromiter((own.get(level, level) for level in cells), object)
    else:
        # A column with nothing in it is read as floats.
        dtype = None if native.dtype.kind == "f" and native.isna().all() else native.dtype
    return type(native)(cells, index=native.index, name=native.name, dtype=dtype)


def _like(x: Any, values: np.ndarray) -> Any:
    """A series, or else an array, with the cells of x and with `values` in its gaps."""
    cells = cells_of(x)
    if cells.dtype == object and isinstance(x, list | tuple):  # numbers, with None in the gaps
        return values.reshape(cells.shape)
    gaps = np.isnan(as_numbers(cells.ravel(), "x")).reshape(cells.shape)
    filled = _filled(cells, gaps, values)
    series = as_frame(x)
    if not isinstance(series, nw.Series):
        return filled
    native = series.to_native()
    is_pandas = series.implementation.is_pandas_like()
    if not gaps.any():
        return native.copy() if is_pandas else native
    dtype = series.dtype if isinstance(series.dtype, nw.Decimal) else None
    if dtype is not None:
        filled[gaps] = [Decimal(f"{cell:.{dtype.scale}f}") for cell in filled[gaps]]
    if not is_pandas:
        contents = filled if dtype is None else filled.tolist()
        return nw.new_series(
            series.name, contents, dtype, backend=series.implementation
        ).to_native()
    # An expected value need not be one of the categories.
    keeps_type = filled.dtype == cells.dtype and native.dtype != "category"
    new = type(native)(filled, index=native.index, name=native.name)
    return new.astype(native.dtype) if keeps_type else new


def _filled(cells: np.ndarray, gaps: np.ndarray, values: np.ndarray) -> np.ndarray:
    filled = np.array(cells)
    expected = values.reshape(cells.shape)[gaps]
    if filled.dtype == object and _are_flags(filled[~gaps], expected):
        expected = expected.astype(bool).astype(object)
    elif filled.dtype.kind in "iub" and not _holds(filled.dtype, expected):
        # An expected value has a fraction, but floats would alter very large integers.
        if np.abs(filled[~gaps].astype(float)).max(initial=0) < _EXACT_IN_FLOAT:
            filled = filled.astype(float)
        else:
            expected = np.rint(expected)
    filled[gaps] = expected
    return filled


def _are_flags(given: np.ndarray, expected: np.ndarray) -> bool:
    are_booleans = given.size and set(map(type, given)) <= {bool, np.bool_}
    return bool(are_booleans) and _holds(np.dtype(bool), expected)


def _holds(dtype: np.dtype, values: np.ndarray) -> bool:
    """Whether a type of integers or booleans has these values, as it has levels and counts."""
    with np.errstate(invalid="ignore"):
        return bool((values.astype(dtype) == values).all())


def _with_columns(x: Any, frame: nw.DataFrame[Any], columns: Mapping[Any, Any]) -> Any:
    """A frame of x's kind, in which these columns replace those of the same names."""
    if frame.implementation.is_pandas_like():
        copy = frame.to_native().copy()
        for name, column in columns.items():
            copy[name] = column
        return copy
    series = (nw.from_native(new, series_only=True).alias(name) for name, new in columns.items())
    table = frame.with_columns(*series).to_native()
    if not frame.implementation.is_pyarrow():
        return table
    table = _without_stale_types(table, frame.to_native().schema)
    is_batch = isinstance(x, get_pyarrow().RecordBatch)
    return table.combine_chunks().to_batches()[0] if is_batch else table


def _without_stale_types(table: Any, before: Any) -> Any:
    """pandas notes its own types in an Arrow table, and would force the filled cells into them."""
    noted = before.pandas_metadata
    if not noted:
        return table
    changed = {new.name for new, old in zip(table.schema, before) if new.type != old.type}
    noted["columns"] = [each for each in noted["columns"] if each["field_name"] not in changed]
    return table.replace_schema_metadata(before.metadata | {b"pandas": json.dumps(noted)})
