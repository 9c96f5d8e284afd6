"""Linear response (Giordano, Broderick and Jordan 2015), applied to the guide's own draws.

In the coordinates of `Conjugate` the guide's curvature is I and the posterior's is I - M, where M
is the missing information. Stretching draws by (I - M)^(-1/2) corrects their covariance, keeps
their skew, and leaves an exact guide exact.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.conjugate import Conjugate
from ppmix._posterior.draws import AnyDraws, Sampler
from ppmix._posterior.information import MissingInformation, with_counts
from ppmix._posterior.scatter import FreeScatter, free_scatter, honest_guide
from ppmix._posterior.skew import skewed
from ppmix._posterior.stretch import Stretch, stretch
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows
from ppmix.guides import Guide
from ppmix.objectives import VB
from ppmix.objectives.base import State

_MOST_COUPLED = 1500
_MOST_SWEEPS = 100
_MOST_ROWS = 200_000
_FEWEST_ROWS = 2000
_MOST_CELLS = 10**8


def corrected_sampler(fit: Fitted, rows: Rows, hold_scatter: bool) -> Sampler:
    """Of draws with their log ratios. `hold_scatter` takes a learned scatter as given."""
    posterior = fit.posterior
    guide = posterior.guide if hold_scatter else honest_guide(fit)
    counts = posterior.counts
    if guide.is_point or guide.factors is not posterior.guide.factors:
        guide, counts = _nearest_mode(guide, rows)
    q = Conjugate.of(guide, counts, fit.data.total)
    at = guide.components()
    free = None if hold_scatter else free_scatter(guide)
    sample = standing_for(rows, int(np.clip(_MOST_CELLS // q.size, _FEWEST_ROWS, _MOST_ROWS)))
    if guide.groups is not None:
        sample = _with_group_sizes(sample, guide.groups.shares * fit.data.total)
    fewest_rows = None
    if posterior.observed is not None:
        sample = with_counts(sample, guide.observation, at, counts)
        if q.numeric is not None:
            fewest_rows = q.numeric.mean_prior_rows + counts * posterior.of_amounts.shares.min(1)
    widen = stretch(MissingInformation(q, at, sample, free), _MOST_COUPLED, fewest_rows)
    return partial(_stretched_draws, q, widen, free)


def _stretched_draws(
    q: Conjugate, widen: Stretch, free: FreeScatter | None, n: int, rng: np.random.Generator
) -> AnyDraws:
    mean_field = q.sample(n, rng)
    stretched, log_jacobian = skewed(q, widen, widen(mean_field))
    if q.groups is not None:
        own = stretched[:, q.size :].reshape(n, *q.groups.concentration.shape)
        own, of_groups = q.groups.reshaped(stretched[:, q.groups.where], own)
        stretched[:, q.size :] = own.reshape(n, -1)
        log_jacobian += of_groups
    point = q.point(stretched)
    change = q.log_density(stretched) - q.log_density(mean_field) + widen.log_det + log_jacobian
    if free is not None:
        change += free.log_factor(np, point.fields["precision"])
    return q.draws(point._replace(log_ratio=point.log_ratio + change))


def _with_group_sizes(sample: Rows, sizes: np.ndarray) -> Rows:
    """Weighted so that no group misses more information than its rows hold."""
    groups = sample.extras["groups"]
    sampled = np.bincount(groups, sample.weights, len(sizes))
    return replace(sample, weight=sample.weights * sizes[groups] / sampled[groups])


def _nearest_mode(guide: Guide, rows: Rows) -> tuple[Guide, np.ndarray]:
    """Where the posterior lies, if the fit had another objective or form of the scatter."""
    sweep = DataPass(rows, guide.observation)
    state = State(guide, sweep(guide.components()))
    for _ in range(_MOST_SWEEPS):
        before = state.value
        state = VB().step(state, sweep)
        if state.value - before < 1e-3:
            break
    return state.guide, state.stats.count


def standing_for(rows: Rows, size: int) -> Rows:
    """About `size` of the rows, weighted to stand for them all."""
    sample = rows.sample(size, np.random.default_rng(0))
    return replace(sample, weight=sample.weights * (rows.weights.sum() / sample.weights.sum()))
