"""The tree of joins: persistence clustering (ToMATo) on the seams between components."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppmix._clusters.pairs import Pairs
from ppmix._clusters.seams import CROSSING, Seams, find_seams

_DESCENT = 0.75  # how far below both groups' peaks, in log density, the tiles of a seam may lie
_FEWEST_TILES = 4  # fewer components than this are no sign of a tiled shape
_USUAL_GAP = 6  # the rows that half of a tiled shape's seams lack at most
_FRINGE = 0.1  # the largest share of a cluster that can be its tail
_VALLEY_ERROR = 5.0  # the valley that chance puts before a tail, times the square root of its rows


class Tree(NamedTuple):
    """The joins in SciPy's linkage format, and how many of the first ones are made."""

    linkage: np.ndarray  # (joins, 4)
    n_forced: int  # those within a class
    n_supported: int  # those, and the ones that the fit calls for


class _Join(NamedTuple):
    depth: float  # ln(the lower group's peak / the saddle)
    i: int  # a component of each group
    j: int


class _Groups:
    """A partition of the components. Each array gives, for a component, that fact of its group."""

    def __init__(self, pairs: Pairs, counts: np.ndarray, class_of: np.ndarray) -> None:
        self.pairs = pairs
        self.name = np.arange(len(counts))
        self.peak = pairs.peak.copy()
        self.rows = np.array(counts, float)
        self.label = class_of.copy()
        self.forced = _within_classes(class_of)
        for join in self.forced:
            self._unite(join.i, join.j)

    def descent(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """How far the lower of two components lies below the lower of their groups' peaks."""
        own = self.pairs.peak
        return np.minimum(self.peak[i], self.peak[j]) - np.minimum(own[i], own[j])

    def grow(self, allows: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> list[_Join]:
        """Join groups at the highest saddle that `allows(i, j)`, until there is none."""
        pairs = self.pairs
        i, j = np.triu_indices(len(self.name), 1)
        saddle = np.minimum(pairs.peak[i], pairs.peak[j]) - pairs.valley[i, j]
        # A shoulder of several components goes to the one that it overlaps most.
        order = np.lexsort([-pairs.overlap[i, j], -saddle])
        i, j = i[order], j[order]
        joins: list[_Join] = []
        while True:
            unlabelled = (self.label[i] < 0) | (self.label[j] < 0)
            joinable = unlabelled & (self.name[i] != self.name[j])
            i, j = i[joinable], j[joinable]
            allowed = allows(i, j)
            if not allowed.any():
                return joins
            best = allowed.argmax()
            depth = self.descent(i[best], j[best]) + pairs.valley[i[best], j[best]]
            joins.append(_Join(float(depth), int(i[best]), int(j[best])))
            self._unite(i[best], j[best])

    def grow_along(self, blended: np.ndarray, abutting: np.ndarray) -> list[_Join]:
        """Join groups across these (K, K) seams, and tails to their clusters."""
        pairs = self.pairs
        seam = blended | abutting
        # The height of a thin curve's tile follows its width, which varies as the curve turns.
        most_descent = _DESCENT + np.where(abutting & ~blended, 2 * pairs.turn, 0)

        def allows(i: np.ndarray, j: np.ndarray) -> np.ndarray:
            fewer = np.minimum(self.rows[i], self.rows[j])
            is_small = fewer < _FRINGE * (self.rows[i] + self.rows[j])
            is_shallow = pairs.valley[i, j] * np.sqrt(fewer) <= _VALLEY_ERROR
            is_tail = is_small & is_shallow & (pairs.separation[i, j] > CROSSING)
            is_empty = fewer < 1
            return (seam[i, j] | is_tail | is_empty) & (self.descent(i, j) <= most_descent[i, j])

        return self.grow(allows)

    def _unite(self, i: int, j: int) -> None:
        both = (self.name == self.name[i]) | (self.name == self.name[j])
        self.name[both] = self.name[i]
        self.peak[both] = max(self.peak[i], self.peak[j])
        self.rows[both] = self.rows[i] + self.rows[j]
        self.label[both] = max(self.label[i], self.label[j])


def build_tree(pairs: Pairs, counts: np.ndarray, class_of: np.ndarray) -> Tree:
    """The tree over K components with (K,) rows, and (K,) classes that are -1 for none."""
    seams = find_seams(pairs, counts)
    abutting = seams.touching | (seams.chained & _in_one_tiling(pairs, counts, class_of, seams))
    groups = _Groups(pairs, counts, class_of)
    supported = groups.forced + sorted(groups.grow_along(seams.blended, abutting))
    further = sorted(groups.grow(lambda i, j: np.ones(len(i), bool)))
    # Raised by the deepest seam, so that a level line parts the two kinds of join.
    deepest = max((join.depth for join in supported), default=0.0)
    further = [join._replace(depth=deepest + join.depth) for join in further]
    return Tree(_linkage(supported + further, len(counts)), len(groups.forced), len(supported))


def tree_of_classes(class_of: np.ndarray) -> Tree:
    """The tree where the classes leave no join to decide, so that no pair need be measured."""
    joins = _within_classes(class_of)
    return Tree(_linkage(joins, len(class_of)), len(joins), len(joins))


def cut(linkage: np.ndarray, k: int, n_joins: int) -> list[list[int]]:
    """The components of each group, after the first `n_joins` joins."""
    members = {j: [j] for j in range(k)}
    for node, (left, right) in enumerate(linkage[:n_joins, :2].astype(int), start=k):
        members[node] = members.pop(left) + members.pop(right)
    return [sorted(group) for group in members.values()]


def _within_classes(class_of: np.ndarray) -> list[_Join]:
    """The joins of each labelled component to the first of its class."""
    labelled = np.flatnonzero(class_of >= 0).tolist()
    firsts = [int(np.argmax(class_of == class_of[j])) for j in labelled]
    return [_Join(0.0, first, j) for first, j in zip(firsts, labelled) if first != j]


def _in_one_tiling(
    pairs: Pairs, counts: np.ndarray, class_of: np.ndarray, seams: Seams
) -> np.ndarray:
    """(K, K) whether two components are tiles of one shape: of many, with mostly short gaps."""
    trial = _Groups(pairs, counts, class_of)
    joins = trial.grow_along(seams.blended, seams.chained)
    tiled = np.zeros(len(counts), bool)
    for name in np.unique(trial.name):
        gaps = [seams.gap[join.i, join.j] for join in joins if trial.name[join.i] == name]
        if len(gaps) + 1 >= _FEWEST_TILES and np.median(gaps) <= _USUAL_GAP:
            tiled[trial.name == name] = True
    return np.equal.outer(trial.name, trial.name) & tiled


def _linkage(joins: list[_Join], k: int) -> np.ndarray:
    node = np.arange(k)  # the latest that holds each component
    linkage = np.empty((len(joins), 4))
    for row, join in enumerate(joins):
        children = sorted([node[join.i], node[join.j]])
        both = np.isin(node, children)
        linkage[row] = *children, join.depth, both.sum()
        node[both] = k + row
    return linkage
