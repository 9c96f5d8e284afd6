"""What a numeric column's values show: a short scale of ratings, or spikes among amounts."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtr, xlogy

from ppmix.data.ties import CROWDED, lattice_step

#: A scale from 0 to 10 is the longest in common use.
MOST_RATINGS = 11
# A histogram of at least so many levels tapers off if its ends hold less than this share each.
_TAPERS = {7: 0.02, 9: 0.05}
_FEW = 0.02  # of the rows, as a stray level has
_GRID = np.mgrid[-1:1:7j, -1:1:7j].reshape(2, -1)
_FEWEST_AT_SPIKE = 8
_HEAP = 5  # times the rows of the values around it
_HEAP_AT_END = 2
_STANDARD_ERRORS = 5
_COMMON = 0.9  # the quantile of the values' rows that stands for a common value


class Histogram(NamedTuple):
    """A column's sorted values, and the weight of the rows at each."""

    values: np.ndarray
    mass: np.ndarray

    def joined(self, other: "Histogram") -> "Histogram":
        return histogram(*map(np.concatenate, zip(self, other)))


def histogram(cells: np.ndarray, weight: np.ndarray) -> Histogram:
    is_counted = ~np.isnan(cells) & (weight > 0)
    cells = cells[is_counted]
    values = np.unique(cells)
    mass = np.bincount(np.searchsorted(values, cells), weight[is_counted], len(values))
    return Histogram(values, mass)


def is_rating(values: np.ndarray, mass: np.ndarray) -> bool:
    """Whether a few sorted values, with so many rows each, are no rounded measurement.

    A measurement tapers off at both ends, or each run of adjacent values is one rounded Gaussian.
    Any other shape would be tiled with components.
    """
    if mass.sum() < CROWDED * len(values):
        return False
    at_ends = mass[[0, -1]].max() / mass.sum()
    if any(len(values) >= size and at_ends < share for size, share in _TAPERS.items()):
        return False
    step = lattice_step(values)
    if not step:
        return True
    runs = np.split(mass, 1 + np.flatnonzero(np.diff(values) > 1.5 * step))
    if any(len(run) < 3 and run.sum() > _FEW * mass.sum() for run in runs):
        return True
    return sum(_misfit(run) for run in runs if len(run) > 2) > np.log(mass.sum())


def follows_line(values: np.ndarray, mass: np.ndarray, squares: float, n_coefficients: int) -> bool:
    """Whether a line with this residual sum of squares beats the shares of a few sorted values.

    A dithered Gaussian about it costs ln(2 pi e (variance + 1/12)) / 2 a row, in steps of the
    values. The shares cost their entropy.
    """
    n = mass.sum()
    if len(values) < 2 or n <= 2 * n_coefficients:
        return False
    variance = squares / (n - n_coefficients) / np.diff(values).min() ** 2
    return np.log(2 * np.pi * np.e * (variance + 1 / 12)) / 2 < -xlogy(mass / n, mass / n).sum()


def _misfit(mass: np.ndarray) -> float:
    """The nats by which adjacent cells' own shares beat those of one Gaussian.

    That is the best rounded one, or the dithered one if a component on each cell beats it by more.
    """
    share = mass / mass.sum()
    cell = np.arange(len(mass))
    mean = share @ cell
    variance = share @ (cell - mean) ** 2
    negative_entropy = xlogy(share, share).sum()
    dithered = np.log1p(12 * variance) / 2 + negative_entropy

    # The likelihood has one peak, which ever finer grids of means and log sds close in on.
    edges = np.arange(len(mass) + 1) - 0.5
    log_sd = np.log(max(variance - 1 / 12, 0.05)) / 2
    for reach in 0.5 / 3.0 ** np.arange(7):
        means, log_sds = mean + reach * _GRID[0], log_sd + reach * _GRID[1]
        chances = np.diff(ndtr((edges - means[:, None]) * np.exp(-log_sds[:, None])))
        divergence = negative_entropy - np.log(np.maximum(chances, 1e-300)) @ share
        best = divergence.argmin()
        mean, log_sd = means[best], log_sds[best]
    return float(mass.sum() * max(divergence[best], dithered))


def spikes(column: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The sorted values, such as 0 or a limit, at which far more rows lie than at those around.

    The rows are distinct. The heaviest at each value counts as a usual one, so that the copies of
    one row make no spike.
    """
    is_seen = ~np.isnan(column)
    values, level = np.unique(column[is_seen], return_inverse=True)
    if len(values) <= MOST_RATINGS or len(values) == len(level):
        return values[:0]
    weight = weight[is_seen] / max(weight.min(), 1)
    heaviest = np.zeros(len(values))
    np.maximum.at(heaviest, level, weight)
    mass = np.bincount(level, weight)
    others = mass - heaviest + np.minimum(heaviest, np.median(weight))

    # A tight cluster on a fine grid has frequent values too, but they lie side by side.
    window = sliding_window_view(np.pad(mass, 1), 3)
    beside = np.maximum(window[:, 0], window[:, 2])
    common = np.quantile(mass, _COMMON, method="lower")
    is_heap = others >= _HEAP * np.maximum(beside, common)
    is_heap[0] |= others[0] >= _HEAP_AT_END * mass[1:3].max()
    is_heap[-1] |= others[-1] >= _HEAP_AT_END * mass[-3:-1].max()
    is_sure = others - beside > _STANDARD_ERRORS * np.sqrt(beside * np.median(weight) + 1)
    return values[is_heap & is_sure & (others >= _FEWEST_AT_SPIKE)]
