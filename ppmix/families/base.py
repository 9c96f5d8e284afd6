"""The protocol of a family of components."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import numpyro.distributions as dist

from ppmix.data.kinds import Kinds
from ppmix.data.rows import Batch, Rows
from ppmix.data.summary import Summary, summarise
from ppmix.distributions import NoiseBox, unwrap
from ppmix.families.covariances import Covariances
from ppmix.families.records import (
    Counts,
    Kernel,
    OwnComponents,
    OwnStatistics,
    Request,
    occupied,
)


class Likelihood(NamedTuple):
    """The observed site in one run of a model."""

    family: "Family"
    n_components: int
    weights: np.ndarray  # (K,), or (K + 1,) with noise
    parameters: dict[str, Any]  # the components', each with K first


class Family(ABC):
    """A kind of component: all that the pass, the search and a fit know of a likelihood.

    A subclass is a frozen dataclass with the field `n_columns`. Start from `PlainFamily`, unless
    the family needs records and arithmetic of its own to be fast.
    """

    #: The blocks of its parameters, each of which a `Factor` with that role fits.
    roles: ClassVar[tuple[str, ...]]
    #: Whether a row may hold NaN, which its density and its sums must then leave out.
    takes_missing_cells: ClassVar[bool] = False

    n_columns: int
    #: The size of the matrices that multiply each row, by which the pass lays out its chunks.
    block_size: int = 1
    #: The density of a background component.
    noise: NoiseBox | None = None
    #: (d,) steps to which the columns were rounded, where its density allows for that.
    resolution: np.ndarray | None = None
    #: Which columns are categories and counts. None if one family describes them all.
    kinds: Kinds | None = None

    @abstractmethod
    def draw(self, terms: Any, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(n, d) new rows, from the (n,) components z."""

    @abstractmethod
    def moments(self, terms: Any) -> tuple[np.ndarray, np.ndarray]:
        """The (K, d) means and (K, d, d) covariances of the components."""

    @abstractmethod
    def n_parameters(self, k: int) -> int:
        """The number of free parameters in k components, their weights aside."""

    def draw_given(
        self, terms: Any, z: np.ndarray, extras: dict[str, np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        """`draw`, for a family whose rows depend on their extras."""
        return self.draw(terms, z, rng)

    def embed(self, x: np.ndarray) -> np.ndarray:
        """(n, m) coordinates of (n, d) rows in which a component is roughly Gaussian.

        Starts and moves are sought there.
        """
        return x

    def coordinates(self, rows: Rows) -> np.ndarray:
        """`embed` of rows in memory. A family whose rows have extras may use those as well."""
        return self.embed(rows.x)

    def extras_for(self, x: Any, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The `given` extras of new rows, with any of its own. `x` is None for rows to be drawn."""
        return given

    def embedded_summary(self, embedded: Rows, summary: Summary) -> Summary:
        """That of the sample's `coordinates`, given that of the rows."""
        return summarise(embedded).summary

    def check_rows(self, rows: Rows, missing: bool) -> None:
        """Raise a ValueError for rows that it cannot take. `missing` is whether any cell is NaN."""
        if missing and not self.takes_missing_cells:
            raise ValueError(f"x has missing cells, which {type(self).__name__} cannot fit.")

    # Reading a model

    @classmethod
    @abstractmethod
    def read(cls, observed: dist.Distribution) -> Likelihood | None:
        """The observed site's distribution in this family's terms; None if it is of another."""

    def conformed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The parameters of another run in this family's form, which their values may not show."""
        return parameters

    def signature(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Numbers by which a saved fit knows its model again."""
        return parameters

    def declared(self, observed: dist.Distribution, missing: bool) -> dist.Distribution:
        """The distribution of one row in `fit.model`."""
        return unwrap(observed)

    def roles_in(self, parameters: dict[str, Any]) -> tuple[str, ...]:
        """Those of `roles` that a model with these parameters has."""
        return self.roles

    # The data pass

    def encoded(self, batch: Batch) -> Batch:
        """With further extras for its kernel. They are worked out once, and kept with the rows."""
        return batch

    def statistics_for(self, roles: tuple[str, ...], stats: OwnStatistics) -> OwnStatistics:
        """What the factor of these roles takes of a sweep's record."""
        return stats

    @abstractmethod
    def components(self, **expected: Any) -> OwnComponents:
        """The record of what a guide's factors expect."""

    @abstractmethod
    def terms(self, at: OwnComponents) -> Any:
        """What `draw` and `moments` take of such a record."""

    @abstractmethod
    def prepare(self, at: OwnComponents, request: Request) -> tuple[Kernel, Any]:
        """The arithmetic for a pass, and the arrays that it takes."""

    @abstractmethod
    def statistics(
        self, at: OwnComponents, prepared: tuple[Any, Any], counts: Counts, sums: Any
    ) -> OwnStatistics:
        """The record of a sweep. `sums` has an entry for each slot."""

    # The search

    @abstractmethod
    def guess(self, rows: Rows, k: int, summary: Summary) -> OwnComponents:
        """k components to take the first statistics at, from rows of which most have a label."""

    @property
    def n_rounds(self) -> int:
        """How often an update alternates the H-step and the factors' own steps."""
        return 1

    def n_distinct(self, stats: OwnStatistics, n_classes: int) -> int:
        """How many unlabelled components hold rows, if those that coincide count once."""
        held = occupied(stats.count, n_classes)
        means, widths = (part[held] for part in self.locations(stats.at))
        gaps = ((means - means[:, None]) / widths) ** 2 + np.log(widths / widths[:, None]) ** 2
        rows = np.minimum(stats.count[held], stats.count[held, None])
        return len(held) - int(np.tril(gaps.sum(2) * rows < 1, -1).any(1).sum())

    def locations(self, at: OwnComponents) -> tuple[np.ndarray, np.ndarray]:
        """The (K, d) means, and a (K, d) width about each."""
        means, covariances = self.moments(self.terms(at))
        return means, np.sqrt(covariances.diagonal(axis1=1, axis2=2))

    def rounding_error(self, stats: OwnStatistics) -> float:
        """How many nats of a sweep's value float64 leaves open."""
        return 0.0

    def n_shrunk(self, count: np.ndarray, prior_rows: float) -> float:
        """How many of the parameters a prior of so many rows decides, in place of the rows."""
        return 0.0

    def at_point(self, at: OwnComponents) -> OwnComponents:
        """The components at the guide's means, without its uncertainty."""
        return at

    # A finished fit

    def predictive(self, at: OwnComponents, cell: np.ndarray) -> tuple["Family", OwnComponents]:
        """The posterior predictive distribution. `cell` is (d,) steps of rounding, or 0."""
        return self, at

    def covariances(self, terms: Any) -> Covariances:
        """Those of `moments`. A family with a structure gives them without d x d matrices."""
        return Covariances(self.moments(terms)[1][:, None])

    def degrees_of_freedom(self, at: OwnComponents) -> np.ndarray | None:
        """(K,) for components with heavy tails."""
        return None

    def name(self, at: OwnComponents) -> str:
        return type(self).__name__

    def with_resolution(self, steps: np.ndarray | None) -> Self:
        """With another dither, for a family that has the field `resolution`."""
        return replace(self, resolution=steps)  # type: ignore[type-var]

    @property
    def column_kinds(self) -> Kinds | None:
        """Its `kinds`, or those of a model whose rows it describes as a whole."""
        return self.kinds

    @property
    def of_amounts(self) -> "Family | None":
        """The family of the numeric columns: itself, unless it has `kinds`."""
        return self

    @property
    def structure_name(self) -> str:
        """How the columns depend on each other within a component."""
        return "-"


FAMILIES: list[type[Family]] = []
_FamilyType = TypeVar("_FamilyType", bound=type[Family])


def register(family: _FamilyType) -> _FamilyType:
    """Class decorator: try this family, before earlier ones, whenever a model is read."""
    FAMILIES.insert(0, family)
    return family


def read(observed: dist.Distribution) -> Likelihood | None:
    """An observed site's distribution, as the first registered family that knows it reads it."""
    return next(filter(None, (family.read(observed) for family in FAMILIES)), None)
