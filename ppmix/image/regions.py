"""From each pixel's probabilities to connected regions."""

from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.csgraph import connected_components
from skimage.filters import sobel
from skimage.segmentation import watershed

from ppmix.image.features import WINDOW

# Regions are joined while that costs less than this; see `Regions.costs`.
_MOST_COST = 0.01
# A region's size counts as a share of the image, or of this many pixels if the image is smaller.
_LEAST_AREA = 8000
_FEWEST_PIXELS = 20


class Regions(NamedTuple):
    """Regions and the borders between them, as sums that add when two are joined."""

    counts: np.ndarray  # (R, K) the pixels that each component takes
    colours: np.ndarray  # (R, 3) the sum of their colours
    pairs: np.ndarray  # (B, 2) the regions on either side of each border
    borders: np.ndarray  # (B, 2) its length, and the sum of the edge strength along it

    def joined(self, into: np.ndarray) -> Self:
        """With region r made a part of region `into[r]`."""
        n = int(into.max()) + 1
        one, other = into[self.pairs].astype(np.int64).T
        apart = one != other
        codes = (np.minimum(one, other) * n + np.maximum(one, other))[apart]
        codes, border = np.unique(codes, return_inverse=True)
        return type(self)(
            _sums(into, self.counts, n),
            _sums(into, self.colours, n),
            np.column_stack(np.divmod(codes, n)),
            _sums(border, self.borders[apart], len(codes)),
        )

    def costs(self) -> np.ndarray:
        """(B,) high for large regions that use different components, across a short, sharp edge.

        cost = (n / area) (H + 0.02)^2 (edge + 0.2)^1.5 (contrast + 1)^0.5 (sqrt(n) / length)^0.7,
        with n = n_1 n_2 / (n_1 + n_2), H the squared Hellinger distance between the regions' shares
        of the components, and `edge` the mean strength along their border.
        The powers were chosen on 25 of the Berkeley training images.
        """
        one, other = self.pairs.T
        size = self.counts.sum(1)
        (length, strength) = self.borders.T
        roots = np.sqrt(self.counts / size[:, None])
        colour = self.colours / size[:, None]
        hellinger = 1 - np.vecdot(roots[one], roots[other])
        contrast = np.linalg.norm(colour[one] - colour[other], axis=1)
        smaller = size[one] * size[other] / (size[one] + size[other])
        return (
            smaller
            / max(size.sum(), _LEAST_AREA)
            * (hellinger + 0.02) ** 2
            * (strength / length + 0.2) ** 1.5
            * (contrast + 1) ** 0.5
            * (np.sqrt(smaller) / length) ** 0.7
        )


def find_regions(lab: np.ndarray, probabilities: np.ndarray, detail: float) -> np.ndarray:
    """(H, W) regions, from (H * W, K) probabilities.

    The probabilities are pooled over the small basins of the colour gradient, which smooths them
    without crossing an edge. Then neighbours are joined, the cheapest first.
    """
    strength = _edge_strength(lab)
    basins = (watershed(strength) - 1).clip(0).ravel()
    # Edges and contrasts are measured against the image's own grain.
    grain = strength.mean() + 0.01 * lab.std((0, 1), dtype=float).max()
    strength = strength.ravel() / grain
    pixel = np.arange(len(basins)).reshape(lab.shape[:2])
    one = np.concatenate([pixel[:-1].ravel(), pixel[:, :-1].ravel()])
    other = np.concatenate([pixel[1:].ravel(), pixel[:, 1:].ravel()])
    borders = np.column_stack([np.ones(len(one)), np.maximum(strength[one], strength[other])])
    pixels = Regions(
        probabilities, lab.reshape(-1, 3) / grain, np.column_stack([one, other]), borders
    )
    return _join_cheapest(pixels.joined(basins), _MOST_COST / detail)[basins].reshape(pixel.shape)


def shrink(lab: np.ndarray, factor: int) -> np.ndarray:
    """The mean of each square of `factor` pixels a side; the last may be cut short."""
    for _ in range(2):
        starts = np.arange(0, len(lab), factor)
        sizes = np.diff(starts, append=len(lab)).astype(np.float32)
        lab = (np.add.reduceat(lab, starts) / sizes[:, None, None]).swapaxes(0, 1)
    return lab


def enlarge(labels: np.ndarray, factor: int, lab: np.ndarray) -> np.ndarray:
    """Regions of a shrunken image at full size, their borders moved to the nearest edge."""
    cells = np.ix_(np.arange(lab.shape[0]) // factor, np.arange(lab.shape[1]) // factor)
    unsure = ndimage.maximum_filter(labels, 3) != ndimage.minimum_filter(labels, 3)
    # Flooding starts from the rim of the band along the borders, and visits nothing else.
    visited = ndimage.maximum_filter(unsure, 3)[cells]
    seeds = np.where(unsure, 0, labels + 1).astype(np.int32)[cells]
    flooded = watershed(_edge_strength(lab), seeds, mask=visited)
    return np.where(flooded > 0, flooded - 1, labels.astype(np.int32)[cells])


def _join_cheapest(regions: Regions, most_cost: float) -> np.ndarray:
    """The region that each ends up in."""
    into = np.arange(len(regions.counts))
    while True:
        costs = regions.costs()
        size = regions.counts.sum(1)
        n = len(regions.counts)
        one, other = regions.pairs.T
        smaller = np.where(size[one] <= size[other], one, other)
        # Regions that meet only at a corner stay apart, however alike they are.
        touching = regions.borders[:, 0] >= np.minimum(np.sqrt(size[smaller]) / 2, WINDOW)
        due = np.flatnonzero(((costs < most_cost) & touching) | (size[smaller] < _FEWEST_PIXELS))
        if not due.size:
            return into
        # Many small regions can be joined at once; among the last few, the order matters.
        due = due[np.argsort(costs[due], kind="stable")[: max(n // (3 if n > 300 else 12), 1)]]
        # Each joins only one larger neighbour, or it could bridge two that should stay apart.
        due = due[np.unique(smaller[due], return_index=True)[1]]
        links = sparse.coo_array((np.ones(len(due)), (one[due], other[due])), shape=(n, n))
        group = connected_components(links, directed=False)[1]
        regions = regions.joined(group)
        into = group[into]


def _edge_strength(lab: np.ndarray) -> np.ndarray:
    """(H, W) the length of the colour gradient."""
    squares = np.zeros(lab.shape[:2], np.float32)
    for channel in np.moveaxis(lab, -1, 0):
        squares += sobel(ndimage.gaussian_filter(channel, 1.0)) ** 2
    return np.sqrt(squares, out=squares)


def _sums(group: np.ndarray, values: np.ndarray, n: int) -> np.ndarray:
    return np.column_stack([np.bincount(group, column, n) for column in values.T])
