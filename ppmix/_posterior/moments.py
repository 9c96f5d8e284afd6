"""What a draw says of the quantities that every fit reports: weights, means and covariances."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp

from ppmix._util import blocks
from ppmix.distributions import LowRankMixture, Mixture, ProductMixture, unwrap
from ppmix.distributions.low_rank import recorded_variance
from ppmix.families import Family
from ppmix.families.records import Array

#: "weights" (K,), any noise last; and any of "means" (K, d), "covariances" (K, d, d), "df" (K,).
Moments = dict[str, Array]


def of_ellipsoids(mixture: Mixture, family: Family) -> Moments:
    """With (K, B, b, b) "precisions" in place of the covariances, as `Draws` has them."""
    matrices: Array = mixture.precision_matrices
    precisions = blocks.from_dense(matrices, family.block_size)
    found = {"weights": mixture.weights, "means": mixture.means, "precisions": precisions}
    if mixture.df is not None:
        shape, rate = mixture.scale_prior
        found |= {"precisions": precisions * (shape / rate)[:, None, None, None], "df": 2 * shape}
    return found


def of_any(mixture: Any, x: Array, weight: Array) -> Moments:
    """Of an observed site's distribution, without any dither.

    What varies by row is pooled over the (n, d) rows x, with their (n,) weights. The moments of a
    product are those of its numeric columns, beside its "probabilities" and "rates".
    """
    if isinstance(mixture, ProductMixture):
        found = {} if mixture.numeric is None else of_any(mixture.numeric, x, weight)
        own = {name: getattr(mixture, name) for name in ("weights", "probabilities", "rates")}
        return found | {name: values for name, values in own.items() if values is not None}
    if isinstance(mixture, LowRankMixture):
        variance = recorded_variance(jnp, 1 / mixture.precisions, mixture.resolution)
        covariances = mixture.each_loadings.mT @ mixture.each_loadings + jnp.diag(variance)
        return {"weights": mixture.weights, "means": mixture.means, "covariances": covariances}
    if isinstance(mixture, Mixture):
        covariances = mixture.recorded_tril @ mixture.recorded_tril.mT
        found = {"weights": mixture.weights, "means": mixture.means, "covariances": covariances}
        if mixture.df is not None:
            shape, rate = mixture.scale_prior
            found |= {"covariances": covariances * (rate / shape)[:, None, None], "df": 2 * shape}
        return found
    return _of_numpyro(mixture, x, weight)


def _of_numpyro(mixture: Any, x: Array, weight: Array) -> Moments:
    n, d = x.shape
    k = mixture.mixture_size
    weights = jnp.broadcast_to(mixture.mixing_distribution.probs, (n, k))
    found = {"weights": weight @ weights / weight.sum()}
    # Not every distribution has moments.
    with suppress(AttributeError, NotImplementedError):
        means = mixture.component_mean.reshape(-1, k, d)
        shares = jnp.ones((1, k))
        if len(means) > 1:
            joint = mixture.component_log_probs(x.reshape(n, *mixture.event_shape))
            shares = jax.nn.softmax(jax.nn.log_softmax(joint, 1) + jnp.log(weight)[:, None], 0)
        found["means"] = jnp.einsum("nk,nki->ki", shares, means)
        # The law of total variance.
        gaps = means - found["means"]
        each = _within(mixture, k, d) + gaps[..., None] * gaps[..., None, :]
        found["covariances"] = jnp.einsum("nk,nkij->kij", shares, each)
    return found


def _within(mixture: Any, k: int, d: int) -> Array:
    """(n or 1, K, d, d) the components' covariances; diagonal, unless they give a matrix."""
    component = unwrap(getattr(mixture, "component_distribution", mixture))
    if hasattr(component, "covariance_matrix") and not hasattr(component, "df"):
        return jnp.broadcast_to(component.covariance_matrix, (1, k, d, d))
    return mixture.component_variance.reshape(-1, k, d, 1) * jnp.eye(d)
