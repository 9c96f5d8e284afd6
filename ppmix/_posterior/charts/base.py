"""The protocol of a chart: one factor's guide, as a function of independent coordinates.

Each coordinate is a standard normal, or a Gamma's logarithm measured from its mode and scaled so
that the guide's curvature is 1.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ppmix._posterior.draws import Sites
from ppmix._posterior.terms import Term
from ppmix.data.rows import Rows
from ppmix.families.records import Array


class Point(NamedTuple):
    """A factor's parameters at S sets of coordinates."""

    fields: dict[str, Array]  # each (S, K, ...): what the factor would expect, were it that point
    sites: Sites
    log_ratio: np.ndarray  # (S,) ln prior - ln guide


class Scores(NamedTuple):
    """The complete-data score of n rows, given that they are in one component."""

    where: np.ndarray  # (p,) the coordinates at which it is not 0
    expected: np.ndarray  # (n, p) over whatever else the rows hide
    covariance: tuple[Term, ...] = ()  # over the same, summed with the rows' weights


@dataclass(frozen=True, eq=False, kw_only=True)
class Chart(ABC):
    start: int  # the place of its first coordinate, among those of the whole guide

    @property
    @abstractmethod
    def gamma_shapes(self) -> np.ndarray:
        """(p,) the shape of each coordinate's Gamma; 0 for a normal."""

    @abstractmethod
    def point(self, coordinates: np.ndarray) -> Point:
        """At (S, p) coordinates of its own."""

    @abstractmethod
    def scores(self, k: int, rows: Rows) -> Scores | None:
        """Of weighted rows in component k, or in the noise; None if it has no part in those."""

    def hides(self, rows: Rows) -> np.ndarray | bool:
        """(n,) the rows of which the guide counts more than is known once their component is."""
        return False

    @cached_property
    def scale(self) -> np.ndarray:
        """(p,) what one unit of each coordinate is. Its square is about one row's curvature."""
        return self.gamma_shapes**-0.5

    @cached_property
    def where(self) -> np.ndarray:
        """(p,) the places of its coordinates."""
        return self.start + np.arange(self.gamma_shapes.size)


def drawn(gamma_shapes: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """(n, p) coordinates from the guide."""
    is_gamma = gamma_shapes > 0
    shape = gamma_shapes[is_gamma]
    # A Gamma of small shape underflows, so its logarithm is drawn.
    log = np.log(rng.gamma(shape + 1, size=(n, len(shape))) / shape)
    log -= rng.exponential(size=log.shape) / shape
    coordinates = rng.standard_normal((n, len(is_gamma)))
    coordinates[:, is_gamma] = log * np.sqrt(shape)
    return coordinates


def log_density(gamma_shapes: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Of (n, p) coordinates under the guide, up to a constant."""
    is_gamma = gamma_shapes > 0
    log = coordinates[:, is_gamma] / np.sqrt(gamma_shapes[is_gamma])
    squares = (coordinates[:, ~is_gamma] ** 2).sum(1)
    return (log - np.expm1(log)) @ gamma_shapes[is_gamma] - squares / 2
