"""The likelihood of rows under draws of either form, in bounded memory."""

from collections.abc import Iterator

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior import draws as elliptical
from ppmix._posterior.draws import AnyDraws, Draws
from ppmix._posterior.sampling import compiled
from ppmix.data.rows import Rows


def pointwise_log_likelihood(fit: Fitted, draws: AnyDraws, rows: Rows) -> np.ndarray:
    """(S, N) ln p(row, its label | draw), without the rows' weights."""
    result = np.empty((draws.size, len(rows)))
    for where, values in _tiles(fit, draws, rows):
        result[where] = values
    return result


def total_log_likelihood(fit: Fitted, draws: AnyDraws, rows: Rows) -> np.ndarray:
    """(S,) ln p(rows | draw)."""
    if isinstance(draws, Draws):
        return elliptical.log_likelihood(draws, rows, fit.posterior.guide)
    total = np.zeros(draws.size)
    for (some_draws, some_rows), values in _tiles(fit, draws, rows):
        weights = rows.weights[some_rows]
        total[some_draws] += values[:, weights > 0] @ weights[weights > 0]
    return total


def _tiles(
    fit: Fitted, draws: AnyDraws, rows: Rows
) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    if isinstance(draws, Draws):
        yield from elliptical.log_likelihoods(draws, rows, fit.posterior.guide)
        return
    with compiled(fit) as model:
        yield from model.log_likelihoods(draws.sites, rows)
