"""Elliptical statistics as vectors, whitened by the Fisher metric, which no unit enters."""

from typing import Any

import numpy as np

from ppmix._util import blocks
from ppmix.families.elliptical.records import Statistics


class FisherFrame:
    """With L L' = T and n rows in a component at the frame's state, the entries are

    mass / sqrt(n),   L' first / sqrt(n),   (L' second L - mass I) / sqrt(2 n),

    and ln(df) times the root of its curvature, where the guide takes Newton steps on that.
    """

    def __init__(self, stats: Statistics, guide: Any) -> None:
        self.at = stats.at
        self.root = np.linalg.cholesky(stats.at.precision)
        self.inverse_root = blocks.inverse(stats.at.precision) @ self.root
        self.scale = np.sqrt(stats.count + 1)
        self.size = stats.second.size
        # The other counts follow the mass.
        self.n_followers = 2 * len(stats.count) + len(stats.share)
        df_steps = "none"
        if stats.at.shape is not None:
            df_steps = getattr(guide.factor("tails"), "df_steps", "plain")
        self.holds_some = df_steps == "plain"
        self.df_scale = np.sqrt(np.abs(stats.tail_bend()) + 1) if df_steps == "newton" else None

    def step(
        self, start: Statistics, swept: Statistics, guide: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        tails = swept.at
        if self.df_scale is not None:
            tails = (guide.leap(swept) or guide).components()
        at = self.at._replace(shape=tails.shape, rate=tails.rate)
        self.end = swept.about(self.at)._replace(at=at)
        return self._vector(start.about(self.at), swept.at.shape), self._vector(self.end, at.shape)

    def beyond(self, move: np.ndarray) -> Statistics | None:
        stats, at = self.end, self.end.at
        k, d = at.mean.shape
        sizes = [k, k, len(stats.share), k, k * d, stats.second.size]
        count, pull, share, mass, first, second, log_shape = np.split(move, np.cumsum(sizes))
        if min((stats.share + share).min(), (stats.pull + pull).min()) < 0:
            return None
        mass = mass * self.scale
        first = blocks.apply(self.inverse_root, first.reshape(k, d)) * self.scale[:, None]
        second = second.reshape(stats.second.shape) * (self.scale[:, None, None, None] * 2**0.5)
        second = self.inverse_root @ (second + self._spherical(mass)) @ self.inverse_root.mT
        if self.df_scale is not None:
            shape = at.shape * np.exp(np.clip(log_shape / self.df_scale, -1, 1))
            at = at._replace(shape=shape, rate=shape)
        return stats._replace(
            at=at,
            count=stats.count + count,
            pull=stats.pull + pull,
            share=stats.share + share,
            mass=stats.mass + mass,
            first=stats.first + first,
            # Each extrapolation would multiply what rounding leaves of an asymmetry.
            second=stats.second + (second + second.mT) / 2,
            log_scale=None,
            curvature=None,
        )

    def _vector(self, stats: Statistics, shape: np.ndarray) -> np.ndarray:
        first = blocks.apply(self.root.mT, stats.first) / self.scale[:, None]
        second = self.root.mT @ stats.second @ self.root - self._spherical(stats.mass)
        second /= self.scale[:, None, None, None] * 2**0.5
        log_shape = () if self.df_scale is None else np.log(shape) * self.df_scale
        counts = (stats.count, stats.pull, stats.share, stats.mass / self.scale)
        return np.concatenate([*counts, first.ravel(), second.ravel(), log_shape])

    def _spherical(self, mass: np.ndarray) -> np.ndarray:
        return mass[:, None, None, None] * blocks.identity(self.root.shape[-1])
