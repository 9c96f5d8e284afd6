"""Weighted k-means, for samples of a few thousand rows."""

import numpy as np
from scipy.spatial.distance import cdist

_LLOYD_STEPS = 4
_ANCHORS = 512


def kmeans(x: np.ndarray, weight: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's cluster, from greedy k-means++ seeds. Few distinct rows give fewer clusters."""
    tries = 2 + int(np.log(k))
    nearest = np.full(len(x), np.inf)
    label = np.zeros(len(x), int)
    for seed in range(k):
        running = np.cumsum(weight * nearest if seed else weight)
        if running[-1] == 0:
            break
        drawn = np.searchsorted(running, rng.random(tries if seed else 1) * running[-1])
        distances = np.minimum(cdist(x[drawn], x, "sqeuclidean"), nearest)
        best = distances[np.argmin(distances @ weight)]
        label[best < nearest] = seed
        nearest = best
    for _ in range(_LLOYD_STEPS):
        moved = cdist(x, centres(x, weight, label), "sqeuclidean").argmin(1)
        if np.bincount(moved, minlength=label.max() + 1).min() == 0:
            break
        label = moved
    return label


def centres(x: np.ndarray, weight: np.ndarray, label: np.ndarray) -> np.ndarray:
    """The weighted mean of each cluster's rows."""
    members = (label == np.arange(label.max() + 1)[:, None]) * weight
    return members @ x / members.sum(1, keepdims=True)


def anchors(n_rows: int) -> np.ndarray:
    """Evenly spaced row numbers, few enough to compare every row with."""
    return np.linspace(0, n_rows - 1, min(n_rows, _ANCHORS)).astype(int)
