"""What goes into the data pass for a product of families, and what comes out of it.

Each holds the numeric family's own record, whose weights and components may be out of date there.
`of_amounts` gives it as that family and its factors take it.
"""

from typing import NamedTuple

import numpy as np

from ppmix.families.discrete import Arrays
from ppmix.families.records import OwnComponents, OwnStatistics, reordered


class Parts(NamedTuple):
    """K components."""

    weight: np.ndarray  # (K,) E weight
    log_weight: np.ndarray  # (K,) E ln weight
    numeric: OwnComponents  # None without numeric columns
    terms: Arrays  # of the discrete parts; empty at a start
    log_noise: float | None = None
    owner: np.ndarray | None = None
    group_offset: np.ndarray | None = None

    @property
    def of_amounts(self) -> OwnComponents:
        if self.numeric is None:
            return None
        return self.numeric._replace(
            weight=self.weight, log_weight=self.log_weight, log_noise=self.log_noise
        )

    @property
    def log_det(self) -> np.ndarray:
        """(K,) E ln|T| of the amounts."""
        return np.zeros(len(self.weight)) if self.numeric is None else self.numeric.log_det

    def take(self, index: np.ndarray) -> "Parts":
        return Parts(
            self.weight[index],
            self.log_weight[index],
            None if self.numeric is None else self.numeric.take(index),
            {name: values[index] for name, values in self.terms.items()},
            self.log_noise,
            None if self.owner is None else self.owner[index],
            reordered(self.group_offset, index, len(self.weight)),
        )


class PartSums(NamedTuple):
    """Sums over the rows, with the fields of `Totals`."""

    at: Parts
    count: np.ndarray  # type: ignore[assignment]
    share: np.ndarray
    numeric: OwnStatistics  # without its `at`, so that two add up; None without numeric columns
    sums: Arrays  # (K, P) of each discrete part, by its role
    value: float
    total: float
    group_share: np.ndarray | None = None

    @property
    def of_amounts(self) -> OwnStatistics:
        return None if self.numeric is None else self.numeric._replace(at=self.at.of_amounts)

    @property
    def mass(self) -> np.ndarray:
        return self.share[: len(self.count)]

    def with_amounts(self, numeric: OwnStatistics) -> "PartSums":
        """With other statistics of the amounts, and the components that those were taken at."""
        at = self.at._replace(numeric=numeric.at)
        return self._replace(at=at, numeric=numeric._replace(at=None))

    def take(self, order: np.ndarray) -> "PartSums":
        k = len(self.count)
        numeric = None if self.numeric is None else self.of_amounts.take(order)._replace(at=None)
        return self._replace(
            at=self.at.take(order),
            count=self.count[order],
            share=reordered(self.share, order, k),
            numeric=numeric,
            sums={role: values[order] for role, values in self.sums.items()},
            group_share=reordered(self.group_share, order, k),
        )
