"""Image files as arrays of grey or RGB values and any alpha, upright and at their full depth."""

import math
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError
from tifffile import EXTRASAMPLE, PHOTOMETRIC

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_START = b"\x89PNG"
_PNG_DEPTH = slice(24, 25)
# For each kind of TIFF whose samples are amounts of light or ink, how many make a colour.
_SAMPLES_IN_A_COLOUR = {
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
# For each EXIF orientation: whether to mirror left and right, then the quarter turns to the left.
_UPRIGHT = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}


class _UnusableError(ValueError):
    """A sound file that is no picture to segment."""


def read_image(path: Path) -> np.ndarray:
    """(H, W) or (H, W, C): the first frame of a file."""
    with path.open("rb") as file:
        start = file.read(32)
        file.seek(0)
        is_tiff = start.startswith(_TIFF_STARTS)
        is_deep_png = start.startswith(_PNG_START) and start[_PNG_DEPTH] == bytes([16])
        try:
            if is_tiff:
                return _tiff(file)
            return _deep_png(file) if is_deep_png else _by_pillow(file)
        except (_UnusableError, Image.DecompressionBombError) as error:
            raise ValueError(f"{path} cannot be read as an image: {error}") from None
        except (MemoryError, ImportError):
            raise
        except Exception as error:  # each codec has an error type of its own
            cause = f"it may be damaged or cut short ({error})."
            if is_tiff:
                raise ValueError(f"{path} is not an image that can be read: {cause}") from None
            if isinstance(error, UnidentifiedImageError):
                raise ValueError(f"{path} is not an image. Give a PNG, JPEG or TIFF.") from None
            raise ValueError(f"{path} cannot be read as an image: {cause}") from None


def decoded(image: Image.Image) -> np.ndarray:
    """Colours, where the stored values are a palette's indices or inks."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def _by_pillow(file: BinaryIO) -> np.ndarray:
    with Image.open(file) as image:
        return _upright(decoded(image), image.getexif().get(ExifTags.Base.Orientation))


def _deep_png(file: BinaryIO) -> np.ndarray:
    """Pillow would keep only the high byte of each colour."""
    from imagecodecs import png_decode

    with Image.open(file) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        file.seek(0)
        return _upright(png_decode(file.read()), orientation)


def _upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    is_mirrored, turns = _UPRIGHT.get(orientation or 1, (False, 0))
    return np.rot90(pixels[:, ::-1] if is_mirrored else pixels, turns)


def _tiff(file: BinaryIO) -> np.ndarray:
    with tifffile.TiffFile(file) as tiff:
        if not tiff.series:
            raise ValueError("it holds no page")
        series = tiff.series[0]
        page = series.keyframe
        limit = Image.MAX_IMAGE_PIXELS
        if limit and page.imagewidth * page.imagelength > 2 * limit:
            raise _UnusableError(f"it has more than {2 * limit:,} pixels.")
        if series.ndim == 3 and series.axes.endswith("YX") and series.shape[-1] <= 4:
            return series.asarray()  # an (H, W, C) array that was written as H narrow pages
        if _suits_pillow(series):
            return _by_pillow(file)
        pixels = _colours(_first_frame(series), page)
        return _upright(pixels, page.tags.valueof("Orientation"))


def _suits_pillow(series: tifffile.TiffPageSeries) -> bool:
    """Whether the colours are a palette's, YCbCr or Lab, or plain bytes in any compression."""
    page = series.keyframe
    n = _SAMPLES_IN_A_COLOUR.get(PHOTOMETRIC(page.photometric))
    is_one_plane = page.axes in ("YX", "YXS") and "C" not in series.axes
    is_bytes = page.dtype in (np.uint8, np.bool_)
    return n is None or (is_bytes and is_one_plane and page.samplesperpixel == n)


def _first_frame(series: tifffile.TiffPageSeries) -> np.ndarray:
    """(H, W, C) samples. Pages are frames, unless the file says that they are channels."""
    page = series.keyframe
    pages = [0]
    if "C" in series.axes and page.samplesperpixel == 1:
        channel = series.axes.index("C")
        step = math.prod(series.shape[channel + 1 : -2])
        pages = [step * j for j in range(series.shape[channel])]
    # A page is (planes, depth, H, W, samples), and its colours lie along the first or the last.
    planes = series.asarray(key=pages).reshape(-1, *page.shaped[1:])[:, 0]
    return np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def _colours(samples: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    """(H, W, C): grey or RGB, then any alpha, as an array would hold them."""
    n = _SAMPLES_IN_A_COLOUR[PHOTOMETRIC(page.photometric)]
    extras = page.extrasamples
    if not extras and page.samplesperpixel == n + 1:
        extras = (EXTRASAMPLE.UNASSALPHA,)
    alphas = [n + j for j, kind in enumerate(extras) if kind != EXTRASAMPLE.UNSPECIFIED][:1]
    is_premultiplied = EXTRASAMPLE.ASSOCALPHA in extras
    is_ink = page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED)
    is_packed = page.bitspersample < 8 * samples.itemsize
    if samples.dtype.kind in "ub" and (is_premultiplied or is_ink or is_packed):
        samples = samples / np.float32(2**page.bitspersample - 1)

    alpha = samples[..., alphas]
    colours = _bands(np.delete(samples, alphas, axis=-1)) if n == 1 else samples[..., :n]
    if is_ink:
        colours = 1 - colours
    if page.photometric == PHOTOMETRIC.SEPARATED:
        colours = colours[..., :3] * colours[..., 3:]
    if is_premultiplied:
        return colours + (1 - alpha)  # over white
    return np.dstack([colours, alpha])


def _bands(bands: np.ndarray) -> np.ndarray:
    """Measured channels as grey, or as red, green and blue."""
    n = bands.shape[-1]
    if n > 3:
        raise _UnusableError(
            f"it has {n} channels. Read it with tifffile, and pass up to three as an array."
        )
    return np.dstack([bands, np.zeros_like(bands[..., 0])]) if n == 2 else bands
