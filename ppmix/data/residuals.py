"""The scale of clusters whose rows have covariates or known errors: that of their residuals."""

from dataclasses import replace
from functools import partial

import numpy as np

from ppmix.data.basis import Basis
from ppmix.data.cuts import partition
from ppmix.data.lines import adjusted, best_line_cut, design_of, least_squares
from ppmix.data.rows import Rows

# The precise rows are this share of all, and no fewer than it takes to show a cluster's shape.
_PRECISE_SHARE = 0.02
_PRECISE_ROWS = 20
# EM is slow to widen a component that starts far narrower than the errors.
_LEAST_OF_ERRORS = 0.1
# Each half of a line that was cut lengthwise looks like two lines again, without end.
_PATIENCE = 2
_DECONVOLVING_STEPS = 12
_EXACT = 1e-12  # of a column's variance


def error_variances(rows: Rows) -> np.ndarray:
    """(n, d) of rows in memory; 0 without errors."""
    errors = rows.extras.get("errors")
    if errors is None:
        return np.zeros(rows.x.shape)
    return errors**2 if errors.ndim == 2 else errors.diagonal(axis1=1, axis2=2)


def columns_with_errors(rows: Rows) -> list[int]:
    """Those in which any of these rows has one."""
    if "errors" not in rows.extras:
        return []
    return np.flatnonzero(error_variances(rows).any(0)).tolist()


def _precise_variance(rows: Rows) -> np.ndarray:
    """(d,) the largest error variance among each column's precise cells."""
    level = np.clip(_PRECISE_ROWS / rows.weights.sum(), _PRECISE_SHARE, 0.5)
    weight = rows.weights[:, None] * ~np.isnan(rows.x) + 1e-300
    return np.quantile(error_variances(rows), level, 0, weights=weight, method="inverted_cdf")


def reliable_weights(rows: Rows, spread: np.ndarray) -> np.ndarray:
    """(n,) the rows' weights, less where errors would hide a cluster with this (d,) variance.

    The factor is a row's information on a variance, as a share of a precise row's.
    """
    if "errors" not in rows.extras:
        return rows.weights
    precise = _precise_variance(rows)
    blur = np.maximum(error_variances(rows) - precise, 0) / (spread + precise)
    return rows.weights / (1 + blur.mean(1)) ** 2 + 1e-12 * rows.weights


def uncovered_steps(rows: Rows, steps: np.ndarray) -> np.ndarray:
    """(d,) the part of each column's rounding that its errors do not blur away."""
    if "errors" not in rows.extras:
        return steps
    return np.sqrt(np.maximum(steps**2 - 12 * _precise_variance(rows), 0))


def parts(rows: Rows, basis: Basis | None, spread: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """`partition`, into regressions if there are covariates, and led by the precise rows."""
    weight = reliable_weights(rows, spread)
    if basis is None or not basis.rank:
        return partition(rows.x, weight, rounding)
    joint = np.column_stack([design_of(rows, basis)[:, 1:], rows.x])
    cut = partial(best_line_cut, n_covariates=basis.rank)
    return partition(joint, weight, np.r_[np.zeros(basis.rank), rounding], cut, _PATIENCE)


def determined(rows: Rows, basis: Basis, spread: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The columns that vary, but not about one regression on the covariates."""
    has_rows = (~np.isnan(rows.x)).sum(0) > 2 * (1 + basis.rank)
    narrow = np.flatnonzero(has_rows & (spread < _EXACT * variance))
    left = np.nanvar(adjusted(replace(rows, x=rows.x[:, narrow]), basis), 0) if narrow.size else 0
    return narrow[left < _EXACT * variance[narrow]]


def deconvolved(rows: Rows, design: np.ndarray, start: np.ndarray) -> tuple[np.ndarray, ...]:
    """One regression of each column: its (d, q) coefficients, and its variance before the errors.

    From the (d,) variances `start`, it solves sum w^2 (e^2 - error - variance) = 0, for the
    residuals e and w = 1 / (variance + error).
    """
    errors = error_variances(rows)
    least = _LEAST_OF_ERRORS * _precise_variance(rows)
    counted = rows.weights[:, None] * ~np.isnan(rows.x)
    rows_for_each_spare = 1 / np.maximum(1 - design.shape[1] / (counted.sum(0) + 1e-300), 0.25)
    variance = start
    for _ in range(_DECONVOLVING_STEPS if errors.any() else 1):
        total = np.maximum(variance, 1e-30 * start) + errors
        precision = total.min(0) / total
        coefficients = least_squares(design, rows.x, (counted * precision).T[None])[0]
        squares = np.nan_to_num(rows.x - design @ coefficients.T) ** 2 * rows_for_each_spare
        weight = counted * precision**2
        variance = (weight * (squares - errors)).sum(0) / (weight.sum(0) + 1e-300)
        variance = np.maximum(variance, least)
    return coefficients, variance


def residual_spread(
    rows: Rows, basis: Basis | None, variance: np.ndarray, rounding: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The (d,) variance about a typical part's own line, before the errors; and the `parts`.

    The rows are centred, and `variance` is that of all their true values.
    """
    design = design_of(rows, basis)
    # Of exact lines, float64 resolves no less.
    least = np.maximum(1e-14 * variance, rounding)
    spread = np.maximum(deconvolved(rows, design, variance)[1], least)
    # Which rows are precise enough depends on the answer.
    for _ in range(2 if "errors" in rows.extras else 1):
        label = parts(rows, basis, spread, rounding)
        members = [np.flatnonzero(label == j) for j in range(label.max() + 1)]
        within = [deconvolved(rows.take(own), design[own], spread)[1] for own in members]
        size = np.array([rows.weights[own] @ ~np.isnan(rows.x[own]) + 1e-300 for own in members])
        typical = np.quantile(within, 0.5, axis=0, weights=size, method="inverted_cdf")
        typical = np.where(typical > least, typical, np.average(within, 0, size))
        spread = np.clip(typical, least, np.maximum(variance, least))
    return spread, label
