"""What a picture needs of a fit's components, taken from its density and its draws alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import chdtrc

from ppmix._summary.topics import places_in_means
from ppmix.data.kinds import CATEGORICAL
from ppmix.data.table import Table
from ppmix.plots.categories import Category
from ppmix.result import Fit

OUTER_SHARE = 0.95
_OUTLYING = 0.001
_N_DRAWS = 10_000


def draws(fit: Fit, j: int) -> np.ndarray:
    """(n, d) new rows of component j. They are the same at every call."""
    return draws_given(fit, np.full(_N_DRAWS, j), None)


def all_draws(fit: Fit, x: np.ndarray | None, extras: dict[str, Any]) -> Iterator[np.ndarray]:
    """Each component's. Where the likelihood has no sampler, its share of the rows x stands in."""
    try:
        yield from (draws(fit, j) for j in range(fit.n_components))
    except (ValueError, NotImplementedError):
        if x is None:
            raise
        whole = ~np.isnan(x).any(1)
        chances = fit.density.predict_proba(Table(x, None, False), **extras)[whole] + 1e-300
        rng = np.random.default_rng(0)
        for own in chances.T[: fit.n_components]:
            yield rng.choice(x[whole], _N_DRAWS, p=own / own.sum())


def draws_given(fit: Fit, z: np.ndarray, covariates: np.ndarray | None) -> np.ndarray:
    """(n, d) new rows of the (n,) components z, from the same random numbers at every call."""
    family = fit.density.family
    at = fit.density.components
    # A curve takes many calls, and going through the posterior's draws in each would be slow.
    at = at if covariates is None else family.at_point(at)
    rows = np.empty((len(z), family.n_columns))
    for j in np.unique(z):
        own = z == j
        terms = family.terms(at.take(np.array([j])))
        extras = {} if covariates is None else {"covariates": covariates[own]}
        rows[own] = family.draw_given(terms, z[own] - j, extras, np.random.default_rng(0))
    return fit.density.columns.widen(rows)


def categories(fit: Fit) -> dict[int, Category]:
    """The categorical columns."""
    coded = fit.density.columns.levels
    found = {j: Category(np.arange(len(levels)), levels) for j, levels in coded.items()}
    probabilities = fit.level_probabilities
    for j, (label, kind) in enumerate(fit.kinds.items()):
        if kind == CATEGORICAL and j not in coded and label in probabilities:
            values = tuple(probabilities[label])
            found[j] = Category(np.array(values, float), values)
    return found


def moments(fit: Fit, drawn: np.ndarray, shown: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """(K, n) centres and (K, n, n) shapes of n columns: the fit's, or else of (K, m, n) draws."""
    places = _places(fit)
    if set(shown) <= places.keys():
        assert fit.means is not None and fit.covariances is not None
        own = [places[column] for column in shown]
        return fit.means[:, own], fit.covariances[:, own][:, :, own]
    # A heavy tail's few farthest draws would decide the moments.
    tamed = drawn.clip(*np.quantile(drawn, [0.005, 0.995], axis=1, keepdims=True))
    offsets = tamed - tamed.mean(1, keepdims=True)
    return tamed.mean(1), offsets.mT @ offsets / drawn.shape[1]


def _places(fit: Fit) -> dict[int, int]:
    """Where `fit.means` has each column, if the fit has finite moments."""
    are_finite = fit.variances is not None and np.isfinite(fit.variances).all()
    return places_in_means(fit) if are_finite else {}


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
        table = Table(rows, None, False)
        return density.predict_proba(table) * np.exp(density.score_samples(table))[:, None]
    reaches = np.sqrt(moments(fit, drawn[..., None], [column])[1].ravel()) / 4
    if are_counts(drawn):
        reaches = np.floor(reaches) + 0.5
    return fit.weights * _windowed(grid, drawn, reaches)


def with_errors(fit: Fit, grid: np.ndarray, drawn: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """(n,) the density of a column as it is measured, from its (K, m) draws and the rows' sds."""
    rng = np.random.default_rng(0)
    measured = drawn + rng.choice(errors, drawn.shape) * rng.standard_normal(drawn.shape)
    reaches = np.subtract(*np.quantile(measured, [0.75, 0.25], axis=1)) / 5
    return _windowed(grid, measured, reaches) @ fit.weights


def _windowed(grid: np.ndarray, drawn: np.ndarray, reaches: np.ndarray) -> np.ndarray:
    """(n, K) the share of each component's draws within its reach of x, over the window's width."""
    shares = [
        (values.searchsorted(grid + reach) - values.searchsorted(grid - reach)) / len(values)
        for values, reach in zip(np.sort(drawn), reaches)
    ]
    return np.transpose(shares) / (2 * reaches)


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


def outlying(fit: Fit, x: np.ndarray, extras: dict[str, Any], is_noise: np.ndarray) -> np.ndarray:
    """(n,) whether each row is outside every component's outer ellipsoid, and noise or far out.

    Rows with covariates or errors have no one ellipsoid, so only noise counts for them.
    """
    measured = _places(fit).keys() - categories(fit).keys()
    kept = [j for j in fit.density.columns.kept if j in measured]
    if not kept or extras.keys() & {"covariates", "errors"}:
        return is_noise
    completed = fit.impute(Table(x, None, False), **extras) if np.isnan(x).any() else x
    n_observed = np.maximum((~np.isnan(x[:, kept])).sum(1), 1)
    means, covariances = moments(fit, np.empty(0), kept)
    nearest = np.full(len(x), np.inf)
    outside = np.ones(len(x), bool)
    for j, (mean, root) in enumerate(zip(means, np.linalg.cholesky(covariances))):
        squared = _squared_distances(completed[:, kept].astype(float) - mean, root)[-1]
        usual = _squared_distances(draws(fit, j)[:, kept] - mean, root)
        nearest = np.minimum(nearest, squared)
        outside &= squared > np.quantile(usual, OUTER_SHARE, axis=1)[n_observed - 1]
    # A component's own 99.9% would not do: heavy tails grow until they cover the outliers.
    return outside & (is_noise | (chdtrc(n_observed, nearest) < _OUTLYING))


def _squared_distances(offsets: np.ndarray, root: np.ndarray) -> np.ndarray:
    """(m, n) squared Mahalanobis lengths of (n, m) offsets, in the first 1, 2, ... columns."""
    return np.cumsum(solve_triangular(root, offsets.T, lower=True) ** 2, axis=0)
