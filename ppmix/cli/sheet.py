"""A user's table inside DuckDB, and its cells as numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

#: The columns that the command adds to a table.
SCORES = ("cluster", "component", "probability", "log_density")
#: The spellings of a missing number, in any letter case.
MISSING = ("NA", "N/A", "n.a.", "#N/A", "<NA>", "NULL", "None", r"\N", "?", ".", "-", "--")
_MISSING = ", ".join(f"'{spelling.lower()}'" for spelling in MISSING)


def as_number(text: str) -> str:
    """SQL for the number that a text spells, or NULL."""
    # The cast alone would take the code 11_8 for 118, and +-1 for -1.
    is_code = f"contains({text}, '_') OR contains({text}, '+-')"
    return f"CASE WHEN NOT ({is_code}) THEN TRY_CAST({text} AS DOUBLE) END"


@dataclass(eq=False)
class Column:
    """One column of the view `cells`."""

    name: str
    key: str  # its name in SQL, which is never the user's text
    is_named: bool
    stored: pa.ChunkedArray | None  # its cells, where the file has types
    is_index: bool  # of a pandas frame
    is_numeric: bool = False  # at least half of its values are numbers
    numbers: np.ndarray = field(init=False)  # NaN where a cell is missing or a word
    words: np.ndarray = field(init=False)  # which cells hold something else than a number
    number: str = field(init=False)  # the SQL that gave `numbers`

    @classmethod
    def at(
        cls, position: int, name: str, stored: pa.ChunkedArray | None = None, is_index: bool = False
    ) -> Self:
        return cls(name or f"x{position}", f"c{position}", bool(name), stored, is_index)

    @property
    def is_typed(self) -> bool:
        """Whether the file stores it as numbers."""
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        return self.stored is not None and any(is_kind(self.stored.type) for is_kind in kinds)

    @property
    def is_category(self) -> bool:
        return self.stored is not None and pa.types.is_dictionary(self.stored.type)

    @property
    def nested(self) -> str | None:
        """What it holds, if each of its cells is several values."""
        if self.stored is None or not pa.types.is_nested(self.stored.type):
            return None
        noun = "records" if pa.types.is_struct(self.stored.type) else "lists"
        return f"{noun} ({self.stored.type}), not one number in each row"

    @property
    def text(self) -> str:
        return f"trim({self.key}::VARCHAR, ' \t\u00a0')"

    @property
    def ascii_text(self) -> str:
        """Without a typesetter's minus sign, and the no-break spaces between thousands."""
        return f"translate({self.text}, '\u2212\u00a0\u202f', '-')"

    @property
    def plain_number(self) -> str:
        if self.is_typed:
            return f"{self.key}::DOUBLE"
        casts = map(as_number, (f"{self.key}::VARCHAR", self.ascii_text))
        return f"coalesce({', '.join(casts)})"

    @property
    def n_numbers(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.numbers)))

    def marked_number(self, decimal: str) -> str:
        """SQL for the cell with this decimal mark, and the other mark between thousands."""
        other = "," if decimal == "." else "."
        text = self.ascii_text
        grouped = rf"[+-]?[1-9]\d{{0,2}}([{other}]\d{{3}})+([{decimal}]\d*)?"
        ungrouped = (
            f"CASE WHEN NOT contains({text}, '{other}') THEN {text} "
            f"WHEN regexp_full_match({text}, '{grouped}') THEN replace({text}, '{other}', '') END"
        )
        return as_number(f"replace({ungrouped}, ',', '.')")


@dataclass(eq=False)
class Sheet:
    """The columns of a file. Rows that are wholly empty stay in place, outside `filled`."""

    database: DuckDBPyConnection
    scratch: Path
    columns: list[Column]
    line_of: Callable[[int], int] | None = None
    notes: list[str] = field(default_factory=list)
    filled: np.ndarray = field(init=False)

    @property
    def has_header(self) -> bool:
        return any(column.is_named for column in self.columns)

    def find(self, name: str) -> Column | None:
        """The column with this name, or the only one that has it in another letter case."""
        for spell in (str, lambda text: " ".join(text.split()).lstrip("'").casefold()):
            if len(found := [c for c in self.columns if spell(c.name) == spell(name)]) == 1:
                return found[0]
        return None

    def column(self, name: str) -> Column:
        if (column := self.find(name)) is None:
            names = [column.name for column in self.columns]
            count = "more than one" if name in names else "no"
            hint = " If the names are on a lower line, pass --skip." if self.line_of else ""
            raise ValueError(
                f"The file has {count} column {name!r}; its columns are {names}.{hint}"
            )
        return column

    def entries(self, words: Sequence[str] | None) -> list[str]:
        """The entries of an option's list, which commas part unless they are in a column's name."""
        parts = (
            [word] if self.find(word) or self.find(word.rpartition("=")[0]) else word.split(",")
            for word in words or ()
        )
        return [entry for part in parts for entry in part if entry]

    def columns_named(self, names: Sequence[str] | None) -> list[Column]:
        return [self.column(name) for name in self.entries(names)]

    def select(self, expressions: Sequence[str]) -> list[np.ndarray]:
        """The value of each SQL expression in each row."""
        listed = ", ".join(f"{sql} AS v{index}" for index, sql in enumerate(expressions))
        return list(self.database.execute(f"SELECT {listed} FROM cells").fetchnumpy().values())  # type: ignore[arg-type]

    def cell(self, column: Column, row: int) -> str:
        query = f"SELECT {column.text} FROM cells LIMIT 1 OFFSET {row}"
        return self.database.execute(query).fetchall()[0][0]

    def describe(self, column: Column, row: int) -> str:
        """Where a cell is and what it holds. Rows count from 1, below the header."""
        line = "" if self.line_of is None else f" (line {self.line_of(row)})"
        cell = self.cell(column, row)
        content = f"holds {cell!r:.60}" if cell else "is empty"
        return f"Row {row + 1}{line} of column {column.name!r} {content}"

    def read_numbers(self, decimal: str | None) -> None:
        """Fill in every column's numbers; a second time with the marks, if any cell has a comma."""
        if decimal is None:
            self._parse(lambda column: column.plain_number)
            decimal = self._decimal_mark([c for c in self.columns if c.words.any()])
            if decimal is None:
                return
        self._parse(lambda c: c.plain_number if c.is_typed else c.marked_number(decimal))

    def _parse(self, number: Callable[[Column], str]) -> None:
        expressions = []
        for column in self.columns:
            column.number = number(column)
            expressions += [
                f"coalesce({column.number}, 'nan')",
                f"CASE WHEN {column.key} IS NULL THEN 0 WHEN {column.number} IS NOT NULL THEN 1 "
                f"WHEN {column.text} = '' THEN 0 WHEN lower({column.text}) IN ({_MISSING}) THEN 1 "
                "ELSE 2 END::TINYINT",
            ]
        values = self.select(expressions)
        for column, numbers, kind in zip(self.columns, values[::2], values[1::2]):
            column.numbers = numbers
            column.words = kind == 2
            column.is_numeric |= column.n_numbers >= max(int(column.words.sum()), 1)
        # Where cells have types, a row without values is a row of missing cells.
        self.filled = np.any(values[1::2], axis=0) | (self.line_of is None)

    def _decimal_mark(self, wordy: list[Column]) -> str | None:
        """The mark under which more cells are numbers; None if no number has a comma."""
        with_comma = [
            f"CASE WHEN contains({c.key}::VARCHAR, ',') THEN coalesce({c.marked_number(',')}, "
            f"{c.marked_number('.')}) IS NOT NULL ELSE false END"
            for c in wordy
        ]
        suspects = {
            column: int(found.argmax())
            for column, found in zip(wordy, self.select(with_comma) if wordy else ())
            if found.any() and 2 * found.sum() + column.n_numbers >= column.words.sum()
        }
        if not suspects:
            return None
        counted = [c for c in self.columns if not c.is_typed and (c in suspects or c.is_numeric)]
        totals = (" + ".join(f"count({c.marked_number(m)})" for c in counted) for m in ".,")
        point, comma = self.database.execute(f"SELECT {', '.join(totals)} FROM cells").fetchall()[0]
        if point == comma:
            raise ValueError(
                f"{self.describe(*next(iter(suspects.items())))}. Pass --decimal ',' if that is "
                "a decimal comma, or --decimal '.' if it separates thousands."
            )
        for column in counted:
            column.is_numeric = True  # even if the mark that it uses is not the file's
        return "." if point > comma else ","
