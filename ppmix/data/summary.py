"""The one weighted, NaN-aware summary from which built-in models take their priors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from ppmix.data.basis import Basis
from ppmix.data.cuts import partition
from ppmix.data.extras import NO_EXTRAS, Extras
from ppmix.data.kinds import Kinds
from ppmix.data.kmeans import anchors
from ppmix.data.lines import design_of
from ppmix.data.moments import moments
from ppmix.data.redundancy import can_regress
from ppmix.data.residuals import deconvolved, residual_spread, uncovered_steps
from ppmix.data.rows import Rows
from ppmix.data.table import Names, column_name
from ppmix.data.ties import has_heap, rounding_steps

SAMPLE_SIZE = 4096
_FLOOR = 1e-4
_NO_FLOOR = 1e-12
_FLOOR_OF_RESIDUAL = 1e-2
_NO_WIDTH = 1e-8  # of a direction, in sds; below that of any column that is not set aside
_ENOUGH_DITHER = 0.85  # a spike on each level wins below 0.7 of it
_WIDEST = 1e11
_MOST_WILD = 0.05  # of a column's values, on each side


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
    observed: np.ndarray | float = 1.0  # the share of a column's cells that are not missing
    bulk: np.ndarray | None = None  # (2, d) low and high without the wild values; None if none is
    heaped: np.ndarray | bool = False  # whether many rows that differ share one value there
    most_observed: np.ndarray | float = 0.0  # nearly the `observed` of the best observed cluster
    extras: Extras = NO_EXTRAS  # which the rows have, with their names
    group_rows: np.ndarray | None = None  # (G,) the weight of each group's rows
    kinds: Kinds | None = None  # None if every column is a plain number
    numeric: "Summary | None" = None  # with `kinds`, that of the amounts, if there are any
    # Set by `of_residuals`, for a model that allows for them:
    basis: Basis | None = None  # of the covariates
    has_errors: bool = False

    @property
    def n_numeric(self) -> int:
        return len(self.centre if self.kinds is None else self.kinds.numeric)

    @property
    def of_amounts(self) -> "Summary | None":
        """What the prior of the numeric columns starts from; None if there are none."""
        if self.kinds is None:
            return self
        return self.numeric and self.numeric._replace(extras=self.extras)

    @property
    def dithered(self) -> np.ndarray:
        """The share of a rounded column's dither that each of its cells bears, missing or not."""
        return np.maximum(self.observed, self.most_observed)


class Summarised(NamedTuple):
    summary: Summary
    #: (n,) the partition of the sample within which `spread` was taken. A search starts from it.
    parts: np.ndarray | None = None


def first_sample(rows: Rows) -> Rows:
    """The distinct rows that scales and kinds are taken from. No seed enters them."""
    return rows.sample(SAMPLE_SIZE, np.random.default_rng(0)).merged()


def summarise(
    rows: Rows, names: Names = None, sample: Rows | None = None, about_lines: bool = False
) -> Summarised:
    """Of numeric rows. The `sample` is their `first_sample`."""
    sample = first_sample(rows) if sample is None else sample
    whole = moments(rows, names)
    low, high = whole.low, whole.high
    resolution = rounding_steps(sample)
    # A constant column has no scale, so it gets one from its magnitude.
    nominal = np.where(
        high > low, whole.variance, (1e-6 * np.where(whole.mean, whole.mean, 1)) ** 2
    )
    # One huge value would carry the mean, and the digits of all the others, away.
    middle = np.nan_to_num(
        np.sort(sample.x, axis=0)[(~np.isnan(sample.x)).sum(0) // 2, range(len(low))]
    )
    x = filled(sample.x, middle) - middle
    spread, parts = nominal, None  # about lines, `of_residuals` finds them
    if not about_lines:
        centred, rounding = sample.x - middle, resolution**2 / 12
        parts = partition(centred, sample.weights, rounding)
        spread = _within_variance(centred, sample.weights, parts, nominal, rounding)
    floor = np.minimum(_FLOOR * spread, _neighbour_step(sample.x, x / np.sqrt(spread)))
    bulk = np.transpose([_bulk(*column) for column in zip(sample.x.T, low, high)])
    floor = np.minimum(floor, _FLOOR_OF_RESIDUAL * _residual_variance(sample.x))
    observed = whole.weight / whole.total
    groups = rows.extras.get("groups")
    summary = Summary(
        whole.total,
        whole.mean,
        whole.variance,
        low,
        high,
        spread,
        floor,
        resolution,
        observed=observed,
        most_observed=_most_observed(sample, observed, resolution),
        bulk=None if np.array_equal(bulk, [low, high]) else bulk,
        heaped=np.array([has_heap(column) for column in sample.x.T]),
        group_rows=None if groups is None else np.bincount(groups, rows.weights),
    )
    _refuse_placeholders(summary, names)
    return Summarised(summary, parts)


def of_residuals(plain: Summarised, rows: Rows, sample: Rows) -> Summarised:
    """With the scales of the rows' residuals from their lines, before their errors."""
    basis = Basis.of(rows) if "covariates" in rows.extras else None
    has_errors = "errors" in rows.extras
    if basis is None and not has_errors:
        return plain
    summary = plain.summary
    centre = summary.centre
    variance = np.maximum(summary.variance, summary.spread)
    if has_errors:
        # A row with a huge error says nothing of where the true values lie.
        shift, variance = deconvolved(_about(sample, centre), design_of(sample, None), variance)
        centre = centre + shift[:, 0]
        variance = np.maximum(variance, summary.floor)
    resolution = uncovered_steps(sample, summary.resolution)
    spread, parts = residual_spread(_about(sample, centre), basis, variance, resolution**2 / 12)
    summary = summary._replace(
        centre=centre,
        variance=variance if has_errors else summary.variance,
        spread=spread,
        floor=np.minimum(summary.floor, _FLOOR * spread),
        resolution=resolution,
        basis=basis,
        has_errors=has_errors,
    )
    return Summarised(summary, parts)


def _about(sample: Rows, centre: np.ndarray) -> Rows:
    return replace(sample, x=sample.x - centre)


def plain_summary(rows: Rows, names: Names) -> Summary:
    """From the moments alone, for columns in which no clusters' scale is sought."""
    whole = moments(rows, names)
    spread = np.where(whole.high > whole.low, whole.variance, 1)
    groups = rows.extras.get("groups")
    return Summary(
        whole.total,
        whole.mean,
        whole.variance,
        whole.low,
        whole.high,
        spread,
        floor=_NO_FLOOR * spread,
        resolution=np.zeros(len(spread)),
        observed=whole.weight / whole.total,
        most_observed=np.zeros(len(spread)),
        group_rows=None if groups is None else np.bincount(groups, rows.weights),
    )


def summarise_kinds(rows: Rows, names: Names, sample: Rows, kinds: Kinds) -> Summary:
    """The summary of rows of several kinds. A numeric column has the scales of its amounts."""
    summary = plain_summary(rows, names)._replace(kinds=kinds)
    if not kinds.numeric.size:
        return summary._replace(basis=Basis.of(rows) if "covariates" in rows.extras else None)
    own = tuple((names or range(kinds.n_columns))[j] for j in kinds.numeric.tolist())
    amounts = kinds.take_amounts(sample).merged()
    plain = summarise(kinds.numeric_rows(rows), own, amounts)
    numeric = of_residuals(plain, kinds.numeric_rows(rows), amounts).summary
    for name in ("spread", "floor", "resolution", "observed", "most_observed"):
        getattr(summary, name)[kinds.numeric] = getattr(numeric, name)
    if numeric.bulk is None:
        return summary._replace(numeric=numeric)
    bulk = np.array([summary.low, summary.high])
    bulk[:, kinds.numeric] = numeric.bulk
    return summary._replace(numeric=numeric, bulk=bulk)


def filled(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows with `values` in their missing cells."""
    return np.where(np.isnan(x), values, x)


def _refuse_placeholders(summary: Summary, names: Names) -> None:
    """float64 cannot hold both a cluster's width and a value this far from it."""
    low, high = summary.low, summary.high
    if (too_wide := high - low > _WIDEST * np.sqrt(summary.spread)).any():
        j = int(too_wide.argmax())
        raise ValueError(
            f"The values of {column_name(names, j)} run from {low[j]:g} to {high[j]:g}, over "
            f"{_WIDEST:g} times the spread of a cluster. If one stands for a missing value, set it "
            "to NaN; otherwise take logarithms."
        )


def _within_variance(
    x: np.ndarray, weight: np.ndarray, label: np.ndarray, variance: np.ndarray, rounding: np.ndarray
) -> np.ndarray:
    """The variance within a typical part of the rows: blind to outliers and to distant clusters."""
    if label.max() == 0:
        return variance
    members = (label == np.arange(label.max() + 1)[:, None]) * weight
    observed = ~np.isnan(x)
    size = members @ observed + 1e-300
    x = np.nan_to_num(x)
    mean = members @ x / size
    within = members @ ((x - mean[label]) * observed) ** 2 / size
    negligible = 1e-24 * np.median(x * x, axis=0)
    typical = np.quantile(within, 0.5, axis=0, weights=size, method="inverted_cdf")
    typical = np.where(typical > negligible, typical, np.average(within, 0, size))
    typical = np.maximum(typical, rounding)
    return np.where(typical > negligible, np.minimum(typical, variance), variance)


def _most_observed(
    sample: Rows, observed: np.ndarray, resolution: np.ndarray
) -> np.ndarray | float:
    """(d,) a little under the largest share of each column that a part of the rows observes.

    A cluster that has far more of a rounded column than the others would otherwise get too little
    dither, and break into spikes. The parts are cut in the columns that are nearly complete.
    """
    complete = observed >= _ENOUGH_DITHER
    if not (complete.any() and resolution[~complete].any()):
        return 0.0
    label = partition(sample.x[:, complete], sample.weights, resolution[complete] ** 2 / 12)
    members = (label == np.arange(label.max() + 1)[:, None]) * sample.weights
    size = members.sum(1, keepdims=True)
    # Less two standard errors, so that a small part's luck decides nothing.
    share = members @ ~np.isnan(sample.x) / size - 1 / np.sqrt(size)
    return _ENOUGH_DITHER * share.max(0)


def _bulk(column: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """A column's range, less the few values beyond a gap as wide as the rest of it."""
    values = np.unique(np.r_[low, column[~np.isnan(column)], high])
    gaps = np.diff(values)
    few = int(_MOST_WILD * len(values) + 0.5)
    if not few:
        return low, high
    above = np.flatnonzero(gaps[-few:] > values[-few - 1 : -1] - values[few])
    below = np.flatnonzero(gaps[:few] > values[-few - 1] - values[1 : few + 1])
    return (
        values[below[-1] + 1] if below.size else low,
        values[above[0] - few - 1] if above.size else high,
    )


def _residual_variance(x: np.ndarray) -> np.ndarray:
    """(d,) the variance of each column given the others: var_j / (R^-1)_jj, for correlations R."""
    x = x[~np.isnan(x).any(1)]
    if not can_regress(*x.shape):
        return np.full(x.shape[1], np.inf)
    sd = np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
    scaled = (x - x.mean(0)) / sd
    # R's own rounding would hide the thinnest directions, so they come from its triangular root.
    _, widths, axes = np.linalg.svd(np.linalg.qr(scaled, mode="r") / np.sqrt(len(x)))
    # An exact combination has no width, and needs the floor as it is.
    real = widths > _NO_WIDTH
    return sd**2 / np.maximum(((axes[real] / widths[real, None]) ** 2).sum(0), 1)


def _neighbour_step(x: np.ndarray, scaled: np.ndarray) -> np.ndarray:
    """The typical squared step to a neighbour, small even where the pilot merged clusters."""
    chosen = anchors(len(x))
    distances = cdist(scaled[chosen], scaled[chosen], "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    steps = (x[chosen] - x[chosen[distances.argmin(1)]]) ** 2
    return np.array([np.median(s[s > 0]) if (s > 0).any() else np.inf for s in steps.T])
