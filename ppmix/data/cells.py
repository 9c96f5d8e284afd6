"""Arrays of cells as a user gave them, their gaps, and the numbers in them."""

from typing import Any

import numpy as np

# These can be turned into floats, but are no measurements.
_NOT_NUMBERS = (str, bytes, complex, np.datetime64, np.timedelta64)


class NotNumericError(TypeError, ValueError):
    """A column holds something other than numbers: a wrong value of x, made of the wrong type."""


def as_cells(x: Any) -> np.ndarray:
    """An array of x's own type of values. It is a masked array if x or its rows were."""
    if isinstance(x, np.ma.MaskedArray):
        return x
    if isinstance(x, np.memmap) and x.offset is not None:  # a copy in memory has no offset
        return x
    try:
        array = np.ma.stack(x) if has_masks(x) else np.asarray(x)
    except ValueError:
        raise ValueError("The rows of x differ in length; fill the gaps with NaN.") from None
    if array.ndim == 0:
        raise TypeError(f"x must be an array, a list of rows or a DataFrame, not {x!r:.60}.")
    # In a list, one word would otherwise turn every number into text.
    return np.asarray(x, dtype=object) if array.dtype.kind in "US" else array


def has_masks(x: Any) -> bool:
    """Whether x is a masked array, or a list that holds one."""
    kinds = set(map(type, x)) if isinstance(x, list | tuple) else {type(x)}
    return any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)


def is_missing(cell: Any) -> bool:
    # Comparing pandas' NA gives NA, which has no truth value.
    same = cell == cell
    return cell is None or not isinstance(same, bool | np.bool_) or not same


def unmasked(cells: np.ndarray) -> np.ndarray:
    """With NaN, NaT or None in place of a mask. Every other cell keeps its exact value."""
    if not isinstance(cells, np.ma.MaskedArray):
        return cells
    if not np.ma.is_masked(cells):
        return cells.data
    if cells.dtype.kind in "fmM":
        return np.where(cells.mask, np.array(None, cells.dtype), cells.data)
    return np.where(cells.mask, np.array(None), cells.data)


def as_numbers(cells: np.ndarray, what: str) -> np.ndarray:
    """Real numbers, with NaN in the gaps. Only (N,) cells may be of another type."""
    if cells.dtype.kind in "iub" and np.ma.is_masked(cells):
        cells = cells.astype(float)
    cells = unmasked(cells)
    if cells.dtype.kind in "fiub":
        return cells
    advice = "Leave the column out or convert it to numbers."
    if cells.dtype != object:
        raise NotNumericError(f"{what} is not numeric: it holds {cells.dtype} values. {advice}")
    numbers = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        is_nested = isinstance(cell, np.ndarray) and cell.ndim > 0
        if not is_nested and is_missing(cell):
            continue
        if is_nested or isinstance(cell, _NOT_NUMBERS) or not hasattr(cell, "__float__"):
            kind = "text" if isinstance(cell, str | bytes) else f"a {type(cell).__name__}"
            raise NotNumericError(
                f"{what} is not numeric: row {row} holds {kind}, {cell!r:.40}. {advice}"
            )
        numbers[row] = float(cell)
    return numbers
