"""Chains of NUTS with their diagnostics."""

from typing import NamedTuple

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior import sampling
from ppmix._posterior.draws import AnyDraws
from ppmix._posterior.joint import Tuning
from ppmix._posterior.variables import fitted_variables
from ppmix.data.rows import Rows

CHAINS = 4
CHAIN_LENGTH = 1000
RHAT_LIMIT = 1.01
_FEWEST_EFFECTIVE = 400
# The exponential for one row and component costs about as much as this many parameters do.
_COMPONENT_COST = 10
_CAREFUL = Tuning(acceptance=0.99, thinning=2)
# Gradients x work of a first run, after which a careful one takes some tens of seconds.
_MOST_RERUN = 2 * 10**9


class Chains(NamedTuple):
    draws: AnyDraws  # the chains end to end
    stats: dict[str, np.ndarray]  # (chains, draws)
    rhat: float  # the worst over the parameters, as is the next
    ess: float

    @property
    def divergences(self) -> int:
        return int(self.stats["diverging"].sum())

    @property
    def passes(self) -> bool:
        return self.rhat < RHAT_LIMIT and self.ess >= _FEWEST_EFFECTIVE and not self.divergences


def work(fit: Fitted, rows: Rows) -> int:
    """About how many operations it takes to score the rows under one draw."""
    each = sampling.n_entries(fit) + _COMPONENT_COST * fit.n_components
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
    return Chains(draws, stats, rhat, float(np.min(array_stats.ess(by_chain))))


def careful_chains(fit: Fitted, rows: Rows, n: int, rng: np.random.Generator) -> Chains:
    """Run again, for longer and with shorter steps, if the first run fails and was quick."""
    first = run_chains(fit, rows, n, rng)
    if first.passes or int(first.stats["n_steps"].sum()) * work(fit, rows) > _MOST_RERUN:
        return first
    return run_chains(fit, rows, n, rng, _CAREFUL)
