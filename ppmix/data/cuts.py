"""Cut rows in two where they look least like one Gaussian, and go on cutting the parts.

A view is the rows' projection on one direction. A cut that leaves a share p of them below it, with
standard deviations s_1 below, s_2 above and s in all, gains

    ln s - p ln s_1 - (1 - p) ln s_2 - H(p)

nats a row, where H is the entropy: Kittler and Illingworth's criterion. Neither it nor the
directions that are tried depend on a column's unit.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Cutting a Gaussian loses this share of H(p): exactly so at its median, and nearly so elsewhere.
_GAUSSIAN_LOSS = 1 + np.log(1 - 2 / np.pi) / np.log(4)
# The standard error of a Gaussian's gain, times the root of the number of rows.
_GAIN_ERROR = 0.47
_MOST_VIEWED_ROWS = 768
_FINALISTS = 3
_AXES = 8
_MOST_WHITENED_COLUMNS = 128
_MOST_CUTS = 512
_PURSUITS = 64
_PURSUIT_STEPS = 30
_TURNS = 3
# Newton's step has about 0.73 here. A little less climbs only, and never towards heavy tails.
_SHIFT = 0.6
_MOST_MISSING = 0.75  # of an axis's squared length


class Cut(NamedTuple):
    """Of n rows."""

    side: np.ndarray  # (n,) 0 or 1; -1 where the cell that decides is missing
    gain: float  # in nats, over all the rows
    z: float  # by how many standard errors the gain exceeds a Gaussian's
    chance_z: float  # about the most that the best of so many views of a Gaussian reaches


Cutter = Callable[[np.ndarray, np.ndarray, np.ndarray], Cut | None]


def best_cut(x: np.ndarray, weight: np.ndarray, rounding: np.ndarray) -> Cut | None:
    """The best cut of (n, d) rows along a column, a principal axis or an axis of least kurtosis.

    `rounding` is the (d,) variance that rounding hides, so that a grid's gaps count for nothing.
    """
    x = np.asfortranarray(x, float)  # so that every loop runs along the rows
    missing = np.isnan(x)
    x, rounding = _standardised(x, missing, weight, rounding)
    few = slice(None, None, -(-len(x) // _MOST_VIEWED_ROWS))
    axes, whitening = _axes(x[few], weight[few], rounding)
    views = np.concatenate([np.where(missing, np.nan, x).T, _views(axes, x, missing)])
    blur = np.concatenate([rounding, axes**2 @ rounding])
    chance_z = 1 + np.sqrt(2 * np.log(2 * len(views)))
    if few.step > 1:
        finalists = np.argsort(-_scan(views[:, few], weight[few], blur)[0])[:_FINALISTS]
        views, blur = views[finalists], blur[finalists]
    cut = _best_of(views, weight, blur, chance_z)
    if cut is None or cut.z < chance_z or whitening is None:
        return cut
    return _turned(cut, x, missing, weight, rounding, whitening)


def pursued_cut(x: np.ndarray, weight: np.ndarray, rounding: np.ndarray) -> Cut | None:
    """The best cut of (n, d) rows along a direction that projection pursuit finds.

    From each of many rows, unit vectors a climb E G(a'y) of the whitened rows y, by FastICA's fixed
    point (Hyvarinen 1999). G(t) = ln cosh 2t is highest for two heaps of like size, and t^3 for a
    small heap beside a large one. This finds a gap among tens of directions of the same spread.
    """
    n, d = x.shape
    if n <= 3 * d or d < 2:
        return None
    missing = np.isnan(x)
    x, rounding = _standardised(x, missing, weight, rounding)
    few = slice(None, None, -(-n // _MOST_VIEWED_ROWS))
    share = weight[few] / weight[few].sum()
    variances, axes = np.linalg.eigh(x[few].T * share @ x[few] + np.diag(rounding))
    whitening = (axes / np.sqrt(np.maximum(variances, 1e-14))).T
    white = x[few] @ whitening.T
    even = skewed = _unit(white[:: -(-len(white) // _PURSUITS)])
    for _ in range(_PURSUIT_STEPS):
        even = _unit(np.tanh(2 * even @ white.T) * share @ white - _SHIFT * even)
        skewed = _unit((skewed @ white.T) ** 2 * share @ white + skewed / 10)
    found = np.concatenate([even, skewed])
    # Two heaps of unit variance in all meet at half their skewness. Each side's mean is then
    # Fisher's discriminant, and its length tells how far they are apart.
    for _ in range(_TURNS):
        views = found @ white.T
        above = (views > (views**2 * views @ share / 2)[:, None]) * share
        p = np.clip(above.sum(1), 1e-9, 1 - 1e-9)
        sums = above @ white / np.sqrt(p * (1 - p))[:, None]
        found = _unit(sums)
    axes = found[np.argsort(-np.vecdot(sums, sums))[:_FINALISTS]] @ whitening
    # A direction's d free numbers are fitted to the rows, however many each stands for.
    chance_z = (3 + 2.35 * np.sqrt(d)) * np.sqrt(max(weight @ weight / weight.sum(), 1))
    return _best_of(_views(axes, x, missing), weight, axes**2 @ rounding, chance_z)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300)


def partition(
    x: np.ndarray,
    weight: np.ndarray,
    rounding: np.ndarray,
    best_cut: Cutter = best_cut,
    patience: float = np.inf,
) -> np.ndarray:
    """Each row's part, when no part is clearly two; -1 where missing cells leave it open.

    A cut that gains nothing may open the way to some that do, as in a lattice of clusters. So the
    tree is grown while its cuts are unlike a Gaussian's, and then pruned to those that pay.
    A branch ends after `patience` cuts in a row that do not.
    """
    members = [np.arange(len(x))]
    worth: list[float] = []
    children: list[list[int]] = []
    n_unpaid = [0]
    for rows, unpaid in zip(members, n_unpaid):
        cut = None
        if len(rows) >= 6 and unpaid < patience and len(members) < 2 * _MOST_CUTS:
            cut = best_cut(x[rows], weight[rows], rounding)
        if cut is None or cut.z < cut.chance_z:
            worth.append(0.0)
            children.append([])
            continue
        # Three numbers are fitted, to the best of many views, and the gain has a standard error.
        n = weight[rows].sum()
        price = 1.5 * np.log(1 + n) + cut.chance_z + _GAIN_ERROR * np.sqrt(n)
        worth.append(cut.gain - price)
        children.append([len(members), len(members) + 1])
        members += [rows[cut.side == 0], rows[cut.side == 1]]
        n_unpaid += [0 if cut.gain > price else unpaid + 1] * 2
    for node in reversed(range(len(members))):
        worth[node] += sum(max(worth[child], 0) for child in children[node])

    label, kept, n_parts = np.full(len(x), -1), [0], 0
    for node in kept:
        if worth[node] > 0:
            kept += children[node]
        else:
            label[members[node]] = n_parts
            n_parts += 1
    return label


def _standardised(
    x: np.ndarray, missing: np.ndarray, weight: np.ndarray, rounding: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Columns of mean 0 and variance 1, with 0 in the missing cells; and `rounding` to match."""
    seen = np.maximum(weight @ ~missing, 1e-300)
    # Measured from one of its values, a constant column is exactly 0.
    x = x - np.fmax.reduce(x, axis=0)
    x[missing] = 0
    x -= weight @ x / seen
    x[missing] = 0
    variance = weight @ x**2 / seen + rounding
    variance[variance == 0] = 1
    return x / np.sqrt(variance), rounding / variance


def _views(axes: np.ndarray, x: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """(m, n) projections. Rows that lack most of an axis are NaN, or they would heap up at 0."""
    views = axes @ x.T
    if missing.any():
        shares = axes**2 / (np.vecdot(axes, axes)[:, None] + 1e-300)
        views[shares @ missing.T > _MOST_MISSING] = np.nan
    return views


def _axes(
    x: np.ndarray, weight: np.ndarray, rounding: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """(m, d) directions in which clusters may part; and a (d, d) whitening, given enough rows."""
    n, d = x.shape
    if d == 1:
        return np.zeros((0, 1)), None
    share = weight / weight.sum()
    weighted = x * np.sqrt(share)[:, None]
    if d > _MOST_WHITENED_COLUMNS:
        return leading_axes(weighted, _AXES), None
    variances, axes = np.linalg.eigh(weighted.T @ weighted + np.diag(rounding))
    whitening = (axes / np.sqrt(np.maximum(variances, 1e-14))).T[::-1]
    if n <= 3 * d:
        return whitening[: min(_AXES, n - 1)], None
    white = x @ whitening.T
    # Clusters that differ in many columns lie along the first axes; parallel thin ones, the last.
    found = [whitening[:_AXES], whitening[_AXES:][-2:]]
    for size in {min(d, _AXES), d}:
        leading = white[:, :size]
        fourth_moments = leading.T * (share * np.vecdot(leading, leading)) @ leading
        found.append(np.linalg.eigh(fourth_moments)[1][:, :2].T @ whitening[:size])
    return np.concatenate(found), whitening


def leading_axes(x: np.ndarray, m: int) -> np.ndarray:
    """The first m principal axes of centred rows, by subspace iteration, which is linear in d."""
    scores = np.random.default_rng(0).standard_normal((len(x), min(m + _AXES, len(x))))
    for _ in range(4):
        scores = np.linalg.qr(x @ (x.T @ scores))[0]
    return np.linalg.svd(scores.T @ x, full_matrices=False)[2][: min(m, max(len(x) - 1, 1))]


def _turned(
    cut: Cut,
    x: np.ndarray,
    missing: np.ndarray,
    weight: np.ndarray,
    rounding: np.ndarray,
    whitening: np.ndarray,
) -> Cut:
    """Turn a cut to Fisher's discriminant between its sides, for as long as that clearly gains."""
    # A discriminant's d free numbers gain half a nat each on any rows.
    free = x.shape[1] / 2
    for _ in range(6):
        sides = weight * (cut.side == [[0], [1]])
        below, above = sides @ x / sides.sum(1, keepdims=True)
        axis = whitening.T @ (whitening @ (above - below))
        view = _views(axis[None], x, missing)
        turned = _best_of(view, weight, axis[None] ** 2 @ rounding, cut.chance_z)
        if turned is None or turned.gain < cut.gain + 2 * free + 2:
            break
        same = np.array_equal(turned.side, cut.side)
        cut = turned
        if same:
            break
    return cut


def _best_of(
    views: np.ndarray, weight: np.ndarray, blur: np.ndarray, chance_z: float
) -> Cut | None:
    z, gain, threshold = _scan(views, weight, blur)
    best = z.argmax()
    if z[best] == -np.inf:
        return None
    side = np.where(np.isnan(views[best]), -1, views[best] > threshold[best])
    return Cut(side, float(gain[best]), float(z[best]), float(chance_z))


def _scan(
    views: np.ndarray, weight: np.ndarray, blur: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The z, gain and threshold of the best cut of each of (m, n) views, which may hold NaN."""
    has_gaps = np.isnan(views.min())
    if has_gaps or weight.min() < weight.max():
        order = np.argsort(views, axis=1)
        weight = weight[order]
        order += np.arange(0, views.size, views.shape[1])[:, None]
        ranked = views.take(order)
    else:
        ranked, weight = np.sort(views, axis=1), weight[None]
    values = ranked
    if has_gaps:
        is_seen = ~np.isnan(ranked)
        values, weight = np.where(is_seen, ranked, 0), weight * is_seen
    weighted = weight * values
    below = [term.cumsum(1) for term in (weight, weighted, weighted * values)]
    whole = [sums[:, -1:] for sums in below]
    above = [total - sums for total, sums in zip(whole, below)]
    blur = blur[:, None] + 1e-30

    def variance(count: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        each = 1 / np.maximum(count, 1e-9)
        return np.maximum(second * each - (first * each) ** 2, 0) + blur

    overall = variance(*whole)
    total = np.maximum(whole[0], 1e-9)
    entropy = loss = np.zeros(1)
    for sums in (below, above):
        share = np.maximum(sums[0] / total, 1e-300)
        entropy = entropy - share * np.log(share)
        # A few rows may be close by chance, so a side of m rows is at least 1 / m as wide as all.
        least = 1 / np.maximum(sums[0], 1) ** 2
        loss = loss + share / 2 * np.log(variance(*sums) / overall + least)
    excess = (_GAUSSIAN_LOSS - 1) * entropy - loss
    excess = np.where(ranked[:, 1:] - ranked[:, :-1] > 1e-12, excess[:, :-1], -np.inf)
    best = np.arange(len(views)), excess.argmax(1)
    gain = -(entropy + loss)[best] * total[:, 0]
    return excess[best] * np.sqrt(total[:, 0]) / _GAIN_ERROR, gain, ranked[best]
