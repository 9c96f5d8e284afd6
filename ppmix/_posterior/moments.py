"""What a draw says of the quantities that every fit reports: weights, means and covariances."""

from contextlib import suppress
from typing import Any

import jax.numpy as jnp

from ppmix._util import blocks
from ppmix.distributions import LowRankMixture, Mixture, unwrap
from ppmix.distributions.low_rank import recorded_variance
from ppmix.families import Family
from ppmix.families.records import Array


def moments(mixture: Any, family: Family, shares: Array) -> dict[str, Array]:
    """Of an observed site's distribution, as far as it shows them.

    "weights" is (K,), with any noise last, and "means" is (K, d). The spread is (K, B, b, b)
    "precisions" with any (K,) "df", or else (K, d, d) "covariances". Weights that vary by row
    are averaged with the rows' (n,) `shares`; moments that vary by row are left out.
    """
    if isinstance(mixture, Mixture):
        return _of_ellipsoids(mixture, family)
    if isinstance(mixture, LowRankMixture):
        variance = recorded_variance(jnp, 1 / mixture.precisions, mixture.resolution)
        covariances = mixture.loadings.mT @ mixture.loadings + jnp.diag(variance)
        return {"weights": mixture.weights, "means": mixture.means, "covariances": covariances}
    weights = jnp.asarray(mixture.mixing_distribution.probs)
    found = {"weights": weights if weights.ndim == 1 else shares @ weights}
    shape = (weights.shape[-1], family.n_columns)
    # Not every distribution has moments.
    with suppress(AttributeError, NotImplementedError):
        if mixture.component_mean.size == shape[0] * shape[1]:
            found["means"] = mixture.component_mean.reshape(shape)
        if mixture.component_variance.size == shape[0] * shape[1]:
            variances = mixture.component_variance.reshape(*shape, 1)
            component = unwrap(getattr(mixture, "component_distribution", mixture))
            if shape[1] == 1 or not component.event_shape:
                found["covariances"] = variances * jnp.eye(shape[1])
    return found


def precisions_of(mixture: Mixture, family: Family) -> Array:
    """(K, B, b, b) in the family's blocks."""
    matrices: Array = mixture.precision_matrices
    return blocks.from_dense(matrices, family.block_size)


def _of_ellipsoids(mixture: Mixture, family: Family) -> dict[str, Array]:
    precisions = precisions_of(mixture, family)
    found = {"weights": mixture.weights, "means": mixture.means, "precisions": precisions}
    if mixture.df is not None:
        shape, rate = mixture.scale_prior
        found |= {"precisions": precisions * (shape / rate)[:, None, None, None], "df": 2 * shape}
    return found
