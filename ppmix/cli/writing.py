"""Write a table again, with what a fit says of each row."""

import json
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ppmix.cli.choosing import Choice
from ppmix.cli.formulas import guarded_sql
from ppmix.cli.options import check_format
from ppmix.cli.sheet import SCORES, Column, Sheet
from ppmix.data.files import PANDAS_INDEX

if TYPE_CHECKING:
    from ppmix._clusters import Clusters

_SEPARATORS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t", ".parquet": None}
# Digits that would lose something as a number: a postcode, a telephone number, the well 12E3.
_CODE = r"-?0\d+|\+\d+|\d+[eE]\d+"


def check_output(path: Path | None) -> None:
    check_format("--output", path, (".csv", ".tsv", ".parquet"), _SEPARATORS)


def write_scores(
    sheet: Sheet, clusters: "Clusters", chosen: Choice, extras: Mapping[str, Any], path: Path
) -> None:
    """The file's own columns, then `cluster`, `component`, `probability` and `log_density`."""
    scores = _scores(clusters, chosen.rows_for(clusters.density.columns), extras)
    if separator := _SEPARATORS[path.suffix.lower()]:
        _write_text(sheet, scores, path, separator)
    else:
        _write_parquet(sheet, scores, path, [c for c in chosen.used if c not in chosen.levels])


def _scores(clusters: "Clusters", x: Any, extras: Mapping[str, Any]) -> pa.Table:
    best, probability = clusters.most_probable(x, **extras)
    are_whole = all(type(name) is int or name is None for name in clusters.names)
    names = [name if are_whole or name is None else str(name) for name in clusters.names]
    component = clusters.density.predict(x, **extras)
    log_density = clusters.density.score_samples(x, **extras)
    return pa.table([pa.array(names).take(best), component, probability, log_density], SCORES)


def _header(sheet: Sheet) -> list[str]:
    """With a number after each name that is taken, so a second `cluster` replaces nothing."""
    header: list[str] = []
    for name in [*(column.name for column in sheet.columns), *SCORES]:
        # The user's t and T both stay, but many programs could not tell our cluster from Cluster.
        is_ours = len(header) >= len(sheet.columns)
        taken = {other.casefold() if is_ours else other for other in header}
        spellings = (name if n == 1 else f"{name}_{n}" for n in count(1))
        header.append(next(spelling for spelling in spellings if spelling not in taken))
    return header


def _write_text(sheet: Sheet, scores: pa.Table, path: Path, separator: str) -> None:
    database = sheet.database
    place = np.ma.masked_array(np.cumsum(sheet.filled) - 1, ~sheet.filled)
    database.register("scores", scores.take(pa.array(place)))
    # The names go as a row of cells, since DuckDB would rename T beside t.
    database.register("header", pa.table({f"h{j}": [n] for j, n in enumerate(_header(sheet))}))
    cells = [*map(_as_text, sheet.columns), guarded_sql("cluster::VARCHAR"), *SCORES[1:]]
    rows = (
        f"SELECT {guarded_sql('COLUMNS(*)')} FROM header UNION ALL "
        f"SELECT {', '.join(cells)} FROM cells POSITIONAL JOIN scores WHERE probability IS NOT NULL"
    )
    database.execute(
        f"COPY ({rows}) TO $path (FORMAT csv, HEADER false, DELIMITER '{separator}')",
        {"path": str(path)},
    )


def _as_text(column: Column) -> str:
    """SQL for a cell as it was, but with a decimal point and no mark between thousands."""
    if column.is_typed:
        return column.key
    as_it_was = guarded_sql(f"{column.key}::VARCHAR")
    if column.number == column.plain_number or not _is_all_numbers(column):
        return as_it_was
    is_respelled = f"{column.number} IS DISTINCT FROM {column.plain_number}"
    return f"CASE WHEN {is_respelled} THEN ({column.number})::VARCHAR ELSE {as_it_was} END"


def _is_all_numbers(column: Column) -> bool:
    return column.is_numeric and not column.words.any()


def _write_parquet(sheet: Sheet, scores: pa.Table, path: Path, used: list[Column]) -> None:
    cells = [_with_type(sheet, column, column in used) for column in sheet.columns]
    header = _header(sheet)
    table = pa.table([*(each.filter(sheet.filled) for each in cells), *scores.columns], header)
    if index := [name for name, column in zip(header, sheet.columns) if column.is_index]:
        table = table.replace_schema_metadata({"pandas": _index_description(index)})
    with path.open("wb") as file:
        pq.write_table(table, file)


def _with_type(sheet: Sheet, column: Column, is_used: bool) -> pa.Array | pa.ChunkedArray:
    """A column as it was stored. One from a text file becomes numbers, unless it holds codes."""
    if column.stored is not None:
        return column.stored
    if _is_all_numbers(column) and not _holds_codes(sheet, column, is_used):
        return pa.array(column.numbers, mask=np.isnan(column.numbers))
    return pa.table(sheet.database.sql(f"SELECT {column.key} FROM cells"))[0]


def _holds_codes(sheet: Sheet, column: Column, is_used: bool) -> bool:
    values = column.numbers[~np.isnan(column.numbers)]
    are_whole = bool((values == np.round(values)).all())
    if is_used and not are_whole:
        return False
    query = f"SELECT DISTINCT {column.text} AS spelling FROM cells WHERE NOT isnan({column.number})"
    ((n_spellings, has_code),) = sheet.database.execute(
        f"SELECT count(*), bool_or(regexp_full_match(spelling, '{_CODE}')) FROM ({query})"
    ).fetchall()
    would_round = abs(values).max() >= 2**53
    would_merge = n_spellings > len(np.unique(values))  # as the versions 1.1 and 1.10 would
    return (are_whole and (has_code or would_round)) or (would_merge and not is_used)


def _index_description(index: list[str]) -> str:
    """The metadata by which pandas, and a later run, know these columns for the index."""
    levels = [
        {
            "name": None if name.startswith(PANDAS_INDEX) else name,
            "field_name": name,
            "pandas_type": "object",  # the Arrow type decides
            "numpy_type": "object",
            "metadata": None,
        }
        for name in index
    ]
    return json.dumps({"index_columns": index, "columns": levels, "column_indexes": []})
