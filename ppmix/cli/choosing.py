"""Which columns of a table are fitted, and why the others are not."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ppmix.cli import levels
from ppmix.cli.options import KINDS
from ppmix.cli.sheet import SCORES, Column, Sheet
from ppmix.data.columns import Columns
from ppmix.data.levels import are_identifiers, misread

if TYPE_CHECKING:
    from ppmix.result import Fit

_FEWEST_FOR_PATTERNS = 8  # fewer rows may count up, or add up, by chance
_FEWEST_FOR_GAPS = 30
# These names mark an identifier whatever the values; the next, only over distinct whole numbers.
_ID_NAME = re.compile(r"(?i:^id([\W_]|$)|(^|[\W_])(g?u{0,2}id|identifier)$)|[a-z](ID|Id)$")
_COUNTER_NAME = re.compile(
    r"^(unnamed.*|_*index.*|row.*|obs|case|subject|sample|record|#)$|id$"
    r"|(^|[\W_])(no|nr|num|number|idx|key|code|serial)\.?$",
    re.IGNORECASE,
)
_DATE_NAME = re.compile(
    r"\b((?<!\bto )date|datetime|timestamp|birthdate|birthday|dob|fecha|\w*datum"
    r"|(created|updated) (at|on))\b"
)
_EARLIEST_DATE = 10_000  # 1927 in a spreadsheet's days; 20240301 and Unix times are larger


@dataclass(frozen=True)
class Choice:
    x: np.ndarray  # (N, d) the used columns; NaN in those that have levels
    used: list[Column]
    left_out: dict[Column, str]
    notes: list[str]
    levels: dict[Column, pa.Array]  # the cells of the used columns that hold names

    @property
    def named(self) -> dict[Hashable, Any] | np.ndarray:
        """The rows with their names, unless they are all the columns of a file without any."""
        if self.left_out or self.levels or any(column.is_named for column in self.used):
            return self._called([column.name for column in self.used])
        return self.x

    def rows_for(self, columns: Columns) -> dict[Hashable, Any] | np.ndarray:
        """The rows as a fit with these columns takes them."""
        return self._called(columns.labels()) if self.levels else self.x

    def for_model(self, kinds: Mapping[Column, str]) -> dict[Hashable, str]:
        """The kinds of the columns of numbers, by what `named` calls those."""
        has_names = isinstance(self.named, dict)
        return {
            column.name if has_names else j: kinds[column]
            for j, column in enumerate(self.used)
            if column in kinds and column not in self.levels
        }

    def _called(self, names: Sequence[Hashable]) -> dict[Hashable, Any]:
        cells = (self.levels.get(column, values) for column, values in zip(self.used, self.x.T))
        return dict(zip(names, cells))

    def __str__(self) -> str:
        names = (c.name if c.name.isprintable() else repr(c.name) for c in self.used)
        lines = [*self.notes, f"Columns used: {', '.join(names)}"]
        lines += [f"Left out {column.name!r}: {why}" for column, why in self.left_out.items()]
        n_named = sum(len(cells) - cells.null_count for cells in self.levels.values())
        if missing := np.isnan(self.x).sum() - n_named:
            lines.append(f"Missing cells: {missing:,}; their rows are kept")
        return "\n".join(lines)


def choose(
    sheet: Sheet,
    names: Sequence[str] | None,
    reserved: Mapping[Any, str],
    kinds: Mapping[Column, str] | None = None,
) -> Choice:
    """The columns that were named, or else every one that looks like a measurement or has a kind.

    Without any of those, the columns of text.
    """
    kinds = kinds or {}
    used, left_out = _used(sheet, names, reserved, kinds)
    if unused := [column for column in kinds if column in left_out]:
        raise ValueError(f"Column {unused[0].name!r} is in --kinds, but {left_out[unused[0]]}.")
    named = {}
    for column in used:
        if kinds.get(column) == "count":
            _check_counts(sheet, column)
        is_text = not (column.is_numeric or column in kinds) and column.words.any()
        if column.nested or not (is_text or kinds.get(column) == "categorical"):
            continue
        text = levels.texts(sheet, column)
        if levels.as_booleans(text) is not None:
            continue
        distinct = set(text) - {""}
        n_cells = int((text != "").sum())
        if column not in kinds and misread(distinct, n_cells):
            if not names:  # one that was named gets the error for a word among numbers
                left_out[column] = "it is numbers with other text, such as units"
            continue
        if are_identifiers(len(distinct), n_cells):
            left_out[column] = "nearly every value differs, as names or identifiers do"
            continue
        cells = levels.named(text, f"levels of {column.name!r}")
        named[column] = cells.dictionary_encode() if column in kinds else cells
    used = [column for column in used if column not in left_out]
    if not used:
        reasons = "; ".join(f"{column.name!r}: {why}" for column, why in left_out.items())
        is_uncut = len(left_out) == 1 and sheet.line_of is not None
        hint = " If that is several cells, pass --separator, such as ' '." if is_uncut else ""
        raise ValueError(f"No column of numbers or levels is left to use ({reasons:.400}).{hint}")
    return _choice(sheet, used, left_out, named)


def _used(
    sheet: Sheet,
    names: Sequence[str] | None,
    reserved: Mapping[Any, str],
    kinds: Mapping[Column, str],
) -> tuple[list[Column], dict[Column, str]]:
    """The columns to use, and the reason against each of the others."""
    named = sheet.columns_named(names)
    for column in named:
        if named.count(column) > 1:
            raise ValueError(f"--columns names {column.name!r} twice.")
        if column in reserved:
            raise ValueError(f"Column {column.name!r} is in --columns and {reserved[column]}.")
    left_out = {}
    for column in sheet.columns:
        if column in reserved:
            left_out[column] = reserved[column]
        elif named and column not in named:
            left_out[column] = "not in --columns"
        elif not named and column not in kinds and (why := _why_left_out(sheet, column)):
            left_out[column] = why
    if len(left_out) == len(sheet.columns):
        text = [c for c in sheet.columns if c not in reserved and _may_be_category(sheet, c)]
        left_out = {column: why for column, why in left_out.items() if column not in text}
    return named or [column for column in sheet.columns if column not in left_out], left_out


def _may_be_category(sheet: Sheet, column: Column) -> bool:
    """Whether a column is text that can be fitted without being asked for."""
    if column.is_numeric or column.is_index or column.nested or not column.words.any():
        return False
    first = sheet.cell(column, int(column.words.argmax()))
    is_uncut = len(sheet.columns) == 1 and re.search(r"\d\s+[-+.]?\d", first)
    return not (is_uncut or _ID_NAME.search(column.name) or _is_output(sheet, column))


def choose_like(
    fit: "Fit", sheet: Sheet, names: Sequence[str] | None, reserved: Mapping[Column, str]
) -> Choice:
    """The columns that a fit was made on: by name where both have names, otherwise in order."""
    fitted = [str(name) for name in fit.columns or ()]
    columns = fit.density.columns
    d = len(columns)
    if not names and fitted and (sheet.has_header or all(map(sheet.find, fitted))):
        try:
            used = _each_once(sheet, fitted)
        except ValueError as error:
            raise ValueError(
                f"{error} The fit needs {fitted}; if they have other names here, list those in "
                "that order with --columns."
            ) from None
        left_out = {c: reserved.get(c, "not in the fit") for c in sheet.columns if c not in used}
    else:
        every = [c.name for c in sheet.columns if not (c.is_index or c in reserved)]
        used, left_out = _used(sheet, names or (every if len(every) == d else None), reserved, {})
        if len(used) != d:
            raise ValueError(
                f"The fit has {d} columns, but the file gives {[column.name for column in used]}. "
                "Name them in the fitted order with --columns."
            )
        if {column.name for column in used} == set(fitted):
            used = [sheet.column(name) for name in fitted]
    named = {used[j]: _known_levels(sheet, used[j], known) for j, known in columns.levels.items()}
    return _choice(sheet, used, left_out, named)


def _known_levels(sheet: Sheet, column: Column, known: Sequence[Hashable]) -> pa.Array:
    """The cells as a fit's levels. Any other is null, and a note says so."""
    cells = levels.named_like(levels.texts(sheet, column), known)
    unseen = set(cells) - {None, *known}
    if unseen:
        listed = f"{sorted(map(str, unseen))!r:.200}"
        sheet.notes.append(f"Levels of {column.name!r} that the fit has not seen: {listed}")
    return pa.array([None if cell in unseen else cell for cell in cells])


def _each_once(sheet: Sheet, names: list[str]) -> list[Column]:
    """The columns of these names. Letter case is forgiven, but `t` cannot be `T` as well."""
    columns = [sheet.column(name) for name in names]
    for name, column in zip(names, columns):
        if columns.count(column) > 1 and column.name != name:
            raise ValueError(f"The file has no column {name!r}, only {column.name!r}.")
    return columns


def kinds(sheet: Sheet, entries: Sequence[str] | None) -> dict[Column, str]:
    """The kinds that entries such as visits=count give to columns."""
    found = {}
    for entry in sheet.entries(entries):
        name, _, kind = entry.rpartition("=")
        if not name or kind.strip().lower() not in KINDS:
            raise ValueError(f"--kinds takes COLUMN=KIND, with a kind in {KINDS}, not {entry!r}.")
        found[sheet.column(name)] = kind.strip().lower()
    return found


def weights(sheet: Sheet, column: Column) -> np.ndarray:
    wrong = sheet.filled & ~(np.isfinite(column.numbers) & (column.numbers >= 0))
    if wrong.any():
        where = sheet.describe(column, int(wrong.argmax()))
        raise ValueError(f"{where}, but a weight must be a number, 0 or more.")
    return column.numbers[sheet.filled]


def numbers(sheet: Sheet, column: Column) -> np.ndarray:
    """The checked numbers of the filled rows, with NaN in the gaps. True and false are 1 and 0."""
    if column.nested:
        raise ValueError(
            f"Column {column.name!r} holds {column.nested}. Save each value as its own column."
        )
    if not (wrong := column.words | np.isinf(column.numbers)).any():
        return column.numbers if sheet.filled.all() else column.numbers[sheet.filled]
    if (booleans := levels.as_booleans(levels.texts(sheet, column))) is not None:
        return booleans
    raise ValueError(_not_a_number(sheet, column, int(wrong.argmax())))


def _check_counts(sheet: Sheet, column: Column) -> None:
    values = column.numbers
    if (wrong := (values < 0) | (np.floor(values) < values)).any():
        where = sheet.describe(column, int(wrong.argmax()))
        raise ValueError(f"{where}, but a count must be a whole number, 0 or more.")


def _choice(
    sheet: Sheet, used: list[Column], left_out: dict[Column, str], named: dict[Column, pa.Array]
) -> Choice:
    """With the numbers of the used columns that are not `named` by levels."""
    for column in used:
        if sum(other.name == column.name for other in used) > 1:
            raise ValueError(f"Two of the columns to use are named {column.name!r}; rename one.")
    empty = np.broadcast_to(np.nan, int(sheet.filled.sum()))
    x = np.stack([empty if c in named else numbers(sheet, c) for c in used], axis=1)
    if len(x) > _FEWEST_FOR_PATTERNS and _is_total(x[-1], x[:-1]):
        raise ValueError(
            f"{sheet.describe(used[0], np.flatnonzero(sheet.filled)[-1])}, the total of the rows "
            "above it. Delete that row; if it is data, move it up."
        )
    return Choice(x, used, left_out, sheet.notes, named)


def _not_a_number(sheet: Sheet, column: Column, row: int) -> str:
    where = sheet.describe(column, row)
    numbers_so_far = np.array([other.numbers[: row + 1] for other in sheet.columns])
    if sheet.line_of and column.is_numeric and np.isnan(numbers_so_far).all():
        return (
            f"{where}, and that line has no number. If it is the header, pass --skip "
            f"{sheet.line_of(row) - 1}. If it gives units, delete it; otherwise correct it."
        )
    return (
        f"{where}, which is not a finite number. Correct it, empty the cell if it is missing, or "
        "leave the column out."
    )


def _is_total(last: np.ndarray, others: np.ndarray) -> bool:
    filled = ~np.isnan(last)
    if not np.allclose(last[filled], np.nansum(others, 0)[filled], rtol=1e-4, atol=0):
        return False
    return bool((abs(last) > 2 * np.nan_to_num(abs(others)).max(0)).any())


def _why_left_out(sheet: Sheet, column: Column) -> str | None:
    """Why a column is not used unless it is asked for."""
    if column.is_index:
        return "it is a pandas index (--columns can include it)"
    if column.nested:
        return f"it holds {column.nested}"
    if not column.is_numeric:
        if not column.words.any():
            return "it is empty"
        example = sheet.cell(column, int(column.words.argmax()))
        return f"it is text, such as {example!r:.40} (--columns can include it)"
    if _is_output(sheet, column):
        return "it is the output of an earlier run (--columns can include it)"
    values = column.numbers[~np.isnan(column.numbers)]
    if _is_identifier(column, values, sheet.has_header):
        return "it looks like a row number or an identifier (--columns can include it)"
    if _is_date(column.name, values):
        return "it looks like dates written as numbers (--columns can include it)"
    return None


def _is_output(sheet: Sheet, column: Column) -> bool:
    was_scored = all(sheet.find(name) for name in SCORES if name != "component")  # 0.1 wrote none
    return was_scored and re.sub(r"_\d+$", "", column.name) in SCORES


def _is_identifier(column: Column, values: np.ndarray, has_header: bool) -> bool:
    if _ID_NAME.search(column.name):
        return True
    if not (np.isfinite(values).all() and (values == np.round(values)).all()):
        return False
    suggestive = _COUNTER_NAME.search(column.name) or (has_header and not column.is_named)
    # Deleted rows leave gaps in a count. Many measurements as dense as this would repeat a value.
    n = len(values)
    counts = n >= _FEWEST_FOR_PATTERNS and np.ptp(values) < (2 * n if n >= _FEWEST_FOR_GAPS else n)
    return bool(suggestive or counts) and len(np.unique(values)) == n


def _is_date(name: str, values: np.ndarray) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return bool(_DATE_NAME.search(words) and np.median(values) >= _EARLIEST_DATE)
