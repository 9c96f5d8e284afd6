"""pandas, Polars and Arrow frames, read column by column through narwhals."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pyarrow

from ppmix.data.cells import as_cells
from ppmix.data.files import pandas_index


def as_frame(x: Any) -> nw.DataFrame[Any] | nw.Series[Any] | None:
    """x in narwhals' terms, or None if it is neither a frame nor a series."""
    if isinstance(x, np.ndarray):
        return None
    if isinstance(x, nw.DataFrame | nw.Series):
        return x
    if arrow := get_pyarrow():  # narwhals takes only Arrow's chunked forms
        if isinstance(x, arrow.RecordBatch):
            x = arrow.Table.from_batches([x])
        elif isinstance(x, arrow.Array):
            x = arrow.chunked_array([x])
    try:
        frame = nw.from_native(x, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"x has two columns of one name; rename one. {error}") from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(
            f"A {type(x).__name__} holds a query, not rows. Collect it into a DataFrame first."
        )
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def is_series(x: Any) -> bool:
    return isinstance(as_frame(x), nw.Series)


def only_column(x: Any) -> Any:
    """The series of a frame with one column; anything else as it is."""
    frame = as_frame(x)
    columns = named_columns(x, None) if isinstance(frame, nw.DataFrame) else None
    return next(iter(columns.values())) if columns and len(columns) == 1 else x


def named_columns(x: Any, wanted: Sequence[Hashable] | None) -> dict[Hashable, Any] | None:
    """The columns of a frame, a named series or a mapping, under x's names; otherwise None.

    They are the `wanted` ones in that order, or by default all but a stored pandas index.
    """
    frame = as_frame(x)
    if isinstance(frame, nw.DataFrame):
        columns: dict[Hashable, Any] = dict(zip(frame.columns, frame.iter_columns()))
        wanted = wanted or _measured(frame)
    elif isinstance(x, Mapping):
        columns = dict(x)
    # Where several columns are wanted, a series is likely a row, and its name the row's label.
    elif frame is not None and frame.name not in (None, "") and len(wanted or ()) <= 1:
        columns = {frame.name: frame}
    else:
        return None
    names = list(columns) if wanted is None else _found(wanted, columns)
    if isinstance(x, Mapping):
        check_index({f"column {name!r}": columns[name] for name in names})
    return {name: columns[name] for name in names}


def _found(wanted: Sequence[Hashable], columns: Mapping[Hashable, Any]) -> list[Hashable]:
    # Arrow and files have only text for names, so pandas' column 0 comes back from them as "0".
    spelled = {str(name): name for name in columns}
    if absent := [name for name in wanted if name not in columns and str(name) not in spelled]:
        raise ValueError(
            f"x lacks the fitted columns {absent}; it has {list(columns)}. Rename them, or pass "
            "an array to match by position."
        )
    return [name if name in columns else spelled[str(name)] for name in wanted]


def _measured(frame: nw.DataFrame[Any]) -> list[Hashable]:
    """The names of the columns, without those in which pandas stored its index."""
    schema = frame.to_native().schema if frame.implementation.is_pyarrow() else None
    index_names = pandas_index(frame.columns, schema)
    return [name for name in frame.columns if name not in index_names]


def cells_of(x: Any) -> np.ndarray:
    """A series, an array or a list as an array. A series' nulls become NaN or a mask."""
    series = as_frame(x)
    if not isinstance(series, nw.Series):
        return as_cells(x)
    if series.dtype.is_float() or not series.null_count():
        return np.asarray(series.to_native())
    # Converted along with its nulls, a column of integers or categories comes out as other values.
    present = np.asarray(series.drop_nulls().to_native())
    is_null = np.asarray(series.is_null().to_native(), dtype=bool)
    cells = np.ma.array(np.zeros((len(series), *present.shape[1:]), present.dtype), mask=True)
    cells[~is_null] = present
    return cells


def index_of(x: Any) -> Any:
    """The pandas index of a frame, a series, or a mapping's first series that has one, or None."""
    frames = map(as_frame, x.values() if isinstance(x, Mapping) else [x])
    indexes = (nw.maybe_get_index(frame) for frame in frames if frame is not None)
    return next((index for index in indexes if index is not None), None)


def check_index(arguments: Mapping[str, Any], may_be_renumbered: bool = False) -> None:
    """Refuse arguments that have an entry for each row, but whose indexes list different rows.

    Aligning them would be a guess: `Series(array)` has an index too, which means nothing.

    Args:
        may_be_renumbered: let pass 0, 1, ... beside other labels, as when one side of a split was
            rebuilt. The same labels in another order are still refused.
    """
    indexes = {name: index_of(argument) for name, argument in arguments.items()}
    indexes = {name: index for name, index in indexes.items() if index is not None}
    first = next(iter(indexes), "")
    for name, index in indexes.items():
        reference = indexes[first]
        # Another length is either no value for each row, as with means, or an error of its own.
        if len(index) != len(reference) or index.equals(reference):
            continue
        is_renumbered = any(np.array_equal(each, range(len(each))) for each in (index, reference))
        if not (may_be_renumbered and is_renumbered) or index.isin(reference).all():
            raise ValueError(
                f"The index of {name} differs from the index of {first}, so it is unclear which "
                f"rows belong together. Give {name} .reindex(...) with that index to match them "
                "by label, or .to_numpy() to match them by position."
            )
