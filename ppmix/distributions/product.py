"""The observation distribution of rows whose cells are of several kinds."""

from copy import copy
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp, xlogy
from numpyro.distributions import constraints

from ppmix.data.kinds import Kinds
from ppmix.distributions.noise import NoiseBox


class ProductNoise(NamedTuple):
    """A background with a box for the amounts, equally likely levels and geometric counts.

    It has the methods of a `NoiseBox`. `xp` is numpy or jax.numpy.
    """

    kinds: Kinds
    box: NoiseBox | None  # None without numeric columns
    count_mean: Any  # (c,)

    def log_density(self, xp: ModuleType, x: Any) -> Any:
        """Of (n, d) rows, with NaN cells integrated out."""
        density = self.log_discrete(xp, x)
        if self.box is None:
            return density
        amounts = self.kinds.amounts(xp, x)
        return density + self.box.log_density(xp, amounts) + self.kinds.log_slope(xp, amounts)

    def log_discrete(self, xp: ModuleType, x: Any) -> Any:
        """The part of `log_density` that the levels and the counts make."""
        counts, categories = x[:, self.kinds.counts], self.kinds.categories
        geometric = -counts * xp.log1p(1 / self.count_mean) - xp.log1p(self.count_mean)
        density = xp.where(xp.isnan(counts), 0, geometric).sum(1)
        if categories is None:
            return density
        is_known = categories.levels(xp, x) < categories.n_levels
        return density - is_known @ xp.log(categories.sizes * 1.0)

    def quantile(self, xp: ModuleType, u: Any) -> Any:
        """The rows that (n, d) uniform numbers give."""
        kinds, categories = self.kinds, self.kinds.categories
        levels = None
        if categories is not None:
            own = categories.shown_by[categories.last]
            scaled = u[:, own] * categories.sizes
            levels = xp.cumsum(categories.sizes) - categories.sizes + scaled.astype(int)
            # What the choice of a level leaves of its number is uniform too, and serves an amount.
            is_own = np.arange(u.shape[1])[:, None] == own
            u = xp.where(is_own.any(1), (scaled % 1)[:, is_own.argmax(1)], u)
        amounts = u[:, kinds.numeric]
        if self.box is not None:
            amounts = kinds.folded(xp, self.box.quantile(xp, amounts))
        counts = xp.floor(-xp.log1p(-u[:, kinds.counts]) / xp.log1p(1 / self.count_mean))
        return kinds.joined(xp, amounts, counts, levels)


class ProductMixture(dist.Distribution):
    """A mixture in whose components the amounts, each category and each count are independent.

    NaN cells, and levels that `kinds` does not know, are integrated out.

    Args:
        weights: (K,), or (K + 1,) with the noise component's last.
        kinds: of the d columns.
        numeric: the mixture of the amounts, whose own weights are not used; None if there are none.
        probabilities: (K, F) of the levels; None if there are none.
        rates: (K, c) of the Poisson counts; None if there are none.
        noise: of a background component. Its box is that of `numeric`.
    """

    support = constraints.real_vector
    pytree_data_fields = ("weights", "kinds", "numeric", "probabilities", "rates", "noise")

    def __init__(
        self,
        weights: Any,
        kinds: Kinds,
        numeric: Any,
        probabilities: Any,
        rates: Any,
        noise: ProductNoise | None = None,
    ) -> None:
        self.weights = weights
        self.kinds = kinds
        self.numeric = numeric
        self.probabilities = probabilities
        self.rates = rates
        self.noise = noise
        super().__init__(() if numeric is None else numeric.batch_shape, (kinds.n_columns,))

    def component_log_probs(self, value: Any) -> Any:
        """ln p(row, component) of (..., d) rows, as (..., K), or (..., K + 1) with noise."""
        kinds = self.kinds
        xp = _namespace(value, kinds)
        rows = xp.reshape(value, (-1, *self.event_shape))
        density: Any = 0
        if kinds.categories is not None:
            table = jnp.pad(jnp.log(self.probabilities).T, ((0, 1), (0, 0)))
            density = table[kinds.categories.levels(xp, rows)].sum(1)
        if self.rates is not None:
            cells = rows[:, None, kinds.counts]
            counts = xp.nan_to_num(cells)
            poisson = xlogy(counts, self.rates) - self.rates - gammaln(counts + 1)
            density = density + jnp.where(xp.isnan(cells), 0, poisson).sum(-1)
        if self.noise is not None:
            density = jnp.column_stack([density, self.noise.log_discrete(xp, rows)])
        shape = (*jnp.shape(value)[:-1], -1)
        if self.numeric is None:
            return density.reshape(shape) + jnp.log(self.weights)
        amounts = kinds.amounts(xp, rows)
        density = (density.T + kinds.log_slope(xp, amounts)).T.reshape(shape)
        return density + self._numeric(self.weights).component_log_probs(amounts.reshape(shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return logsumexp(self.component_log_probs(value), axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        kinds = self.kinds
        keys = jax.random.split(key, 5)
        shape = (*sample_shape, *self.batch_shape)
        drawn = jax.random.categorical(keys[3], jnp.log(self.weights), shape=shape).ravel()
        k = len(self.rates if self.probabilities is None else self.probabilities)
        z = jnp.minimum(drawn, k - 1)
        amounts = counts = jnp.zeros((len(z), 0))
        levels = None
        if self.numeric is not None:

            def keep_own(j: Any, amounts: Any) -> Any:
                alone = self._numeric(jnp.arange(len(self.weights)) == j)
                proposed = alone.sample(keys[4], sample_shape).reshape(amounts.shape)
                return jnp.where(z[:, None] == j, proposed, amounts)

            amounts = jax.lax.fori_loop(0, k, keep_own, jnp.zeros((len(z), len(kinds.numeric))))
            amounts = kinds.folded(jnp, amounts)
        if self.rates is not None:
            counts = jax.random.poisson(keys[0], jnp.asarray(self.rates)[z]).astype(float)
        if kinds.categories is not None:
            u = jax.random.uniform(keys[1], (len(z), len(kinds.categories.sizes)))
            levels = kinds.categories.quantile(jnp, self.probabilities, z, u)
        rows = kinds.joined(jnp, amounts, counts, levels)
        if self.noise is not None:
            background = self.noise.quantile(jnp, jax.random.uniform(keys[2], rows.shape))
            rows = jnp.where((drawn == z)[:, None], rows, background)
        return rows.reshape(*shape, *self.event_shape)

    def _numeric(self, weights: Any) -> Any:
        mixture = copy(self.numeric)
        mixture.weights = weights * 1.0
        return mixture


def _namespace(*trees: Any) -> ModuleType:
    """NumPy where it can serve, so that given rows are sorted into their kinds once, untraced."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np
