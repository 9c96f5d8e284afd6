"""The features of a point, and the compiled loop that differentiates them.

They are the log prior and the natural parameters of the mixture. The expected log joint density
is linear in them, with the statistics as coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from ppmix.distributions import Mixture
from ppmix.families.records import Array


class Features(NamedTuple):
    """Features or their coefficients. Those of a role that is fitted elsewhere are empty."""

    log_prior: Array  # (1,) of the sites, in their own coordinates
    log_jacobian: Array  # of each slot
    values: Array  # of the slots' sites, end to end
    weight: Array  # (K,), or (K + 1,) with noise
    log_weight: Array
    offset: Array  # (K, d) e, the mean less an origin
    precision: Array  # (K, B, b, b) T
    weighted_offset: Array  # (K, d) T e
    distance: Array  # (K,) e' T e
    log_det: Array  # (K,)
    shape: Array  # (K,) of the latent scales' Gamma
    rate: Array
    log_norm: Array  # shape ln rate - ln Gamma(shape)

    @property
    def of_mixture(self) -> tuple[Array, ...]:
        return self[3:]


def of_roles(
    mixture: Mixture, roles: tuple[str, ...], origin: Array, size: int
) -> dict[str, Array]:
    """The features of these roles, with precisions in blocks of `size`."""
    found = _of_components(mixture, origin, size) if "components" in roles else {}
    if "weights" in roles:
        found |= {"weight": mixture.weights, "log_weight": jnp.log(mixture.weights)}
    if "tails" in roles:
        shape, rate = mixture.scale_prior
        found |= {"shape": shape, "rate": rate, "log_norm": shape * jnp.log(rate) - gammaln(shape)}
    return found


def _of_components(mixture: Mixture, origin: Array, size: int) -> dict[str, Array]:
    offset = mixture.means - origin
    if size > 1:
        precision = mixture.precision_matrices
        weighted_offset = (precision * offset[:, None]).sum(-1)
        log_det = 2 * jnp.log(jnp.linalg.cholesky(precision).diagonal(axis1=1, axis2=2)).sum(1)
    else:
        precision = jnp.asarray(mixture.precisions)
        precision = precision if precision.ndim == 2 else precision.diagonal(axis1=1, axis2=2)
        precision = jnp.broadcast_to(precision, offset.shape)
        weighted_offset = precision * offset
        log_det = jnp.log(precision).sum(1)
    return {
        "offset": offset,
        "precision": precision.reshape(len(offset), -1, size, size),
        "weighted_offset": weighted_offset,
        "distance": (weighted_offset * offset).sum(1),
        "log_det": log_det,
    }


@dataclass(frozen=True)
class Source:
    """A function from a point and an origin to `Features`, known by its lowered text."""

    digest: bytes
    shapes: tuple[tuple[int, int], ...]
    # Taken out when compiled, so that the cache does not keep the rows alive.
    function: list[Callable[..., Features]] = field(compare=False)


@lru_cache(maxsize=64)
def compiled(source: Source) -> Callable[..., Array]:
    """For the first n points of a batch: each value and gradient, and the sum of the features."""
    function = source.function.pop()

    def loop(points: Array, coefficients: Array, origin: Array, n: Array) -> Array:
        def flat(point: Array) -> Array:
            return jnp.concatenate([part.ravel() for part in function(point, origin)])

        def body(i: Array, found: Array) -> Array:
            features, backward = jax.vjp(flat, points[i])
            value = jnp.where(coefficients[i] == 0, 0, coefficients[i] * features).sum()
            gradient = backward(coefficients[i])[0]
            values, gradients, total = found
            return values.at[i].set(value), gradients.at[i].set(gradient), total + features

        zeros = jnp.zeros(len(points)), jnp.zeros(points.shape), jnp.zeros(coefficients.shape[1])
        return jax.lax.fori_loop(0, n, body, zeros)

    return jax.jit(loop).lower(*map(np.zeros, source.shapes), 0).compile()
