"""The family of rows whose cells are of several kinds."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist
from scipy.spatial.distance import cdist

from ppmix.data.categories import one_hot
from ppmix.data.kinds import Kinds
from ppmix.data.rows import Batch, Rows
from ppmix.data.summary import Summary, plain_summary
from ppmix.distributions import ProductMixture, ProductNoise, unwrap
from ppmix.families.abilities import (
    Conditions,
    Ellipsoids,
    Fisher,
    Harmony,
    Marginalises,
    Projects,
    required,
)
from ppmix.families.base import Family, Likelihood, read, register
from ppmix.families.categorical import Categorical
from ppmix.families.counts import Poisson
from ppmix.families.covariances import Covariances
from ppmix.families.discrete import Discrete
from ppmix.families.product import moments
from ppmix.families.product.conditioning import remainder
from ppmix.families.product.frame import ProductFrame
from ppmix.families.product.kernel import AMOUNT_ERRORS, LOG_SLOPE, ProductKernel, Terms
from ppmix.families.product.records import Parts, PartSums
from ppmix.families.records import AMOUNTS, Counts, OwnComponents, OwnStatistics, Request, occupied

_DISCRETE_TERMS = ("probabilities", "log_probabilities", "rates", "log_rates", "rate_shapes")
_FIRST_NOISE_WEIGHT = 0.05
# As if their coordinates were rounded, so that the gaps between a few values are no cuts.
_DISCRETE_STEP = 2.5


@register
@dataclass(frozen=True, eq=False)
class Product(Family):
    """Within a component the amounts, each category and each count are independent.

    Any family describes the amounts, with its own factors. Its `terms` are `Parts`, and its
    statistics are `PartSums`.
    """

    roles = (Categorical.role, Poisson.role)
    takes_missing_cells = True

    numeric: Any  # the `Family` of the amounts; None without numeric columns
    noise: ProductNoise | None = field()  # type: ignore[assignment]
    kinds: Kinds = field()

    @cached_property
    def discrete(self) -> tuple[Discrete, ...]:
        parts: list[Discrete] = []
        if self.kinds.categories is not None:
            parts.append(Categorical(tuple(self.kinds.categories.sizes.tolist())))
        if self.kinds.counts.size:
            parts.append(Poisson(len(self.kinds.counts)))
        return tuple(parts)

    @property
    def n_columns(self) -> int:  # type: ignore[override]
        return self.kinds.n_columns

    @property
    def block_size(self) -> int:  # type: ignore[override]
        return 1 if self.numeric is None else self.numeric.block_size

    @property
    def resolution(self) -> np.ndarray | None:  # type: ignore[override]
        return None if self.numeric is None else self.kinds.widened(self.numeric.resolution)

    @property
    def cell(self) -> np.ndarray | None:
        return self.kinds.widened(getattr(self.numeric, "cell", None))

    @property
    def structure_name(self) -> str:
        return "-" if self.numeric is None else self.numeric.structure_name

    @property
    def of_amounts(self) -> Family | None:
        return self.numeric

    def with_resolution(self, steps: np.ndarray | None) -> Self:
        if self.numeric is None:
            return self
        own = None if steps is None else steps[self.kinds.numeric]
        return replace(self, numeric=self.numeric.with_resolution(own))

    def name(self, at: Parts) -> str:
        numeric = [] if self.numeric is None else [self.numeric.name(at.numeric)]
        words = {Categorical.role: "categorical", Poisson.role: "Poisson"}
        return "-".join([*numeric, *(words[part.role] for part in self.discrete)])

    def n_parameters(self, k: int) -> int:
        numeric = 0 if self.numeric is None else self.numeric.n_parameters(k)
        return numeric + k * self._n_discrete

    @property
    def _n_discrete(self) -> int:
        return sum(part.n_parameters for part in self.discrete)

    # Reading a model

    @classmethod
    def read(cls, observed: dist.Distribution) -> Likelihood | None:
        if type(observed) is not ProductMixture:
            return None
        numeric = None if observed.numeric is None else read(unwrap(observed.numeric))
        own = {"probabilities": observed.probabilities, "rates": observed.rates}
        parameters = {name: np.asarray(v, dtype=float) for name, v in own.items() if v is not None}
        k = len(next(iter(parameters.values())))
        if numeric is not None:
            parameters |= numeric.parameters
        family = cls(numeric and numeric.family, observed.noise, observed.kinds)
        return Likelihood(family, k, np.asarray(observed.weights), parameters)

    def roles_in(self, parameters: dict[str, Any]) -> tuple[str, ...]:
        numeric = () if self.numeric is None else self.numeric.roles_in(parameters)
        return (*numeric, *(part.role for part in self.discrete))

    def conformed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return parameters if self.numeric is None else self.numeric.conformed(parameters)

    def signature(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return parameters if self.numeric is None else self.numeric.signature(parameters)

    def declared(self, observed: dist.Distribution, missing: bool) -> dist.Distribution:
        product: Any = unwrap(observed)
        if self.numeric is not None:
            missing = missing or bool(self.kinds.spikes.size)
            product.numeric = self.numeric.declared(product.numeric, missing)
        return product

    def check_rows(self, rows: Rows, missing: bool) -> None:
        if self.numeric is not None:
            self.numeric.check_rows(self.kinds.numeric_rows(rows), missing)

    # The data pass

    def encoded(self, batch: Batch) -> Batch:
        kinds = self.kinds
        # Without amounts, no row has a gap that the pass need know of.
        no_gaps = np.zeros((len(batch.x), 1))
        own = {AMOUNTS: no_gaps if self.numeric is None else kinds.amounts(np, batch.x)}
        if self.numeric is not None and (errors := batch.extras.get("errors")) is not None:
            own[AMOUNT_ERRORS] = kinds.errors(errors, own[AMOUNTS])
        if (kinds.power.exponent != 1).any():
            own[LOG_SLOPE] = kinds.log_slope(np, own[AMOUNTS])
        if kinds.categories is not None:
            own[Categorical.role] = kinds.categories.levels(np, batch.x).astype(np.int32)
        if kinds.counts.size:
            own[Poisson.role] = Poisson.encoded(batch.x[:, kinds.counts])
        return batch._replace(extras=batch.extras | own)

    def components(self, **expected: Any) -> Parts:
        terms = {name: expected.pop(name) for name in _DISCRETE_TERMS if name in expected}
        numeric = None if self.numeric is None else self.numeric.components(**expected)
        weight, log_weight = expected["weight"], expected["log_weight"]
        return Parts(weight, log_weight, numeric, terms, expected.get("log_noise"))

    def terms(self, at: Parts) -> Parts:
        return at

    def prepare(self, at: Parts, request: Request) -> tuple[ProductKernel, Terms]:
        kernel = numeric = None
        if self.numeric is not None:
            kernel, numeric = self.numeric.prepare(at.of_amounts, request)
        terms = at.terms
        if terms and not request.predictive:
            terms = {part.role: part.coefficients(terms) for part in self.discrete}
        discrete = {name: values[request.slots] for name, values in terms.items()}
        product = ProductKernel(kernel, self.discrete, request.predictive, len(self.kinds.numeric))
        return product, Terms(numeric, discrete)

    def statistics(
        self, at: Parts, prepared: tuple[ProductKernel, Terms], counts: Counts, sums: Any
    ) -> PartSums:
        k, (kernel, terms) = len(at.weight), prepared
        numeric, discrete = sums
        if self.numeric is not None:
            own = kernel.numeric, terms.numeric
            numeric = self.numeric.statistics(at.of_amounts, own, counts, numeric)._replace(at=None)
        count = counts.share if counts.count is None else counts.count
        discrete = {role: values[:k] for role, values in discrete.items()}
        return PartSums(at, count[:k], counts.share, numeric, discrete, counts.value, counts.total)

    def statistics_for(self, roles: tuple[str, ...], stats: PartSums) -> OwnStatistics:
        is_numeric = self.numeric is not None and roles[0] in self.numeric.roles
        return stats.of_amounts if is_numeric else stats

    # The search

    def guess(self, rows: Rows, k: int, summary: Summary) -> Parts:
        if self.numeric is not None:
            at = self.numeric.guess(self._amounts(rows), k, summary.of_amounts)
            return Parts(at.weight, at.log_weight, at, {}, at.log_noise)
        log_noise = None if self.noise is None else float(np.log(_FIRST_NOISE_WEIGHT))
        return Parts(np.full(k, 1 / k), np.full(k, -np.log(k)), None, {}, log_noise)

    def embed(self, x: np.ndarray) -> np.ndarray:
        """Of any points, which need not be rows that could occur."""
        numeric = self.kinds.power.of(np, x[:, self.kinds.numeric])
        categories = self.kinds.categories
        if self.numeric is not None:
            numeric = self.numeric.embed(numeric)
        return self._beside(numeric, x if categories is None else categories.snapped(x))

    def coordinates(self, rows: Rows) -> np.ndarray:
        if self.numeric is None:
            return self._beside(rows.x[:, :0], rows.x)
        return self._beside(self.numeric.coordinates(self._amounts(rows)), rows.x)

    def embedded_summary(self, embedded: Rows, summary: Summary) -> Summary:
        """Within a component, the discrete coordinates have a variance of about 1, or less."""
        m = embedded.n_columns - self.kinds.n_coordinates
        spread = np.ones(embedded.n_columns)
        resolution = np.full(embedded.n_columns, _DISCRETE_STEP)
        if self.numeric is not None:
            own = summary.of_amounts
            assert own is not None
            if not isinstance(self.numeric, Ellipsoids):
                own = self.numeric.embedded_summary(replace(embedded, x=embedded.x[:, :m]), own)
            spread[:m], resolution[:m] = own.spread, own.resolution
        return plain_summary(embedded, None)._replace(spread=spread, resolution=resolution)

    def _beside(self, numeric: np.ndarray, x: np.ndarray) -> np.ndarray:
        """With the counts by Anscombe's transform, and the levels on their principal axes."""
        categories, axes = self.kinds.categories, self.kinds.axes
        parts = [numeric, 2 * np.sqrt(x[:, self.kinds.counts] + 3 / 8)]
        if categories is not None and axes is not None and axes.size:
            parts.append(one_hot(categories.levels(np, x), categories.n_levels) @ axes)
        return np.concatenate(parts, axis=1)

    def _amounts(self, rows: Rows) -> Rows:
        """Those of rows in memory."""
        return self.kinds.numeric_rows(rows).take(slice(None))

    @property
    def n_rounds(self) -> int:
        return 1 if self.numeric is None else self.numeric.n_rounds

    def n_distinct(self, stats: PartSums, n_classes: int) -> int:
        """Two coincide if the rows of either could not tell them apart by a nat, in any part."""
        held = occupied(stats.count, n_classes)
        rows = np.minimum(stats.count[held], stats.count[held, None])
        roots = np.hstack([part.roots(stats.at.terms)[held] for part in self.discrete])
        # The KL divergence between two near distributions is twice this squared gap.
        is_same = 2 * cdist(roots, roots, "sqeuclidean") * rows < 1
        if np.count_nonzero(is_same) == len(held):
            return len(held)
        if self.numeric is None:
            return len(held) - int(np.tril(is_same, -1).any(1).sum())
        first = is_same.argmax(1) if held.size else held
        groups = [held[first == j] for j in np.unique(first)]
        numeric = stats.of_amounts
        return sum(self.numeric.n_distinct(numeric.take(g), 0) if len(g) > 1 else 1 for g in groups)

    def distances(self, at: Parts) -> np.ndarray:
        """(K, K) Bhattacharyya distances between the components, in their levels and counts."""
        if not len(at.weight):
            return np.zeros((0, 0))
        k = len(at.weight)
        return np.maximum(
            sum((part.distances(at.terms) for part in self.discrete), np.zeros((k, k))), 0
        )

    def locations(self, at: Parts) -> tuple[np.ndarray, np.ndarray]:
        means = widths = np.zeros((len(at.weight), 0))
        if self.numeric is not None:
            means, widths = self.numeric.locations(at.numeric)
        variances = widths**2
        if (is_bent := self.kinds.power.exponent != 1).any():
            whole = moments.diagonals(self.numeric.covariances(self.numeric.terms(at.numeric)))
            variances = np.where(is_bent, whole, variances)
        means, variances = moments.marginals(self.kinds, at.terms, means, variances)
        return means, np.sqrt(np.maximum(variances, 1e-300))

    def rounding_error(self, stats: PartSums) -> float:
        return 0.0 if self.numeric is None else self.numeric.rounding_error(stats.of_amounts)

    def frame(self, stats: PartSums, guide: Any) -> ProductFrame:
        return ProductFrame(stats, guide, self.numeric)

    # Objectives

    def at_point(self, at: Parts) -> Parts:
        terms = at.terms
        for part in self.discrete:
            terms = part.at_point(terms)
        numeric = None if self.numeric is None else self.numeric.at_point(at.of_amounts)
        return at._replace(numeric=numeric, terms=terms)

    def n_shrunk(self, count: np.ndarray, prior_rows: float) -> float:
        return 0.0 if self.numeric is None else self.numeric.n_shrunk(count, prior_rows)

    def n_effective(self, count: np.ndarray, prior_rows: float, n_each: float) -> np.ndarray:
        if self.numeric is None:
            return np.full(len(count), n_each)
        numeric = required(self.numeric, Harmony, "BYY")
        return numeric.n_effective(count, prior_rows, n_each - self._n_discrete) + self._n_discrete

    def imagined(self, stats: PartSums, size: float, reach: float) -> PartSums:
        if self.numeric is not None:
            numeric = required(self.numeric, Harmony, "BYY")
            stats = stats.with_amounts(numeric.imagined(stats.of_amounts, size, reach))
        rows = np.maximum(stats.count / size - stats.mass, 0)
        sums = {
            part.role: part.imagined(stats.at.terms, stats.sums[part.role], rows, reach)
            for part in self.discrete
        }
        return stats._replace(sums=sums)

    def log_det_power(self, k: int) -> float:
        if self.numeric is None:
            return 0.0
        return required(self.numeric, Fisher, "MML").log_det_power(k)

    # A finished fit

    def predictive(self, at: Parts, cell: np.ndarray) -> tuple[Self, Parts]:
        if self.numeric is None:
            return self, at
        family, numeric = self.numeric.predictive(at.of_amounts, cell[self.kinds.numeric])
        return replace(self, numeric=family), at._replace(numeric=numeric)

    def draw(self, terms: Parts, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.draw_given(terms, z, {}, rng)

    def draw_given(
        self, terms: Parts, z: np.ndarray, extras: dict[str, np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        kinds = self.kinds
        amounts = counts = np.zeros((len(z), 0))
        levels = None
        if self.numeric is not None:
            own = self.numeric.terms(terms.numeric)
            amounts = kinds.folded(np, self.numeric.draw_given(own, z, self._own(extras), rng))
        if kinds.counts.size:
            counts = Poisson(len(kinds.counts)).draw(terms.terms, z, rng)
        if kinds.categories is not None:
            u = rng.random((len(z), len(kinds.categories.sizes)))
            levels = kinds.categories.quantile(np, terms.terms["probabilities"], z, u)
        return kinds.joined(np, amounts, counts, levels)

    def covariances(self, terms: Parts) -> Covariances:
        k = len(terms.weight)
        means, numeric = np.zeros((k, 0)), Covariances(np.zeros((k, 0, 1, 1)))
        if self.numeric is not None:
            means = self.numeric.locations(terms.numeric)[0]
            numeric = self.numeric.covariances(self.numeric.terms(terms.numeric))
        return moments.covariances(self.kinds, terms.terms, means, numeric)

    def moments(self, terms: Parts) -> tuple[np.ndarray, np.ndarray]:
        return self.locations(terms)[0], self.covariances(terms).dense()

    def degrees_of_freedom(self, at: Parts) -> np.ndarray | None:
        return None if self.numeric is None else self.numeric.degrees_of_freedom(at.numeric)

    def cdf(
        self, at: Parts, direction: np.ndarray, values: np.ndarray, extras: dict[str, Any]
    ) -> np.ndarray | None:
        """Noise, hurdles and sums of several kinds are left to draws."""
        kinds, used = self.kinds, np.flatnonzero(direction)
        if self.noise is not None:
            return None
        if np.isin(used, kinds.numeric[np.isnan(kinds.spikes).all(1)]).all():
            if not isinstance(self.numeric, Projects):
                return None
            return self.numeric.cdf(at.numeric, direction[kinds.numeric], values, self._own(extras))
        if len(used) > 1 or direction[used[0]] != 1 or used[0] in kinds.numeric:
            return None
        if used[0] in kinds.counts:
            return Poisson.cdf(at.terms, int(np.searchsorted(kinds.counts, used[0])), values)
        levels, probabilities = self.levels_of(at, int(used[0]))
        return probabilities @ (levels[:, None] <= values)

    def levels_of(self, at: Parts, j: int) -> tuple[np.ndarray, np.ndarray]:
        """The L values of a categorical column, or its spikes, and their (K, L) probabilities."""
        categories = self.kinds.categories
        assert categories is not None
        own = np.flatnonzero((categories.column == j) & ~np.isnan(categories.value))
        values, probabilities = categories.value[own], at.terms["probabilities"][:, own]
        if np.isnan(off := categories.off[own[0]]):
            return values, probabilities
        return np.r_[off, values], np.column_stack([1 - probabilities, probabilities])

    def condition(self, at: Parts, row: np.ndarray) -> tuple[Self, Parts]:
        """Indicators that are off and leave their level open also change the weights."""
        kinds, terms, chance = remainder(self.kinds, at.terms, row)
        family = numeric = noise = None
        if kinds.numeric.size:
            family, numeric = self._amounts_given(at, row)
        if self.noise is not None:
            count_mean = self.noise.count_mean[np.isnan(row[self.kinds.counts])]
            noise = ProductNoise(kinds, family and family.noise, count_mean)
        at = at._replace(weight=at.weight * chance, numeric=numeric, terms=terms)
        return replace(self, numeric=family, noise=noise, kinds=kinds), at

    def _amounts_given(self, at: Parts, row: np.ndarray) -> tuple[Any, OwnComponents]:
        """A cell at a spike says nothing of the other amounts, so it is integrated out."""
        family = required(self.numeric, Conditions, "Conditioning")
        numeric = at.of_amounts
        amounts = self.kinds.amounts(np, row[None])[0]
        if not np.isnan(amounts).all():
            family, numeric = family.condition(numeric, amounts)
        is_wanted = np.isnan(row[self.kinds.numeric])[np.isnan(amounts)]
        if is_wanted.all():
            return family, numeric
        return required(family, Marginalises, "Conditioning on a spike").marginal(
            numeric, is_wanted
        )

    def _own(self, extras: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The extras of new rows, with the errors of their numeric columns."""
        if "errors" not in extras:
            return extras
        whole = np.zeros((1, len(self.kinds.numeric)))
        return extras | {"errors": self.kinds.errors(extras["errors"], whole)}
