"""The one loop: step an objective to convergence, dropping components that starve."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppmix import blocks
from ppmix.engine.ordering import arranged
from ppmix.engine.reading import Reading
from ppmix.guides import Components, Guide, Statistics
from ppmix.objectives.base import Objective, State, Sweep

# Progress is judged over this many accepted steps: one cycle of the extrapolation.
_WINDOW = 3
# A trial stops once this many windows at its present pace would not reach its rival.
_PATIENCE = 8
# Extrapolating steps that gain more nats a row than this may jump to another optimum.
_CRAWL = 1e-3


class Ascent(NamedTuple):
    """Where the loop stopped."""

    state: State
    history: tuple[float, ...] = ()  # the objective after each step at this K
    converged: bool = False


@dataclass(frozen=True)
class Loop:
    """One objective on one model and one set of rows."""

    reading: Reading
    objective: Objective
    sweep: Sweep
    n_classes: int  # the first components belong to labelled classes, and stay
    fewest: int  # pruning stops at this K
    on_step: Callable[[State], None]

    def enter(self, start: Components | Statistics, like: Guide | None = None) -> Ascent:
        """The first state from a start or a move, with the hyper-parameters of `like`."""
        stats = start if isinstance(start, Statistics) else self.sweep(start)
        guide = like or self.reading.any_guide
        while (weakest := self._starved(stats, guide)) is not None:
            stats = self.sweep(stats.at.take(np.delete(np.arange(len(stats.count)), weakest)))
        guide = self.reading.guide(len(stats.count), like)
        if self.n_classes == 0:
            stats = arranged(stats, guide, compare=not self.reading.one_fits_all)
        return Ascent(self._step(State(guide, stats)))

    def run(self, ascent: Ascent, tol: float, max_iter: int, rival: float = -np.inf) -> Ascent:
        """Step until a window gains less than `tol`, or the score cannot reach `rival`.

        A `tol` of 0 takes plain steps until the history holds `max_iter`.
        """
        state, history = ascent.state, list(ascent.history)
        accepted, trail, reach = [state.value], [state.stats], 4.0
        target = None
        while len(history) < max_iter:
            if self._starved(state.stats, state.guide) is not None:
                return self.run(self.enter(state.stats, state.guide), tol, max_iter, rival)
            crawling = (
                tol and len(trail) == 3 and np.ptp(accepted[-2:]) < _CRAWL * state.stats.total
            )
            before = state
            if crawling and self.objective.extrapolates:
                state, reach = self._extrapolated(state, trail, reach)
                trail = [state.stats]
            else:
                state = self._step(state)
                trail = [*trail[-2:], state.stats]
            if (
                tol
                and self.objective.extrapolates
                and state.value < before.value - 1e-6
                and _is_rounding(before, state)
            ):
                return Ascent(before, (*history, before.value), True)
            history.append(state.value)
            if state.pending or not tol:
                continue
            accepted.append(state.value)
            if _settled(accepted, tol):
                return Ascent(state, tuple(history), True)
            if len(accepted) > 2 and rival > -np.inf:
                target = rival - self.score(state) + state.value if target is None else target
                recent = accepted[-1 - _WINDOW :]
                patience = _PATIENCE if len(recent) > _WINDOW else 3 * _PATIENCE
                if target - state.value > patience * abs(state.value - recent[0]):
                    break
        return Ascent(state, tuple(history), False)

    def score(self, state: State) -> float:
        return self.objective.score(state, self.sweep, self.n_classes)

    def _step(self, state: State) -> State:
        state = self.objective.step(state, self.sweep)
        if not np.isfinite(state.value):
            raise np.linalg.LinAlgError(f"the objective is {state.value}")
        self.on_step(state)
        return state

    def _starved(self, stats: Statistics, guide: Guide) -> int | None:
        k = len(stats.count)
        if k <= self.fewest:
            return None
        weakest = self.n_classes + int(stats.count[self.n_classes :].argmin())
        return weakest if stats.count[weakest] <= self.objective.min_count(guide, k) else None

    def _extrapolated(
        self, state: State, trail: list[Statistics], reach: float
    ) -> tuple[State, float]:
        """A step from further along the last two (SQUAREM), unless it loses."""
        stats, length = _extrapolate(trail, reach)
        if length <= 1:
            return self._step(state), reach
        if min(stats.share.min(), stats.pull.min()) >= 0:
            try:
                with np.errstate(invalid="ignore", divide="ignore"):
                    trial = self._step(State(state.guide, stats))
                if trial.value >= state.value:
                    return trial, reach * 4 if length == reach else reach
            except np.linalg.LinAlgError:
                pass
        return self._step(state), max(length / 4, 2.0)


def _is_rounding(before: State, after: State) -> bool:
    """Whether a loss is no more than float64 leaves open in nearly singular covariances."""
    precision = after.stats.at.precision
    condition = (blocks.diagonal(precision) * blocks.diagonal(blocks.inverse(precision))).sum(1)
    return before.value - after.value < 1e-14 * after.stats.count @ condition


def _settled(values: list[float], tol: float) -> bool:
    tol = max(tol, 1e-14 * abs(values[-1]))
    if (
        len(values) > 2
        and abs(values[-1] - values[-2]) < tol / 100
        and abs(values[-2] - values[-3]) < tol
    ):
        return True
    return len(values) > _WINDOW and np.ptp(values[-1 - _WINDOW :]) < tol


def _extrapolate(trail: list[Statistics], reach: float) -> tuple[Statistics, float]:
    last = trail[2]
    names = ("count", "share", "mass", "pull", "first", "second")
    old, middle = (stats.about(last.at) for stats in trail[:2])
    paces = {n: getattr(middle, n) - getattr(old, n) for n in names}
    bends = {n: getattr(last, n) - getattr(middle, n) - paces[n] for n in names}

    def size(change: dict[str, np.ndarray]) -> float:
        """In the Fisher metric, which no unit enters."""
        precision = last.at.precision
        stretch = precision @ change["second"]
        squares = (stretch * stretch.mT).sum((1, 2, 3)) / 2 + change["mass"] ** 2
        return float(
            ((squares + blocks.quadratic(precision, change["first"])) / (last.count + 1)).sum()
        )

    length = min(np.sqrt(abs(size(paces)) / max(size(bends), 1e-300)), reach)
    moved = {n: getattr(old, n) + 2 * length * paces[n] + length**2 * bends[n] for n in names}
    return last._replace(**moved, log_scale=None, curvature=None), length
