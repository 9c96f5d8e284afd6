"""The total weight, and each column's mean, variance and range, in one reading of the rows."""

from collections.abc import Hashable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from ppmix.data.rows import LARGEST, Rows
from ppmix.data.table import column_name


class _Part(NamedTuple):
    """The moments of some rows. Arrays are (d,), over the cells that are not missing."""

    total: float
    weight: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # about the mean
    low: np.ndarray
    high: np.ndarray


def _parts(rows: Rows) -> Iterator[_Part]:
    d = rows.n_columns
    yield _Part(0.0, *np.zeros((3, d)), *np.full((2, d), np.nan))
    step = max(2**15 // d, 64)  # keeps the transposed rows in cache
    for batch in rows.batches():
        for start in range(0, len(batch.x), step):
            weight = np.array(batch.weight[start : start + step])
            x = batch.x[start : start + step].T.copy()
            if not weight.all():
                x, weight = x.compress(weight > 0, axis=1), weight[weight > 0]
            if weight.size:
                yield _part(x, weight)


def _part(x: np.ndarray, weight: np.ndarray) -> _Part:
    """Of (d, n) cells, which it overwrites."""
    low, high, total = x.min(1), x.max(1), weight.sum()
    holes: np.ndarray | slice = slice(0)
    seen = np.full(len(x), total)
    if np.isnan(low).any():
        low, high, holes = np.fmin.reduce(x, axis=1), np.fmax.reduce(x, axis=1), np.isnan(x)
        seen = ~holes @ weight
    x[holes] = 0
    mean = x @ weight / np.maximum(seen, 1e-300)
    x -= mean[:, None]
    x[holes] = 0
    return _Part(total, seen, mean, np.square(x, out=x) @ weight, low, high)


def _joined(one: _Part, other: _Part) -> _Part:
    weight, gap = one.weight + other.weight, other.mean - one.mean
    share = other.weight / np.maximum(weight, 1e-300)
    return _Part(
        one.total + other.total,
        weight,
        one.mean + gap * share,
        one.squares + other.squares + gap**2 * one.weight * share,
        np.fmin(one.low, other.low),
        np.fmax(one.high, other.high),
    )


def moments(
    rows: Rows, names: tuple[Hashable, ...] | None
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    parts = rows.everywhere(lambda: reduce(_joined, _parts(rows)))
    total, count, mean, squares, low, high = reduce(_joined, parts)
    if not count.all():
        name = column_name(names, int(np.argmin(count)))
        raise ValueError(f"x has no value in {name}: every cell is missing. Leave the column out.")
    if (narrow := (high > low) & (high - low < 1 / LARGEST)).any():
        name = column_name(names, int(narrow.argmax()))
        raise ValueError(f"The range of {name} is below {1 / LARGEST:g}; rescale it.")
    variance = np.where(high > low, squares / count, 0)
    return total, np.clip(mean, low, high), variance, low, high, count / total
