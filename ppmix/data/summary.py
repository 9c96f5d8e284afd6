"""The one weighted, NaN-aware summary from which built-in models take their priors."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from ppmix.data.kmeans import anchors, centres, kmeans
from ppmix.data.moments import moments
from ppmix.data.rows import Rows

SAMPLE_SIZE = 4096
_PILOT_CLUSTERS = 12
_FLOOR = 1e-3


class Summary(NamedTuple):
    """Every array is (d,), in the data's units."""

    total: float  # N, the sum of the row weights
    centre: np.ndarray
    variance: np.ndarray
    low: np.ndarray
    high: np.ndarray
    spread: np.ndarray  # a rough variance within clusters, always positive
    floor: np.ndarray  # a variance far below any cluster's, always positive
    resolution: np.ndarray  # the step of the grid that a column lies on, or 0

    def take(self, columns: np.ndarray) -> "Summary":
        return Summary(self.total, *(values[columns] for values in self[1:]))


def summarise(rows: Rows, names: tuple[Hashable, ...] | None = None) -> tuple[Summary, Rows]:
    """The summary, and the sample that it took its scales from. No seed enters either."""
    rng = np.random.default_rng(0)
    sample = rows.sample(SAMPLE_SIZE, rng).merged()
    total, centre, variance, low, high = moments(rows, names)
    resolution = np.array([_grid_step(column) for column in sample.x.T])
    # A constant column has no scale, so its magnitude stands in for one.
    nominal = np.where(high > low, variance, (1e-6 * np.where(centre, centre, 1)) ** 2)
    x = filled(sample.x, centre) - centre
    spread = _spread(x, sample.weights, nominal, resolution**2 / 12, rng)
    floor = np.minimum(_FLOOR * spread, _grain(sample.x, x / np.sqrt(spread)))
    return Summary(total, centre, variance, low, high, spread, floor, resolution), sample


def filled(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows with `values` in their missing cells."""
    return np.where(np.isnan(x), values, x)


def _grid_step(column: np.ndarray) -> float:
    values = np.unique(column[~np.isnan(column)])
    gaps = np.diff(values)
    gaps = gaps[gaps > 1e-13 * np.abs(values).max(initial=0)]
    if not gaps.size:
        return 0.0
    step = gaps[gaps < 1.5 * gaps.min()].mean()
    steps = gaps / step
    # A long gap magnifies the error of the step, so it is no evidence either way.
    short = steps[steps < 50]
    on_grid = np.median(steps) < 4.5 and np.abs(short - short.round()).max() < 0.03
    return float(step) if on_grid else 0.0


def _spread(
    x: np.ndarray,
    weight: np.ndarray,
    variance: np.ndarray,
    rounding: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The variance within a typical k-means cluster: blind to outliers and to distant clusters."""
    k = min(_PILOT_CLUSTERS, len(x) // 5)
    spread = variance
    for _ in range(2 if k > 1 else 0):
        label = kmeans(x / np.sqrt(spread), weight, k, rng)
        within = centres((x - centres(x, weight, label)[label]) ** 2, weight, label)
        size = np.bincount(label, weight)
        typical = np.quantile(within, 0.5, axis=0, weights=size, method="inverted_cdf")
        typical = np.where(typical > 1e-24 * variance, typical, size @ within / size.sum())
        # The pilot cuts true clusters into pieces, which are narrower the fewer the columns.
        typical = np.maximum(typical * k ** (1 / x.shape[1]), rounding)
        spread = np.where(typical > 1e-24 * variance, np.minimum(typical, variance), variance)
    return spread


def _grain(x: np.ndarray, scaled: np.ndarray) -> np.ndarray:
    """The typical squared step to a neighbour, small even where the pilot merged clusters."""
    chosen = anchors(len(x))
    distances = cdist(scaled[chosen], scaled[chosen], "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    steps = (x[chosen] - x[chosen[distances.argmin(1)]]) ** 2
    return np.array([np.median(s[s > 0]) if (s > 0).any() else np.inf for s in steps.T])
