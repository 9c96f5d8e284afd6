"""Which repeats of a row are evidence: those that independent draws would give by chance.

Independent rows put a Poisson count in each cell of the grid that they are recorded on, and never
repeat if they are continuous. Counts depart from that in two ways:

- A pile is a row that occurs far more often than chance and the rows near it allow.
- The dispersion, phi = Var(count) / E(count), is above 1 if rows are copied or weighted throughout.
  For continuous rows it is sum(count^2) / sum(count), so count / phi sums to Kish's effective size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import pdtrc

from ppmix.data.grid import Grid
from ppmix.data.redundancy import find_redundant
from ppmix.data.rows import Rows
from ppmix.data.tally import Tally, counts_of, in_buckets, tally
from ppmix.data.ties import CROWDED

_MOST_CELLS_READ = 2**20
_MOST_PROBED = 4096
_FEW = 0.1  # the share of the distinct rows that can be piles
_N_NEAR = 6
_COARSE = 32  # levels of a column that are categories or bins, with any counts
_RATING_LEVELS = 11  # a scale this short need not be smooth
_BYTE_LEVELS = 256
# The rows in a cell of a grid that is too thinly filled to be seen.
_UNSEEN_GRID = 0.3
# The fourth difference, which leaves the noise in a smooth histogram.
_DIFFERENCE = np.array([1.0, -4.0, 6.0, -4.0, 1.0])


class Copies(NamedTuple):
    """What the counts of some rows are worth."""

    rows: Rows  # over the columns that the hashes were taken from
    distinct: Tally
    piles: np.ndarray  # (P,) their hashes, sorted
    levels: np.ndarray  # (P,) the count that each pile is cut to
    dispersion: float  # phi, once the piles are cut
    is_table: bool  # whether the counts can only be frequencies


def find_copies(rows: Rows, nominal: Sequence[int] = ()) -> Copies:
    """Of rows whose weights are whole numbers."""
    distinct, loads = tally(rows)
    heavy = _heavy(rows, distinct, loads)
    in_full = Copies(rows, distinct, distinct.key[:0], np.zeros(0), 1.0, is_table=True)
    if len(distinct.key) == 1 or max(distinct.count.max(), heavy.count.max(initial=0)) == 1:
        return in_full
    probe = rows.take(distinct.first[: max(_MOST_CELLS_READ // rows.n_columns, _MOST_PROBED)])
    # A total would leave every cell beside a row empty.
    if (
        rows.columns is None
        and (columns := find_redundant(rows, probe.x, None, nominal)).aside.size
    ):
        kept = np.flatnonzero(np.isin(columns.kept, nominal)).tolist()
        return find_copies(rows.with_columns(columns), kept)
    grid = Grid.of(Rows(probe.x, distinct.count[: len(probe)]), distinct.is_whole, nominal)
    counts = _Counts(rows, distinct, probe, grid)
    if counts.are_pixels:
        return in_full
    piles, levels = counts.piles(heavy)
    dispersion = counts.dispersion(piles, levels)
    return Copies(rows, distinct, piles, levels, dispersion, grid.is_even)


def kish_ratio(count: np.ndarray) -> float:
    """sum(count^2) / sum(count), without overflow."""
    relative = count / count.max()
    return float(count.max() * (np.square(relative).sum() / relative.sum()))


def _clipped(count: np.ndarray) -> np.ndarray:
    """With the few largest counts at the level of the next."""
    return np.minimum(count, np.quantile(count, 1 - _FEW, method="lower"))


def _heavy(rows: Rows, distinct: Tally, loads: np.ndarray) -> Tally:
    """The rows that could be piles. Of too many to tally, those that overload a bucket."""
    if not distinct.is_whole:
        dispersion = kish_ratio(_clipped(distinct.count))
        mean = loads.mean() / dispersion
        overloaded = loads > dispersion * (mean + 6 * np.sqrt(mean) + 6)
        distinct = in_buckets(rows, overloaded) if overloaded.any() else distinct.take(slice(0))
    return distinct.take(distinct.count > 1)


@dataclass(frozen=True)
class _Counts:
    """The counts of the distinct rows, judged against the grid that they lie on."""

    rows: Rows
    distinct: Tally
    probe: Rows  # the leading distinct rows
    grid: Grid

    @cached_property
    def is_rounded(self) -> bool:
        """Whether most rows have no continuous cell."""
        return bool(np.median(self.grid.n_continuous(self.probe)) == 0)

    @property
    def are_pixels(self) -> bool:
        """Flat areas and compression make 8-bit colours repeat beyond chance, yet all are seen."""
        count = self.distinct.count
        most_levels = self.grid.n_levels.max()
        is_8_bit = self.probe.n_columns in (3, 4) and 200 < most_levels <= _BYTE_LEVELS
        return is_8_bit and count.sum() >= 64 * 64 and np.mean(count == 1) > 0.2

    @cached_property
    def unit(self) -> float:
        """The number of times that the whole table was entered."""
        count = self.distinct.count
        # A few counts can share a factor by chance, and uneven bins by design.
        may_share = len(count) < 20 or (self.probe.n_columns == 1 and not self.grid.is_even)
        if may_share and self.is_rounded:
            return 1.0
        if count.max() > 2**53:  # whole only for lack of digits
            return float(count.min())
        return float(np.gcd.reduce(count.astype(np.int64)))

    @cached_property
    def probed(self) -> Rows:
        """The first rows of the probe: those whose neighbouring cells are counted."""
        return self.probe.take(np.arange(min(len(self.probe), _MOST_PROBED)))

    @cached_property
    def lines(self) -> np.ndarray:
        return self._lines_through(self.probed)

    def _lines_through(self, some: Rows) -> np.ndarray:
        """(n, axes, 5) counts of the cells in line with each row; NaN along a missing cell."""
        keys = self.grid.keys_in_line(some)
        counts = counts_of(keys, self.rows, self.distinct) if keys.size else np.zeros(keys.shape)
        return np.where(np.isnan(some.x[:, self.grid.axes, None]), np.nan, counts / self.unit)

    def piles(self, heavy: Tally) -> tuple[np.ndarray, np.ndarray]:
        """Their hashes, and the count of the rows near each."""
        count = self.distinct.count / self.unit
        no_piles = heavy.key[:0], np.zeros(0)
        # Where no row occurs once, the counts are weights or crowded bins.
        if count.min() > 1 or len(self.probe) <= _N_NEAR + 1:
            return no_piles
        if self.is_rounded:
            if _clipped(count).mean() > CROWDED:
                return no_piles
            alone = count[: len(self.probed)][_beside(self.lines) == 0]
            count = alone if len(alone) >= 10 else np.ones(1)
        # Uneven weights have a long tail: the fence is 3.8 sd up, if their logarithms are normal.
        median, high = np.quantile(count, [0.5, 1 - _FEW], method="lower")
        heavy = heavy.take(heavy.count / self.unit > median * (high / median) ** 3)
        if not len(heavy.key):
            return no_piles
        some = self.rows.take(heavy.first)
        suspect = np.flatnonzero(self._beyond_chance(some, heavy.count / self.unit))
        heavy = heavy.take(suspect)
        near = self._counts_near(some.take(suspect), heavy.key)
        # A whole class or region can have more weight than the rest.
        is_pile = heavy.count >= 2 * near[:, _N_NEAR // 2]
        return heavy.key[is_pile], near[is_pile, _N_NEAR // 2 - 1]

    def _beyond_chance(self, some: Rows, count: np.ndarray) -> np.ndarray:
        """Whether rounding cannot explain each count."""
        n_continuous = self.grid.n_continuous(some)
        expected = np.where(n_continuous == 1, _UNSEEN_GRID, 0.0)
        rounded = np.flatnonzero(n_continuous == 0)
        if rounded.size:
            # A few cells say little about a low density, so the average one is added.
            usual = _clipped(_beside(self.lines)).mean() + 1 / np.sqrt(len(self.probed))
            expected[rounded] = 2 * _beside(self._lines_through(some.take(rounded))) + usual
        unlikely = pdtrc(count - 2, expected) < 1e-3 / len(self.distinct.key)
        n_levels = self.grid.most_levels(some)
        # Zeros of counts, or saturated pixels, can fill a corner bin beside empty ones.
        is_bin = (n_levels <= _COARSE) | ((n_levels <= _BYTE_LEVELS) & self.grid.at_corner(some))
        return unlikely & ~is_bin

    def _counts_near(self, some: Rows, keys: np.ndarray) -> np.ndarray:
        """(n, _N_NEAR) sorted counts of the nearest other rows, within a class where possible."""
        if not len(some):
            return np.zeros((0, _N_NEAR))
        cells = np.ma.masked_invalid(self.probe.x)
        centre = cells.mean(0).filled(0)
        scale = np.abs(cells - centre).mean(0).filled(0)

        def points(rows: Rows) -> np.ndarray:
            x = np.nan_to_num((rows.x - centre) / np.where(scale > 0, scale, 1))
            return x if rows.label is None else np.column_stack([x, 1e3 * rows.label])

        nearest = KDTree(points(self.probe)).query(points(some), _N_NEAR + 1)[1]
        itself_last = np.argsort(self.distinct.key[nearest] == keys[:, None], axis=1, kind="stable")
        others = np.take_along_axis(nearest, itself_last[:, :-1], axis=1)
        return np.sort(self.distinct.count[others], axis=1)

    def dispersion(self, piles: np.ndarray, levels: np.ndarray) -> float:
        """phi, or the unit where the counts do not clearly show more."""
        count = self.distinct.count.copy()
        is_pile = np.isin(self.distinct.key, piles)
        count[is_pile] = levels[np.searchsorted(piles, self.distinct.key[is_pile])]
        count /= self.unit
        if self.is_rounded:
            kept = ~is_pile[: len(self.probed)]
            return self.unit * _grid_dispersion(
                count[: len(kept)][kept], self.lines[kept], self.grid
            )
        n_continuous = self.grid.n_continuous(self.probe)
        continuous = count if n_continuous.all() else count[: len(self.probe)][n_continuous > 0]
        dispersion = kish_ratio(continuous)
        by_chance = 1.01 + _UNSEEN_GRID * np.mean(n_continuous[n_continuous > 0] == 1)
        return self.unit * (dispersion if dispersion > by_chance else 1.0)


def _beside(lines: np.ndarray) -> np.ndarray:
    """(n,) the mean count of the cells next to each row."""
    cells = lines[:, :, [1, 3]]
    return np.nansum(cells, (1, 2)) / np.maximum((~np.isnan(cells)).sum((1, 2)), 1)


def _grid_dispersion(count: np.ndarray, lines: np.ndarray, grid: Grid) -> float:
    """phi from the fourth differences, if there is a sign of weights that no histogram gives.

    With counts c in a line of five cells and D = (1, -4, 6, -4, 1), (D . c)^2 / (D^2 . c) estimates
    phi. `count` is (n,) and `lines` is (n, axes, 5); the axis with the least estimate decides.
    Sharp peaks raise the differences too, so they alone are no such sign.
    """
    if not (lines.size and np.isfinite(lines).any()):
        return 1.0
    squares = (lines @ _DIFFERENCE) ** 2 / np.maximum(lines @ _DIFFERENCE**2, 1)
    weight = np.where(np.isnan(squares), 0, count[:, None] / count.max())
    used = weight.any(0)
    along = np.average(np.nan_to_num(squares[:, used]), 0, weight[:, used])
    dispersion = float(along.min())

    # A row with only empty cells beside it was drawn once, so its count is its weight.
    alone = count[_beside(lines) == 0]
    is_fine = grid.n_levels.max() > _COARSE
    is_sparse = np.mean(lines[:, :, [1, 3]] > 0) < 0.5
    clear = 1.5 if is_fine and is_sparse else 3.0
    enough = len(alone) >= (10 if is_fine else 30) or (is_fine and len(alone) > len(count) / 2)
    if enough and min(kish_ratio(_clipped(alone)), dispersion) > clear:
        return min(dispersion, 10 * kish_ratio(alone))
    # A histogram of over a hundred rows a cell would be smooth, even under weights.
    is_thin = count.mean() < 100 * dispersion
    scales = lines[:, grid.n_levels[grid.axes] > _RATING_LEVELS]
    return max(dispersion, 1.0) if grid.is_even and is_thin and _is_ragged(scales, count) else 1.0


def _is_ragged(lines: np.ndarray, count: np.ndarray) -> bool:
    """Whether most log counts are far noisier than Poisson's. A Gaussian's peak cancels in them."""
    filled = lines[(lines > 0).all(2)]
    if len(filled) < 15:
        return False
    filled = filled[np.argsort(filled.sum(1), kind="stable")]
    squares = (np.log(filled) @ _DIFFERENCE) ** 2 / (1 / filled @ _DIFFERENCE**2)
    low, high = map(np.median, np.array_split(squares, 2))
    # A comb, as from favourite digits, stands out more in full cells, and leaves single rows.
    is_comb = high > 2.5 * low and count.min() < 5
    return bool(np.median(squares) > 2.5 and not is_comb)
