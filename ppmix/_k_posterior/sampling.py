"""Choose a sampler for the components, and run the chains until p(K | x) is known well enough."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from ppmix._k_posterior import cuts
from ppmix._k_posterior.chains import N_CHAINS, Chains, starts
from ppmix._k_posterior.collapsed import Collapsed, conjugate_prior
from ppmix._k_posterior.components import ComponentSampler
from ppmix._k_posterior.declared import Declared
from ppmix._k_posterior.laplace import Laplace, cost_of
from ppmix._k_posterior.partitions import Partitions
from ppmix._k_posterior.record import CannotSampleError, Estimate
from ppmix._k_posterior.single import Single
from ppmix._k_posterior.tempering import by_tempering
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass

_ROUND = 50  # sweeps between looks at the error
_FEWEST_ROUNDS = 6
_DISCARDED = 0.25  # of a run, at its start; its first round adapts the proposals
_SHORT = 0.25  # of the work that is allowed
_SLOWER = 3  # how much more work K by K may take


class Effort(NamedTuple):
    """A run ends at this error or after this work. Work is counted, so the seed fixes the end."""

    tol: float
    work: float  # roughly seconds


def sampled(
    declared: Declared,
    log_prior: np.ndarray,
    effort: Effort,
    rng: np.random.Generator,
    on_progress: Callable[[float], None],
) -> Estimate:
    """By chains across K if the components are independent and alike, or else K by K."""
    try:
        chains = _chains(_repeated(declared), log_prior, effort, rng)
    except CannotSampleError as cause:
        try:
            return by_tempering(declared, log_prior, _SLOWER * effort.work, rng, on_progress)
        except CannotSampleError as other:
            raise CannotSampleError(
                ", and ".join(dict.fromkeys([str(cause), str(other)]))
            ) from None
    return _run(chains, effort, on_progress)


def _repeated(declared: Declared) -> Declared:
    """With each row as often as its weight says, since each copy has an assignment of its own."""
    rows = declared.rows
    repeats = np.round(rows.weights).astype(int)
    if not np.allclose(repeats, rows.weights):
        raise CannotSampleError("the rows' effective weights are not whole numbers")
    index = np.repeat(np.arange(len(rows)), repeats)
    return replace(declared, rows=replace(rows, weight=None).take(index))


def _chains(
    declared: Declared, log_prior: np.ndarray, effort: Effort, rng: np.random.Generator
) -> Chains:
    guide = declared.declaration.guide
    family = guide.observation
    rows = declared.rows
    most = max(len(log_prior), 3)  # the model's form is checked there
    most_cost = 2 * effort.work / (N_CHAINS * (declared.fitted_k + 2) * _ROUND * _FEWEST_ROUNDS)
    fitted = DataPass(rows, family).each_row(guide.components(), bodies.probabilities).argmax(1)
    fitted[fitted == declared.fitted_k] = -1
    components: ComponentSampler
    if (prior := conjugate_prior(declared, most)) is None:
        single = Single(declared)
        _check_cost(cost_of(single), most_cost)
        weights = declared.weight_prior(most)
        components = laplace = Laplace(single, N_CHAINS, rng)
        for k in (2, most):
            single.confirm(k, laplace.probes, weights, rng)
    else:
        completed = np.tile(cuts.filled(rows.x, fitted), (N_CHAINS, 1, 1))
        components = Collapsed(prior, completed, np.isnan(rows.x), family.resolution, rng)
        _check_cost(components.cost, most_cost)
        weights = declared.weight_prior(most)
    partitions = Partitions(weights, log_prior, len(rows))
    points = cuts.standardised(cuts.filled(family.coordinates(rows), fitted))
    log_noise = None if family.noise is None else family.noise.log_density(np, rows.x)
    start = starts(fitted, points, len(log_prior), rng)
    return Chains(components, partitions, points, log_noise, start, rng)


def _check_cost(cost: float, most: float) -> None:
    if cost > most:
        raise CannotSampleError("its components have too many parameters for so many rows")


def _run(chains: Chains, effort: Effort, on_progress: Callable[[float], None]) -> Estimate:
    rounds: list[np.ndarray] = []
    while True:
        rounds.append(np.mean([chains.sweep(is_warming=not rounds) for _ in range(_ROUND)], axis=0))
        spent = chains.work / effort.work
        if len(rounds) < _FEWEST_ROUNDS:
            on_progress(min(len(rounds) / _FEWEST_ROUNDS, spent))
            continue
        note = f"Sampled by {N_CHAINS} chains of {_ROUND * len(rounds):,} sweeps."
        estimate = Estimate.of(np.mean(rounds[ceil(_DISCARDED * len(rounds)) :], axis=0), note)
        # A short run may not yet have met the slow modes, so it must do better to end.
        tol = effort.tol / 2 if spent < _SHORT else effort.tol
        done = max((tol / max(estimate.error, 1e-9)) ** 2, spent)  # variance falls as 1 / sweeps
        on_progress(min(done, 1))
        if done >= 1:
            return estimate
