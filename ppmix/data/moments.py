"""The total weight, and each column's mean, variance and range, in one reading of the rows."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ppmix.data.rows import LARGEST, Batch, Rows
from ppmix.data.table import Names, column_name


class Moments(NamedTuple):
    """The moments of some rows. Arrays are (d,), over the cells that are not missing."""

    total: float  # the weight of all the rows
    weight: np.ndarray  # of those that have a value in each column
    mean: np.ndarray
    squares: np.ndarray  # about the mean
    low: np.ndarray
    high: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return np.where(self.high > self.low, self.squares / self.weight, 0)


def add_moments(found: Moments | None, batch: Batch) -> Moments:
    """The fold of `moments`."""
    d = batch.x.shape[1]
    if found is None:
        found = Moments(0.0, *np.zeros((3, d)), *np.full((2, d), np.nan))
    step = max(2**15 // d, 64)  # keeps the transposed rows in cache
    for start in range(0, len(batch.x), step):
        weight = np.array(batch.weight[start : start + step])
        x = batch.x[start : start + step].T.copy()
        if not weight.all():
            x = x.compress(weight > 0, axis=1)
            weight = weight[weight > 0]
        if weight.size:
            found = _joined(found, _part(x, weight))
    return found


def _part(x: np.ndarray, weight: np.ndarray) -> Moments:
    """Of (d, n) cells, which it overwrites."""
    low = x.min(1)
    high = x.max(1)
    total = weight.sum()
    holes: np.ndarray | slice = slice(0)
    observed = np.full(len(x), total)
    if np.isnan(low).any():
        low = np.fmin.reduce(x, axis=1)
        high = np.fmax.reduce(x, axis=1)
        holes = np.isnan(x)
        observed = ~holes @ weight
    x[holes] = 0
    mean = x @ weight / np.maximum(observed, 1e-300)
    x -= mean[:, None]
    x[holes] = 0
    return Moments(total, observed, mean, np.square(x, out=x) @ weight, low, high)


def _joined(one: Moments, other: Moments) -> Moments:
    """Chan's update: S = S_1 + S_2 + (mean_2 - mean_1)^2 w_1 w_2 / (w_1 + w_2)."""
    weight = one.weight + other.weight
    gap = other.mean - one.mean
    share = other.weight / np.maximum(weight, 1e-300)
    return Moments(
        one.total + other.total,
        weight,
        one.mean + gap * share,
        one.squares + other.squares + gap**2 * one.weight * share,
        np.fmin(one.low, other.low),
        np.fmax(one.high, other.high),
    )


def moments(rows: Rows, names: Names) -> Moments:
    """Of all the rows. A column that is empty, or too narrow to square, is refused."""
    whole = reduce(_joined, rows.everywhere(lambda: rows.folded(add_moments)))
    low, high = whole.low, whole.high
    if not whole.weight.all():
        name = column_name(names, int(whole.weight.argmin()))
        raise ValueError(f"x has no value in {name}: every cell is missing. Leave the column out.")
    if (narrow := (high > low) & (high - low < 1 / LARGEST)).any():
        name = column_name(names, int(narrow.argmax()))
        raise ValueError(f"The range of {name} is below {1 / LARGEST:g}; rescale it.")
    return whole._replace(mean=np.clip(whole.mean, low, high))
