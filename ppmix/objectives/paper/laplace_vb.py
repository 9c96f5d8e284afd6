"""The VB-Jef algorithm of Shi, Tu and Xu (2011), their Eq 23."""

from dataclasses import dataclass

import numpy as np

from ppmix.families.abilities import Ellipsoids
from ppmix.guides import Dirichlet, Guide, NormalWishart
from ppmix.objectives.base import Objective, State, Sweep, bic
from ppmix.objectives.paper.gaussians import plain_gaussians


@dataclass(frozen=True)
class LaplaceVB(Objective):
    """MAP under Jeffreys' prior, with a Laplace correction in the E-step. K is ranked by BIC.

    It is neither a guide nor a bound, and its objective may fall: the M-step maximises another.
    """

    name = "laplace-vb"
    needs = (Ellipsoids,)
    takes_groups = False

    def step(self, state: State, sweep: Sweep) -> State:
        weights, components = _jeffreys_factors(state.guide)
        guide = state.guide.mode(state.stats)
        d = 0 if components.is_flat else components.size  # the columns that have a prior
        # The correction is -(1/2) sum_j power_j ln(count + shift_j) for each component.
        power = np.array([1, d, d * (d + 1) / 2])
        shift = np.array([weights.concentration[0] - 1, 0, -d])

        def curvature(count: np.ndarray) -> np.ndarray:
            return np.maximum(count, guide.min_count)[:, None] + shift

        at = guide.components()
        slope = (power / curvature(state.stats.count)).sum(1) / -2
        stats = sweep(at._replace(log_weight=at.log_weight + slope))
        value = stats.value - slope @ stats.count - guide.penalty()
        value += at.log_weight.sum() + d / 2 * at.log_det.sum()
        return State(guide, stats, value - (power * np.log(curvature(stats.count))).sum() / 2)

    def score(self, state: State, sweep: Sweep, n_classes: int) -> float:
        return bic(state, sweep(state.guide.components()).value)


def _jeffreys_factors(guide: Guide) -> tuple[Dirichlet, NormalWishart]:
    weights, components = guide.factor("weights"), plain_gaussians(guide)
    if isinstance(weights, Dirichlet) and components:
        d = 0 if components.is_flat else components.size
        has_jeffreys_blocks = not components.normalised and not np.any(components.dof)
        if weights.is_jeffreys(d + d * (d + 1) / 2) and (components.is_flat or has_jeffreys_blocks):
            return weights, components
    raise ValueError(
        "LaplaceVB is derived for Jeffreys' prior alone: use model=ppmix.models.jeffreys(), with "
        "or without weights_only and with no noise. For any other model use objective='vb'."
    )
