"""Text and category columns: their levels, and the codes that stand for those in the row matrix.

A column's levels are its distinct values, sorted, so the order of the rows changes nothing. A
cell holds the number of its level, or NaN if it is missing, blank or of a level that is not known.
"""

import datetime
import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import islice
from numbers import Number, Real
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from ppmix.data.cells import NotNumericError, is_missing, unmasked
from ppmix.data.frames import as_frame, cells_of

Levels = Mapping[int, tuple[Hashable, ...]]  # by the index of the column

#: A column with more is left out. This bounds the memory that a stream's identifiers take.
MOST_LEVELS = 10_000
# So many numerals may be the answers to a question. More are measurements that were read as text.
_MOST_NUMERALS = 12
# A number as people write it: 1,5 or 1 234.5 or $3 or 4% or <0.1 or 39 mm.
_NUMERAL = re.compile(
    r"""\s* [<>≤≥]? \s* [-+\u2212]? [$€£]?
    (\d+ ([.,'\s]\d{3})* ([.,]\d*)? | [.,]\d+) ([eE][-+]?\d+)?
    (\s* [%$€£] | \s+ [^\s\d]{1,4})? \s*""",
    re.VERBOSE,
)
_PADDED = re.compile(r"0\d+")
_SAVABLE = (str, bytes, Number, datetime.date, datetime.time, datetime.timedelta)


class Factorised(NamedTuple):
    """A column as values[places]."""

    values: list[Any]  # distinct, in no set order; None stands for any gap
    places: np.ndarray  # (n,) -1 in a gap

    @property
    def gaps(self) -> np.ndarray:
        return np.array([*(value is None for value in self.values), True])[self.places]


class Seen(NamedTuple):
    """What a text or category column has held so far."""

    first_row: dict[Hashable, int]  # of each level, up to one more than `MOST_LEVELS`
    n_cells: int  # that are not missing
    is_category: bool  # by its type, so that numerals are meant as levels

    def joined(self, later: "Seen") -> "Seen":
        levels = islice(
            (self.first_row | later.first_row | self.first_row).items(), MOST_LEVELS + 1
        )
        return Seen(
            dict(levels), self.n_cells + later.n_cells, self.is_category or later.is_category
        )

    def shifted(self, n_rows: int) -> "Seen":
        """For a batch that follows so many rows."""
        return self._replace(first_row={k: row + n_rows for k, row in self.first_row.items()})

    @property
    def is_identifier(self) -> bool:
        return are_identifiers(len(self.first_row), self.n_cells)


def are_identifiers(n_levels: int, n_cells: int) -> bool:
    """Whether most cells bring a new level, and too many for that to be a small table's luck."""
    return n_levels > min(n_cells / 2 + 3, MOST_LEVELS)


def is_category(column: Any) -> bool:
    series = as_frame(column)
    if isinstance(series, nw.Series):
        return isinstance(series.dtype, nw.Categorical | nw.Enum)
    return str(getattr(column, "dtype", "")) == "category"  # pandas' Categorical


def has_levels(column: Any) -> bool:
    """Whether a column is a category by its type, or holds some text."""
    series = as_frame(column)
    if isinstance(series, nw.Series) and (series.dtype.is_numeric() or series.dtype == nw.String):
        return series.dtype == nw.String
    if is_category(column):
        return True
    cells = cells_of(column)
    if cells.ndim != 1 or cells.dtype != object:
        return cells.ndim == 1 and cells.dtype.kind in "UST"
    return any(issubclass(kind, str | bytes) for kind in set(map(type, cells)))


def factorised(column: Any, what: str) -> Factorised:
    series = as_frame(column)
    try:
        if not isinstance(series, nw.Series):
            cells = unmasked(cells_of(column)).tolist()
            place = {value: i for i, value in enumerate(dict.fromkeys(cells))}
            values: Iterable[Any] = place
            index = np.fromiter(map(place.__getitem__, cells), np.intp, len(cells))
        elif series.implementation.is_pandas_like():
            index, distinct = series.to_native().factorize()
            values = distinct.tolist()
        else:
            encoded = series.to_arrow().dictionary_encode()
            values = encoded.dictionary.to_pylist()
            index = encoded.indices.cast("int64").fill_null(-1).to_numpy()
    except (TypeError, NotImplementedError) as error:
        raise NotNumericError(f"{what} is neither numbers nor levels ({error}).") from None
    return Factorised([as_level(value) for value in values], index)


def as_level(value: Any) -> Hashable:
    """A cell as one of Python's own types, which a file can hold; None if it is a gap."""
    if type(value) is str:  # by far the commonest, and identifiers come in millions
        return value if value.strip() else None
    if isinstance(value, np.generic):
        value = value.item()
    if is_missing(value) or (isinstance(value, str | bytes) and not value.strip()):
        return None
    if isinstance(value, str):
        return str.__str__(value)  # an enumeration's member prints as something else
    return value if isinstance(value, _SAVABLE) else str(value)  # such as pandas' intervals


def seen_in(column: Any, what: str) -> Seen:
    """The levels of a column for which `has_levels` holds."""
    found = factorised(column, what)
    rows = np.flatnonzero(~found.gaps)
    first = np.full(len(found.values), len(found.places))
    np.minimum.at(first, found.places[rows], rows)
    used = np.flatnonzero(first < len(found.places))[: MOST_LEVELS + 1]
    seen = Seen({found.values[i]: int(first[i]) for i in used}, len(rows), is_category(column))
    if not seen.is_category and not all(map(_is_text, seen.first_row)):
        raise _mixed(seen, what)
    return seen


def _is_text(level: Hashable) -> bool:
    return isinstance(level, str | bytes)


def _mixed(seen: Seen, what: str) -> NotNumericError:
    text = min(filter(_is_text, seen.first_row), key=seen.first_row.__getitem__, default=None)
    other = next(level for level in seen.first_row if not _is_text(level))
    found = "blank text" if text is None else f"row {seen.first_row[text]} holds text, {text!r:.40}"
    return NotNumericError(
        f"{what} is not numeric: {found}, while row {seen.first_row[other]} holds {other!r:.40}. "
        "Set the text to NaN if it marks a gap, or else make the whole column text or a category."
    )


def levels_of(seen: Seen, what: str) -> tuple[Hashable, ...] | None:
    """The sorted levels of a whole column; None if they are identifiers, which say nothing."""
    if not seen.is_category:
        _refuse_numerals(seen, what)
    if seen.is_identifier:
        return None
    try:
        return tuple(sorted(seen.first_row))  # type: ignore[type-var]
    except TypeError:
        return tuple(
            sorted(seen.first_row, key=lambda level: (not isinstance(level, Real), repr(level)))
        )


def are_codes(texts: Collection[str]) -> bool:
    """Whether all are digits, and some have zeros in front, as 007 has."""
    return all(map(str.isdigit, texts)) and any(map(_PADDED.fullmatch, texts))


def misread(texts: Collection[str], n_cells: int) -> Collection[str]:
    """If a column's distinct texts are really numbers, those that kept it from being read so.

    One "?" or a decimal comma makes a reader of CSV files give a column of numbers as text.
    """
    numerals = [text for text in texts if _NUMERAL.fullmatch(text)]
    words = set(texts).difference(numerals)
    is_whole = all(map(str.isdigit, numerals))
    if len(numerals) <= len(words) or are_codes(numerals):
        return ()
    if is_whole and are_identifiers(len(texts), n_cells) and not words:
        return ()
    # In a short table, even measurements have few levels.
    if len(numerals) <= min(_MOST_NUMERALS, n_cells / 2):
        return ()
    return words or [text for text in numerals if "," in text] or numerals


def _refuse_numerals(seen: Seen, what: str) -> None:
    rows = {
        level.decode("latin-1") if isinstance(level, bytes) else str(level): row
        for level, row in seen.first_row.items()
    }
    if not (culprits := misread(rows.keys(), seen.n_cells)):
        return
    culprit = min(culprits, key=rows.__getitem__)
    raise NotNumericError(
        f"{what} is not numeric: row {rows[culprit]} holds text, {culprit!r:.40}, and the other "
        "cells are numbers written as text. Convert the column to numbers, with NaN in its gaps "
        "(for pandas.read_csv, see na_values= and decimal=), or to a category if these are levels."
    )


def as_codes(column: Any, levels: tuple[Hashable, ...], what: str) -> np.ndarray:
    """(n,) the number of each cell's level, or NaN."""
    found = factorised(column, what)
    code = {level: float(i) for i, level in enumerate(levels)}
    codes = np.array([*(code.get(value, np.nan) for value in found.values), np.nan])[found.places]
    # A new level is of the kind of the old ones. Anything else was read in another way.
    kinds = set(map(_is_text, levels))
    strays = [i for i, v in enumerate(found.values) if v is not None and _is_text(v) not in kinds]
    if levels and (rows := np.flatnonzero(np.isin(found.places, strays))).size:
        stray = found.values[found.places[rows[0]]]
        raise NotNumericError(
            f"{what} holds {stray!r:.40} in row {rows[0]}, but its levels are "
            f"{'numbers' if _is_text(stray) else 'text'}, such as {levels[0]!r:.40}. "
            "Read the column in the same way each time."
        )
    return codes


def as_cells_of(codes: np.ndarray, levels: tuple[Hashable, ...]) -> np.ndarray:
    """The level of each code, as objects; None for NaN."""
    index = np.where(np.isnan(codes), len(levels), np.rint(codes).clip(0, len(levels) - 1))
    return np.fromiter([*levels, None], object)[index.astype(int)]


def decoded(values: np.ndarray, levels: Levels) -> np.ndarray:
    """(..., d) rows with levels in place of their codes: objects, unless there are none."""
    if not levels:
        return values
    cells = values.astype(object)
    for j, names in levels.items():
        cells[..., j] = as_cells_of(values[..., j], names)
    return cells
