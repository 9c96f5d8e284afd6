"""The one search over K: start with too many, descend, then try moves around the best."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ppmix._search.loop import Ascent, Loop
from ppmix._search.moves import CLEAR_SPLIT, LIKELY_SPLIT, Moves
from ppmix._search.starts import Starts
from ppmix._sweep.data_pass import DataPass
from ppmix.guides import Components, Guide, Statistics
from ppmix.objectives.base import prior_rows

FIRST_K = 25
# A move must gain this many nats to count. At the same K, less may be the same optimum again.
_REAL_GAIN, _OTHER_OPTIMUM = 0.05, 2.0
_CLEAR_LOSS = 10.0
_APART = 4.5  # standard deviations


class Bounds(NamedTuple):
    """Limits on K."""

    fewest: int
    most: int  # of the result
    most_tried: int  # on the way there

    def first_k(self, n_rows: int) -> int:
        """Well above the K to be found, where the rows allow it."""
        spare = max(min(self.fewest // 4 + 2, n_rows - self.fewest), 0)
        usual = min(FIRST_K, n_rows // 4, 2 * self.most + 2)
        return min(max(usual, self.fewest + spare), self.most_tried)


class Effort(NamedTuple):
    """How long an attempt runs."""

    steps: int
    tol: float
    tol_per_row: float


_GLANCE, _ROUGH, _CAREFUL = Effort(2, 0.5, 1e-3), Effort(12, 0.5, 1e-3), Effort(150, 0.02, 1e-5)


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
    def stats(self) -> Statistics:
        return self.ascent.state.stats


@dataclass
class Search:
    """The trials on one set of rows."""

    loops: list[Loop]  # one for each candidate form of the model
    data: DataPass
    sample: DataPass  # on which moves are proposed
    rounding: np.ndarray  # (d,) the variance that rounding hides
    bounds: Bounds
    trials: dict[int, Trial] = field(default_factory=dict)  # the best at each K

    @property
    def path(self) -> dict[int, float]:
        allowed = range(self.bounds.fewest, self.bounds.most + 1)
        return {k: float(self.trials[k].score) for k in sorted(self.trials) if k in allowed}

    @property
    def best(self) -> Trial:
        path = self.path
        return self.trials[max(path, key=path.__getitem__)]

    def explore(self, starts: Starts) -> None:
        """Search from nothing."""
        fewest, most, most_tried = self.bounds
        parts = starts.by_cuts(most_tried)
        if fewest == most and self._starts_well(starts, parts):
            return
        k = self.bounds.first_k(len(starts.sample))
        self._descend(self.attempt(parts))
        # Cuts do not see clusters that overlap.
        if len(parts.count) < k:
            self._descend(self.attempt(starts.by_kmeans(k)))
        higher = (trial for k, trial in sorted(self.trials.items()) if k > self.best.k + 1)
        above = next(higher, self.trials[max(self.trials)])
        for other in range(1, len(self.loops)):
            trial = self.attempt(above.stats.at, form=other)
            if trial.score > above.score - _CLEAR_LOSS:
                self._descend(trial, short=True)
        if fewest < most and starts.n_classes:
            start = starts.by_kmeans(fewest)
            self.attempt(start, self.best.guide, self.best.form, _CAREFUL)
        self.improve(thorough=True)

    def _starts_well(self, starts: Starts, parts: Statistics) -> bool:
        """Try one start at a given K: are its clusters apart, whole and all needed?"""
        k = self.bounds.fewest
        start = parts if len(parts.count) == k else starts.by_kmeans(k)
        trial = self.attempt(start, effort=_CAREFUL)
        for form in range(1, len(self.loops)):
            self.attempt(trial.stats.at, form=form, effort=_CAREFUL)
        if k == 1 or starts.n_classes:
            return k == 1 and trial.guide.observation.noise is None
        best = self.best
        # A split cannot be seen in fewer rows, and so few may be outliers.
        if best.stats.count.min() < 3 * starts.sample.n_columns + 10:
            return False
        moves = self._moves(best)
        if moves.least_gap() < _APART or moves.splits(1, CLEAR_SPLIT):
            return False
        if moves.births(self.data) or moves.clumps() or moves.reassignments(prior_rows(best.guide)):
            return False
        fewer = self.attempt(moves.shrink(1, 0), best.guide, best.form)
        return fewer.score < best.score - _CLEAR_LOSS

    def resume(self, start: Components | Statistics, like: Guide | None, form: int) -> None:
        """Search from a user's start, or from the best fit to a smaller sample."""
        trial = self.attempt(start, like, form, _CAREFUL)
        if trial.k > self.bounds.most:
            self._descend(trial, short=True)
        self.improve(thorough=self.data is self.sample)

    def attempt(
        self,
        start: Components | Statistics,
        like: Guide | None = None,
        form: int = 0,
        effort: Effort = _ROUGH,
    ) -> Trial:
        return self._continue(self.loops[form].enter(start, like), form, effort)

    def improve(self, thorough: bool = False) -> None:
        """Take moves from the best trial for as long as one gains."""
        if thorough:
            for k in (self.best.k + step for step in (0, 1, -1, 2)):
                if k in self.path:
                    self._settle(self.trials[k])
        kinds = [
            "reassignments",
            "births",
            "strides",
            "shrinks",
            "splits",
            "clumps",
            "forms",
            "swaps",
        ]
        first_k, gained = self.best.k, True
        while gained:
            best, gained = self._settled_best(), False
            moves = self._moves(best)
            # The further K has come, the longer the next stride: a long way takes few moves.
            stride = min(best.k - first_k, best.k // 2)
            proposals = (
                (kind, *proposal)
                for kind in kinds
                for proposal in self._proposals(kind, best, moves, stride, thorough)
            )
            for kind, start, form in proposals:
                trial = self.attempt(
                    start, best.guide if form == best.form else None, form, _CAREFUL
                )
                if trial.k > self.bounds.most:
                    self._descend(trial, short=True)
                least = _REAL_GAIN if self._settled_best().k != best.k else _OTHER_OPTIMUM
                if gained := self.best.score > best.score + least:
                    # What has just worked is the most likely to work again.
                    first = kinds.index(kind) if stride < 3 else kinds.index("strides")
                    kinds = kinds[first:] + kinds[:first]
                    break
                if kind == "strides":
                    first_k, stride = best.k - stride // 3, 0

    def finish(self, tol: float, max_iter: int) -> Trial:
        """The best trial, run to the end. If its score falls on the way, so is the next."""
        finished: list[Trial] = []
        while not any(self.best is trial for trial in finished):
            best = self.trials.pop(self.best.k)
            loop, ascent = self.loops[best.form], best.ascent
            # The search's steps count as the start if max_iter leaves no room.
            if not tol or len(ascent.history) >= max_iter:
                ascent = ascent._replace(history=())
            ascent = loop.run(ascent, tol, max_iter)
            finished.append(Trial(ascent, loop.score(ascent.state), best.form, careful=True))
            self._record(finished[-1])
            # Beyond a plateau lies another fit, with moves of its own.
            if finished[-1].score > best.score + _OTHER_OPTIMUM:
                self.improve(thorough=self.data is self.sample)
        return self.best

    def _settled_best(self) -> Trial:
        while not self.best.careful:
            self._settle(self.best)
        return self.best

    def _proposals(
        self, kind: str, best: Trial, moves: Moves, stride: int, thorough: bool
    ) -> list[tuple[Components | Statistics, int]]:
        """Starts, each with a form. Long shots are left out unless `thorough`."""
        fewest, most, most_tried = self.bounds
        starts: list[Components] = []
        if kind == "forms" and thorough:
            return [(best.stats.at, form) for form in range(len(self.loops)) if form != best.form]
        if kind == "swaps":
            return self._swaps(best) if thorough and moves.splits(1, CLEAR_SPLIT) else []
        if kind == "reassignments":
            return [(start, best.form) for start in moves.reassignments(prior_rows(best.guide))]
        if kind == "shrinks" and best.k > fewest:
            affordable = 20 * _own_parameters(best.guide) * np.log(best.stats.total + 1)
            starts = moves.shrinks(2, np.inf) if thorough else moves.shrinks(1, affordable)
            if starts and (at_once := min(best.k // 12, best.k - fewest)) > 1:
                several = moves.shrink(at_once, _own_parameters(best.guide))
                if len(several.mean) < best.k - 1:
                    starts.insert(0, several)
        elif kind == "strides":
            starts = moves.joint_splits(most - best.k, stride)
        elif kind == "splits" and best.k < most_tried:
            starts = moves.splits(3, -np.inf) if thorough else moves.splits(1, LIKELY_SPLIT)
            if thorough:
                starts += moves.splits(8, CLEAR_SPLIT)[3:]
        elif kind == "births" and best.k < most_tried:
            starts = moves.births(self.data)
        elif kind == "clumps" and best.k < most_tried:
            starts = moves.clumps()
        return [(start, best.form) for start in starts]

    def _swaps(self, best: Trial) -> list[tuple[Components | Statistics, int]]:
        """Moves back to the best K from the close trials on either side of it."""
        starts: list[tuple[Components | Statistics, int]] = []
        for k in (best.k + 1, best.k - 1):
            if k in self.trials and self.trials[k].score > best.score - 2 * _CLEAR_LOSS:
                moves = self._moves(self.trials[k])
                back = moves.shrinks(4, np.inf) if k > best.k else moves.splits(3, CLEAR_SPLIT)
                starts += [(start, best.form) for start in back]
        return starts

    def _descend(self, trial: Trial, short: bool = False) -> None:
        """Remove components down to the fewest. A short descent ends at its first clear peak.

        A long one goes on in strides, since the score may have a higher peak at a lower K.
        """
        peak = trial
        while trial.k > self.bounds.fewest:
            peak = max(peak, trial, key=lambda t: (t.k <= self.bounds.most, t.score))
            turned = peak.k <= self.bounds.most and peak.k - trial.k >= (1 if short else 3)
            turned = turned and trial.score < peak.score - _CLEAR_LOSS
            outdone = trial.score < self.trials[trial.k].score - 5 * _CLEAR_LOSS
            if turned and (short or outdone):
                return
            hurried = trial.k > 10 and (turned or trial.k > 3 * self.bounds.most)
            at_once = max(min(trial.k // 4, trial.k - self.bounds.fewest), 1)
            harmless = np.inf if hurried else _own_parameters(trial.guide)
            start = self._moves(trial).shrink(at_once, harmless)
            lower = self.attempt(start, trial.guide, trial.form, _GLANCE)
            # While the score rises, the next level does the converging.
            if lower.score < trial.score and lower.score > peak.score - 5 * _CLEAR_LOSS:
                lower = self._continue(lower.ascent, lower.form, _ROUGH)
            trial = lower

    def _settle(self, trial: Trial) -> None:
        if not trial.careful:
            # Its score may fall as its objective rises, and the settled one is what counts.
            del self.trials[trial.k]
            self._continue(trial.ascent, trial.form, _CAREFUL)
            self.trials.setdefault(trial.k, trial._replace(careful=True))

    def _continue(self, ascent: Ascent, form: int, effort: Effort) -> Trial:
        loop, total = self.loops[form], ascent.state.stats.total
        rival = self.best.score if self.path else -np.inf
        tol = effort.tol + effort.tol_per_row * total
        ascent = loop.run(ascent, tol, len(ascent.history) + effort.steps, rival)
        trial = Trial(ascent, loop.score(ascent.state), form, effort is _CAREFUL)
        self._record(trial)
        return trial

    def _record(self, trial: Trial) -> None:
        if trial.k not in self.trials or trial.score > self.trials[trial.k].score:
            self.trials[trial.k] = trial

    def _moves(self, trial: Trial) -> Moves:
        return Moves(trial.stats, self.sample, self.rounding, self.loops[0].n_classes)


def _own_parameters(guide: Guide) -> int:
    """How many parameters one more component brings."""
    return guide.n_parameters(2) - guide.n_parameters(1)
