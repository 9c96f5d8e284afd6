"""Sweep each region of the rows with only the components that reach it.

A component whose responsibilities in a region add up to exp(-r^2 / 2) lies about r of its standard
deviations away. As it moves and widens, r is lowered by the triangle inequality, as in Elkan's
k-means. It is left out while r is large, and measured again once r is not. This r is an estimate,
since a responsibility depends on the other components too. But leaving one out only restricts
q(assignments), so a sweep's value is a lower bound in any case.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from ppmix._sweep.bodies import IMPOSSIBLE
from ppmix._sweep.slabs import pair_cost
from ppmix._util import blocks
from ppmix.data.kmeans import kmeans
from ppmix.families.elliptical.records import Components, Statistics

# At this r a component holds 1e-16 of a row.
_FAR = 8.6
# A region whose value falls by so many nats may have rows that only a far component explains.
_FALL = 15.0
# Starting a region's sweep costs as much as so many products of a row and a component.
_OVERHEAD = 200_000
_MOST_REGIONS = 32


def n_regions(n_rows: int, k: int, block_size: int) -> int:
    """How many balance their overhead against the work that they could save. 1 means none."""
    cost = pair_cost(block_size)
    if k * cost < 32:
        return 1
    return max(min(int(np.sqrt(n_rows * k * cost / _OVERHEAD)), k // 2, _MOST_REGIONS), 1)


def grouped(at: Components, n: int) -> np.ndarray:
    """(K,) a region for each component, with neighbours together."""
    return kmeans(at.mean * _unit(at), at.weight, n, np.random.default_rng(0))


@dataclass
class Regions:
    """Maps components to each region's statistics."""

    sweeps: list[Callable[[Components], Statistics]]
    sizes: np.ndarray  # (R,) rows
    row_weight: float  # at most 1; counts and values are measured in it, as it may be tiny
    each: Callable[..., Iterable[Statistics]]  # `map`, perhaps on threads
    last: Components | None = None

    def __call__(self, at: Components) -> list[Statistics]:
        n = len(self.sweeps)
        if self.last is None:
            self.distance, self.value = np.zeros((n, len(at.weight))), np.full(n, -np.inf)
        else:
            self.distance = _carried(self.distance, self.last, at)
        self.last = at
        return list(self.each(self._sweep, range(n)))

    @property
    def share(self) -> float:
        """Of all pairs of a row and a component, those that are within reach."""
        return float(np.average((self.distance < _FAR).mean(1), weights=self.sizes))

    def _sweep(self, region: int) -> Statistics:
        assert self.last is not None
        at, sweep = self.last, self.sweeps[region]
        is_near = self.distance[region] < _FAR
        stats = _with_some(sweep, at, is_near) if 0 < is_near.sum() < len(is_near) else None
        row = self.row_weight
        if stats is None or stats.value < self.value[region] - _FALL * row:
            stats, is_near = sweep(at), np.ones_like(is_near)
        self.value[region] = stats.value
        gap = -np.log(np.clip(stats.count[is_near] / row, 1e-300, 1))
        self.distance[region, is_near] = np.sqrt(2 * gap)
        return stats


def _with_some(
    sweep: Callable[[Components], Statistics], at: Components, is_near: np.ndarray
) -> Statistics:
    """The others get the empty statistics of one more component, which can take no row."""
    near = np.flatnonzero(is_near)
    some = at.take(np.r_[near, near[-1]])
    some.log_weight[-1] = IMPOSSIBLE
    place = np.where(is_near, np.cumsum(is_near) - 1, len(near))
    return sweep(some).take(place)._replace(at=at)


def _carried(distance: np.ndarray, old: Components, new: Components) -> np.ndarray:
    """(R, K) distances of the new components, each from those of the nearest old one.

    With S its covariance and T the new precision, no distance shrinks by more than the root of
    1 - |S T - I|, nor then by more than the length of the shift.
    """
    unit = _unit(old)
    nearest = cdist(new.mean * unit, old.mean * unit, "sqeuclidean").argmin(1)
    old = old.take(nearest)
    change = blocks.inverse(old.precision) @ new.precision
    change -= blocks.identity(change.shape[-1])
    stretch = np.sqrt(np.abs((change * change.mT).sum((2, 3)).max(1)))
    shift = np.sqrt(blocks.quadratic(new.precision, new.mean - old.mean))
    distance = np.maximum(distance[:, nearest] * np.sqrt(np.maximum(1 - stretch, 0)) - shift, 0)
    rise = np.maximum(2 * (new.log_weight - old.log_weight) + new.log_det - old.log_det, 0)
    return np.sqrt(np.maximum(_tails_kept(old, new) * distance**2 - rise, 0))


def _tails_kept(old: Components, new: Components) -> np.ndarray | float:
    """(K,) the least share of a Student-t's r^2 = (2 a + d) ln(1 + D / 2b) that new tails leave."""
    if old.shape is None or new.shape is None:
        return float(old.shape is None and new.shape is None)
    return np.minimum(new.shape / old.shape, 1) * np.minimum(old.rate / new.rate, 1)


def _unit(at: Components) -> np.ndarray:
    """(d,) the inverse of a typical width."""
    return np.sqrt(np.median(blocks.diagonal(at.precision), axis=0))
