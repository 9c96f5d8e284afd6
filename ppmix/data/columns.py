"""Columns that are constant or a combination of others, which no density can describe."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial, reduce
from numbers import Integral

import numpy as np

from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.data.table import column_name

# A residual this small beside the spread within clusters is rounding, even that of float32.
_RESIDUAL = 1e-4


@dataclass(frozen=True, eq=False)
class Columns:
    """The user's d columns, the ones that are fitted, and how the rest follow from those."""

    names: tuple[Hashable, ...] | None
    kept: np.ndarray  # indices of the fitted columns
    aside: np.ndarray  # indices of the others
    loading: np.ndarray  # (aside, kept)
    intercept: np.ndarray  # (aside,)

    @classmethod
    def all(cls, names: tuple[Hashable, ...] | None, d: int) -> "Columns":
        return cls(names, np.arange(d), np.arange(0), np.zeros((0, d)), np.zeros(0))

    def __len__(self) -> int:
        return len(self.kept) + len(self.aside)

    def labels(self) -> tuple[Hashable, ...]:
        """The names, or the indices where there are none."""
        return self.names or tuple(range(len(self)))

    def index(self, column: Hashable) -> int:
        """The position of a column given by name, or by position unless numbers are names."""
        is_numbered = any(isinstance(name, Integral) for name in self.labels())
        for choices in (self.labels(), () if is_numbered else range(len(self))):
            if column in choices:
                return choices.index(column)  # type: ignore[arg-type]
        raise ValueError(f"There is no column {column!r}; the columns are {list(self.labels())}.")

    def narrow(self, x: np.ndarray) -> np.ndarray:
        """The fitted columns of (n, d) rows. Missing cells that the others fix are filled in."""
        kept = np.asarray(x[:, self.kept], dtype=float)
        if not (self.loading.any() and np.isnan(kept).any()):
            return kept
        for total, loading, intercept in zip(x[:, self.aside].T, self.loading, self.intercept):
            unknown = np.isnan(kept) & (loading != 0)
            rows, column = np.nonzero(unknown & (unknown.sum(1, keepdims=True) == 1))
            rest = total[rows] - intercept - np.nan_to_num(kept[rows]) @ loading
            kept[rows, column] = rest / loading[column]
        return kept

    def widen(self, values: np.ndarray, *, shift: bool = True) -> np.ndarray:
        """(..., kept) points in all d columns. Differences of points take `shift=False`."""
        if not self.aside.size:
            return values
        wide = np.empty((*values.shape[:-1], len(self)))
        wide[..., self.kept] = values
        wide[..., self.aside] = values @ self.loading.T + shift * self.intercept
        return wide

    def widen_covariances(self, covariances: np.ndarray) -> np.ndarray:
        return self.widen(self.widen(covariances, shift=False).mT, shift=False)

    def given(self, row: np.ndarray) -> "Columns":
        """The columns that are NaN in a row, once the others are known."""
        left = np.isnan(row)
        place = np.cumsum(left) - 1
        kept, aside = left[self.kept], left[self.aside]
        intercept = self.intercept + self.loading @ np.nan_to_num(row[self.kept])
        return Columns(
            self.names and tuple(name for name, stays in zip(self.names, left) if stays),
            place[self.kept[kept]],
            place[self.aside[aside]],
            self.loading[aside][:, kept],
            intercept[aside],
        )

    def notes(self) -> list[str]:
        return [
            f"Set aside {column_name(self.names, int(j))}: it is "
            + ("a combination of other columns." if loading.any() else "constant.")
            for j, loading in zip(self.aside, self.loading)
        ]


def find_redundant(
    rows: Rows, sample: Rows, summary: Summary, names: tuple[Hashable, ...] | None
) -> Columns:
    """Keep each column that varies and is no combination of earlier ones."""
    d = rows.n_columns
    varying = np.flatnonzero(summary.high > summary.low)
    if not varying.size:
        return Columns.all(names, d)
    loading, intercept = np.zeros((d, d)), summary.low.copy()
    complete = sample.x[~np.isnan(sample.x[:, varying]).any(1)]
    dependent = np.arange(0)
    # Fewer rows than this are close to dependent whatever they hold.
    if len(complete) > 2 * len(varying) + 5:
        dependent = _regress(complete, varying, np.sqrt(summary.spread), loading, intercept)
        check = partial(_confirmed, rows, dependent, loading, intercept, np.sqrt(summary.spread))
        dependent = reduce(np.intersect1d, rows.everywhere(check))
    kept = np.setdiff1d(varying, dependent)
    aside = np.setdiff1d(np.arange(d), kept)
    return Columns(names, kept, aside, loading[np.ix_(aside, kept)], intercept[aside])


def _regress(
    x: np.ndarray,
    varying: np.ndarray,
    scale: np.ndarray,
    loading: np.ndarray,
    intercept: np.ndarray,
) -> np.ndarray:
    """Find the columns that earlier ones explain in `x`; fill in their loading and intercept."""
    mean = x.mean(0)
    scaled = (x - mean) / scale
    residual = np.abs(np.diagonal(np.linalg.qr(scaled[:, varying], mode="r"))) / np.sqrt(len(x))
    dependent = varying[(residual < _RESIDUAL) & (np.ptp(x[:, varying], axis=0) > 0)]
    free = np.setdiff1d(varying, dependent)
    slopes = np.linalg.lstsq(scaled[:, free], scaled[:, dependent])[0].T
    slopes[np.abs(slopes) < 1e-7] = 0
    loading[np.ix_(dependent, free)] = slopes * scale[dependent, None] / scale[free]
    intercept[dependent] = mean[dependent] - loading[dependent] @ np.nan_to_num(mean)
    return dependent


def _confirmed(
    rows: Rows, dependent: np.ndarray, loading: np.ndarray, intercept: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Those of the dependent columns that no row outside the sample contradicts."""
    for batch in rows.batches() if dependent.size else ():
        x = batch.x[batch.weight > 0]
        unknown = np.isnan(x) @ (loading[dependent] != 0).T
        error = x[:, dependent] - np.nan_to_num(x) @ loading[dependent].T - intercept[dependent]
        wrong = (np.abs(error) > 20 * _RESIDUAL * scale[dependent]) & ~unknown
        dependent = dependent[~wrong.any(0)]
    return dependent
