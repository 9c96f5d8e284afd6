"""A product's statistics as vectors, in which the Fisher metric is nearly the plain one."""

from typing import Any

import numpy as np

from ppmix.families.abilities import Extrapolates
from ppmix.families.base import Family
from ppmix.families.product.records import PartSums


class ProductFrame:
    """The counts, the numeric family's vector, and each discrete sum over its own square root."""

    def __init__(self, stats: PartSums, guide: Any, numeric: Family | None) -> None:
        self.inner = None
        if isinstance(numeric, Extrapolates):
            self.inner = numeric.frame(stats.of_amounts, guide.of_amounts)
        self.scales = {role: np.sqrt(np.abs(sums) + 1) for role, sums in stats.sums.items()}
        self.n_followers = len(stats.count) + len(stats.share)
        self.size = sum(scale.size for scale in self.scales.values())
        self.holds_some = numeric is not None
        if self.inner is not None:
            self.n_followers += self.inner.n_followers
            self.size += self.inner.size
            self.holds_some = self.inner.holds_some

    def step(self, start: PartSums, swept: PartSums, guide: Any) -> tuple[np.ndarray, np.ndarray]:
        self.end = swept
        began = ended = np.zeros(0)
        if self.inner is not None:
            began, ended = self.inner.step(start.of_amounts, swept.of_amounts, guide.of_amounts)
        self.n_inner = len(began)
        return self._vector(start, began), self._vector(swept, ended)

    def beyond(self, move: np.ndarray) -> PartSums | None:
        stats = self.end
        sizes = [len(stats.count), len(stats.share), self.n_inner]
        sizes += [scale.size for scale in self.scales.values()]
        count, share, inner, *discrete, _ = np.split(move, np.cumsum(sizes))
        if (stats.share + share).min() < 0:
            return None
        if self.inner is not None:
            numeric = self.inner.beyond(inner)
            if numeric is None:
                return None
            stats = stats.with_amounts(numeric)
        # Many sums are on their way to 0, where they stop.
        sums = {
            role: np.maximum(stats.sums[role] + step.reshape(scale.shape) * scale, 0)
            for (role, scale), step in zip(self.scales.items(), discrete)
        }
        return stats._replace(count=stats.count + count, share=stats.share + share, sums=sums)

    def _vector(self, stats: PartSums, inner: np.ndarray) -> np.ndarray:
        discrete = ((stats.sums[role] / scale).ravel() for role, scale in self.scales.items())
        return np.concatenate([stats.count, stats.share, inner, *discrete])
