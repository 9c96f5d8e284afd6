"""Rows that stand for the fitted ones, made from the fit alone.

They are drawn from each component, with the fitted shares of labels, groups and missing cells, and
with covariates and errors from the fit's `Profile`.
"""

from dataclasses import replace
from math import isqrt

import numpy as np
from scipy.special import gammaincinv, ndtri

from ppmix._fitted.record import Fitted
from ppmix._fitted.recorded import inverse_scales
from ppmix._posterior.charts.elliptical import EllipticalChart
from ppmix._posterior.conjugate import Conjugate, has_known_prior
from ppmix._posterior.information import with_counts
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.profile import Profile
from ppmix.data.rows import Rows
from ppmix.families.abilities import Ellipsoids, Regresses
from ppmix.families.records import OwnComponents, owners
from ppmix.guides import Components, Guide

_MOST_CELLS = 4 * 10**6
# For each component, or for each component in each group.
_MOST_EVEN_ROWS = 4096
_MOST_RANDOM_ROWS = 16_384
_FEWEST_ROWS = 128
_FEWEST_ROWS_IN_A_GROUP = 8
_MOST_ROWS_IN_GROUPS = 2**15
# A Student-t row with an error is integrated over its latent scale.
_QUADRATURE_COST = 8


def profile_of(guide: Guide, sample: Rows) -> Profile | None:
    """What a fit keeps of its rows' covariates and errors, if its intervals are to need that."""
    family = guide.observation
    is_needed = has_known_prior(guide) and isinstance(family.of_amounts, Regresses)
    if not is_needed:
        return None
    at = guide.components()
    chances = DataPass(sample, family).each_row(at, bodies.probabilities)
    return Profile.of(sample, chances[:, : len(at.weight)])


def centre(guide: Guide) -> OwnComponents:
    """The mixture at the guide's means."""
    at = guide.observation.at_point(guide.components())
    noise = None if at.log_noise is None else float(np.log(max(1 - at.weight.sum(), 1e-300)))
    at = at._replace(log_weight=np.log(at.weight), log_noise=noise)
    if guide.groups is None:
        return at
    return at._replace(group_offset=guide.groups.offsets(predictive=True))


def typical_rows(fit: Fitted, q: Conjugate, at: OwnComponents) -> Rows:
    """Equally many from each component and from any noise, with weights."""
    family = q.guide.observation
    k = fit.n_components
    d = family.n_columns
    is_even = isinstance(family, Ellipsoids)
    shares = at.weight if at.log_noise is None else np.append(at.weight, np.exp(at.log_noise))
    affordable = _MOST_CELLS // (k * q.size)
    most = _MOST_EVEN_ROWS if is_even else _MOST_RANDOM_ROWS
    if "errors" in fit.density.extras.names and fit.df is not None:
        affordable = min(affordable, most) // _QUADRATURE_COST
    n = int(np.clip(affordable, _FEWEST_ROWS, most))
    weight = np.broadcast_to(shares[:, None] / n, (len(shares), n))
    groups = {}
    if q.groups is not None:
        n_groups = len(q.groups.mean)
        each = min(n, min(affordable, _MOST_ROWS_IN_GROUPS) // n_groups)
        each = max(each, _FEWEST_ROWS_IN_A_GROUP, _FEWEST_ROWS // n_groups)
        n = each * n_groups
        weight = (q.groups.mean.T * q.groups.factor.shares / each).repeat(each, axis=1)
        groups["groups"] = np.arange(n_groups, dtype=np.int32).repeat(each)

    rng = np.random.default_rng(0)
    uniform = _evenly_spread(n, d + 2)
    extras = [_extras(fit, q.numeric, min(j, k - 1), n, rng) | groups for j in range(len(shares))]
    if is_even:
        cells = _even_cells(at, uniform)
    else:
        terms = family.terms(at)
        cells = [family.draw_given(terms, np.full(n, j), extras[j], rng) for j in range(k)]
    if family.noise is not None:
        cells.append(family.noise.quantile(np, uniform[:, :d]))
    x = np.where(_holes(fit, len(cells), uniform[:, d + 1]), np.nan, cells).reshape(-1, d)
    joined = {name: np.concatenate([part[name] for part in extras]) for name in extras[0]}
    rows = _labelled(fit, at, Rows(x, weight.ravel(), extras=joined), n)
    return rows if fit.observed is None else with_counts(rows, family, at, fit.posterior.counts)


def _extras(
    fit: Fitted, numeric: EllipticalChart | None, k: int, n: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """The covariates and errors of n rows in component k."""
    if fit.profile is None or numeric is None:
        return {}
    extras = fit.profile.typical(k, n, rng)
    basis = numeric.basis
    if basis is None or not basis.rank:
        return extras
    # The guide counts the information of these moments, and the missing part is taken from that.
    mean, covariance = numeric.covariate_moments(k, fit.posterior.counts[k])
    drawn = basis.whitened(extras["covariates"])
    drawn -= drawn.mean(0)
    whitened = mean + drawn @ _power(drawn.T @ drawn / n, -0.5) @ _power(covariance, 0.5)
    return extras | {"covariates": basis.centre + whitened @ basis.colouring[:, : basis.rank].T}


def _power(covariance: np.ndarray, power: float) -> np.ndarray:
    values, axes = np.linalg.eigh(covariance)
    return axes * np.maximum(values, 1e-12) ** power @ axes.T


def _even_cells(at: Components, uniform: np.ndarray) -> list[np.ndarray]:
    """(n, d) quasi-random rows of each ellipsoid, which need fewer than random ones."""
    n, d = len(uniform), at.mean.shape[1]
    white = ndtri(uniform[:, :d])
    if n > 2 * d:
        white -= white.mean(0)
        white = white @ np.linalg.inv(np.linalg.cholesky(white.T @ white / n)).T
    cells = []
    for j, root in enumerate(np.linalg.cholesky(blocks.inverse(inverse_scales(at)))):
        offsets = white @ root[0].T if len(root) == 1 else white * root[:, 0, 0]
        if at.shape is not None:
            scales = gammaincinv(at.shape[j], uniform[:, d, None]) / at.shape[j]
            offsets /= np.sqrt(np.maximum(scales, 1e-30))
        cells.append(at.mean[j] + offsets)
    return cells


def _holes(fit: Fitted, n_parts: int, uniform: np.ndarray) -> np.ndarray:
    """(n_parts, n, d) the missing cells of each component's rows, and of the noise's."""
    census = fit.census
    pattern = np.searchsorted(np.cumsum(census.pattern_shares)[:-1], uniform)
    holes = np.tile(census.patterns[pattern], (n_parts, 1, 1))
    if fit.observed is None:
        return holes
    # Each component loses as many cells as its rows did, first where the patterns lack them.
    rank = (holes[0] + np.random.default_rng(0).random(holes[0].shape)).argsort(0).argsort(0)
    is_lost = rank >= len(uniform) * fit.observed[:, None] - 1e-6
    if (kinds := fit.density.family.kinds) is not None:
        # A cell at a spike counts as unobserved, and the components draw those themselves.
        spiked = kinds.numeric[~np.isnan(kinds.spikes).all(1)]
        is_lost[..., spiked] = holes[0][:, spiked]
    holes[: len(is_lost)] = is_lost
    return holes


def _labelled(fit: Fitted, at: OwnComponents, rows: Rows, n: int) -> Rows:
    """From n rows of each component, whose weights sum to 1: all of them, then labelled copies."""
    labelled = fit.census.labelled
    unlabelled = max(fit.data.total - labelled.sum(), 0)
    if not labelled.size:
        return replace(rows, weight=rows.weights * unlabelled)
    owner = owners(at.owner, fit.n_components, len(labelled))
    owned = np.flatnonzero(owner >= 0)
    per_weight = labelled / np.bincount(owner[owned], at.weight[owned])
    copies = rows.take((owned[:, None] * n + np.arange(n)).ravel())
    label = owner[owned].repeat(n)
    both = rows.joined(copies)
    scale = np.r_[np.full(len(rows), unlabelled), per_weight[label]]
    return replace(both, weight=both.weights * scale, label=np.r_[np.full(len(rows), -1), label])


def _evenly_spread(n: int, d: int) -> np.ndarray:
    """(n, d) points of the unit cube: multiples of the primes' square roots, modulo 1."""
    candidates = range(2, 20 * (d + 2))
    primes = [p for p in candidates if all(p % f for f in range(2, isqrt(p) + 1))][:d]
    points = np.outer(np.arange(1, n + 1), np.sqrt(primes)) % 1
    return (points.argsort(0).argsort(0) + 0.5) / n
