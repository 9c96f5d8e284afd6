"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari et al. 2017)."""

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.default import plan
from ppmix._posterior.importance import weighted_batches
from ppmix._posterior.likelihood import pointwise_log_likelihood, total_log_likelihood
from ppmix._posterior.pareto import smoothed
from ppmix._posterior.response import standing_for
from ppmix._posterior.sampling import method
from ppmix._util.arguments import check_count
from ppmix.data.rows import Rows

_LOO_ROWS = 2000
_ROWS_AT_ONCE = 32  # whose weights stay in cache


def leave_one_out(
    fit: Fitted, rows: Rows, n: int | None, rng: np.random.Generator
) -> tuple[float, float, float]:
    """The total log predictive density, its standard error, and the largest k-hat of a row.

    The weights also correct for the draws being approximate (Magnusson et al. 2019). Of many
    rows, a sample estimates how far the total lies below the expected log likelihood.
    """
    if n is not None:
        check_count("draws", n, least=100)
    how = method(fit, "corrected")
    # Linear response is near enough for its weights, and a table of many fits stays quick.
    chains = plan(fit, rows).chains if how == "laplace" else None
    sample = standing_for(rows, _LOO_ROWS)
    if chains is not None:
        log_weights = np.zeros(chains.draws.size)
        totals = total_log_likelihood(fit, chains.draws, rows)
        pointwise = pointwise_log_likelihood(fit, chains.draws, sample)
    else:
        parts = [
            (found, found - draws.log_ratio, pointwise_log_likelihood(fit, draws, sample))
            for draws, found in weighted_batches(fit, rows, how, n, rng)
        ]
        log_weights, totals, pointwise = map(np.concatenate, zip(*parts))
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
