"""The one loop: step an objective to convergence, dropping components that starve."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ppmix._reading.reading import Reading
from ppmix._search.ordering import arranged
from ppmix._search.secants import Secants
from ppmix._search.settings import SETTINGS
from ppmix._search.starts import Start
from ppmix.families.abilities import Differentiates, Extrapolates, Structured
from ppmix.families.records import OwnComponents, OwnStatistics
from ppmix.guides import Guide
from ppmix.guides.abilities import Refines
from ppmix.objectives.base import Assign, Objective, State, Sweep, gave_up, soft_assign


class Ascent(NamedTuple):
    """Where the loop stopped."""

    state: State
    history: tuple[float, ...] = ()  # the objective after each step at this K
    converged: bool = False

    @property
    def pace(self) -> float:
        """What it gains in a window, by its last two steps: one before them may be a leap."""
        return float(np.ptp(self.history[-3:])) * SETTINGS.window / 2 if self.history else 0.0


@dataclass(frozen=True)
class _Repeatable:
    """Gradients hold only near their point, so their record carries the sweep that made them."""

    sweep: Sweep

    def __call__(
        self, components: OwnComponents, assign: Assign = soft_assign, parameter: Any = None
    ) -> OwnStatistics:
        again = partial(self, assign=assign, parameter=parameter)
        return self.sweep(components, assign, parameter)._replace(again=again)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sweep, name)


@dataclass(frozen=True)
class Loop:
    """One objective on one model and one set of rows."""

    reading: Reading
    objective: Objective
    sweep: Sweep
    n_classes: int  # the first components belong to labelled classes, and stay
    fewest: int  # pruning stops at this K
    on_step: Callable[[State], None]
    is_alone: bool = False  # no moves follow that could undo a jump to a worse optimum

    def __post_init__(self) -> None:
        is_needed = isinstance(self.reading.any_guide.observation, Differentiates)
        if is_needed and not isinstance(self.sweep, _Repeatable):
            object.__setattr__(self, "sweep", _Repeatable(self.sweep))

    def enter(self, start: Start, like: Guide | None = None, signed: bool = False) -> Ascent:
        """The first state from a start or a move, with the hyper-parameters of `like`.

        `signed` statistics, such as BYY's, may hold no covariance, so they are swept afresh.
        """
        stats = start if hasattr(start, "at") else self.sweep(start)
        guide = like or self.reading.any_guide
        while (weakest := self._starved(stats, guide)) is not None:
            kept = np.arange(len(stats.count))
            if weakest < self.n_classes:
                # The class's largest other component takes the place of its first.
                others = (stats.at.owner == weakest) & (kept != weakest)
                largest = int(np.where(others, stats.count, -1).argmax())
                kept[weakest] = largest
                weakest = largest
            kept = np.delete(kept, weakest)
            # Other families have no densities at a start, and a sweep would blend their clusters.
            can_sweep = signed or isinstance(guide.observation, Structured)
            stats = self.sweep(stats.at.take(kept)) if can_sweep else stats.take(kept)
        guide = self.reading.guide(len(stats.count), like)
        owner = stats.at.owner
        has_more = owner is not None and owner[self.n_classes :].max(initial=-1) >= 0
        guide = replace(guide, owner=owner if has_more else None)
        if self.n_classes == 0:
            stats = arranged(stats, guide, compare=not self.reading.one_fits_all)
        return Ascent(self._step(State(guide, stats)))

    def run(
        self,
        ascent: Ascent,
        tol: float,
        max_iter: int,
        rival: float | None = None,
        may_slide: bool = False,
    ) -> Ascent:
        """Step until a window gains less than `tol`, or the score cannot reach `rival`.

        A `tol` of 0 takes plain steps until the history holds `max_iter`. With `may_slide`, an
        ascent that is slow to settle has a wider `tolerance`.
        """
        afresh = partial(self.run, tol=tol, max_iter=max_iter, rival=rival, may_slide=may_slide)
        state, history = ascent.state, list(ascent.history)
        family = state.guide.observation
        crawl = SETTINGS.crawl_alone if self.is_alone else SETTINGS.crawl
        accepted, secants, target = [state.value], None, None
        while len(history) < max_iter:
            if self._starved(state.stats, state.guide) is not None:
                return afresh(self.enter(state.stats, state.guide, not self.objective.extrapolates))
            crawls = len(accepted) > 1 and np.ptp(accepted[-2:]) < crawl * state.stats.total
            if secants and secants.n_seen >= SETTINGS.frame_steps:
                secants = None
            if tol and self.objective.extrapolates and crawls and isinstance(family, Extrapolates):
                secants = secants or Secants(family.frame(state.stats, state.guide))
            before = state
            state = self._step(state) if secants is None else self._extrapolated(state, secants)
            loss = before.value - state.value if tol and self.objective.extrapolates else 0
            if 1e-6 < loss < family.rounding_error(state.stats):
                return Ascent(before, (*history, before.value), True)
            has_fallen = state.value < before.value and gave_up(before, state.guide)
            if has_fallen or (state.pending and self.objective.extrapolates):
                # The objective has changed its terms, so a new ascent begins.
                return afresh(Ascent(state._replace(pending=False)))
            history.append(state.value)
            if state.pending or not tol:
                continue
            accepted.append(state.value)
            if _settled(accepted, tolerance(state, history, tol) if may_slide else tol):
                return Ascent(state, tuple(history), True)
            is_dear = family.block_size > SETTINGS.many_columns
            if (len(accepted) > 2 or is_dear) and rival is not None and rival > -np.inf:
                target = rival - self.score(state) + state.value if target is None else target
                # Large matrices gain most in their first step, so one shows a hopeless trial.
                hope = SETTINGS.plunge * state.stats.total + SETTINGS.chase * abs(
                    state.value - before.value
                )
                if is_dear and target - state.value > hope:
                    break
                recent = accepted[-1 - SETTINGS.window :]
                patience = (
                    SETTINGS.patience if len(recent) > SETTINGS.window else 3 * SETTINGS.patience
                )
                if len(recent) > 2 and target - state.value > patience * abs(
                    state.value - recent[0]
                ):
                    break
        return Ascent(state, tuple(history), False)

    def refined(self, ascent: Ascent, tol: float, max_iter: int) -> Ascent:
        """A new ascent from this one's end, if a factor has so far climbed a cheap likeness."""
        guide = ascent.state.guide
        if not any(isinstance(factor, Refines) for factor in guide.factors):
            return ascent
        factors = tuple(f.refined() if isinstance(f, Refines) else f for f in guide.factors)
        first = self._step(State(replace(guide, factors=factors), ascent.state.stats))
        return replace(self, fewest=first.n_components).run(Ascent(first), tol, max_iter)

    def score(self, state: State) -> float:
        return self.objective.score(state, self.sweep, self.n_classes)

    def _step(self, state: State) -> State:
        state = self.objective.step(state, self.sweep)
        if not np.isfinite(state.value):
            raise np.linalg.LinAlgError(f"the objective is {state.value}")
        self.on_step(state)
        return state

    def _starved(self, stats: OwnStatistics, guide: Guide) -> int | None:
        k = len(stats.count)
        if k <= self.fewest:
            return None
        count = stats.count.copy()
        # A class keeps one component, however few its rows.
        count[: self.n_classes] = np.inf
        if stats.at.owner is not None:
            more = stats.at.owner[self.n_classes :]
            shared = more[more >= 0]
            count[shared] = stats.count[shared]
        weakest = int(count.argmin())
        return weakest if count[weakest] <= self.objective.min_count(guide, k) else None

    def _extrapolated(self, state: State, secants: Secants) -> State:
        """A step from where the last ones point to, unless it loses."""
        is_due = secants.frame.holds_some and secants.n_seen % SETTINGS.window == 0
        plain = is_due or not secants.is_concave
        for reach in () if plain else (1, 0.25):
            stats = secants.proposal(reach)
            if stats is None:
                continue
            with suppress(np.linalg.LinAlgError), np.errstate(invalid="ignore", divide="ignore"):
                trial = self._step(State(state.guide, stats, memo=state.memo))
                if trial.value >= state.value:
                    secants.observe(stats, trial)
                    return trial
        if not plain:
            secants.pairs.clear()
        trial = self._step(state)
        secants.observe(state.stats, trial)
        return trial


def tolerance(state: State, history: Sequence[float], tol: float = 0.0) -> float:
    """`tol`, or more for an ascent that slides."""
    return max(tol, negligible(state)) if len(history) >= SETTINGS.slide else tol


def negligible(state: State) -> float:
    """The gain in a window that is not worth its sweeps to many components. It is 0 to few."""
    k = state.n_components
    if k <= SETTINGS.many:
        return 0.0
    by_rows = SETTINGS.negligible_per_row * state.stats.total * (k / SETTINGS.many - 1)
    return min(by_rows, SETTINGS.negligible_per_parameter * state.guide.n_parameters(k))


def _settled(values: list[float], tol: float) -> bool:
    tol = max(tol, 1e-14 * abs(values[-1]))
    if (
        len(values) > 2
        and abs(values[-1] - values[-2]) < tol / 100
        and abs(values[-2] - values[-3]) < tol
    ):
        return True
    return len(values) > SETTINGS.window and np.ptp(values[-1 - SETTINGS.window :]) < tol
