"""Corrected intervals without the rows, for `Fit.summary`.

The missing information is its expectation under the fitted mixture, taken over evenly spread
rows with the fitted labels' shares, and with each component's share of missing cells.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

from ppmix._fitted.record import Fitted
from ppmix._fitted.recorded import Recorded
from ppmix._posterior.conjugate import Conjugate, has_known_prior
from ppmix._posterior.information import MissingInformation, with_counts
from ppmix._posterior.scatter import free_scatter, loosened
from ppmix._posterior.skew import marginals
from ppmix._posterior.stretch import Stretch, stretch
from ppmix._util import blocks
from ppmix._util.arguments import check_numbers
from ppmix.data.columns import Columns
from ppmix.data.rows import Rows
from ppmix.distributions.dither import narrowed
from ppmix.families.abilities import Ellipsoids, required
from ppmix.guides import Components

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


def intervals(fit: Fitted, level: float) -> Intervals:
    """The guide's own marginals, each widened as linear response widens it."""
    check_numbers("level", level, low=0)
    if np.ndim(level) or level >= 1:
        raise ValueError(f"level must be one number between 0 and 1, such as 0.9, not {level!r}.")
    posterior, k = fit.posterior, fit.n_components
    guide, counts = posterior.guide, posterior.counts
    required(guide.observation, Ellipsoids, "An interval")
    if not has_known_prior(guide):
        raise ValueError(NEEDS_ROWS)
    if (size := guide.n_parameters(k)) > MOST_PARAMETERS:
        raise ValueError(
            f"The fit has {size:,} parameters, and intervals are limited to {MOST_PARAMETERS:,}. "
            "Use fewer columns, or covariance='diag'."
        )
    guide = loosened(guide, counts)
    posterior = posterior._replace(guide=guide)
    q, ends = Conjugate.of(guide, counts, fit.data.total), np.array([1 - level, 1 + level]) / 2
    at = _centre(q)
    information = MissingInformation(q, at, _typical_rows(fit, q, at), free_scatter(guide))
    widen = stretch(information, _MOST_COUPLED)
    weights = _weights(q, widen, ends)
    columns, undithering = fit.density.columns, posterior.undithering(at.precision)
    each = [_component(columns, q, widen, j, undithering[j], ends) for j in range(k)]
    means, sds = np.stack(each, axis=1)
    if posterior.observed is not None:
        least = _of_observed_cells(posterior, q, narrowed(at.precision, undithering), ends)
        for found, bound in zip((means, sds), least):
            found[:, columns.kept] = _spanning(found[:, columns.kept], bound)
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
    columns: Columns,
    q: Conjugate,
    widen: Stretch,
    k: int,
    undithering: np.ndarray,
    ends: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """A mean's Student-t and a variance's inverse Gamma, in each of the user's columns."""
    index, scale = q.cut(np.arange(len(q.scale))), q.cut(q.scale)
    (row, column), d, size, own = q.triangle, q.mean.shape[1], q.root.shape[-1], k % len(q.root)
    # Each column, as a combination of the component's whitened ones.
    inverse = np.linalg.inv(np.broadcast_to(q.root[own], (d // size, size, size))) @ undithering.mT
    loading = columns.widen(blocks.dense(inverse[None])[0], shift=False).T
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
    means = columns.widen(q.mean[k])[:, None] + reach * _widening(widen, index.means[k], loading)
    return means, sd * np.exp((shift + spread) / 2)


def _of_observed_cells(
    posterior: Recorded, q: Conjugate, precision: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(K, d, 2) intervals for the means and sds that no others may be narrower than.

    What the other columns leave open of one is known only from its observed cells and the prior.
    Where those are few, the tails are heavier than a linear correction makes them.
    """
    size, given = precision.shape[-1], q.mean_prior_rows[:, None]
    strength = given + (q.strength[:, None] - given) * posterior.shares
    dof = (q.dof[:, :1] - posterior.unobserved_rows())[..., None]
    whole = blocks.diagonal(blocks.inverse(precision))[..., None]
    # With no prior, a regression passes through so few cells exactly, and explains nothing.
    behind = posterior.counts[:, None] * posterior.shares + q.guide.prior_rows
    residual = np.where(
        behind[..., None] < size + 0.5, whole, 1 / blocks.diagonal(precision)[..., None]
    )
    dof = np.maximum(dof, size)
    tail = dof - size + 1
    reach = stdtrit(tail, ends) * np.sqrt(residual * dof / tail / strength[..., None])
    variance = np.maximum(whole - residual, 0) + residual * dof / 2 / gammaincinv(
        tail / 2, ends[::-1]
    )
    return q.mean[..., None] + reach, np.sqrt(variance)


def _spanning(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The shortest intervals that hold both."""
    return np.stack([np.minimum(one, other)[..., 0], np.maximum(one, other)[..., 1]], axis=-1)


def _centre(q: Conjugate) -> Components:
    fitted = q.guide.components()
    precision = np.broadcast_to(q.root @ q.root.mT, fitted.precision.shape)
    at = Components.gaussian(fitted.weight, q.mean, precision)
    if fitted.log_noise is not None:
        at = at._replace(log_noise=float(np.log(max(1 - at.weight.sum(), 1e-300))))
    half = None if q.df is None else q.df / 2
    return at._replace(shape=half, rate=half)


def _typical_rows(fit: Fitted, q: Conjugate, at: Components) -> Rows:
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
    shares = at.weight
    if noise is not None:
        groups.append(noise.quantile(np, spread[:, :d]))
        shares = np.append(shares, np.exp(at.log_noise))

    n_classes = len(census.labelled)
    pattern = np.searchsorted(np.cumsum(census.pattern_shares)[:-1], spread[:, d + 1])
    holes = np.tile(census.patterns[pattern], (len(groups), 1, 1))
    if fit.observed is not None:
        # Each component loses as many cells as its rows did, first where the patterns lack them.
        rank = (holes[0] + np.random.default_rng(0).random((n, d))).argsort(0).argsort(0)
        holes[:k] = rank >= n * fit.observed[:, None] - 1e-6
    x = np.where(holes, np.nan, groups)
    x = np.concatenate([x, x[:n_classes]])
    weight = np.r_[shares * max(fit.data.total - census.labelled.sum(), 0), census.labelled]
    label = np.r_[np.full(len(groups), -1), np.arange(n_classes)]
    rows = Rows(x.reshape(-1, d), weight.repeat(n) / n, label.repeat(n) if n_classes else None)
    if fit.observed is None:
        return rows
    return with_counts(rows, q.guide.elliptical, at, fit.posterior.counts)


def _evenly_spread(n: int, d: int) -> np.ndarray:
    """(n, d) points of the unit cube: multiples of the primes' square roots, modulo 1."""
    candidates = range(2, 20 * (d + 2))
    primes = [p for p in candidates if all(p % f for f in range(2, isqrt(p) + 1))][:d]
    points = np.outer(np.arange(1, n + 1), np.sqrt(primes)) % 1
    return (points.argsort(0).argsort(0) + 0.5) / n
