"""Pareto-smoothed importance sampling (Vehtari et al. 2024): k-hat, the evidence and LOO."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from ppmix._fitted.record import Fitted
from ppmix._posterior.draws import Draws, log_likelihood, pointwise_log_likelihood
from ppmix._posterior.response import standing_for
from ppmix._posterior.sampling import independent_draws, method, most_draws
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util.arguments import check_count
from ppmix.data.rows import Rows

#: Above this k-hat, importance weights are too heavy-tailed to trust.
KHAT_LIMIT = 0.7
_MOST_DRAWS = 4000
_FEWEST_DRAWS = 400
_MOST_CELLS = 10**9
_LOO_ROWS = 2000


class Weighted(NamedTuple):
    """Draws, with the logarithm of likelihood x prior / the density that they came from."""

    draws: Draws
    log_weights: np.ndarray


def weighted_draws(
    fit: Fitted,
    rows: Rows,
    how: str,
    n: int | None,
    rng: np.random.Generator,
    hold_scatter: bool = False,
) -> Weighted:
    """n draws by the method `how`; by default as many as the rows leave time for."""
    if n is None:
        n = min(_MOST_CELLS // (len(rows) * fit.n_components), most_draws(fit))
        n = int(np.clip(n, _FEWEST_DRAWS, _MOST_DRAWS))
    check_count("draws", n, least=100)
    draws = independent_draws(fit, rows, how, n, rng, hold_scatter)
    log_weights = draws.log_ratio + log_likelihood(draws, rows, fit.posterior.guide)
    # A draw at which the model has no density has no weight.
    return Weighted(draws, np.nan_to_num(log_weights, nan=-1e300, neginf=-1e300))


def smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Normalised log weights, and their k-hat: 0 if they are equal, as for exact draws."""
    from arviz_stats.base import array_stats

    centred = log_weights - log_weights.max()
    tail = np.sort(centred)[-int(3 * np.sqrt(len(centred))) :]
    if tail[0] > -1e-4:
        return centred - logsumexp(centred), 0.0
    with np.errstate(all="ignore"):
        # ArviZ takes a log likelihood, and weights by its negative.
        result, khat = array_stats.psislw(-centred)
    if np.isfinite(khat) and np.isfinite(result.max()):
        return result, float(khat)
    return centred - logsumexp(centred), np.inf


def evidence(
    fit: Fitted, rows: Rows, n: int | None, rng: np.random.Generator
) -> tuple[float, float]:
    """`log_evidence` with the bound replaced by an importance-sampled estimate, and its k-hat."""
    assert fit.log_evidence is not None and fit.elbo is not None
    how = method(fit, "corrected")
    log_weights = weighted_draws(fit, rows, how, n, rng, hold_scatter=True).log_weights
    sampled = float(logsumexp(log_weights) - np.log(len(log_weights)))
    return sampled + fit.log_evidence - fit.elbo, smoothed(log_weights)[1]


def leave_one_out(
    fit: Fitted, rows: Rows, n: int | None, rng: np.random.Generator
) -> tuple[float, float, float]:
    """The total log predictive density, its standard error, and the largest k-hat of a row.

    The weights also correct for the draws being approximate (Magnusson et al. 2019). Of many
    rows, a sample estimates how far the total lies below the fit's own log likelihood.
    """
    draws, log_weights = weighted_draws(fit, rows, method(fit, "corrected"), n, rng)
    family = fit.posterior.guide.elliptical
    sample = standing_for(rows, _LOO_ROWS)
    pointwise = pointwise_log_likelihood(draws, sample, fit.posterior.guide)
    each = np.empty(len(sample))
    khats = np.empty(len(sample))
    for i, (row, left_out) in enumerate(zip(pointwise.T, np.minimum(sample.weights, 1))):
        weights, khats[i] = smoothed(log_weights - left_out * row)
        each[i] = np.logaddexp.reduce(weights + row)
    at = fit.posterior.guide.components()
    fitted = DataPass(sample, family).each_row(at, bodies.log_density)
    total = DataPass(rows, family)(at).value + (each - fitted) @ sample.weights
    deviation = each - np.average(each, weights=sample.weights)
    return float(total), float(np.sqrt(deviation**2 @ sample.weights)), float(khats.max())
