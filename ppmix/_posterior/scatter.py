"""Allow for a learned Wishart prior, which would otherwise count the rows twice.

Under Jeffreys' prior, the scatter given the precisions T_k is Wishart(dof, sum T_k), or a
product of Gammas if it is diagonal. The H-step's value is the mean of that distribution.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.draws import is_elliptical
from ppmix._util import blocks
from ppmix.families.elliptical.structure import Structure
from ppmix.families.records import Array, Namespace
from ppmix.guides import Guide, NormalWishart
from ppmix.models import DNW

# As a share of a covariance. Less is not worth refitting for.
_NEGLIGIBLE = 0.02


class FreeScatter(NamedTuple):
    """The learned part of the Wishart's scatter. Entries on their floor stay fixed, and are 0."""

    scatter: np.ndarray  # (B', b, b)
    dof: float  # the prior's dof, times the number of precisions that share it
    is_full: bool
    structure: Structure
    narrowing: np.ndarray  # (K', 1, 1, 1) each precision times this has the shared prior
    released: float = 0.0  # how much less dof each precision has than in the prior that is freed

    def log_factor(self, xp: Namespace, precisions: Array) -> Array:
        """What integrating the scatter S out adds to the log prior of (..., K, B, b, b) precisions:

        (tr(S sum T_k) - dof ln|sum T_k| - released sum ln|T_k|) / 2
        """
        n_free = 1 if self.structure.is_tied else None
        each = precisions[..., :n_free, : len(self.scatter), :, :]
        total = (each * self.narrowing).sum(-4)
        if self.is_full:
            log_det = xp.linalg.slogdet(total)[1].sum(-1)
        else:
            is_free = self.scatter.diagonal(axis1=-2, axis2=-1) > 0
            log_det = xp.where(is_free, xp.log(xp.diagonal(total, axis1=-2, axis2=-1)), 0).sum(
                (-2, -1)
            )
        twice = (self.scatter * total).sum((-3, -2, -1)) - self.dof * log_det
        if self.released:
            twice -= self.released * xp.linalg.slogdet(each)[1].sum((-2, -1))
        return twice / 2


def honest_guide(fit: Fitted) -> Guide:
    """The fit's posterior guide under the prior that the draws assume, not yet refitted."""
    guide = loosened(_with_full_scatter(fit), fit.posterior.counts)
    if guide.factors is fit.posterior.guide.factors:
        return guide
    # Refitting must not learn the others again: the draws hold them.
    return _with_components(
        guide, learned={"scatter": guide.factor("components").learned["scatter"]}
    )


def freeing(fit: Fitted) -> FreeScatter | None:
    """What turns the prior of `fit.model` into that of `honest_guide`, with its scatter free."""
    if not is_elliptical(fit):
        return None
    guide = _with_full_scatter(fit)
    if (free := free_scatter(guide)) is None:
        return None
    released = _excess_dof(guide, fit.posterior.counts)
    return free._replace(dof=free.dof - released * len(fit.counts), released=released)


def loosened(guide: Guide, counts: np.ndarray) -> Guide:
    """The guide with its learned dof lowered, for the same assignments."""
    if not (released := _excess_dof(guide, counts)):
        return guide
    factor = cast(NormalWishart, guide.factor("components"))
    q = factor.q
    lost = factor.scatter * (released / factor.dof)
    if q.dof is not None:
        lost_by_each = factor.own_prior(q.narrowing)[1] * (released / factor.dof)
        scatter = q.dof[..., None, None] * blocks.inverse(q.precision) - lost_by_each
        new = factor.belief(q.mean, q.mean_precision, q.dof - released, scatter)
        q = q._replace(precision=new.precision, log_det=new.log_det, dof=new.dof)
    return _with_components(guide, q=q, dof=factor.dof - released, scatter=factor.scatter - lost)


def _excess_dof(guide: Guide, counts: np.ndarray) -> float:
    """How far to lower a learned dof, which pools a few covariances too much.

    It takes their mean and variance as known. With K of them of p entries each, the James-Stein
    rule multiplies the pooling, prior rows / (prior rows + rows), by ((K - 1) p - 2) / (K p).
    """
    factor = cast(NormalWishart, guide.factor("components"))
    free = free_scatter(guide)
    k = int((counts > 0.5).sum())
    if free is None or "dof" not in factor.learned or k < 2 or free.structure.is_tied:
        return 0.0
    prior_rows = float(factor.dof) - factor.size - 1
    entries = free.structure.n_parameters(1, factor.n_columns)
    if prior_rows <= 0 or not blocks.diagonal(free.scatter[None]).all():
        return 0.0
    rows = counts.sum() / k * (factor.n_columns if free.structure.is_spherical else 1)
    best = prior_rows / (prior_rows + rows)
    pooling = best * max((k - 1) * entries - 2, 0) / (k * entries)
    excess = prior_rows - rows * pooling / (1 - pooling) if best - pooling > _NEGLIGIBLE else 0.0
    return min(excess, float(factor.dof) - factor.learned["dof"].low)


def _with_components(guide: Guide, **changes: Array) -> Guide:
    factors = (replace(f, **changes) if "components" in f.roles else f for f in guide.factors)
    return replace(guide, factors=tuple(factors))


def _with_full_scatter(fit: Fitted) -> Guide:
    """The fit's guide, set to learn a full scatter if ppmix chose a diagonal one for it.

    The rows made that choice too. It pulls weak correlations to 0 with the weight of many rows.
    """
    guide = fit.posterior.guide
    model = fit.declaration.function
    factor = guide.factor("components")
    free = free_scatter(guide)
    d = guide.observation.block_size
    if not isinstance(model, DNW) or d == 1 or free is None or np.count_nonzero(free.scatter) != d:
        return guide
    if len(replace(model, covariance="full").candidates(fit.data)) == 1:
        return guide
    opened = {"scatter": factor.learned["scatter"]._replace(shape=(d, d))}
    return _with_components(guide, learned=factor.learned | opened)


def free_scatter(guide: Guide) -> FreeScatter | None:
    """None if the guide learned no scatter, or all of it lies on its floor."""
    factor = guide.factor("components")
    if not isinstance(factor, NormalWishart) or "scatter" not in factor.learned:
        return None
    how = factor.learned["scatter"]
    scatter = factor.scatter
    is_full = len(how.shape) == 2 and factor.size > 1
    floor = 1.01 * how.intercept
    if is_full:
        scale = blocks.diagonal(scatter)[0] ** -0.5
        is_free = np.linalg.eigvalsh((scatter - floor) * np.outer(scale, scale)).min() > 0
    else:
        is_free = scatter > floor
    if not np.any(is_free):
        return None
    dof = float(factor.dof) * len(factor.q.precision)
    narrowing = np.ones(1) if factor.narrowing is None else factor.narrowing
    free = np.where(is_free, scatter, 0)[0]
    return FreeScatter(free, dof, is_full, factor.structure, narrowing[:, None, None, None])
