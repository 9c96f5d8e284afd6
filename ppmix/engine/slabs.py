"""Cut rows into slabs: stacks of chunks whose shape does not depend on N."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ppmix.data.rows import Batch
from ppmix.engine.kernel import Chunk

N_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Layout(NamedTuple):
    """How rows are cut for one back end."""

    chunk_rows: int
    group_rows: int  # rows that share the work for one pattern of missing cells
    compiled: bool


# A compiled chunk keeps its features in cache. An eager one is large, to spread NumPy's overhead.
COMPILED = Layout(chunk_rows=256, group_rows=64, compiled=True)
EAGER = Layout(chunk_rows=1024, group_rows=8, compiled=False)
_SLAB_CELLS = 2**18


class Slab(NamedTuple):
    """A `Chunk` with one more leading axis, of which the first `n_chunks` are in use."""

    chunks: Chunk
    n_chunks: int
    index: Any  # the number of the row in each position, -1 for padding; or a slice


def cut(batch: Batch, layout: Layout, block_size: int) -> Iterator[Slab]:
    """The slabs of one batch. Complete rows are kept apart from the others, on the fast path."""
    if not np.isnan(batch.x.min()):
        yield from _stack(batch, None, None, layout.chunk_rows, layout)
        return
    missing = np.isnan(batch.x)
    n_missing = missing.sum(1)
    yield from _stack(batch, np.flatnonzero(n_missing == 0), None, layout.chunk_rows, layout)
    rows = np.flatnonzero(n_missing)
    if block_size == 1:
        yield from _stack(
            batch, rows, np.zeros((len(rows), 1), np.int32), layout.chunk_rows, layout
        )
        return
    d = batch.x.shape[1]
    for groups in _group(missing, rows, layout.group_rows):
        counts = n_missing[groups[:, 0]]
        widths = np.minimum(2 ** np.ceil(np.log2(np.maximum(counts, 2))).astype(int), d)
        for width in np.unique(widths):
            chosen = groups[widths == width]
            holes = np.sort(np.where(missing[chosen[:, 0]], np.arange(d), d), axis=1)[:, :width]
            # Bounds the (K, width, width, groups) arrays of a chunk.
            per_chunk = int(np.clip(2**14 // width**2, 1, layout.chunk_rows // groups.shape[1]))
            yield from _stack(batch, chosen.ravel(), holes, per_chunk * groups.shape[1], layout)


def _group(missing: np.ndarray, rows: np.ndarray, size: int) -> list[np.ndarray]:
    """(groups, size) row numbers for common patterns, padded with -1; (rows, 1) for the rest."""
    packed = np.packbits(missing[rows], axis=1)
    order = np.lexsort(packed.T)
    rows, packed = rows[order], packed[order]
    is_first = np.r_[True, (packed[1:] != packed[:-1]).any(1)]
    pattern = np.cumsum(is_first) - 1
    counts = np.bincount(pattern)
    rank = np.arange(len(rows)) - np.flatnonzero(is_first)[pattern]
    n_groups = (counts + size * 2 // 3) // size
    grouped = rank < (n_groups * size)[pattern]
    groups = np.full(n_groups.sum() * size, -1)
    groups[((np.cumsum(n_groups) - n_groups) * size)[pattern[grouped]] + rank[grouped]] = rows[
        grouped
    ]
    return [groups.reshape(-1, size), rows[~grouped, None]]


def _stack(
    batch: Batch, rows: np.ndarray | None, holes: np.ndarray | None, chunk_rows: int, layout: Layout
) -> Iterator[Slab]:
    """Slabs of the given rows (None: all), with one row of `holes` for each group of them."""
    n, d = len(batch.x) if rows is None else len(rows), batch.x.shape[1]
    if n == 0:
        return
    group = 1 if holes is None else n // len(holes)
    capacity = int(np.clip(_SLAB_CELLS // (d * chunk_rows), 4, 256)) if layout.compiled else 1
    n_chunks = -(-n // chunk_rows)
    n_slabs = -(-n_chunks // (capacity * N_CORES)) * N_CORES
    step = -(-n_chunks // n_slabs) * chunk_rows
    for start in range(0, n, step):
        stop = min(start + step, n)
        part = slice(start, stop) if rows is None else rows[start:stop]
        length = chunk_rows if layout.compiled else stop - start
        weight = batch.weight[part] if isinstance(part, slice) else batch.weight[part] * (part >= 0)
        if not isinstance(part, slice):
            index = np.where(part < 0, -1, part + batch.start)
            # Padding repeats the first row of its group, so that it lacks the same cells.
            part = np.where(part < 0, part[::group].repeat(group), part)
        else:
            index = slice(batch.start + start, batch.start + stop)  # type: ignore[assignment]
        x = batch.x[part]
        chunks = Chunk(
            _padded(x, capacity, length, np.nan_to_num(x[0]))
            if layout.compiled
            else np.asfortranarray(x)[None],
            _padded(weight, capacity, length, 0),
            None if batch.label is None else _padded(batch.label[part], capacity, length, -1),
            None
            if holes is None
            else _padded(holes[start // group : stop // group], capacity, length // group, d).mT,
        )
        yield Slab(chunks, -(-(stop - start) // length), index)


def _padded(values: np.ndarray, n_chunks: int, length: int, fill: Any) -> np.ndarray:
    """(n_chunks, length, ...), on a 64-byte boundary so that JAX need not copy it."""
    shape = (n_chunks * length, *values.shape[1:])
    raw = np.empty(int(np.prod(shape)) * values.itemsize + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    padded = raw[skip : skip + len(raw) - 64].view(values.dtype).reshape(shape)
    padded[: len(values)] = values
    padded[len(values) : len(values) + -len(values) % length] = fill
    return padded.reshape(n_chunks, length, *values.shape[1:])
