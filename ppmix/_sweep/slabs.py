"""Cut rows into slabs: stacks of chunks whose shape does not depend on N."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppmix._sweep.groups import in_runs
from ppmix.data.rows import Batch, is_ordinary
from ppmix.families.records import AMOUNTS, Chunk, Holes

N_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Layout(NamedTuple):
    """How rows are cut for one back end."""

    chunk_rows: int
    common_rows: int  # a pattern of missing cells with this many rows gets chunks of its own
    slab_cells: int = 0
    scratch_cells: int = 0  # a program splits a chunk whose largest array would be larger
    eager_rows: int = 0  # up to this many rows of one kind are not worth a program of their own
    devices: tuple[Any, ...] = ()  # none for NumPy
    threaded: bool = True  # small NumPy operations hold the GIL, and gain nothing from threads
    whole_cells: int = 0  # room for the arrays of one call on all the rows; see `whole`

    @property
    def compiled(self) -> bool:
        return bool(self.devices)


# An eager chunk is large, to repay NumPy's overhead. A CPU's keeps its features in cache. An
# accelerator's fills it with one kernel launch, within 256 MB for each array.
EAGER = Layout(chunk_rows=2048, common_rows=128, threaded=False)
WIDE = EAGER._replace(chunk_rows=1024, threaded=True)
WIDE_ROWS = 512  # enough to repay the adding of a chunk's K x d x d sums
CPU = Layout(
    chunk_rows=256, common_rows=32, slab_cells=2**20, scratch_cells=40_000, eager_rows=8192
)
ACCELERATOR = Layout(
    chunk_rows=2**15, common_rows=2**12, slab_cells=2**22, scratch_cells=2**25, eager_rows=8192
)


def pair_cost(block_size: int) -> float:
    """Of one row under one component, in units of a pair in few columns."""
    return 1 + block_size**2 / 40


def for_own_programs(n_rows: int) -> Layout:
    """NumPy, for a kernel that calls compiled programs. Those leave the GIL to other threads."""
    return EAGER._replace(chunk_rows=8192 if n_rows > 2**15 else 4096, threaded=n_rows > 4096)


class Slab(NamedTuple):
    """A `Chunk` with one more leading axis, of which the first `n_chunks` are in use."""

    chunks: Chunk
    n_chunks: int
    index: Any  # the number of the row in each position, -1 for padding; or a slice
    kind: Holes
    compiled: bool


#: Copies the rows into a slab. The thread that will use the slab calls it.
Maker = Callable[[], Slab]


def cut(batch: Batch, layout: Layout, block_size: int, has_runs: bool = False) -> Iterator[Maker]:
    """The slabs of one batch. Complete rows are kept apart from the others, on the fast path."""
    cells = batch.extras.get(AMOUNTS, batch.x)

    def ordered(rows: np.ndarray | range) -> np.ndarray | range:
        return in_runs(rows, batch.extras["groups"]) if has_runs else rows

    if is_ordinary(cells):
        yield from _stack(batch, layout, Holes.NONE, ordered(range(len(batch.x))))
        return
    missing = np.isnan(cells)
    n_missing = np.count_nonzero(missing, axis=1)
    d = cells.shape[1]

    def suited(n_rows: int, width: int = 2) -> Layout:
        """NumPy, for rows that are too little work to repay a program of their own."""
        return layout if n_rows * width**2 > 4 * layout.eager_rows else EAGER

    complete = np.flatnonzero(n_missing == 0)
    rows = np.flatnonzero(n_missing)
    yield from _stack(batch, suited(len(complete)), Holes.NONE, ordered(complete))
    if block_size == 1 or not rows.size:
        yield from _stack(batch, suited(len(rows)), Holes.MANY_PATTERNS, rows)
        return
    common, others = _by_pattern(missing, rows, layout)
    if suited(len(rows) - len(others)).compiled:
        yield from _stack(batch, layout, Holes.ONE_PATTERN, common.ravel(), d)
    else:
        if layout.compiled:
            common, others = _by_pattern(missing, rows, EAGER)
        for chunk in common:
            yield from _stack(batch, EAGER, Holes.ONE_PATTERN, chunk[chunk >= 0], d)
    rows = others[np.argsort(n_missing[others], kind="stable")]
    counts = n_missing[rows]
    # The work for a row grows as the cube of its width, but each width is one more program.
    widths = np.minimum(2 ** np.ceil(np.log2(np.maximum(counts, 4))).astype(int), d)
    for width in np.unique(widths):
        chosen = rows[widths == width]
        yield from _stack(
            batch, suited(len(chosen), width), Holes.MANY_PATTERNS, chosen, int(width)
        )


def _by_pattern(missing: np.ndarray, rows: np.ndarray, layout: Layout) -> tuple[np.ndarray, ...]:
    """(chunks, rows) row numbers for the common patterns, padded with -1; and the other rows."""
    size = layout.chunk_rows
    packed = np.packbits(missing[rows], axis=1)
    order = np.lexsort(packed.T)
    rows = rows[order]
    packed = packed[order]
    is_first = np.r_[True, (packed[1:] != packed[:-1]).any(1)]
    pattern = np.cumsum(is_first) - 1
    counts = np.bincount(pattern)
    rank = np.arange(len(rows)) - np.flatnonzero(is_first)[pattern]
    n_chunks = np.where(counts >= layout.common_rows, -(-counts // size), 0)
    common = n_chunks[pattern] > 0
    chunks = np.full(n_chunks.sum() * size, -1)
    chunks[((np.cumsum(n_chunks) - n_chunks) * size)[pattern[common]] + rank[common]] = rows[common]
    return chunks.reshape(-1, size), rows[~common]


def _stack(
    batch: Batch, layout: Layout, kind: Holes, rows: np.ndarray | range, width: int = 0
) -> Iterator[Maker]:
    """Slabs of the given rows, which lack at most `width` cells each."""
    if not len(rows):
        return
    length = layout.chunk_rows
    d = batch.x.shape[1]
    capacity = 1
    if layout.compiled:
        while length > 256 and length * d * len(layout.devices) > layout.slab_cells:
            length //= 2
        n_extra = sum(values[0].size for values in batch.extras.values())
        per_device = layout.slab_cells // ((d + 2 + n_extra) * length * len(layout.devices))
        if kind is Holes.MANY_PATTERNS:
            per_device //= 1 + width**3 // 2**13  # so that no slab takes long
        capacity = max(per_device, 1) * len(layout.devices)
    else:
        squares = width**2 if kind is Holes.MANY_PATTERNS else 0
        if "errors" in batch.extras:
            # Each row has several matrices of its own. Far shorter chunks would not repay a call.
            squares = 2 * min(d, 6) ** 2
        fewest = WIDE_ROWS if layout.threaded and not squares else 8
        length = int(np.clip(2**16 // (d + 4 * squares), fewest, length))
    n_chunks = -(-len(rows) // length)
    step = capacity
    if len(layout.devices) == 1 and layout.devices[0].platform == "cpu":
        # Starting a slab holds the GIL, so few rows are not worth every core.
        work = n_chunks * (1 + (d * d + width**3) / 50)
        n_threads = int(np.clip(np.sqrt(work / 8), 1, N_CORES))
        step = -(-n_chunks // (-(-n_chunks // (capacity * n_threads)) * n_threads))
    for start in range(0, len(rows), step * length):
        part = rows[start : start + step * length]
        shape = (capacity, length) if layout.compiled else None
        yield partial(_slab, batch, kind, part, width, shape)


def _slab(
    batch: Batch, kind: Holes, rows: np.ndarray | range, width: int, shape: tuple[int, int] | None
) -> Slab:
    """`shape` is a compiled slab's number of chunks and their length."""
    part: np.ndarray | slice
    index: np.ndarray | slice
    if isinstance(rows, range):
        part = slice(rows.start, rows.stop)
        index = slice(batch.start + rows.start, batch.start + rows.stop)
        weight = batch.weight[part]
    else:
        index = np.where(rows < 0, -1, rows + batch.start)
        weight = np.where(rows < 0, 0, batch.weight[rows])
        # Padding repeats the last row before it, so that it lacks the same cells.
        part = rows[np.maximum.accumulate(np.where(rows < 0, 0, np.arange(len(rows))))]
    x = batch.x[part]
    label = None if batch.label is None else batch.label[part]
    extras = {name: values[part] for name, values in batch.extras.items()}
    amounts = extras.get(AMOUNTS, x)
    d = amounts.shape[1]
    length = len(x) if shape is None else shape[1]
    holes = None
    if width:
        missing = np.isnan(amounts[::length] if kind is Holes.ONE_PATTERN else amounts)
        holes = np.sort(np.where(missing, np.arange(d, dtype=np.int32), d), axis=1)[:, :width]
    if shape is None:
        if kind is Holes.MANY_PATTERNS and holes is not None:
            holes = holes[None, :, : (holes < d).any(0).sum()]
        label = None if label is None else label[None]
        extras = {name: values[None] for name, values in extras.items()}
        chunks = Chunk(np.asfortranarray(x)[None], weight.copy()[None], label, holes, None, extras)
        return Slab(chunks, 1, index, kind, compiled=False)
    if holes is not None:
        holes = _padded(holes, shape[:1] if kind is Holes.ONE_PATTERN else shape, d)
    label = None if label is None else _padded(label, shape, -1)
    extras = {name: _padded(values, shape, values[0]) for name, values in extras.items()}
    cells = _padded(x, shape, np.nan_to_num(x[0]))
    chunks = Chunk(cells, _padded(weight, shape, 0), label, holes, None, extras)
    return Slab(chunks, -(-len(x) // length), index, kind, compiled=True)


def _padded(values: np.ndarray, shape: tuple[int, ...], fill: np.ndarray | int) -> np.ndarray:
    """With `shape` for its first axis, on a 64-byte boundary so that JAX need not copy it."""
    raw = np.empty(int(np.prod(shape)) * values[:1].nbytes + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    padded = raw[skip : skip + len(raw) - 64].view(values.dtype).reshape(-1, *values.shape[1:])
    padded[: len(values)] = values
    padded[len(values) : len(values) + -len(values) % shape[-1]] = fill
    return padded.reshape(*shape, *values.shape[1:])
