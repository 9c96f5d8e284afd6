"""`ppmix.segment`: fit a mixture to an image's windows, and read its segments off."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppmix._reading.tracing import ModelFn
from ppmix._util.arguments import check_choice, check_count, check_numbers
from ppmix.fitting import fit
from ppmix.image.features import N_FEATURES, WINDOW, as_windowed, calmest_windows, project
from ppmix.image.picture import ImageLike
from ppmix.image.regions import enlarge, find_regions, shrink
from ppmix.models import DNW, dnw
from ppmix.objectives import Objective
from ppmix.result import Fit

#: The most pixels that the mixture is fitted to. The paper's images have 154,401.
N_PIXELS = {"regions": 4000, "paper": 250_000}
# Larger images are shrunk to about this area, where a window spans a useful share of the scene.
_WORKING_AREA = 150_000
_DITHER = 0.003  # of the colours' standard deviation


def segment(
    image: ImageLike,
    model: ModelFn | None = None,
    objective: str | Objective = "vb",
    *,
    protocol: str = "regions",
    detail: float = 1.0,
    max_components: int = 10,
    n_pixels: int | None = None,
    seed: Any = 0,
) -> np.ndarray:
    """Segment an image. Returns (H, W) integer labels from 0, the largest segment first.

    A mixture is fitted to the pixels' 7 x 7 windows of Lab colour, reduced to 8 dimensions.

    Args:
        image: a path, a Pillow image, or an array: (H, W) grey, (H, W, 3) RGB or (H, W, 4) RGBA.
        model: as in `ppmix.fit`.
        objective: as in `ppmix.fit`.
        protocol: "regions" gives connected regions, told apart by the components that they use.
            "paper" gives each pixel its most probable component, as Shi, Tu and Xu (2011) do.
        detail: above 1 keeps more and smaller regions, below 1 fewer.
        max_components: the components that the mixture starts with. Those that starve are dropped.
        n_pixels: the most pixels that the mixture is fitted to: 4,000, or 250,000 for "paper".
        seed: of the sample of pixels and of the start.

    Example:
        >>> halves = np.repeat([[0.2, 0.8]], 40, axis=0).repeat(20, axis=1)
        >>> np.unique(ppmix.segment(halves)).tolist()
        [0, 1]
    """
    check_choice("protocol", protocol, tuple(N_PIXELS))
    check_numbers("detail", detail, low=0)
    if np.ndim(detail):
        raise ValueError(f"detail must be one number, not {detail!r}.")
    if protocol == "paper" and detail != 1:
        raise ValueError("detail sets how far regions are joined, and the paper joins none.")
    check_count("max_components", max_components)
    n_pixels = N_PIXELS[protocol] if n_pixels is None else n_pixels
    check_count("n_pixels", n_pixels, least=100)
    lab = as_windowed(image).lab()
    mixture = _Mixture(model, objective, max_components, n_pixels, np.random.default_rng(seed))
    labels = _components(lab, mixture) if protocol == "paper" else _regions(lab, mixture, detail)
    return _by_size(labels)


class _Mixture(NamedTuple):
    """How the mixture is fitted."""

    model: ModelFn | None
    objective: str | Objective
    max_components: int
    n_pixels: int
    rng: np.random.Generator

    def choose_pixels(self, lab: np.ndarray) -> np.ndarray:
        n = lab.shape[0] * lab.shape[1]
        if n <= self.n_pixels:
            return np.arange(n)
        return np.sort(self.rng.choice(n, self.n_pixels, replace=False))

    def fit(self, x: np.ndarray, tol_per_pixel: float) -> Fit:
        return fit(
            x,
            _of_colours(self.model),
            self.objective,
            max_components=self.max_components,
            weighting="counts",  # a flat area is as large as it looks
            search="prune",
            tol=tol_per_pixel * len(x),
            seed=self.rng,
        )


def _of_colours(model: ModelFn | None) -> ModelFn:
    """Black, white and the few shades of a drawing are colours like any other."""
    model = dnw() if model is None else model
    return replace(model, kinds="numeric") if isinstance(model, DNW) else model


def _components(lab: np.ndarray, mixture: _Mixture) -> np.ndarray:
    if _is_plain(lab):
        return np.zeros(lab.shape[:2], int)
    chosen = mixture.choose_pixels(lab)
    x = project(lab, chosen).reshape(-1, N_FEATURES)
    best = mixture.fit(x[chosen], tol_per_pixel=1e-4).predict(x)
    best += 1  # a noise component is -1
    return best.reshape(lab.shape[:2])


def _regions(lab: np.ndarray, mixture: _Mixture, detail: float) -> np.ndarray:
    factor = round(np.sqrt(lab.shape[0] * lab.shape[1] / _WORKING_AREA))
    if factor > 1:
        return enlarge(_regions(shrink(lab, factor), mixture, detail), factor, lab)
    if _is_plain(lab):
        return np.zeros(lab.shape[:2], int)
    chosen = mixture.choose_pixels(lab)
    x = project(lab, chosen).reshape(-1, N_FEATURES)[calmest_windows(lab)]
    # A flat area is one point many times over, on which a component would collapse.
    dither = (
        _DITHER
        * WINDOW
        * lab.std((0, 1), dtype=float).max()
        * mixture.rng.standard_normal((len(chosen), N_FEATURES))
    )
    probabilities = mixture.fit(x[chosen] + dither, tol_per_pixel=1e-3).predict_proba(x)
    return find_regions(lab, probabilities, detail)


def _is_plain(lab: np.ndarray) -> bool:
    """Whether there is one colour, to within a third of a 16-bit step."""
    return all(np.ptp(channel) < 5e-4 for channel in np.moveaxis(lab, -1, 0))


def _by_size(labels: np.ndarray) -> np.ndarray:
    rank = np.argsort(np.argsort(-np.bincount(labels.ravel()), kind="stable"))
    return rank.astype(np.int32)[labels]
