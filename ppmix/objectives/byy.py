"""Bayesian Ying-Yang harmony learning (Shi, Tu and Xu 2011)."""

from dataclasses import dataclass

import numpy as np

from ppmix.families.abilities import Harmony, required
from ppmix.families.records import Array, Namespace
from ppmix.guides import Guide, Statistics
from ppmix.objectives.base import Objective, State, Sweep, gave_up, soft_assign

_FIRST_STEP = 0.5
_SMALLEST_STEP = 1e-6
# One step changes no variance or weight by more than this factor.
_REACH = 2.5
# Imaginary rows are at most this many times the real ones.
_MOST_DAMPING = 1000
# The price of a parameter is (1/2) ln(N / this), and at least 1.
_PRICE_ROWS = 40


def harmony_assign(xp: Namespace, logits: Array, gap: Array = None) -> tuple[Array, Array, Array]:
    """A row's harmony is its expected log joint density. Its gradient has signed weights.

    With responsibilities p, the harmony is sum_k p_k logit_k, and the weights are

        w_k = p_k (1 + ln p_k - sum_j p_j ln p_j)

    Where the log densities that score a row are a (K,) `gap` above the logits, add that to ln p.
    """
    responsibility, _, log_density = soft_assign(xp, logits)
    merit = xp.maximum(logits - log_density, -300.0)
    if gap is not None:
        merit = merit + gap[:, None]
    mean = (responsibility * merit).sum(0)
    return responsibility, responsibility * (1 + merit - mean), log_density + mean


@dataclass(frozen=True)
class BYY(Objective):
    """Ascent on the harmony: ln likelihood - entropy of the assignments + ln prior.

    K is ranked by an estimate of the harmony of new rows. It prefers components that overlap
    little, where VB counts those of the density.
    """

    needs = (Harmony,)

    def step(self, state: State, sweep: Sweep) -> State:
        # The step size, and what `attempt` keeps for itself.
        size, kept = state.memo or (None, None)
        trial = self.attempt(state._replace(memo=kept), size, sweep)
        if size is None:
            return trial._replace(memo=(_FIRST_STEP, trial.memo))
        if trial.value >= state.value or gave_up(state, trial.guide):
            return trial._replace(memo=(min(1.0, 1.5 * size), trial.memo))
        # A smaller step would be lost in the rounding of its imaginary rows.
        shorter = max(size / 2, _SMALLEST_STEP)
        return state._replace(memo=(shorter, kept), pending=size > _SMALLEST_STEP)

    def attempt(self, state: State, size: float | None, sweep: Sweep) -> State:
        """The state a step of this size further on. After a start or a move, `size` is None."""
        guide = advanced(state.guide, state.stats, size)
        stats = sweep(guide.components(), harmony_assign)
        return State(guide, stats, stats.value - guide.penalty())

    def min_count(self, guide: Guide, k: int) -> float:
        return max(guide.min_count, 2.0)

    def score(self, state: State, sweep: Sweep, n_classes: int) -> float:
        guide = state.guide
        of_groups = 0.0 if guide.groups is None else guide.groups.penalty()
        return state.stats.value - optimism(guide, state.stats.count) - of_groups


def optimism(guide: Guide, count: np.ndarray) -> float:
    """How much better the fitted rows score than new ones would: the effective parameter count."""
    family = required(guide.observation, Harmony, "BYY")
    k = len(count)
    each = 1 + family.n_effective(count, guide.prior_rows, guide.n_parameters(k) / k)
    if guide.groups is not None:
        each -= 1  # the groups' weights are integrated out, and `score` has their price
    # A small component is the luckiest of many small groups of rows, so it pays for the choice.
    parameters = each @ (1 + np.log(np.maximum(count.mean() / (count + 1e-9), 1)) / 2)
    # The more rows, the more chance clumps there are to pick from, so the price grows as BIC's.
    return float(parameters * max(1, np.log(count.sum() / _PRICE_ROWS + 1e-9) / 2))


def advanced(guide: Guide, stats: Statistics, size: float | None) -> Guide:
    """The guide a step up the harmony; with no size, the mode of plain statistics."""
    target = stats if size is None else damped(guide, stats, size)
    guide = guide.mode(target)
    return guide.leap(target) or guide


def damped(guide: Guide, stats: Statistics, size: float) -> Statistics:
    """Signed statistics, plus imaginary rows drawn from the current components.

    Those rows have no gradient at the current point. So the mode of the sum is a step up the
    harmony, of about `size` times a full one, under any prior and covariance structure.
    """
    imagined = required(guide.observation, Harmony, "BYY").imagined(stats, size, _REACH)
    if guide.groups is None:
        return imagined._replace(share=_damped_shares(stats, size))
    # The groups' weights have a guide, which imaginary rows would narrow. So its counts go a part
    # of the way to the signed ones, which is a step along the natural gradient.
    held = guide.groups.counts
    counts = np.maximum(held + size * (stats.group_share - held), held / _REACH)
    return imagined._replace(share=counts.sum(1), group_share=counts)


def _damped_shares(stats: Statistics, size: float) -> np.ndarray:
    at = stats.at
    weight = at.weight if at.log_noise is None else np.append(at.weight, np.exp(at.log_noise))
    # Clipping one share would stop its weight short of the optimum, so all take the same damping.
    needed = (stats.total - _REACH * (stats.share / weight).min()) / (_REACH - 1)
    imagined = max(stats.total * (1 / size - 1), min(needed, _MOST_DAMPING * stats.total))
    return np.maximum(stats.share + weight * imagined, weight * (stats.total + imagined) / _REACH)
