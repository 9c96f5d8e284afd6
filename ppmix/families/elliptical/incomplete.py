"""The forms of the data pass for rows with missing cells.

A missing cell takes its conditional mean, and adds its conditional covariance to the moments. With
o the observed cells, m the missing ones, e the offset from a mean and T the precision:

    E e_m = -T_mm^-1 T_mo e_o        Cov e_m = T_mm^-1        T_oo - T_om T_mm^-1 T_mo

The last is the precision of the observed cells alone.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppmix._util.small_matrices import repeat, sweep
from ppmix.families.elliptical.geometry import Cells, Centred, Geometry, Measured, Wide
from ppmix.families.records import Array, Holes, Namespace


@dataclass(frozen=True)
class IncompleteDiagonal(Centred):
    """Independent cells: a missing one drops out."""

    def measure(self, xp: Namespace, terms: tuple[Array, ...], cells: Cells) -> Measured:
        mean, precision = terms
        offset = xp.where(cells.missing, 0, cells.x - mean)
        absent = cells.missing.astype(offset.dtype)
        log_volume = xp.log(precision[:, :, 0]) @ absent / -2
        distance = (offset * offset * precision).sum(1)
        return Measured(distance, offset, cells.n_observed, log_volume, (absent, precision))

    def moments(
        self, xp: Namespace, measured: Measured, pull: Array, mass: Array
    ) -> tuple[Array, ...]:
        total, first, second = super().moments(xp, measured, pull, mass)
        absent, precision = measured.unknown
        return total, first, second + mass @ absent.T / precision[:, :, 0]


class Pattern(NamedTuple):
    """What (K, d, d) precisions make of one set of missing cells."""

    marginal: Array  # (K, d, d) the observed cells' precision, with 0 elsewhere
    completion: Array  # (K, d, d) maps an offset with 0 in the missing cells to its expected value
    covariance: Array  # (K, d, d) of the missing cells, with 0 elsewhere
    seen: Array  # these two are as in `Measured`
    log_volume: Array

    @classmethod
    def of(cls, xp: Namespace, precision: Array, holes: Array) -> "Pattern":
        """`holes` is (d,), the missing columns padded with d."""
        d = precision.shape[-1]
        n_holes = (holes < d).sum()
        is_hole = (holes[:, None] == xp.arange(d)).any(0)
        swept, log_det = sweep(xp, precision.transpose(1, 2, 0), holes, n_holes)
        swept = swept.transpose(2, 0, 1)
        marginal = xp.where(is_hole[:, None] | is_hole, 0, swept)
        completion = xp.where(is_hole, 0, xp.where(is_hole[:, None], -swept, xp.eye(d)))
        covariance = xp.where(is_hole[:, None] & is_hole, -swept, 0)
        return cls(marginal, completion, covariance, (d - n_holes)[None], log_det[:, None] / -2)


@dataclass(frozen=True)
class OnePattern(Centred):
    """All rows of the chunk lack the same cells: `holes` is (d,), those columns padded with d.

    The rows take a form for complete ones, under the marginal precision of the cells they have.
    Their moments are then completed once for the whole chunk.
    """

    inner: Geometry

    def measure(self, xp: Namespace, terms: tuple[Array, ...], cells: Cells) -> Measured:
        mean, precision = terms[0][:, :, 0], terms[1]
        pattern = Pattern.of(xp, precision, cells.holes)
        inner_terms = self.inner.prepare(xp, mean, pattern.marginal[:, None])
        return self.inner.measure(xp, inner_terms, cells.zero_filled)._replace(
            seen=pattern.seen,
            log_volume=pattern.log_volume,
            unknown=(mean, pattern.completion, pattern.covariance),
        )

    def moments(
        self, xp: Namespace, measured: Measured, pull: Array, mass: Array
    ) -> tuple[Array, ...]:
        mean, completion, covariance = measured.unknown
        total, first, second = self.inner.collect(
            self.inner.moments(xp, measured, pull, mass), mean
        )
        second = completion @ second[:, 0] @ completion.mT
        total_mass = total if mass is pull else mass.sum(1)
        return (
            total,
            (completion * first[:, None]).sum(2),
            second + total_mass[:, None, None] * covariance,
        )

    def offsets(self, measured: Measured, cells: Cells) -> Array:
        mean, completion, _ = measured.unknown
        return completion @ (cells.zero_filled.x - mean[:, :, None])

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        """None that counts: the chunk shares one sweep of the matrices, so it is never split."""
        return 0


@dataclass(frozen=True)
class OnePatternOfOffsets(Centred):
    """As `OnePattern`, where each row has means of its own, so that each offset is completed."""

    def measure(self, xp: Namespace, terms: tuple[Array, ...], cells: Cells) -> Measured:
        mean, precision = terms
        pattern = Pattern.of(xp, precision, cells.holes)
        offset = pattern.completion @ xp.where(cells.missing, 0, cells.x - mean)
        distance = (offset * (pattern.marginal @ offset)).sum(1)
        return Measured(distance, offset, pattern.seen, pattern.log_volume, pattern.covariance)

    def moments(
        self, xp: Namespace, measured: Measured, pull: Array, mass: Array
    ) -> tuple[Array, ...]:
        total, first, second = super().moments(xp, measured, pull, mass)
        return total, first, second + mass.sum(1)[:, None, None] * measured.unknown

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return 0


@dataclass(frozen=True)
class ManyPatterns(Centred):
    """Each row lacks cells of its own: `holes` is (rows, h), those columns padded with d.

    Only h x h matrices are inverted. They keep K as their last axis, so that fetching the entries
    and adding them back each move K adjacent numbers.
    """

    def prepare(self, xp: Namespace, mean: Array, precision: Array) -> tuple[Array, ...]:
        # Two more entries, 0 and 1, make an identity matrix of the padding.
        entries = np.r_[
            precision.reshape(len(mean), -1).T, np.arange(2.0).repeat(len(mean)).reshape(2, -1)
        ]
        return *super().prepare(xp, mean, precision), entries

    def measure(self, xp: Namespace, terms: tuple[Array, ...], cells: Cells) -> Measured:
        mean, precision, entries = terms
        k, d = len(mean), self.size
        holes = cells.holes.T
        h, rows = holes.shape
        real = holes < d  # not padding
        each = xp.arange(rows)
        most = real.any(1).sum()  # holes in one row
        offset = xp.where(cells.missing, 0, cells.x - mean)
        weighted = precision @ offset

        # T_mm and (T e)_m for each row, and from them E e_m.
        padding = d * d + xp.eye(h, dtype=holes.dtype)[:, :, None]
        entry = xp.where(real[:, None] & real, holes[:, None] * d + holes, padding)
        inner = _fetch(xp, entries, entry).reshape(h, h, -1)
        swept, log_det = sweep(xp, inner, xp.arange(h), most)
        on_holes = weighted.transpose(1, 2, 0).reshape(-1, k)
        on_holes = _fetch(xp, on_holes, xp.minimum(holes, d - 1) * rows + each) * real[:, :, None]
        on_holes = on_holes.reshape(h, -1)
        imputed = repeat(xp, most, lambda j, g: g + swept[j] * on_holes[j], xp.zeros_like(on_holes))
        distance = (offset * weighted).sum(1) + (imputed * on_holes).sum(0).reshape(rows, k).T

        # Back from the list of holes to the columns.
        slot = xp.minimum((holes[:, None] < xp.arange(d)[:, None]).sum(0), h - 1)
        imputed = _fetch(xp, imputed.reshape(-1, k), slot * rows + each).transpose(2, 0, 1)
        offset = xp.where(cells.missing, imputed, offset)
        log_volume = log_det.reshape(rows, k).T / -2
        return Measured(distance, offset, d - real.sum(0), log_volume, (entry, swept))

    def moments(
        self, xp: Namespace, measured: Measured, pull: Array, mass: Array
    ) -> tuple[Array, ...]:
        total, first, second = super().moments(xp, measured, pull, mass)
        entry, swept = measured.unknown
        d = self.size
        # The matrices are symmetric, so the entries above the diagonal stand for those below.
        upper = np.triu_indices(len(entry))
        weighted = (swept[upper] * mass.T.ravel()).reshape(-1, len(mass))
        half = _add_at(xp, d * d + 2, entry[upper].ravel(), weighted)[:-2].T.reshape(-1, d, d)
        return total, first, second - half * (2 - xp.eye(d))

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return k * (d + n_holes**2)


def choose(complete: Geometry, holes: Holes) -> Geometry:
    """The form for rows with such holes, beside the one for complete rows."""
    size = complete.size
    if holes is Holes.ONE_PATTERN:
        # A marginal precision is singular, and `Wide` needs a root.
        return OnePattern(size, Centred(size) if isinstance(complete, Wide) else complete)
    return IncompleteDiagonal(1) if size == 1 else ManyPatterns(size)


def _fetch(xp: Namespace, table: Array, index: Array) -> Array:
    return xp.take(table, index, axis=0, mode="clip")


def _add_at(xp: Namespace, length: int, index: Array, rows: Array) -> Array:
    """(length, K) sums of the rows that have each index."""
    k = rows.shape[1]
    if xp is not np:
        return xp.zeros((length, k)).at[index].add(rows, mode="promise_in_bounds")
    flat = (index[:, None] * k + np.arange(k)).ravel()
    return np.bincount(flat, rows.ravel(), length * k).reshape(length, k)
