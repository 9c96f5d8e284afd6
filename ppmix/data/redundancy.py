"""Find the columns that are constant, or that earlier ones explain to their last digits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import qr_delete, solve_triangular

from ppmix.data.columns import Columns
from ppmix.data.digits import Digits
from ppmix.data.rows import Rows
from ppmix.data.table import Names

# Shares of a column's sd. A larger residual is data, however few digits the type has.
_SUSPECT = 1e-2
# Printed digits excuse no more than this; coarser steps are fitted as rounding.
_FINELY_PRINTED = 1e-4
# The covariance matrix of anything thinner is singular in float64.
_THINNEST = 1e-7
# Regressing each column on the others takes d x d numbers and d^3 operations.
_MOST_REGRESSED = 1024


@dataclass(frozen=True)
class _Rounding:
    """What rounding can do to each of the d columns."""

    digits: Digits
    typical: np.ndarray  # (d,) the mean size of a cell, whose error reaches the intercept
    sd: np.ndarray  # (d,)

    def allowed(self, x: np.ndarray, target: np.ndarray, loading: np.ndarray) -> np.ndarray:
        """(n, m) errors in the `target` columns, as combinations with (m, d) loadings."""
        terms = np.abs(loading)
        terms[np.arange(len(target)), target] = 1
        used = terms.any(0)
        x = x[:, used]
        terms = terms[:, used]
        digits = Digits(*(p[used] for p in self.digits))
        stored = (digits.relative * (np.abs(x) + self.typical[used])) @ terms.T
        # The loadings take up some of the error, and pass it on to other rows.
        printed = digits.printing_error(x)
        printed = (printed + digits.printing_error(self.typical[used]) / 2) @ terms.T
        sd = self.sd[target]
        return stored + np.minimum(printed, 4 * _FINELY_PRINTED * sd) + _THINNEST * sd


def can_regress(n: int, d: int) -> bool:
    """Whether to regress d columns on each other. In few rows, any columns look dependent."""
    return n > 2 * d + 5 and d <= _MOST_REGRESSED


def find_redundant(
    rows: Rows, sample: np.ndarray, names: Names, nominal: Sequence[int] = ()
) -> Columns:
    """Keep each column that varies and is no combination of earlier ones.

    The (n, d) distinct rows of `sample` suggest which to set aside, and all rows must bear it out.
    The `nominal` columns hold codes, which enter no combination.
    """
    d = rows.n_columns
    low, high = np.fmin.reduce(sample), np.fmax.reduce(sample)
    varying = np.flatnonzero((high > low) & ~np.isin(np.arange(d), nominal))
    constant = np.flatnonzero(high == low)
    complete = np.nan_to_num(sample[~np.isnan(sample[:, varying]).any(1)])
    slopes: dict[int, np.ndarray] = {}
    intercept = low.copy()
    rounding = None
    if varying.size > 1 and can_regress(len(complete), len(varying)):
        rounding = _regress(complete, varying, slopes, intercept)
    aside = np.union1d(constant, np.array(list(slopes), int))
    if not aside.size:
        return Columns.all(names, d)
    loading = np.zeros((len(aside), d))
    for j, row in slopes.items():
        loading[aside == j] = row
    check = partial(_largest_errors, rows, aside, loading, intercept[aside], rounding)
    error = np.max(rows.everywhere(check), axis=0)
    holds = np.isfinite(error)
    aside = aside[holds]
    kept = np.setdiff1d(np.arange(d), aside)
    if not kept.size:
        return Columns.all(names, d)
    # New rows may be rounded a little more unluckily than any so far.
    return Columns(
        names, kept, aside, loading[np.ix_(holds, kept)], intercept[aside], 3 * error[holds]
    )


def _regress(
    x: np.ndarray, varying: np.ndarray, loading: dict[int, np.ndarray], intercept: np.ndarray
) -> _Rounding | None:
    """Fill in the (d,) loading and the intercept of each column that earlier ones explain.

    With the standardised (n, d) rows factored as sqrt(n) Q R, column j has the residual sd |R_jj|,
    and the slopes R[:j, :j]^-1 R[:j, j] on the columns before it.
    """
    mean = x.mean(0)
    sd = x.std(0)
    free = varying[np.ptp(x[:, varying], axis=0) > 0]
    scaled = (x - mean) / np.where(sd > 0, sd, 1)
    r = np.linalg.qr(scaled[:, free], mode="r") / np.sqrt(len(x))
    suspects = free[np.abs(r.diagonal()) < _SUSPECT]
    if not suspects.size:
        return None
    rounding = _Rounding(Digits.of(x), np.abs(x).mean(0), sd)
    for j in suspects:
        place = int(np.searchsorted(free, j))
        target = np.array([j])
        earlier = free[:place]
        row = np.zeros((1, len(sd)))
        slopes = solve_triangular(r[:place, :place], r[:place, place])
        row[0, earlier] = slopes * sd[j] / sd[earlier]
        allowed = rounding.allowed(rounding.typical[None], target, row).item() / sd[j]
        if abs(r[place, place]) > 3 * allowed:
            continue
        # A slope that rounding could have made must be 0, or its missing cells would hide the rest.
        noise = max(5 * abs(r[place, place]) / np.sqrt(len(x)), 1e-12)
        errors = noise * np.linalg.norm(solve_triangular(r[:place, :place], np.eye(place)), axis=1)
        terms = earlier[np.abs(slopes) > 2 * errors]
        row[:] = 0
        row[0, terms] = np.linalg.lstsq(scaled[:, terms], scaled[:, j])[0] * sd[j] / sd[terms]
        offset = mean[j] - row[0] @ mean
        if (np.abs(x[:, [j]] - x @ row.T - offset) <= rounding.allowed(x, target, row)).all():
            loading[int(j)] = row
            intercept[j] = offset
            r = qr_delete(np.eye(len(r)), r, place, which="col")[1][:-1]
            free = np.delete(free, place)
    return rounding


def _largest_errors(
    rows: Rows,
    aside: np.ndarray,
    loading: np.ndarray,
    intercept: np.ndarray,
    rounding: _Rounding | None,
) -> np.ndarray:
    """(aside,) over this process's rows; infinite where one is more than rounding."""
    largest = np.zeros(len(aside))
    is_combination = loading.any(1)
    for batch in rows.batches():
        x = batch.x if batch.weight.all() else batch.x[batch.weight > 0]
        error = x[:, aside] - intercept
        if is_combination.any():
            error -= np.nan_to_num(x) @ loading.T
            error[np.isnan(x) @ (loading != 0).T] = 0
        error = np.abs(np.nan_to_num(error))
        wrong = error > 0
        if rounding is not None:
            # Few rows are far enough out to need a closer look.
            doubtful = (error > _THINNEST * rounding.sd[aside]).any(1)
            wrong[:, is_combination] = False
            allowed = rounding.allowed(np.nan_to_num(x[doubtful]), aside, loading)
            wrong[doubtful] |= error[doubtful] > allowed
        largest = np.maximum(largest, np.where(wrong, np.inf, error).max(0, initial=0))
    return largest
