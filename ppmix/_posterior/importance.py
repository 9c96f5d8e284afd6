"""Pareto-smoothed importance sampling (Vehtari et al. 2024): k-hat and the evidence."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from ppmix._fitted.record import Fitted
from ppmix._posterior.draws import AnyDraws
from ppmix._posterior.likelihood import total_log_likelihood
from ppmix._posterior.sampling import independent_draws, method, most_draws
from ppmix._util.arguments import check_count
from ppmix.data.rows import Rows

_MOST_DRAWS = 4000
_FEWEST_DRAWS = 400
_MOST_CELLS = 10**9
# Weights this even move no estimate, whatever the shape of their tail.
_EVEN_EFFICIENCY = 0.95


class Weighted(NamedTuple):
    """Draws, with the logarithm of likelihood x prior / the density that they came from."""

    draws: AnyDraws
    log_weights: np.ndarray


class Check(NamedTuple):
    """How near some draws are to the posterior."""

    khat: float
    limit: float  # of a good k-hat, for so many draws
    efficiency: float  # the share of the draws that their weights leave in effect

    @classmethod
    def of(cls, log_weights: np.ndarray) -> "Check":
        normalised, khat = smoothed(log_weights)
        n = len(log_weights)
        return cls(khat, khat_limit(n), float(1 / np.exp(2 * normalised).sum() / n))

    @property
    def passes(self) -> bool:
        return self.khat < self.limit or self.efficiency > _EVEN_EFFICIENCY


def khat_limit(n_draws: int) -> float:
    """Above this, the weights of so many draws are too heavy-tailed to trust. It is ArviZ's."""
    return float(min(1 - 1 / np.log10(n_draws), 0.7))


def affordable_draws(fit: Fitted) -> int:
    n = min(_MOST_CELLS // (fit.n_rows * fit.n_components), most_draws(fit))
    return int(np.clip(n, _FEWEST_DRAWS, _MOST_DRAWS))


def weighted_draws(
    fit: Fitted,
    rows: Rows,
    how: str,
    n: int | None,
    rng: np.random.Generator,
    hold_scatter: bool = False,
) -> Weighted:
    """n draws by the method `how`; by default as many as the rows leave time for."""
    n = affordable_draws(fit) if n is None else n
    check_count("draws", n, least=100)
    draws = independent_draws(fit, rows, how, n, rng, hold_scatter)
    log_weights = draws.log_ratio + total_log_likelihood(fit, draws, rows)
    # A draw at which the model has no density has no weight.
    return Weighted(draws, np.nan_to_num(log_weights, nan=-1e300, neginf=-1e300, posinf=-1e300))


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
