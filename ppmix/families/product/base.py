"""The parts of a product, how a model declares them, and their data pass."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from ppmix.data.kinds import Kinds
from ppmix.data.rows import Batch, Rows
from ppmix.distributions import ProductMixture, ProductNoise, unwrap
from ppmix.families.base import Family, Likelihood, read
from ppmix.families.categorical import Categorical
from ppmix.families.counts import Poisson
from ppmix.families.discrete import Discrete
from ppmix.families.product import moments
from ppmix.families.product.kernel import AMOUNT_ERRORS, LOG_SLOPE, ProductKernel, Terms
from ppmix.families.product.records import Parts, PartSums
from ppmix.families.records import AMOUNTS, Counts, OwnStatistics, Request

_DISCRETE_TERMS = ("probabilities", "log_probabilities", "rates", "log_rates", "rate_shapes")


@dataclass(frozen=True, eq=False)
class ProductBase(Family):
    """What the rest of `Product` builds on."""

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
