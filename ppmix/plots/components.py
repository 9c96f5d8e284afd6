"""What a picture needs of a fit's components, taken from its density and its draws alone."""

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import chdtrc

from ppmix.result import Fit

OUTER_SHARE = 0.95
_OUTLYING = 0.001
_N_DRAWS = 10_000


def draws(fit: Fit, j: int) -> np.ndarray:
    """(n, d) new rows of component j. They are the same at every call."""
    family = fit.density.family
    terms = family.terms(fit.density.components.take(np.array([j])))
    rows = family.draw(terms, np.zeros(_N_DRAWS, int), np.random.default_rng(0))
    return fit.density.columns.widen(rows)


def are_counts(drawn: np.ndarray) -> bool:
    return bool((drawn == drawn.round()).all())


def marginal(fit: Fit, column: int, grid: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """(n, K) weight_k p(x | k) at the (n,) values of one column, and a last column for any noise.

    Where the other columns cannot be integrated out, it is estimated from the column's (K, m)
    draws, as the share of them in a window about x, over the window's width.
    """
    density = fit.density
    if density.family.takes_missing_cells and column in density.columns.kept:
        rows = np.full((len(grid), len(density.columns)), np.nan)
        rows[:, column] = grid
        return density.predict_proba(rows) * np.exp(density.score_samples(rows))[:, None]
    reaches = np.sqrt(fit.variances[:, column]) / 4
    if are_counts(drawn):
        reaches = np.floor(reaches) + 0.5
    shares = [
        (values.searchsorted(grid + reach) - values.searchsorted(grid - reach)) / len(values)
        for values, reach in zip(np.sort(drawn), reaches)
    ]
    return fit.weights * np.transpose(shares) / (2 * reaches)


def ellipse(
    mean: np.ndarray, covariance: np.ndarray, drawn: np.ndarray, share: float
) -> tuple[np.ndarray, float]:
    """The (n, 2) outline that holds this share of (m, 2) draws, and its Mahalanobis radius."""
    sd = np.sqrt(covariance.diagonal())
    unit = np.where(sd > 0, sd, 1)
    correlation = covariance / np.outer(unit, unit)
    offsets = (drawn - mean) / unit
    squared = np.vecdot(offsets @ np.linalg.pinv(correlation), offsets)
    radius = float(np.sqrt(np.quantile(squared, share)))
    lag = np.arccos(np.clip(correlation[0, 1], -1, 1))
    angle = np.linspace(0, 2 * np.pi, 121)
    return mean + radius * sd * np.cos(angle[:, None] + [0, lag]), radius


def outlying(fit: Fit, x: np.ndarray, is_noise: np.ndarray) -> np.ndarray:
    """(n,) whether each row is outside every component's outer ellipsoid, and noise or far out."""
    kept = fit.density.columns.kept
    completed = fit.impute(x)
    n_observed = np.maximum((~np.isnan(x[:, kept])).sum(1), 1)
    nearest = np.full(len(x), np.inf)
    outside = np.ones(len(x), bool)
    for j in range(fit.n_components):
        squared = _squared_distances(fit, j, completed)[-1]
        limits = np.quantile(_squared_distances(fit, j, draws(fit, j)), OUTER_SHARE, axis=1)
        nearest = np.minimum(nearest, squared)
        outside &= squared > limits[n_observed - 1]
    # A component's own 99.9% would not do: heavy tails grow until they cover the outliers.
    return outside & (is_noise | (chdtrc(n_observed, nearest) < _OUTLYING))


def _squared_distances(fit: Fit, j: int, x: np.ndarray) -> np.ndarray:
    """(kept, n) squared Mahalanobis distances from component j, in the first 1, 2, ... columns."""
    kept = fit.density.columns.kept
    root = np.linalg.cholesky(fit.covariances[j][np.ix_(kept, kept)])
    white = solve_triangular(root, (x - fit.means[j])[:, kept].T, lower=True)
    return np.cumsum(white**2, axis=0)
