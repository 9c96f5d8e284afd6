"""What the search and the objectives ask of a product."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from ppmix.data.categories import one_hot
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary, plain_summary
from ppmix.families.abilities import (
    Ellipsoids,
    Fisher,
    Harmony,
    required,
)
from ppmix.families.product.base import ProductBase
from ppmix.families.product.frame import ProductFrame
from ppmix.families.product.records import Parts, PartSums
from ppmix.families.records import occupied

_FIRST_NOISE_WEIGHT = 0.05
# As if their coordinates were rounded, so that the gaps between a few values are no cuts.
_DISCRETE_STEP = 2.5


class ProductFitting(ProductBase):
    # The search

    def guess(self, rows: Rows, k: int, summary: Summary) -> Parts:
        if self.numeric is not None:
            at = self.numeric.guess(self.kinds.take_amounts(rows), k, summary.of_amounts)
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
        return self._beside(self.numeric.coordinates(self.kinds.take_amounts(rows)), rows.x)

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
