"""L-BFGS on the statistics, for an ascent that crawls.

A step maps the statistics that it starts from to those of its sweep, and the difference is the
objective's natural gradient. So no sweep is spent on gradients.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from ppmix.families.abilities import Frame
from ppmix.families.records import OwnStatistics
from ppmix.objectives.base import State

_MOST_PAIRS = 12
_MOST_NUMBERS = 10**7
_FLAT = 1e-4  # as a share of the curvature that known assignments would give


class _Pair(NamedTuple):
    move: np.ndarray
    change: np.ndarray  # by which the gradient fell along it
    bend: float  # their inner product


class Secants:
    """What recent steps have shown of the curvature, in the frame of one state."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.n_seen = 0
        n_pairs = int(np.clip(_MOST_NUMBERS // frame.size, 1, _MOST_PAIRS))
        self.pairs: deque[_Pair] = deque(maxlen=n_pairs)
        self.point = self.gradient = np.zeros(0)
        self.is_concave = False  # whether the slope eased along the last move

    def observe(self, start: OwnStatistics, reached: State) -> None:
        """Take in a step."""
        point, end = self.frame.step(start, reached.stats, reached.guide)
        gradient = end - point
        if self.n_seen:
            move = point - self.point
            change = self.gradient - gradient
            bend = self._inner(move, change)
            self.is_concave = bend > _FLAT * self._inner(move, move)
            if self.is_concave:
                self.pairs.append(_Pair(move, change, bend))
        self.point, self.gradient = point, gradient
        self.n_seen += 1

    def proposal(self, reach: float) -> OwnStatistics | None:
        """Where to step from: the last sweep, and `reach` of the way on to the predicted summit."""
        return self.frame.beyond(reach * self._beyond())

    def _beyond(self) -> np.ndarray:
        """The L-BFGS step less the plain one."""
        direction, shares = self.gradient.copy(), []
        for move, change, bend in reversed(self.pairs):
            shares.append(self._inner(move, direction) / bend)
            direction -= shares[-1] * change
        last = self.pairs[-1]
        direction *= max(last.bend / self._inner(last.change, last.change), 1)
        for (move, change, bend), share in zip(self.pairs, reversed(shares)):
            direction += (share - self._inner(change, direction) / bend) * move
        return direction - self.gradient

    def _inner(self, one: np.ndarray, other: np.ndarray) -> float:
        first = self.frame.n_followers
        return float(one[first:] @ other[first:])
