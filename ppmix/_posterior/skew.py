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
    """A rising map from a standard normal to ln(df / the fitted df), as the corners of a line."""

    normal: np.ndarray
    log_df: np.ndarray


def marginals(q: Conjugate, widen: Stretch) -> list[Marginal]:
    if q.df is None or not q.df_evidence.size:
        return []
    (shape, rate), found = q.df_prior, []
    sds = np.linalg.norm(widen(_unit_vectors(q)), axis=1) / np.sqrt(q.df_evidence)
    for sd, pull in zip(sds, rate * q.df):
        grid = _GRID * min(sd, 0.3)
        log_df = (grid[1:] + grid[:-1]) / 2
        change = -np.expm1(-log_df)  # in 1 / df, as a share of the fitted value
        curvature = max(sd**-2 - 2 * pull + shape, 0.05 / sd**2)
        log_density = shape * log_df - pull * np.exp(log_df)
        log_density += (pull - shape) * change - curvature / 2 * change**2
        mass = np.cumsum(np.exp(log_density - log_density.max()) * np.diff(grid))
        share = mass / mass[-1]
        inside = (share > 1e-12) & (share < 1 - 1e-12)
        normal, first = np.unique(ndtri(share[inside]), return_index=True)
        found.append(Marginal(normal, grid[1:][inside][first]))
    return found


def skewed(q: Conjugate, widen: Stretch, wide: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stretched (n, P) coordinates with each df so distributed, and the log Jacobian."""
    index, moved = q.cut(np.arange(len(q.scale))).df, wide.copy()
    covariances, log_jacobian = widen(widen(_unit_vectors(q))), np.zeros(len(wide))
    for i, covariance, (normal, log_df) in zip(index, covariances, marginals(q, widen)):
        sd, scale = np.sqrt(covariance[i]), q.scale[i]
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
    """Along each df's coordinate. They come last."""
    n, size = len(q.df_evidence), len(q.scale)
    return np.eye(n, size, size - n)
