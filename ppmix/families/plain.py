"""The short way to write a family: its terms and its sums are dicts of arrays."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.distributions import unwrap
from ppmix.families.base import Family, Likelihood
from ppmix.families.records import (
    Array,
    Chunk,
    Counts,
    Expectations,
    Kernel,
    Namespace,
    Request,
    Totals,
)


class PlainFamily(Family):
    """Write `recognise`, `log_density`, `accumulate`, `log_predictive`, `draw`, `moments` and
    `n_parameters`. In those, `terms` is the dict of (K, ...) arrays that its factors' `expected`
    return. `guides/poisson.py` in the repository is a whole one.
    """

    @classmethod
    @abstractmethod
    def recognise(cls, component: dist.Distribution, n_columns: int) -> Self | None:
        """The family of a `MixtureSameFamily`'s components, or None if they are of another."""

    @abstractmethod
    def log_density(self, xp: Namespace, terms: Any, chunk: Chunk) -> Array:
        """(K, rows) E ln p(row | component) under the guide. `xp` is numpy or its like for JAX."""

    @abstractmethod
    def accumulate(self, xp: Namespace, terms: Any, chunk: Chunk, weight: Array) -> Any:
        """A dict of (K, ...) sums over the rows, which have these (K, rows) weights.

        At a start the assignments are given, and `terms` is empty.
        """

    @abstractmethod
    def log_predictive(self, xp: Namespace, terms: Any, chunk: Chunk) -> Array:
        """(K, rows) ln E p(row | component): the normalised density of a new row."""

    def is_possible(self, x: np.ndarray) -> np.ndarray:
        """(n, d) whether each cell lies in the support."""
        return np.ones(x.shape, bool)

    def check_rows(self, rows: Rows, missing: bool) -> None:
        super().check_rows(rows, missing)
        rows.everywhere(lambda: self._check_cells(rows))

    def _check_cells(self, rows: Rows) -> None:
        for batch in rows.batches():
            impossible = np.argwhere(~self.is_possible(batch.x) & ~np.isnan(batch.x))
            if len(impossible):
                row, column = impossible[0]
                raise ValueError(
                    f"x is {batch.x[row, column]} in row {batch.start + row}, column {column}, "
                    f"which {type(self).__name__} components cannot give."
                )

    @classmethod
    def read(cls, observed: dist.Distribution) -> Likelihood | None:
        """The parameters are the component's arguments, by NumPyro's names."""
        if type(observed) is not dist.MixtureSameFamily or observed.batch_shape:
            return None
        component = unwrap(observed.component_distribution)
        family = cls.recognise(component, int(np.prod(observed.event_shape)))
        if family is None:
            return None
        k = observed.mixture_size
        shape = (k, *observed.event_shape)
        batch_shape = shape[: len(shape) - component.event_dim]
        parameters = {}
        for name, constraint in component.arg_constraints.items():
            value = np.asarray(getattr(component, name), dtype=float)
            event_shape = value.shape[value.ndim - constraint.event_dim :]
            parameters[name] = np.broadcast_to(value, batch_shape + event_shape)
        return Likelihood(family, k, np.asarray(observed.mixing_distribution.probs), parameters)

    def components(self, **expected: Any) -> Expectations:
        weight, log_weight = expected.pop("weight"), expected.pop("log_weight")
        log_noise = expected.pop("log_noise", None)
        return Expectations(weight, log_weight, expected, log_noise)

    def terms(self, at: Expectations) -> Any:
        return at.terms

    def prepare(self, at: Expectations, request: Request) -> tuple[Kernel, Any]:
        terms = {name: values[request.slots] for name, values in at.terms.items()}
        return _Plain(self, request.predictive), terms

    def statistics(
        self, at: Expectations, prepared: tuple[Kernel, Any], counts: Counts, sums: Any
    ) -> Totals:
        return Totals.of(at, counts, sums)

    def guess(self, rows: Rows, k: int, summary: Summary) -> Expectations:
        weight = np.full(k, 1 / k)
        log_noise = None if self.noise is None else float(np.log(1 / k))
        return Expectations(weight, np.log(weight), {}, log_noise)


@dataclass(frozen=True)
class _Plain:
    """Hashable, as a kernel must be, since the family is a frozen dataclass."""

    family: PlainFamily
    predictive: bool
    sums_weights = False

    def score(self, xp: Namespace, terms: Any, chunk: Chunk, offset: Array) -> tuple[Array, Any]:
        if not terms:
            return offset + xp.zeros_like(chunk.weight), terms
        density = self.family.log_predictive if self.predictive else self.family.log_density
        return offset + density(xp, terms, chunk), terms

    def sums(self, xp: Namespace, scored: Any, chunk: Chunk, weight: Array) -> Any:
        return self.family.accumulate(xp, scored, chunk, weight)

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return 2 * k + d
