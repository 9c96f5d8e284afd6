"""The last work on the rows: from where the search ended to what a fit reports.

The search dithers every rounded column, which blurs the assignments and so biases clusters that
overlap. A column in which no component could shrink onto one value is fitted again without it.
And intervals are those of the model's posterior, whatever bias the objective's estimate has.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppmix._fitted.recorded import Recorded, inverse_scales
from ppmix._posterior.conjugate import has_known_prior
from ppmix._search.driver import Driver, Outcome, Problem
from ppmix._search.loop import Ascent, Loop
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix._util.isolation import one_blas_thread
from ppmix.data.rows import Rows
from ppmix.data.summary import SAMPLE_SIZE
from ppmix.distributions.dither import CELL_VARIANCE
from ppmix.families.abilities import Structured
from ppmix.guides import Guide
from ppmix.guides.discrete import LearnsWeight
from ppmix.objectives import VB
from ppmix.objectives.base import Objective, State

_STANDARD_ERRORS = 3
_SLIGHT = 0.1  # of a standard error
# A share that rests on fewer sampled rows than this is counted on all the rows.
_ENOUGH_SAMPLED = 100
_TILE_ROWS = 8192


class Settled(NamedTuple):
    """The objective's estimate, and the posterior near it. Under VB the two are the same."""

    estimate: Recorded
    posterior: Recorded


def settle(outcome: Outcome, driver: Driver) -> Settled:
    """Refit without needless dither, and find the posterior.

    Nothing is refitted under `tol=0` or a user's factor, nor is an estimate that did not converge.
    """
    state = outcome.ascent.state
    with one_blas_thread():
        found = _recorded(state, _observed(state.guide, driver.problem))
        if not (driver.tol and has_known_prior(state.guide)):
            return Settled(found, found)
        estimate = found
        if outcome.ascent.converged:
            estimate = _without_spare_dither(found, driver.objective, outcome, driver)
        posterior = estimate
        if type(driver.objective) is not VB:
            # Under an improper prior, there may be no posterior near the estimate.
            with suppress(np.linalg.LinAlgError):
                held = _holding_likeness(state.guide)
                nearest = _recorded(_ascended(held, VB(), outcome, driver), found.observed)
                posterior = _without_spare_dither(nearest, VB(), outcome, driver)
    return Settled(estimate, posterior)


def _holding_likeness(guide: Guide) -> Guide:
    """With the priors of levels and rates as a point estimate had them.

    Learned now, they could draw its components together, and their intervals away from it.
    """
    factors = (replace(f, learned={}) if isinstance(f, LearnsWeight) else f for f in guide.factors)
    return replace(guide, factors=tuple(factors)) if guide.is_point else guide


def _without_spare_dither(
    dithered: Recorded, objective: Objective, outcome: Outcome, driver: Driver
) -> Recorded:
    """Refitted with dither only in the columns that have a narrow component, before or after."""
    if dithered.steps is None or _is_slight(dithered.of_amounts):
        return dithered
    guide = dithered.guide
    cell = dithered.cell
    spare = (cell > 0) & _is_wide(dithered, cell)
    with suppress(np.linalg.LinAlgError):
        while spare.any():
            steps = np.where(spare, 0, dithered.steps)
            family = guide.observation.with_resolution(steps if steps.any() else None)
            state = _ascended(replace(guide, observation=family), objective, outcome, driver)
            refitted = _recorded(state, dithered.observed)
            wide = _is_wide(refitted, cell)
            if wide[spare].all():
                return refitted
            spare &= wide
    return dithered


def _is_slight(dithered: Recorded) -> bool:
    """Whether the dither is too small a share of each covariance to have moved any estimate."""
    share = blocks.diagonal(dithered.guide.components().precision) @ (dithered.cell**2 / 12)
    return bool(np.sqrt(dithered.counts @ share**2) < _SLIGHT)


def _is_wide(fitted: Recorded, cell: np.ndarray) -> np.ndarray:
    """(d,) whether every component is surely wider than a cell, given the other columns."""
    if (kinds := fitted.guide.observation.kinds) is not None:
        is_wide = np.ones(len(cell), bool)
        is_wide[kinds.numeric] = _is_wide(fitted.of_amounts, cell[kinds.numeric])
        return is_wide
    variance = 1 / blocks.diagonal(inverse_scales(fitted.components()))
    rows = fitted.counts[:, None] * fitted.shares + fitted.guide.prior_rows + 2
    lowest = variance * np.exp(-_STANDARD_ERRORS * np.sqrt(2 / rows))
    return (lowest > CELL_VARIANCE * cell**2).all(0)


def _ascended(guide: Guide, objective: Objective, outcome: Outcome, driver: Driver) -> State:
    """The optimum that is nearest to a guide, with all of its components."""
    problem = driver.problem
    at = guide.components()
    rows = problem.sample if len(problem.rows) <= SAMPLE_SIZE else problem.rows
    sweep = DataPass(rows, guide.observation, one_k=not driver.moves)
    loop = Loop(
        outcome.reading, objective, sweep, problem.n_classes, len(at.weight), lambda _: None
    )
    first = objective.step(State(guide, sweep(at)), sweep)
    return loop.run(Ascent(first), outcome.tol, driver.max_iter).state


def _recorded(state: State, observed: np.ndarray | None) -> Recorded:
    family = state.guide.observation
    # Any other family takes its own dither out of what it reports.
    steps = family.resolution if isinstance(family.of_amounts, Structured) else None
    return Recorded(state.guide, state.stats.count, observed, steps)


def _observed(guide: Guide, problem: Problem) -> np.ndarray | None:
    """(K, d) the share of each component's rows that have each cell; None if all do."""
    incomplete = np.asarray(problem.summary.observed) < 1 - 1e-12
    if not incomplete.any():
        return None
    rows = problem.rows
    sample = problem.sample
    observed, total = _cell_counts(guide, sample)
    scarce = (observed < _ENOUGH_SAMPLED * sample.weights.mean()) & incomplete
    if len(rows) > SAMPLE_SIZE and scarce.any():
        observed, total = np.sum(rows.everywhere(lambda: _cell_counts(guide, rows)), axis=0)
    return np.divide(observed, total, out=np.ones(observed.shape), where=total > 0)


def _cell_counts(guide: Guide, rows: Rows) -> np.ndarray:
    """(2, K, d) the weight of each component's observed cells, and of all its cells."""
    at = guide.components()
    counts = np.zeros((2, len(at.weight), rows.n_columns))
    for _, tile in rows.tiles(_TILE_ROWS):
        chances = DataPass(tile, guide.observation).each_row(at, bodies.probabilities)
        mass = chances.T[: len(at.weight)] * tile.weights
        kinds = guide.observation.kinds
        counts[0] += mass @ ~np.isnan(tile.x if kinds is None else kinds.unspiked(tile.x))
        counts[1] += mass.sum(1, keepdims=True)
    return counts
