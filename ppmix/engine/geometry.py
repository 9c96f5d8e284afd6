"""The structure's part of the data pass: rows to squared distances, and weights to moments.

Every form gives the same answer; they differ in speed and in how many digits they keep.
`xp` is numpy or jax.numpy, and a chunk `x` is (d, rows), less a common origin.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ppmix import blocks
from ppmix.guides.statistics import shift_moments

Moments = tuple[np.ndarray, np.ndarray, np.ndarray]

# Expanded squares lose about this factor of the 16 digits.
_MOST_CANCELLATION = 1e6
_MOST_EXPANDED_COLUMNS = 64


class Measured(NamedTuple):
    """A chunk, seen from each component."""

    distance: Any  # (K, rows)
    basis: Any  # what the moments are sums of: features, or (K, d, rows) offsets
    seen: Any = None  # (rows,) the number of observed cells; None if all are
    log_volume: Any = None  # (K, rows) half the log determinant of the missing cells' covariance
    unknown: Any = None  # that covariance, in the form that `moments` wants


@cache
def _pairs(d: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The two factors of each feature, as indices into [1, x]: first 1, then x, then products."""
    left, right = np.triu_indices(d + 1)
    wanted = (left == 0) | ((left - 1) // size == (right - 1) // size)
    return left[wanted], right[wanted]


@cache
def _entries(d: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each product's flat position in the blocks and its multiplicity; each position's product."""
    left, right = (index[d + 1 :] - 1 for index in _pairs(d, size))
    position = left * size + right % size
    product = np.empty(d * size, int)
    product[position] = product[right * size + left % size] = np.arange(len(left))
    return position, 2.0 - (left == right), product + d + 1


@dataclass(frozen=True)
class Expanded:
    """Distances and moments are one matrix product each, with the features 1, x and x x'."""

    size: int

    def prepare(self, mean: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, ...]:
        position, multiplicity, _ = _entries(mean.shape[1], self.size)
        linear = blocks.apply(precision, mean)
        squares = precision.reshape(len(mean), -1)[:, position] * multiplicity
        return (np.concatenate([np.vecdot(linear, mean)[:, None], -2 * linear, squares], axis=1),)

    def measure(self, xp: Any, terms: tuple[Any, ...], x: Any, holes: Any) -> Measured:
        left, right = _pairs(len(x), self.size)
        x = xp.concatenate([xp.ones_like(x[:1]), x])
        features = x[left] * x[right]
        return Measured(terms[0] @ features, features)

    def moments(self, xp: Any, measured: Measured, pull: Any, mass: Any) -> tuple[Any, ...]:
        return (measured.basis @ pull.T,)

    def collect(self, sums: tuple[np.ndarray, ...], mean: np.ndarray) -> Moments:
        k, d = mean.shape
        total = sums[0].T[:k]
        second = total[:, _entries(d, self.size)[2]].reshape(k, -1, self.size, self.size)
        return total[:, 0], *shift_moments(total[:, 0], total[:, 1 : d + 1], second, mean)


@dataclass(frozen=True)
class Centred:
    """Works on each row's offset from each mean: for many columns, or very distant clusters."""

    size: int

    def prepare(self, mean: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, ...]:
        return mean[:, :, None], precision[:, :, 0] if self.size == 1 else precision[:, 0]

    def measure(self, xp: Any, terms: tuple[Any, ...], x: Any, holes: Any) -> Measured:
        mean, precision = terms
        offset = x - mean
        return Measured((offset * self._times(precision, offset)).sum(1), offset)

    def moments(self, xp: Any, measured: Measured, pull: Any, mass: Any) -> tuple[Any, ...]:
        offset = measured.basis
        weighted = offset * pull[:, None]
        second = (weighted * offset).sum(2) if self.size == 1 else weighted @ offset.mT
        return pull.sum(1), weighted.sum(2), second

    def collect(self, sums: tuple[np.ndarray, ...], mean: np.ndarray) -> Moments:
        pull, first, second = (part[: len(mean)] for part in sums)
        second = second.reshape(len(mean), -1, self.size, self.size)
        return pull, first, (second + second.mT) / 2

    def _times(self, precision: Any, offset: Any) -> Any:
        return precision * offset if self.size == 1 else precision @ offset


@dataclass(frozen=True)
class IncompleteDiagonal(Centred):
    """Independent cells: a missing one drops out, and adds its variance to the moments."""

    def measure(self, xp: Any, terms: tuple[Any, ...], x: Any, holes: Any) -> Measured:
        mean, precision = terms
        missing = xp.isnan(x)
        offset = xp.where(missing, 0, x - mean)
        absent = missing.astype(x.dtype)
        log_volume = xp.log(precision[:, :, 0]) @ absent / -2
        distance = (offset * offset * precision).sum(1)
        return Measured(distance, offset, len(x) - missing.sum(0), log_volume, (absent, precision))

    def moments(self, xp: Any, measured: Measured, pull: Any, mass: Any) -> tuple[Any, ...]:
        total, first, second = super().moments(xp, measured, pull, mass)
        absent, precision = measured.unknown
        return total, first, second + mass @ absent.T / precision[:, :, 0]


@dataclass(frozen=True)
class Incomplete(Centred):
    """Missing cells take their conditional mean, and add their conditional covariance.

    The chunk is G groups of rows that lack the same cells. `holes` is (h, G): the numbers of
    those columns, padded with d. Only h x h matrices are inverted, once for each group.
    """

    def measure(self, xp: Any, terms: tuple[Any, ...], x: Any, holes: Any) -> Measured:
        mean, precision = terms
        k, (d, rows), (h, groups) = len(mean), x.shape, holes.shape
        real, column = holes < d, xp.minimum(holes, d - 1)
        select = (holes[:, :, None] == xp.arange(d)).astype(x.dtype)
        missing = xp.isnan(x)
        offset = xp.where(missing, 0, x - mean)
        force = precision @ offset

        inner = precision[:, column[:, None], column]
        inner = xp.where(real[:, None] & real, inner, xp.eye(h)[:, :, None])
        covariance, log_det = _invert(xp, inner)
        on_holes = force.reshape(k, d, groups, -1)[:, column, xp.arange(groups)] * real[:, :, None]
        guess: Any = -sum(covariance[:, :, j, :, None] * on_holes[:, j, None] for j in range(h))
        distance = (offset * force).sum(1) + (guess * on_holes).sum(1).reshape(k, rows)

        slot = xp.clip(xp.cumsum(missing, axis=0) - 1, 0, h - 1)
        offset = xp.where(missing, guess.reshape(k, h, rows)[:, slot, xp.arange(rows)], offset)
        log_volume = xp.repeat(log_det / -2, rows // groups, axis=1)
        return Measured(distance, offset, d - missing.sum(0), log_volume, (select, covariance))

    def moments(self, xp: Any, measured: Measured, pull: Any, mass: Any) -> tuple[Any, ...]:
        total, first, second = super().moments(xp, measured, pull, mass)
        select, covariance = measured.unknown
        h, groups, d = select.shape
        weighted = covariance * mass.reshape(len(mass), 1, 1, groups, -1).sum(-1)
        half = weighted.transpose(3, 0, 1, 2).reshape(groups, -1, h) @ select.transpose(1, 0, 2)
        half = half.reshape(groups, -1, h, d).transpose(1, 3, 2, 0).reshape(-1, h * groups)
        return total, first, second + (half @ select.reshape(-1, d)).reshape(-1, d, d)


def _invert(xp: Any, matrices: Any) -> tuple[Any, Any]:
    """Inverses and log determinants of (K, h, h, G) positive definite matrices, by sweeps.

    One LAPACK call for each tiny matrix would cost far more than this arithmetic across them all.
    """
    h, log_det = matrices.shape[1], 0.0
    for j in range(h):
        here = (np.arange(h) == j)[:, None]
        pivot, column = matrices[:, j, j], matrices[:, j]
        edge = xp.where(here, -1.0, column) / pivot[:, None]
        inner = matrices - column[:, :, None] * edge[:, None]
        matrices = xp.where(here[:, None], edge[:, None], xp.where(here, edge[:, :, None], inner))
        log_det = log_det + xp.log(pivot)
    return -matrices, log_det


Geometry = Expanded | Centred


def choose(mean: np.ndarray, precision: np.ndarray, incomplete: bool) -> Geometry:
    """The fastest form that keeps enough digits. `mean` is measured from the origin."""
    (k, d), size = mean.shape, precision.shape[-1]
    if incomplete:
        return IncompleteDiagonal(size) if size == 1 else Incomplete(size)
    few_features = size == 1 or d <= min(_MOST_EXPANDED_COLUMNS, 8 * max(k, 2))
    near = np.vecdot(mean * mean, blocks.diagonal(precision)).max() < _MOST_CANCELLATION
    return Expanded(size) if few_features and near else Centred(size)
