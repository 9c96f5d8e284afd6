"""Factor analysers to start from: each cluster's principal axes that stand out from the noise.

A fit drops factors but adds none, so the edge lies a little below the size at which one pays.
"""

import numpy as np

from ppmix.data.cuts import leading_axes
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary

# The largest squared singular value of n x d noise is n + d + 2 sqrt(n d). A factor raises the
# bound only from about 2.9 sqrt(n d) on.
_EDGE = 2.4
_MOST_ROUNDS = 12
# A variance that is too small looks like a factor, which the fit would then take long to undo. So
# a factor must clear the edge by a margin, in logarithms, of a few times the variances' last move.
_FIRST_MARGIN = 1.0
_MARGIN_PER_MOVE = 4
_SETTLED = 0.2  # the margin, as a share of sqrt(d / n), the width of the noise's own spectrum
_FIRST_AXES = 8


def principal_factors(
    rows: Rows, k: int, most_rank: int, summary: Summary
) -> tuple[np.ndarray, np.ndarray]:
    """(K, 1 + R, d) means and loadings of the labelled rows, and the (d,) variances left over.

    The axes are taken in units of those variances, so the two are found in turn.
    """
    assert rows.label is not None
    d = rows.n_columns
    means = np.tile(summary.centre, (k, 1))
    clusters: dict[int, tuple[np.ndarray, float]] = {}
    squares, free_rows = np.zeros(d), np.zeros(d)
    for j in range(k):
        members = (rows.label == j) & (rows.weights > 0)
        if not members.any():
            continue
        weight = rows.weights[members]
        offsets = rows.x[members] - summary.centre
        holes = np.isnan(offsets)
        offsets[holes] = 0
        seen = weight @ ~holes
        shift = weight @ offsets / np.maximum(seen, 1e-300)
        means[j] += shift
        offsets -= shift
        offsets[holes] = 0
        # Noise is as large as the number of rows makes it, however many each stands for.
        weight = weight * weight.sum() / (weight @ weight)
        offsets *= np.sqrt(weight)[:, None]
        clusters[j] = offsets, weight.sum()
        squares += np.einsum("nj,nj->j", offsets, offsets)
        free_rows += np.maximum(weight @ ~holes - 1, 0)

    least = summary.floor + summary.resolution**2 / 12
    # One row's worth of the last guess serves a column that the clusters leave nothing of.
    variance = np.maximum((squares + summary.spread) / (free_rows + 1), least)
    loadings = {j: np.zeros((0, d)) for j in clusters}
    margin = _FIRST_MARGIN
    for _ in range(_MOST_ROUNDS):
        left = squares.copy()
        for j, (offsets, n) in clusters.items():
            n_axes = len(loadings[j]) + _FIRST_AXES
            loadings[j] = _loadings(offsets, n, np.sqrt(variance), n_axes, most_rank, margin)
            left -= n * (loadings[j] ** 2).sum(0)
        before = variance
        variance = np.maximum((np.maximum(left, 0) + before) / (free_rows + 1), least)
        if margin**2 * free_rows.max() < _SETTLED**2 * d * len(clusters):
            break
        margin = min(
            _MARGIN_PER_MOVE * float(np.sqrt(np.mean(np.log(variance / before) ** 2))),
            _FIRST_MARGIN,
        )

    coefficients = np.zeros((k, 1 + max(map(len, loadings.values()), default=0), d))
    coefficients[:, 0] = means
    for j, own in loadings.items():
        coefficients[j, 1 : 1 + len(own)] = own
    return coefficients, variance


def _loadings(
    offsets: np.ndarray, n: float, sd: np.ndarray, n_axes: int, most_rank: int, margin: float
) -> np.ndarray:
    """(rank, d), from a cluster's centred rows. It looks at `n_axes`, and more if all stand out."""
    white, d = offsets / sd, len(sd)
    total = np.vdot(white, white)
    while True:
        n_axes = min(n_axes, most_rank)
        axes = _scaled_axes(white, n_axes)
        squares = np.vecdot(axes, axes)
        # Factors that are yet to be found inflate `sd`, so the noise is what the axes leave.
        ranks = np.arange(1, len(axes) + 1)
        noise = (total - np.cumsum(squares)) / np.maximum((n - 1 - ranks) * (d - ranks), 1)
        noise = np.where(2 * ranks < n - 1, np.clip(noise, 1e-12, 1), 1)
        edge = noise * (n + d + _EDGE * np.sqrt(n * d))
        rank = ranks[squares > edge * np.exp(margin)].max(initial=0)
        if rank < n_axes or n_axes == most_rank:
            break
        n_axes *= 2
    signal = 1 - (n + d) * noise[rank - 1] / squares[:rank]
    return axes[:rank] * np.sqrt(signal / n)[:, None] * sd


def _scaled_axes(x: np.ndarray, m: int) -> np.ndarray:
    """The first m right singular vectors, each times its singular value."""
    if len(x) <= 8 * _FIRST_AXES:
        return np.linalg.eigh(x @ x.T)[1][:, ::-1][:, :m].T @ x
    axes = leading_axes(x, m)
    return axes * np.linalg.norm(axes @ x.T, axis=1)[:, None]
