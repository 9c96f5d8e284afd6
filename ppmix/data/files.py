"""Parquet and .npy files as a source of batches."""

import glob
import os
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppmix.data.sources import PIECE_CELLS

# In Parquet and Arrow, pandas stores an unnamed index as a column whose name starts with this.
PANDAS_INDEX = "__index_level_"
_PARQUET = (".parquet", ".pq")
SUFFIXES = (".npy", *_PARQUET)


class Files:
    """Rows in files, to be read a batch at a time. `fit` takes plain paths as well.

    Args:
        paths: a Parquet or .npy file, a folder of them (read in order of name), or a list of these.
        columns: the ones to read: names for Parquet, positions for .npy. By default, all.
    """

    def __init__(self, paths: Any, columns: Sequence[Hashable] | None = None) -> None:
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        self.paths = [file for path in given for file in _files_at(Path(path).expanduser())]
        if columns is not None and (isinstance(columns, str) or not len(columns)):
            raise ValueError(f"columns must be a list of one or more columns, not {columns!r}.")
        self.columns = None if columns is None else list(columns)

    def batches(self) -> Iterator[tuple[str, Any]]:
        """Each batch, after the name that messages give it."""
        for path in self.paths:
            read = _npy if path.suffix.lower() == ".npy" else _parquet
            yield from ((str(path), batch) for batch in read(path, self.columns))


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        files = sorted(
            file
            for file in path.iterdir()
            if file.suffix.lower() in SUFFIXES and not file.name.startswith(".")
        )
        if not files:
            raise ValueError(f"The folder {path} holds no .parquet or .npy file.")
        return files
    if not path.is_file():
        raise ValueError(f"x is taken as a path, but there is no file {str(path)!r:.200}.")
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(
            f"Only .parquet and .npy files are read in batches, not {path}. Load it as an array "
            "or a DataFrame, or pass a function that returns an iterator of its batches."
        )
    return [path]


def _npy(path: Path, columns: list[Any] | None) -> Iterator[np.ndarray]:
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a .npy file of numbers: {error}") from None
    if array.ndim not in (1, 2) or not all(array.shape[1:]):
        raise ValueError(f"{path} has shape {array.shape}; rows are (N, d) or (N,).")
    array = array[:, None] if array.ndim == 1 else array
    _check_columns(path, columns, range(array.shape[1]))
    size = max(PIECE_CELLS // array.shape[1], 1)
    for start in range(0, len(array), size):
        yield array[start : start + size, columns or slice(None)]


def _parquet(path: Path, columns: list[Any] | None) -> Iterator[dict[str, np.ndarray]]:
    import duckdb

    source = "read_parquet($path, hive_partitioning = false)"
    where = {"path": glob.escape(str(path.resolve()))}
    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            database.execute("SET enable_progress_bar = false")
            present = [
                row[0] for row in database.execute(f"DESCRIBE FROM {source}", where).fetchall()
            ]
            _check_columns(path, columns, present)
            names = columns or [name for name in present if not name.startswith(PANDAS_INDEX)]
            chosen = ", ".join(f"#{present.index(name) + 1}" for name in names)
            ((n,),) = database.execute(f"SELECT count(*) FROM {source}", where).fetchall()
            size = max(PIECE_CELLS // len(names), 1)
            for start in range(0, n, size):
                rows = f"file_row_number BETWEEN {start} AND {start + size - 1}"
                query = f"SELECT {chosen} FROM {source} WHERE {rows}"
                yield database.execute(query, where).fetchnumpy()
    except duckdb.Error as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _check_columns(path: Path, wanted: list[Any] | None, present: Sequence[Any]) -> None:
    if absent := [column for column in wanted or () if column not in present]:
        raise ValueError(f"{path} lacks the columns {absent}; it has {list(present)}.")
