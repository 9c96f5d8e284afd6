"""The cells that rounded or binned rows lie in, and which cells are next to which."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppmix.data.census import row_hashes
from ppmix.data.rows import Rows
from ppmix.data.shapes import MOST_RATINGS, spikes
from ppmix.data.tally import place_in
from ppmix.data.ties import are_bins, are_draws, lattice_step, levels, rounding_steps

_MOST_AXES = 16
_REACH = np.arange(-2, 3)
_NO_ROW = np.uint64(2**64 - 1)


class Grid(NamedTuple):
    """Each column's levels. A continuous column has none."""

    values: list[np.ndarray]  # of the levels that occur, sorted
    positions: list[np.ndarray]  # of those among the column's possible levels
    n_levels: np.ndarray  # (d,) the possible ones; infinite for a continuous column
    is_even: bool  # whether every column has one step between its levels
    spikes: dict[int, np.ndarray]  # by column, values that are a level of their own

    @classmethod
    def of(cls, distinct: Rows, is_whole: bool, nominal: Sequence[int] = ()) -> "Grid":
        """From distinct rows. Only if they are the whole is a level that they skip known empty.

        No level of a `nominal` column is next to another, so it counts as having one.
        """
        values = [levels(column)[0] for column in distinct.x.T]
        steps = list(map(lattice_step, values))
        positions = [_positions(v, step if is_whole else 0) for v, step in zip(values, steps)]
        is_rounded = rounding_steps(distinct) > 0
        # In a lone column, any rows with large counts pass for uneven levels.
        if len(values) == 1 and not steps[0] and are_draws(values[0]):
            is_rounded[0] = False
        n_levels = [
            places.max() + 1 if rounded or len(places) == 1 else np.inf
            for places, rounded in zip(positions, is_rounded)
        ]
        is_even = all(step or len(v) < 2 for step, v in zip(steps, values))
        counted = np.array(n_levels, float)
        counted[list(nominal)] = 1
        many = np.flatnonzero(counted > MOST_RATINGS).tolist()
        found = {j: spikes(distinct.x[:, j], distinct.weights) for j in many}
        return cls(values, positions, counted, is_even, {j: v for j, v in found.items() if v.size})

    @property
    def axes(self) -> np.ndarray:
        """The columns to look along: the rounded ones with the most levels."""
        rounded = np.flatnonzero(np.isfinite(self.n_levels) & (self.n_levels > 1))
        return rounded[np.argsort(-self.n_levels[rounded], kind="stable")[:_MOST_AXES]]

    def n_continuous(self, rows: Rows) -> np.ndarray:
        """(n,) how many continuous cells each row has."""
        return self._has_amount(rows)[:, np.isinf(self.n_levels)].sum(1)

    def most_levels(self, rows: Rows) -> np.ndarray:
        """(n,) of any column in which each row has a value."""
        return np.where(self._has_amount(rows), self.n_levels, 0).max(1)

    def _has_amount(self, rows: Rows) -> np.ndarray:
        """(n, d) whether each cell is neither missing nor at a spike."""
        has_amount = ~np.isnan(rows.x)
        for j, values in self.spikes.items():
            has_amount[:, j] &= ~np.isin(rows.x[:, j], values)
        return has_amount

    def at_corner(self, rows: Rows) -> np.ndarray:
        """(n,) whether each row is at the lowest or the highest level of every column."""
        low = [values.min(initial=np.inf) for values in self.values]
        high = [values.max(initial=-np.inf) for values in self.values]
        return ~((rows.x > low) & (rows.x < high)).any(1)

    def keys_in_line(self, rows: Rows) -> np.ndarray:
        """(n, axes, 5) hashes of each row moved by -2 to 2 cells, where there is such a level."""
        keys = np.zeros((len(rows), len(self.axes), len(_REACH)), np.uint64)
        for axis, j in enumerate(self.axes):
            values = self.values[j]
            positions = self.positions[j]
            moved = rows.x.copy()
            position = positions[place_in(values, rows.x[:, j])]
            for place, offset in enumerate(_REACH):
                level = place_in(positions, position + offset)
                moved[:, j] = values[level]
                exists = positions[level] == position + offset
                hashed = row_hashes(moved, rows.label, rows.extras)
                keys[:, axis, place] = np.where(exists, hashed, _NO_ROW)
        return keys


def _positions(values: np.ndarray, step: float) -> np.ndarray:
    """With room for the levels of a lattice that no row has. Uneven bins follow each other."""
    gaps = np.diff(values)
    if not step or (np.median(gaps) > 1.5 * step and are_bins(values)):
        return np.arange(max(len(values), 1))
    return np.r_[0, np.cumsum(np.maximum(np.round(gaps / step), 1))]
