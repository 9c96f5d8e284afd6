"""Pareto smoothing of importance weights (Vehtari et al. 2024), for many sets of them at once.

The figures are ArviZ's, which takes one set at a time; LOO has a set for each row.
"""

import numpy as np
from scipy.special import exprel, softmax

# A tail whose log weights lie this near each other is flat, as that of exact draws is.
_FLAT = 1e-4
# k-hat is shrunk to 1/2 with the weight of this many draws.
_PRIOR_DRAWS = 10


def smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normalised form of (..., S) log weights, and their (...) k-hat.

    The largest weights become the quantiles of a generalised Pareto that is fitted to them. k-hat
    is its shape: 0 if they are equal, and infinite if none fits.
    """
    n = log_weights.shape[-1]
    size = max(int(min(3 * np.sqrt(n), n / 5)), 1)
    result = log_weights - log_weights.max(-1, keepdims=True)
    top = np.argpartition(result, -size - 1)[..., -size - 1 :]
    top = np.take_along_axis(top, np.take_along_axis(result, top, -1).argsort(), -1)
    cutoff, tail = np.split(np.take_along_axis(result, top, -1), [1], -1)
    with np.errstate(all="ignore"):
        khat, scale = _generalised_pareto(np.exp(tail) - np.exp(cutoff))
        exponential = -np.log1p(-np.arange(0.5, size) / size)
        quantiles = np.log(np.exp(cutoff) + scale * exponential * exprel(khat * exponential))
    is_flat = tail[..., :1] > -_FLAT
    is_fitted = np.isfinite(quantiles).all(-1, keepdims=True) & ~is_flat
    np.put_along_axis(result, top[..., 1:], np.where(is_fitted, np.minimum(quantiles, 0), tail), -1)
    result -= result.max(-1, keepdims=True)
    result -= np.log(np.exp(result).sum(-1, keepdims=True))
    return result, np.where(is_fitted, khat, np.where(is_flat, 0, np.inf))[..., 0]


def _generalised_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (..., 1) shape k and scale of (..., M) sorted values; NaN if the lowest quarter tie.

    Given b = -k / scale, k = mean ln(1 - b x). b is averaged over a grid, by its profile
    likelihood (Zhang and Stephens 2009).
    """
    m = excess.shape[-1]
    n_points = 30 + int(np.sqrt(m))
    quartile = excess[..., int(m / 4 + 0.5) - 1, None]
    quartile = np.where(quartile > excess[..., :1], quartile, np.nan)
    spread = 1 - np.sqrt(n_points / np.arange(0.5, n_points))
    grid = 1 / excess[..., -1:] + spread / (3 * quartile)
    shapes = np.log1p(-grid[..., None] * excess[..., None, :]).mean(-1)
    chances = softmax(m * (np.log(-grid / shapes) - shapes - 1), axis=-1)
    b = (chances * grid).sum(-1, keepdims=True)
    shape = np.log1p(-b * excess).mean(-1, keepdims=True)
    return (m * shape + _PRIOR_DRAWS / 2) / (m + _PRIOR_DRAWS), -shape / b
