"""L-BFGS on the statistics, for an ascent that crawls.

A step maps the statistics that it starts from to those of its sweep, and the difference is the
objective's natural gradient. So vectors are whitened by the Fisher metric, which no unit enters.
"""

from collections import deque

import numpy as np

from ppmix._util import blocks
from ppmix.guides import FixedTails, GammaTails, Statistics
from ppmix.objectives.base import State

_MOST_PAIRS, _MOST_NUMBERS = 12, 10**7
_FLAT = 1e-4  # as a share of the curvature that known assignments would give


class Secants:
    """What recent steps have shown of the curvature, in the frame of one state."""

    def __init__(self, state: State) -> None:
        stats = state.stats
        self.at, self.n_seen = stats.at, 0
        self.root = np.linalg.cholesky(stats.at.precision)
        self.inverse_root = blocks.inverse(stats.at.precision) @ self.root
        self.scale = np.sqrt(stats.count + 1)
        tails = None if stats.at.shape is None else state.guide.factor("tails")
        self.moves_df = isinstance(tails, GammaTails) and tails.rate_prior is None
        #: Whether some of the tails' parameters are left to plain steps.
        self.holds_tails = not (tails is None or self.moves_df or isinstance(tails, FixedTails))
        if self.moves_df:
            self.df_scale = np.sqrt(np.abs(stats.tail_bend()) + 1)
        # The other counts follow the mass, so they have no weight in an inner product.
        self.n_followers = 2 * len(stats.count) + len(stats.share)
        n_pairs = int(np.clip(_MOST_NUMBERS // stats.second.size, 1, _MOST_PAIRS))
        self.pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=n_pairs)
        self.point = self.gradient = np.zeros(0)
        self.downhill: np.ndarray | None = None  # the last move, if the slope did not ease along it

    def observe(self, start: Statistics, reached: State) -> None:
        """Take in a step."""
        self.swept = reached.stats.about(self.at)
        if self.moves_df:
            aim = (reached.guide.leap(reached.stats) or reached.guide).components()
            self.swept = self.swept._replace(at=self.at._replace(shape=aim.shape, rate=aim.shape))
        elif self.at.shape is not None:
            at = reached.stats.at
            self.swept = self.swept._replace(at=self.at._replace(shape=at.shape, rate=at.rate))
        point = self._vector(start.about(self.at), reached.stats.at.shape)
        gradient = self._vector(self.swept, self.swept.at.shape) - point
        if self.n_seen:
            move, change = point - self.point, self.gradient - gradient
            bend = self._inner(move, change)
            self.downhill = None if bend > _FLAT * self._inner(move, move) else move
            if self.downhill is None:
                self.pairs.append((move, change, bend))
        self.point, self.gradient, self.n_seen = point, gradient, self.n_seen + 1

    def proposal(self, reach: float) -> Statistics:
        """Where to step from: the last sweep, and `reach` of the way on to the predicted summit."""
        stats, (k, d) = self.swept, self.at.mean.shape
        sizes = [k, k, len(stats.share), k, k * d, stats.second.size]
        parts = np.split(reach * self._beyond(), np.cumsum(sizes))
        count, pull, share, mass, first, second, log_shape = parts
        mass, scale, root = mass * self.scale, self.scale[:, None, None, None], self.inverse_root
        second = second.reshape(stats.second.shape) * (scale * 2**0.5) + self._spherical(mass)
        second, at = root @ second @ root.mT, stats.at
        if self.moves_df:
            shape = at.shape * np.exp(np.clip(log_shape / self.df_scale, -1, 1))
            at = at._replace(shape=shape, rate=shape)
        return stats._replace(
            at=at,
            count=stats.count + count,
            pull=stats.pull + pull,
            share=stats.share + share,
            mass=stats.mass + mass,
            first=stats.first + blocks.apply(root, first.reshape(k, d)) * self.scale[:, None],
            # Each extrapolation would multiply what rounding leaves of an asymmetry.
            second=stats.second + (second + second.mT) / 2,
            log_scale=None,
            curvature=None,
        )

    def _beyond(self) -> np.ndarray:
        """The L-BFGS step less the plain one. Away from a saddle, each move doubles the last."""
        if self.downhill is not None:
            return 2 * self.downhill
        direction, shares = self.gradient.copy(), []
        for move, change, bend in reversed(self.pairs):
            shares.append(self._inner(move, direction) / bend)
            direction -= shares[-1] * change
        _, change, bend = self.pairs[-1]
        direction *= max(bend / self._inner(change, change), 1)
        for (move, change, bend), share in zip(self.pairs, reversed(shares)):
            direction += (share - self._inner(change, direction) / bend) * move
        return direction - self.gradient

    def _vector(self, stats: Statistics, shape: np.ndarray) -> np.ndarray:
        first = blocks.apply(self.root.mT, stats.first) / self.scale[:, None]
        second = self.root.mT @ stats.second @ self.root - self._spherical(stats.mass)
        second /= self.scale[:, None, None, None] * 2**0.5
        log_shape = np.log(shape) * self.df_scale if self.moves_df else ()
        counts = (stats.count, stats.pull, stats.share, stats.mass / self.scale)
        return np.concatenate([*counts, first.ravel(), second.ravel(), log_shape])

    def _spherical(self, mass: np.ndarray) -> np.ndarray:
        return mass[:, None, None, None] * blocks.identity(self.root.shape[-1])

    def _inner(self, one: np.ndarray, other: np.ndarray) -> float:
        return float(one[self.n_followers :] @ other[self.n_followers :])
