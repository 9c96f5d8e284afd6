"""The structure's part of the data pass: rows to squared distances, and weights to moments.

Every form gives the same answer; they differ in speed and in how many digits they keep.
`xp` is numpy or its like for JAX. `incomplete` has the forms for missing cells.

A form has four steps. With e a row's offset from a mean, w its weight and z its latent scale:

    prepare   the (K, d) means and (K, B, b, b) precisions T, as the arrays that `measure` takes
    measure   the (K, rows) squared distances e' T e of a chunk
    moments   sums over the chunk, from the (K, rows) weights `pull` = w z and `mass` = w
    collect   their totals over all chunks as (K,) sum w z, (K, d) sum w z e and sum w z e e'
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ppmix._util import blocks
from ppmix.families.elliptical.records import shift_moments
from ppmix.families.records import MOST_COMPILED_BLOCK, WIDE_BLOCK, Array, Namespace

Moments = tuple[np.ndarray, np.ndarray, np.ndarray]

# Expanded squares lose about this factor of the 16 digits.
_MOST_CANCELLATION = 1e6
_MOST_KEPT_FEATURES = 600
# A triangular root is multiplied in bands of this many columns.
_BAND = 64
# A row with this share of the largest weight adds nothing in float64.
_NEGLIGIBLE = 1e-18


class Cells:
    """A chunk's rows, with what follows from them alone. An eager pass keeps it between sweeps."""

    def __init__(
        self, xp: Namespace, x: Array, holes: Array = None, with_one: Array = None
    ) -> None:
        self.xp = xp
        self.holes = holes
        self.x = x  # (d, rows), less a common origin
        self._with_one = with_one  # x under a row of ones, where it is held so
        self._features: Array = None

    def features(self, size: int) -> Array:
        """(P, rows): 1, x and the products within blocks of this size."""
        if self._features is not None:
            return self._features
        left, right = _pairs(len(self.x), size)
        x = self._with_one
        if x is None:
            x = self.xp.concatenate([self.xp.ones_like(self.x[:1]), self.x])
        features = x[left] * x[right]
        self._features = features if len(features) <= _MOST_KEPT_FEATURES else None
        return features

    @cached_property
    def missing(self) -> Array:
        return self.xp.isnan(self.x)

    @cached_property
    def n_observed(self) -> Array:
        return len(self.x) - self.missing.sum(0)

    @cached_property
    def zero_filled(self) -> "Cells":
        return Cells(self.xp, self.xp.where(self.missing, 0, self.x))


class Measured(NamedTuple):
    """A chunk's distances from each component, and what its moments reuse."""

    distance: Array  # (K, rows)
    basis: Array  # what the moments are sums of: features, or (K, d, rows) offsets
    seen: Array = None  # (rows,) the number of observed cells; None if all are
    log_volume: Array = None  # (K, rows) half the log determinant of the missing cells' covariance
    unknown: Array = None  # that covariance, in the form that `moments` wants


@cache
def _pairs(d: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The two factors of each feature, as indices into [1, x]: first 1, then x, then products."""
    firsts = np.arange(1, d + 1, size)[:, None]
    left, right = ((firsts + index).ravel() for index in np.triu_indices(size))
    return np.r_[np.zeros(d + 1, int), left], np.r_[np.arange(d + 1), right]


@cache
def _entries(d: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each product's flat position in the blocks and its multiplicity; each position's product."""
    left, right = (index[d + 1 :] - 1 for index in _pairs(d, size))
    position = left * size + right % size
    product = np.empty(d * size, int)
    product[position] = product[right * size + left % size] = np.arange(len(left))
    return position, np.where(left == right, 1.0, 2.0), product + d + 1


@dataclass(frozen=True)
class Expanded:
    """Distances and moments are one matrix product each, with the features 1, x and x x'."""

    size: int

    def prepare(self, xp: Namespace, mean: Array, precision: Array) -> tuple[Array, ...]:
        position, multiplicity, _ = _entries(mean.shape[1], self.size)
        linear = blocks.apply(precision, mean)
        squares = precision.reshape(len(mean), -1)[:, position] * multiplicity
        return (xp.concatenate([xp.vecdot(linear, mean)[:, None], -2 * linear, squares], axis=1),)

    def measure(self, xp: Namespace, terms: tuple[Array, ...], cells: Cells) -> Measured:
        features = cells.features(self.size)
        return Measured(terms[0] @ features, features)

    def moments(
        self, xp: Namespace, measured: Measured, pull: Array, mass: Array
    ) -> tuple[Array, ...]:
        if xp is not np:
            pull = xp.pad(pull, ((0, -len(pull) % xp.TILE), (0, 0)))
        return (measured.basis @ pull.T,)

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        """The numbers that each row adds to the arrays that should stay in cache."""
        return len(_pairs(d, self.size)[0]) + 2 * k

    def collect(self, sums: tuple[np.ndarray, ...], mean: np.ndarray) -> Moments:
        k, d = mean.shape
        total = sums[0].T[:k]
        second = total[:, _entries(d, self.size)[2]].reshape(k, -1, self.size, self.size)
        return total[:, 0], *shift_moments(total[:, 0], total[:, 1 : d + 1], second, mean)


@dataclass(frozen=True)
class ExpandedWhole(Expanded):
    """For all the rows at once on a GPU, where padding the weights would copy them."""

    def moments(
        self, xp: Namespace, measured: Measured, pull: Array, mass: Array
    ) -> tuple[Array, ...]:
        return ((pull @ measured.basis.T).T,)


@dataclass(frozen=True)
class Centred:
    """Works on each row's offset from each mean: for many columns, or very distant clusters."""

    size: int

    def prepare(self, xp: Namespace, mean: Array, precision: Array) -> tuple[Array, ...]:
        return mean[:, :, None], precision[:, :, 0] if self.size == 1 else precision[:, 0]

    def measure(self, xp: Namespace, terms: tuple[Array, ...], cells: Cells) -> Measured:
        mean, precision = terms
        offset = cells.x - mean
        weighted = precision * offset if self.size == 1 else precision @ offset
        return Measured((offset * weighted).sum(1), offset)

    def moments(
        self, xp: Namespace, measured: Measured, pull: Array, mass: Array
    ) -> tuple[Array, ...]:
        offset = measured.basis
        weighted = offset * pull[:, None]
        second = (weighted * offset).sum(2) if self.size == 1 else weighted @ offset.mT
        return pull.sum(1), weighted.sum(2), second

    def collect(self, sums: tuple[np.ndarray, ...], mean: np.ndarray) -> Moments:
        pull, first, second = (part[: len(mean)] for part in sums)
        second = second.reshape(len(mean), -1, self.size, self.size)
        return pull, first, (second + second.mT) / 2

    def offsets(self, measured: Measured, cells: Cells) -> Array:
        """(K, d, rows) from each mean, with the expected ones in missing cells."""
        return measured.basis

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return k * d


@dataclass(frozen=True)
class Wide(Centred):
    """For large full matrices, on NumPy. It skips a triangle's zeros, and rows without weight."""

    def prepare(self, xp: Namespace, mean: Array, precision: Array) -> tuple[Array, ...]:
        root = np.linalg.cholesky(precision[:, 0])
        return mean, [root[:, j:, j : j + _BAND].copy() for j in range(0, self.size, _BAND)]

    def measure(self, xp: Namespace, terms: tuple[Array, ...], cells: Cells) -> Measured:
        means, bands = terms
        x = np.ascontiguousarray(cells.x.T)
        distance = np.empty((len(means), len(x)))
        offset, white = np.empty((2, *x.shape))
        for k, mean in enumerate(means):
            np.subtract(x, mean, out=offset)
            for j, band in zip(range(0, self.size, _BAND), bands):
                np.matmul(offset[:, j:], band[k], out=white[:, j : j + _BAND])
            distance[k] = np.vecdot(white, white)
        return Measured(distance, (x, means))

    def moments(
        self, xp: Namespace, measured: Measured, pull: Array, mass: Array
    ) -> tuple[Array, ...]:
        x, means = measured.basis
        first = np.zeros(means.shape)
        second = np.zeros((*means.shape, self.size))
        for k, counted in enumerate(np.abs(mass) > _NEGLIGIBLE * np.abs(mass).max()):
            offset = x[counted] - means[k]
            weight = pull[k, counted]
            first[k] = weight @ offset
            offset *= np.sqrt(np.abs(weight))[:, None]
            # NumPy computes only one triangle of a matrix times its own transpose.
            signed = offset if weight.min(initial=0) >= 0 else offset * np.sign(weight)[:, None]
            np.matmul(signed.T, offset, out=second[k])
        return pull.sum(1), first, second


Geometry = Expanded | Centred


def is_near(mean: np.ndarray, precision: np.ndarray) -> bool:
    """Whether expanded squares keep enough digits. `mean` is measured from the origin."""
    return np.vecdot(mean * mean, blocks.diagonal(precision)).max() < _MOST_CANCELLATION


def choose(k: int, d: int, size: int, near: bool, compiled: bool) -> Geometry:
    """The fastest form for complete rows that keeps enough digits."""
    if size >= WIDE_BLOCK and not compiled:
        return Wide(size)
    few_features = size == 1 or d <= min(MOST_COMPILED_BLOCK, 8 * max(k, 2))
    return Expanded(size) if few_features and near else Centred(size)
