"""Segments' boundaries, drawn over their image."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import maximum_filter
from skimage.segmentation import find_boundaries

from ppmix.image.picture import ImageLike, as_picture, strips

_YELLOW = (255, 255, 0)


def draw_boundaries(image: ImageLike, labels: ArrayLike) -> np.ndarray:
    """(H, W, 3) uint8: a copy of the image with the boundaries between its labels in yellow.

    Example:
        >>> draw_boundaries(np.zeros((8, 8)), np.eye(8, dtype=int))[0, 0].tolist()
        [255, 255, 0]
    """
    picture = as_picture(image)
    labels = np.asarray(labels)
    if labels.dtype.kind not in "biu":
        raise TypeError(f"labels must be integers, as segment returns them, not {labels.dtype}.")
    if labels.shape != picture.shape:
        raise ValueError(f"labels has shape {labels.shape}, but the image has {picture.shape}.")
    drawn = np.empty((*picture.shape, 3), np.uint8)
    for rows in strips(picture.shape):
        drawn[rows] = np.rint(255 * picture.rgb(rows))
    # Lines widen with the image, so that they still show when it is scaled to a screen.
    drawn[maximum_filter(find_boundaries(labels), 1 + min(picture.shape) // 600)] = _YELLOW
    return drawn
