"""What some families can do besides. Whatever needs one asks `isinstance(family, Ability)`."""

from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.families.base import Family
from ppmix.families.records import OwnComponents, OwnStatistics

_Ability = TypeVar("_Ability")


@runtime_checkable
class Ellipsoids(Protocol):
    """Its components are means and precisions, so the search can move them as they are.

    Any other family is moved through Gaussians fitted to its embedded rows. Intervals, draws and
    the route for priors without a closed form rest on this too.
    """

    def like(self, weight: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> OwnComponents:
        """The components that are nearest to these Gaussians, whose covariances are blocks."""

    def at_means(self, means: np.ndarray, summary: Summary) -> OwnComponents:
        """Equal components of a typical width."""

    def left_out(
        self, at: OwnComponents, distance: np.ndarray, held: np.ndarray, rows: np.ndarray, nu: Any
    ) -> np.ndarray:
        """(K, n) what each log density gains when its row is left out of the components."""


@runtime_checkable
class Structured(Protocol):
    """Its records are the elliptical ones, whether or not its rows have covariates or errors."""

    @property
    def structure(self) -> Any:
        """The `Structure` of the precisions."""


@runtime_checkable
class Regresses(Protocol):
    """Its components are ellipsoids about lines, before any errors of the rows.

    The search moves them as Gaussians over the r whitened covariates and the cells together.
    """

    @property
    def n_slopes(self) -> int:
        """r, which is 0 without covariates."""

    def joint(self, stats: OwnStatistics) -> tuple[np.ndarray, np.ndarray]:
        """The means of those Gaussians, and their covariances as blocks."""

    def conditional(self, joint: OwnComponents) -> OwnComponents:
        """The components of such Gaussians."""


class Frame(Protocol):
    """Statistics as vectors in which the Fisher metric, at one state, is the plain one."""

    n_followers: int  # the leading entries, which follow from the rest and have no length
    size: int
    holds_some: bool  # whether some parameters are left to plain steps

    def step(
        self, start: OwnStatistics, swept: OwnStatistics, guide: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where a step began and where it ended, given the guide that it swept with."""

    def beyond(self, move: np.ndarray) -> OwnStatistics | None:
        """The statistics this far past the last step's end; None if they are impossible."""


@runtime_checkable
class Extrapolates(Protocol):
    """A crawling ascent can be extrapolated."""

    def frame(self, stats: OwnStatistics, guide: Any) -> Frame: ...


@runtime_checkable
class Harmony(Protocol):
    """BYY can climb on its signed statistics."""

    def imagined(self, stats: OwnStatistics, size: float, reach: float) -> OwnStatistics:
        """With rows from the current components added, so that an update goes `size` of the way."""

    def n_effective(self, count: np.ndarray, prior_rows: float, n_each: float) -> np.ndarray:
        """(K,) by how many nats each component's fitted rows outscore new ones."""


@runtime_checkable
class Fisher(Protocol):
    """MML knows its Fisher information."""

    def log_det_power(self, k: int) -> float:
        """The power of each component's |T| in |F|^(-1/2)."""


@runtime_checkable
class Conditions(Protocol):
    """Some columns can be predicted from the others, and its kernel has `expected_rows`.

    In any other family, missing cells are imputed as if the columns were independent.
    """

    @property
    def cell(self) -> np.ndarray | None:
        """(d,) steps that its densities, unlike its regressions, are no narrower than."""

    def condition(self, at: OwnComponents, row: np.ndarray) -> tuple[Family, OwnComponents]:
        """The components over the NaN cells of a (d,) row, with their weights as they were."""


@runtime_checkable
class Marginalises(Protocol):
    """Some of its columns can be integrated out."""

    def marginal(self, at: OwnComponents, kept: np.ndarray) -> tuple[Family, OwnComponents]:
        """The predictive components over the columns where the (d,) `kept` is True."""


@runtime_checkable
class Widens(Protocol):
    """A row that is far out in some cells spreads more in the others. Its kernel can `measure`."""

    def widening(self, at: OwnComponents, distance: np.ndarray, other: np.ndarray) -> np.ndarray:
        """(n, K) the ratio of those spreads, at two (n, K) squared distances in the same cells."""


@runtime_checkable
class Projects(Protocol):
    """Its marginals have a closed form. Those of any other family are found from draws."""

    def cdf(
        self, at: OwnComponents, direction: np.ndarray, values: np.ndarray, extras: dict[str, Any]
    ) -> np.ndarray | None:
        """(K, n) P(direction @ row <= value | component); None if there is no closed form.

        `direction` is (d,), and each of the extras has n entries or one.
        """


@runtime_checkable
class Differentiates(Protocol):
    """Its kernel runs programs of its own, one for each K, and its sums are gradients.

    So the pass stays on NumPy, the search visits few K's, and a move is a set of responsibilities.
    """

    @property
    def is_discrete(self) -> bool:
        """Whether all its rows lie on a grid."""

    def has_moments(self, at: OwnComponents) -> tuple[bool, bool]:
        """Whether the model gives means, and covariances. If not, `moments` has its rows'."""

    def row_weights(self, at: OwnComponents, extras: dict[str, np.ndarray]) -> np.ndarray:
        """(n, K) the weights of rows with these extras, or (1, K) for all. Any noise is last."""

    def row_means(self, at: OwnComponents, rows: Rows) -> np.ndarray:
        """(n, K, d) each component's mean, for rows with these extras."""

    def with_programs(self, programs: Any) -> Family:
        """With the function that gives the model's program at each K."""

    def assigned(
        self, rows: Rows, chances: np.ndarray, total: float, owner: np.ndarray | None
    ) -> OwnStatistics:
        """A start with these (K, n) responsibilities, for rows that stand for `total`."""

    def scores(self, at: OwnComponents, rows: Rows) -> np.ndarray:
        """(K, n, m) derivatives of each ln p(row, component), by m standardised coordinates."""

    def predictors(self, rows: Rows) -> np.ndarray:
        """(n, p) the extras on which a component's place may depend."""


def required(family: Family, ability: type[_Ability] | Any, purpose: str) -> Any:
    """The family, if it has the ability."""
    if not isinstance(family, ability):
        raise ValueError(f"{purpose} is not available for {type(family).__name__} components.")
    return family
