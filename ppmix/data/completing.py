"""A copy of a user's table with its gaps filled in, and nothing else changed."""

import json
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pyarrow

from ppmix.data.cells import as_numbers
from ppmix.data.frames import as_frame, cells_of, named_columns

_EXACT_IN_FLOAT = 2**53


def completed(x: Any, names: Sequence[Hashable] | None, values: np.ndarray) -> Any:
    """x with its missing cells taken from `values`, which is (N, d) with the columns `names`."""
    frame = as_frame(x)
    if not isinstance(frame, nw.DataFrame):
        return _like(x, values)
    columns = named_columns(frame, names) or {}
    filled = {name: _like(column, new) for (name, column), new in zip(columns.items(), values.T)}
    return _with_columns(x, frame, filled)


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
    if filled.dtype.kind in "iub" and gaps.any():
        # An expected value has a fraction, but floats would alter very large integers.
        if np.abs(filled[~gaps].astype(float)).max(initial=0) < _EXACT_IN_FLOAT:
            filled = filled.astype(float)
        else:
            expected = np.rint(expected)
    filled[gaps] = expected
    return filled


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
