"""Why values repeat in a column: it was rounded to a step, or rows heap on one value."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ppmix.data.rows import Rows

_MOST_LEVELS_ALONE = 50
#: Rows for each level or cell, above which counts are those of a histogram.
CROWDED = 10
_HEAP = 5  # times as many rows as a common value has
_COMMON = 0.9  # the quantile of the values' counts that stands for a common value


def levels(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted, distinct values of a column, and the number of rows that have each."""
    return np.unique(column[~np.isnan(column)], return_counts=True)


def has_heap(column: np.ndarray) -> bool:
    """Whether one value, such as 0 or a limit, stands out in a column of distinct rows."""
    _, counts = levels(column)
    if not counts.size:
        return False
    is_frequent = counts >= _HEAP * np.quantile(counts, _COMMON, method="lower")
    if not is_frequent.any():
        return False
    # A tight cluster on a fine grid has frequent values too, but they lie side by side.
    around = sliding_window_view(np.pad(counts, 2, constant_values=1), 5)[is_frequent]
    return bool((counts[is_frequent] >= _HEAP * np.median(around, axis=1)).any())


def rounding_steps(sample: Rows) -> np.ndarray:
    """(d,) the step to which each column of a merged sample was rounded, or 0."""
    return np.array([_step(column, sample.weights, sample.n_columns) for column in sample.x.T])


def _step(column: np.ndarray, weight: np.ndarray, n_columns: int) -> float:
    observed = ~np.isnan(column)
    values, level = np.unique(column[observed], return_inverse=True)
    step = lattice_step(values)
    if step and weight[observed].sum() > CROWDED * len(values):
        # Levels that so many rows skip were never possible, as after a change of unit.
        step *= max(round(np.quantile(np.diff(values), 0.5, method="lower") / step), 1)
    if step or len(values) < 3:
        return step
    # A few values off the grid, such as imputed ones, do not undo it.
    mass = np.bincount(level, weight[observed])
    tied = np.bincount(level) > 2 if n_columns > 1 else mass > 2 * weight.min()
    has_bins = n_columns == 1 and are_bins(values)
    if has_bins:
        tied |= mass > CROWDED
    if tied.sum() < 2 or mass[tied].sum() < mass.sum() / 2:
        return 0.0
    if step := lattice_step(values[tied]):
        return step
    # In a lone column, many uneven levels are more likely copies of continuous rows.
    if n_columns == 1 and len(values) > _MOST_LEVELS_ALONE and not has_bins:
        return 0.0
    # Uneven levels, such as the logarithms of counts: a gap that most of them do not exceed.
    gaps = np.diff(values[tied])
    nearest = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    return float(np.quantile(nearest, 0.8, weights=mass[tied], method="inverted_cdf"))


def lattice_step(values: np.ndarray) -> float:
    """The step of the even grid that sorted, distinct values lie on, or 0."""
    gaps = np.diff(values)
    gaps = gaps[gaps > 1e-13 * np.maximum(np.abs(values[1:]), np.abs(values[:-1]))]
    if not gaps.size:
        return 0.0
    step = gaps[gaps < 1.5 * gaps.min()].mean()
    steps = gaps / step
    # A long gap magnifies the error of the step, so it is no evidence either way.
    short = steps[steps < 50]
    on_grid = np.median(steps) < 4.5 and np.abs(short - short.round()).max() < 0.03
    return float(step) if on_grid else 0.0


def are_bins(values: np.ndarray) -> bool:
    """Whether each gap between sorted values is like the next."""
    return len(values) > 5 and _irregularity(values) < 0.4


def are_draws(values: np.ndarray) -> bool:
    """Whether the gaps between sorted values vary as those between continuous draws do."""
    return len(values) > 12 and _irregularity(values) > 0.7


def _irregularity(values: np.ndarray) -> float:
    """The median of |ln(gap / next gap)|, which is ln 3 between draws."""
    return float(np.median(np.abs(np.diff(np.log(np.diff(values))))))
