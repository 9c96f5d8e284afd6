"""A whole fit: search on a sample, follow it to all the rows, and converge there."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ppmix._reading.reading import Reading
from ppmix._search.growth import grow
from ppmix._search.loop import Ascent, Loop, tolerance
from ppmix._search.rival import Rival
from ppmix._search.search import Search
from ppmix._search.settings import SETTINGS
from ppmix._search.starts import Start, Starts
from ppmix._search.trials import Bounds, Trials
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.data.summary import SAMPLE_SIZE, Summary
from ppmix.families.abilities import Differentiates, Ellipsoids
from ppmix.families.low_rank.family import shares_loadings
from ppmix.families.records import occupied, owners
from ppmix.guides import Guide
from ppmix.objectives.base import Objective, State

#: Makes a start out of what the user gave as `init`.
Init = Callable[[Starts], Start]


class Problem(NamedTuple):
    """The rows, as the engine wants them."""

    rows: Rows
    sample: Rows  # the summary's; all the rows, merged, if they are few
    summary: Summary
    n_classes: int
    parts: np.ndarray | None = None  # of the sample, if the summary has cut it


class Outcome(NamedTuple):
    ascent: Ascent
    reading: Reading
    path: dict[int, float]
    tol: float  # that the ascent was held to


@dataclass(frozen=True)
class Driver:
    """The settings of one fit."""

    problem: Problem
    objective: Objective
    bounds: Bounds
    tol: float
    max_iter: int
    moves: bool  # whether to search by moves; pruning goes on either way
    rng: np.random.Generator
    on_step: Callable[[State], None]
    escapes: bool = False  # whether to search after all, if a start leads to a saddle
    may_slide: bool = False  # whether the last ascent may, as every trial does
    rival: Rival = Rival()  # noqa: RUF009

    def fit(self, readings: list[Reading], init: Init | None = None) -> Outcome:
        problem, guide = self.problem, readings[0].any_guide
        given = (problem.sample, problem.summary, guide.observation, problem.n_classes)
        starts = Starts(*given, self.rng, problem.parts)
        start = None if init is None else init(starts)
        if self.moves:
            search = self._searched(readings, starts, start)
            best = search.trials.best
            ascent = best.ascent._replace(converged=False)
            if best.score >= self.rival.near:
                search.finish(self.tol, self.max_iter, self.may_slide)
                best = search.refine(self.tol, self.max_iter)
                ascent = best.ascent
            loop = search.trials.loops[best.form]
        else:
            search = self._search(readings, self._all_rows(), starts)
            loop, k = search.trials.loops[0], min(self.bounds.most, len(problem.sample))
            start = starts.by_kmeans(max(k, self.bounds.fewest)) if start is None else start
            first = loop.enter(start)
            ascent = loop.run(first, self.tol, self.max_iter, self.rival.near, self.may_slide)
            if self.escapes and loop.reading.one_fits_all and self._is_saddle(ascent):
                return replace(self, moves=True).fit(readings, _like(ascent.state))
            ascent = loop.refined(ascent, self.tol, self.max_iter)
        confirmed = loop.reading.confirm(ascent.state.guide)
        if confirmed is None:
            return self.fit(readings, _like(ascent.state))
        state = _finished(ascent.state._replace(guide=confirmed))
        path = search.trials.path | {state.n_components: float(loop.score(state))}
        state = _in_canonical_order(state, problem.n_classes)
        tol = tolerance(state, ascent.history, self.tol) if self.may_slide else self.tol
        return Outcome(ascent._replace(state=state), loop.reading, dict(sorted(path.items())), tol)

    def _is_saddle(self, ascent: Ascent) -> bool:
        """Whether it has settled with clusters on top of each other."""
        stats, n_classes = ascent.state.stats, self.problem.n_classes
        n_distinct = ascent.state.guide.observation.n_distinct(stats, n_classes)
        return ascent.converged and n_distinct < len(occupied(stats.count, n_classes))

    def fit_by_proxy(
        self, readings: list[Reading], proxy: list[Reading], init: Init | None
    ) -> Outcome:
        """For a model that is slow to read or compile at each K: start it from a proxy's fit."""
        if init is None and self.moves:
            rough = replace(self, tol=0.1, max_iter=100).fit(proxy)
            init = _like(rough.ascent.state)
        moves = self.moves and self.bounds.fewest < self.bounds.most
        return replace(self, moves=moves).fit(readings, init)

    def _searched(self, readings: list[Reading], starts: Starts, start: Start | None) -> Search:
        best, jury = None, None
        start = self._from_fewer(readings, starts) if start is None else start
        for rows in self._stages() if start is None else [self._all_rows()]:
            search = replace(self._search(readings, rows, starts), jury=jury)
            if start is None and isinstance(starts.family, Differentiates):
                grow(search)
            elif start is None:
                search.explore()
            else:
                search.resume(start, best)
            # While K grows with the rows, cuts too fine for the sample to show pay as well.
            has_kept_k = best is not None and best.k == search.trials.best.k
            jury = search.trials if has_kept_k and len(rows) >= SETTINGS.jury_rows else None
            best = search.trials.best
            start = best.stats.at
        return search

    def _from_fewer(self, readings: list[Reading], starts: Starts) -> Start | None:
        """A start for tied analysers at a given K, if a search that may have fewer ends there.

        Their factors can take up the gaps, which then show only once the clusters are merged.
        """
        k, fewest = self.bounds.fewest, max(starts.n_classes, 1)
        if not (shares_loadings(starts.family) and fewest < k == self.bounds.most):
            return None
        free = replace(self, bounds=self.bounds._replace(fewest=fewest))
        best = free._searched(readings, starts, None).trials.best
        return best.stats.at if best.k == k else None

    def _all_rows(self) -> Rows:
        rows = self.problem.rows
        few = len(rows) <= SAMPLE_SIZE or np.count_nonzero(rows.weights) <= SAMPLE_SIZE
        return self.problem.sample if few else rows

    def _stages(self) -> Iterator[Rows]:
        """Ever larger samples, and last all the rows."""
        yield self.problem.sample
        rows, size = self._all_rows(), SAMPLE_SIZE * SETTINGS.sample_growth
        if rows is self.problem.sample:
            return
        while size * 6 < len(rows) and size * rows.n_columns <= 2**23:
            yield rows.sample(size, self.rng)
            size *= SETTINGS.sample_growth
        yield rows

    def _search(self, readings: list[Reading], rows: Rows, starts: Starts) -> Search:
        observation = readings[0].any_guide.observation
        one_k = not self.moves and self.bounds.fewest == self.bounds.most
        data = sample = DataPass(rows, observation, one_k=one_k)
        if self.moves and len(rows) > 3 * SAMPLE_SIZE:
            sample = DataPass(rows.sample(SAMPLE_SIZE * 3 // 2, self.rng), observation)
        loops = [
            Loop(
                reading,
                self.objective,
                data,
                self.problem.n_classes,
                self.bounds.fewest,
                self.on_step,
                is_alone=not self.moves,
            )
            for reading in readings
        ]
        is_last = rows is self._all_rows()
        # A sample's scores say nothing beside a rival's.
        trials = Trials(loops, self.bounds, rival=self.rival if is_last else Rival())
        return Search(trials, data, sample, starts, is_last)


def _like(state: State) -> Init:
    family, at = state.guide.observation, state.stats.at
    if not isinstance(family, Ellipsoids):
        return lambda starts: at
    covariances = blocks.inverse(at.precision)
    return lambda starts: starts.like(at.weight, at.mean, covariances, at.owner)


def _finished(state: State) -> State:
    """A factor that was fitted on fixed draws is scored again on fresh ones."""
    factors = tuple(factor.finished(state.stats) for factor in state.guide.factors)
    guide = replace(state.guide, factors=factors)
    value = state.value + (state.guide.penalty() - guide.penalty())
    stats = state.stats
    if isinstance(guide.observation, Differentiates):
        stats = stats._replace(at=guide.components())  # only now has it any means
    return state._replace(guide=guide, stats=stats, value=value)


def _in_canonical_order(state: State, n_classes: int) -> State:
    """Each class's first component, the clusters, then the classes' others; by their means."""
    guide: Guide = state.guide
    if not guide.is_exchangeable:
        return state
    means, widths = guide.observation.locations(state.stats.at)
    # Means that differ by no more than convergence leaves open count as equal.
    unit = 1e-3 * widths.min(0)
    ranks = []
    for column in (means[n_classes:] / unit).T:
        ordered = np.sort(column)
        ranks.append(np.searchsorted(ordered[1:][np.diff(ordered) > 1], column, side="right"))
    owner = owners(guide.owner, len(means), n_classes)[n_classes:]
    order = np.r_[np.arange(n_classes), n_classes + np.lexsort([*ranks[::-1], owner])].astype(int)
    return state._replace(guide=guide.take(order), stats=state.stats.take(order))
