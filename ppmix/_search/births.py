"""New components where the fit expects too few rows: far from the others, or packed inside one."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from ppmix._search.settings import SETTINGS
from ppmix._search.sketch import Edit, Sketch
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.summary import filled


def births(sketch: Sketch, data: DataPass) -> list[Edit]:
    """Components of a typical width among the worst explained of all rows."""
    x, weight, misfit = sketch.least_likely(data, SETTINGS.misfits)
    if not len(x):
        return []
    at, d = sketch.at, x.shape[1]
    covariance = np.tensordot(sketch.count / sketch.count.sum(), sketch.covariance, 1)[None]
    # A missing cell counts as a typical one, or its column's unit would decide the ranking.
    misfit = misfit + np.isnan(x) @ np.log(2 * np.pi * np.e * blocks.diagonal(covariance)[0]) / 2
    keep = np.argsort(-misfit, kind="stable")[: max(len(data.rows) // 20, 4)]
    x = filled(x[keep], at.weight @ at.mean / at.weight.sum())
    weight, misfit = weight[keep], misfit[keep]
    white = _whitened(x - x[0], covariance[0])
    distance = cdist(white, white, "sqeuclidean")
    near = distance < 2 * d + 2
    # What each row would gain from a component on each other row.
    peak = -(d * np.log(2 * np.pi) + blocks.log_det(covariance).sum()) / 2
    rows = near @ weight
    own = (peak + np.log(rows / sketch.total))[:, None] - distance / 4
    gain = (near * np.maximum(own + misfit, 0)) @ weight
    price = d * np.log(sketch.total + 1) / 2
    return [
        Edit(gain[seed], (), rows[[seed]], np.average(x, 0, near[seed] * weight)[None], covariance)
        for seed in dict.fromkeys([int(gain.argmax()), int(rows.argmax())])
        if gain[seed] > price
    ]


def clumps(sketch: Sketch) -> list[Edit]:
    """A narrow component where the sample is far denser than the fit expects.

    A clump of m rows gains about the sum of ln q(x) - ln p(x) - 1 over them, where p is the
    fit's density and q that of a component of weight m / N on them.
    """
    fewest, n_rows = SETTINGS.neighbours, sketch.rows.weights.sum()
    complete = np.flatnonzero(~np.isnan(sketch.rows.x).any(1) & (sketch.weight > 0))
    if len(complete) < 4 * fewest:
        return []
    x = sketch.rows.x[complete]
    weight = sketch.rows.weights[complete]
    log_p = sketch.log_density[complete]
    d = x.shape[1]
    # Distances are in the components' average shape, whatever their sizes.
    sizes = np.exp(blocks.log_det(sketch.covariance).sum(1) / d)
    shape = np.tensordot(sketch.count / sizes, sketch.covariance, 1)[None]
    log_volume = blocks.log_det(shape).sum() / 2
    white = _whitened(x - np.median(x, axis=0), shape[0])
    rounding = blocks.diagonal(blocks.inverse(shape))[0] @ sketch.rounding / d

    anchors = np.linspace(0, len(x) - 1, min(len(x), SETTINGS.anchors)).astype(int)
    reach = _reach(white, anchors, fewest) + d * rounding
    surprise = -d / 2 * np.log(reach) - log_p[anchors]
    edits = []
    for anchor in anchors[np.argsort(-surprise)[:fewest]]:
        offset = white - white[anchor]
        square = np.vecdot(offset, offset)
        near = np.argsort(square)[: len(x) // 4]
        m = np.cumsum(weight[near])
        mean = np.cumsum(weight[near, None] * offset[near], axis=0) / m[:, None]
        scatter = np.cumsum(weight[near] * square[near]) - m * np.vecdot(mean, mean)
        variance = np.maximum(scatter / (m * d), 1e-300) + rounding
        log_q = np.log(m / n_rows) - log_volume - d / 2 * np.log(2 * np.pi * np.e * variance)
        gain = m * (log_q - 1) - np.cumsum(weight[near] * log_p[near])
        last = fewest - 1 + int(gain[fewest - 1 :].argmax())
        inside = near[: last + 1]
        centre = np.average(x[inside], 0, weight[inside])[None]
        rows = sketch.weight[complete[inside]].sum(keepdims=True)
        edits.append(Edit(gain[last], (), rows, centre, variance[last] * shape))
    best = max(edits, key=lambda edit: edit.merit)
    return [best] if best.merit > (d + 2) * np.log(n_rows + 1) / 2 else []


def _reach(x: np.ndarray, anchors: np.ndarray, rank: int) -> np.ndarray:
    """The squared distance from each anchor to its `rank`-th nearest row."""
    if len(x) > 64 * 2 ** x.shape[1]:  # a tree pays only where the rows fill their space
        nearest = KDTree(x, balanced_tree=False).query(x[anchors], [rank + 1])[0]
        return np.maximum(nearest[:, 0] ** 2, 1e-300)
    squares = np.vecdot(x, x)
    distance = x[anchors] @ (-2 * x.T)
    distance += squares
    distance.partition(rank, axis=1)
    return np.maximum(distance[:, rank] + squares[anchors], 1e-300)


def _whitened(x: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    root = np.linalg.cholesky(blocks.inverse(covariance))
    return x * root[:, 0, 0] if root.shape[-1] == 1 else x @ root[0]
