"""The reader of Parquet and .npy files: in batches for the library, and whole for the command."""

import glob
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppmix.data.sources import PIECE_CELLS

if TYPE_CHECKING:  # a fit to rows in memory does not wait for Arrow to load
    import pyarrow as pa
    import pyarrow.parquet as pq

# In Parquet and Arrow, pandas stores an unnamed index as a column whose name starts with this.
PANDAS_INDEX = "__index_level_"
_UNNAMED_INDEX = f"{PANDAS_INDEX}0__"
SUFFIXES = (".npy", ".parquet", ".pq")

_Path = str | os.PathLike[str]


class Files:
    """Rows in files, to be read a batch at a time. `fit` takes plain paths as well.

    Args:
        paths: a Parquet or .npy file, a folder of them (read with its subfolders, in order of
            name), or a list of these.
        columns: the ones to read: names for Parquet, positions for .npy. By default, all but an
            index that pandas saved.

    Example:
        >>> np.save("rows.npy", np.random.default_rng(0).normal(size=(100, 3)))
        >>> ppmix.fit(ppmix.Files("rows.npy", columns=[0, 2])).means.shape
        (1, 2)
    """

    def __init__(
        self, paths: _Path | Iterable[_Path], columns: Sequence[Hashable] | None = None
    ) -> None:
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        self.paths = [file for path in given for file in files_at(Path(path).expanduser())]
        if columns is not None and (isinstance(columns, str) or not len(columns)):
            raise ValueError(f"columns must be a list of one or more columns, not {columns!r}.")
        self.columns = None if columns is None else list(columns)

    def batches(self) -> Iterator[tuple[str, "np.ndarray | pa.Table"]]:
        """Each batch, after the name that messages give it."""
        for path in self.paths:
            read = _npy_batches if _is_npy(path) else _parquet_batches
            yield from ((str(path), batch) for batch in read(path, self.columns))


class Stored(NamedTuple):
    """All that a file or a folder holds."""

    table: "pa.Table"
    index_names: set[str]  # the columns that were a pandas index
    has_names: bool  # False for .npy, whose columns are called x0, x1, ...


def files_at(path: Path) -> list[Path]:
    """The file at a path, or those below a folder in order of name."""
    if path.is_dir():
        below = map(Path, glob.glob("**/*", root_dir=path, recursive=True))  # none that is hidden
        files = sorted(path / file for file in below if _is_data(file) and (path / file).is_file())
        if not files:
            raise ValueError(f"The folder {path} holds no .parquet or .npy file.")
        # A link such as `latest` must not enter its rows a second time.
        return list({file.resolve(): file for file in files}.values())
    if not path.is_file():
        raise ValueError(f"x is taken as a path, but there is no file {str(path)!r:.200}.")
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(
            f"Only .parquet and .npy files are read in batches, not {path}. Load it as an array "
            "or a DataFrame, or pass a function that returns an iterator of its batches."
        )
    return [path]


def _is_data(file: Path) -> bool:
    # Spark and its kin keep logs and unfinished parts in folders such as _temporary.
    is_private = any(name.startswith("_") and "=" not in name for name in file.parent.parts)
    return file.suffix.lower() in SUFFIXES and not is_private


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_whole(path: Path) -> Stored:
    """The rows that `Files(path)` gives, in memory and with their index."""
    import pyarrow as pa

    files = files_at(path)
    parts = [_npy_whole(file) if _is_npy(file) else _parquet_whole(file) for file in files]
    names = [[n for n in part.table.column_names if n not in part.index_names] for part in parts]
    for file, found in zip(files, names):
        if set(found) != set(names[0]):
            raise ValueError(f"The columns of {file} are {found}, but {files[0]} has {names[0]}.")
    try:
        table = pa.concat_tables([part.table for part in parts], promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(f"The files in {path} differ in a column's type: {error}") from None
    index_names = set().union(*(part.index_names for part in parts))
    # Every frame has an index. One that only numbers the rows from 0 says nothing.
    if _UNNAMED_INDEX in index_names and np.array_equal(table[_UNNAMED_INDEX], range(len(table))):
        table = table.drop_columns(_UNNAMED_INDEX)
    return Stored(table, index_names, parts[0].has_names)


def _npy(path: Path) -> np.ndarray:
    """The (N, d) numbers of a file, mapped into memory."""
    try:
        array: np.ndarray = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if array.ndim not in (1, 2) or not all(array.shape[1:]) or array.dtype.kind not in "fiub":
        raise ValueError(
            f"{path} holds {array.dtype} values in the shape {array.shape}; save numbers as "
            "(N, d) or (N,)."
        )
    return array[:, None] if array.ndim == 1 else array


def _npy_batches(path: Path, columns: list[Any] | None) -> Iterator[np.ndarray]:
    array = _npy(path)
    _check_columns(path, columns, range(array.shape[1]))
    size = max(PIECE_CELLS // array.shape[1], 1)
    for start in range(0, len(array), size):
        yield array[start : start + size, columns or slice(None)]


def _npy_whole(path: Path) -> Stored:
    import pyarrow as pa

    array = _npy(path)
    kind = {"f": np.float64, "u": np.uint64}.get(array.dtype.kind, np.int64)
    table = pa.table({f"x{j}": np.array(cells, kind) for j, cells in enumerate(array.T)})
    return Stored(table, set(), has_names=False)


@contextmanager
def _parquet(path: Path) -> Iterator["pq.ParquetFile"]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Opened here, so that Arrow never takes a path for a URL.
    with path.open("rb") as stream:
        try:
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            names = file.schema_arrow.names
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"{path} has two columns named {twice[0]!r}; rename one.")
            yield file
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _parquet_batches(path: Path, columns: list[Any] | None) -> Iterator["pa.Table"]:
    import pyarrow as pa

    with _parquet(path) as file:
        present = file.schema_arrow.names
        _check_columns(path, columns, present)
        index_names = pandas_index(present, file.schema_arrow)
        names = columns or [name for name in present if name not in index_names]
        if not names:
            raise ValueError(f"{path} has no columns besides its index.")
        for batch in file.iter_batches(max(PIECE_CELLS // len(names), 1), columns=names):
            yield pa.table({name: batch[name] for name in names})


def _parquet_whole(path: Path) -> Stored:
    with _parquet(path) as file:
        table = file.read()
    index_names = pandas_index(table.column_names, table.schema)
    for level in _index_levels(table.schema):
        if isinstance(level, dict):
            values = np.arange(level["start"], level["stop"], level["step"])
            has_free_name = level["name"] not in (None, *table.column_names)
            name = str(level["name"]) if has_free_name else _UNNAMED_INDEX
            if len(values) == len(table):  # a tool that drops rows may keep pandas' description
                table = table.append_column(name, [values])
                index_names.add(name)
    return Stored(table, index_names, has_names=True)


def _index_levels(schema: "pa.Schema") -> list[str | dict[str, Any]]:
    """pandas' description of its index: a column's name, or the bounds of a RangeIndex."""
    return (schema.pandas_metadata or {}).get("index_columns", [])


def pandas_index(names: Iterable[str], schema: "pa.Schema | None") -> set[str]:
    """Those of a table's columns in which pandas stored its index."""
    levels = [] if schema is None else _index_levels(schema)
    return {name for name in names if name in levels or str(name).startswith(PANDAS_INDEX)}


def _check_columns(path: Path, wanted: list[Any] | None, present: Sequence[Any]) -> None:
    if absent := [column for column in wanted or () if column not in present]:
        raise ValueError(f"{path} lacks the columns {absent}; it has {list(present)}.")
