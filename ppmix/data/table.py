"""Turn what a user passes into checked arrays."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ppmix.data.files import PANDAS_INDEX, SUFFIXES, Files
from ppmix.data.processes import own_rows
from ppmix.data.sources import Source, Stream

Names = tuple[Hashable, ...] | None


class Table(NamedTuple):
    """Numbers in columns. `values` may be the caller's own array, so it is never written to."""

    values: Any  # (N, d): an array of any real dtype, or a `Source`
    names: tuple[Hashable, ...] | None
    is_vector: bool  # the caller gave (N,)


def column_name(names: Sequence[Hashable] | None, index: int) -> str:
    """A column as messages refer to it."""
    return f"column {index if names is None else names[index]!r}"


def as_table(x: Any, wanted: Names = None) -> Table:
    """Check an array, list, Series, DataFrame or source of batches.

    If its columns have names, only the `wanted` ones are taken, in that order.
    """
    x = own_rows(x)
    if isinstance(x, Source):
        return Table(x, None, False)
    if not _is_source(x):
        return _in_memory(x, wanted)
    if isinstance(x, Iterator):
        raise TypeError(
            f"x is a {type(x).__name__}, which can be read only once, but every sweep reads the "
            "rows again. Pass a function that returns a new one, such as lambda: read_batches()."
        )
    if _is_path(x) or (isinstance(x, Sequence) and all(map(_is_path, x))):
        x = Files(x)
    first: list[Table] = []
    return Table(Stream(partial(_checked_batches, x, wanted, first)), first[0].names, False)


def _is_path(x: Any) -> bool:
    return isinstance(x, str | os.PathLike) and x != ""


def _is_source(x: Any) -> bool:
    if _is_path(x) or isinstance(x, Files):
        return True
    if isinstance(x, Sequence):
        return any(
            isinstance(head, os.PathLike)
            or (isinstance(head, str) and (os.path.exists(head) or head.endswith(SUFFIXES)))
            or len(getattr(head, "shape", ())) == 2
            for head in islice(x, 1)
        )
    is_table = hasattr(x, "__array__") or hasattr(x, "toarray") or isinstance(x, Mapping | Set)
    return not is_table and (callable(x) or isinstance(x, Iterable))


def _checked_batches(x: Any, wanted: Names, first: list[Table]) -> Iterator[np.ndarray]:
    """One reading of a source. `first` keeps the form of the first batch, for all readings."""
    for name, batch in x.batches() if isinstance(x, Files) else _numbered(x):
        if getattr(batch, "shape", ())[:1] == (0,):
            continue
        try:
            table = _in_memory(batch, wanted)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In {name}: {error}") from None
        if table.is_vector and table.names is None:
            raise ValueError(
                f"In {name}: a batch has shape (n, d), not ({len(table.values)},). Write one "
                "column as batch[:, None], and one row as row[None]."
            )
        if not first:
            first.append(table._replace(values=table.values[:0].copy()))
        yield _in_order_of(first[0], table, name)


def _numbered(x: Any) -> Iterator[tuple[str, Any]]:
    batches = x if isinstance(x, Iterable) else x()
    if not isinstance(batches, Iterable) or hasattr(batches, "__array__"):
        raise TypeError(
            f"The function x must return an iterator of batches, not a {type(batches).__name__}."
        )
    return ((f"batch {number} of x", batch) for number, batch in enumerate(batches))


def _in_order_of(first: Table, table: Table, name: str) -> np.ndarray:
    expected, found = (list(each.names or range(each.values.shape[1])) for each in (first, table))
    if set(found) != set(expected):
        raise ValueError(f"The columns of {name} are {found}, but the first batch has {expected}.")
    return table.values if found == expected else table.values[:, [*map(found.index, expected)]]


def _in_memory(x: Any, wanted: Names) -> Table:
    if hasattr(x, "toarray"):
        raise TypeError("x is a sparse matrix, but a mixture needs dense rows: pass x.toarray().")
    names = _names(x)
    if not wanted and names and hasattr(x, "column_names"):
        wanted = tuple(name for name in names if not str(name).startswith(PANDAS_INDEX))
    # Where several columns are wanted, a Series is likely a row, and its name the row's label.
    is_row = len(getattr(x, "shape", ())) == 1 and len(wanted or ()) > 1
    if wanted and names and names != wanted and not is_row:
        if absent := [name for name in wanted if name not in names]:
            raise ValueError(f"x lacks the fitted columns {absent}; it has {list(names)}.")
        x = {name: x[name] for name in wanted} if isinstance(x, Mapping) else _chosen(x, wanted)
        names = wanted
    values = _as_array(x)
    if values.ndim not in (1, 2):
        raise ValueError(
            f"x has {values.ndim} dimensions, shape {values.shape}; pass rows as (N, d) or (N,)."
        )
    if len(values) == 0:
        raise ValueError("x has no rows.")
    if values.size == 0:
        raise ValueError("x has no columns.")
    matrix = values.reshape(len(values), -1)
    if matrix.dtype.kind not in "fiub":
        matrix = np.column_stack(
            [_numbers(cells, column_name(names, j)) for j, cells in enumerate(matrix.T)]
        )
    return Table(matrix, names, values.ndim == 1)


def _chosen(frame: Any, names: tuple[Hashable, ...]) -> Any:
    return frame.select(list(names)) if hasattr(frame, "column_names") else frame[list(names)]


def matched(x: Any, names: Names, n_columns: int) -> Any:
    """New rows as (N, n_columns), in the fitted order: by name where both sides have names."""
    table = as_table(x, names)
    if table.values.shape[1] != n_columns:
        hint = " Write a single row as [[...]]." if table.is_vector else ""
        raise ValueError(
            f"The fit has {n_columns} columns, but x has {table.values.shape[1]}.{hint}"
        )
    return table.values


def as_weights(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    """Check row weights, which count as repeats of their rows."""
    if sample_weight is None:
        return None
    given = one_per_row(sample_weight, n_rows, "sample_weight")
    weight = _numbers(given, "sample_weight").copy()
    wrong = np.flatnonzero(~np.isfinite(weight) | (weight < 0))
    if wrong.size:
        raise ValueError(
            f"sample_weight must be finite and not negative, but is {weight[wrong[0]]} "
            f"in row {wrong[0]}."
        )
    if not weight.any():
        raise ValueError("Every sample_weight is zero, which leaves no rows.")
    return weight


def as_labels(labels: Any, n_rows: int, what: str = "labels") -> tuple[list[Hashable], np.ndarray]:
    """The classes, sorted where they can be, and each row's index among them (-1: unlabelled)."""
    values = one_per_row(labels, n_rows, what)
    if values.dtype != object:
        known = values == values
        distinct, inverse = np.unique(values[known], return_inverse=True)
        codes = np.full(n_rows, -1, np.int32)
        codes[known] = inverse
        return distinct.tolist(), codes
    try:
        classes = [label for label in dict.fromkeys(values) if not is_missing(label)]
    except TypeError as error:
        raise TypeError(f"{what} must be hashable, one for each row ({error}).") from None
    if all(isinstance(c, str) for c in classes) or all(isinstance(c, Real) for c in classes):
        classes.sort()
    index = {label: code for code, label in enumerate(classes)}
    codes = np.fromiter((index.get(label, -1) for label in values), np.int32)
    return [c.item() if isinstance(c, np.generic) else c for c in classes], codes


def _names(x: Any) -> tuple[Hashable, ...] | None:
    if isinstance(x, Mapping):
        return tuple(x)
    if not hasattr(x, "columns"):
        name = getattr(x, "name", None)
        return (name,) if isinstance(name, str) and name else None
    names = tuple(x.column_names if hasattr(x, "column_names") else x.columns)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"x has two columns named {twice!r}; rename one.")
    return None if names == tuple(range(len(names))) else names


def _as_array(x: Any) -> np.ndarray:
    if isinstance(x, Mapping):
        columns = {name: _as_array(cells) for name, cells in x.items()}
        if len({cells.shape for cells in columns.values()}) != 1:
            raise ValueError("The columns of x must be arrays of one length.")
        return np.array([_numbers(cells, f"column {n!r}") for n, cells in columns.items()]).T
    if isinstance(x, np.ma.MaskedArray) and x.dtype.kind not in "fiub":
        return np.where(x.mask, np.nan, x.data) if x.dtype == object else x.data
    if isinstance(x, np.ma.MaskedArray):
        return np.ma.filled(x.astype(float), np.nan)
    if isinstance(x, np.memmap) and x.offset is not None:  # a copy in memory has no offset
        return x
    try:
        array = np.asarray(x)
    except ValueError:
        raise ValueError("The rows of x differ in length; fill the gaps with NaN.") from None
    if array.ndim == 0:
        raise TypeError(f"x must be an array, a list of rows or a DataFrame, not {x!r:.60}.")
    # In a list, one word would otherwise turn every number into text.
    return np.asarray(x, dtype=object) if array.dtype.kind in "US" else array


def one_per_row(values: Any, n_rows: int, what: str) -> np.ndarray:
    """An array of n_rows values. Those of a list keep their own types, unless they are weights."""
    if np.ma.is_masked(values):
        if what == "sample_weight":
            raise ValueError(
                "sample_weight has masked entries; fill them, with 0 to drop the rows."
            )
        values = values.tolist()  # masked labels become None
    as_given = isinstance(values, list | tuple) and what != "sample_weight"
    array = np.fromiter(values, dtype=object) if as_given else np.asarray(own_rows(values))
    if array.shape != (n_rows,):
        raise ValueError(f"{what} has shape {array.shape}, but x has {n_rows} rows; give one each.")
    return array


def is_missing(cell: Any) -> bool:
    # Comparing pandas' NA gives NA, which has no truth value.
    same = cell == cell
    return cell is None or not isinstance(same, bool | np.bool_) or not same


def _numbers(cells: np.ndarray, what: str) -> np.ndarray:
    if cells.dtype.kind in "fiub":
        return np.asarray(cells, dtype=float)
    if cells.dtype != object:
        raise TypeError(f"{what} holds {cells.dtype} values; convert them to real numbers.")
    numbers = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        if is_missing(cell):
            continue
        if isinstance(cell, str | bytes | complex) or not hasattr(cell, "__float__"):
            kind = "text" if isinstance(cell, str | bytes) else f"a {type(cell).__name__}"
            raise TypeError(
                f"{what} is not numeric: row {row} holds {kind}, {cell!r:.40}. "
                "Leave the column out or convert it to numbers."
            )
        numbers[row] = float(cell)
    return numbers
