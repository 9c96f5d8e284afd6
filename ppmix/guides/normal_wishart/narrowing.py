"""A prior of its own for a component that is far narrower than the rest.

A shared scatter would dissolve such a component. So a model may multiply both the scatter S and the
mean precision beta by a (K,) param s, the narrowing:

    T_k ~ Wishart(dof, s_k S)        mean_k ~ Normal(mean, (s_k beta T_k)^-1)

Then s_k T_k has the shared prior. s_k is 1 unless the evidence asks for another value.
"""

import numpy as np

from ppmix._util import blocks
from ppmix.families.elliptical.records import Statistics
from ppmix.guides.normal_wishart.conjugate import Conjugate

# A component may take a narrowing if its variance is below this share of the typical one.
_NARROW = 0.25
# Below this share, a component's scatter may be less than the rounding error of its sums.
_DOUBTFUL = 0.01


def choose(prior: Conjugate, stats: Statistics, least: float) -> np.ndarray | None:
    """(K,) first values above `least`, or None if no component gains ln N of evidence by one."""
    variance = _relative_variance(prior, stats)
    typical = np.quantile(variance, 0.5, weights=stats.count + 1e-9, method="inverted_cdf")
    # Rows that coincide have no width to learn.
    has_width = (stats.mass > 2 + prior.n_located) & (variance > least)
    is_narrow = has_width & (variance < _NARROW * min(typical, 1))
    if not is_narrow.any():
        return None
    gain = log_evidence(prior, stats, np.where(is_narrow, variance, 1))
    gain -= log_evidence(prior, stats, np.ones(len(variance)))
    is_narrow &= gain > np.log(stats.total + 1)
    return np.where(is_narrow, variance, 1) if is_narrow.any() else None


def kept(factor: Conjugate, stats: Statistics, least: float) -> np.ndarray | None:
    """(K,) the narrowing, reset to 1 where a component has shrunk to a point; None if all are 1.

    The evidence of such a component, as on one row of great weight, would rise without limit.
    """
    narrowing = np.where(_relative_variance(factor, stats) > least, factor.q.narrowing, 1)
    return narrowing if (narrowing != 1).any() else None


def _relative_variance(prior: Conjugate, stats: Statistics) -> np.ndarray:
    """(K,) dof tr(W_k S^-1) / (n_k - 1) d, with W_k the scatter of a component's n_k rows.

    It is 0 where rounding leaves W_k so negative in some direction that a prior so narrow fails.
    """
    stats = prior.without_slopes(stats, np.zeros(len(stats.mass)))
    shift = stats.first / np.maximum(stats.pull, 1e-100)[:, None]
    within = stats.second - blocks.outer(stats.first, shift, prior.size)
    trace = (within * blocks.inverse(prior.scatter)).sum((1, 2, 3))
    variance = prior.dof * trace / (np.maximum(stats.mass - prior.n_located, 1) * shift.shape[1])
    for k in np.flatnonzero(variance < _DOUBTFUL):
        try:
            blocks.log_det(within[k] + variance[k] / 100 * prior.scatter[0])
        except np.linalg.LinAlgError:
            variance[k] = 0
    return variance


def log_evidence(prior: Conjugate, stats: Statistics, narrowing: np.ndarray) -> np.ndarray:
    """(K,) the terms of each component's log evidence that depend on its narrowing s.

    With m columns in its free blocks, and the posterior's beta_k, dof_k and S_k, they are

        (m dof + d) / 2 ln s - d / 2 ln beta_k - dof_k / 2 ln|S_k|
    """
    _, mean_precision, scatter = prior.updated(stats, narrowing)
    dof = prior.dof + prior.rows_per_block(stats.mass)
    log_det = np.log(mean_precision) + prior.log_det_slopes(stats, narrowing)
    twice = _power(prior) * np.log(narrowing) - prior.n_columns * log_det
    return (twice - (dof * blocks.log_det(scatter)).sum(1)) / 2


def learn(factor: Conjugate, least: float) -> np.ndarray:
    """(K,) the H-step, for the components that have a narrowing:

    s = (m dof + d) / (tr(S E T) + beta E (mean - prior mean)' T (mean - prior mean))
    """
    cost = (factor.scatter * factor.q.precision).sum((1, 2, 3))
    cost += factor.location_cost(None)
    return np.where(factor.narrowing == 1, 1, np.maximum(_power(factor) / cost, least))


def _power(prior: Conjugate) -> float:
    """m dof + d: twice the power of s in a component's prior density. Each slope adds d."""
    return prior.dof * prior.size * prior.scatter.shape[1] + prior.n_columns * prior.n_located
