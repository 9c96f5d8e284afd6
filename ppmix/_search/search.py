"""The one search over K: start with too many, descend, then try moves around the best."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ppmix._search.loop import tolerance
from ppmix._search.moves import least_gap
from ppmix._search.proposals import Proposals
from ppmix._search.repertoires import repertoire
from ppmix._search.rival import Rival
from ppmix._search.settings import SETTINGS
from ppmix._search.starts import Start, Starts
from ppmix._search.trials import Trial, Trials
from ppmix._sweep.data_pass import DataPass
from ppmix.families.records import OwnStatistics
from ppmix.guides.abilities import Refines

# Up to this K a descent visits every level, so that `path` has no gaps there.
_EVERY_LEVEL = 10


@dataclass
class Search:
    """The search on one set of rows."""

    trials: Trials
    data: DataPass
    sample: DataPass  # on which moves are worked out
    starts: Starts
    is_last: bool = True  # no search on more rows follows
    jury: Trials | None = None  # on fewer rows, where cuts are tried first
    overshot: int = 0  # the K of the last stride that lost, or that hardly paid

    def explore(self) -> None:
        """Search from nothing."""
        trials, starts = self.trials, self.starts
        fewest, most, most_tried = trials.bounds
        parts = starts.by_cuts(most_tried if SETTINGS.starts_by_cuts else max(starts.n_classes, 1))
        if fewest == most and self._starts_well(parts):
            return
        effort = SETTINGS.glance if self._has_many_columns else SETTINGS.rough
        cut = trials.attempt(parts, effort)
        # There cuts are either clean or poor, and a poor start need not descend beside a good one.
        waits = self._has_many_columns and not self._is_apart(cut)
        if not waits:
            self._descend(cut)
        k = trials.bounds.first_k(len(starts.sample))
        has_unlabelled = starts.sample.label is None or starts.sample.label.min() < 0
        is_enough = not waits and (
            self._has_many_columns or k <= len(parts.count) <= 3 * trials.best.k
        )
        if (has_unlabelled or len(parts.count) < fewest) and not is_enough:
            self._descend(trials.attempt(starts.by_kmeans(k), effort))
        if waits and not self._has_plunged(cut, from_k=fewest):
            self._descend(cut)
        higher = (trial for k, trial in sorted(trials.at_k.items()) if k > trials.best.k + 1)
        above = next(higher, trials.at_k[max(trials.at_k)])
        for form in range(1, len(trials.loops)):
            trial = trials.attempt(above.stats.at, SETTINGS.rough, form=form)
            if trial.score > above.score - SETTINGS.clear_loss:
                self._descend(trial, short=True)
        if fewest < most and starts.n_classes and has_unlabelled:
            trials.attempt(starts.by_kmeans(fewest), SETTINGS.careful, like=trials.best)
        self.improve(thorough=True)

    def resume(self, start: Start, like: Trial | None) -> None:
        """Search from a user's start, or from the best fit to a smaller sample."""
        if self.data is self.sample or self.trials.rival != Rival():
            self._try(start, like)
        else:
            self._ascend(self.trials.attempt(start, SETTINGS.passing, like))
        # A poor form would look like a poor model.
        for form in range(1, len(self.trials.loops)):
            if like is None and self.trials.best.score < self.trials.rival.near:
                self._try(self.trials.best.stats.at, None, form)
        # In many columns, the long shots that have failed on a sample are too dear to repeat.
        is_repeat = like is not None and self._has_many_columns
        self.improve(thorough=self.data is self.sample and not is_repeat)

    def improve(self, thorough: bool) -> None:
        """Take moves from the best trial for as long as one gains; long shots if `thorough`."""
        trials, scores = self.trials, []
        if thorough:
            for k in (trials.best.k + step for step in (0, 1, -1, 2)):
                if k in trials.path:
                    trials.settle(trials.at_k[k])
        kinds = list(SETTINGS.moves)
        if trials.best.score < trials.rival.near and "strides" in kinds:
            kinds.sort(key=lambda kind: kind != "strides")  # they show best what pace there is
        first_k = trials.best.k
        while True:
            best = trials.settled_best()
            scores.append(best.score)
            if trials.rival.is_out_of_reach(scores):
                return
            # Long shots gain less than all the components cost.
            price = best.k * best.n_own_parameters * np.log(best.stats.total + 1) / 2
            tries_all = thorough and best.score + price > trials.rival.near
            proposals = self.proposals(best)
            # The further K has come, the longer the next stride: a long way takes few moves.
            stride = min(best.k - first_k, best.k // 2)
            for kind in kinds:
                tried = self._moves(kind, proposals, stride, tries_all)
                if any(self._has_beaten(best) for _ in tried):
                    break
                if kind == "strides":
                    first_k, stride = best.k - stride // 3, 0
            else:
                return
            # What has just worked is the most likely to work again.
            first = kinds.index("strides" if stride >= 3 and "strides" in kinds else kind)
            kinds = kinds[first:] + kinds[:first]

    def finish(self, tol: float, max_iter: int, may_slide: bool) -> Trial:
        """The best trial, run to the end. If its score falls on the way, so is the next."""
        trials = self.trials
        finished: list[Trial] = []
        while not any(trials.best is trial for trial in finished):
            best = trials.at_k.pop(trials.best.k)
            ascent = best.ascent
            # The search's steps count as the start if max_iter leaves no room.
            if not tol or len(ascent.history) >= max_iter:
                ascent = ascent._replace(history=())
            ascent = trials.loops[best.form].run(ascent, tol, max_iter, may_slide=may_slide)
            finished.append(trials.record(ascent, best.form, careful=True))
            # Beyond a plateau lies another fit, with moves of its own.
            free = SETTINGS.patience * tolerance(ascent.state, ascent.history)
            if finished[-1].score > best.score + SETTINGS.other_optimum + free:
                self.improve(thorough=self.data is self.sample)
        return trials.best

    def refine(self, tol: float, max_iter: int) -> Trial:
        """The best trial by the objective itself, where the search has climbed a likeness of it.

        If its score falls below another's, so is that one.
        """
        trials = self.trials
        if not any(isinstance(factor, Refines) for factor in trials.best.guide.factors):
            return trials.best
        done: set[int] = set()
        while (k := trials.best.k) not in done:
            trial = trials.at_k.pop(k)
            ascent = trials.loops[trial.form].refined(trial.ascent, tol, max_iter)
            trials.record(ascent, trial.form, careful=True)
            done.add(k)
        return trials.best

    def _starts_well(self, parts: OwnStatistics) -> bool:
        """Try one start at a given K: are its clusters apart, whole and all needed?"""
        trials, starts = self.trials, self.starts
        k = trials.bounds.fewest
        start = parts if len(parts.count) == k else starts.by_kmeans(k)
        # In many columns, only matrices repay the long crawl from a poor start.
        is_brief = self._has_many_columns and starts.family.block_size == 1
        effort = SETTINGS.glance if is_brief else SETTINGS.careful
        trial = trials.attempt(start, effort)
        for form in range(1, len(trials.loops)):
            trials.attempt(trial.stats.at, effort, form=form)
        if k == 1 or starts.n_classes:
            return k == 1 and starts.family.noise is None
        best = trials.best
        # A split cannot be seen in fewer rows, and so few may be outliers.
        if best.stats.count.min() < 3 * starts.sample.n_columns + 10:
            return False
        proposals = self.proposals(best)
        proposals.bounds = trials.bounds._replace(fewest=k - 1)
        if least_gap(proposals.sketch) < SETTINGS.apart or proposals.n_clear_splits:
            return False
        if proposals.births() or proposals.clumps() or proposals.reassignments():
            return False
        fewer = trials.attempt(proposals.shrinks(1)[0], SETTINGS.rough, like=best)
        return fewer.score < best.score - SETTINGS.clear_loss

    def _moves(
        self, kind: str, proposals: Proposals, stride: int, thorough: bool
    ) -> Iterator[Trial]:
        """The trials of one kind of move, each run when it is asked for."""
        best = proposals.trial
        if kind == "forms":
            others = (form for form in range(len(self.trials.loops)) if form != best.form)
            return (self._try(best.stats.at, best, form) for form in others if thorough)
        if kind == "strides":
            return self._strides(proposals, stride)
        if kind == "shrinks":
            affordable = 20 * best.n_own_parameters * np.log(best.stats.total + 1)
            starts = proposals.joint_shrinks(best.k // 12, best.n_own_parameters, fewest=2)
            starts += proposals.shrinks(2) if thorough else proposals.shrinks(1, affordable)
        elif kind == "splits" and thorough:
            n_clear = min(proposals.n_clear_splits, SETTINGS.clear_splits if self.is_last else 0)
            starts = proposals.splits(max(n_clear, SETTINGS.blind_splits))
        elif kind == "splits":
            starts = self._worth_all_rows(proposals.splits(1, SETTINGS.likely_split), best)
        elif kind == "relocations":
            starts = proposals.relocations() if thorough else []
        elif kind == "swaps":
            is_worth = thorough and self.is_last and proposals.n_clear_splits
            starts = self._swaps(best) if is_worth else []
        else:
            starts = getattr(proposals, kind)()
        return (self._try(start, best) for start in starts)

    def _strides(self, proposals: Proposals, stride: int) -> Iterator[Trial]:
        """On many rows, a stride goes at most half way to a K that has proved too high."""
        best = proposals.trial
        is_short = self.overshot >= best.k and self.data is not self.sample
        starts = proposals.strides(stride, (self.overshot - best.k) // 2 if is_short else None)
        for start in self._worth_all_rows(starts, best):
            trial = self._try(start, best)
            if trial.score < best.score:
                self.overshot = trial.k
            yield trial

    def _worth_all_rows(self, cuts: list[Start], best: Trial) -> list[Start]:
        """Those that pay on the jury's rows, as any cut would that the sample can really show."""
        if self.jury is None or self.jury.best.k != best.k:
            return cuts
        return list(filter(self.jury.would_gain, cuts))

    def _swaps(self, best: Trial) -> list[Start]:
        """Moves back to the best K from the close trials beside it, and on from one that ties."""
        starts = []
        for k in (best.k + 1, best.k - 1):
            trial = self.trials.at_k.get(k)
            if trial and trial.score > best.score - 2 * SETTINGS.clear_loss:
                proposals = self.proposals(trial)
                starts += proposals.shrinks(4) if k > best.k else proposals.splits(3, 0)
                if k > best.k and trial.score > best.score - SETTINGS.clear_loss / 2:
                    starts += proposals.splits(SETTINGS.clear_splits, 0)
        return starts

    def _try(self, start: Start, like: Trial | None, form: int | None = None) -> Trial:
        trial = self.trials.attempt(start, SETTINGS.careful, like, form)
        if trial.k > self.trials.bounds.most:
            self._descend(trial, short=True)
        return self._loosened(trial)

    def _loosened(self, trial: Trial) -> Trial:
        """A trial that is near the best may owe its loss to rows that its components hold fast."""
        trials = self.trials
        reach = SETTINGS.held_fast * trial.stats.total
        while trial.k <= trials.bounds.most and 0 < trials.best.score - trial.score < reach:
            starts = self.proposals(trial).reassignments()
            freed = trials.attempt(starts[0], SETTINGS.careful, like=trial) if starts else trial
            if freed.score - trial.score < SETTINGS.other_optimum:  # a huge score would absorb it
                break
            trial = freed
        return trial

    def _has_beaten(self, earlier: Trial) -> bool:
        best = self.trials.settled_best()
        least = SETTINGS.other_optimum if best.k == earlier.k else SETTINGS.real_gain
        return best.score > earlier.score + least + SETTINGS.patience * earlier.drift

    def _ascend(self, trial: Trial) -> None:
        """More rows may want many more components. No K on the way is worth converging at."""
        trials = self.trials
        if trial.k > trials.bounds.most:
            return self._descend(trial, short=True)
        proposals, stride = self.proposals(trial), 0
        if proposals.n_clear_splits < max(trial.k // 4, 3):
            return None
        while starts := proposals.strides(stride):
            more = trials.attempt(starts[0], SETTINGS.passing, like=trial)
            # The gain for each new component falls fast with K, so a small one is the last.
            price = trial.n_own_parameters * np.log(trial.stats.total + 1) / 2
            if more.score - trial.score < max(more.k - trial.k, 1) * price / 2:
                self.overshot = more.k
                break
            trial, stride = more, more.k // 2
            proposals = self.proposals(trial)
        return None

    def _descend(self, trial: Trial, short: bool = False) -> None:
        """Remove components down to the fewest. A short descent ends at its first clear peak.

        A long one goes on in strides, since the score may have a higher peak at a lower K.
        """
        trials, peak = self.trials, trial
        fewest, most, _ = trials.bounds
        far = 5 * SETTINGS.clear_loss
        while trial.k > fewest:
            peak = max(peak, trial, key=lambda one: (one.k <= most, one.score))
            is_past = peak.k <= most and peak.k - trial.k >= (1 if short else 3)
            has_turned = is_past and trial.score < peak.score - SETTINGS.clear_loss
            is_outdone = trial.score < trials.at_k[trial.k].score - far
            if (has_turned and (short or is_outdone)) or self._has_plunged(trial, trial.k):
                return
            hurried = trial.k > _EVERY_LEVEL and (has_turned or trial.k > 3 * most)
            harmless = np.inf if hurried else trial.n_own_parameters
            (start,) = self.proposals(trial).joint_shrinks(max(trial.k // 4, 1), harmless)
            lower = trials.attempt(start, SETTINGS.glance, like=trial)
            # While the score rises, the next level does the converging.
            if peak.score - far < lower.score < trial.score:
                lower = trials.go_on(lower.ascent, lower.form, SETTINGS.rough)
            trial = lower
        if fewest == most == trial.k:
            self._loosened(trial)

    @property
    def _has_many_columns(self) -> bool:
        return self.starts.summary.n_numeric > SETTINGS.many_columns

    def _has_plunged(self, trial: Trial, from_k: int) -> bool:
        """Whether it is too far below a trial of `from_k` components or more to descend further."""
        above = [score for k, score in self.trials.path.items() if k >= from_k]
        loss = max(above, default=-np.inf) - trial.score
        return self._has_many_columns and loss > SETTINGS.plunge * trial.stats.total

    def _is_apart(self, trial: Trial) -> bool:
        """Whether it has clusters enough, far from each other, and none that is clearly two."""
        if trial.k < max(self.trials.bounds.fewest, 2):
            return False
        proposals = self.proposals(trial)
        return least_gap(proposals.sketch) >= SETTINGS.apart and not proposals.n_clear_splits

    def proposals(self, trial: Trial) -> Proposals:
        kind = repertoire(trial.guide, self.starts.n_classes)
        return kind(trial, self.data, self.sample, self.starts, self.trials.bounds)
