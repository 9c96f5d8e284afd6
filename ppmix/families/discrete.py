"""What the families of categories and of counts share. Each is fitted as a part of a `Product`."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from ppmix.families.records import Array, Chunk, Namespace

#: (K, ...) arrays by name: what the factors expect, or sums over the rows.
Arrays = dict[str, Array]


class Discrete(ABC):
    """Cells whose log density is coefficients @ features(row). A subclass is a frozen dataclass.

    Its sums are the (K, P) weighted sums of those features, none of which is ever negative.
    """

    #: Of its factor. Its sums, and its encoded cells among a chunk's extras, have this name too.
    role: ClassVar[str]

    @property
    @abstractmethod
    def n_features(self) -> int:
        """P."""

    @property
    @abstractmethod
    def n_parameters(self) -> int:
        """Of each component."""

    @abstractmethod
    def coefficients(self, terms: Arrays) -> np.ndarray:
        """(K, P) of E ln p(row | component) under the guide."""

    @abstractmethod
    def features(self, xp: Namespace, chunk: Chunk) -> Array:
        """(P, rows): a matrix, or anything that multiplies as one."""

    @abstractmethod
    def log_predictive(self, xp: Namespace, terms: Arrays, chunk: Chunk) -> Array:
        """(K, rows) ln E p(row | component)."""

    @abstractmethod
    def at_point(self, terms: Arrays) -> Arrays:
        """Its terms at the guide's means."""

    @abstractmethod
    def distances(self, terms: Arrays) -> np.ndarray:
        """(K, K) Bhattacharyya distances between the components."""

    @abstractmethod
    def roots(self, terms: Arrays) -> np.ndarray:
        """(K, ...) coordinates in which half a small squared gap is that distance."""

    @abstractmethod
    def imagined(
        self, terms: Arrays, sums: np.ndarray, rows: np.ndarray, reach: float
    ) -> np.ndarray:
        """Signed sums, plus at least (K,) `rows` from the components themselves.

        There are so many that no parameter falls by more than the factor `reach`.
        """

    def log_density(self, xp: Namespace, coefficients: Array, chunk: Chunk) -> Array:
        """(K, rows)."""
        return coefficients @ self.features(xp, chunk)

    def accumulate(self, xp: Namespace, chunk: Chunk, weight: Array) -> Array:
        """(K, P), from (K, rows) weights."""
        return (self.features(xp, chunk) @ weight.T).T
