"""Variational Bayes."""

from dataclasses import dataclass

import numpy as np

from ppmix.guides import Components
from ppmix.objectives.base import Objective, State, Sweep, ascend, bic, half_log_rows


@dataclass(frozen=True)
class VB(Objective):
    """Coordinate ascent on the ELBO. K is ranked by `log_evidence`, or by BIC if there is none."""

    extrapolates = True

    def step(self, state: State, sweep: Sweep) -> State:
        return ascend(state, state.guide.posterior(state.stats), sweep)

    def score(self, state: State, sweep: Sweep, n_classes: int) -> float:
        evidence = self.log_evidence(state, n_classes)
        return bic(state, sweep(_centre(state.stats.at)).value) if evidence is None else evidence

    def elbo(self, state: State) -> float | None:
        return None if state.guide.is_point else state.value

    def log_evidence(self, state: State, n_classes: int) -> float | None:
        guide = state.guide
        if guide.is_point or not guide.is_proper:
            return None
        # The guide covers one of the orders in which the clusters can be named.
        log_n_modes = guide.log_n_modes(state.stats, n_classes)
        return state.value + log_n_modes - guide.n_learned * half_log_rows(state)


def _centre(components: Components) -> Components:
    """The point at the guide's means."""
    point = Components.gaussian(components.weight, components.mean, components.precision)
    noise = None if components.log_noise is None else float(np.log1p(-components.weight.sum()))
    return point._replace(log_noise=noise, shape=components.shape, rate=components.rate)
