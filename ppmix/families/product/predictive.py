"""What a finished fit asks of a product: draws, moments, marginals and conditionals."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from ppmix.distributions import ProductNoise
from ppmix.families.abilities import (
    Conditions,
    Marginalises,
    Projects,
    required,
)
from ppmix.families.counts import Poisson
from ppmix.families.covariances import Covariances
from ppmix.families.product import moments
from ppmix.families.product.base import ProductBase
from ppmix.families.product.conditioning import remainder
from ppmix.families.product.records import Parts
from ppmix.families.records import OwnComponents


class ProductPredictive(ProductBase):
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
