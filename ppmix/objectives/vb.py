"""Variational Bayes."""

from dataclasses import dataclass

import numpy as np

from ppmix.objectives.base import Objective, State, Sweep, ascend, bic, half_log_rows


@dataclass(frozen=True)
class VB(Objective):
    """Coordinate ascent on the ELBO. K is ranked by `log_evidence`, or by BIC if there is none."""

    extrapolates = True

    def step(self, state: State, sweep: Sweep) -> State:
        return ascend(state, state.guide.posterior(state.stats), sweep)

    def score(self, state: State, sweep: Sweep, n_classes: int) -> float:
        evidence = self.log_evidence(state, n_classes)
        if evidence is not None:
            return evidence
        at = state.guide.observation.at_point(state.stats.at)
        noise = None if at.log_noise is None else float(np.log1p(-at.weight.sum()))
        return bic(state, sweep(at._replace(log_weight=np.log(at.weight), log_noise=noise)).value)

    def elbo(self, state: State) -> float | None:
        return None if state.guide.is_point else state.value

    def log_evidence(self, state: State, n_classes: int) -> float | None:
        guide = state.guide
        if guide.is_point or not guide.is_proper:
            return None
        # The guide covers one of the orders in which the clusters can be named.
        log_n_modes = guide.log_n_modes(state.stats, n_classes)
        return state.value + log_n_modes - guide.n_learned * half_log_rows(state)
