"""Merges, deletions and splits. They only guess: the objective judges each after a short ascent."""

import numpy as np

from ppmix._search.classes import is_of_class
from ppmix._search.sketch import Edit, Sketch, guard
from ppmix._util import blocks
from ppmix.data.summary import filled


def shrinks(sketch: Sketch, n_classes: int) -> list[Edit]:
    """Merges and deletions, best first. The merit of each is the log likelihood that it adds."""
    edits = [*_merges(sketch, n_classes), *deletions(sketch, n_classes)]
    return sorted(edits, key=lambda edit: -edit.merit)


def together(edits: list[Edit], most: int, harmless: float) -> list[Edit]:
    """The first of some shrinks, with up to `most` in all that each lose less than `harmless`."""
    chosen = edits[:1]
    for edit in edits[1:]:
        if len(chosen) == most or edit.merit < -harmless:
            break
        # Two deletions might each count on the other's component to take its rows.
        if len(edit.old) == 2 and not any(set(edit.old) & set(other.old) for other in chosen):
            chosen.append(edit)
    return chosen


def splits(sketch: Sketch) -> list[Edit]:
    """Each component's best cut, best first. A merit above 0 is a z that chance does not give."""
    best = np.where(sketch.weight > 0, sketch.logits.argmax(0), -1)
    edits = (_split(sketch, j, np.flatnonzero(best == j)) for j in range(len(sketch.count)))
    return sorted(filter(None, edits), key=lambda edit: -edit.merit)


def least_gap(sketch: Sketch) -> float:
    """From one component to the nearest other's mean, in its own standard deviations."""
    at = sketch.at
    squares = np.array([blocks.quadratic(at.precision, at.mean - mean) for mean in at.mean])
    return float(np.sqrt(squares[~np.eye(len(squares), dtype=bool)].min()))


def deletions(sketch: Sketch, n_classes: int) -> list[Edit]:
    """Deleting j adds sum_n ln(1 - r_nj) - N ln(1 - weight_j)."""
    count, r = sketch.count, sketch.responsibility
    k, rows = len(count), np.arange(r.shape[1])
    # 1 - r has no digits left where r is near 1, so there the others are summed.
    best = sketch.logits.argmax(0)
    others = sketch.logits.copy()
    others[best, rows] = -np.inf
    second = others.max(0)
    rest = np.log(np.exp(np.maximum(others - second, -300)).sum(0)) + second
    log_left = np.log1p(-np.minimum(r, 0.75))
    log_left[best, rows] = rest - np.log(sketch.odds.sum(0))
    share = np.minimum(count / sketch.total, 1 - 1e-9)
    merit = (log_left @ sketch.weight)[:k] - sketch.total * np.log1p(-share)
    # A component that the sample missed is judged on too little.
    merit[(r @ sketch.weight)[:k] < count / 4 - 1] = -np.inf
    nothing = (count[:0], sketch.at.mean[:0], sketch.covariance[:0])
    ranked = n_classes + np.argsort(-merit[n_classes:])[:2]
    return [Edit(merit[j], (int(j),), *nothing) for j in ranked]


def _merges(sketch: Sketch, n_classes: int) -> list[Edit]:
    """Of each component with the one that explains its rows next best, keeping their moments.

    A component of n rows is worth n ln n, plus its `fitness` and its assignments' entropy.
    """
    k, weight = len(sketch.count), sketch.weight
    r = sketch.responsibility[:k]
    owner = sketch.owner
    barred = np.eye(k, dtype=bool) | (np.minimum.outer(owner, owner) >= 0) & (
        owner != owner[:, None]
    )
    affinity = np.where(barred, -np.inf, (r * weight) @ sketch.logits[:k].T)
    overlap = np.where(barred, -1, (r * weight) @ r.T)
    pairs = {
        (min(i, j), max(i, j))
        for i in range(n_classes, k)
        for j in (int(affinity[i].argmax()), int(overlap[i].argmax()))
    }
    first, second = np.array(sorted(pairs)).T
    count = sketch.count[first] + sketch.count[second]
    share = (sketch.count[first] / count)[:, None]
    gap = sketch.at.mean[first] - sketch.at.mean[second]
    mean = sketch.at.mean[second] + gap * share
    covariance = blocks.outer(gap * share, gap * (1 - share), sketch.covariance.shape[-1])
    covariance += sketch.covariance[first] * share[..., None, None]
    covariance += sketch.covariance[second] * (1 - share[..., None, None])
    covariance *= guard(covariance)

    def worth(count: np.ndarray, covariance: np.ndarray, r: np.ndarray) -> np.ndarray:
        return count * np.log(count) + sketch.fitness(count, covariance, r) + sketch.entropy(r)

    apart = worth(sketch.count, sketch.covariance, r)
    merit = worth(count, covariance, r[first] + r[second]) - apart[first] - apart[second]
    return [
        Edit(
            merit[n],
            (int(i), int(j)),
            count[[n]],
            mean[[n]],
            covariance[[n]],
            (owner[[i, j]].max(),),
        )
        for n, (i, j) in enumerate(zip(first, second))
    ]


def _split(sketch: Sketch, j: int, members: np.ndarray) -> Edit | None:
    """Component j's two halves, by the best cut of the rows that it explains best."""
    rows, centre = sketch.rows, sketch.at.mean[j]
    if len(members) < 4:
        return None
    cut = sketch.cut(members)
    if cut is None:
        return None
    x = filled(rows.x[members], centre) - centre
    sides = np.stack([cut.side == 0, cut.side == 1]) * rows.weights[members]
    sides /= sides.sum()
    owner = second_owner = int(sketch.owner[j])
    if owner >= 0 and rows.label is not None:
        # The half with fewer of the class's labels may be a new cluster.
        labelled = (sides > 0) @ (rows.weights[members] * (rows.label[members] == owner))
        order = np.argsort(-labelled)
        sides, labelled = sides[order], labelled[order]
        if not is_of_class(labelled[1], labelled[0] * sides[1].sum() / sides[0].sum()):
            second_owner = -1
    share = sides.sum(1)
    mean = sides @ x / share[:, None]
    size = sketch.covariance.shape[-1]
    offsets = (x - mean[:, None]).reshape(2, len(x), -1, size).transpose(0, 2, 1, 3)
    scatter = len(x) * (offsets * sides[:, None, :, None]).mT @ offsets
    # Each half has as many rows of its parent behind it as a block has columns.
    scatter = scatter * guard(scatter) + size * sketch.covariance[j]
    covariance = scatter / (len(x) * share + size)[:, None, None, None]
    count, merit = sketch.count[j] * share, cut.z - cut.chance_z
    return Edit(merit, (j,), count, centre + mean, covariance, (owner, second_owner))
