"""Which cluster each component takes, under a prior that tells the components apart."""

from functools import cache
from itertools import combinations

import numpy as np

from ppmix.families.records import OwnStatistics
from ppmix.guides import Guide

# Up to this K, an order is improved by trying every exchange of two clusters.
_MOST_EXCHANGED = 8


def arranged(stats: OwnStatistics, guide: Guide, compare: bool) -> OwnStatistics:
    """The statistics in the order that the prior likes best. Without `compare`, its first guess."""
    factors = [factor for factor in guide.factors if not factor.is_exchangeable]
    guesses = [order for factor in factors if (order := factor.arrange(stats)) is not None]
    if not (factors and compare):
        return stats.take(guesses[-1]) if guesses else stats
    k = len(stats.count)

    @cache
    def worth(order: tuple[int, ...]) -> float:
        value = sum(factor.worth(stats.take(np.array(order))) for factor in factors)
        return value if np.isfinite(value) else -np.inf

    guesses += [np.arange(k), np.argsort(-stats.count)]
    if guide.observation.kinds is None:  # at a start, levels and counts have no means yet
        guesses.append(np.argsort(guide.observation.locations(stats.at)[0][:, 0]))
    best = max((tuple(guess.tolist()) for guess in guesses), key=worth)
    while 1 < k <= _MOST_EXCHANGED:
        swaps = ({i: j, j: i} for i, j in combinations(range(k), 2))
        rival = max((tuple(swap.get(j, j) for j in best) for swap in swaps), key=worth)
        if not worth(rival) > worth(best) + 0.05:
            break
        best = rival
    return stats.take(np.array(best))
