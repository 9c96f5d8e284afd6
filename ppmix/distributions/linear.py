"""Mixtures of regressions and of values with known errors, and the prior on their slopes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from ppmix._util.small_matrices import inverse
from ppmix.data.basis import Basis
from ppmix.distributions.convolution import Errors, given_scale, over_scales
from ppmix.distributions.mixture import Mixture

_LOG_2PI = np.log(2 * np.pi)


class WithExtras(dist.Distribution):
    """A mixture, made over for rows that each have covariates, a known error, or both."""

    pytree_data_fields: Any = ("coefficients", "covariates", "errors")
    pytree_aux_fields = ("basis",)

    def __init__(
        self,
        mixture: dist.Distribution,
        coefficients: Any = None,
        basis: Basis | None = None,
        covariates: Any = None,
        errors: Any = None,
    ) -> None:
        for name, value in vars(mixture).items():
            setattr(self, name, value)
        self.coefficients = coefficients
        self.basis = basis
        self.covariates = covariates
        self.errors = errors
        given = errors if covariates is None else covariates
        batch_shape = () if given is None else jnp.shape(given)[:1]
        dist.Distribution.__init__(self, batch_shape, mixture.event_shape)


class LinearMixture(WithExtras, Mixture):
    """A `Mixture` of n rows that each have covariates c, a known error, or both:

        value ~ the component, with the mean `means` + `coefficients` (c - the basis' centre)
        row   ~ Normal(value, the error's covariance)

    The noise component's density is that of the row itself.

    Args:
        mixture: gives everything else.
        coefficients: (K, d, p), or None without covariates.
        basis: of the covariates.
        covariates: (n, p). Left out, a row lies at their centre.
        errors: (n, d) standard deviations or (n, d, d) covariances. Left out, a row has none.
    """

    @property
    def _row_means(self) -> jax.Array:
        """(K, d, n) each component's mean for each row; n is 1 without covariates."""
        means = jnp.asarray(self.means)[:, :, None]
        if self.basis is None or self.covariates is None:
            return means
        return means + self.basis.slopes(self.coefficients) @ self.basis.whitened(self.covariates).T

    def log_joint(self, value: Any) -> jax.Array:
        if not self.batch_shape:
            return super().log_joint(value)
        shape = jnp.broadcast_shapes(jnp.shape(value), self.shape())
        missing = self.has_missing(value)
        batches = jnp.broadcast_to(value, shape).reshape(-1, *self.shape())
        density = jax.vmap(lambda rows: self._log_density(rows, missing))(batches)
        return (jnp.log(self.weights) + density).reshape(*shape[:-1], -1)

    component_log_probs = log_joint

    def _log_density(self, rows: jax.Array, has_missing: bool) -> jax.Array:
        """(n, K) of (n, d) rows, with any noise last."""
        k, d = jnp.shape(self.means)
        n = len(rows)
        is_missing = jnp.isnan(rows)
        offset = jnp.nan_to_num(rows).T - self._row_means
        half = (~is_missing).sum(1) / 2
        if self.errors is None and not has_missing:
            root = jnp.linalg.cholesky(self.precision_matrices)
            log_det = 2 * jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(1, keepdims=True)
            density = self._by_distance(
                ((root.mT @ offset) ** 2).sum(1).T, log_det.T, half[:, None]
            )
        else:
            size = d if jnp.ndim(self.precisions) == 3 else 1
            given = np.zeros((n, d)) if self.errors is None else self.errors
            errors = Errors.of(jnp, given, is_missing if has_missing else None, size)
            density = self._with_errors(offset.reshape(k, -1, errors.size, n), errors, half)
        density = jnp.where(half[:, None] > 0, density, 0)
        if self.noise is None:
            return density
        return jnp.column_stack([density, self.noise.log_density(jnp, rows)])

    def _with_errors(self, offset: jax.Array, errors: Errors, half: jax.Array) -> jax.Array:
        if errors.size == 1:
            variance = 1 / jnp.diagonal(self.precision_matrices, axis1=1, axis2=2)
            covariance = variance[:, :, None, None, None]
        else:
            covariance = inverse(jnp, self.precision_matrices[:, None, :, :, None])[0]
        if self.df is None or self.errors is None:
            given = given_scale(jnp, offset, covariance, errors)
            return self._by_distance(
                given.distance.sum(1).T, -given.log_det.sum(1).T, half[:, None]
            )
        shape, rate = self.scale_prior
        tilted = rate + self.rounding / 2
        covariance = covariance * (tilted / shape)[:, None, None, None, None]
        integral = over_scales(jnp, offset, covariance, errors, shape[:, None, None])[0]
        constant = shape * (jnp.log(shape * rate / tilted) - 1) - gammaln(shape)
        return integral[:, 0].T + constant - half[:, None] * _LOG_2PI

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        shape = (*sample_shape, *self.batch_shape)
        rows = super().sample(key, shape)
        if not self.batch_shape:
            return rows
        k, d = jnp.shape(self.means)
        drawn = self._drawn_components(key, shape)
        shifts = jnp.broadcast_to(self._row_means - self.means[:, :, None], (k, d, shape[-1]))
        shift = shifts[jnp.minimum(drawn, k - 1), :, jnp.arange(shape[-1])]
        if self.errors is not None:
            white = jax.random.normal(jax.random.fold_in(key, 5), rows.shape)
            shift = shift + coloured(jnp, self.errors, white)
        return jnp.where((drawn < k)[..., None], rows + shift, rows)


def coloured(xp: Any, errors: Any, white: Any) -> Any:
    """Draws of n errors, from (..., n, d) standard normals. A covariance may be singular."""
    if errors.ndim == 2:
        return errors * white
    sd = xp.sqrt(xp.diagonal(errors, axis1=1, axis2=2))
    unit = xp.where(sd > 0, sd, 1)
    variance, axes = xp.linalg.eigh(errors / (unit[:, :, None] * unit[:, None]))
    return sd * (axes * (xp.sqrt(xp.maximum(variance, 0)) * white)[..., None, :]).sum(-1)


class Slopes(dist.Distribution):
    """The (K, d, p) coefficients of K regressions, in the covariates' own units.

    On the r whitened covariates of the `basis`, the slopes of a component with precision T are

        MatrixNormal(loc, T^-1, root root' / slope_precision)

    With `loc` 0 and `root` I, as they are unless given, this is Zellner's g-prior. In the p - r
    directions in which the covariates do not vary, slopes change no row's density.

    Args:
        precisions: (K, d, d), or (K, d) for diagonal ones. An axis of length 1 is shared.
        slope_precision: (K,). 0 leaves the improper density |T|^(r / 2), and None a flat one.
        free_scale: (d,) the sd of the normal slopes in those other directions.
    """

    support = constraints.independent(constraints.real, 3)
    pytree_data_fields = ("precisions", "slope_precision", "free_scale", "loc", "root")
    pytree_aux_fields = ("basis",)

    def __init__(
        self,
        precisions: Any,
        slope_precision: Any,
        basis: Basis,
        free_scale: Any,
        *,
        loc: Any = None,
        root: Any = None,
    ) -> None:
        self.precisions = precisions
        self.slope_precision = slope_precision
        self.basis = basis
        self.free_scale = free_scale
        self.loc = loc
        self.root = root
        k = len(precisions if slope_precision is None else slope_precision)
        super().__init__(event_shape=(k, len(free_scale), len(basis.centre)))

    def _precision_root(self) -> jax.Array:
        """(K, d, d) L, with L L' = T."""
        k, d, _ = self.event_shape
        if jnp.ndim(self.precisions) == 2:
            return jnp.sqrt(jnp.broadcast_to(self.precisions, (k, d)))[:, :, None] * jnp.eye(d)
        return jnp.linalg.cholesky(jnp.broadcast_to(self.precisions, (k, d, d)))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        if self.slope_precision is None:
            raise NotImplementedError("A flat prior cannot be sampled.")
        white = jax.random.normal(key, self.shape(sample_shape))
        slopes, free = jnp.split(white, [self.basis.rank], axis=-1)
        root = self._precision_root()
        eye = jnp.broadcast_to(jnp.eye(root.shape[-1]), root.shape)
        slopes = solve_triangular(root, eye, lower=True).mT @ slopes
        slopes = slopes / jnp.sqrt(self.slope_precision)[:, None, None]
        if self.loc is not None:
            slopes = self.loc + slopes @ self.root.mT
        return jnp.concatenate([slopes, free * self.free_scale[:, None]], -1) @ self.basis.whitening

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        k, d, _ = self.event_shape
        r = self.basis.rank
        slopes, free = jnp.split(value @ self.basis.colouring, [r], axis=-1)
        density = dist.Normal(0, self.free_scale[:, None]).log_prob(free).sum((-3, -2, -1))
        density += k * d * np.linalg.slogdet(self.basis.colouring)[1]
        if self.slope_precision is None:
            return density
        if self.loc is not None:
            slopes = (slopes - self.loc) @ jnp.linalg.inv(self.root).mT
            density -= d * jnp.log(jnp.diagonal(self.root, axis1=1, axis2=2)).sum()
        root, precision = self._precision_root(), self.slope_precision
        density += r * jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum()
        density += d * r / 2 * jnp.log(jnp.where(precision > 0, precision / (2 * np.pi), 1)).sum()
        return density - ((root.mT @ slopes) ** 2).sum((-2, -1)) @ precision / 2
