"""Choose a sampler for the components, and run the chains until p(K | x) is known well enough."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._k_posterior import cuts
from ppmix._k_posterior.chains import N_CHAINS, Chains, starts
from ppmix._k_posterior.collapsed import Collapsed
from ppmix._k_posterior.components import ComponentSampler
from ppmix._k_posterior.declared import Declared
from ppmix._k_posterior.laplace import Laplace, cost_of
from ppmix._k_posterior.partitions import Partitions
from ppmix._k_posterior.record import CannotSampleError, Estimate
from ppmix._k_posterior.single import Single
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass

_ROUND = 50  # sweeps between looks at the error
_FEWEST_ROUNDS = 6
_WARMING_ROUNDS = 2  # in which proposals adapt
_DISCARDED = 0.25  # of a run, at its start


class Effort(NamedTuple):
    """A run ends at this error or after this work. Work is counted, so the seed fixes the end."""

    tol: float
    work: float  # roughly seconds


def by_chains(
    fit: Fitted,
    declared: Declared,
    log_prior: np.ndarray,
    effort: Effort,
    rng: np.random.Generator,
    on_progress: Callable[[float], None],
) -> Estimate:
    """For a model whose components are independent and alike, given what they share."""
    guide, rows, most = fit.declaration.guide, declared.rows, len(log_prior)
    family = guide.observation
    components: ComponentSampler | None = Collapsed.of(fit.declaration, rows, most, rng)
    single = None if components else Single(declared)
    cost = cost_of(single) if single else components.cost
    if cost * N_CHAINS * (fit.n_components + 2) * _ROUND * _FEWEST_ROUNDS > 2 * effort.work:
        raise CannotSampleError("its components have too many parameters for so many rows")
    weights = declared.weight_prior(max(most, 3))
    if single:
        components = Laplace(single, N_CHAINS, rng)
        for k in sorted({2, max(most, 3)}):
            single.confirm(k, components.probes, weights, rng)
    partitions = Partitions(weights, log_prior, len(rows))
    points = cuts.standardised(family.coordinates(rows))
    log_noise = None if family.noise is None else family.noise.log_density(np, rows.x)
    fitted = DataPass(rows, family).each_row(guide.components(), bodies.probabilities).argmax(1)
    fitted[fitted == fit.n_components] = -1
    start = starts(fitted, points, most, rng)
    return _run(Chains(components, partitions, points, log_noise, start, rng), effort, on_progress)


def _run(chains: Chains, effort: Effort, on_progress: Callable[[float], None]) -> Estimate:
    rounds: list[np.ndarray] = []
    while True:
        is_warming = len(rounds) < _WARMING_ROUNDS
        rounds.append(np.mean([chains.sweep(is_warming) for _ in range(_ROUND)], axis=0))
        first = max(int(_DISCARDED * len(rounds)), _WARMING_ROUNDS)
        done = len(rounds) / _FEWEST_ROUNDS
        if done < 1:
            on_progress(min(done, chains.work / effort.work))
            continue
        note = f"Sampled by {N_CHAINS} chains of {_ROUND * len(rounds):,} sweeps."
        estimate = Estimate.of(np.mean(rounds[first:], axis=0), note)
        # The variance falls as 1 / sweeps.
        done = max((effort.tol / max(estimate.error, 1e-9)) ** 2, chains.work / effort.work)
        on_progress(min(done, 1))
        if done >= 1:
            return estimate
