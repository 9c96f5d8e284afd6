"""Draws weighed against the model: their check by k-hat, and the evidence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from ppmix._fitted.record import Fitted
from ppmix._posterior.draws import AnyDraws, joined
from ppmix._posterior.likelihood import total_log_likelihood
from ppmix._posterior.pareto import smoothed
from ppmix._posterior.sampling import batches, check_draws, method, n_entries
from ppmix._posterior.scatter import freeing
from ppmix._posterior.strata import without_repeats
from ppmix._util.arguments import check_count
from ppmix.data.rows import Rows

_MOST_DRAWS = 4000
_FEWEST_DRAWS = 400
_MOST_CELLS = 10**9  # draws x rows x components
_ENTRIES_IN_A_CELL = 50  # a wide component counts as one for each so many of its parameters
# Weights this even move no estimate, whatever the shape of their tail.
_EVEN_EFFICIENCY = 0.95


class Weighted(NamedTuple):
    """Draws, with the logarithm of likelihood x prior / the density that they came from."""

    draws: AnyDraws
    log_weights: np.ndarray

    @classmethod
    def of(cls, draws: AnyDraws, log_likelihoods: np.ndarray) -> "Weighted":
        """A draw at which the model has no density has no weight."""
        found = draws.log_ratio + log_likelihoods
        return cls(draws, np.nan_to_num(found, nan=-1e300, neginf=-1e300, posinf=-1e300))


class Check(NamedTuple):
    """How near some draws are to the posterior."""

    khat: float
    limit: float  # of a good k-hat, for so many draws
    efficiency: float  # the share of the draws that their weights leave in effect

    @classmethod
    def of(cls, weighted: Iterator[Weighted]) -> "Check":
        log_weights = _weights_alone(weighted)
        normalised, khat = smoothed(log_weights)
        n = len(log_weights)
        return cls(float(khat), khat_limit(n), float(1 / np.exp(2 * normalised).sum() / n))

    @property
    def passes(self) -> bool:
        return self.khat < self.limit or self.efficiency > _EVEN_EFFICIENCY


def khat_limit(n_draws: int) -> float:
    """Above this, the weights of so many draws are too heavy-tailed to trust. It is ArviZ's."""
    return float(min(1 - 1 / np.log10(n_draws), 0.7))


def n_draws(fit: Fitted, asked: int | None) -> int:
    """By default, as many as the rows leave time for."""
    if asked is not None:
        check_count("draws", asked, least=100)
        return asked
    width = max(fit.n_components, n_entries(fit) // _ENTRIES_IN_A_CELL)
    return int(np.clip(_MOST_CELLS // (fit.n_rows * width), _FEWEST_DRAWS, _MOST_DRAWS))


def weighted_batches(
    fit: Fitted,
    rows: Rows,
    how: str,
    n: int | None,
    rng: np.random.Generator,
    hold_scatter: bool = False,
) -> Iterator[Weighted]:
    """n draws by the method `how`."""
    distinct = without_repeats(rows)
    for draws in batches(fit, rows, how, n_draws(fit, n), rng, hold_scatter):
        yield Weighted.of(draws, total_log_likelihood(fit, draws, distinct))


def weighted_draws(fit: Fitted, rows: Rows, how: str, n: int, rng: np.random.Generator) -> Weighted:
    """`weighted_batches`, all at once."""
    check_draws(fit, n)
    draws, found = zip(*weighted_batches(fit, rows, how, n, rng))
    return Weighted(joined(list(draws)), np.concatenate(found))


def _weights_alone(weighted: Iterator[Weighted]) -> np.ndarray:
    """The (S,) log weights. Each batch of draws is dropped once it is weighed."""
    return np.concatenate([batch.log_weights for batch in weighted])


def evidence(
    fit: Fitted, rows: Rows, n: int | None, rng: np.random.Generator, log_weights: np.ndarray | None
) -> tuple[float, float]:
    """`log_evidence` with the bound replaced by an importance-sampled estimate, and its k-hat.

    Any `log_weights` are those of earlier draws. They serve unless they freed a learned scatter.
    """
    assert fit.log_evidence is not None and fit.elbo is not None
    if log_weights is None or freeing(fit) is not None:
        how = method(fit, "corrected")
        log_weights = _weights_alone(weighted_batches(fit, rows, how, n, rng, hold_scatter=True))
    sampled = float(logsumexp(log_weights) - np.log(len(log_weights)))
    return sampled + fit.log_evidence - fit.elbo, float(smoothed(log_weights)[1])
