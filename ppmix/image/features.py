"""The features of Varma and Zisserman: each pixel's window of Lab colours, reduced by PCA."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import uniform_filter

from ppmix.image.picture import ImageLike, Picture, as_picture, strips

WINDOW = 7
N_FEATURES = 8
_REACH = WINDOW // 2
_BATCH = 8192


def window_features(image: ImageLike) -> np.ndarray:
    """(H, W, 8) float32: the leading principal components of each pixel's 7 x 7 Lab window.

    Windows are mirrored at the image's edge.

    Example:
        >>> window_features(np.eye(20)).shape
        (20, 20, 8)
    """
    lab = as_windowed(image).lab()
    return project(lab, np.arange(lab.shape[0] * lab.shape[1]))


def as_windowed(image: ImageLike) -> Picture:
    """A picture that holds at least one whole window."""
    picture = as_picture(image)
    if min(picture.shape) < WINDOW:
        height, width = picture.shape
        raise ValueError(
            f"The image is {width} pixels wide and {height} high, smaller than the {WINDOW} x "
            f"{WINDOW} window around each pixel. Give a larger image, shaped (H, W) or (H, W, 3)."
        )
    return picture


def project(lab: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Every pixel's features, along the principal axes of the `chosen` pixels' windows."""
    padded = np.pad(lab, ((_REACH, _REACH), (_REACH, _REACH), (0, 0)), "symmetric")
    padded -= lab.mean((0, 1), dtype=float).astype(np.float32)
    # (H + 6, W, 21): a window is seven of these runs, one above the other, and is never built.
    runs = sliding_window_view(padded.reshape(len(padded), -1), 3 * WINDOW, axis=1)[:, ::3]
    centre, axes = _principal_axes(runs, chosen)
    by_run = axes.reshape(WINDOW, 3 * WINDOW, N_FEATURES).astype(np.float32)
    features = np.empty((*lab.shape[:2], N_FEATURES), np.float32)
    for rows in strips(lab.shape):
        near = np.ascontiguousarray(runs[rows.start : rows.stop + WINDOW - 1])
        height = rows.stop - rows.start
        features[rows] = sum(near[dy : dy + height] @ by_run[dy] for dy in range(WINDOW))
    features -= (centre @ axes).astype(np.float32)
    return features


def calmest_windows(lab: np.ndarray) -> np.ndarray:
    """(H * W,) for each pixel, the centre of the least varied of nine windows that hold it.

    A window across an edge resembles neither side, and would make the edge a segment of its own.
    """
    height, width = lab.shape[:2]
    size = (WINDOW, WINDOW, 1)
    values = lab.astype(float)
    variance = (uniform_filter(values**2, size) - uniform_filter(values, size) ** 2).sum(-1)
    y, x = np.ogrid[:height, :width]
    centres = np.stack(
        [
            (np.clip(y + dy, 0, height - 1) * width + np.clip(x + dx, 0, width - 1)).ravel()
            for dy, dx in product((0, -_REACH, _REACH), repeat=2)
        ],
        axis=1,
    )
    return centres[np.arange(len(centres)), variance.ravel()[centres].argmin(1)]


def _principal_axes(runs: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (147,) mean of the chosen windows, and the (147, 8) leading eigenvectors about it."""
    size = 3 * WINDOW**2
    first = np.zeros(size)
    second = np.zeros((size, size))
    for windows in _windows(runs, chosen):
        first += windows.sum(0)
        second += windows.T @ windows
    centre = first / len(chosen)
    variances, axes = np.linalg.eigh(second / len(chosen) - np.outer(centre, centre))
    # A drawing may vary along fewer axes, and the rest would hold only rounding error.
    axes = axes * (variances > 1e-10 * variances[-1])
    return centre, axes[:, ::-1][:, :N_FEATURES]


def _windows(runs: np.ndarray, chosen: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(chosen), _BATCH):
        y, x = np.divmod(chosen[start : start + _BATCH, None], runs.shape[1])
        yield runs[y + np.arange(WINDOW), x].reshape(len(y), -1).astype(float)
