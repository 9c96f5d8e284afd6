"""The observation distribution of a mixture of factor analysers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

from ppmix.distributions.noise import NoiseBox

# Of its variance, a column that is no wider than its dither keeps this share.
_LEAST_KEPT = 1e-3


class LowRankMixture(dist.Distribution):
    """Gaussians with covariances W_k W_k' + diag(1 / precisions). NaN cells are integrated out.

    Args:
        weights: (K,), or (K + 1,) with the noise component's last.
        means: (K, d).
        loadings: (K, rank, d), each W_k'.
        precisions: (d,) of what the factors leave of each column.
        noise, resolution, missing: as for `Mixture`.
    """

    support = constraints.real_vector
    pytree_data_fields = ("weights", "means", "loadings", "precisions", "noise", "resolution")
    pytree_aux_fields = ("missing",)

    def __init__(
        self,
        weights: Any,
        means: Any,
        loadings: Any,
        precisions: Any,
        *,
        noise: NoiseBox | None = None,
        resolution: Any = None,
        missing: bool = False,
    ) -> None:
        self.weights = weights
        self.means = means
        self.loadings = loadings
        self.precisions = precisions
        self.noise = noise
        self.resolution = resolution
        self.missing = missing
        super().__init__(event_shape=jnp.shape(means)[-1:])

    def component_log_probs(self, value: Any) -> Any:
        """ln p(row, component) of (..., d) rows, as (..., K), or (..., K + 1) with noise."""
        rows = jnp.reshape(value, (-1, *self.event_shape))
        is_traced = isinstance(value, jax.core.Tracer)
        if self.missing if is_traced else np.isnan(value).any():
            density = jax.lax.map(lambda row: self._log_density(row, ~jnp.isnan(row)), rows)
        else:
            density = jax.vmap(lambda row: self._log_density(row, True))(rows)
        if self.resolution is not None:
            density -= self.precisions @ (self.resolution**2 / 12) / 2
        if self.noise is not None:
            density = jnp.column_stack([density, self.noise.log_density(jnp, rows)])
        return (jnp.log(self.weights) + density).reshape(*jnp.shape(value)[:-1], -1)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return logsumexp(self.component_log_probs(value), axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        keys = jax.random.split(key, 4)
        k, rank, d = jnp.shape(self.loadings)
        drawn = jax.random.categorical(keys[0], jnp.log(self.weights), shape=sample_shape)
        z = jnp.minimum(drawn, k - 1)
        factors = jax.random.normal(keys[1], (*sample_shape, 1, rank))
        factors = factors * jax.nn.one_hot(z, k)[..., None]
        variance = recorded_variance(jnp, 1 / self.precisions, self.resolution)
        rows = jnp.asarray(self.means)[z] + jnp.tensordot(factors, self.loadings, 2)
        rows += jnp.sqrt(variance) * jax.random.normal(keys[2], (*sample_shape, d))
        if self.noise is None:
            return rows
        background = self.noise.quantile(jnp, jax.random.uniform(keys[3], rows.shape))
        return jnp.where((drawn == z)[..., None], rows, background)

    def _log_density(self, row: Any, seen: Any) -> Any:
        """(K,) of the cells that are `seen`, by Woodbury's identity."""
        offset = jnp.where(seen, jnp.nan_to_num(row) - self.means, 0)
        weighted = self.loadings * jnp.where(seen, self.precisions, 0)
        inner = jnp.eye(jnp.shape(self.loadings)[1]) + weighted @ self.loadings.mT
        pull = weighted @ offset[..., None]
        explained = (pull * jnp.linalg.solve(inner, pull)).sum((1, 2))
        distance = offset**2 @ self.precisions - explained
        log_det = jnp.where(seen, jnp.log(self.precisions / (2 * np.pi)), 0).sum()
        return (log_det - jnp.linalg.slogdet(inner)[1] - distance) / 2


def recorded_variance(xp: Any, variance: Any, resolution: Any) -> Any:
    """The columns' own variances, less those of a dither of one step."""
    if resolution is None:
        return variance
    return xp.maximum(variance - resolution**2 / 12, _LEAST_KEPT * variance)
