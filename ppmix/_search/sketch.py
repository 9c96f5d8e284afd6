"""A state as Gaussians on a sample of the rows, which is all that moves are worked out on."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from ppmix._search.classes import claims, is_of_class
from ppmix._search.starts import Start, Starts
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.categories import one_hot, totals
from ppmix.data.cuts import Cut, best_cut, leading_axes
from ppmix.data.lines import best_line_cut
from ppmix.data.residuals import reliable_weights
from ppmix.data.rows import Rows
from ppmix.families import Elliptical
from ppmix.families.abilities import Ellipsoids, Regresses, required
from ppmix.families.elliptical.records import Components
from ppmix.families.records import OwnStatistics, owners

# Embedded rows with more coordinates are sketched on their first principal axes.
_MOST_COORDINATES = 24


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
        log_density: (n,) of the sample under the Gaussians.
    """

    def __init__(self, stats: OwnStatistics, sample: DataPass, starts: Starts) -> None:
        self.stats, self.sample, self.starts = stats, sample, starts
        self.total = stats.total
        self.count = np.maximum(stats.count, 1e-3)
        self.owner = owners(stats.at.owner, len(self.count), starts.n_classes)
        self.weight = sample.rows.weights * (stats.total / sample.rows.weights.sum())
        logits = sample.each_row(stats.at, bodies.log_joint).T
        top = logits.max(0)
        self.logits = np.maximum(logits - top, -1e9)
        self.odds = np.exp(np.maximum(self.logits, -300))
        self.responsibility = self.odds / self.odds.sum(0)
        self.log_density = top + np.log(self.odds.sum(0))
        self.at: Components = stats.at
        self.rows = sample.rows
        self.rounding = starts.summary.resolution**2 / 12
        self._embed()
        self.covariance = blocks.inverse(self.at.precision) * guard(self.at.precision)

    def _embed(self) -> None:
        """These are sketched where they lie."""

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
            amounts = DataPass(family.kinds.numeric_rows(rows).take(slice(None)), numeric)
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


class EmbeddedSketch(Sketch):
    """Of any other family: a Gaussian on each component's rows, in the family's coordinates."""

    def _embed(self) -> None:
        starts, k = self.starts, len(self.count)
        summary = starts.embedded[1]
        self.rounding = summary.resolution**2 / 12 / summary.spread
        self.axes = None
        x = self._coordinates(self.rows)
        if x.shape[1] > _MOST_COORDINATES:
            x = np.nan_to_num(x)
            self.axes = leading_axes(x, _MOST_COORDINATES)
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
        self.log_density = self._scored(x, self.at, bodies.log_density)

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
        embedded = self.starts.family.coordinates(rows)
        x = self.starts.standardised(embedded)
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


class DeconvolvedSketch(Sketch):
    """Of ellipsoids whose rows have errors: the precise rows show where to move them."""

    def _embed(self) -> None:
        weight = reliable_weights(self.rows, self.starts.summary.spread)
        self.rows = replace(self.rows, weight=weight)


class LineSketch(DeconvolvedSketch):
    """Of regressions: each as a Gaussian over the covariates and the cells together."""

    def __init__(self, stats: OwnStatistics, sample: DataPass, starts: Starts) -> None:
        super().__init__(stats, sample, starts)
        self.family = required(starts.family, Regresses, "This")
        self.rows = replace(self.rows, x=self.family.coordinates(sample.rows))
        self.rounding = np.r_[np.zeros(self.family.n_slopes), self.rounding]
        mean, covariance = self.family.joint(stats)
        self.covariance = covariance * guard(covariance)
        precision = blocks.inverse(self.covariance)
        gain = blocks.log_det(precision)[:, 0] - blocks.log_det(self.at.precision).sum(1)
        self.at = self.at._replace(mean=mean, precision=precision, log_det=self.at.log_det + gain)

    def cut(self, members: np.ndarray) -> Cut | None:
        rows = self.rows.take(members)
        return best_line_cut(rows.x, rows.weights, self.rounding, self.family.n_slopes)

    def edited(self, edits: list[Edit]) -> Start:
        joint, order = self._edited(edits)
        at = self.family.conditional(joint)
        # The old ones keep the digits that a tight line loses on the way.
        is_old = order < len(self.count)
        for name in ("mean", "slopes", "precision", "log_det"):
            getattr(at, name)[is_old] = getattr(self.stats.at, name)[order[is_old]]
        return at


def sketch(stats: OwnStatistics, sample: DataPass, starts: Starts) -> Sketch:
    family = starts.family
    kind = Sketch if isinstance(family, Ellipsoids) else EmbeddedSketch
    if isinstance(family, Regresses):
        kind = LineSketch if family.n_slopes else DeconvolvedSketch
    return kind(stats, sample, starts)


def guard(matrices: np.ndarray) -> np.ndarray:
    """A factor that keeps a covariance across very distant clusters positive definite."""
    return 1 + 1e-11 * blocks.identity(matrices.shape[-1])
