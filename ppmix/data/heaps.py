"""Values on which rows heap in an otherwise continuous column, such as zeros or a limit."""

import numpy as np

# How many times as many rows as a common value has.
_HEAP = 5
_COMMON = 0.9


def heaped_columns(distinct: np.ndarray) -> np.ndarray:
    """(d,) whether one value stands out in each column of (n, d) rows without copies."""
    return np.array([_has_heap(column[~np.isnan(column)]) for column in distinct.T])


def _has_heap(column: np.ndarray) -> bool:
    counts = np.unique(column, return_counts=True)[1]
    return counts.size > 0 and counts.max() >= _HEAP * np.quantile(counts, _COMMON, method="lower")
