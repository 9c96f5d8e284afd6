"""A closed-form guide as one vector of independent, standardised coordinates."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, cast

import numpy as np

from ppmix._posterior.charts import base
from ppmix._posterior.charts.base import Chart, Point
from ppmix._posterior.charts.discrete import LevelsChart, RatesChart
from ppmix._posterior.charts.elliptical import EllipticalChart
from ppmix._posterior.charts.groups import GroupsChart
from ppmix._posterior.charts.weights import WeightsChart
from ppmix._posterior.draws import AnyDraws, Draws, SiteDraws
from ppmix.families.abilities import Ellipsoids
from ppmix.guides import (
    Dirichlet,
    EqualWeights,
    FixedTails,
    GammaTails,
    GroupSticks,
    GroupWeights,
    Guide,
    LevelProbabilities,
    MatrixNormalWishart,
    NormalWishart,
    PoissonRates,
    StickBreaking,
)

_CHARTED = (
    *(Dirichlet, EqualWeights, StickBreaking, GroupWeights, GroupSticks),
    *(NormalWishart, MatrixNormalWishart, FixedTails, GammaTails),
    *(LevelProbabilities, PoissonRates),
)


def is_conjugate(guide: Guide) -> bool:
    """Whether `Conjugate` describes every site of a guide, and knows its prior."""
    tails = (factor for factor in guide.factors if isinstance(factor, GammaTails))
    return has_known_prior(guide) and all(factor.rate_prior is None for factor in tails)


def has_known_prior(guide: Guide) -> bool:
    """Whether every factor has a chart. A subclass may have another prior."""
    return all(type(factor) in _CHARTED for factor in guide.factors)


@dataclass(frozen=True, eq=False)
class Conjugate:
    """The charts of a guide's factors, side by side in P coordinates.

    With groups, each group's own coordinates follow those P.
    """

    guide: Guide
    weights: WeightsChart | GroupsChart
    numeric: EllipticalChart | None
    discrete: tuple[Chart, ...]

    @classmethod
    def of(cls, guide: Guide, counts: np.ndarray, total: float) -> Self:
        """For a guide with `has_known_prior`, (K,) rows in the components, and the noise's too."""
        kinds = guide.observation.kinds
        weights: WeightsChart | GroupsChart
        if guide.groups is None:
            weights = WeightsChart.of(guide, counts, total)
        else:
            weights = GroupsChart(start=0, factor=guide.groups)
        start = len(weights.where)
        numeric = None
        if guide.observation.of_amounts is not None:
            numeric = EllipticalChart.of(start, guide.of_amounts, counts, kinds=kinds)
            start += len(numeric.where)
        discrete: list[Chart] = []
        if kinds is not None and kinds.categories is not None:
            levels = cast(LevelProbabilities, guide.factor(LevelProbabilities.roles[0]))
            discrete.append(
                LevelsChart(start=start, factor=levels, categories=kinds.categories, counts=counts)
            )
            start += len(discrete[-1].where)
        if kinds is not None and kinds.counts.size:
            rates = cast(PoissonRates, guide.factor(PoissonRates.roles[0]))
            discrete.append(
                RatesChart(start=start, factor=rates, columns=kinds.counts, counts=counts)
            )
        return cls(guide, weights, numeric, tuple(discrete))

    @property
    def charts(self) -> tuple[Chart, ...]:
        return self.weights, *([] if self.numeric is None else [self.numeric]), *self.discrete

    @property
    def groups(self) -> GroupsChart | None:
        return self.weights if isinstance(self.weights, GroupsChart) else None

    @property
    def size(self) -> int:
        """P."""
        return len(self.scale)

    @cached_property
    def scale(self) -> np.ndarray:
        """(P,)."""
        return np.concatenate([chart.scale for chart in self.charts])

    @cached_property
    def _gamma_shapes(self) -> np.ndarray:
        of_groups = [] if self.groups is None else [self.groups.concentration.ravel()]
        return np.concatenate([*(chart.gamma_shapes for chart in self.charts), *of_groups])

    def sample(self, n: int, rng: np.random.Generator, of_groups: bool = True) -> np.ndarray:
        """n sets of coordinates from the guide; the first P alone unless `of_groups`."""
        return base.drawn(self._gamma_shapes[: None if of_groups else self.size], n, rng)

    def log_density(self, coordinates: np.ndarray) -> np.ndarray:
        """Of all the coordinates under the guide, up to a constant."""
        return base.log_density(self._gamma_shapes, coordinates)

    def point(self, coordinates: np.ndarray) -> Point:
        """The parameters of all the factors, and those of the groups if they have coordinates."""
        points = [chart.point(coordinates[:, chart.where]) for chart in self.charts]
        if self.groups is not None and coordinates.shape[1] > self.size:
            own = coordinates[:, self.size :].reshape(-1, *self.groups.concentration.shape)
            points.append(self.groups.point_of_groups(coordinates[:, self.groups.where], own))
        return Point(
            {name: values for point in points for name, values in point.fields.items()},
            {name: values for point in points for name, values in point.sites.items()},
            np.sum([point.log_ratio for point in points], axis=0),
        )

    def draws(self, point: Point) -> AnyDraws:
        """As `Draws`, if that can hold them."""
        if self.groups is not None or not isinstance(self.guide.observation, Ellipsoids):
            return SiteDraws(point.sites, point.log_ratio)
        fields = point.fields
        df = 2 * fields["shape"] if "shape" in fields else None
        return Draws(fields["weight"], fields["mean"], fields["precision"], df, {}, point.log_ratio)
