"""Which columns of a table are fitted, and why the others are not."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from unicodedata import normalize

import numpy as np

from ppmix.cli.sheet import SCORES, Column, Sheet
from ppmix.data.labels import beside_minus_one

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
    x: np.ndarray
    used: list[Column]
    left_out: dict[Column, str]
    notes: list[str]

    @property
    def named(self) -> dict[str, np.ndarray] | np.ndarray:
        """The rows with their names, unless they are all the columns of a file without any."""
        if self.left_out or any(column.is_named for column in self.used):
            return {column.name: values for column, values in zip(self.used, self.x.T)}
        return self.x

    def __str__(self) -> str:
        names = (c.name if c.name.isprintable() else repr(c.name) for c in self.used)
        lines = [*self.notes, f"Columns used: {', '.join(names)}"]
        lines += [f"Left out {column.name!r}: {why}" for column, why in self.left_out.items()]
        if missing := np.isnan(self.x).sum():
            lines.append(f"Missing cells: {missing:,}; their rows are kept")
        return "\n".join(lines)


def choose(sheet: Sheet, names: Sequence[str] | None, reserved: Mapping[Any, str]) -> Choice:
    """The columns that were named, or else every one that looks like a measurement."""
    named = sheet.columns_named(names)
    for column in named:
        if named.count(column) > 1:
            raise ValueError(f"--columns names {column.name!r} twice.")
        if column in reserved:
            raise ValueError(f"Column {column.name!r} is in --columns and {reserved[column]}.")
    left_out = {}
    for column in sheet.columns:
        why = reserved.get(column) or (
            "not in --columns" if named else _why_left_out(sheet, column)
        )
        if why and column not in named:
            left_out[column] = why
    used = named or [column for column in sheet.columns if column not in left_out]
    if not used:
        reasons = "; ".join(f"{column.name!r}: {why}" for column, why in left_out.items())
        is_uncut = len(left_out) == 1 and sheet.line_of is not None
        hint = " If that is several cells, pass --separator, such as ' '." if is_uncut else ""
        raise ValueError(f"No column of numbers is left to use ({reasons:.400}).{hint}")
    return _choice(sheet, used, left_out)


def choose_like(fit: "Fit", sheet: Sheet, names: Sequence[str] | None) -> Choice:
    """The columns that a fit was made on: by name where both have names, otherwise in order."""
    fitted = [str(name) for name in fit.columns or ()]
    d = fit.means.shape[1]
    if not names and fitted and (sheet.has_header or all(map(sheet.find, fitted))):
        try:
            used = _each_once(sheet, fitted)
        except ValueError as error:
            raise ValueError(
                f"{error} The fit needs {fitted}; if they have other names here, list those in "
                "that order with --columns."
            ) from None
        left_out = {column: "not in the fit" for column in sheet.columns if column not in used}
        return _choice(sheet, used, left_out)
    every = [column.name for column in sheet.columns if not column.is_index]
    chosen = choose(sheet, names or (every if len(every) == d else None), {})
    used = chosen.used
    if len(used) != d:
        raise ValueError(
            f"The fit has {d} columns, but the file gives {[column.name for column in used]}. "
            "Name them in the fitted order with --columns."
        )
    if {column.name for column in used} == set(fitted):
        used = [sheet.column(name) for name in fitted]
    return _choice(sheet, used, chosen.left_out)


def _each_once(sheet: Sheet, names: list[str]) -> list[Column]:
    """The columns of these names. Letter case is forgiven, but `t` cannot be `T` as well."""
    columns = [sheet.column(name) for name in names]
    for name, column in zip(names, columns):
        if columns.count(column) > 1 and column.name != name:
            raise ValueError(f"The file has no column {name!r}, only {column.name!r}.")
    return columns


def labels(sheet: Sheet, column: Column, unlabelled: str | None) -> np.ndarray:
    """Each row's class, or None. Whole numbers stay numbers."""
    # "None" and "-" may well be classes, so fewer spellings are missing here than among numbers.
    blank = "('', 'NA', 'N/A', 'n/a', '#N/A', '<NA>', 'NaN', 'nan', 'NULL', 'null', '?')"
    (text,) = sheet.select(
        [f"CASE WHEN {column.text} IN {blank} THEN '' ELSE coalesce({column.text}, '') END"]
    )
    text = text[sheet.filled]
    values = {name: _label_value(name) for name in set(text) - {""}}
    if unlabelled is not None:
        mark = _label_value(unlabelled.strip())
        values = {name: value for name, value in values.items() if value != mark}
    elif beside_minus_one(values.values()):
        raise ValueError(
            f"The label column {column.name!r} has -1 beside 0 or names. If -1 marks rows without "
            "a label, as in scikit-learn, pass --unlabelled -1; if it is a class, --unlabelled NA."
        )
    if not values:
        raise ValueError(f"The label column {column.name!r} has no labelled row.")
    are_whole = all(isinstance(value, int) for value in values.values())
    classes: dict[str, Any] = values if are_whole else {n: normalize("NFC", n) for n in values}
    row_classes = np.fromiter(map(classes.get, text), object)
    n_labelled = sum(label is not None for label in row_classes)
    if len(classes) > max(20, n_labelled / 5):
        warnings.warn(
            f"The label column {column.name!r} has {len(classes):,} classes in {n_labelled:,} "
            "labelled rows. Is it a measurement or an identifier?",
            stacklevel=1,
        )
    alike: dict[str, Any] = {}
    for name in sorted(set(classes.values())):
        first = alike.setdefault(normalize("NFKC", str(name)).casefold().rstrip("."), name)
        if first != name:
            warnings.warn(f"{first!r} and {name!r} count as two classes.", stacklevel=1)
    return row_classes


def _label_value(text: str) -> int | str:
    """A whole number, also as 2.0. A code such as 007 stays text."""
    whole = re.fullmatch(r"(-?(0|[1-9]\d*))(\.0*)?", text.replace("\u2212", "-"))
    return int(whole[1]) if whole else normalize("NFC", text)


def weights(sheet: Sheet, column: Column) -> np.ndarray:
    wrong = sheet.filled & ~(np.isfinite(column.numbers) & (column.numbers >= 0))
    if wrong.any():
        where = sheet.describe(column, int(wrong.argmax()))
        raise ValueError(f"{where}, but a weight must be a number, 0 or more.")
    return column.numbers[sheet.filled]


def _choice(sheet: Sheet, used: list[Column], left_out: dict[Column, str]) -> Choice:
    """With the numbers of the used columns, once those are checked."""
    for column in used:
        if sum(other.name == column.name for other in used) > 1:
            raise ValueError(f"Two of the columns to use are named {column.name!r}; rename one.")
        if column.nested:
            raise ValueError(
                f"Column {column.name!r} holds {column.nested}. Save each value as its own column."
            )
        if (wrong := column.words | np.isinf(column.numbers)).any():
            raise ValueError(_not_a_number(sheet, column, int(wrong.argmax())))
    x = np.stack([column.numbers for column in used], axis=1)
    x = x if sheet.filled.all() else x[sheet.filled]
    if len(x) > _FEWEST_FOR_PATTERNS and _is_total(x[-1], x[:-1]):
        raise ValueError(
            f"{sheet.describe(used[0], np.flatnonzero(sheet.filled)[-1])}, the total of the rows "
            "above it. Delete that row; if it is data, move it up."
        )
    return Choice(x, used, left_out, sheet.notes)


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
        return f"it is text, such as {sheet.cell(column, int(column.words.argmax()))!r:.40}"
    was_scored = all(sheet.find(name) for name in SCORES if name != "component")  # 0.1 wrote none
    if was_scored and re.sub(r"_\d+$", "", column.name) in SCORES:
        return "it is the output of an earlier run (--columns can include it)"
    values = column.numbers[~np.isnan(column.numbers)]
    if _is_identifier(column, values, sheet.has_header):
        return "it looks like a row number or an identifier (--columns can include it)"
    if _is_date(column.name, values):
        return "it looks like dates written as numbers (--columns can include it)"
    return None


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
