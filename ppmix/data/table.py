"""Turn what a user passes into checked arrays."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from ppmix._util.frozen import FrozenDict
from ppmix.data.cells import NotNumericError, as_numbers, is_missing, unmasked
from ppmix.data.files import SUFFIXES, Files
from ppmix.data.frames import as_frame, cells_of, is_series, named_columns, only_column
from ppmix.data.levels import Levels, Seen, as_codes, has_levels, is_category, levels_of, seen_in
from ppmix.data.processes import own_rows
from ppmix.data.sources import Source, Stream

Names = tuple[Hashable, ...] | None
LeftOut = Mapping[int, Hashable]  # the columns of identifiers: their places in x, and their names


class Table(NamedTuple):
    """Numbers in columns. `values` may be the caller's own array, so it is never written to."""

    values: Any  # (N, d): an array of any real dtype, or a `Source`
    names: Names
    is_vector: bool  # the caller gave (N,)
    levels: Levels = FrozenDict()  # of the columns that hold codes
    left_out: LeftOut = FrozenDict()


class Survey(NamedTuple):
    """A first reading, which finds the levels. The table has NaN in the columns that have some."""

    table: Table
    seen: dict[int, Seen]


def column_name(names: Sequence[Hashable] | None, index: int) -> str:
    """A column as messages refer to it."""
    return f"column {index if names is None else names[index]!r}"


def as_table(x: Any, wanted: Names = None) -> Table:
    """Check an array, list, Series, DataFrame or source of batches, and code its text.

    If its columns have names, only the `wanted` ones are taken, in that order.
    """
    return with_codes(x, surveyed(x, wanted))


def as_numeric_table(x: Any, wanted: Names = None) -> Table:
    """As `as_table`, where text is an error, and a category of numbers is numbers."""
    return _read(x, _Form(wanted))


def surveyed(x: Any, wanted: Names = None) -> Survey:
    form = _Form(wanted, seen={})
    return Survey(_read(x, form), dict(form.seen or {}))


def with_codes(x: Any, survey: Survey) -> Table:
    """The table of x, which is read again if it has levels. Identifiers are left out."""
    table, seen = survey
    if not seen:
        return table
    labels = table.names or tuple(range(table.values.shape[1]))
    found = {j: levels_of(seen[j], column_name(labels, j)) for j in sorted(seen)}
    left_out = {j: labels[j] for j, levels in found.items() if levels is None}
    kept = [j for j in range(len(labels)) if j not in left_out]
    if not kept:
        raise NotNumericError(
            f"x has nothing to fit: nearly every value differs in the text of {list(labels)}."
        )
    # Where a column has gone, the others are known by the places that they had.
    names = tuple(labels[j] for j in kept) if left_out else table.names
    levels = {kept.index(j): found[j] or () for j in found if j in kept}
    return _read(x, _Form(names, levels, left_out))._replace(names=names, left_out=left_out)


@dataclass(frozen=True)
class _Form:
    """How to read the columns."""

    wanted: Names
    levels: Levels = field(default_factory=dict)
    left_out: LeftOut = field(default_factory=dict)
    seen: dict[int, Seen] | None = None  # to be filled in by a survey, which accepts any text

    def numbers(self, j: int, column: Any, what: str, first_row: int) -> np.ndarray:
        """(n,) for column j of a batch that starts at `first_row`."""
        if j in self.levels:
            return as_codes(column, self.levels[j], what)
        if self.seen is not None and has_levels(column):
            found = seen_in(column, what).shifted(first_row)
            self.seen[j] = self.seen[j].joined(found) if j in self.seen else found
            return np.full(len(column), np.nan)
        cells = cells_of(column)
        if cells.ndim > 1:
            raise NotNumericError(f"{what} is not numeric: each row holds several values.")
        return as_numbers(cells, what)


def _read(x: Any, form: _Form) -> Table:
    if isinstance(x, Table):
        return x
    x = own_rows(x)
    if isinstance(x, Source):
        return Table(x, None, False)
    if not is_source(x):
        return _in_memory(x, form)
    if isinstance(x, Iterator):
        raise TypeError(
            f"x is a {type(x).__name__}, which can be read only once, but every sweep reads the "
            "rows again. Pass a function that returns a new one, such as lambda: read_batches()."
        )
    first: list[Table] = []
    stream = Stream(partial(_checked_batches, _with_files(x), form, first))
    return Table(stream, first[0].names, False, form.levels)


def _with_files(x: Any) -> Any:
    is_files = _is_path(x) or (isinstance(x, Sequence) and all(map(_is_path, x)))
    return Files(x) if is_files else x


def batches_of(x: Any) -> Iterator[tuple[str, Any]]:
    """A source's batches that have rows, as they were given, after the name that messages use."""
    x = _with_files(x)
    batches = x.batches() if isinstance(x, Files) else _numbered(x)
    return ((name, batch) for name, batch in batches if getattr(batch, "shape", ())[:1] != (0,))


def _is_path(x: Any) -> bool:
    return isinstance(x, str | os.PathLike) and x != ""


def is_source(x: Any) -> bool:
    if _is_path(x) or isinstance(x, Files):
        return True
    if isinstance(x, Sequence):
        return any(
            isinstance(head, os.PathLike)
            or (isinstance(head, str) and (os.path.exists(head) or head.endswith(SUFFIXES)))
            or len(getattr(head, "shape", ())) == 2
            for head in islice(x, 1)
        )
    is_array = hasattr(x, "__array__") or issparse(x)
    is_table = is_array or as_frame(x) is not None or isinstance(x, Mapping | Set)
    return not is_table and (callable(x) or isinstance(x, Iterable))


def _checked_batches(x: Any, form: _Form, first: list[Table]) -> Iterator[np.ndarray]:
    """One reading of a source. `first` keeps the form of the first batch, for all readings."""
    n_rows = 0
    for name, batch in batches_of(x):
        try:
            table = _in_memory(batch, form, first[0].names if first else None, n_rows)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In {name}: {error}") from None
        if table.is_vector and table.names is None:
            raise ValueError(
                f"In {name}: a batch has shape (n, d), not ({len(table.values)},). Write one "
                "column as batch[:, None], and one row as row[None]."
            )
        if not first:
            first.append(table._replace(values=table.values[:0].copy()))
        n_rows += len(table.values)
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


def _in_memory(x: Any, form: _Form, order: Names = None, first_row: int = 0) -> Table:
    """A table, or a batch whose columns may be those of `order` in another order."""
    if issparse(x):
        raise TypeError("x is a sparse matrix, but a mixture needs dense rows: pass x.toarray().")
    columns = named_columns(x, form.wanted)
    if columns is None:
        return _from_array(x, form, first_row)
    if order is not None and set(order) == set(columns):
        columns = {name: columns[name] for name in order}
    values = _from_columns(columns, form, first_row)
    return Table(values, form.wanted or tuple(columns), is_series(x), form.levels)


def _from_array(x: Any, form: _Form, first_row: int) -> Table:
    cells = cells_of(x)
    if cells.ndim not in (1, 2):
        raise ValueError(
            f"x has {cells.ndim} dimensions, shape {cells.shape}; pass rows as (N, d) or (N,)."
        )
    if len(cells) == 0:
        raise ValueError("x has no rows.")
    matrix = cells.reshape(len(cells), -1)
    places = fitted_places(matrix.shape[1], form.wanted, form.left_out)
    is_plain = not (form.levels or form.left_out or is_category(x))
    if matrix.size and matrix.dtype.kind in "fiub" and is_plain:
        return Table(as_numbers(matrix, "x"), None, cells.ndim == 1)
    columns = {0: x} if is_category(x) else {j: matrix[:, j] for j in places}
    return Table(_from_columns(columns, form, first_row), None, cells.ndim == 1, form.levels)


def fitted_places(width: int, names: Names, left_out: LeftOut) -> list[int]:
    """Those of an array's columns that are fitted. It may have the ones left out, or lack them."""
    has_all = width == len(names or ()) + len(left_out)
    return [j for j in range(width) if not (has_all and j in left_out)]


def _from_columns(columns: Mapping[Any, Any], form: _Form, first_row: int) -> np.ndarray:
    """(N, d) numbers. Each column is read in its own type, which another's could corrupt."""
    if not columns:
        raise ValueError("x has no columns.")
    numbers = [
        form.numbers(j, column, f"column {name!r}", first_row)
        for j, (name, column) in enumerate(columns.items())
    ]
    if len(set(map(len, numbers))) > 1:
        raise ValueError("The columns of x must be arrays of one length.")
    if len(numbers[0]) == 0:
        raise ValueError("x has no rows.")
    return np.stack(numbers).T


def matched(x: Any, names: Names, n_columns: int, levels: Levels, left_out: LeftOut) -> Any:
    """New rows as (N, n_columns), in the fitted order: by name where both sides have names.

    A `Table` is taken as it is, which is the way to pass rows that hold codes already.
    """
    table = _read(x, _Form(names, levels, left_out))
    if table.values.shape[1] != n_columns:
        hint = " Write a single row as [[...]]." if table.is_vector else ""
        raise ValueError(
            f"The fit has {n_columns} columns, but x has {table.values.shape[1]}.{hint}"
        )
    if names is None and table.names is not None:
        given = [str(name) for name in table.names]
        positions = [str(j) for j in range(n_columns)]
        if given != positions and set(given) == set(positions):
            raise ValueError(
                f"The fit's columns are numbered by position, but x calls its own "
                f"{list(table.names)}. Sort them if those are the fitted numbers, or pass an "
                "array if they are in the fitted order."
            )
    return table.values


def as_weights(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    """Check row weights, which count as repeats of their rows."""
    if sample_weight is None:
        return None
    given = one_per_row(sample_weight, n_rows, "sample_weight")
    weight = as_numbers(given, "sample_weight").astype(float)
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
        return _plain(distinct), codes
    try:
        classes = [label for label in dict.fromkeys(values) if not is_missing(label)]
    except TypeError as error:
        raise TypeError(f"{what} must be hashable, one for each row ({error}).") from None
    if all(isinstance(c, str) for c in classes) or all(isinstance(c, Real) for c in classes):
        classes.sort()
    index = {label: code for code, label in enumerate(classes)}
    codes = np.fromiter((index.get(label, -1) for label in values), np.int32)
    return [_plain(np.array([c]))[0] if isinstance(c, np.generic) else c for c in classes], codes


def _plain(values: np.ndarray) -> list[Hashable]:
    """As Python's own types, where those can hold them."""
    if values.dtype.kind not in "mM" or not any(type(each) is int for each in values.tolist()):
        return values.tolist()
    # NumPy gives a bare count for a time whose unit is finer than Python's.
    microseconds = values.astype(f"{values.dtype.kind}8[us]")
    return microseconds.tolist() if (microseconds == values).all() else list(values)


def one_per_row(values: Any, n_rows: int, what: str) -> np.ndarray:
    """An array of n_rows values. Those of a list keep their own types, unless they are weights."""
    values = only_column(values)
    if what == "sample_weight" and np.ma.isMaskedArray(values) and values.mask.any():
        raise ValueError("sample_weight has masked entries; fill them, with 0 to drop the rows.")
    if isinstance(values, list | tuple) and what != "sample_weight":
        array = np.fromiter((None if v is np.ma.masked else v for v in values), dtype=object)
    elif is_series(values) or np.ma.isMaskedArray(values):
        array = unmasked(cells_of(values))
    else:
        array = np.asarray(own_rows(values))
    if array.shape != (n_rows,):
        raise ValueError(f"{what} has shape {array.shape}, but x has {n_rows} rows; give one each.")
    return array
