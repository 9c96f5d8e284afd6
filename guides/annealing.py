"""A new objective: variational Bayes with deterministic annealing.

The assignments start hot, so that components can pass each other, and cool to those of VB. That
frees some bad starts. It can also melt components together, which the search over K then undoes.
"""

from dataclasses import dataclass

import numpy as np

import ppmix
from ppmix.objectives import VB, State, soft_assign


def tempered(xp, logits, coldness):
    """Responsibilities, the weights of the statistics, and each row's part of the ELBO."""
    responsibility, _, normaliser = soft_assign(xp, coldness * logits)
    # A label rules a component out with a huge negative logit, which must not enter the mean.
    mean = (responsibility * xp.maximum(logits, logits.max(0) - 300 / coldness)).sum(0)
    return responsibility, responsibility, normaliser + (1 - coldness) * mean


@dataclass(frozen=True)
class Annealed(VB):
    """It inherits VB's bound and its score across K. From nothing, subclass `ppmix.Objective`."""

    first: float = 0.3
    cooling: float = 1.1
    extrapolates = False  # the step changes with the temperature

    def step(self, state, sweep):
        # `memo` is the objective's own. It is None after a start, a move or a pruning.
        coldness = self.first if state.memo is None else min(1.0, state.memo * self.cooling)
        guide = state.guide.posterior(state.stats)
        stats = sweep(guide.components(), tempered, coldness)
        # While `pending`, the loop does not stop.
        return State(guide, stats, stats.value - guide.penalty(), coldness, pending=coldness < 1)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = np.repeat([0.0, 8.0, 16.0], 100)[:, None] * [1, 0] + rng.standard_normal((300, 2))
    print(ppmix.fit(x, objective=Annealed()))

    # Two of these means share a cluster, and the third has two clusters to itself.
    model, start = ppmix.models.dnw(covariance="spherical"), [[0, -1], [0, 1], [12, 0]]
    for objective in (VB(), Annealed()):
        fit = ppmix.fit(x, model, objective, n_components=3, init=start)
        print(f"{fit.objective}: ELBO {fit.elbo:.1f}, means at {fit.means[:, 0].round(1)}")
