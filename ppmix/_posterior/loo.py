"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari et al. 2017)."""

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.default import plan
from ppmix._posterior.importance import affordable_draws, smoothed, weighted_draws
from ppmix._posterior.likelihood import pointwise_log_likelihood, total_log_likelihood
from ppmix._posterior.response import standing_for
from ppmix._posterior.sampling import method
from ppmix._util.arguments import check_count
from ppmix.data.rows import Rows

_LOO_ROWS = 2000


def leave_one_out(
    fit: Fitted, rows: Rows, n: int | None, rng: np.random.Generator
) -> tuple[float, float, float]:
    """The total log predictive density, its standard error, and the largest k-hat of a row.

    The weights also correct for the draws being approximate (Magnusson et al. 2019). Of many
    rows, a sample estimates how far the total lies below the expected log likelihood.
    """
    n = affordable_draws(fit) if n is None else n
    check_count("draws", n, least=100)
    how = method(fit, "corrected")
    # Linear response is near enough for its weights, and a table of many fits stays quick.
    chains = plan(fit, rows).chains if how == "laplace" else None
    if chains is not None:
        draws = chains.draws
        log_weights = np.zeros(draws.size)
        totals = total_log_likelihood(fit, draws, rows)
    else:
        draws, log_weights = weighted_draws(fit, rows, how, n, rng)
        totals = log_weights - draws.log_ratio
    chances = np.exp(smoothed(log_weights)[0])
    possible = np.flatnonzero(log_weights > -1e300)
    chances = chances[possible]
    log_weights = log_weights[possible]

    sample = standing_for(rows, _LOO_ROWS)
    pointwise = pointwise_log_likelihood(fit, draws.take(possible), sample)
    each = np.empty(len(sample))
    khats = np.empty(len(sample))
    for i, (row, left_out) in enumerate(zip(pointwise.T, np.minimum(sample.weights, 1))):
        weights, khats[i] = smoothed(log_weights - left_out * row)
        each[i] = np.logaddexp.reduce(weights + row)
    total = chances @ totals[possible] + (each - chances @ pointwise) @ sample.weights
    deviation = each - np.average(each, weights=sample.weights)
    return float(total), float(np.sqrt(deviation**2 @ sample.weights)), float(khats.max())
