"""Turn what a user passes into checked arrays."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np


class Table(NamedTuple):
    """Numbers in columns. `values` may be the caller's own array, so it is never written to."""

    values: np.ndarray  # (N, d), of any real dtype
    names: tuple[Hashable, ...] | None
    is_vector: bool  # the caller gave (N,)


def column_name(names: Sequence[Hashable] | None, index: int) -> str:
    """A column as messages refer to it."""
    return f"column {index if names is None else names[index]!r}"


def as_table(x: Any) -> Table:
    """Check an array, list, Series or DataFrame."""
    if hasattr(x, "toarray"):
        raise TypeError("x is a sparse matrix, but a mixture needs dense rows: pass x.toarray().")
    names = _names(x)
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


def matched(x: Any, names: tuple[Hashable, ...] | None, n_columns: int) -> np.ndarray:
    """New rows as (N, n_columns), in the fitted order: by name where both sides have names."""
    given = _names(x)
    if names is not None and given is not None and hasattr(x, "columns") and given != names:
        absent = [name for name in names if name not in given]
        if absent:
            raise ValueError(f"x lacks the fitted columns {absent}; it has {list(given)}.")
        x = x[list(names)]
    table = as_table(x)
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
    weight = _numbers(_one_per_row(sample_weight, n_rows, "sample_weight"), "sample_weight")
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
    if isinstance(labels, list | tuple):
        labels = np.fromiter(labels, dtype=object)
    values = _one_per_row(labels, n_rows, what)
    if values.dtype != object:
        known = values == values
        distinct, inverse = np.unique(values[known], return_inverse=True)
        codes = np.full(n_rows, -1, np.int32)
        codes[known] = inverse
        return distinct.tolist(), codes
    try:
        classes = [label for label in dict.fromkeys(values) if not _is_missing(label)]
    except TypeError as error:
        raise TypeError(f"{what} must be hashable, one for each row ({error}).") from None
    if all(isinstance(c, str) for c in classes) or all(isinstance(c, Real) for c in classes):
        classes.sort()
    index = {label: code for code, label in enumerate(classes)}
    codes = np.fromiter((index.get(label, -1) for label in values), np.int32)
    return [c.item() if isinstance(c, np.generic) else c for c in classes], codes


def _names(x: Any) -> tuple[Hashable, ...] | None:
    if not hasattr(x, "columns"):
        name = getattr(x, "name", None)
        return (name,) if isinstance(name, str) and name else None
    names = tuple(x.columns)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"x has two columns named {twice!r}; rename one.")
    return None if names == tuple(range(len(names))) else names


def _as_array(x: Any) -> np.ndarray:
    if isinstance(x, np.ma.MaskedArray):
        return np.ma.filled(x.astype(float), np.nan)
    if isinstance(x, np.memmap):
        return x
    try:
        array = np.asarray(x)
    except ValueError:
        raise ValueError("The rows of x differ in length; fill the gaps with NaN.") from None
    if array.ndim == 0:
        raise TypeError(f"x must be an array, a list of rows or a DataFrame, not {x!r:.60}.")
    # In a list, one word would otherwise turn every number into text.
    return np.asarray(x, dtype=object) if array.dtype.kind in "US" else array


def _one_per_row(values: Any, n_rows: int, what: str) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != (n_rows,):
        raise ValueError(f"{what} has shape {array.shape}, but x has {n_rows} rows; give one each.")
    return array


def _is_missing(cell: Any) -> bool:
    # Comparing pandas' NA gives NA, which has no truth value.
    same = cell == cell
    return cell is None or not isinstance(same, bool | np.bool_) or not same


def _numbers(cells: np.ndarray, what: str) -> np.ndarray:
    if cells.dtype.kind in "fiub":
        return cells.astype(float)
    if cells.dtype != object:
        raise TypeError(f"{what} holds {cells.dtype} values; convert them to real numbers.")
    numbers = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        if _is_missing(cell):
            continue
        if isinstance(cell, str | bytes | complex) or not hasattr(cell, "__float__"):
            kind = "text" if isinstance(cell, str | bytes) else f"a {type(cell).__name__}"
            raise TypeError(
                f"{what} is not numeric: row {row} holds {kind}, {cell!r:.40}. "
                "Leave the column out or convert it to numbers."
            )
        numbers[row] = float(cell)
    return numbers
