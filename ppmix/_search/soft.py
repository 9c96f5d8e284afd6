"""Moves as changes to the responsibilities, for components that Gaussians may not resemble.

Lines that cross, or a narrow component inside a wide one, are not apart in any view of the rows.
They show in the scores. Where one component is right, the scores' covariance equals the curvature
(White's information test); where it is two, they spread more along the direction that parts them.
"""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from ppmix._search.embedded_sketch import EmbeddedSketch
from ppmix._search.sketch import Edit, Sketch
from ppmix._search.starts import Start
from ppmix._sweep import bodies
from ppmix.data.cuts import best_cut
from ppmix.data.summary import filled
from ppmix.families.abilities import Differentiates, required
from ppmix.families.records import allowed

_CHANCE_Z = 3.0
_FEWEST_ROWS = 4
# The halves of a split keep this share of each other's rows, so that neither starts too narrow.
_BLUR = 0.02


class SoftSketch(EmbeddedSketch):
    """Gaussians rank the merges and place the births, but rows keep their own components."""

    def edited(self, edits: list[Edit]) -> Start:
        gaussians, order = self._edited(edits)
        k, n = len(self.count), len(self.sample.rows)
        rows = replace(self.sample.rows, weight=self.weight).joined(self.misfits)
        logits = self.logits.copy()
        logits[[edit.old[0] for edit in edits if not len(edit.rows)]] = -np.inf
        old = np.pad(softmax(logits, axis=0)[:k], ((0, 0), (0, len(self.misfits))))
        parts, born = list(old), []
        for edit in edits:
            together = old[list(edit.old)].sum(0)
            if edit.side is not None:
                side = np.pad(edit.side, (0, len(self.misfits)))
                parts += [together * (1 - side), together * side]
            elif len(edit.rows):
                born += [] if edit.old else [len(parts)]
                parts.append(together)
        chances = np.array(parts)[order]
        if born:
            nearest = self._scored(self._coordinates(rows), gaussians, bodies.most_probable)
            taken = np.flatnonzero(np.isin(order[nearest], born))
            chances[:, taken] = nearest[taken] == np.arange(len(order))[:, None]
        if (label := self.sample.rows.label) is not None:
            chances[:, :n] = _within_classes(chances[:, :n], label, gaussians.owner)
        family = required(self.starts.family, Differentiates, "This move")
        return family.assigned(rows, chances, self.total, gaussians.owner)


def soft_splits(sketch: Sketch) -> list[Edit]:
    """Each component's best cut, and the one that its scores suggest; best first."""
    family, rows = sketch.starts.family, sketch.sample.rows
    able = required(family, Differentiates, "This move")
    scores = able.scores(sketch.stats.at, rows)
    cells, predictors = family.embed(rows.x), able.predictors(rows)
    best = sketch.logits.argmax(0)
    edits = []
    for j, count in enumerate(sketch.count):
        mass = sketch.responsibility[j] * rows.weights
        if mass.sum() < _FEWEST_ROWS:
            continue
        found = [
            _cut(cells, predictors, rows.weights, best == j),
            _by_scores(scores[j], mass, count),
        ]
        for merit, side in filter(None, found):
            side = _BLUR + (1 - 2 * _BLUR) * side
            halves = count * np.array([mass @ (1 - side), mass @ side]) / mass.sum()
            mean, covariance = sketch.at.mean[[j, j]], sketch.covariance[[j, j]]
            owner = (int(sketch.owner[j]),) * 2
            edits.append(Edit(merit, (j,), halves, mean, covariance, owner, side))
    return sorted(edits, key=lambda edit: -edit.merit)


def along_scores(scores: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """(m, n) the rows' centred (n, m) scores along their principal axes, the widest first."""
    scores = scores - mass @ scores / mass.sum()
    axes = np.linalg.eigh(scores.T * mass @ scores)[1]
    return (scores @ axes).T[::-1]


def _by_scores(
    scores: np.ndarray, mass: np.ndarray, count: float
) -> tuple[float, np.ndarray] | None:
    """The merit, and each row's side. Standardised scores' squares should add up to 1."""
    if not scores.size:
        return None
    along = along_scores(scores, mass)[0]
    squares = along**2 * count / mass.sum()
    error = np.sqrt(mass @ (squares - mass @ squares / mass.sum()) ** 2)
    if not error > 0:
        return None
    return float((mass @ squares - 1) / error - _CHANCE_Z), (along > 0).astype(float)


def _cut(
    cells: np.ndarray, predictors: np.ndarray, weight: np.ndarray, is_member: np.ndarray
) -> tuple[float, np.ndarray] | None:
    """The same for the best cut of the members' cells, less their regression on the predictors."""
    if is_member.sum() < _FEWEST_ROWS:
        return None
    cells, weight = cells[is_member], weight[is_member]
    if predictors.size and len(cells) > 2 * (predictors.shape[1] + 1):
        design = np.column_stack([np.ones(len(cells)), predictors[is_member]])
        known = filled(cells, np.nan_to_num(np.fmax.reduce(cells, axis=0)))
        root = np.sqrt(weight)[:, None]
        cells = cells - design @ np.linalg.lstsq(design * root, known * root)[0]
    cut = best_cut(cells, weight, _rounding(cells))
    if cut is None:
        return None
    side = np.full(len(is_member), 0.5)
    side[is_member] = np.where(cut.side < 0, 0.5, cut.side)
    return cut.z - cut.chance_z, side


def _rounding(cells: np.ndarray) -> np.ndarray:
    """(d,) the variance that a typical step between neighbouring values hides, as in counts."""
    steps = [np.diff(np.unique(column[~np.isnan(column)])) for column in cells.T]
    return np.array([np.median(step) ** 2 / 12 if step.size else 0.0 for step in steps])


def _within_classes(chances: np.ndarray, label: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """With each labelled row wholly in the components of its class."""
    within = (chances + 1e-12) * allowed(label, owner, len(chances)).T
    return np.where(label < 0, chances, within / within.sum(0))
