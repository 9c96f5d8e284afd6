"""Image segmentation by a mixture over each pixel's window. It needs the extra `image`."""

from importlib.util import find_spec

if find_spec("skimage") is None:
    raise ModuleNotFoundError(
        'Images need scikit-image. Install it with: pip install "ppmix[image]"', name="skimage"
    )

from ppmix.image.drawing import draw_boundaries
from ppmix.image.features import window_features
from ppmix.image.rand_index import probabilistic_rand_index
from ppmix.image.segmentation import segment

__all__ = ["draw_boundaries", "probabilistic_rand_index", "segment", "window_features"]
