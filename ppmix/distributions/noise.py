"""The background density of a noise component."""

from typing import Any, NamedTuple

# The share of each column's mass that lies outside the box.
_OUTSIDE = 0.01


class NoiseBox(NamedTuple):
    """A density that is uniform between `low` and `high`, both (d,).

    In each column 1% of the mass lies outside, falling off as 1 / distance^2. A new row beyond
    the range of the fitted ones is then noise, not a member of the nearest cluster.
    """

    low: Any
    high: Any

    def log_density(self, xp: Any, x: Any) -> Any:
        """Of (..., d) rows, with NaN cells integrated out. `xp` is numpy or jax.numpy."""
        width = self.high - self.low
        seen = ~xp.isnan(x)
        x = xp.where(seen, x, self.low)
        beyond = xp.maximum(xp.maximum(self.low - x, x - self.high), 0) / width
        falloff = xp.log(1 + beyond * (2 * (1 - _OUTSIDE) / _OUTSIDE))
        return xp.where(seen, xp.log((1 - _OUTSIDE) / width) - 2 * falloff, 0).sum(-1)

    def quantile(self, xp: Any, u: Any) -> Any:
        """The rows whose cells have the cumulative probabilities `u`."""
        edge = xp.maximum(xp.minimum(u, 1 - u), 1e-12)
        inward = xp.where(edge < _OUTSIDE / 2, _OUTSIDE / 2 - _OUTSIDE**2 / (4 * edge), 0)
        inward = (inward + xp.maximum(edge - _OUTSIDE / 2, 0)) / (1 - _OUTSIDE)
        return self.low + xp.where(u < 0.5, inward, 1 - inward) * (self.high - self.low)
