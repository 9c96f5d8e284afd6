"""Factor analysers to start from: each cluster's principal axes that stand out from the noise.

A fit drops factors but adds none, so the edge lies a little below the size at which one pays.
"""

import numpy as np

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
_SPARE_AXES = 8
# Of subspace iteration from random axes. Each later round goes on from the last, with one step.
_FIRST_STEPS = 3
_NEAR_COPY = 0.02  # of a column's variance is its own
_SUMS = 24
_MOST_COMPARED_COLUMNS = 2048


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
    variance = (squares + summary.spread) / (free_rows + 1)
    variance = np.maximum(variance * _unshared([own for own, _ in clusters.values()], d), least)
    loadings = {j: np.zeros((0, d)) for j in clusters}
    axes = dict(loadings)
    margin = _FIRST_MARGIN
    for _ in range(_MOST_ROUNDS):
        left, sd = squares.copy(), np.sqrt(variance)
        for j, (offsets, n) in clusters.items():
            found = _loadings(offsets / sd, n, axes[j] / sd, most_rank, margin)
            loadings[j], axes[j] = (part * sd for part in found)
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


def common_factors(
    rows: Rows, k: int, most_rank: int, summary: Summary
) -> tuple[np.ndarray, np.ndarray]:
    """The same with one set of loadings: those of all rows, each moved by its cluster's mean."""
    assert rows.label is not None
    shifts = cluster_shifts(rows, k, summary)
    is_member = (rows.label >= 0) & (rows.label < k) & (rows.weights > 0)
    x = rows.x[is_member] - shifts[rows.label[is_member]]
    pooled = Rows(x, rows.weights[is_member], np.zeros(len(x), int))
    one, variance = principal_factors(pooled, 1, most_rank, summary)
    coefficients = np.tile(one, (k, 1, 1))
    coefficients[:, 0] = summary.centre + shifts
    return coefficients, variance


def cluster_shifts(rows: Rows, k: int, summary: Summary) -> np.ndarray:
    """(K, d) from the centre to the mean of each label's observed cells, or 0 if it has none."""
    members = (rows.label == np.arange(k)[:, None]) * rows.weights
    offsets = rows.x - summary.centre
    return members @ np.nan_to_num(offsets) / np.maximum(members @ ~np.isnan(offsets), 1e-300)


def _unshared(clusters: list[np.ndarray], d: int) -> np.ndarray:
    """(d,) a bound on the share of each column's variance that a near copy leaves to it, or 1.

    A factor of two columns alone stands out only once their variances are known to be small.
    The correlations are those of a few random sums of the clusters' centred rows.
    """
    if d > _MOST_COMPARED_COLUMNS or sum(len(own) - 1 for own in clusters) < _SUMS:
        return np.ones(d)
    rng = np.random.default_rng(0)
    sums = np.sum([rng.standard_normal((_SUMS, len(own))) @ own for own in clusters], axis=0)
    sums /= np.linalg.norm(sums, axis=0) + 1e-300
    correlations = sums.T @ sums
    np.fill_diagonal(correlations, 0)
    left = 1 - (correlations**2).max(0)
    return np.where(left < _NEAR_COPY, 2 * left, 1)


def _loadings(
    white: np.ndarray, n: float, axes: np.ndarray, most_rank: int, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """(rank, d) from a cluster's centred, scaled rows; and the axes for the next round.

    It starts from the (m, d) `axes` of the last round, and looks at more if nearly all stand out.
    """
    d, total = white.shape[1], np.vdot(white, white)
    most_axes = min(most_rank + _SPARE_AXES, *white.shape)
    n_axes = max(len(axes), 2 * _SPARE_AXES)
    while True:
        axes = _scaled_axes(white, axes, min(n_axes, most_axes))
        squares = np.vecdot(axes, axes)[:most_rank]
        # Factors that are yet to be found inflate `sd`, so the noise is what the axes leave.
        ranks = np.arange(1, len(squares) + 1)
        noise = (total - np.cumsum(squares)) / np.maximum((n - 1 - ranks) * (d - ranks), 1)
        noise = np.where(2 * ranks < n - 1, np.clip(noise, 1e-12, 1), 1)
        edge = noise * (n + d + _EDGE * np.sqrt(n * d))
        rank = ranks[squares > edge * np.exp(margin)].max(initial=0)
        if rank + _SPARE_AXES <= n_axes or n_axes >= most_axes:
            break
        n_axes = rank + max(rank, 2 * _SPARE_AXES)
    signal = 1 - (n + d) * noise[rank - 1] / squares[:rank]
    return axes[:rank] * np.sqrt(signal / n)[:, None], axes


def _scaled_axes(x: np.ndarray, near: np.ndarray, m: int) -> np.ndarray:
    """The first m right singular vectors, each times its singular value, from some `near` them."""
    if len(x) > 4 * m:
        fresh = np.random.default_rng(len(near)).standard_normal((m - len(near), x.shape[1]))
        near = np.concatenate([near, fresh])
        for _ in range(_FIRST_STEPS if len(fresh) else 1):
            near = np.linalg.qr(x @ near.T)[0].T @ x
        x = near
    return np.linalg.eigh(x @ x.T)[1][:, ::-1][:, :m].T @ x
