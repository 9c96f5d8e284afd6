"""Why values repeat: because a column was rounded, or because whole rows are copies."""

import numpy as np

from ppmix.data.rows import Rows

_MOST_LEVELS_ALONE = 50
_CROWDED = 10  # rows for each level


def rounding_steps(sample: Rows) -> np.ndarray:
    """(d,) the step to which each column of a merged sample was rounded, or 0."""
    return np.array([_step(column, sample.weights, sample.n_columns) for column in sample.x.T])


def _step(column: np.ndarray, weight: np.ndarray, n_columns: int) -> float:
    seen = ~np.isnan(column)
    values, level = np.unique(column[seen], return_inverse=True)
    step = _lattice_step(values)
    if step and weight[seen].sum() > _CROWDED * len(values):
        # Levels that so many rows skip were never possible, as after a change of unit.
        step *= max(round(np.quantile(np.diff(values), 0.5, method="lower") / step), 1)
    if step or len(values) < 3:
        return step
    # A few values off the grid, such as imputed ones, do not undo it.
    mass = np.bincount(level, weight[seen])
    tied = np.bincount(level) > 2 if n_columns > 1 else mass > 2 * weight.min()
    if tied.sum() < 2 or mass[tied].sum() < mass.sum() / 2:
        return 0.0
    if step := _lattice_step(values[tied]):
        return step
    # In a lone column, many uneven levels are more likely copies of continuous rows.
    if n_columns == 1 and len(values) > _MOST_LEVELS_ALONE:
        return 0.0
    # Uneven levels, such as the logarithms of counts: a gap that most of them do not exceed.
    gaps = np.diff(values[tied])
    nearest = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    return float(np.quantile(nearest, 0.8, weights=mass[tied], method="inverted_cdf"))


def _lattice_step(values: np.ndarray) -> float:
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


def copies(rows: Rows, sample: Rows, cell_share: float) -> float:
    """How many times the average distinct row counts, beyond the ties that rounding explains.

    `cell_share` is the chance that two rows of a cluster are rounded to the same point.
    """
    total, drawn = rows.weights.sum(), sample.weights.sum()
    distinct: float = len(sample)
    if drawn < total * (1 - 1e-9) and rows.weight is not None:
        distinct = int(np.count_nonzero(rows.weight))
    elif drawn < total * (1 - 1e-9):
        # The rows that the sample missed, by Chao and Lin's estimate.
        once, twice = (np.count_nonzero(sample.weights == n) for n in (1, 2))
        distinct += once**2 / max(2 * twice + once * drawn / (total - drawn), 1e-9)
    return float(total / distinct - total * cell_share)
