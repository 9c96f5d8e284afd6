"""Mixtures of Poisson and multinomial logistic regressions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, logsumexp
from numpyro.distributions import constraints

from ppmix.data.kinds import Kinds
from ppmix.distributions.product import ProductNoise


class LogLinearMixture(dist.Distribution):
    """A batch of n rows of counts and categories, which are independent within a component.

    NaN cells, and levels that `kinds` does not know, are integrated out.

    Args:
        weights: (K,), or (K + 1,) with the noise component's last.
        kinds: of the d columns, of which none is numeric.
        log_means: (K, m) the log rate of each count, and then the log odds of each level against
            its category's first, at the covariates' centre.
        shifts: (n, K, m) what each row's covariates add to those.
        noise: of a background component.
    """

    support = constraints.real_vector
    pytree_data_fields = ("weights", "log_means", "shifts", "noise")
    pytree_aux_fields = ("kinds",)
    component_name = "log-linear regression"

    def __init__(
        self,
        weights: Any,
        kinds: Kinds,
        log_means: Any,
        shifts: Any,
        noise: ProductNoise | None = None,
    ) -> None:
        self.weights = weights
        self.kinds = kinds
        self.log_means = log_means
        self.shifts = shifts
        self.noise = noise
        super().__init__(jnp.shape(shifts)[:1], (kinds.n_columns,))

    @property
    def mixture_size(self) -> int:
        """With any noise. This and the next are as NumPyro's mixtures have them."""
        return len(self.weights)

    @property
    def mixing_distribution(self) -> dist.Distribution:
        return dist.Categorical(self.weights)

    @property
    def predictors(self) -> jax.Array:
        return self.log_means + jnp.asarray(self.shifts)

    @property
    def log_rates(self) -> jax.Array:
        """(n, K, c)."""
        return self.predictors[..., : len(self.kinds.counts)]

    @property
    def log_probabilities(self) -> jax.Array:
        """(n, K, F) of the levels."""
        assert self.kinds.categories is not None
        ends = len(self.kinds.counts) + np.cumsum(self.kinds.categories.sizes - 1)
        odds = jnp.split(self.predictors, [len(self.kinds.counts), *ends[:-1]], axis=-1)[1:]
        padded = (jnp.pad(own, ((0, 0), (0, 0), (1, 0))) for own in odds)
        return jnp.concatenate([jax.nn.log_softmax(own) for own in padded], axis=-1)

    def _moment(self, power: int) -> jax.Array:
        """(n, K, d) the mean of each cell to this power, which is 1 or 2."""
        kinds, categories = self.kinds, self.kinds.categories
        rates = jnp.exp(self.log_rates)
        moments = jnp.zeros((*rates.shape[:2], kinds.n_columns))
        moments = moments.at[..., kinds.counts].set(rates if power == 1 else rates + rates**2)
        if categories is None:
            return moments
        levels = np.arange(categories.n_levels)[:, None].repeat(len(categories.sizes), axis=1)
        is_own = np.repeat(np.arange(len(categories.sizes)), categories.sizes)[:, None]
        cells = np.where(is_own == categories.category_of, categories.cells(np, levels), 0)
        shown = jnp.exp(self.log_probabilities) @ cells**power
        return moments.at[..., categories.shown_by].set(shown)

    @property
    def row_means(self) -> jax.Array:
        """(n, K, d) each row's expected cells."""
        return self._moment(1)

    @property
    def component_mean(self) -> jax.Array:
        """(K, d) at the covariates' centre, as are the variances."""
        return self._at_centre()._moment(1)[0]

    @property
    def component_variance(self) -> jax.Array:
        return self._at_centre()._moment(2)[0] - self.component_mean**2

    def _at_centre(self) -> "LogLinearMixture":
        if self.noise is not None:
            raise NotImplementedError("The noise component has no moments.")
        return LogLinearMixture(self.weights, self.kinds, self.log_means, np.zeros((1, 1, 1)))

    def component_log_probs(self, value: Any) -> jax.Array:
        """ln p(row, component) of (..., n, d) rows, as (..., n, K), with any noise last."""
        kinds, categories = self.kinds, self.kinds.categories
        rows = jnp.reshape(value, (-1, *self.event_shape))
        shape = jnp.shape(value)[:-1]
        cells = rows[:, kinds.counts].reshape(*shape, 1, len(kinds.counts))
        counts = jnp.nan_to_num(cells)
        poisson = counts * self.log_rates - jnp.exp(self.log_rates) - gammaln(counts + 1)
        density = jnp.where(jnp.isnan(cells), 0, poisson).sum(-1)
        if categories is not None:
            shown = jax.nn.one_hot(categories.levels(jnp, rows), categories.n_levels).sum(1)
            density += (shown.reshape(*shape, 1, -1) * self.log_probabilities).sum(-1)
        if self.noise is not None:
            background = self.noise.log_density(jnp, rows).reshape(*shape, 1)
            background = jnp.broadcast_to(background, (*density.shape[:-1], 1))
            density = jnp.concatenate([density, background], axis=-1)
        return density + jnp.log(self.weights)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return logsumexp(self.component_log_probs(value), axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        kinds, categories = self.kinds, self.kinds.categories
        keys = jax.random.split(key, 4)
        n, k, _ = jnp.shape(self.predictors)
        drawn = jax.random.categorical(keys[0], jnp.log(self.weights), shape=(*sample_shape, n))
        drawn = drawn.ravel()
        each = jnp.arange(len(drawn))
        chosen = each % n, jnp.minimum(drawn, k - 1)
        counts = jax.random.poisson(keys[1], jnp.exp(self.log_rates)[chosen]).astype(float)
        levels = None
        if categories is not None:
            u = jax.random.uniform(keys[2], (len(drawn), len(categories.sizes)))
            levels = categories.quantile(jnp, jnp.exp(self.log_probabilities)[chosen], each, u)
        rows = kinds.joined(jnp, counts[:, :0], counts, levels)
        if self.noise is not None:
            background = self.noise.quantile(jnp, jax.random.uniform(keys[3], rows.shape))
            rows = jnp.where((drawn < k)[:, None], rows, background)
        return rows.reshape(self.shape(sample_shape))
