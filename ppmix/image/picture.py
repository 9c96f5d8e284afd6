"""Users' images, from arrays and files, as RGB or Lab a strip at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from skimage import color, io

from ppmix.image.reading import decoded, read_image

_STRIP_PIXELS = 2**17


@dataclass(frozen=True)
class Picture:
    """Pixels as they were given, with the values that stand for black and white."""

    pixels: np.ndarray  # (H, W, C): grey or RGB, then any alpha
    black: float
    white: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def rgb(self, rows: slice) -> np.ndarray:
        """(h, W, 3) between 0 and 1, over a white background."""
        values = (self.pixels[rows].astype(float) - self.black) / (self.white - self.black)
        if values.shape[2] in (2, 4):
            values = 1 + values[..., -1:] * (values[..., :-1] - 1)
        return color.gray2rgb(values[..., 0]) if values.shape[2] == 1 else values

    def lab(self) -> np.ndarray:
        """(H, W, 3) float32."""
        lab = np.empty((*self.shape, 3), np.float32)
        for rows in strips(self.shape):
            lab[rows] = color.rgb2lab(self.rgb(rows).astype(np.float32))
        return lab


ImageLike: TypeAlias = ArrayLike | Image.Image | os.PathLike[str] | Picture


def strips(shape: tuple[int, ...]) -> Iterator[slice]:
    """Runs of rows that are small enough for temporary copies not to matter."""
    step = max(_STRIP_PIXELS // shape[1], 1)
    return (slice(top, min(top + step, shape[0])) for top in range(0, shape[0], step))


def as_picture(image: ImageLike) -> Picture:
    """Check an array, a Pillow image or the path of a file."""
    if isinstance(image, Picture):
        return image
    if isinstance(image, str | os.PathLike):
        image = read_image(Path(image))
    pixels = decoded(image) if isinstance(image, Image.Image) else np.asarray(image)
    if pixels.dtype.kind not in "buif":
        raise TypeError(
            f"image must be an array of numbers, a Pillow image or a path, not {image!r:.60}."
        )
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)) or not pixels.size:
        raise ValueError(
            f"The image has shape {pixels.shape}. Give one image: (H, W) for grey, (H, W, 3) for "
            "RGB or (H, W, 4) for RGBA."
        )
    return Picture(np.atleast_3d(pixels), *_black_and_white(pixels))


def write_image(path: Path, pixels: np.ndarray) -> None:
    io.imsave(path, pixels, check_contrast=False)


def _black_and_white(pixels: np.ndarray) -> tuple[float, float]:
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return 0.0, float(np.iinfo(pixels.dtype).max)
    low, high = float(pixels.min()), float(pixels.max())
    if not np.isfinite(high - low):
        raise ValueError("The image holds NaN or infinite values. Replace them with a colour.")
    if 0 < high < 1 / 255:  # measurements in some small unit, which would all be black
        return min(low, 0.0), high
    # Other types do not say what white is. Values past it widen the range, so none is clipped.
    white = next((white for white in (1.0, 255.0, 65535.0) if high <= 2 * white), high)
    return min(low, 0.0), max(high, white)
