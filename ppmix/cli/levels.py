"""Columns whose cells are names: classes, groups and the levels of a category."""

import re
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from ppmix.cli.sheet import Column, Sheet
from ppmix.data.labels import beside_minus_one

# "None" and "-" may well be names, so fewer spellings are missing here than among numbers.
_BLANK = "('', 'NA', 'N/A', 'n/a', '#N/A', '<NA>', 'NaN', 'nan', 'NULL', 'null', '?')"
_TRUTH = {"false": 0.0, "true": 1.0, "": np.nan}


def texts(sheet: Sheet, column: Column) -> np.ndarray:
    """The cells of the filled rows, with "" in the gaps."""
    (text,) = sheet.select(
        [f"CASE WHEN {column.text} IN {_BLANK} THEN '' ELSE coalesce({column.text}, '') END"]
    )
    return text[sheet.filled]


def _value(text: str) -> int | str:
    """A whole number, also as 2.0. A code such as 007 stays text."""
    whole = re.fullmatch(r"(-?(0|[1-9]\d*))(\.0*)?", text.replace("\u2212", "-"))
    return int(whole[1]) if whole else normalize("NFC", text)


def _names(spellings: Iterable[str], what: str) -> dict[str, Any]:
    """The name that each spelling stands for: numbers if all are whole, otherwise text."""
    values = {text: _value(text) for text in spellings}
    are_whole = all(isinstance(value, int) for value in values.values())
    names: dict[str, Any] = values if are_whole else {n: normalize("NFC", n) for n in values}
    alike: dict[str, Any] = {}
    for name in sorted(set(names.values())):
        first = alike.setdefault(normalize("NFKC", str(name)).casefold().rstrip("."), name)
        if first != name:
            warnings.warn(f"{first!r} and {name!r} count as two {what}.", stacklevel=1)
    return names


def named(text: np.ndarray, what: str) -> pa.Array:
    """Each cell's name, or null. Messages call the names `what`."""
    names = _names(set(text) - {""}, what)
    is_short = all(abs(name) < 2**63 for name in names.values() if isinstance(name, int))
    names = names if is_short else {spelling: str(name) for spelling, name in names.items()}
    return pa.array([names.get(cell) for cell in text])


def named_like(text: np.ndarray, known: Sequence[Hashable]) -> np.ndarray:
    """Each cell as the one of a fit's names that it spells; as its text if none; None in a gap."""
    by_value: dict[Hashable, Hashable] = {_value(str(name).strip()): name for name in known}
    truths = {str(name).lower(): name for name in known if isinstance(name, bool)}
    exact = {str(name): name for name in known}
    names = {
        cell: exact.get(cell, by_value.get(_value(cell), truths.get(cell.lower(), cell)))
        for cell in set(text) - {""}
    }
    return np.fromiter(map(names.get, text), object)


def as_booleans(text: np.ndarray) -> np.ndarray | None:
    """0, 1 and NaN, if every cell is true or false in some letter case, or a gap."""
    if not {cell.lower() for cell in set(text)} <= _TRUTH.keys():
        return None
    return np.array([_TRUTH[cell.lower()] for cell in text])


def labels(sheet: Sheet, column: Column, unlabelled: str | None) -> np.ndarray:
    """Each row's class, or None. Whole numbers stay numbers."""
    text = texts(sheet, column)
    values = {name: _value(name) for name in set(text) - {""}}
    if unlabelled is not None:
        mark = _value(unlabelled.strip())
        values = {name: value for name, value in values.items() if value != mark}
    elif beside_minus_one(values.values()):
        raise ValueError(
            f"The label column {column.name!r} has -1 beside 0 or names. If -1 marks rows without "
            "a label, as in scikit-learn, pass --unlabelled -1; if it is a class, --unlabelled NA."
        )
    if not values:
        raise ValueError(f"The label column {column.name!r} has no labelled row.")
    n_labelled = sum(cell in values for cell in text)
    if len(values) > max(20, n_labelled / 5):
        warnings.warn(
            f"The label column {column.name!r} has {len(values):,} classes in {n_labelled:,} "
            "labelled rows. Is it a measurement or an identifier?",
            stacklevel=1,
        )
    return np.fromiter(map(_names(values, "classes").get, text), object)
