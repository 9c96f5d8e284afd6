"""L-BFGS, with the curvature that known assignments would give as its first guess.

A step with that curvature alone is nearly one of EM. The secants add what overlap takes away.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ppmix._reading.general.newton import Arrow

#: A function's value and its (P,) gradient at a point.
Slope = Callable[[np.ndarray], tuple[float, np.ndarray]]
#: Its (m, P) gradients at a point's probes, with the assignments held as they are at the point.
Probed = Callable[[np.ndarray, np.ndarray], np.ndarray]

_MOST_PAIRS = 16
_MOST_TRIES = 16
# In standard deviations. A Laplace's density has no curvature nearer than its rows lie together.
_RADIUS = 0.5
# One look at the curvature changes a standard deviation by a factor within these.
_LEAST_CURVATURE = 1e-2
_MOST_CURVATURE = 1e4


class Foothold(NamedTuple):
    """Where an ascent stands."""

    point: np.ndarray
    value: float
    gradient: np.ndarray
    root: Arrow  # of the inverse of the curvature
    pairs: tuple[tuple[np.ndarray, np.ndarray], ...] = ()  # moves, and how the gradient fell


def climbed(slope: Slope, at: Foothold, steps: int, least_gain: float) -> Foothold:
    """After so many steps, or one that gains little. The value never falls."""
    for _ in range(steps):
        direction = _direction(at)
        promised = float(at.gradient @ direction)
        if not 1e-13 * max(abs(at.value), 1) < promised < np.inf:
            break
        found = _searched(slope, at, direction, promised)
        if found is None:
            if not at.pairs:
                break
            at = at._replace(pairs=())
            continue
        move = found.point - at.point
        change = at.gradient - found.gradient
        pairs = (*at.pairs, (move, change)) if move @ change > 1e-8 * promised else ()
        gain = found.value - at.value
        at = found._replace(pairs=pairs[-_MOST_PAIRS:])
        if gain < least_gain:
            break
    return at


def measured(probed: Probed, at: Foothold, looks: int = 1) -> Foothold:
    """With the curvature at its point, looked at again for as long as it changes much."""
    root = at.root
    axes = root.axes()
    for _ in range(looks if len(axes) else 0):
        changes = probed(at.point, at.point + _RADIUS * root.times(axes)) - at.gradient
        if not (np.abs(changes) < 1e150).all():
            root = Arrow(*(part / 10 for part in root))
            continue
        hessian = root.hessian(axes, changes * len(axes) / _RADIUS)
        change = hessian.inverse_root(_clipped)
        root = root.then(change)
        if np.abs(np.log(change.row_norms())).max() < 0.2:
            break
    return at._replace(root=root)


def summit(slope: Slope, probed: Probed, point: np.ndarray, root: Arrow, steps: int) -> Foothold:
    """Newton's method from far away, to within a small part of a nat."""
    at = Foothold(point, *slope(point), root)
    for _ in range(steps):
        before = measured(probed, at, looks=2)
        at = climbed(slope, before._replace(pairs=()), 3, 0.01)
        if not at.value > before.value + 0.1:
            break
    return at


def _direction(at: Foothold) -> np.ndarray:
    direction, shares = at.gradient.copy(), []
    for move, change in reversed(at.pairs):
        shares.append(move @ direction / (move @ change))
        direction -= shares[-1] * change
    direction = at.root.times(at.root.transposed_times(direction[None]))[0]
    for (move, change), share in zip(at.pairs, reversed(shares)):
        direction += (share - change @ direction / (move @ change)) * move
    return direction


def _searched(
    slope: Slope, at: Foothold, direction: np.ndarray, promised: float
) -> Foothold | None:
    """A step that gains, lengthened while the slope stays steep, as it does near a saddle."""
    size, best, has_shrunk = 1.0, None, False
    for _ in range(_MOST_TRIES):
        point = at.point + size * direction
        value, gradient = slope(point)
        least = at.value + 1e-3 * size * promised if best is None else best.value
        if value > least and (np.abs(gradient) < 1e150).all():
            best = Foothold(point, value, gradient, at.root)
            if has_shrunk or gradient @ direction < 0.8 * promised:
                break
            size *= 3
        elif best is None:
            # To the top of the parabola through what is known.
            shortfall = size * promised - (value - at.value)
            size *= np.clip(size * promised / (2 * shortfall), 0.1, 0.5) if shortfall > 0 else 0.1
            has_shrunk = True
        else:
            break
    return best


def _clipped(values: np.ndarray) -> np.ndarray:
    """Eigenvalues made positive, so that a step leaves a saddle. A zero becomes 1."""
    values = np.abs(values)
    return np.where(values < 1e-14, 1, np.clip(values, _LEAST_CURVATURE, _MOST_CURVATURE))
