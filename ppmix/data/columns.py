"""Columns that are constant or a combination of others, which no density can describe."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from ppmix.data.digits import ARITHMETIC, SINGLE, is_single
from ppmix.data.levels import Levels, as_level
from ppmix.data.sources import Source, pieces
from ppmix.data.table import LeftOut, Names, Table, column_name, matched

_BREAK_DF = 30


@dataclass(frozen=True, eq=False)
class Columns:
    """The user's d columns, the ones that are fitted, and how the rest follow from those."""

    names: Names
    kept: np.ndarray  # indices of the fitted columns
    aside: np.ndarray  # indices of the others
    loading: np.ndarray  # (aside, kept)
    intercept: np.ndarray  # (aside,)
    # (aside,) how far rounding takes a row from its combination
    tolerance: np.ndarray | None = None
    levels: Levels = field(default_factory=dict)  # of the text and category columns among the d
    left_out: LeftOut = field(default_factory=dict)  # identifiers, which are not among the d

    @classmethod
    def all(cls, names: Names, d: int) -> "Columns":
        return cls(names, np.arange(d), np.arange(0), np.zeros((0, d)), np.zeros(0), np.zeros(0))

    def __len__(self) -> int:
        return len(self.kept) + len(self.aside)

    def coded_as(self, table: Table) -> "Columns":
        """With the table's levels, and the columns that it left out."""
        return replace(self, levels=dict(table.levels), left_out=dict(table.left_out))

    def read(self, x: Any) -> Table:
        """New rows in these d columns, with the fit's codes. Reading the result changes nothing."""
        values = matched(x, self.names, len(self), self.levels, self.left_out)
        return Table(values, self.names, False, self.levels, self.left_out)

    def code(self, j: int, value: Any) -> float:
        """The number that stands for one value of column j."""
        name = column_name(self.names, j)
        if j not in self.levels:
            if (
                np.ndim(value)
                or np.asarray(value).dtype.kind not in "fiub"
                or not np.isfinite(value)
            ):
                raise ValueError(f"The value for {name} must be one finite number, not {value!r}.")
            return float(value)
        if np.ndim(value) or as_level(value) not in self.levels[j]:
            raise ValueError(
                f"The value for {name} must be one of its levels, {self.levels[j]!r:.200}, "
                f"not {value!r}."
            )
        return float(self.levels[j].index(as_level(value)))

    @property
    def measured(self) -> np.ndarray:
        """The columns of numbers or booleans, which alone have means."""
        return np.delete(np.arange(len(self)), list(self.levels))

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
        wide[..., self.aside] = values @ self.loading.T + (self.intercept if shift else 0)
        return wide

    def widen_covariances(self, covariances: np.ndarray) -> np.ndarray:
        return self.widen(self.widen(covariances, shift=False).mT, shift=False)

    def measured_covariances(self, covariances: np.ndarray) -> np.ndarray:
        """(K, kept, kept) matrices over the `measured` columns."""
        wide = self.widen_covariances(covariances)
        return wide[:, self.measured][..., self.measured] if self.levels else wide

    def given(self, row: np.ndarray) -> "Columns":
        """The columns that are NaN in a row, once the others are known."""
        left = np.isnan(row)
        place = np.cumsum(left) - 1
        kept = left[self.kept]
        aside = left[self.aside]
        intercept = self.intercept + self.loading @ np.nan_to_num(row[self.kept])
        return Columns(
            self.names and tuple(name for name, stays in zip(self.names, left) if stays),
            place[self.kept[kept]],
            place[self.aside[aside]],
            self.loading[aside][:, kept],
            intercept[aside],
            None if self.tolerance is None else self.tolerance[aside],
            levels={int(place[j]): levels for j, levels in self.levels.items() if left[j]},
        )

    def surprise(
        self, x: np.ndarray | Source, means: np.ndarray, widths: np.ndarray
    ) -> np.ndarray | float:
        """(N,) nats that each row loses by breaking a constant or a combination.

        The error beyond rounding is scored as a Student-t on the scale of that rounding, relative
        to its peak: (df + 1) / 2 ln(1 + excess^2 / (df allowed^2)).

        Args:
            x: (N, d) rows, as an array or a `Source`.
            means, widths: (K, kept) of the components.
        """
        if not self.aside.size:
            return 0.0
        centre = means.mean(0)
        reach = np.ptp(means, axis=0) + 4 * widths.max(0)
        parts = [self._surprise(np.asarray(part, float), centre, reach) for _, part in pieces(x)]
        return np.concatenate([np.zeros(0), *parts])

    def _surprise(self, x: np.ndarray, centre: np.ndarray, reach: np.ndarray) -> np.ndarray:
        kept = self.narrow(x)
        aside = x[:, self.aside]
        slopes = np.abs(self.loading).T
        unknown = np.isnan(aside) | np.isnan(kept) @ (slopes > 0)
        kept = np.where(np.isnan(kept), centre, kept)
        error = np.where(unknown, 0, np.abs(aside - self.widen(kept)[:, self.aside]))
        # The loadings are as inexact as the fitted rows, which tells more the further a row is.
        distance = np.abs(kept - centre) @ slopes / np.maximum(reach @ slopes, 1e-300)
        size = np.abs(kept) @ slopes + np.abs(self.intercept)
        relative = np.where(is_single(x).all(1, keepdims=True), SINGLE, ARITHMETIC)
        # A constant 0 has no size to go by.
        allowed = np.where(size > 0, relative * size, ARITHMETIC)
        allowed += (0 if self.tolerance is None else self.tolerance) * np.maximum(distance, 1)
        scale = np.sqrt(_BREAK_DF) * np.maximum(allowed, 1e-150)
        excess = np.maximum(error - allowed, 0)
        return (_BREAK_DF + 1) * np.log(np.hypot(1, excess / scale)).sum(1)

    def notes(self) -> list[str]:
        left_out = [
            f"Left out column {name!r}: nearly every value differs, as names or identifiers do."
            for name in self.left_out.values()
        ]
        return left_out + [
            f"Set aside {column_name(self.names, int(j))}: it is "
            + ("a combination of other columns." if loading.any() else "constant.")
            for j, loading in zip(self.aside, self.loading)
        ]
