"""The observation distribution."""

from math import prod
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln, logsumexp
from numpyro.distributions import constraints

from ppmix.distributions.dither import undithering
from ppmix.distributions.noise import NoiseBox

# Of its dither, a component that is no wider than that keeps this share, and so has a density.
_LEAST_KEPT = 1e-3


class Mixture(dist.Distribution):
    """A mixture of Gaussians or Student-t's over rows of d cells. NaN cells are integrated out.

    Args:
        weights: (K,), or (K + 1,) with the noise component's last.
        means: (K, d).
        precisions: (K, d, d), or (K, d) for diagonal ones. An axis of length 1 is shared.
        df: None for Gaussians. Otherwise each row's precision is multiplied by a latent scale
            drawn from Gamma(df / 2, rate), which makes the components Student-t.
        rate: of that Gamma; df / 2 unless given.
        noise: the `NoiseBox` of a background component.
        resolution: (d,) steps to which the columns were rounded. The log density is averaged
            over a uniform dither of one step, so `precisions` are those of the dithered values.
            Samples are the values as recorded, whose variance is step^2 / 12 less.
        missing: whether traced rows may hold NaN. Concrete rows are looked at.

    Example:
        two = Mixture(np.array([0.5, 0.5]), np.array([[-1.0], [1.0]]), np.ones((2, 1)))
        two.log_prob(np.zeros(1))  # -1.419
    """

    support = constraints.real_vector
    pytree_data_fields = ("weights", "means", "precisions", "df", "rate", "noise", "resolution")
    pytree_aux_fields = ("missing",)

    def __init__(
        self,
        weights: Any,
        means: Any,
        precisions: Any,
        *,
        df: Any = None,
        rate: Any = None,
        noise: NoiseBox | None = None,
        resolution: Any = None,
        missing: bool = False,
    ) -> None:
        if jnp.ndim(means) != 2 or jnp.ndim(precisions) not in (2, 3):
            raise ValueError(
                "Mixture takes means (K, d) and precisions (K, d, d) or (K, d), not "
                f"{jnp.shape(means)} and {jnp.shape(precisions)}."
            )
        self.weights = weights
        self.means = means
        self.precisions = precisions
        self.df = df
        self.rate = rate
        self.noise = None if noise is None else NoiseBox(*noise)
        self.resolution = resolution
        self.missing = missing
        super().__init__(event_shape=jnp.shape(means)[-1:])

    @property
    def precision_matrices(self) -> jax.Array:
        """The precisions as (K, d, d), whatever their structure."""
        k, d = jnp.shape(self.means)
        if jnp.ndim(self.precisions) == 2:
            return jnp.broadcast_to(self.precisions, (k, d))[:, :, None] * jnp.eye(d)
        return jnp.broadcast_to(self.precisions, (k, d, d))

    @property
    def scale_tril(self) -> jax.Array:
        """(K, d, d) Cholesky factors of the precisions' inverses."""
        return jnp.linalg.cholesky(jnp.linalg.inv(self.precision_matrices))

    @property
    def recorded_tril(self) -> jax.Array:
        """`scale_tril` without the dither."""
        if self.resolution is None:
            return self.scale_tril
        variance = jnp.broadcast_to(jnp.asarray(self.resolution) ** 2 / 12, self.event_shape)
        if jnp.shape(self.precisions)[1:] == (1,):
            variance = variance.mean()  # the columns share one
        dither = variance * jnp.eye(self.event_shape[0])
        if self.df is not None:
            shape, rate = self.scale_prior
            dither = dither * (shape / rate)[:, None, None]
        root = undithering(jnp, self.precision_matrices, dither, _LEAST_KEPT) @ self.scale_tril
        return jnp.linalg.cholesky(root @ root.mT)

    @property
    def scale_prior(self) -> tuple[Any, Any]:
        """The (K,) shape and rate of the latent scales."""
        shape = jnp.broadcast_to(self.df / 2, jnp.shape(self.means)[:1])
        return shape, shape if self.rate is None else jnp.broadcast_to(self.rate, shape.shape)

    @property
    def rounding(self) -> jax.Array:
        """What rounding adds to the squared distance from each component, (K,)."""
        variance = 0.0 if self.resolution is None else jnp.asarray(self.resolution) ** 2 / 12
        return (jnp.diagonal(self.precision_matrices, axis1=1, axis2=2) * variance).sum(-1)

    def has_missing(self, value: Any) -> bool:
        """Whether the rows must be scored as incomplete."""
        return self.missing if isinstance(value, jax.core.Tracer) else bool(np.isnan(value).any())

    def log_joint(self, value: Any) -> jax.Array:
        """ln p(row, component) of (..., d) rows, as (..., K), or (..., K + 1) with noise."""
        rows = jnp.reshape(value, (-1, *self.event_shape))
        measure = self._measure_incomplete if self.has_missing(value) else self._measure
        distance, log_det = measure(rows)
        half = (~jnp.isnan(rows)).sum(-1, keepdims=True) / 2
        density = jnp.where(half > 0, self._by_distance(distance, log_det, half), 0)
        if self.noise is not None:
            density = jnp.column_stack([density, self.noise.log_density(jnp, rows)])
        return (jnp.log(self.weights) + density).reshape(*jnp.shape(value)[:-1], -1)

    component_log_probs = log_joint  # its name in NumPyro's mixtures

    def _by_distance(self, distance: jax.Array, log_det: jax.Array, half: Any) -> jax.Array:
        """(N, K) log densities, for rows with twice `half` observed cells."""
        distance = distance + self.rounding
        if self.df is None:
            kernel = -distance / 2
        else:
            shape, rate = self.scale_prior
            kernel = gammaln(shape + half) - gammaln(shape) - half * jnp.log(rate)
            kernel -= (shape + half) * jnp.log1p(distance / (2 * rate))
        return log_det / 2 - half * np.log(2 * np.pi) + kernel

    def _drawn_components(self, key: Any, shape: tuple[int, ...]) -> jax.Array:
        """Those of the rows that `sample` gives for this key; K is the noise."""
        first = jax.random.split(key, 4)[0]
        return jax.random.categorical(first, jnp.log(self.weights), shape=shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return logsumexp(self.log_joint(value), axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        keys = jax.random.split(key, 4)
        shape = (*sample_shape, *self.event_shape)
        drawn = self._drawn_components(key, sample_shape)
        z = jnp.minimum(drawn, len(self.means) - 1)
        white = jax.random.normal(keys[1], shape)
        offsets = jnp.einsum("...ij,...j->...i", self.recorded_tril[z], white)
        if self.df is not None:
            concentration, rate = self.scale_prior
            offsets *= jnp.sqrt(rate[z] / jax.random.gamma(keys[2], concentration[z]))[..., None]
        rows = jnp.asarray(self.means)[z] + offsets
        if self.noise is None:
            return rows
        background = self.noise.quantile(jnp, jax.random.uniform(keys[3], shape))
        return jnp.where((drawn == z)[..., None], rows, background)

    def _measure(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Squared distances (N, K), and the log determinants of the precisions."""
        tril = jnp.linalg.cholesky(self.precision_matrices)
        white = (rows - self.means[:, None]) @ tril
        return (white**2).sum(-1).T, _log_det(tril)

    def _measure_incomplete(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The same, for the marginal of each row's observed cells."""
        precisions = self.precision_matrices
        whole = _log_det(jnp.linalg.cholesky(precisions))

        def measure(row: jax.Array) -> tuple[jax.Array, jax.Array]:
            hole = jnp.isnan(row)
            offset = jnp.where(hole, 0, jnp.nan_to_num(row) - self.means)
            weighted = jnp.einsum("kij,kj->ki", precisions, offset)
            tril = jnp.linalg.cholesky(jnp.where(hole & hole[:, None], precisions, jnp.diag(~hole)))
            explained = solve_triangular(tril, (weighted * hole)[..., None], lower=True)[..., 0]
            return (offset * weighted - explained**2).sum(-1), whole - _log_det(tril)

        # Factorising very many matrices in one call can deadlock XLA on a CPU.
        return jax.lax.map(measure, rows, batch_size=128)


def _log_det(tril: jax.Array) -> jax.Array:
    return 2 * jnp.log(jnp.diagonal(tril, axis1=-2, axis2=-1)).sum(-1)


def _inverse_tril(xp: ModuleType, tril: Any) -> Any:
    identity = np.broadcast_to(np.eye(tril.shape[-1], dtype=tril.dtype), tril.shape)
    if xp is jnp:
        return solve_triangular(tril, identity, lower=True)
    # The transpose needs no pivots, so the columns' units cost no digits.
    return np.linalg.solve(tril.mT, identity).mT


def unwrap(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution inside what plates, `expand` and `to_event` wrap around it."""
    while type(distribution) in (dist.ExpandedDistribution, dist.Independent):
        distribution = distribution.base_dist  # type: ignore[attr-defined]
    return distribution


def as_mixture(distribution: dist.Distribution) -> Mixture | None:
    """The `Mixture` that equals an observed site's distribution, or None if there is none."""
    mixture: Any = unwrap(distribution)
    if type(mixture) is Mixture:
        return mixture
    if type(mixture) is not dist.MixtureSameFamily or mixture.batch_shape:
        return None
    if len(mixture.event_shape) > 1:
        return None
    k = mixture.mixture_size
    d = prod(mixture.event_shape)
    component: Any = unwrap(mixture.component_distribution)
    # Outside a trace, each JAX operation would be compiled for each K.
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(component))
    xp: ModuleType = jnp if is_traced else np

    def per_cell(parameter: Any) -> Any:
        return xp.broadcast_to(parameter, (k, *mixture.event_shape)).reshape(k, d)

    kind = type(component)
    df = getattr(component, "df", None)
    if kind is dist.Normal or (kind is dist.StudentT and d == 1):
        precisions = per_cell(component.scale) ** -2.0
    elif kind in (dist.MultivariateNormal, dist.MultivariateStudentT):
        root = _inverse_tril(xp, xp.asarray(component.scale_tril).reshape(-1, d, d))
        precisions = xp.broadcast_to(root.mT @ root, (k, d, d))
    else:
        return None
    if df is not None:
        df = xp.broadcast_to(xp.ravel(xp.asarray(df, float)), (k,))
    return Mixture(mixture.mixing_distribution.probs, per_cell(component.loc), precisions, df=df)
