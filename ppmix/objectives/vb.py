"""Variational Bayes."""

from dataclasses import dataclass
from math import lgamma

import numpy as np

from ppmix import blocks
from ppmix.guides import Components, Statistics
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
        n_clusters = _n_distinct(state.stats, n_classes) * guide.is_exchangeable
        return state.value + lgamma(n_clusters + 1) - guide.n_learned * half_log_rows(state)


def _n_distinct(stats: Statistics, n_classes: int) -> int:
    """The unlabelled components that hold rows. Those that coincide count once."""
    occupied = n_classes + np.flatnonzero(stats.count[n_classes:] > 0.5)
    if len(occupied) < 2:
        return len(occupied)
    at, count = stats.at.take(occupied), stats.count[occupied]
    k, d = at.mean.shape
    trace = at.precision.reshape(k, -1) @ blocks.inverse(at.precision).reshape(k, -1).T
    gaps = (at.mean - at.mean[:, None]).reshape(k, k, -1, at.precision.shape[-1]).swapaxes(1, 2)
    divergence = trace - d + np.vecdot(gaps @ at.precision, gaps).sum(1)
    same = (divergence + divergence.T) * np.minimum(count, count[:, None]) < 2
    return k - int(np.tril(same, -1).any(1).sum())


def _centre(components: Components) -> Components:
    """The point at the guide's means."""
    point = Components.gaussian(components.weight, components.mean, components.precision)
    noise = None if components.log_noise is None else float(np.log1p(-components.weight.sum()))
    return point._replace(log_noise=noise, shape=components.shape, rate=components.rate)
