"""Gaussians and Student-t's that are observed with a known Gaussian error.

A value with the covariance C / z about its mean, and an error with the covariance S, give a row
whose offset e is Normal(0, C / z + S). A Gaussian has z = 1. A Student-t has z ~ Gamma(a, a), which
is integrated out by the trapezoid rule in ln z, to about six digits.

The d columns are B blocks of size b, and the n rows lie on the last axis. `xp` is numpy or its like
for JAX.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ppmix._util.small_matrices import inverse, repeat

_N_NODES = 26
# The first nodes lie ever further apart, since the density of ln z falls slowly on that side.
_N_SPREAD_NODES = 5
# In nats below the integrand's peak: where the nodes begin to spread, and where they end above.
_NEAR = 3.0
_FAR = 16.0


class Errors(NamedTuple):
    """The errors of n rows, and their missing cells."""

    covariance: Any  # (B, b, b, n), with 0 beside a missing cell
    missing: Any  # (B, b, n); None if no cell is

    @classmethod
    def of(cls, xp: ModuleType, errors: Any, missing: Any, size: int) -> "Errors":
        """From (n, d) sds or (n, d, d) covariances, and (n, d) flags, for blocks of `size`."""
        n, d = errors.shape[:2]
        if errors.ndim == 3:
            size = d
            covariance = errors.transpose(1, 2, 0)[None].copy()
        else:
            covariance = (errors * errors).T.copy().reshape(-1, size, 1, n) * np.eye(size)[
                :, :, None
            ]
        return cls(covariance, None if missing is None else missing.T.reshape(-1, size, n))

    @property
    def size(self) -> int:
        return self.covariance.shape[1]


class Given(NamedTuple):
    """Rows under K components, at one value of z. Missing cells have 0 in the first two."""

    precision: Any  # (K, B, b, b, n) P = (C / z + S)^-1
    force: Any  # (K, B, b, n) P e
    distance: Any  # (K, B, n) e' P e
    log_det: Any  # (K, B, n) -ln|P|


def given_scale(xp: ModuleType, offset: Any, covariance: Any, errors: Errors) -> Given:
    """For (K, B, b, n) offsets and (K, B, b, b, n or 1) covariances C / z."""
    total = covariance + errors.covariance
    if errors.missing is None:
        precision, log_det = inverse(xp, total)
    else:
        is_out = errors.missing[:, None] | errors.missing[:, :, None]
        precision, log_det = inverse(xp, xp.where(is_out, np.eye(errors.size)[:, :, None], total))
        precision = xp.where(is_out, 0, precision)
        offset = xp.where(errors.missing, 0, offset)
    force = precision[:, :, 0] * offset[:, :, :1]
    for j in range(1, errors.size):
        force = force + precision[:, :, j] * offset[:, :, j, None]
    return Given(precision, force, (force * offset).sum(2), log_det)


#: The arrays to average over z, from the rows at one z, and from z and ln z, both (K, 1 or B, n).
Integrand = Callable[[Given, Any, Any], tuple[Any, ...]]


def over_scales(
    xp: ModuleType,
    offset: Any,
    covariance: Any,
    errors: Errors,
    shape: Any,
    integrand: Integrand = lambda *_: (),
    separate: bool = False,
) -> tuple[Any, tuple[Any, ...]]:
    """The integral over ln z of exp(a (ln z - z + 1) - (distance + log_det) / 2).

    Args:
        shape: (K, 1, 1) a.
        separate: whether each block has a z of its own.

    Returns:
        Its (K, 1 or B, n) logarithm, and the posterior means of the `integrand`.
    """

    def joined(values: Any) -> Any:
        return values if separate else values.sum(-2, keepdims=True)

    n_cells = np.full((offset.shape[1], 1), errors.size)
    if errors.missing is not None:
        n_cells = n_cells - errors.missing.sum(1)
    distances = (
        joined(given_scale(xp, offset, covariance, each).distance)
        for each in (errors, errors._replace(covariance=0 * errors.covariance))
    )
    low, high = _reach(xp, shape, shape + joined(n_cells) / 2, *distances)
    step = (high - low) / (_N_NODES - _N_SPREAD_NODES - 1)

    def node(index: Any) -> tuple[Any, tuple[Any, ...]]:
        place = index - _N_SPREAD_NODES
        spread = 2.5 * xp.exp(-place / 2)
        log_scale = low + step * (place - spread)
        scale = xp.exp(log_scale)
        given = given_scale(xp, offset, covariance / scale[:, :, None, None], errors)
        log_term = shape * (log_scale - scale + 1) - joined(given.distance + given.log_det) / 2
        return log_term + xp.log(1 + spread / 2), integrand(given, scale, log_scale)

    def add(index: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        top, total, sums = state
        log_term, values = node(index + 1)
        higher = xp.maximum(top, log_term)
        old = xp.exp(xp.maximum(top - higher, -300))
        new = xp.exp(xp.maximum(log_term - higher, -300))
        sums = tuple(_like(old, s) * s + _like(new, v) * v for s, v in zip(sums, values))
        return higher, old * total + new, sums

    first, values = node(0)
    top, total, sums = repeat(xp, _N_NODES - 1, add, (first, xp.ones_like(first), values))
    return top + xp.log(total * step), tuple(part / _like(total, part) for part in sums)


def _reach(
    xp: ModuleType, shape: Any, power: Any, with_errors: Any, without_errors: Any
) -> tuple[Any, Any]:
    """The ends of the evenly spaced nodes, from a row's squared distances at z = 1.

    Without errors, z is Gamma(power, shape + distance / 2). The errors move it towards its prior,
    and no lower z gains the likelihood more than half the distance that they leave.
    """

    def fall(nats: Any, shape: Any) -> Any:
        """How far ln z lies below a Gamma's mode, at most, where its density has lost so much."""
        return xp.sqrt(2 * nats / shape) + nats / shape

    log_stretch = xp.log(1 + without_errors / (2 * shape))
    low = -xp.minimum(fall(_NEAR + with_errors / 2, shape), log_stretch + fall(_NEAR, shape))
    # The errors can explain a row at z = 1 only if its tail would not do far better.
    unexplained = xp.maximum(with_errors / 2 - power * log_stretch - _FAR, 0)
    return low, xp.log(power / (shape + unexplained) * (1 + fall(_FAR, power)))


def _like(weight: Any, values: Any) -> Any:
    """(K, 1 or B, n) weights, with the further axes of the values."""
    return weight.reshape(*weight.shape[:2], *(1,) * (values.ndim - 3), -1)
