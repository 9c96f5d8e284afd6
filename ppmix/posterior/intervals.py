"""Corrected intervals without the rows, for `Fit.summary`.

The missing information is its expectation under the fitted mixture, taken over evenly spread
rows with the fitted labels' shares and patterns of missing cells.
"""

from math import isqrt
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

from ppmix import blocks
from ppmix.arguments import check_numbers
from ppmix.data.rows import Rows
from ppmix.guides import Components
from ppmix.posterior.conjugate import Conjugate, has_known_prior
from ppmix.posterior.information import MissingInformation
from ppmix.posterior.scatter import free_scatter, loosened
from ppmix.posterior.skew import marginals
from ppmix.posterior.stretch import Stretch, stretch

if TYPE_CHECKING:
    from ppmix.result import Fit

_MOST_COUPLED = 700
_MOST_CELLS, _MOST_ROWS_EACH, _FEWEST_ROWS_EACH = 4 * 10**6, 4096, 128
#: Intervals for more parameters than this are refused: they take seconds for each 10,000.
MOST_PARAMETERS = 100_000
NEEDS_ROWS = "Intervals under this prior need the rows: use arviz.summary(fit.to_arviz(x))."


class Intervals(NamedTuple):
    """Central intervals. The last axis holds the lower and the upper end."""

    weights: np.ndarray  # (K, 2)
    means: np.ndarray  # (K, d, 2)
    sds: np.ndarray  # (K, d, 2) the roots of the diagonals of `covariances`
    df: np.ndarray | None  # (K, 2), where it is fitted
    noise_weight: np.ndarray | None  # (2,)


def intervals(fit: "Fit", level: float) -> Intervals:
    """The guide's own marginals, each widened as linear response widens it."""
    check_numbers("level", level, low=0)
    if np.ndim(level) or level >= 1:
        raise ValueError(f"level must be one number between 0 and 1, such as 0.9, not {level!r}.")
    guide, k = fit.declaration.guide, fit.n_components
    if not has_known_prior(guide):
        raise ValueError(NEEDS_ROWS)
    if (size := guide.n_parameters(k)) > MOST_PARAMETERS:
        raise ValueError(
            f"The fit has {size:,} parameters, and intervals are limited to {MOST_PARAMETERS:,}. "
            "Use fewer columns, or covariance='diag'."
        )
    guide = loosened(guide, fit.counts)
    q, ends = Conjugate.of(guide, fit.counts, fit.data.total), np.array([1 - level, 1 + level]) / 2
    at = _centre(fit, q)
    information = MissingInformation(q, at, _typical_rows(fit, q, at), free_scatter(guide))
    widen = stretch(information, _MOST_COUPLED)
    weights = _weights(q, widen, ends)
    means, sds = np.stack([_component(fit, q, widen, j, ends) for j in range(k)], axis=1)
    logs = [np.interp(ndtri(ends), *marginal) for marginal in marginals(q, widen)]
    df = q.df[:, None] * np.exp(logs) if q.df is not None and logs else None
    return Intervals(weights[:k], means, sds, df, weights[k] if len(weights) > k else None)


def _widening(widen: Stretch, index: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """(n, 1) corrected sd / mean-field sd, of quantities with (n, p) gradients at `index`."""
    coupled = np.isin(index, widen.coupled)
    jointly = gradients[:, coupled] @ widen.matrix[np.searchsorted(widen.coupled, index[coupled])]
    after = (jointly**2).sum(1) + gradients**2 @ (widen.diagonal[index] ** 2 * ~coupled)
    before = (gradients**2).sum(1)
    return np.sqrt(np.divide(after, before, out=np.ones(len(after)), where=before > 0))[:, None]


def _weights(q: Conjugate, widen: Stretch, ends: np.ndarray) -> np.ndarray:
    """The Beta with each weight's mean and corrected variance."""
    concentration, size = q.concentration, len(q.paths)
    if size == 1 or not concentration.size:
        return np.full((size, 2), 1 / size)
    entries = concentration / concentration.sum(-1, keepdims=True)
    mean = np.exp(q.paths @ np.log(entries).ravel())[:, None]
    gradients = q.weight_scores
    relative = _widening(widen, np.arange(concentration.size), gradients) ** 2
    relative *= (gradients**2).sum(1, keepdims=True)
    total = np.maximum((1 - mean) / mean / relative, 1e-3)
    return betaincinv(total * mean, total * (1 - mean), ends)


def _component(
    fit: "Fit", q: Conjugate, widen: Stretch, k: int, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A mean's Student-t and a variance's inverse Gamma, in each of the user's columns."""
    index, scale = q.cut(np.arange(len(q.scale))), q.cut(q.scale)
    (row, column), d, size, own = q.triangle, q.mean.shape[1], q.root.shape[-1], k % len(q.root)
    # Each column, as a combination of the component's whitened ones.
    inverse = np.linalg.inv(np.broadcast_to(q.root[own], (d // size, size, size)))
    loading = fit.density.columns.widen(blocks.dense(inverse[None])[0], shift=False).T
    sd = np.sqrt((loading**2).sum(1, keepdims=True))
    unit = (loading / np.maximum(sd, 1e-300)).reshape(len(sd), -1, size)
    gradients = unit[..., row] * unit[..., column] * (2 - (row == column))
    if q.root.shape[1] == 1:
        gradients = gradients.sum(1, keepdims=True)
    gradients = (gradients * scale.precisions[own]).reshape(len(sd), -1)

    dof = q.dof[own, 0]
    tail = dof - size + 1
    reach = sd * stdtrit(tail, ends) * np.sqrt(dof / tail / q.strength[k])
    log_variance = np.log(dof / 2 / gammaincinv(tail / 2, ends[::-1]))
    shift = np.log(dof / tail)
    spread = (log_variance - shift) * _widening(widen, index.precisions[own].ravel(), gradients)
    means = fit.means[k, :, None] + reach * _widening(widen, index.means[k], loading)
    return means, sd * np.exp((shift + spread) / 2)


def _centre(fit: "Fit", q: Conjugate) -> Components:
    shape = q.guide.components().precision.shape
    at = Components.gaussian(fit.weights, q.mean, np.broadcast_to(q.root @ q.root.mT, shape))
    half = None if q.df is None else q.df / 2
    return at._replace(shape=half, rate=half, log_noise=fit.density.components.log_noise)


def _typical_rows(fit: "Fit", q: Conjugate, at: Components) -> Rows:
    (k, d), census, noise = q.mean.shape, fit.census, q.guide.observation.noise
    n = int(np.clip(_MOST_CELLS // (k * len(q.scale)), _FEWEST_ROWS_EACH, _MOST_ROWS_EACH))
    spread = _evenly_spread(n, d + 2)
    white = ndtri(spread[:, :d])
    if n > 2 * d:
        white -= white.mean(0)
        white = white @ np.linalg.inv(np.linalg.cholesky(white.T @ white / n)).T
    roots, groups = np.linalg.cholesky(blocks.inverse(at.precision)), []
    for j, root in enumerate(roots):
        offsets = white @ root[0].T if len(root) == 1 else white * root[:, 0, 0]
        if q.df is not None:
            scales = gammaincinv(q.df[j] / 2, spread[:, d, None]) / (q.df[j] / 2)
            offsets /= np.sqrt(np.maximum(scales, 1e-30))
        groups.append(q.mean[j] + offsets)
    shares = fit.weights
    if noise is not None:
        groups.append(noise.quantile(np, spread[:, :d]))
        shares = np.append(shares, fit.noise_weight)

    n_classes = len(census.labelled)
    pattern = np.searchsorted(np.cumsum(census.pattern_shares)[:-1], spread[:, d + 1])
    x = np.where(census.patterns[pattern], np.nan, groups + groups[:n_classes])
    weight = np.r_[shares * max(fit.data.total - census.labelled.sum(), 0), census.labelled]
    label = np.r_[np.full(len(groups), -1), np.arange(n_classes)]
    return Rows(x.reshape(-1, d), weight.repeat(n) / n, label.repeat(n) if n_classes else None)


def _evenly_spread(n: int, d: int) -> np.ndarray:
    """(n, d) points of the unit cube: multiples of the primes' square roots, modulo 1."""
    candidates = range(2, 20 * (d + 2))
    primes = [p for p in candidates if all(p % f for f in range(2, isqrt(p) + 1))][:d]
    points = np.outer(np.arange(1, n + 1), np.sqrt(primes)) % 1
    return (points.argsort(0).argsort(0) + 0.5) / n
