"""The skew of a Student-t's df, which no linear correction can give it.

The log likelihood is nearly quadratic in 1 / df, and flat as df grows, where only the prior
holds it. Each df gets the marginal of that form whose mode and curvature are linear response's.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ppmix._posterior.conjugate import Conjugate
from ppmix._posterior.stretch import Stretch

_GRID = np.sinh(np.linspace(-4, 4, 801))


class Marginal(NamedTuple):
    """A rising, piecewise linear map from a standard normal to ln(df / the fitted df)."""

    normal: np.ndarray
    log_df: np.ndarray


def marginals(q: Conjugate, widen: Stretch) -> list[Marginal]:
    """One for each fitted df. With t = ln(df / the fitted df), c = 1 - exp(-t), and a prior
    Gamma(a, b) on df / the fitted df:

        ln p(t) = a t - b exp(t) + (b - a) c - curvature c^2 / 2
    """
    tails = q.numeric
    if tails is None or tails.df is None or not tails.df_evidence.size:
        return []
    shape, prior_rate = tails.df_prior
    found = []
    sds = np.linalg.norm(widen(_unit_vectors(q)), axis=1) / np.sqrt(tails.df_evidence)
    for sd, rate in zip(sds, prior_rate * tails.df):
        grid = _GRID * min(sd, 0.3)
        log_df = (grid[1:] + grid[:-1]) / 2
        change = -np.expm1(-log_df)  # in 1 / df, as a share of the fitted value
        curvature = max(sd**-2 - 2 * rate + shape, 0.05 / sd**2)
        log_density = shape * log_df - rate * np.exp(log_df)
        log_density += (rate - shape) * change - curvature / 2 * change**2
        mass = np.cumsum(np.exp(log_density - log_density.max()) * np.diff(grid))
        share = mass / mass[-1]
        inside = (share > 1e-12) & (share < 1 - 1e-12)
        normal, first = np.unique(ndtri(share[inside]), return_index=True)
        found.append(Marginal(normal, grid[1:][inside][first]))
    return found


def skewed(q: Conjugate, widen: Stretch, wide: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stretched (n, P) coordinates with each df so distributed, and the log Jacobian."""
    log_jacobian = np.zeros(len(wide))
    if q.numeric is None or not q.numeric.df_evidence.size:
        return wide, log_jacobian
    index = q.numeric.index.df
    moved = wide.copy()
    # The groups' own coordinates enter no root of the others, so they start at 0.
    halves = np.pad(widen(_unit_vectors(q)), [(0, 0), (0, wide.shape[1] - q.size)])
    covariances = widen(halves)
    for i, covariance, (normal, log_df) in zip(index, covariances, marginals(q, widen)):
        sd = np.sqrt(covariance[i])
        scale = q.scale[i]
        drawn = np.interp(wide[:, i] / sd, normal, log_df)
        piece = np.clip(np.searchsorted(normal, wide[:, i] / sd) - 1, 0, len(normal) - 2)
        log_jacobian += np.log((np.diff(log_df) / np.diff(normal))[piece] / (sd * scale))
        # The other parameters follow 1 / df, as they did ln df.
        slope = covariance / covariance[i]
        slope[index] = 0
        moved += np.outer(-np.expm1(-np.maximum(drawn, -2)) / scale - wide[:, i], slope)
        moved[:, i] = drawn / scale
    return moved, log_jacobian


def _unit_vectors(q: Conjugate) -> np.ndarray:
    """(K, P) along each df's coordinate."""
    assert q.numeric is not None
    return (q.numeric.index.df[:, None] == np.arange(q.size)).astype(float)
