"""A table in a text file. DuckDB detects its form, and what could be read two ways is refused."""

import csv
import glob
import gzip
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np

from ppmix.cli import formulas
from ppmix.cli.sheet import MISSING, SCORES, Column, Sheet
from ppmix.data.files import PANDAS_INDEX

_TOP_ROWS = 20  # how many lines the checks of a header look at
_NUMBER = re.compile(r"\s*[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?\s*")


def _column(position: int, heading: str) -> Column:
    name = formulas.unguarded(" ".join(heading.split()))
    return Column.at(position, name, is_index=name.startswith(PANDAS_INDEX))


def _starts_with_dashes(sheet: Sheet) -> bool:
    """Whether row 1 is a line of units that gives none, which would count as missing cells."""
    if not sheet.filled[:1].any() or any(not np.isnan(c.numbers[0]) for c in sheet.columns):
        return False
    return all(sheet.cell(column, 0) in (None, "", "-", "--") for column in sheet.columns)


def _may_be_numbered_names(cells: list[str], below: list[list[str]]) -> bool:
    """Whether a line has rising whole numbers, such as years, above columns of fractions."""
    places = [j for j, cell in enumerate(cells) if _NUMBER.fullmatch(cell)]
    if len(places) < 2 or not all(cells[j].strip().isdecimal() for j in places):
        return False
    steps = np.diff([float(cells[j]) for j in places])
    fractions = [
        any(re.search(r"[.,]\d", "".join(row[j : j + 1])) for row in below) for j in places
    ]
    if (steps == 1).all():
        return any(fractions)
    return bool((steps > 0).all()) and all(fractions)


def _recur(cells: list[str], below: list[list[str]]) -> bool:
    """Whether most cells of a line come again in their columns, as levels do and names do not."""
    return 2 * sum(
        any(row[j : j + 1] == [cell] for row in below) for j, cell in enumerate(cells) if cell
    ) > len(cells)


def _are_above_levels(cells: list[str], below: list[list[str]]) -> bool:
    """Whether each cell is new to its column, though the columns have few distinct values.

    DuckDB finds no header above text if one of the names is empty, as a pandas index's is.
    """
    named = {j: {"".join(row[j : j + 1]) for row in below} for j, cell in enumerate(cells) if cell}
    are_new = all(cells[j] not in (*values, *MISSING) for j, values in named.items())
    return are_new and any(2 * len(values) <= len(below) for values in named.values())


class _Sniffed(NamedTuple):
    separator: str
    lines_above: int
    has_header: bool
    columns: list[dict[str, str]]


class TextFile:
    """A private copy in UTF-8 with plain line ends, so a pipe or any encoding can be read twice."""

    def __init__(
        self, database: duckdb.DuckDBPyConnection, scratch: Path, arguments: Namespace
    ) -> None:
        self.database = database
        self.scratch = scratch
        self.arguments = arguments
        self.path = scratch / "table.txt"
        self._copy(arguments.file, arguments.encoding)
        if (arguments.skip or 0) < 0:
            raise ValueError(f"--skip must be at least 0, not {arguments.skip}.")
        given = arguments.separator and arguments.separator.replace(r"\t", "\t")
        if given and len(given) != 1:
            raise ValueError(rf"--separator must be one character, or \t for a tab, not {given!r}.")
        with self.path.open(encoding="utf-8") as lines:
            if arguments.skip and not any(map(str.strip, islice(lines, arguments.skip, None))):
                raise ValueError(f"{arguments.file} has no rows below line {arguments.skip}.")
        self.separator: str
        self.separator, self.decimal = (given, ".") if given else self._marks()

    def _marks(self) -> tuple[str, str]:
        """The separator and decimal mark under which DuckDB finds the most columns of fractions."""
        skip = self.arguments.skip
        first = self._sniff(skip=skip, null_padding=True)
        tried = {(first.separator, "."): first}
        # Even when told of a decimal comma, it may cut at commas unless it is given a separator.
        for other in ";\t" if first.separator == "," else first.separator:
            with suppress(duckdb.InvalidInputException):
                retry = self._sniff(skip=skip, delim=other, decimal_separator=",")
                if len(retry.columns) > 1:
                    tried[other, ","] = retry
        return max(tried, key=lambda m: sum(c["type"] == "DOUBLE" for c in tried[m].columns))

    def read(self) -> Sheet:
        skip = self.arguments.skip
        if skip is None and self.arguments.header is None:
            skip = self._padded_title()
        form = {"delim": self.separator, "quote": '"', "escape": '"', "comment": ""}
        form["decimal_separator"] = self.decimal
        try:
            _, above, has_header, _ = self._sniff(skip=skip, nullstr=["", *MISSING], **form)
            first_line, first = next(self._records(above), (0, []))
            if not first:
                raise ValueError(f"{self.arguments.file} has no rows.")
            has_header = self._checked_header(has_header, first_line, first)
            if skip is None:
                self._check_title(first_line, first, has_header)
            names = first if has_header else [""] * len(first)
            columns = [_column(position, name) for position, name in enumerate(names)]
            self.database.read_csv(
                glob.escape(str(self.path)),
                auto_detect=False,
                header=has_header,
                skiprows=above,
                sep=self.separator,
                quotechar='"',
                escapechar='"',
                columns={column.key: "VARCHAR" for column in columns},
            ).project(
                ", ".join(f"{formulas.unguarded_sql(c.key)} AS {c.key}" for c in columns)
            ).create_view("cells")

            def line_of(row: int) -> int:
                lines_above = first_line if has_header else first_line - 1
                records = self._records(lines_above, blank=len(first) == 1)
                return next(islice(records, row, None), (0,))[0]

            sheet = Sheet(self.database, self.scratch, columns, line_of)
            sheet.read_numbers(self.arguments.decimal)
        except duckdb.InvalidInputException:
            problem = f"{self.arguments.file} cannot be cut into cells. Is a quote left open?"
            raise ValueError(self._uneven(skip or 0) or problem) from None
        if next(self._records(0))[0] < first_line:
            sheet.notes.append(f"Skipped what is above line {first_line}.")
        if has_header and _starts_with_dashes(sheet):
            sheet.filled[0] = False
            sheet.notes.append(f"Skipped line {line_of(0)}, which has only dashes.")
        return sheet

    def _padded_title(self) -> int | None:
        """The lines of a title that a spreadsheet has padded with separators, like a header."""
        is_padded = False
        for line, cells in islice(self._records(0), _TOP_ROWS):
            if any(map(_NUMBER.fullmatch, cells)):
                return None
            if sum(cell.strip() not in ("", *MISSING) for cell in cells) > 1:
                return line - 1 if is_padded else None
            if any(map(str.strip, cells[1:])):
                return None
            is_padded |= len(cells) > 1
        return None

    def _checked_header(self, detected: bool, line: int, cells: list[str]) -> bool:
        if self.arguments.header is not None:
            return self.arguments.header
        if set(SCORES) <= set(cells):
            return True  # the command wrote it, even if the other names are numbers
        numbers = [cell.strip() for cell in cells if _NUMBER.fullmatch(cell)]
        if len(numbers) == len(cells) and all("," in cell or "." in cell for cell in numbers):
            return False  # with decimal commas all cells are text to DuckDB, the first line too
        below = [row for _, row in islice(self._records(line), _TOP_ROWS)]
        if (detected and (numbers or _recur(cells, below))) or _may_be_numbered_names(cells, below):
            next_line, _ = next(self._records(line), (line + 1, []))
            raise ValueError(
                f"Line {line}, {self.separator.join(cells)!r:.60}, could be column names or "
                f"row 1 of the data. Pass --header or --no-header; for a title, --skip "
                f"{next_line - 1}."
            )
        return detected or (not numbers and _are_above_levels(cells, below))

    def _check_title(self, first_line: int, first: list[str], has_header: bool) -> None:
        """DuckDB takes all lines above a longer one for a title, even lines of data."""
        # Below a single name, 1,5 may be one number.
        may_be_one_column = len(first) == 2 and not re.search("[.,]", "".join(first))
        for _, cells in takewhile(lambda record: record[0] < first_line, self._records(0)):
            has_names = len(cells) > 1 or re.search(r"[;\t|]", cells[0])
            may_be_header = not has_header and (may_be_one_column or has_names)
            may_be_data = all(map(_NUMBER.fullmatch, cells)) and (len(cells) > 1 or not has_header)
            if may_be_header or may_be_data:
                raise ValueError(self._uneven(0) or "Pass --skip with the lines above the table.")

    def _copy(self, source: Path, encoding: str) -> None:
        opener: Any = gzip.open if source.suffix.lower() == ".gz" else open
        try:
            with (
                opener(source, "rt", encoding=encoding) as lines,
                self.path.open("w", encoding="utf-8", newline="") as copy,
            ):
                first = lines.readline()
                if "\0" in first:
                    raise UnicodeError
                copy.write(first.removeprefix("\ufeff"))
                copy.writelines("\n" if line.isspace() else line for line in lines)
        except UnicodeError:
            raise ValueError(
                f"{source} is not {encoding} text. If it is a table, name its encoding: "
                "--encoding cp1252 for Excel's CSV, or --encoding utf-16 for its Unicode text."
            ) from None
        except (LookupError, EOFError) as error:
            raise ValueError(f"Cannot read {source}: {error}.") from None

    def _sniff(self, **known: Any) -> _Sniffed:
        known = {name: value for name, value in known.items() if value is not None}
        options = "".join(f", {name} = ${name}" for name in known)
        query = f"SELECT Delimiter, SkipRows, HasHeader, Columns FROM sniff_csv($path{options})"
        known["path"] = glob.escape(str(self.path))
        return _Sniffed(*self.database.execute(query, known).fetchall()[0])

    def _records(self, skip: int, blank: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Line numbers with their cells, for the header and for messages."""
        with self.path.open(encoding="utf-8") as lines:
            reader = csv.reader(
                islice(lines, skip, None), delimiter=self.separator, skipinitialspace=True
            )
            try:
                yield from ((skip + reader.line_num, cells) for cells in reader if cells or blank)
            except csv.Error:
                raise ValueError(
                    f"A quote is not closed by line {skip + reader.line_num}."
                ) from None

    def _uneven(self, skip: int) -> str | None:
        """A message about the first line whose number of cells is not the usual one."""
        widths = Counter(len(cells) for _, cells in self._records(skip))
        if len(widths) < 2:
            return None
        usual = widths.most_common(1)[0][0]
        start = next(line for line, cells in self._records(skip) if len(cells) == usual)
        # An odd line above the table may be a title, so those within it come first.
        line, cells = next(r for s in (start, skip) for r in self._records(s) if len(r[1]) != usual)
        found = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
        return (
            f"Line {line}, {self.separator.join(cells)!r:.60}, has {found}, but most lines have "
            f"{usual}. Mend or delete it. If the separator is not {self.separator!r}, pass "
            "--separator; for a title, --skip."
        )
