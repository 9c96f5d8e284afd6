"""Chains of NUTS with their diagnostics."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior import sampling
from ppmix._posterior.draws import AnyDraws
from ppmix._posterior.joint import TooSlowError, Tuning
from ppmix._posterior.variables import fitted_variables
from ppmix.data.rows import Rows

CHAINS = 4
CHAIN_LENGTH = 1000
RHAT_LIMIT = 1.01
_POOR_RHAT = 1.05
_FEWEST_EFFECTIVE = 400
# The exponential for one row and component costs about as much as this many parameters do.
_COMPONENT_COST = 10
_HOLES_COST = 5  # with missing cells, each row has its own matrices
_CAREFUL = Tuning(acceptance=0.99, thinning=2)
_CAREFUL_COST = 10  # about how many times the gradients of a first run's draws it takes
# Gradients x work that are spent unasked: about a minute.
_MOST_UNASKED = 2 * 10**10
_LEAST_WORK = 4000  # what NUTS itself adds to each gradient
# A chain takes this many gradients in 10 dimensions, and more as their fourth root.
_FEWEST_GRADIENTS = 15_000


class Chains(NamedTuple):
    draws: AnyDraws  # the chains end to end
    stats: dict[str, np.ndarray]  # (chains, draws)
    rhat: float  # the worst over the parameters, as is the next
    ess: float
    tuning: Tuning

    @property
    def divergences(self) -> int:
        return int(self.stats["diverging"].sum())

    @property
    def passes(self) -> bool:
        return self.rhat < RHAT_LIMIT and self.ess >= _FEWEST_EFFECTIVE and not self.divergences

    @property
    def caution(self) -> str | None:
        if self.rhat < _POOR_RHAT:
            return None
        return (
            f"The draws come from NUTS, whose chains disagree: R-hat is {self.rhat:.2f}. The "
            "posterior may have several modes. Try a smaller K or a stronger prior."
        )


def work(fit: Fitted, rows: Rows) -> int:
    """About how many operations it takes to score the rows under one draw."""
    each = sampling.n_entries(fit) + _COMPONENT_COST * fit.n_components
    each *= _HOLES_COST if fit.declaration.missing else 1
    return int(np.count_nonzero(rows.weights)) * each


def run_chains(
    fit: Fitted, rows: Rows, n: int, rng: np.random.Generator, tuning: Tuning | None = None
) -> Chains:
    from arviz_stats.base import array_stats

    draws, stats = sampling.nuts_draws(fit, rows, n, CHAINS, rng, tuning)
    variables = [*fitted_variables(fit, draws, rows).values(), *draws.sites.values()]
    flat = np.hstack([values.reshape(draws.size, -1) for values in variables])
    by_chain = flat[:, np.ptp(flat, axis=0) > 1e-12 * np.abs(flat[0])].T.reshape(-1, CHAINS, n)
    rhat = float(np.max(array_stats.rhat(by_chain)))
    return Chains(draws, stats, rhat, float(np.min(array_stats.ess(by_chain))), tuning or Tuning())


def unasked_chains(fit: Fitted, rows: Rows, rng: np.random.Generator) -> Chains | None:
    """None if they would take minutes. A quick run that fails is repeated with more care."""
    cost = work(fit, rows) + _LEAST_WORK
    allowance = _MOST_UNASKED / CHAINS / cost
    if allowance < _FEWEST_GRADIENTS * max(sampling.n_entries(fit) / 10, 1) ** 0.25:
        return None
    chains = None
    with suppress(TooSlowError):
        chains = run_chains(fit, rows, CHAIN_LENGTH, rng, Tuning(most_gradients=allowance))
        is_quick = chains.stats["n_steps"].sum() * cost < _MOST_UNASKED / _CAREFUL_COST
        if is_quick and not chains.passes:
            careful = _CAREFUL._replace(most_gradients=allowance)
            chains = run_chains(fit, rows, CHAIN_LENGTH, rng, careful)
    return chains
