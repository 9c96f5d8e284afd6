"""Numeric columns with spikes, such as exact zeros or a detector's limit (Cragg 1971).

Distances from a limit are skewed, and Gaussians would tile them. So such a column's amounts are the
power of that distance which makes them most nearly Gaussian (Box and Cox 1964).
"""

import numpy as np
from scipy.special import chdtri

from ppmix.data import shapes
from ppmix.data.basis import Basis
from ppmix.data.categories import Category
from ppmix.data.cuts import partition
from ppmix.data.kinds import Power
from ppmix.data.lines import design_of
from ppmix.data.redundancy import can_regress
from ppmix.data.residuals import columns_with_errors
from ppmix.data.rows import Rows

# A table with more cells at spikes in a row is sparse. Its zeros are its structure, and a full
# covariance would cost the cube of their number.
_MOST_SPIKES_IN_A_ROW = 8
_EXPONENTS = (1, 2 / 3, 1 / 2, 1 / 3, 1 / 5, 1 / 10)
_BY_CHANCE = 1e-3


def find_hurdles(
    rows: Rows, sample: Rows, is_tried: np.ndarray, is_numeric: np.ndarray
) -> tuple[list[Category], dict[int, Power]]:
    """The spikes of the tried columns that have any, and those columns' amounts."""
    categories = []
    for j in np.flatnonzero(is_tried).tolist():
        cells = sample.x[:, j]
        spikes = shapes.spikes(cells, sample.weights)
        if spikes.size:
            mass = sample.weights @ (cells[:, None] == spikes)
            rest = sample.weights @ ~np.isnan(cells) - mass.sum()
            categories.append(Category.coded(j, np.r_[spikes, np.nan], np.r_[mass, rest]))
    if not categories or sum(1 - one.share[-1] for one in categories) > _MOST_SPIKES_IN_A_ROW:
        return [], {}
    columns = [int(one.column[0]) for one in categories]
    others = np.setdiff1d(np.flatnonzero(is_numeric), columns)
    part = np.zeros(len(sample), int)
    if others.size:
        part = partition(sample.x[:, others], sample.weights, np.zeros(len(others))) + 1
    with_errors = columns_with_errors(sample)
    powers = {}
    for j, one, low, high in zip(columns, categories, *_ranges(rows, columns)):
        limits = (low if low in one.value else -np.inf, high if high in one.value else np.inf)
        powers[j] = Power(0.0, 1.0, *limits)
        cells = np.where(np.isin(sample.x[:, j], one.value), np.nan, sample.x[:, j])
        # Errors and slopes are in the column's own units.
        if np.isfinite(limits).sum() == 1 and not (j in with_errors or _has_slopes(cells, sample)):
            powers[j] = _best_power(cells, sample.x[:, others], sample.weights, part, limits)
    return categories, powers


def _has_slopes(cells: np.ndarray, sample: Rows) -> bool:
    """Whether the (n,) cells depend on any covariates, along one line or along lines that cross.

    Their centred ranks, and the sizes of those, are regressed on the covariates and their squares.
    Without dependence, n R^2 is chi-squared.
    """
    if "covariates" not in sample.extras:
        return False
    is_seen = ~np.isnan(cells)
    design = design_of(sample, Basis.of(sample))[is_seen]
    design = np.column_stack([design, design[:, 1:] ** 2])
    _, place, ties = np.unique(cells[is_seen], return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - ties / 2)[place] - len(design) / 2
    targets = np.column_stack([ranks, np.abs(ranks) - np.abs(ranks).mean()])
    coefficients, _, rank, _ = np.linalg.lstsq(design, targets)
    explained = ((design @ coefficients) ** 2).sum(0)
    return bool((explained > chdtri(rank, _BY_CHANCE) * targets.var(0)).any())


def _ranges(rows: Rows, columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each of these columns."""

    def ends() -> list[np.ndarray]:
        cells = (batch.x[:, columns][batch.weight > 0] for batch in rows.batches())
        return [how.reduce(x) for x in cells if len(x) for how in (np.fmin, np.fmax)]

    found = np.array([end for part in rows.everywhere(ends) for end in part])
    return np.fmin.reduce(found), np.fmax.reduce(found)


def _best_power(
    cells: np.ndarray,
    others: np.ndarray,
    weight: np.ndarray,
    part: np.ndarray,
    limits: tuple[float, float],
) -> Power:
    """By the likelihood of a regression on the (n, m) others, in each `part` of the rows.

    The parts share its slopes. Any exponent but 1 must gain ln n.
    """
    is_seen = ~np.isnan(cells)
    cells, weight, part = cells[is_seen], weight[is_seen], part[is_seen]
    low, high = limits
    origin = low if np.isfinite(low) else high
    size = np.bincount(part, weight) + 1e-300

    def centred(values: np.ndarray) -> np.ndarray:
        own = np.where(np.isnan(values), 0, weight)
        means = np.bincount(part, own * np.nan_to_num(values)) / (np.bincount(part, own) + 1e-300)
        return np.nan_to_num(values - means[part])

    root = np.sqrt(weight)
    used = others[is_seen].T if can_regress(len(cells), others.shape[1]) else []
    basis = np.linalg.qr(np.reshape([root * centred(x) for x in used], (-1, len(cells))).T)[0]

    def log_likelihood(exponent: float) -> float:
        power = Power(origin, exponent)
        amounts = power.of(np, cells)
        offsets = root * centred(amounts)
        squares = np.bincount(part, (offsets - basis @ (offsets @ basis)) ** 2)
        # A few rows of the common variance keep a small part's from vanishing.
        variance = (squares + 2 * squares.sum() / size.sum()) / (size + 2) + 1e-300
        price = 0 if exponent == 1 else np.log(size.sum() + 1)
        return weight @ power.log_slope(np, amounts) - size @ np.log(variance) / 2 - price

    exponent = max(_EXPONENTS, key=log_likelihood)
    if exponent == 1:
        return Power(0.0, 1.0, low, high)
    return Power(origin, exponent, low - origin, high - origin)
