"""Open the table that a subcommand is given."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import pyarrow as pa

from ppmix.cli.sheet import Column, Sheet
from ppmix.cli.text import TextFile
from ppmix.data.files import SUFFIXES, Stored, files_at, read_whole

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".npz", ".zip", ".feather", ".ppmix")


def input_files(path: Path) -> list[Path]:
    """The files that `opened` reads."""
    return files_at(path) if path.is_dir() else [path]


@contextmanager
def opened(arguments: Namespace) -> Iterator[Sheet]:
    """The table that the options of `add_table_arguments` describe."""
    path = arguments.file
    path.stat()  # an absent file is reported before its suffix is judged
    suffix = path.suffix.lower()
    is_stored = path.is_dir() or suffix in SUFFIXES
    if suffix in _OTHER_FORMATS and not is_stored:
        raise ValueError(f"{path} is a {suffix} file; save it as CSV, TSV, Parquet or .npy.")
    with (
        TemporaryDirectory(prefix="ppmix-") as folder,
        duckdb.connect(
            config={"autoinstall_known_extensions": False, "temp_directory": folder}
        ) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        # It would hoist the work on rare odd cells out of its CASE, and do it for every cell.
        database.execute("SET disabled_optimizers = 'common_subexpressions'")
        try:
            if is_stored:
                sheet = _as_sheet(read_whole(path), database, Path(folder))
                sheet.read_numbers(arguments.decimal)
            else:
                sheet = TextFile(database, Path(folder), arguments).read()
            if not sheet.filled.any():
                raise ValueError(f"{path} has no rows.")
            yield sheet
        except duckdb.Error as error:
            raise ValueError(f"{path}: {str(error).splitlines()[0]}") from None
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # what DuckDB makes of Ctrl-C or a signal
                raise KeyboardInterrupt from None
            raise


def _as_sheet(stored: Stored, database: duckdb.DuckDBPyConnection, scratch: Path) -> Sheet:
    columns = [
        Column.at(
            position,
            name if stored.has_names else "",
            stored=stored.table[name],
            is_index=name in stored.index_names,
        )
        for position, name in enumerate(stored.table.column_names)
    ]
    cells = {column.key: _for_duckdb(column.stored) for column in columns}
    database.register("cells", pa.table(cells))
    return Sheet(database, scratch, columns)


def _for_duckdb(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    is_unknown = pa.types.is_float16(cells.type) or pa.types.is_decimal256(cells.type)
    return cells.cast(pa.float64()) if is_unknown else cells
