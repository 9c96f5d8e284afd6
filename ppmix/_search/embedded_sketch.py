"""The sketch of a family whose components are no ellipsoids."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import entr

from ppmix._search.sketch import Edit, Sketch
from ppmix._search.starts import Start
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.categories import one_hot, totals
from ppmix.data.cuts import Cut, leading_axes
from ppmix.data.rows import Rows
from ppmix.families import Elliptical
from ppmix.families.elliptical.records import Components

#: Embedded rows with more coordinates are sketched on their first principal axes.
MOST_COORDINATES = 24


class EmbeddedSketch(Sketch):
    """Of any other family: a Gaussian on each component's rows, in the family's coordinates."""

    def _embed(self) -> None:
        starts, k = self.starts, len(self.count)
        summary = starts.embedded[1]
        self.rounding = summary.resolution**2 / 12 / summary.spread
        self.axes = None
        x = self._coordinates(self.rows)
        if x.shape[1] > MOST_COORDINATES:
            x = np.nan_to_num(x)
            self.axes = self._axes(x)
            x = x @ self.axes.T
            self.rounding = self.axes**2 @ self.rounding
        self.rows = replace(self.rows, x=x)
        self.misfits = self.sample.rows.take(np.arange(0))

        d, mass = x.shape[1], self.responsibility[:k] * self.sample.rows.weights
        rows = mass.sum(1) + 1e-9
        mean, scatter = _moments(x, mass)
        # Each covariance has d rows of the common one behind it, and so is never singular.
        common = scatter.sum(0) / rows.sum() + np.diag(self.rounding + 1e-6)
        covariance = (scatter + d * common) / (rows + d)[:, None, None] + np.diag(self.rounding)
        weight = self.count / self.total
        self.at = Components.gaussian(weight, mean, blocks.inverse(covariance[:, None]))

    def _axes(self, x: np.ndarray) -> np.ndarray:
        """(m, d) the few directions in which (n, d) standardised rows are sketched."""
        return leading_axes(x, MOST_COORDINATES)

    @cached_property
    def log_density(self) -> np.ndarray:
        return self._scored(self.rows.x, self.at, bodies.log_density)

    def cut(self, members: np.ndarray) -> Cut | None:
        """Among levels and counts, an unclear cut only finds a few rare rows.

        So those are halved across their principal axis, and the widest go first.
        """
        cut = super().cut(members)
        kinds = self.starts.family.kinds
        if cut is None or cut.z > cut.chance_z or kinds is None or not kinds.n_coordinates:
            return cut
        x, weight = self.rows.x[members], self.rows.weights[members]
        mean, scatter = _moments(x, weight[None])
        squares, axes = np.linalg.eigh(scatter[0])
        side = (np.nan_to_num(x - mean) @ axes[:, -1] > 0).astype(int)
        if side.min() == side.max():
            return cut
        return cut._replace(side=side, z=cut.chance_z - 1 / (1 + squares[-1]))

    def fitness(self, count: np.ndarray, covariance: np.ndarray, r: np.ndarray) -> np.ndarray:
        """Beside amounts, levels are scored as levels.

        As Gaussians they would lose too little by a merge, and two clusters that differ in a level
        would be merged before a stray row is. Without amounts, this would lengthen the search.
        """
        kinds = self.starts.family.kinds
        are_mixed = self.axes is not None
        if kinds is None or kinds.categories is None or not kinds.numeric.size or are_mixed:
            return super().fitness(count, covariance, r)
        categories = kinds.categories
        shown = one_hot(categories.levels(np, self.sample.rows.x), categories.n_levels)
        at_levels = (r * self.weight) @ shown
        of_levels = entr(totals(at_levels, categories.sizes)).sum(1) - entr(at_levels).sum(1)
        # The levels' coordinates are the last.
        m = covariance.shape[-1] - kinds.n_coordinates + len(kinds.counts)
        return super().fitness(count, covariance[..., :m, :m], r) + of_levels

    def _coordinates(self, rows: Rows) -> np.ndarray:
        """A gap stays one, unless axes mix the columns. Filled, it would look like a cluster."""
        starts = self.starts
        embedded = starts.embedded[0] if rows is starts.sample else starts.family.coordinates(rows)
        x = starts.standardised(embedded)
        return np.where(np.isnan(embedded), np.nan, x) if self.axes is None else x @ self.axes.T

    @staticmethod
    def _scored(x: np.ndarray, at: Components, body: bodies.Body) -> np.ndarray:
        return DataPass(Rows(x), Elliptical(x.shape[1], x.shape[1])).each_row(at, body)

    def least_likely(self, data: DataPass, n: int) -> tuple[np.ndarray, ...]:
        rows, misfit = data.least_likely(self.stats.at._replace(log_noise=None), n)
        if not len(rows):
            return rows.x, misfit, misfit
        if self.sample is not data:
            self.misfits = rows
        x = self._coordinates(rows)
        return x, rows.weights, -self._scored(x, self.at, bodies.log_density)

    def edited(self, edits: list[Edit]) -> Start:
        """A row keeps its component, unless that has gone or a new Gaussian suits the row best."""
        at, order = self._edited(edits)
        k, rows, misfits = len(self.count), self.sample.rows, self.misfits
        both = replace(rows, weight=self.weight).joined(misfits)
        place = np.full(k + 2, -1)
        place[order[order < k]] = np.flatnonzero(order < k)
        place[k] = len(order)  # the noise
        if all(len(edit.rows) < len(edit.old) for edit in edits):
            both = both.take(slice(len(rows)))
            label = self._after_shrinks(edits, order, place)
        else:
            x = self.rows.x if not len(misfits) else self._coordinates(both)
            nearest = self._scored(x, at, bodies.most_probable)
            kept = place[np.r_[self.logits.argmax(0), np.full(len(misfits), k + 1)]]
            label = np.where((kept < 0) | (order[nearest] >= k), nearest, kept)
        if rows.label is not None:
            wrong = (rows.label >= 0) & (np.r_[at.owner, -1][label[: len(rows)]] != rows.label)
            label[: len(rows)][wrong] = rows.label[wrong]
        stats = self.starts.from_labels(replace(both, label=label), len(order))
        return stats._replace(at=stats.at._replace(owner=at.owner))

    def _after_shrinks(self, edits: list[Edit], order: np.ndarray, place: np.ndarray) -> np.ndarray:
        """(n,) the new number of the component that explains each row best, of those that stay."""
        merges = (edit for edit in edits if len(edit.rows))
        for new, edit in enumerate(merges, len(self.count)):
            place[list(edit.old)] = np.flatnonzero(order == new)
        place = place[: len(self.logits)]
        return place[np.where(place[:, None] < 0, -np.inf, self.logits).argmax(0)]


def _moments(x: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(K, d) means and (K, d, d) scatters. A missing cell varies as the others do, on its own."""
    is_seen = ~np.isnan(x)
    x = np.where(is_seen, x, 0)
    seen = mass @ is_seen
    mean = mass @ x / (seen + 1e-9)
    offsets = ((x - m) * is_seen for m in mean)
    scatter = np.array([offset.T * w @ offset for offset, w in zip(offsets, mass)])
    unseen = np.maximum(mass.sum(1, keepdims=True) - seen, 0)
    variance = (scatter.diagonal(axis1=1, axis2=2) + 1) / (seen + 1)
    return mean, scatter + (unseen * variance)[:, None] * np.eye(x.shape[1])
