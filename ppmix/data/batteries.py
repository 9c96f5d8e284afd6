"""Batteries: many ratings that measure a few traits, as the items of a questionnaire do.

As independent categories, they would have components strung along each trait.
"""

import numpy as np

from ppmix.data import shapes
from ppmix.data.rows import Rows

_FEWEST_ITEMS = 10
_FEWEST_LEVELS = 4
_MOST_AT_ONE_LEVEL = 0.6  # of the rows
_DEEPEST_DIP = 0.8  # of the lower of the peaks on either side
_MOST_UNEXPLAINED = 0.9  # of the variance of an item that belongs to the battery
# Items are regressed on those beside them, so the cost is linear in their number.
_MOST_PREDICTORS = 64
_ROWS_PER_PREDICTOR = 4


def battery(sample: Rows, n_values: dict[int, int]) -> set[int]:
    """Of the columns with few values, those that a line on the others helps to predict.

    There are none unless most of the columns have one broad peak, and a line that beats their
    shares. Lines may predict latent classes too, but their histograms are jagged, or heaped.
    """
    items = [j for j, n in n_values.items() if n >= _FEWEST_LEVELS]
    most = min(_MOST_PREDICTORS, len(sample) // _ROWS_PER_PREDICTOR)
    if min(len(items), most) < _FEWEST_ITEMS:
        return set()
    related, n_typical = set(), 0
    for block in np.array_split(items, -(-len(items) // most)):
        cells = sample.x[:, block]
        for j, column, squares in zip(block.tolist(), cells.T, _residuals(cells, sample.weights)):
            values, mass = shapes.histogram(column, sample.weights)
            is_on_line = shapes.follows_line(values, mass, squares, len(block))
            n_typical += is_on_line and _has_one_broad_peak(mass)
            variance = np.cov(values, aweights=mass, ddof=0)
            if squares < _MOST_UNEXPLAINED * variance * (mass.sum() - len(block)):
                related.add(j)
    return related if 2 * n_typical > len(items) else set()


def _residuals(cells: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """(d,) each column's residual sum of squares on the others. A gap counts as the mean."""
    is_seen = ~np.isnan(cells)
    mean = weight @ np.nan_to_num(cells) / (weight @ is_seen)
    offsets = np.nan_to_num(cells - mean)
    scatter = offsets.T * weight @ offsets
    precision = np.linalg.inv(scatter + 1e-9 * np.diag(scatter.diagonal()))
    return weight @ (offsets @ precision / precision.diagonal() * is_seen) ** 2


def _has_one_broad_peak(mass: np.ndarray) -> bool:
    left, right = np.maximum.accumulate(mass), np.maximum.accumulate(mass[::-1])[::-1]
    has_dip = (mass < _DEEPEST_DIP * np.minimum(left, right)).any()
    return not has_dip and mass.max() < _MOST_AT_ONE_LEVEL * mass.sum()
