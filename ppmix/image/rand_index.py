"""The probabilistic Rand index of Unnikrishnan, Pantofaru and Hebert."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike


def probabilistic_rand_index(labels: ArrayLike, truths: Iterable[ArrayLike]) -> float:
    """The share of pairs of pixels on which a segmentation and a true one agree, over the truths.

    Two segmentations agree on a pair if both put it in one segment, or both in two. Every pair
    counts, through the table of overlaps.

    Args:
        labels: (H, W) segments.
        truths: one or more arrays of the same shape.

    Example:
        >>> probabilistic_rand_index([[0, 0, 1, 1]], [[0, 0, 0, 1]])
        0.5
    """
    labels = np.asarray(labels)
    if labels.size < 2:
        raise ValueError(f"labels must hold at least one pair of pixels, not {labels.size}.")
    arrays = [np.asarray(truth) for truth in truths]
    if arrays and all(row.shape == labels.shape[1:] for row in arrays):
        arrays = [np.array(arrays)]
    if not arrays or any(truth.shape != labels.shape for truth in arrays):
        raise ValueError(
            f"truths must be one or more arrays of shape {labels.shape}, like labels, but has "
            f"shapes {sorted({truth.shape for truth in arrays})}."
        )
    ours, our_pairs = _segments(labels)
    disagreements = []
    for truth in arrays:
        theirs, their_pairs = _segments(truth)
        shared_pairs = _segments(ours * (theirs.max() + 1) + theirs)[1]
        disagreements.append(our_pairs + their_pairs - 2 * shared_pairs)
    return float(1 - np.mean(disagreements) / (labels.size * (labels.size - 1) // 2))


def _segments(labels: np.ndarray) -> tuple[np.ndarray, int]:
    """Each pixel's segment, numbered from 0, and the pairs of pixels that share one."""
    _, segments, sizes = np.unique(labels.ravel(), return_inverse=True, return_counts=True)
    return segments, int(sizes @ (sizes - 1)) // 2
