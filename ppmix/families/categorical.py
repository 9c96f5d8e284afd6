"""The family of independent categories: latent class analysis.

A row's cells are its C levels, numbered as in `ppmix.data.categories`. Its features are their F
indicators, and their coefficients are E ln(probabilities).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppmix.data.categories import one_hot, totals
from ppmix.families.discrete import Arrays, Discrete
from ppmix.families.records import Array, Chunk, Namespace

# A matrix product does about this many multiplications in the time of one look-up.
_MOST_DENSE_SIZE = 12
# On NumPy the indicators are kept between sweeps, so more than this many are kept sparse.
_MOST_KEPT_LEVELS = 1024


@dataclass(frozen=True)
class Categorical(Discrete):
    """Its terms are the (K, F) `probabilities` and `log_probabilities` that the guide expects."""

    role = "levels"

    sizes: tuple[int, ...]  # the number of levels in each category

    @cached_property
    def n_features(self) -> int:
        return sum(self.sizes)

    @property
    def n_parameters(self) -> int:
        return self.n_features - len(self.sizes)

    @property
    def is_dense(self) -> bool:
        """Whether a matrix product beats looking each level up."""
        return self.n_features <= _MOST_DENSE_SIZE * len(self.sizes)

    def coefficients(self, terms: Arrays) -> np.ndarray:
        return terms["log_probabilities"]

    def features(self, xp: Namespace, chunk: Chunk) -> Array:
        memo = {} if chunk.memo is None else chunk.memo
        if self.role in memo:
            return memo[self.role]
        levels = chunk.extras[self.role]
        if xp is np and not (self.is_dense and self.n_features <= _MOST_KEPT_LEVELS):
            memo[self.role] = one_hot(levels, self.n_features).T
        else:
            category = np.arange(len(self.sizes)).repeat(self.sizes)
            is_shown = levels.T[category] == np.arange(self.n_features, dtype=np.int32)[:, None]
            memo[self.role] = is_shown.astype(float)
        return memo[self.role]

    def log_density(self, xp: Namespace, coefficients: Array, chunk: Chunk) -> Array:
        if xp is np or self.is_dense:
            return super().log_density(xp, coefficients, chunk)
        return xp.pad(coefficients.T, ((0, 1), (0, 0)))[chunk.extras[self.role]].sum(1).T

    def accumulate(self, xp: Namespace, chunk: Chunk, weight: Array) -> Array:
        if xp is np or self.is_dense:
            return super().accumulate(xp, chunk, weight)
        sums = xp.zeros((self.n_features + 1, len(weight)))
        return sums.at[chunk.extras[self.role]].add(weight.T[:, None])[:-1].T

    def log_predictive(self, xp: Namespace, terms: Arrays, chunk: Chunk) -> Array:
        return self.log_density(xp, xp.log(terms["probabilities"]), chunk)

    def at_point(self, terms: Arrays) -> Arrays:
        return terms | {"log_probabilities": np.log(terms["probabilities"])}

    def roots(self, terms: Arrays) -> np.ndarray:
        return np.sqrt(terms["probabilities"])

    def distances(self, terms: Arrays) -> np.ndarray:
        roots, sizes = self.roots(terms), np.array(self.sizes)
        return np.array([-np.log(totals(roots * root, sizes)).sum(1) for root in roots])

    def imagined(
        self, terms: Arrays, sums: np.ndarray, rows: np.ndarray, reach: float
    ) -> np.ndarray:
        probabilities, sizes = terms["probabilities"], np.array(self.sizes)
        least = np.minimum.reduceat(sums / probabilities, sizes.cumsum() - sizes, axis=1)
        needed = (totals(sums, sizes) - reach * least) / (reach - 1)
        added = np.maximum(np.maximum(needed, -least), rows[:, None])
        return sums + added.repeat(sizes, axis=1) * probabilities
