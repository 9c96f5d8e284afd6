"""What some factors can do besides. Whatever needs one asks `isinstance(factor, Ability)`."""

from abc import abstractmethod
from typing import Self

import numpy as np

from ppmix.families.records import OwnStatistics
from ppmix.guides.factor import Factor, Learned, Tilt


class Learns(Factor):
    """It fits hyper-parameters that follow `numpyro.param` sites, and lists them in `learned`.

    A param that feeds any other factor sends that block to the general route.
    """

    @abstractmethod
    def claim(self, name: str, how: Learned) -> bool:
        """Whether `learn` can fit the field `name` when it follows a param in this way."""

    @abstractmethod
    def follow(self, how: Learned, value: np.ndarray, moved: Factor) -> Self | None:
        """The factor set to learn a param of ones that multiplies several fields, if it can.

        `moved` is the factor that the model gives where the param has `value`.
        """

    @abstractmethod
    def learn(self) -> Self:
        """The H-step: fit the `learned` hyper-parameters to `q`."""

    @abstractmethod
    def has_joint_mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> bool:
        """Whether a point and the `learned` hyper-parameters have a maximum together."""

    @abstractmethod
    def inherit(self, other: Factor) -> Self:
        """This prior with the values that a reading of it at another K has learned."""


class Rescales(Factor):
    """Each of its precisions can be multiplied by a number, to speed up a Student-t's fit."""

    @abstractmethod
    def scaled(self, by: np.ndarray) -> Self:
        """With each T times its entry of `by`, and the covariance of the means as it was."""

    @abstractmethod
    def scale_terms(self) -> tuple[np.ndarray, np.ndarray] | None:
        """(K,) P and C such that `scaled(t)` lowers the penalty by P ln t - C (t - 1).

        None if the components share their precision.
        """


class Refines(Factor):
    """In the search it climbs a cheap likeness of its objective, and the real one in the end."""

    @abstractmethod
    def refined(self) -> Self:
        """The factor that climbs the real one from here."""
