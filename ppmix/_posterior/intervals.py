"""Corrected intervals of a closed-form fit, without its rows.

The missing information is its expectation under the fitted mixture, taken over `typical_rows`.
Weights, and the means and sds of numeric columns, have the guide's own marginals, widened as linear
response widens them. All else has the quantiles of stretched draws.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ppmix._fitted.record import Fitted
from ppmix._posterior import weight_intervals
from ppmix._posterior.charts.base import Point
from ppmix._posterior.charts.groups import GroupsChart
from ppmix._posterior.conjugate import Conjugate, is_conjugate
from ppmix._posterior.elliptical_intervals import means_and_sds
from ppmix._posterior.information import MissingInformation
from ppmix._posterior.scatter import free_scatter, loosened
from ppmix._posterior.skew import marginals, skewed
from ppmix._posterior.stretch import Stretch, stretch
from ppmix._posterior.typical import centre, typical_rows
from ppmix.data.columns import Columns
from ppmix.guides import Dirichlet, Guide

_MOST_COUPLED = 700
# 4,000 draws give the end of a 90% interval to within a thirtieth of a standard deviation.
_MOST_DRAWS = 4000
_FEWEST_DRAWS = 200
_MOST_DRAWN_CELLS = 10**7
#: Intervals for more parameters than this are refused: they take seconds for each 10,000.
MOST_PARAMETERS = 100_000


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
    group_weights: dict[Hashable, np.ndarray] | None = None  # (K, 2) for each group
    parameters: dict[str, np.ndarray] | None = None  # (..., 2) for each latent site


def n_parameters(guide: Guide, k: int) -> int:
    """Those of k components, and the weights of any groups."""
    return guide.n_parameters(k) + (0 if guide.groups is None else k * len(guide.groups.shares))


def linear_response(fit: Fitted) -> tuple[Conjugate, Stretch]:
    """The guide in its coordinates, and the stretch that corrects it."""
    posterior = fit.posterior
    guide = loosened(posterior.guide, posterior.counts)
    q = Conjugate.of(guide, posterior.counts, fit.data.total)
    at = centre(guide)
    information = MissingInformation(q, at, typical_rows(fit, q, at), free_scatter(guide))
    return q, stretch(information, _MOST_COUPLED)


def intervals(fit: Fitted, level: float, of_sites: bool = True) -> Intervals:
    """For a guide with `has_known_prior`. They have `parameters` if `of_sites`."""
    k = fit.n_components
    posterior = fit.posterior
    if (size := n_parameters(posterior.guide, k)) > MOST_PARAMETERS:
        raise ValueError(
            f"The fit has {size:,} parameters, and intervals are limited to {MOST_PARAMETERS:,}. "
            "Use fewer columns or groups, or covariance='diag'."
        )
    q, widen = linear_response(fit)
    guide = q.guide
    posterior = posterior._replace(guide=guide)
    ends = np.array([1 - level, 1 + level]) / 2

    kinds = guide.observation.kinds
    columns = fit.density.columns
    point = _stretched_draws(q, widen) if of_sites or kinds is not None else Point({}, {}, ends[:0])
    sites = {name: _quantiles(values, ends) for name, values in point.sites.items() if of_sites}

    by_group = None
    if isinstance(q.weights, GroupsChart):
        weights, each = weight_intervals.of_groups(q.weights, widen, ends)
        by_group = dict(zip(fit.density.extras.groups, each[:, :k]))
        sites[q.weights.factor.sites[1].name] = each
    else:
        log_variance = widen.variances(q.weights.where, q.weights.gradients)
        weights = weight_intervals.of_weights(q.weights.mean, log_variance, ends)
        if isinstance(q.weights.factor, Dirichlet):
            sites[q.weights.factor.sites[0].name] = weights

    df = None
    spreads = None if kinds is None else _drawn_means_and_sds(guide, point, columns, ends)
    if q.numeric is not None:
        own = columns if kinds is None else Columns.all(None, len(kinds.numeric))
        of_amounts = means_and_sds(posterior.of_amounts, q.numeric, widen, own, ends)
        precisions, means = q.numeric.prior.sites[:2]
        sites[means.name] = of_amounts[0][:, own.kept].reshape(*means.shape, 2)
        if kinds is None or spreads is None:
            spreads = of_amounts
        else:
            is_plain = np.isnan(kinds.spikes).all(1)
            spreads[:, :, columns.kept[kinds.numeric[is_plain]]] = of_amounts[:, :, is_plain]
        logs = [np.interp(ndtri(ends), *marginal) for marginal in marginals(q, widen)]
        if q.numeric.df is not None and logs:
            df = q.numeric.df[:, None] * np.exp(logs)
            site = guide.factor("tails").sites[0]
            sites[site.name] = df.reshape(*site.shape, 2)
        if q.numeric.basis is not None and of_sites:
            shift = point.sites[q.numeric.prior.sites[2].name] @ q.numeric.basis.centre
            sites["intercepts"] = _quantiles(point.fields["mean"] - shift, ends)
        if not is_conjugate(guide):
            # A free rate of the latent scales leaves only its ratio to each precision known.
            sites.pop(precisions.name, None)
    assert spreads is not None
    return Intervals(
        weights=weights[:k],
        means=spreads[0][:, columns.measured],
        sds=spreads[1][:, columns.measured],
        df=df,
        noise_weight=weights[k] if len(weights) > k else None,
        group_weights=by_group,
        parameters=sites if of_sites else None,
    )


def _stretched_draws(q: Conjugate, widen: Stretch) -> Point:
    """Of all but the groups' own weights. They are the same on every call."""
    family = q.guide.observation
    k = len(q.guide.components().weight)
    row = family.block_size if family.kinds is None else family.n_columns
    cells = max(q.size, k * family.n_columns * row)
    n = int(np.clip(_MOST_DRAWN_CELLS // cells, _FEWEST_DRAWS, _MOST_DRAWS))
    mean_field = q.sample(n, np.random.default_rng(0), of_groups=False)
    return q.point(skewed(q, widen, widen(mean_field))[0])


def _quantiles(draws: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(..., 2) of (S, ...) draws."""
    return np.moveaxis(np.quantile(draws, ends, axis=0), 0, -1)


def _drawn_means_and_sds(
    guide: Guide, point: Point, columns: Columns, ends: np.ndarray
) -> np.ndarray:
    """(2, K, all columns, 2). The family takes S draws as S x K components."""
    family = guide.observation
    n = len(point.log_ratio)
    fields = {name: np.concatenate(v) for name, v in point.fields.items() if name != "weight"}
    size = len(next(iter(fields.values())))
    at = family.components(weight=np.ones(size), log_weight=np.zeros(size), **fields)
    means = columns.widen(family.locations(at)[0])
    sds = np.sqrt(np.maximum(family.covariances(family.terms(at)).variances(columns), 0))
    return np.array([_quantiles(each.reshape(n, -1, len(columns)), ends) for each in (means, sds)])
