"""Coordinates for an angle, in which a posterior may lie across the two ends of its range.

The coordinate u runs over the whole line, and the angle is u wrapped into its range. In place of a
Jacobian stands a window w with sum_j w(u + 2 pi j) = 1, wherever it is centred. So p(angle) w(u)
is a proper density of u, with the model's evidence and the model's posterior of the angle.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from ppmix._reading.supports import base_constraint, support_of
from ppmix.families.records import Array, Namespace

_EDGE = 0.5  # radians, over which the window falls


def wrapped(angle: Array) -> Array:
    """Into [-pi, pi)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def nearest(angle: Array, centre: Array) -> Array:
    """The same direction, within half a turn of the centre."""
    return centre + wrapped(angle - centre)


def log_window(xp: Namespace, u: Array) -> Array:
    """ln [sigmoid((u + pi) / edge) - sigmoid((u - pi) / edge)], whose sum over turns telescopes."""
    falls = xp.logaddexp(0, (u - np.pi) / _EDGE) + xp.logaddexp(0, (-u - np.pi) / _EDGE)
    return np.log1p(-np.exp(-2 * np.pi / _EDGE)) - falls


class Wrap(Transform):
    """From u to the range around `middle`, with the window around the coordinates `centre`."""

    def __init__(self, middle: float, centre: Array) -> None:
        self.middle = middle
        self.centre = centre

    def __call__(self, x: Array) -> Array:
        return self.middle + wrapped(x)

    def _inverse(self, y: Array) -> Array:
        return y - self.middle

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return log_window(jnp, x - self.centre)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.middle, self.centre), (("middle", "centre"), {})


def middle_of(site: dict[str, Any]) -> float | None:
    """Of a latent's range, if that is one turn between two numbers. None for any other site."""
    support = base_constraint(support_of(site))
    if site["type"] != "sample" or not isinstance(support, constraints.interval):
        return None
    low, high = support.lower_bound, support.upper_bound
    # A JAX array may be traced, or follow other sites.
    if not all(isinstance(bound, int | float | np.ndarray) for bound in (low, high)):
        return None
    middle = float(np.mean(low)) + np.pi
    is_one_turn = np.ptp(low) == 0 and np.allclose(high, middle + np.pi, rtol=0)
    return middle if is_one_turn else None


def transform_of(site: dict[str, Any], centre: Array | None) -> Transform:
    """From a site's coordinates to its value. An angle wraps, if its window is given a centre."""
    if centre is None or (middle := middle_of(site)) is None:
        return biject_to(support_of(site))
    return Wrap(middle, centre)
