"""Rows that are not one array here: batches that can be read again, or other processes' rows."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import accumulate, zip_longest
from typing import Any

import jax
import numpy as np

from ppmix.data.processes import together

Pieces = Iterator[tuple[int, np.ndarray]]

PIECE_CELLS = 2**22
#: Streamed rows that take no more room than this (64 MB) are read once, and kept.
MOST_KEPT_CELLS = 2**23
_UNSTEADY = (
    "Every sweep reads x again, and must get the same rows in the same order: do not shuffle or "
    "change them, and let a function return a new iterator each time."
)


class Source(ABC):
    """An (N, d) table that is read in order, a piece at a time."""

    shape: tuple[int, int]

    @abstractmethod
    def pieces(self) -> Pieces:
        """The rows that this process holds, each piece with the number of its first row."""

    @abstractmethod
    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        """The rows with these numbers, in one reading."""

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[np.arange(len(self))], dtype)


def pieces(x: np.ndarray | Source) -> Pieces:
    """Consecutive rows of a bounded size, which is the same for an array and for a stream."""
    if isinstance(x, Source):
        return x.pieces()
    size = _piece_rows(x.shape[1])
    return ((start, x[start : start + size]) for start in range(0, len(x), size))


def is_small(x: np.ndarray | Source) -> bool:
    """Whether the rows may be held in memory, even if they were given as a source."""
    return x.shape[0] * x.shape[1] <= MOST_KEPT_CELLS


def _piece_rows(d: int) -> int:
    return max(PIECE_CELLS // d, 1)


class Stream(Source):
    """The batches that `read` yields: kept if they are small, and otherwise the same each time."""

    def __init__(self, read: Callable[[], Iterator[np.ndarray]]) -> None:
        self._read = read
        self._marks: list[tuple[int, int]] = []  # each piece's length and checksum
        self._kept: list[np.ndarray] = []
        for piece in _recut(read()):
            self._marks.append((len(piece), zlib.crc32(piece.data)))
            self.shape = (sum(length for length, _ in self._marks), piece.shape[1])
            self._kept = [*self._kept, piece] if is_small(self) else []
        if not self._marks:
            raise ValueError("x has no rows: the source of batches is empty.")

    def pieces(self) -> Pieces:
        if self._kept:
            return zip(accumulate(map(len, self._kept), initial=0), self._kept)
        return self._read_again()

    def _read_again(self) -> Pieces:
        start = 0
        for piece, mark in zip_longest(_recut(self._read()), self._marks):
            if piece is None or mark is None or len(piece) != mark[0]:
                more = piece is not None and (mark is None or len(piece) > mark[0])
                raise ValueError(
                    f"x differs on a later reading: it has {'more' if more else 'fewer'} rows "
                    f"than the {len(self):,} of the first. {_UNSTEADY}"
                )
            if zlib.crc32(piece.data) != mark[1]:
                raise ValueError(
                    f"x differs on a later reading, within rows {start:,} to "
                    f"{start + len(piece) - 1:,}. {_UNSTEADY}"
                )
            yield start, piece
            start += len(piece)

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        rows = np.empty((len(index), self.shape[1]))
        for start, piece in self.pieces():
            here = within(index, start, len(piece))
            rows[here] = piece[index[here] - start]
        return rows


def within(index: np.ndarray, start: int, n_rows: int) -> np.ndarray:
    """The places in `index` of the rows that a piece holds."""
    return np.flatnonzero((index >= start) & (index < start + n_rows))


def _recut(batches: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Copies in float64, cut where an array would be: then the batches' sizes change nothing."""
    piece = np.empty((0, 0))
    filled = 0
    for batch in batches:
        while len(batch):
            if not filled:
                piece = np.empty((_piece_rows(batch.shape[1]), batch.shape[1]))
            n = min(len(batch), len(piece) - filled)
            piece[filled : filled + n] = batch[:n]
            batch = batch[n:]
            filled = (filled + n) % len(piece)
            if not filled:
                yield piece
    if filled:
        yield piece[:filled]


class Distributed(Source):
    """The rows of every process, one after another. All of them must index it at once."""

    def __init__(self, local: np.ndarray | Source, lengths: list[int]) -> None:
        self.local = local
        self.first = sum(lengths[: jax.process_index()])
        self.shape = (sum(lengths), local.shape[1])

    def pieces(self) -> Pieces:
        return ((self.first + start, piece) for start, piece in pieces(self.local))

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        here = within(index, self.first, len(self.local))
        rows = np.empty((len(index), self.shape[1]))
        for places, part in together(lambda: (here, self.local[index[here] - self.first])):
            rows[places] = part
        return rows
