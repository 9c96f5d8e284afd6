"""Write a table again, with what a fit says of each row."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ppmix.cli.sheet import Column, Sheet

if TYPE_CHECKING:
    from ppmix.result import Fit

SCORES = ("cluster", "probability", "log_density")
_SEPARATORS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t", ".parquet": None}


def check_format(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in _SEPARATORS:
        raise ValueError(f"--output writes .csv, .tsv or .parquet, not {path.name!r}.")


def write_scores(sheet: Sheet, fit: "Fit", x: Any, path: Path) -> None:
    """The file's own columns, then `cluster`, `probability` and `log_density`."""
    chances = fit.predict_proba(x)
    names = fit.classes or (*range(fit.n_components), -1)
    scores = {"best": chances.argmax(1), "chance": chances.max(1), "density": fit.score_samples(x)}
    spread = {name: np.zeros(len(sheet.filled), v.dtype) for name, v in scores.items()}
    for name, values in scores.items():
        spread[name][sheet.filled] = values
    sheet.database.register("scores", spread | {"filled": sheet.filled})

    separator = _SEPARATORS[path.suffix.lower()]
    whole = all(type(name) is int for name in names)
    classes = [name if whole or name is None else str(name) for name in names]
    cluster = "($classes)[best + 1]"
    cells = [_cell(column, separator is not None) for column in sheet.columns]
    cells += [cluster if whole or not separator else _inert(cluster), "chance", "density"]
    header = _distinct([*(column.name for column in sheet.columns), *SCORES])
    if separator:
        guard = f"SELECT {_inert('name')} FROM unnest($names) AS header(name)"
        header = [name for (name,) in sheet.database.execute(guard, {"names": header}).fetchall()]
    listed = ", ".join(
        f"""{sql} AS "{name.replace('"', '""')}" """ for sql, name in zip(cells, header)
    )
    form = f"FORMAT csv, HEADER, DELIMITER '{separator}'" if separator else "FORMAT parquet"
    sheet.database.execute(
        f"COPY (SELECT {listed} FROM cells POSITIONAL JOIN scores WHERE filled) TO $path ({form})",
        {"classes": classes, "path": str(path)},
    )


def _cell(column: Column, as_text: bool) -> str:
    """SQL for a cell as it was, but with a decimal point, and typed where the format has types."""
    if column.is_typed:
        return column.key
    # A double would round a long identifier.
    exact = column.is_numeric and not column.words.any() and np.nanmax(abs(column.numbers)) < 2**53
    if exact and (column.number != column.plain_number or not as_text):
        return column.number
    return _inert(f"{column.key}::VARCHAR") if as_text else column.key


def _inert(text: str) -> str:
    """SQL for text with an apostrophe before what a spreadsheet would run as a formula."""
    is_number = f"coalesce(isfinite(TRY_CAST({text} AS DOUBLE)), false)"
    is_formula = rf"regexp_matches({text}, '^\s*[=+@-]|^[\t\r]')"
    return f"CASE WHEN {is_formula} AND NOT {is_number} THEN '''' || {text} ELSE {text} END"


def _distinct(names: list[str]) -> list[str]:
    """With a number after each name that is taken, so a second `cluster` replaces nothing."""
    taken: dict[str, str] = {}
    for name in names:
        spellings = (name if n == 1 else f"{name}_{n}" for n in count(1))
        free = next(spelling for spelling in spellings if spelling.casefold() not in taken)
        taken[free.casefold()] = free
    return list(taken.values())
