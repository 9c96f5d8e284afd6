"""Maximum a posteriori."""

from dataclasses import dataclass

from ppmix.guides import Guide
from ppmix.objectives.base import Objective, State, Sweep, ascend, bic


@dataclass(frozen=True)
class MAP(Objective):
    """EM on the log likelihood plus the log prior of the model's sites. K is ranked by BIC."""

    extrapolates = True

    def step(self, state: State, sweep: Sweep) -> State:
        return ascend(state, state.guide.mode(state.stats), sweep)

    def min_count(self, guide: Guide, k: int) -> float:
        return max(guide.min_count, 1.0)

    def score(self, state: State, sweep: Sweep, n_classes: int) -> float:
        return bic(state, state.stats.value)
