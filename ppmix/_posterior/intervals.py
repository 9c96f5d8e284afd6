"""Corrected intervals without the rows, for `Fit.summary`.

The missing information is its expectation under the fitted mixture, taken over evenly spread
rows with the fitted labels' shares, and with each component's share of missing cells.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, gammaincinv, ndtri, stdtrit

from ppmix._fitted.record import Fitted
from ppmix._fitted.recorded import Recorded, inverse_scales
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
from ppmix.families.records import owners
from ppmix.guides import Components

_MOST_COUPLED = 700
_MOST_CELLS = 4 * 10**6
_MOST_ROWS_EACH = 4096
_FEWEST_ROWS_EACH = 128
#: Intervals for more parameters than this are refused: they take seconds for each 10,000.
MOST_PARAMETERS = 100_000
NEEDS_ROWS = "Intervals under this prior need the rows: use arviz.summary(fit.to_arviz(x))."


class Intervals(NamedTuple):
    """Central intervals. The last axis holds the lower and the upper end.

    Example:
        >>> fit = ppmix.fit(ppmix.datasets.faithful(), n_components=2)
        >>> fit.intervals(0.95).means.shape
        (2, 2, 2)
    """

    weights: np.ndarray  # (K, 2)
    means: np.ndarray  # (K, d, 2)
    sds: np.ndarray  # (K, d, 2) the roots of the diagonals of `covariances`
    df: np.ndarray | None  # (K, 2), where it is fitted
    noise_weight: np.ndarray | None  # (2,)
    parameters: dict[str, np.ndarray] | None = None  # (..., 2) for each latent site


def intervals(fit: Fitted, level: float) -> Intervals:
    """The guide's own marginals, each widened as linear response widens it."""
    check_numbers("level", level, low=0)
    if np.ndim(level) or level >= 1:
        raise ValueError(f"level must be one number between 0 and 1, such as 0.9, not {level!r}.")
    posterior = fit.posterior
    k = fit.n_components
    guide = posterior.guide
    counts = posterior.counts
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
    q = Conjugate.of(guide, counts, fit.data.total)
    ends = np.array([1 - level, 1 + level]) / 2
    at = _centre(q)
    information = MissingInformation(q, at, _typical_rows(fit, q, at), free_scatter(guide))
    widen = stretch(information, _MOST_COUPLED)
    weights = _weights(q, widen, ends)
    columns = fit.density.columns
    undithering = posterior.undithering(at.precision)
    each = [_component(columns, q, widen, j, undithering[j], ends) for j in range(k)]
    means, sds = np.stack(each, axis=1)
    if posterior.observed is not None:
        least = _of_observed_cells(posterior, q, narrowed(at.precision, undithering), ends)
        kept = columns.kept
        for found, bound in zip((means, sds), least):
            found[:, kept, 0] = np.minimum(found[:, kept, 0], bound[..., 0])
            found[:, kept, 1] = np.maximum(found[:, kept, 1], bound[..., 1])
    logs = [np.interp(ndtri(ends), *marginal) for marginal in marginals(q, widen)]
    df = q.df[:, None] * np.exp(logs) if q.df is not None and logs else None
    return Intervals(weights[:k], means, sds, df, weights[k] if len(weights) > k else None)


def _widening(widen: Stretch, index: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """(n, 1) corrected sd / mean-field sd, of quantities with (n, p) gradients at `index`."""
    coupled = np.isin(index, widen.coupled)
    jointly = gradients[:, coupled] @ widen.matrix[np.searchsorted(widen.coupled, index[coupled])]
    after = (jointly**2).sum(1) + gradients**2 @ np.where(coupled, 0, widen.diagonal[index] ** 2)
    before = (gradients**2).sum(1)
    return np.sqrt(np.divide(after, before, out=np.ones(len(after)), where=before > 0))[:, None]


def _weights(q: Conjugate, widen: Stretch, ends: np.ndarray) -> np.ndarray:
    """(weights, 2) from the Beta with each weight's mean m and corrected variance.

    Its concentration is (1 - m) / (m Var ln weight).
    """
    concentration = q.concentration
    size = len(q.paths)
    if size == 1 or not concentration.size:
        return np.full((size, 2), 1 / size)
    entries = concentration / concentration.sum(-1, keepdims=True)
    mean = np.exp(q.paths @ np.log(entries).ravel())[:, None]
    gradients = q.weight_scores
    log_variance = _widening(widen, np.arange(concentration.size), gradients) ** 2
    log_variance *= (gradients**2).sum(1, keepdims=True)
    total = np.maximum((1 - mean) / mean / log_variance, 1e-3)
    return betaincinv(total * mean, total * (1 - mean), ends)


def _component(
    columns: Columns,
    q: Conjugate,
    widen: Stretch,
    k: int,
    undithering: np.ndarray,
    ends: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """A mean's Student-t and a variance's inverse Gamma, in each of the user's columns.

    With s^2 an entry on the diagonal of (E T)^-1, and t = dof - b + 1:

        mean ~ m + s sqrt(dof / (t strength)) StudentT(t)
        variance ~ s^2 dof / ChiSquare(t)

    Both (d, 2) intervals are then widened about their centres, the second on the log scale.
    """
    row, column = q.triangle
    d = q.mean.shape[1]
    size = q.root.shape[-1]
    free_k = k % len(q.root)
    precision_index = q.index.precisions[free_k]
    # Each column, as a combination of the component's whitened ones.
    inverse = (
        np.linalg.inv(np.broadcast_to(q.root[free_k], (d // size, size, size))) @ undithering.mT
    )
    loading = columns.widen(blocks.dense(inverse[None])[0], shift=False).T
    sd = np.sqrt((loading**2).sum(1, keepdims=True))
    unit = (loading / np.maximum(sd, 1e-300)).reshape(len(sd), -1, size)
    gradients = unit[..., row] * unit[..., column] * 2 / q.repeats
    if q.root.shape[1] == 1:
        gradients = gradients.sum(1, keepdims=True)
    gradients = (gradients * q.scale[precision_index]).reshape(len(sd), -1)

    dof = q.dof[free_k, 0]
    t_dof = dof - size + 1
    half_width = sd * stdtrit(t_dof, ends) * np.sqrt(dof / t_dof / q.strength[k])
    log_variance = np.log(dof / 2 / gammaincinv(t_dof / 2, ends[::-1]))
    log_centre = np.log(dof / t_dof)
    deviation = (log_variance - log_centre) * _widening(widen, precision_index.ravel(), gradients)
    means = columns.widen(q.mean[k])[:, None] + half_width * _widening(
        widen, q.index.means[k], loading
    )
    return means, sd * np.exp((log_centre + deviation) / 2)


def _of_observed_cells(
    posterior: Recorded, q: Conjugate, precision: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(K, d, 2) intervals for the means and sds that no others may be narrower than.

    A column's residual, given the others, is known only from its observed cells and the prior.
    Where those are few, the tails are heavier than a linear correction makes them.
    """
    size = precision.shape[-1]
    prior_rows = q.mean_prior_rows[:, None]
    strength = prior_rows + (q.strength[:, None] - prior_rows) * posterior.shares
    dof = (q.dof[:, :1] - posterior.unobserved_rows())[..., None]
    marginal_variance = blocks.diagonal(blocks.inverse(precision))[..., None]
    # With no prior, a regression passes through so few cells exactly, and explains nothing.
    n_observed = posterior.counts[:, None] * posterior.shares + q.guide.prior_rows
    residual = np.where(
        n_observed[..., None] < size + 0.5,
        marginal_variance,
        1 / blocks.diagonal(precision)[..., None],
    )
    dof = np.maximum(dof, size)
    t_dof = dof - size + 1
    half_width = stdtrit(t_dof, ends) * np.sqrt(residual * dof / t_dof / strength[..., None])
    explained = np.maximum(marginal_variance - residual, 0)
    variance = explained + residual * dof / 2 / gammaincinv(t_dof / 2, ends[::-1])
    return q.mean[..., None] + half_width, np.sqrt(variance)


def _centre(q: Conjugate) -> Components:
    """The mixture at the guide's means."""
    fitted = q.guide.components()
    at = Components.gaussian(fitted.weight, q.mean, inverse_scales(fitted))
    if fitted.log_noise is not None:
        at = at._replace(log_noise=float(np.log(max(1 - at.weight.sum(), 1e-300))))
    half = None if q.df is None else q.df / 2
    return at._replace(shape=half, rate=half, owner=fitted.owner)


def _typical_rows(fit: Fitted, q: Conjugate, at: Components) -> Rows:
    """Quasi-random rows from each component, weighted to stand for the fitted ones."""
    k, d = q.mean.shape
    census = fit.census
    noise = q.guide.observation.noise
    n = int(np.clip(_MOST_CELLS // (k * q.size), _FEWEST_ROWS_EACH, _MOST_ROWS_EACH))
    uniform = _evenly_spread(n, d + 2)
    white = ndtri(uniform[:, :d])
    if n > 2 * d:
        white -= white.mean(0)
        white = white @ np.linalg.inv(np.linalg.cholesky(white.T @ white / n)).T
    roots = np.linalg.cholesky(blocks.inverse(at.precision))
    groups = []
    for j, root in enumerate(roots):
        offsets = white @ root[0].T if len(root) == 1 else white * root[:, 0, 0]
        if q.df is not None:
            scales = gammaincinv(q.df[j] / 2, uniform[:, d, None]) / (q.df[j] / 2)
            offsets /= np.sqrt(np.maximum(scales, 1e-30))
        groups.append(q.mean[j] + offsets)
    shares = at.weight
    if noise is not None:
        groups.append(noise.quantile(np, uniform[:, :d]))
        shares = np.append(shares, np.exp(at.log_noise))

    n_classes = len(census.labelled)
    pattern = np.searchsorted(np.cumsum(census.pattern_shares)[:-1], uniform[:, d + 1])
    holes = np.tile(census.patterns[pattern], (len(groups), 1, 1))
    if fit.observed is not None:
        # Each component loses as many cells as its rows did, first where the patterns lack them.
        rank = (holes[0] + np.random.default_rng(0).random((n, d))).argsort(0).argsort(0)
        holes[:k] = rank >= n * fit.observed[:, None] - 1e-6
    x = np.where(holes, np.nan, groups)
    owner = owners(at.owner, k, n_classes)
    owned = np.flatnonzero(owner >= 0)
    within = at.weight[owned] / np.bincount(owner[owned], at.weight[owned])[owner[owned]]
    x = np.concatenate([x, x[owned]])
    unlabelled = max(fit.data.total - census.labelled.sum(), 0)
    weight = np.r_[shares * unlabelled, census.labelled[owner[owned]] * within]
    label = np.r_[np.full(len(groups), -1), owner[owned]]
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
