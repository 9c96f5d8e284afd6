"""The observation distribution of a mixture of factor analysers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

from ppmix.distributions.linear import WithExtras, coloured
from ppmix.distributions.noise import NoiseBox

# Of its variance, a column that is no wider than its dither keeps this share.
_LEAST_KEPT = 1e-3


class LowRankMixture(dist.Distribution):
    """Gaussians with covariances W_k W_k' + diag(1 / precisions). NaN cells are integrated out.

    Args:
        weights: (K,), or (K + 1,) with the noise component's last.
        means: (K, d).
        loadings: (K, rank, d), each W_k'; or (rank, d), one W' for all.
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

    @property
    def each_loadings(self) -> jax.Array:
        """(K, rank, d)."""
        shape = jnp.shape(self.means)[:1] + jnp.shape(self.loadings)[-2:]
        return jnp.broadcast_to(self.loadings, shape)

    def component_log_probs(self, value: Any) -> Any:
        """ln p(row, component) of (..., d) rows, as (..., K), or (..., K + 1) with noise."""
        rows = jnp.reshape(value, (-1, *self.event_shape))
        is_traced = isinstance(value, jax.core.Tracer)
        density = self._log_densities(rows, self.missing if is_traced else np.isnan(value).any())
        if self.resolution is not None:
            density -= self.precisions @ (self.resolution**2 / 12) / 2
        if self.noise is not None:
            density = jnp.column_stack([density, self.noise.log_density(jnp, rows)])
        return (jnp.log(self.weights) + density).reshape(*jnp.shape(value)[:-1], -1)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return logsumexp(self.component_log_probs(value), axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        keys = jax.random.split(key, 4)
        k, rank, d = self.each_loadings.shape
        sample_shape = (*sample_shape, *self.batch_shape)
        drawn = jax.random.categorical(keys[0], jnp.log(self.weights), shape=sample_shape)
        z = jnp.minimum(drawn, k - 1)
        factors = jax.random.normal(keys[1], (*sample_shape, 1, rank))
        factors = factors * jax.nn.one_hot(z, k)[..., None]
        variance = recorded_variance(jnp, 1 / self.precisions, self.resolution)
        rows = jnp.asarray(self.means)[z] + jnp.tensordot(factors, self.each_loadings, 2)
        rows += jnp.sqrt(variance) * jax.random.normal(keys[2], (*sample_shape, d))
        rows += self._shifts(z, jax.random.fold_in(key, 4))
        if self.noise is None:
            return rows
        background = self.noise.quantile(jnp, jax.random.uniform(keys[3], rows.shape))
        return jnp.where((drawn == z)[..., None], rows, background)

    def _shifts(self, z: Any, key: Any) -> Any:
        """What their extras add to new rows of the components z."""
        return 0.0

    def _log_densities(self, rows: Any, has_missing: Any) -> Any:
        """(n, K) of (n, d) rows."""

        def one(row: Any) -> Any:
            seen = ~jnp.isnan(row) if has_missing else True
            return self._log_density(jnp.nan_to_num(row) - self.means, seen, self.precisions)

        return jax.lax.map(one, rows) if has_missing else jax.vmap(one)(rows)

    def _log_density(self, offset: Any, seen: Any, precisions: Any) -> Any:
        """(K,) of the cells that are `seen`, from (K, d) offsets, by Woodbury's identity."""
        offset = jnp.where(seen, offset, 0)
        weighted = self.loadings * jnp.where(seen, precisions, 0)
        inner = jnp.eye(jnp.shape(self.loadings)[-2]) + weighted @ self.loadings.mT
        pull = weighted @ offset[..., None]
        explained = (pull * jnp.linalg.solve(inner, pull)).sum((1, 2))
        distance = offset**2 @ precisions - explained
        log_det = jnp.where(seen, jnp.log(precisions / (2 * np.pi)), 0).sum()
        return (log_det - jnp.linalg.slogdet(inner)[1] - distance) / 2


class LinearLowRankMixture(WithExtras, LowRankMixture):
    """A `LowRankMixture` of n rows that each have covariates, a known error, or both.

    The arguments, and what they mean, are those of `LinearMixture`.
    """

    def component_log_probs(self, value: Any) -> Any:
        shape = jnp.broadcast_shapes(jnp.shape(value), self.shape())
        xp = jnp if isinstance(value, jax.Array) else np
        return super().component_log_probs(xp.broadcast_to(value, shape))

    def _regression(self) -> tuple[Any, Any]:
        """The (K, d, r) slopes, and the (n, r) whitened covariates."""
        if self.basis is None or self.covariates is None:
            return jnp.zeros((*jnp.shape(self.means), 0)), jnp.zeros(
                (*(self.batch_shape or (1,)), 0)
            )
        return self.basis.slopes(self.coefficients), jnp.asarray(
            self.basis.whitened(self.covariates)
        )

    def _shifts(self, z: Any, key: Any) -> Any:
        slopes, whitened = self._regression()
        shifts = jnp.einsum("...k,kdr,...r->...d", jax.nn.one_hot(z, len(slopes)), slopes, whitened)
        shifts = shifts.reshape(*z.shape, -1)
        if self.errors is None:
            return shifts
        return shifts + coloured(jnp, self.errors, jax.random.normal(key, shifts.shape))

    def _log_densities(self, rows: Any, has_missing: Any) -> Any:
        slopes, whitened = self._regression()

        def one(row: Any, i: Any) -> Any:
            seen = ~jnp.isnan(row) if has_missing else True
            offset = jnp.nan_to_num(row) - self.means - slopes @ whitened[i]
            if self.errors is None:
                return self._log_density(offset, seen, self.precisions)
            error = jnp.asarray(self.errors)[i]
            if error.ndim == 1:
                return self._log_density(offset, seen, 1 / (1 / self.precisions + error**2))
            return self._log_dense(offset, ~jnp.isnan(row), error)

        each = rows, jnp.arange(len(rows)) % len(whitened)
        if has_missing or self.errors is not None:
            return jax.lax.map(lambda pair: one(*pair), each)
        return jax.vmap(one)(*each)

    def _log_dense(self, offset: Any, seen: Any, error: Any) -> Any:
        """The same for a (d, d) error. A missing cell is 0, under a normal whose peak is 1."""
        covariance = self.loadings.mT @ self.loadings + jnp.diag(1 / self.precisions) + error
        covariance = jnp.where(seen & seen[:, None], covariance, jnp.eye(len(seen)) / (2 * np.pi))
        return dist.MultivariateNormal(0.0, covariance).log_prob(jnp.where(seen, offset, 0))


def recorded_variance(xp: Any, variance: Any, resolution: Any) -> Any:
    """The columns' own variances, less those of a dither of one step."""
    if resolution is None:
        return variance
    return xp.maximum(variance - resolution**2 / 12, _LEAST_KEPT * variance)
