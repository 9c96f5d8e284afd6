"""Integrate over a learned scatter, which would otherwise count the rows twice.

Under Jeffreys' prior, the scatter given the precisions T_k is Wishart(dof, sum T_k), or a
product of Gammas if it is diagonal. The H-step's value is the mean of that distribution.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppmix import blocks
from ppmix.guides import Guide, NormalWishart
from ppmix.models import DNW

if TYPE_CHECKING:
    from ppmix.result import Fit


class FreeScatter(NamedTuple):
    """The learned part of the Wishart's scatter. What rests on its floor is held, and is 0 here."""

    scatter: np.ndarray  # (B', b, b)
    dof: float  # the prior's dof, times the number of precisions that share it
    is_full: bool
    pooled: tuple[int, ...]

    def log_factor(self, xp: Any, precisions: Any) -> Any:
        """What integrating adds to the log prior of (..., K, B, b, b) precisions."""
        total = precisions[..., :1, :, :, :] if 0 in self.pooled else precisions
        total = total.sum(-4)[..., : len(self.scatter), :, :]
        if self.is_full:
            log_det = xp.linalg.slogdet(total)[1].sum(-1)
        else:
            is_free = self.scatter.diagonal(axis1=-2, axis2=-1) > 0
            log_det = (xp.log(xp.diagonal(total, axis1=-2, axis2=-1)) * is_free).sum((-2, -1))
        return ((self.scatter * total).sum((-3, -2, -1)) - self.dof * log_det) / 2


def with_open_form(fit: "Fit") -> Guide:
    """The fit's guide, set to learn a full scatter if ppmix chose a diagonal one for it.

    The rows made that choice too. It pulls weak correlations to 0 with the weight of many rows.
    """
    guide, model = fit.declaration.guide, fit.declaration.function
    factor, free, d = guide.factor("components"), free_scatter(guide), guide.observation.block_size
    if not isinstance(model, DNW) or d == 1 or free is None or np.count_nonzero(free.scatter) != d:
        return guide
    if len(replace(model, covariance="full").candidates(fit.data)) == 1:
        return guide
    opened = replace(factor, learned={"scatter": factor.learned["scatter"]._replace(shape=(d, d))})
    return replace(guide, factors=tuple(opened if f is factor else f for f in guide.factors))


def free_scatter(guide: Guide) -> FreeScatter | None:
    factor = guide.factor("components")
    if not isinstance(factor, NormalWishart) or "scatter" not in factor.learned:
        return None
    how, scatter = factor.learned["scatter"], factor.scatter
    is_full, floor = len(how.shape) == 2 and factor.size > 1, 1.01 * how.intercept
    if is_full:
        scale = blocks.diagonal(scatter)[0] ** -0.5
        is_free = np.linalg.eigvalsh((scatter - floor) * np.outer(scale, scale)).min() > 0
    else:
        is_free = scatter > floor
    if not np.any(is_free):
        return None
    dof = float(factor.dof) * len(factor.q.precision)
    return FreeScatter((scatter * is_free)[0], dof, is_full, factor.pooled)
