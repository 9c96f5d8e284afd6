"""How the search begins where each K has programs of its own: from the fewest components up."""

from collections.abc import Iterator

import numpy as np

from ppmix._search.search import Search
from ppmix._search.settings import SETTINGS
from ppmix._search.soft import along_scores
from ppmix._search.starts import Start
from ppmix.families.abilities import Differentiates, required

_N_DIRECTIONS = 2


def grow(search: Search) -> None:
    """Take moves from the best start, for as long as a look past the best K finds a better one."""
    trials = search.trials
    scores: list[float] = []
    for start in _first_starts(search):
        scores.append(trials.attempt(start, SETTINGS.rough).score)
        if sum(score > max(scores) - SETTINGS.other_optimum for score in scores) > 1:
            break  # unlike starts agree
    while True:
        search.improve(thorough=True)
        best = trials.settled_best()
        _look_ahead(search)
        if trials.settled_best().score < best.score + SETTINGS.real_gain:
            return


def _first_starts(search: Search) -> Iterator[Start]:
    """k-means; slices of the rows by their scores under one component for them all; and cuts."""
    starts, k = search.starts, search.trials.bounds.fewest
    yield starts.by_kmeans(k)
    if k <= max(starts.n_classes, 1):
        return
    family, rows = required(starts.family, Differentiates, "This search"), starts.sample
    pooled = family.assigned(rows, np.full((k, len(rows)), 1 / k), rows.weights.sum(), None)
    alike = search.trials.loops[0].enter(pooled).state.stats.at
    for along in along_scores(family.scores(alike, rows)[0], rows.weights)[:_N_DIRECTIONS]:
        order = np.argsort(along)
        below = np.cumsum(rows.weights[order]) - rows.weights[order] / 2
        cluster = np.empty(len(rows), int)
        cluster[order] = k * below / rows.weights.sum()
        yield starts.from_clusters(cluster, k)
    if len((parts := starts.by_cuts(k)).count) == k:
        yield parts


def _look_ahead(search: Search) -> None:
    """Two more components may gain where one does not."""
    trials = search.trials
    best = trials.best
    for k in range(best.k + 1, min(best.k + SETTINGS.look_ahead, trials.bounds.most) + 1):
        below = trials.at_k.get(k - 1)
        starts = [search.starts.by_kmeans(k)]
        if below is not None and below is not best:
            starts += search.proposals(below).splits(1)
        for start in starts:
            trials.attempt(start, SETTINGS.rough)
        if trials.best is not best:
            return
