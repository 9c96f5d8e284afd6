"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari et al. 2017)."""

from typing import NamedTuple

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.default import plan
from ppmix._posterior.draws import AnyDraws
from ppmix._posterior.importance import Weighted, n_draws
from ppmix._posterior.likelihood import pointwise_log_likelihood, total_log_likelihood
from ppmix._posterior.pareto import smoothed
from ppmix._posterior.response import standing_for
from ppmix._posterior.sampling import batches, method
from ppmix._posterior.strata import without_repeats
from ppmix.data.rows import Rows

_LOO_ROWS = 2000
_ROWS_AT_ONCE = 32  # whose weights stay in cache


class Loo(NamedTuple):
    total: float  # of the rows' log predictive densities
    standard_error: float
    khat: float  # the largest of any row
    log_weights: np.ndarray | None  # of the draws; None if they are from NUTS


def leave_one_out(fit: Fitted, rows: Rows, n: int | None, rng: np.random.Generator) -> Loo:
    """The weights also correct for the draws being approximate (Magnusson et al. 2019).

    Of many rows, a sample estimates how far the total lies below the expected log likelihood.
    """
    n = n_draws(fit, n)
    how = method(fit, "corrected")
    # A weight below 1 is left out whole, so such rows cannot be merged.
    is_light = (rows.weights > 0) & (rows.weights < 1)
    distinct = rows if is_light.any() else without_repeats(rows)
    sample = standing_for(distinct, _LOO_ROWS)

    def scored(draws: AnyDraws) -> tuple[np.ndarray, np.ndarray]:
        """The (S,) log likelihoods of all the rows, and the (S, n) of each in the sample."""
        pointwise = pointwise_log_likelihood(fit, draws, sample)
        if np.count_nonzero(distinct.weights) <= _LOO_ROWS:
            return pointwise @ sample.weights, pointwise
        return total_log_likelihood(fit, draws, distinct), pointwise

    # Linear response is near enough for its weights, and a table of many fits stays quick.
    if how == "laplace" and (chains := plan(fit, rows).chains) is not None:
        log_weights = np.zeros(chains.draws.size)
        return Loo(*_from_weights(log_weights, *scored(chains.draws), sample), None)
    parts = []
    for draws in batches(fit, rows, how, n, rng):
        totals, pointwise = scored(draws)
        parts.append((Weighted.of(draws, totals).log_weights, totals, pointwise))
    log_weights, totals, pointwise = map(np.concatenate, zip(*parts))
    return Loo(*_from_weights(log_weights, totals, pointwise, sample), log_weights)


def _from_weights(
    log_weights: np.ndarray, totals: np.ndarray, pointwise: np.ndarray, sample: Rows
) -> tuple[float, float, float]:
    """The first three of `Loo`, from (S,), (S,) and (S, n) values."""
    possible = np.flatnonzero(log_weights > -1e300)
    chances = np.exp(smoothed(log_weights)[0][possible])

    each, expected, khats = np.empty((3, len(sample)))
    for where, some in sample.tiles(_ROWS_AT_ONCE):
        scores = pointwise[possible, where].T.copy()
        left_out = np.minimum(some.weights, 1)[:, None]
        weights, khats[where] = smoothed(log_weights[possible] - left_out * scores)
        weights += scores
        top = weights.max(1)
        each[where] = top + np.log(np.exp(weights - top[:, None]).sum(1))
        expected[where] = scores @ chances
    total = chances @ totals[possible] + (each - expected) @ sample.weights
    deviation = each - np.average(each, weights=sample.weights)
    return float(total), float(np.sqrt(deviation**2 @ sample.weights)), float(khats.max())
