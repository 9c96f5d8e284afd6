"""Proposals that change K. They only guess: the objective judges each after a short ascent."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import entr

from ppmix._sweep import kernel
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.cuts import best_cut
from ppmix.data.summary import filled
from ppmix.guides import Components, Statistics

# A cut's merit is its z less the most that chance gives.
CLEAR_SPLIT, LIKELY_SPLIT = 0.0, -1.0
_MOST_MISFITS = 256
# Rows are looked at for clumps around so many anchors, first at the distance of so many neighbours.
_ANCHORS, _NEIGHBOURS = 1024, 8


class _Edit(NamedTuple):
    """Replace some components by others. The first new one takes the first old one's place."""

    merit: float
    old: tuple[int, ...]
    rows: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


class Moves:
    """The moves from one state, judged on a sample of the rows."""

    def __init__(
        self, stats: Statistics, sample: DataPass, rounding: np.ndarray, n_classes: int
    ) -> None:
        self.at, self.total = stats.at, stats.total
        self.sample, self.rounding, self.n_classes = sample, rounding, n_classes
        self.count = np.maximum(stats.count, 1e-3)
        self.rows = sample.rows
        self.weight = self.rows.weights * (stats.total / self.rows.weights.sum())
        self.logits = sample.each_row(self.at, kernel.log_joint).T
        top = self.logits.max(0)
        self.logits = np.maximum(self.logits - top, -1e9)
        self.odds = np.exp(np.maximum(self.logits, -300))
        self.responsibility = self.odds / self.odds.sum(0)
        self.log_density = top + np.log(self.odds.sum(0))
        self.covariance = blocks.inverse(self.at.precision) * _guard(self.at.precision)

    def shrinks(self, how_many: int, most_loss: float) -> list[Components]:
        """The merges and deletions that should lose the least likelihood, best first."""
        return [
            self._apply([edit]) for edit in self._shrinks[:how_many] if -edit.merit <= most_loss
        ]

    def shrink(self, most: int, harmless: float) -> Components:
        """The best one, together with up to `most` in all that each lose less than `harmless`."""
        chosen = self._shrinks[:1]
        for edit in self._shrinks[1:]:
            if len(chosen) == most or edit.merit < -harmless:
                break
            # Two deletions might each count on the other's component to take its rows.
            if len(edit.old) == 2 and not any(set(edit.old) & set(other.old) for other in chosen):
                chosen.append(edit)
        return self._apply(chosen)

    def splits(self, how_many: int, least_errors: float) -> list[Components]:
        """The components that look most like two, by so many standard errors, each cut alone."""
        return [
            self._apply([edit]) for edit in self._splits[:how_many] if edit.merit > least_errors
        ]

    def joint_splits(self, most: int, least: int = 0) -> list[Components]:
        """Several components cut at once: all that are clearly two, or the `least` likeliest."""
        n_clear = sum(edit.merit > CLEAR_SPLIT for edit in self._splits)
        chosen = self._splits[: min(max(n_clear, least), most)]
        return [self._apply(chosen)] if len(chosen) > 1 else []

    def least_gap(self) -> float:
        """From one component to the nearest other's mean, in its own standard deviations."""
        at = self.at
        squares = np.array([blocks.quadratic(at.precision, at.mean - mean) for mean in at.mean])
        return float(np.sqrt(squares[~np.eye(len(squares), dtype=bool)].min()))

    def births(self, data: DataPass) -> list[Components]:
        """New components among the worst explained of all rows, where a rare cluster would be."""
        at = self.at
        x, weight, misfit = data.least_likely(at._replace(log_noise=None), _MOST_MISFITS)
        if not len(x):
            return []
        covariance = np.tensordot(self.count / self.count.sum(), self.covariance, 1)[None]
        # A missing cell counts as a typical one, or its column's unit would decide the ranking.
        misfit = (
            misfit + np.isnan(x) @ np.log(2 * np.pi * np.e * blocks.diagonal(covariance)[0]) / 2
        )
        keep = np.argsort(-misfit, kind="stable")[: max(len(data.rows) // 20, 4)]
        x = filled(x[keep], at.weight @ at.mean / at.weight.sum())
        weight, misfit = weight[keep], misfit[keep]
        white = self._whitened(x - x[0], covariance[0])
        distance = cdist(white, white, "sqeuclidean")
        near = distance < 2 * x.shape[1] + 2
        # What each row would gain from a typical component on each other row.
        peak = -(x.shape[1] * np.log(2 * np.pi) + blocks.log_det(covariance).sum()) / 2
        rows = near @ weight
        own = (peak + np.log(rows / self.total))[:, None] - distance / 4
        gain = (near * np.maximum(own + misfit, 0)) @ weight
        price = x.shape[1] * np.log(self.total + 1) / 2
        edits = [
            _Edit(0, (), rows[[seed]], np.average(x, 0, near[seed] * weight)[None], covariance)
            for seed in dict.fromkeys([int(gain.argmax()), int(rows.argmax())])
            if gain[seed] > price
        ]
        return [self._apply([edit]) for edit in edits]

    def clumps(self) -> list[Components]:
        """A narrow component where the rows are far denser than the fit expects.

        A clump of m rows gains about the sum of ln q(x) - ln p(x) - 1 over them, where p is the
        fit's density and q that of a component of weight m / N on them.
        """
        complete = np.flatnonzero(~np.isnan(self.rows.x).any(1))
        if len(complete) < 4 * _NEIGHBOURS:
            return []
        x, weight = self.rows.x[complete], self.rows.weights[complete]
        d, log_density = x.shape[1], self.log_density[complete]
        # Distances are in the components' average shape, whatever their sizes.
        sizes = np.exp(blocks.log_det(self.covariance).sum(1) / d)
        shape = np.tensordot(self.count / sizes, self.covariance, 1)[None]
        white = self._whitened(x - np.median(x, axis=0), shape[0])
        blur = blocks.diagonal(blocks.inverse(shape))[0] @ self.rounding / d

        anchors = np.linspace(0, len(x) - 1, min(len(x), _ANCHORS)).astype(int)
        squares = np.vecdot(white, white)
        distance = white[anchors] @ (-2 * white.T)
        distance += squares
        distance.partition(_NEIGHBOURS, axis=1)
        reach = np.maximum(distance[:, _NEIGHBOURS] + squares[anchors], 1e-300) + d * blur
        surprise = -d / 2 * np.log(reach) - log_density[anchors]

        edits = []
        for anchor in anchors[np.argsort(-surprise)[:_NEIGHBOURS]]:
            offset = white - white[anchor]
            square = np.vecdot(offset, offset)
            near = np.argsort(square)[: len(x) // 4]
            m = np.cumsum(weight[near])
            mean = np.cumsum(weight[near, None] * offset[near], axis=0) / m[:, None]
            scatter = np.cumsum(weight[near] * square[near]) - m * np.vecdot(mean, mean)
            variance = np.maximum(scatter / (m * d), 1e-300) + blur
            log_q = np.log(m / self.rows.weights.sum()) - blocks.log_det(shape).sum() / 2
            log_q -= d / 2 * np.log(2 * np.pi * np.e * variance)
            gain = m * (log_q - 1) - np.cumsum(weight[near] * log_density[near])
            last = _NEIGHBOURS - 1 + int(gain[_NEIGHBOURS - 1 :].argmax())
            inside = near[: last + 1]
            centre = np.average(x[inside], 0, weight[inside])[None]
            rows = self.weight[complete[inside]].sum(keepdims=True)
            edits.append(_Edit(gain[last], (), rows, centre, variance[last] * shape))
        best = max(edits, key=lambda edit: edit.merit)
        price = (d + 2) * np.log(self.rows.weights.sum() + 1) / 2
        return [self._apply([best])] if best.merit > price else []

    def reassignments(self, prior_rows: float) -> list[Statistics]:
        """Each row in the component that predicts it best once the row is left out.

        With few rows for its columns, a covariance bends to each of its own rows, and no sweep
        lets one go. Leaving a row out undoes that. With nu rows behind the covariance and the
        leverage h = distance / nu, the term -distance / 2 of a log density becomes
        (nu - 1) / 2 ln(1 - h) for the row's own component, and -(nu + 1) / 2 ln(1 + h) for others.
        """
        at, k, size = self.at, len(self.count), self.at.precision.shape[-1]
        nu = self.count + prior_rows if at.dof is None else at.dof + size - 1
        is_sample = self.rows.weights.sum() < 0.999 * self.total
        if is_sample or size == 1 or size**2 < nu.min():
            return []
        distance = self.sample.each_row(at, kernel.distances).T
        nu, count, excess = nu[:, None], self.count[:, None], at.excess[:, None]
        held = self.responsibility[:k] * np.minimum(self.weight, 1)
        leverage = np.maximum(distance, 0) / nu
        own = (nu - 1) / 2 * np.log1p(-np.minimum(leverage * (1 + 1 / count), 1 - 1e-9))
        other = -(nu + 1) / 2 * np.log1p(leverage * count / (count + 1))
        logits = self.logits.copy()
        if at.shape is None:
            logits[:k] += (distance + excess) / 2
        else:
            power = at.shape[:, None] + at.mean.shape[1] / 2
            logits[:k] += power * np.log1p((distance + excess) / (2 * at.rate[:, None]))
            own, other = (-power * np.log1p(-term / at.rate[:, None]) for term in (own, other))
        logits[:k] += held * own + (1 - held) * other
        label = logits.argmax(0)
        if (self.responsibility[label, np.arange(len(label))] > 0.1).all():
            return []
        return [DataPass(replace(self.rows, label=label), self.sample.observation)(at)]

    @cached_property
    def _shrinks(self) -> list[_Edit]:
        return sorted([*self._merges(), *self._deletions()], key=lambda edit: -edit.merit)

    def _deletions(self) -> list[_Edit]:
        """Each loses what the next best components fail to explain."""
        k, rows = len(self.count), np.arange(self.logits.shape[1])
        best = self.logits.argmax(0)
        others = self.logits.copy()
        others[best, rows] = -np.inf
        second = others.max(0)
        rest = np.log(np.exp(np.maximum(others - second, -300)).sum(0)) + second
        log_left = np.log1p(-np.minimum(self.responsibility, 0.75))
        log_left[best, rows] = rest - np.log(self.odds.sum(0))
        share = np.minimum(self.count / self.total, 1 - 1e-9)
        merit = (log_left @ self.weight)[:k] - self.total * np.log1p(-share)
        # A component that the sample missed is judged on too little.
        merit[(self.responsibility @ self.weight)[:k] < self.count / 4 - 1] = -np.inf
        none = (self.count[:0], self.at.mean[:0], self.covariance[:0])
        ranked = self.n_classes + np.argsort(-merit[self.n_classes :])[:2]
        return [_Edit(merit[j], (int(j),), *none) for j in ranked]

    def _merges(self) -> list[_Edit]:
        """Of each component with the one that explains its rows next best."""
        k, r = len(self.count), self.responsibility
        affinity = (r[:k] * self.weight) @ self.logits[:k].T
        np.fill_diagonal(affinity, -np.inf)
        overlap = (r[:k] * self.weight) @ r[:k].T
        np.fill_diagonal(overlap, -1)
        pairs = {
            (min(i, j), max(i, j))
            for i in range(self.n_classes, k)
            for j in (int(affinity[i].argmax()), int(overlap[i].argmax()))
        }
        first, second = np.array(sorted(pairs)).T
        count = self.count[first] + self.count[second]
        share = (self.count[first] / count)[:, None]
        gap = self.at.mean[first] - self.at.mean[second]
        covariance = blocks.outer(gap * share, gap * (1 - share), self.covariance.shape[-1])
        covariance += self.covariance[first] * share[..., None, None]
        covariance += self.covariance[second] * (1 - share[..., None, None])
        covariance *= _guard(covariance)

        def fit(count: np.ndarray, covariance: np.ndarray) -> np.ndarray:
            return count * (np.log(count) - blocks.log_det(covariance).sum(1) / 2)

        apart = fit(self.count, self.covariance) + entr(r[:k]) @ self.weight
        merit = fit(count, covariance) + entr(r[first] + r[second]) @ self.weight
        merit -= apart[first] + apart[second]
        mean = self.at.mean[second] + gap * share
        return [
            _Edit(merit[n], (int(i), int(j)), count[[n]], mean[[n]], covariance[[n]])
            for n, (i, j) in enumerate(zip(first, second))
        ]

    @cached_property
    def _splits(self) -> list[_Edit]:
        owner = self.logits.argmax(0)
        edits = (self._split(j, np.flatnonzero(owner == j)) for j in range(len(self.count)))
        return sorted(filter(None, edits), key=lambda edit: -edit.merit)

    def _split(self, j: int, members: np.ndarray) -> _Edit | None:
        """The component's two halves, by the best cut of the rows that it explains best."""
        if len(members) < 4:
            return None
        cut = best_cut(self.rows.x[members], self.rows.weights[members], self.rounding)
        if cut is None:
            return None
        x = filled(self.rows.x[members], self.at.mean[j]) - self.at.mean[j]
        sides = np.stack([cut.side == 0, cut.side == 1]) * self.weight[members]
        sides /= sides.sum()
        if self.rows.label is not None and j < self.n_classes:
            # The class stays with most of its labelled rows.
            sides = sides[np.argsort(-sides @ (self.rows.label[members] == j))]
        share = sides.sum(1)
        mean = sides @ x / share[:, None]
        size = self.covariance.shape[-1]
        offsets = (x - mean[:, None]).reshape(2, len(x), -1, size).transpose(0, 2, 1, 3)
        scatter = len(x) * (offsets * sides[:, None, :, None]).mT @ offsets
        covariance = (scatter * _guard(scatter) + size * self.covariance[j]) / (
            len(x) * share + size
        )[:, None, None, None]
        rows = self.count[j] * share
        return _Edit(cut.z - cut.chance_z, (j,), rows, self.at.mean[j] + mean, covariance)

    @staticmethod
    def _whitened(x: np.ndarray, covariance: np.ndarray) -> np.ndarray:
        root = np.linalg.cholesky(blocks.inverse(covariance))
        return x * root[:, 0, 0] if root.shape[-1] == 1 else x @ root[0]

    def _apply(self, edits: list[_Edit]) -> Components:
        at, k = self.at, len(self.count)
        parents = [
            edit.old[0] if edit.old else int(self.count.argmax())
            for edit in edits
            for _ in edit.rows
        ]
        weight = np.concatenate([edit.rows for edit in edits]) / self.total
        grown = at.take(np.array([*range(k), *parents], dtype=int))
        if parents:
            precision = blocks.inverse(np.concatenate([edit.covariance for edit in edits]))
            mean = np.concatenate([edit.mean for edit in edits])
            new = Components.gaussian(weight, mean, precision)
            # The new ones keep their parents' uncertainty, or they would outbid every old one.
            doubt = at.log_det - blocks.log_det(at.precision).sum(1)
            new = new._replace(log_det=new.log_det + doubt[parents])
            for name in ("weight", "log_weight", "mean", "precision", "log_det"):
                getattr(grown, name)[k:] = getattr(new, name)
        places, after, following = list(range(k)), [], k
        for edit in edits:
            added = list(range(following, following + len(edit.rows)))
            following += len(added)
            for j in edit.old:
                places[j] = added.pop(0) if added else -1
            after += added
        return grown.take(np.array([place for place in places + after if place >= 0]))


def _guard(matrices: np.ndarray) -> np.ndarray:
    """A factor that keeps a covariance across very distant clusters positive definite."""
    return 1 + 1e-11 * blocks.identity(matrices.shape[-1])
