"""Beta marginals for the weights, with the variances of linear response."""

import numpy as np
from scipy.special import betaincinv, erfcx

from ppmix._posterior.charts.groups import GroupsChart
from ppmix._posterior.stretch import Stretch


def of_weights(mean: np.ndarray, log_variance: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """(..., 2) from the Beta with each weight's mean m, and (1 - m) / (m Var ln weight) rows.

    A weight that cannot vary is its own interval.
    """
    varies = (log_variance > 0) & (mean < 1)
    total = np.maximum((1 - mean) / mean / np.where(varies, log_variance, 1), 1e-3)
    found = betaincinv((total * mean)[..., None], (total * (1 - mean))[..., None], ends)
    return np.where(varies[..., None], found, mean[..., None])


def of_groups(q: GroupsChart, widen: Stretch, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(K, 2) of the pooled weights, and (G, K, 2) of the groups'. Any noise is among the K."""
    assert widen.groups is not None
    root, slopes = widen.groups
    alone = ((q.gradients @ root) ** 2).sum(2)
    shared = q.gradients @ slopes @ widen.matrix
    shrunk = _overshrinking(q, root)[:, None] * ((q.gradients @ root @ root) ** 2).sum(2)
    pooled = q.factor.shares @ q.mean
    part = q.factor.shares[:, None] * q.mean / pooled
    of_pooled = (part**2 * alone).sum(0) + ((part[..., None] * shared).sum(0) ** 2).sum(1)
    of_each = alone + (shared**2).sum(2) + shrunk
    return of_weights(pooled, of_pooled, ends), of_weights(q.mean, of_each, ends)


def _overshrinking(q: GroupsChart, root: np.ndarray) -> np.ndarray:
    """(G,) the curvature by which each group's error exceeds what its learned prior allows for.

    Where components overlap, a group's expected counts vary less than its true ones, and so the
    ELBO takes the groups to be too alike. In a group's coordinates, let the prior have the
    curvature p, and the posterior p + o along some axis. If the groups really vary rho times as
    much as that prior says, the estimate's offset from the base measure and its error have the
    variances

        (rho o^2 / p + o) / (p + o)^2        (rho p + o) / (p + o)^2

    The first, summed over all axes and groups, gives rho with a standard error. The result is
    (rho - 1) p, at the mean of that normal above 1.
    """
    alpha = q.factor.group_concentration
    total = q.concentration.sum(1)
    is_common = alpha == alpha.max()
    if not q.factor.learned or len(q.base) == 1 or is_common.sum() == 1:
        return np.zeros(len(alpha))
    prior = (alpha / total)[:, None]
    # One axis scales all of a group's Gammas. Its curvature is 1, the highest, and it is left out.
    curvature = np.linalg.eigvalsh(root)[:, 1:] ** -2.0
    observed = np.maximum(curvature - prior, 0)
    squares = total * ((q.mean - q.base) ** 2 / q.base).sum(1)
    excess = prior[:, 0] * (squares - (observed / curvature**2).sum(1))
    expected = max(((observed / curvature)[is_common] ** 2).sum(), 1e-100)
    rho = excess[is_common].sum() / expected
    each = (max(rho, 1) * observed + prior) * observed / curvature**2
    # With two groups, the guide's doubt of the base measure has kept alpha low enough already.
    error = np.sqrt(2 * (each[is_common] ** 2).sum()) / expected * (1 - 2 / is_common.sum())
    beyond = max(rho - 1, 0)
    if error > 0:
        beyond = rho - 1 + error * np.sqrt(2 / np.pi) / erfcx((1 - rho) / error / np.sqrt(2))
    return is_common * prior[:, 0] * np.clip(beyond, 0, alpha.max())
