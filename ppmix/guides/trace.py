"""One run of a model, as the factors see it when they look for their prior."""

from typing import Any, NamedTuple

import numpy as np

from ppmix._util.blocks import TOLERANCE, close


class Site(NamedTuple):
    """A latent sample site, without its distribution."""

    name: str
    shape: tuple[int, ...]
    event_dim: int


class Latent(NamedTuple):
    """A latent sample site in one run."""

    site: Site
    prior: Any  # its distribution, unwrapped
    value: np.ndarray

    def parameter(self, name: str) -> np.ndarray:
        """A parameter of an elementwise prior: one number if all entries agree, else in full."""
        values = np.asarray(getattr(self.prior, name), dtype=float)
        if values.size and (values == values.flat[0]).all():
            return np.asarray(values.flat[0])
        return np.broadcast_to(values, self.site.shape)


class Trace(NamedTuple):
    """The latent sites at made-up values, and the mixture that the model built from them."""

    latents: tuple[Latent, ...]
    weights: np.ndarray  # (K,), or (K + 1,) with noise
    n_components: int
    parameters: dict[str, Any]  # the components', each with K first
    tolerance: float = TOLERANCE

    @property
    def means(self) -> np.ndarray:
        """(K, d). This and the next three are the parameters of Gaussians and Student-t's."""
        return self.parameters["means"]

    @property
    def precisions(self) -> np.ndarray:
        """(K, B, b, b) blocks."""
        return self.parameters["precisions"]

    @property
    def df(self) -> np.ndarray | None:
        """(K,)."""
        return self.parameters["df"]

    @property
    def rate(self) -> np.ndarray | None:
        """(K,) of the latent scales; None where it is df / 2."""
        return self.parameters["rate"]

    def of_type(self, *kinds: type) -> list[Latent]:
        """The sites whose prior is exactly one of `kinds`. A subclass may have another density."""
        return [latent for latent in self.latents if type(latent.prior) in kinds]

    def find(self, value: np.ndarray, *kinds: type) -> Latent | None:
        """The site with a prior of these kinds that holds `value`, in whatever shape."""
        for latent in self.of_type(*kinds):
            if latent.value.size == value.size and self.close(latent.value.ravel(), value.ravel()):
                return latent
        return None

    def close(self, one: np.ndarray, other: np.ndarray) -> bool:
        return close(one, other, self.tolerance)


def changed(one: dict[str, Any], other: dict[str, Any], tolerance: float = TOLERANCE) -> list[str]:
    """The names at which two sets of hyper-parameters differ."""
    return [name for name, value in one.items() if not agree(value, other[name], tolerance)]


def agree(one: Any, other: Any, tolerance: float) -> bool:
    """Whether two hyper-parameters, either of which may be None, have one shape and are close."""
    if one is None or other is None or np.shape(one) != np.shape(other):
        return one is other
    return close(np.asarray(one, dtype=float), np.asarray(other, dtype=float), tolerance)


def shared(values: np.ndarray) -> np.ndarray:
    """Per-component values, cut to one entry on the first axis if the components all agree."""
    return values[:1] if close(values, values[:1], 1e-7) else values


def param_value(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A hyper-parameter in the shape of its param, which may be just a matrix's diagonal."""
    values = np.asarray(values)
    if values.size != np.prod(shape):
        values = values.diagonal(axis1=-2, axis2=-1)
    return values.reshape(shape)
