"""The total weight, and each column's mean, variance and range, in one reading of the rows."""

from collections.abc import Hashable

import numpy as np

from ppmix.data.rows import LARGEST, Rows
from ppmix.data.table import column_name


def moments(
    rows: Rows, names: tuple[Hashable, ...] | None
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    d = rows.n_columns
    total, count, mean, squares = 0.0, np.zeros(d), np.zeros(d), np.zeros(d)
    low, high = np.full(d, np.nan), np.full(d, np.nan)
    step = max(2**16 // d, 1)  # keeps the transposed rows in cache
    for batch in rows.batches():
        for start in range(0, len(batch.x), step):
            weight = batch.weight[start : start + step]
            x = batch.x[start : start + step].T.compress(weight > 0, axis=1)
            weight = weight[weight > 0]
            if not weight.size:
                continue
            low = np.fmin(low, np.fmin.reduce(x, axis=1))
            high = np.fmax(high, np.fmax.reduce(x, axis=1))
            holes = np.isnan(x)
            x[holes] = 0
            added = ~holes @ weight if holes.any() else np.full(d, weight.sum())
            local = x @ weight / np.maximum(added, 1e-300)
            x -= local[:, None]
            x[holes] = 0
            share = added / np.maximum(count + added, 1e-300)
            squares += (x * x) @ weight + (local - mean) ** 2 * count * share
            mean += (local - mean) * share
            count += added
            total += weight.sum()
    if not count.all():
        name = column_name(names, int(np.argmin(count)))
        raise ValueError(f"x has no value in {name}: every cell is missing. Leave the column out.")
    if (narrow := (high > low) & (high - low < 1 / LARGEST)).any():
        name = column_name(names, int(narrow.argmax()))
        raise ValueError(f"The range of {name} is below {1 / LARGEST:g}; rescale it.")
    return total, np.clip(mean, low, high), np.where(high > low, squares / count, 0), low, high
