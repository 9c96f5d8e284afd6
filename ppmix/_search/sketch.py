"""A state as Gaussians on a sample of the rows, which is all that moves are worked out on."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppmix._search.classes import claims, is_of_class
from ppmix._search.starts import Start, Starts
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.cuts import Cut, best_cut
from ppmix.families.abilities import Ellipsoids
from ppmix.families.elliptical.records import Components
from ppmix.families.records import OwnStatistics, owners


class Edit(NamedTuple):
    """Replace some components by others. The first new one takes the first old one's place."""

    merit: float
    old: tuple[int, ...]
    rows: np.ndarray  # (m,) in each new one
    mean: np.ndarray  # (m, d)
    covariance: np.ndarray  # (m, B, b, b)
    owner: tuple[int, ...] = (-1,)  # the class of each
    side: np.ndarray | None = None  # (n,) each row's share in the second half of a split


class Sketch:
    """Of components that are ellipsoids themselves.

    Attributes:
        at, covariance: the Gaussians.
        count, total: the rows in each, and in all.
        owner: (K,) the class of each, or -1.
        rows, weight: the sample, and its weights scaled to stand for all the rows.
        rounding: (d,) the variance that rounding hides.
        logits: (K, n) log responsibilities, less each row's largest; K + 1 with noise.
    """

    def __init__(self, stats: OwnStatistics, sample: DataPass, starts: Starts) -> None:
        self.stats, self.sample, self.starts = stats, sample, starts
        self.total = stats.total
        self.count = np.maximum(stats.count, 1e-3)
        self.owner = owners(stats.at.owner, len(self.count), starts.n_classes)
        self.weight = sample.rows.weights * (stats.total / sample.rows.weights.sum())
        logits = sample.each_row(stats.at, bodies.log_joint).T
        self._top = logits.max(0)
        self.logits = np.maximum(logits - self._top, -1e9)
        self.odds = np.exp(np.maximum(self.logits, -300))
        self.responsibility = self.odds / self.odds.sum(0)
        self.at: Components = stats.at
        self.rows = sample.rows
        self.rounding = starts.summary.resolution**2 / 12
        self._embed()
        self.covariance = blocks.inverse(self.at.precision) * guard(self.at.precision)

    def _embed(self) -> None:
        """These are sketched where they lie."""

    @cached_property
    def log_density(self) -> np.ndarray:
        """(n,) of the sample under the Gaussians."""
        return self._top + np.log(self.odds.sum(0))

    def entropy(self, r: np.ndarray) -> np.ndarray:
        """(m,) -sum r ln r, of (m, n) responsibilities. None is 0, so this needs no slow `entr`."""
        return -(r * np.log(r)) @ self.weight

    def cut(self, members: np.ndarray) -> Cut | None:
        """The best cut of some of the rows."""
        return best_cut(self.rows.x[members], self.rows.weights[members], self.rounding)

    def fitness(self, count: np.ndarray, covariance: np.ndarray, r: np.ndarray) -> np.ndarray:
        """(m,) log likelihoods of components with (m, n) responsibilities, up to a constant."""
        return -count * blocks.log_det(covariance).sum(1) / 2

    def least_likely(self, data: DataPass, n: int) -> tuple[np.ndarray, ...]:
        """The n unlabelled rows that the components explain worst: cells, weights, -ln density."""
        rows, misfit = data.least_likely(self.at._replace(log_noise=None), n)
        return rows.x, rows.weights, misfit

    def reassigned(self, prior_rows: float) -> list[Start]:
        """Each row in the component that predicts it best once the row is left out.

        With few rows for its columns, a covariance bends to each of its own rows, and no sweep
        lets one go.
        """
        family, rows = self.sample.family, self.sample.rows
        numeric = family.of_amounts
        is_whole = self.rows.weights.sum() > 0.999 * self.total
        if not (is_whole and isinstance(numeric, Ellipsoids)):
            return []
        at, amounts = self.stats.at, self.sample
        if family.kinds is not None:
            at = at.of_amounts
            amounts = DataPass(family.kinds.take_amounts(rows), numeric)
        nu = self.count + prior_rows if at.dof is None else at.dof + family.block_size - 1
        k, logits = len(self.count), self.logits.copy()
        distance = amounts.each_row(at, bodies.distances).T
        held = self.responsibility[:k] * np.minimum(self.weight, 1)
        logits[:k] += numeric.left_out(at, distance, held, self.count, nu)
        label = logits.argmax(0)
        if (self.responsibility[label, np.arange(len(label))] > 0.1).all():
            return []
        stats = DataPass(replace(rows, label=label), family)(self.stats.at._replace(owner=None))
        return [stats._replace(at=self.stats.at)]

    def adopted(self) -> list[Start]:
        """With each component of no class given to one whose labelled rows it would explain."""
        rows, at = self.sample.rows, self.stats.at
        if rows.label is None or (self.owner >= 0).all():
            return []
        scaled = replace(rows, weight=self.weight)
        claimed = claims(scaled, self.sample.family, at, self.starts.n_classes)[1:]
        best = claimed.argmax(0)
        class_rows = np.bincount(self.owner + 1, self.count)[1:]
        expected = self.count * (claimed.sum(1) / class_rows)[best]
        adopts = (self.owner < 0) & is_of_class(claimed.max(0), expected)
        return [at._replace(owner=np.where(adopts, best, self.owner))] if adopts.any() else []

    def edited(self, edits: list[Edit]) -> Start:
        """The start that these edits give."""
        return self._edited(edits)[0]

    def _edited(self, edits: list[Edit]) -> tuple[Components, np.ndarray]:
        """The Gaussians, and the old number of each; from K on for the new ones."""
        at, k = self.at, len(self.count)
        largest = int(self.count.argmax())
        parents = [edit.old[0] if edit.old else largest for edit in edits for _ in edit.rows]
        grown = at.take(np.array([*range(k), *parents], dtype=int))
        if self.starts.n_classes:
            added_owners = [owner for edit in edits for owner, _ in zip(edit.owner, edit.rows)]
            grown = grown._replace(owner=np.r_[self.owner, added_owners].astype(int))
        if parents:
            weight = np.concatenate([edit.rows for edit in edits]) / self.total
            mean = np.concatenate([edit.mean for edit in edits])
            precision = blocks.inverse(np.concatenate([edit.covariance for edit in edits]))
            new = Components.gaussian(weight, mean, precision)
            # The new ones keep their parents' uncertainty, or they would outbid every old one.
            doubt = at.log_det - blocks.log_det(at.precision).sum(1)
            new = new._replace(log_det=new.log_det + doubt[parents])
            for name in ("weight", "log_weight", "mean", "precision", "log_det"):
                getattr(grown, name)[k:] = getattr(new, name)
            if at.group_offset is not None:
                # A new one may belong to groups that its parent is absent from.
                grown.group_offset[k:] = 0
        places, appended, next_new = list(range(k)), [], k
        for edit in edits:
            added = list(range(next_new, next_new + len(edit.rows)))
            next_new += len(added)
            for j in edit.old:
                places[j] = added.pop(0) if added else -1
            appended += added
        order = np.array([place for place in places + appended if place >= 0])
        return grown.take(order), order


def guard(matrices: np.ndarray) -> np.ndarray:
    """A factor that keeps a covariance across very distant clusters positive definite."""
    return 1 + 1e-11 * blocks.identity(matrices.shape[-1])
