"""The records of the autodiff family. A point has the P unconstrained coordinates of all sites."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppmix.data.rows import Rows

Extras = dict[str, np.ndarray]
#: The log density of what a component cannot give. A label's mask lies lower still.
NO_DENSITY = -1e200


class Program(Protocol):
    """A model's likelihood at one K, compiled. C is K, or K + 1 with noise."""

    @property
    def site(self) -> str:
        """The name of the observed site."""

    @property
    def trial_points(self) -> np.ndarray:
        """(m, P) points far apart: a row that has no density at any of them never has one."""

    def log_joint(self, point: np.ndarray, x: np.ndarray, extras: Extras) -> np.ndarray:
        """(C, n) ln p(row, component), or `NO_DENSITY`."""

    def gradient(
        self, point: np.ndarray, x: np.ndarray, extras: Extras, weight: np.ndarray
    ) -> np.ndarray:
        """(P,) of the sum of `log_joint` times the (C, n) weights."""

    def draw(self, point: np.ndarray, extras: Extras, z: np.ndarray, seed: int) -> np.ndarray:
        """(n, d) new rows, from the (n,) components z."""

    def row_means(self, point: np.ndarray, extras: Extras, n: int) -> np.ndarray | None:
        """(n, K, d) the components' means for n rows; None if they have none."""

    def weights(self, point: np.ndarray, extras: Extras, n: int) -> np.ndarray:
        """(n, C) those of rows with these extras, or (1, C) if they are the same for all."""


class Moments(NamedTuple):
    """Of each component over its rows: by the model where that has them, or else as observed."""

    means: np.ndarray  # (K, d)
    covariances: np.ndarray  # (K, d, d)
    has_means: bool
    has_covariances: bool


class Position(NamedTuple):
    """The components at one point.

    The model's densities hold its own weights, which may vary by row. So `weight` is an average,
    and the pass's `log_weight` only counts as far as it departs from `own_log_weight`.
    """

    weight: np.ndarray  # (K,)
    log_weight: np.ndarray
    own_log_weight: np.ndarray
    point: np.ndarray  # (P,)
    size: int  # the K of the model that has this point
    order: np.ndarray  # (K,) which of its components these are
    own: np.ndarray  # (K, b) coordinates that each has to itself, to tell if two coincide
    own_sd: np.ndarray
    axes: np.ndarray | None = None  # (m, P) directions of one standard deviation
    probes: np.ndarray | None = None  # (m, P) where a sweep takes gradients; None is at `point`
    draws: np.ndarray | None = None  # (S, P) of a finished posterior
    moments: Moments | None = None  # of a finished fit
    memo: Any = None  # the factor's own, from which it can go on
    log_noise: float | None = None
    owner: np.ndarray | None = None

    def take(self, index: np.ndarray) -> "Position":
        names = ("weight", "log_weight", "own_log_weight", "order", "own", "own_sd", "owner")
        taken = self._replace(
            **{name: v[index] for name in names if (v := getattr(self, name)) is not None}
        )
        if self.moments is None:
            return taken
        means, covariances, *rest = self.moments
        return taken._replace(moments=Moments(means[index], covariances[index], *rest))

    @property
    def points(self) -> np.ndarray:
        """(S, P) those that a prediction averages over."""
        return self.point[None] if self.draws is None else self.draws

    @property
    def is_whole(self) -> bool:
        """Whether these are all of the model's components, in its order."""
        return np.array_equal(self.order, np.arange(self.size))


class Assignment(NamedTuple):
    """A start: some rows shared out among the components, which have no parameters yet."""

    rows: Rows
    chances: np.ndarray  # (K, n); what a row lacks of 1 is noise, or is left open
    log_noise: float | None = None
    owner: np.ndarray | None = None

    @property
    def weight(self) -> np.ndarray:
        count = self.chances @ self.rows.weights + 1e-9
        return count / count.sum()

    @property
    def log_weight(self) -> np.ndarray:
        return np.log(self.weight)

    def take(self, index: np.ndarray) -> "Assignment":
        owner = None if self.owner is None else self.owner[index]
        return self._replace(chances=self.chances[index], owner=owner)

    def moments(self) -> Moments:
        """Of the rows themselves. Each covariance has one row of the overall variances in it."""
        x = self.rows.x
        x = np.where(np.isnan(x), np.nanmean(x, axis=0), x)
        mass = self.chances * self.rows.weights + 1e-12
        count = mass.sum(1)
        means = mass @ x / count[:, None]
        scatter = np.array([(x - mean).T * w @ (x - mean) for mean, w in zip(means, mass)])
        common = np.diag(scatter.sum(0).diagonal() / count.sum() + 1e-12 * x.var(0) + 1e-200)
        return Moments(means, (scatter + common) / (count + 1)[:, None, None], False, False)


class Gradients(NamedTuple):
    """The statistics of a sweep, which hold only near its point."""

    at: Any  # a `Position`, or an `Assignment`
    count: np.ndarray  # type: ignore[assignment]  # (K,) the sum of the responsibilities
    share: np.ndarray  # (K,) the sum of the objective's weights; (K + 1,) with noise
    gradients: np.ndarray  # (m, P) at each probe, with the weights that the rows have at the point
    value: float  # the sum of the objective's row values
    total: float  # N
    has_collapsed: bool = False  # whether a component's density grows without end on tied rows
    again: Callable[[Position], "Gradients"] | None = None  # the same sweep, at other components

    def take(self, order: np.ndarray) -> "Gradients":
        share = np.concatenate([self.share[order], self.share[len(self.count) :]])
        return self._replace(at=self.at.take(order), count=self.count[order], share=share)
