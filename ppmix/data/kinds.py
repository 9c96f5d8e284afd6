"""Which of a table's columns are numbers, categories and counts, and a row's cells of each kind."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ppmix.data.categories import Categories
from ppmix.data.rows import Rows

NUMERIC, CATEGORICAL, COUNT = KINDS = ("numeric", "categorical", "count")


class Power(NamedTuple):
    """The amounts sign(cell - origin) |cell - origin|^exponent, which lie from `low` to `high`.

    Each field is one number, or (m,) for all numeric columns.
    """

    origin: Any = 0.0
    exponent: Any = 1.0
    low: Any = -np.inf
    high: Any = np.inf

    def of(self, xp: ModuleType, cells: Any) -> Any:
        return xp.sign(cells - self.origin) * xp.abs(cells - self.origin) ** self.exponent

    def cells(self, xp: ModuleType, amounts: Any) -> Any:
        """The inverse of `of`."""
        return self.origin + xp.sign(amounts) * xp.abs(amounts) ** (1 / self.exponent)

    def log_slope(self, xp: ModuleType, amounts: Any) -> Any:
        """ln(d amount / d cell) of each amount, or 0 for a missing one."""
        is_bent = ~xp.isnan(amounts) & (self.exponent != 1)
        log_size = xp.log(xp.abs(xp.where(is_bent, amounts, 1)))
        return xp.where(is_bent, xp.log(self.exponent) + (1 - 1 / self.exponent) * log_size, 0)

    def folded(self, xp: ModuleType, amounts: Any) -> Any:
        """With the amounts that lie beyond a limit mirrored in it."""
        mirrored = xp.where(amounts < self.low, 2 * self.low - amounts, amounts)
        mirrored = xp.where(amounts > self.high, 2 * self.high - amounts, mirrored)
        return xp.clip(mirrored, self.low, self.high)


class Kinds(NamedTuple):
    """Of the d fitted columns. `xp` is numpy or jax.numpy.

    A numeric column with spikes is a hurdle. Whether a cell is at a spike is a category, and the
    amount is missing there. Beyond a limit such as 0, the amount is a `Power` of the distance.
    """

    numeric: np.ndarray  # (m,) columns
    counts: np.ndarray  # (c,) columns
    categories: Categories | None
    spikes: np.ndarray  # (m, s) each numeric column's, padded with NaN
    power: Power
    source: np.ndarray  # (d,) each column's place among the numeric, the counts and `shown_by`
    axes: np.ndarray | None = None  # (F, a) the levels' coordinates; see `correspondence`

    @classmethod
    def of(
        cls, numeric: np.ndarray, counts: np.ndarray, categories: Categories | None, power: Power
    ) -> "Kinds":
        each = [] if categories is None else categories.each()
        hurdles = {one.column[0]: one.value[:-1] for _, one in each if one.is_spikes}
        spikes = np.full((len(numeric), max(map(len, hurdles.values()), default=0)), np.nan)
        for column, values in hurdles.items():
            spikes[numeric == column, : len(values)] = values
        shown_by = numeric[:0] if categories is None else categories.shown_by
        source = np.unique(np.concatenate([numeric, counts, shown_by]), return_index=True)[1]
        return cls(numeric, counts, categories, spikes, power, source)

    @property
    def n_columns(self) -> int:
        return len(self.source)

    @property
    def n_coordinates(self) -> int:
        """How many the search has for the counts and the levels."""
        return len(self.counts) + (0 if self.axes is None else self.axes.shape[1])

    @property
    def names(self) -> list[str]:
        """(d,) the kind of each column, as `kinds=` has it."""
        sizes = [len(self.numeric), len(self.counts), self.n_columns]
        return np.repeat([NUMERIC, COUNT, CATEGORICAL], sizes)[self.source].tolist()

    def unspiked(self, x: np.ndarray) -> np.ndarray:
        """A copy of (n, d) rows, with NaN at the spikes."""
        cells = x.copy()
        cells[:, self.numeric] = self.amounts(np, x)
        return cells

    def in_cells(self, steps: np.ndarray, row: np.ndarray) -> np.ndarray:
        """(d,) small steps of the amounts, as those of the cells near a (d,) row."""
        log_slope = self.power.log_slope(np, self.power.of(np, row[self.numeric]))
        return steps * np.exp(-np.bincount(self.numeric, log_slope, self.n_columns))

    def widened(self, values: np.ndarray | None) -> np.ndarray | None:
        """(m,) values of the numeric columns as (d,), with 0 in the others. None stays None."""
        return None if values is None else np.bincount(self.numeric, values, self.n_columns)

    def amounts(self, xp: ModuleType, x: Any) -> Any:
        """(n, m) the amounts of (n, d) rows, with NaN at the spikes."""
        cells = x[:, self.numeric]
        if not self.spikes.shape[1]:
            return cells
        is_spike = (cells[:, :, None] == self.spikes).any(2)
        return xp.where(is_spike, np.nan, self.power.of(xp, cells))

    def log_slope(self, xp: ModuleType, amounts: Any) -> Any:
        """(n,) what a row's log density has more than that of its (n, m) amounts."""
        return self.power.log_slope(xp, amounts).sum(1) if self.spikes.shape[1] else 0.0

    def errors(self, errors: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """Those of the (n, m) amounts, from (n, d) or (n, d, d) errors."""
        is_seen = ~np.isnan(amounts)
        if errors.ndim == 2:
            return errors[:, self.numeric] * is_seen
        return errors[:, self.numeric][..., self.numeric] * is_seen[:, None] * is_seen[..., None]

    def numeric_rows(self, rows: Rows) -> Rows:
        """The rows' amounts, with their weights, labels and extras."""
        return _Amounts(rows.x, rows.weight, rows.label, rows.columns, rows.extras, kinds=self)

    def take_amounts(self, rows: Rows) -> Rows:
        """The same, in memory."""
        return self.numeric_rows(rows).take(slice(None))

    def folded(self, xp: ModuleType, amounts: Any) -> Any:
        """(n, m) drawn amounts, on the right side of their limits."""
        return self.power.folded(xp, amounts)

    def joined(self, xp: ModuleType, amounts: Any, counts: Any, levels: Any) -> Any:
        """(n, d) rows from their (n, m) amounts, (n, c) counts and (n, C) levels."""
        if self.categories is None:
            return xp.concatenate([amounts, counts], axis=1)[:, self.source]
        shown = self.categories.cells(xp, levels)
        if self.spikes.shape[1]:
            is_same = self.numeric[:, None] == self.categories.shown_by
            spike = xp.where(is_same.any(1), shown[:, is_same.argmax(1)], np.nan)
            amounts = xp.where(xp.isnan(spike), self.power.cells(xp, amounts), spike)
        return xp.concatenate([amounts, counts, shown], axis=1)[:, self.source]


@dataclass(frozen=True, eq=False)
class _Amounts(Rows):
    """Rows that are read as their numeric cells."""

    kinds: Kinds = field(kw_only=True)

    @property
    def n_columns(self) -> int:
        return len(self.kinds.numeric)

    def _cells(self, x: np.ndarray) -> np.ndarray:
        return self.kinds.amounts(np, super()._cells(x))

    def extras_of(self, index: np.ndarray | slice) -> dict[str, np.ndarray]:
        extras = super().extras_of(index)
        if (errors := extras.get("errors")) is not None:
            # Only a spike needs the cells, which a stream would have to read again.
            has_spikes = self.kinds.spikes.size and not self.streamed
            cells = self._cells(self.x[index]) if has_spikes else np.zeros((1, self.n_columns))
            extras["errors"] = self.kinds.errors(errors, cells)
        return extras
