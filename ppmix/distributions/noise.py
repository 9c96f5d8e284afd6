"""The background density of a noise component."""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

# The share of each column's mass that lies outside the box.
_OUTSIDE = 0.01


class NoiseBox(NamedTuple):
    """A density that is uniform between `low` and `high`, both (d,).

    In each column 1% of the mass lies outside, falling off as 1 / distance^2. A new row beyond
    the range of the fitted ones is then noise, not a member of the nearest cluster.

    An `outer` box takes `outer_share` of the mass. It reaches a few wild values, which would
    otherwise spread the noise too thinly to explain any other row.

    Example:
        NoiseBox(np.zeros(1), np.ones(1)).log_density(np, np.array([0.5]))  # ln 0.99
    """

    low: Any
    high: Any
    outer: "NoiseBox | None" = None
    outer_share: Any = 0.5

    @property
    def centre(self) -> Any:
        """(d,) the middle of the inner box."""
        return (self.low + self.high) / 2

    def log_density(self, xp: ModuleType, x: Any) -> Any:
        """Of (..., d) rows, with NaN cells integrated out. `xp` is numpy or jax.numpy."""
        width = self.high - self.low
        is_observed = ~xp.isnan(x)
        cells = xp.where(is_observed, x, self.low)
        beyond = xp.maximum(xp.maximum(self.low - cells, cells - self.high), 0) / width
        falloff = xp.log(1 + beyond * (2 * (1 - _OUTSIDE) / _OUTSIDE))
        inner = xp.where(is_observed, xp.log((1 - _OUTSIDE) / width) - 2 * falloff, 0).sum(-1)
        if self.outer is None:
            return inner
        outer = self.outer.log_density(xp, x)
        return xp.logaddexp(xp.log1p(-self.outer_share) + inner, xp.log(self.outer_share) + outer)

    def cdf(self, j: int, values: np.ndarray) -> np.ndarray:
        """Of column j alone."""
        place = (values - self.low[j]) / (self.high[j] - self.low[j])
        inward = np.minimum(place, 1 - place) * (1 - _OUTSIDE)
        edge = np.maximum(inward, 0) + _OUTSIDE**2 / (2 * _OUTSIDE - 4 * np.minimum(inward, 0))
        inner = np.where(place < 0.5, edge, 1 - edge)
        if self.outer is None:
            return inner
        return inner + self.outer_share * (self.outer.cdf(j, values) - inner)

    def quantile(self, xp: ModuleType, u: Any) -> Any:
        """The rows whose cells have the cumulative probabilities `u`, so uniform `u` give draws.

        Where there is an outer box, the first cell's number also chooses the box.
        """
        if self.outer is not None:
            first, share = u[..., :1], self.outer_share
            reused = xp.where(first < share, first / share, (first - share) / (1 - share))
            u = xp.concatenate([reused, u[..., 1:]], axis=-1)
            inner = NoiseBox(self.low, self.high).quantile(xp, u)
            return xp.where(first < share, self.outer.quantile(xp, u), inner)
        edge = xp.maximum(xp.minimum(u, 1 - u), 1e-12)
        inward = xp.where(edge < _OUTSIDE / 2, _OUTSIDE / 2 - _OUTSIDE**2 / (4 * edge), 0)
        inward = (inward + xp.maximum(edge - _OUTSIDE / 2, 0)) / (1 - _OUTSIDE)
        return self.low + xp.where(u < 0.5, inward, 1 - inward) * (self.high - self.low)

    def given(self, row: np.ndarray) -> "NoiseBox":
        """The density of the cells that are NaN in a (d,) row, given the others."""
        rest = np.isnan(row)
        inner = NoiseBox(self.low[rest], self.high[rest])
        if self.outer is None:
            return inner
        ratio = np.exp(self.outer.log_density(np, row) - self.log_density(np, row))
        share = float(np.clip(self.outer_share * ratio, 1e-15, 1 - 1e-15))
        return inner._replace(outer=self.outer.given(row), outer_share=share)

    def over(self, kept: np.ndarray) -> "NoiseBox":
        """The density of some columns alone."""
        outer = self.outer and self.outer.over(kept)
        return NoiseBox(self.low[kept], self.high[kept], outer, self.outer_share)

    def in_columns(self, d: int) -> "NoiseBox":
        """With bounds that are (d,) arrays of their own."""
        low, high = (np.full(d, np.asarray(bound, dtype=float)) for bound in self[:2])
        outer = None if self.outer is None else self.outer.in_columns(d)
        return NoiseBox(low, high, outer, float(self.outer_share))
