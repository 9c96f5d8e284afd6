"""Ascents on one set of rows, and the best of them at each K."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ppmix._search.loop import Ascent, Loop, negligible
from ppmix._search.rival import Rival
from ppmix._search.settings import SETTINGS, Effort
from ppmix._search.starts import Start
from ppmix.families.records import OwnStatistics
from ppmix.guides import Guide


class Bounds(NamedTuple):
    """Limits on K."""

    fewest: int
    most: int  # of the result
    most_tried: int  # on the way there

    def first_k(self, n_rows: int) -> int:
        """Well above the K to be found, where the rows allow it."""
        spare = max(min(self.fewest // 4 + 2, n_rows - self.fewest), 0)
        usual = min(SETTINGS.first_k, n_rows // 4, 2 * self.most + 2)
        return min(max(usual, self.fewest + spare), self.most_tried)


class Trial(NamedTuple):
    """An ascent, with its score."""

    ascent: Ascent
    score: float
    form: int  # which of the model's candidate forms
    careful: bool  # run until it settled or lost

    @property
    def k(self) -> int:
        return self.ascent.state.n_components

    @property
    def guide(self) -> Guide:
        return self.ascent.state.guide

    @property
    def stats(self) -> OwnStatistics:
        return self.ascent.state.stats

    @property
    def drift(self) -> float:
        """The pace at which it still slides. Any move from it gains as much for free."""
        return min(self.ascent.pace, negligible(self.ascent.state))

    @property
    def n_own_parameters(self) -> int:
        """How many one more component brings."""
        return self.guide.n_parameters(2) - self.guide.n_parameters(1)


@dataclass
class Trials:
    loops: list[Loop]  # one for each candidate form of the model
    bounds: Bounds
    at_k: dict[int, Trial] = field(default_factory=dict)
    rival: Rival = Rival()  # noqa: RUF009

    @property
    def path(self) -> dict[int, float]:
        allowed = range(self.bounds.fewest, self.bounds.most + 1)
        return {k: float(self.at_k[k].score) for k in sorted(self.at_k) if k in allowed}

    @property
    def best(self) -> Trial:
        path = self.path
        return self.at_k[max(path, key=path.__getitem__)]

    def attempt(
        self, start: Start, effort: Effort, like: Trial | None = None, form: int | None = None
    ) -> Trial:
        """A new trial. It has the form and the learned hyper-parameters of `like`, by default."""
        if form is None:
            form = 0 if like is None else like.form
        guide = like.guide if like is not None and like.form == form else None
        return self.go_on(self.loops[form].enter(start, guide), form, effort)

    def would_gain(self, start: Start) -> bool:
        """Whether a trial from there beats the best. It is not kept."""
        best = self.best
        aside = replace(self, at_k={best.k: best})
        return aside.attempt(start, SETTINGS.careful, like=best).score > best.score

    def go_on(self, ascent: Ascent, form: int, effort: Effort) -> Trial:
        rival = self.rival.near if self.rival.is_favourite else -np.inf
        tol = effort.tol + effort.tol_per_row * ascent.state.stats.total
        if self.path:
            best = self.best
            rival = max(rival, best.score)
            # No trial need be more converged than its rival.
            tol = max(tol, best.drift if best.careful else 0.0)
            tol = max(tol, SETTINGS.of_gap * (self.rival.near - best.score))
        most = len(ascent.history) + effort.steps
        ascent = self.loops[form].run(ascent, tol, most, rival, may_slide=True)
        return self.record(ascent, form, careful=effort is SETTINGS.careful)

    def record(self, ascent: Ascent, form: int, careful: bool) -> Trial:
        trial = Trial(ascent, self.loops[form].score(ascent.state), form, careful)
        if trial.k not in self.at_k or trial.score > self.at_k[trial.k].score:
            self.at_k[trial.k] = trial
        return trial

    def settle(self, trial: Trial) -> None:
        if not trial.careful:
            # Its score may fall as its objective rises, and the settled one is what counts.
            del self.at_k[trial.k]
            self.go_on(trial.ascent, trial.form, SETTINGS.careful)
            self.at_k.setdefault(trial.k, trial._replace(careful=True))

    def settled_best(self) -> Trial:
        while not self.best.careful:
            self.settle(self.best)
        return self.best
