"""Newton's method from gradients alone, for a mode or for the best Gaussian.

At points m + L e with whitened e, the average of -L' g e' is the Hessian in the coordinates that
L whitens. L is improved until that is the identity, which also preconditions the step in m.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ppmix.families.records import Array, Namespace


class Evaluation(NamedTuple):
    """A function at n points of P coordinates."""

    values: np.ndarray  # (n,)
    gradients: np.ndarray  # (n, P)
    features: Any = None  # whatever else the caller wants kept


Function = Callable[[np.ndarray], Evaluation]

_MOST_STEPS = 200
_MOST_TRIES = 24
# How far from a mode, in standard deviations, gradients are taken to find the Hessian.
_RADIUS = 1e-3
# Another step is taken while the last one gained this many nats.
_WORTH_A_STEP = 1e-2


class Arrow(NamedTuple):
    """A matrix over s shared coordinates and K blocks of b, with no entries between two blocks.

    As a root it is lower triangular by blocks; as a Hessian it is symmetric. A dense matrix is
    the case b = 0. Vectors are the rows of (n, P) arrays.
    """

    shared: np.ndarray  # (s, s)
    cross: np.ndarray  # (K, b, s)
    own: np.ndarray  # (K, b, b)

    @classmethod
    def diagonal(cls, scale: np.ndarray, k: int = 1, b: int = 0) -> "Arrow":
        s = len(scale) - k * b
        return cls(np.diag(scale[:s]), np.zeros((k, b, s)), scale[s:].reshape(k, b, 1) * np.eye(b))

    def parts(self, vectors: Array) -> tuple[Array, Array]:
        """(s, n) and (K, b, n)."""
        k, b, s = self.cross.shape
        return vectors.T[:s], vectors.T[s:].reshape(k, b, len(vectors))

    def times(self, vectors: Array, xp: Namespace = np) -> Array:
        shared, own = self.parts(vectors)
        return _joined(xp, self.shared @ shared, self.cross @ shared + self.own @ own)

    def transposed_times(self, vectors: np.ndarray) -> np.ndarray:
        shared, own = self.parts(vectors)
        return _joined(np, self.shared.T @ shared + (self.cross.mT @ own).sum(0), self.own.mT @ own)

    def then(self, other: "Arrow") -> "Arrow":
        """The product of two roots."""
        cross = self.cross @ other.shared + self.own @ other.cross
        return Arrow(self.shared @ other.shared, cross, self.own @ other.own)

    def axes(self) -> np.ndarray:
        """(s + b, P) a unit step in each shared coordinate, and in each of all blocks at once."""
        k, b, s = self.cross.shape
        return _axes(k, b, s)[: b + s] / np.sqrt(max(b + s, 1))

    def dense(self) -> "Arrow":
        """The same root, with room for every pair of coordinates."""
        size = len(self.shared) + self.own.shape[0] * self.own.shape[1]
        return Arrow(self.times(np.eye(size)).T, np.zeros((1, 0, size)), np.zeros((1, 0, 0)))

    def log_det(self) -> float:
        return float(np.linalg.slogdet(self.shared)[1] + np.linalg.slogdet(self.own)[1].sum())

    def row_norms(self) -> np.ndarray:
        """(P,) the length of each row: of a root, the standard deviations."""
        own = (self.cross**2).sum(-1) + (self.own**2).sum(-1)
        return np.sqrt(np.append((self.shared**2).sum(-1), own))

    def hessian(self, draws: np.ndarray, gradients: np.ndarray) -> "Arrow":
        """Minus the whitened Hessian, from the gradients at m + L draws."""
        shared, own = self.parts(self.transposed_times(gradients) / -len(draws))
        by_shared, by_own = self.parts(draws)
        return Arrow(shared @ by_shared.T, own @ by_shared.T, own @ by_own.mT)

    def inverse_root(self, safe: Callable[[np.ndarray], np.ndarray], share: float = 1) -> "Arrow":
        """Of this Hessian blended with the identity, after `safe` has mended its eigenvalues."""

        def of(matrix: np.ndarray) -> np.ndarray:
            values, vectors = np.linalg.eigh((matrix + matrix.mT) / 2)
            return vectors * safe(values)[..., None, :] ** -0.5 @ vectors.mT

        b, s = self.cross.shape[1:]
        own = of(share * self.own + (1 - share) * np.eye(b))
        coupling = own @ (share * self.cross)
        shared = of(share * self.shared + (1 - share) * np.eye(s) - (coupling.mT @ coupling).sum(0))
        return Arrow(shared, -own @ coupling @ shared, own)


def _joined(xp: Namespace, shared: Array, own: Array) -> Array:
    return xp.concatenate([shared, own.reshape(own.shape[0] * own.shape[1], own.shape[2])]).T


class Summit(NamedTuple):
    """Where a climb ended."""

    centre: np.ndarray
    root: Arrow
    value: float
    found: Evaluation  # the function's answer at the centre, or at the draws


def mode(
    function: Function,
    centre: np.ndarray,
    root: Arrow,
    steps: int = _MOST_STEPS,
    least_gain: float = _WORTH_A_STEP**2,
) -> Summit:
    """Climb to a maximum. `root` is a rough root of minus the inverse Hessian."""
    draws = _axes(*root.cross.shape)
    found = function(centre[None])
    for _ in range(steps if len(centre) and _is_finite(found) else 0):
        near = function(centre + _RADIUS * root.times(draws))
        if _is_finite(near):
            hessian = root.hessian(draws, (near.gradients - found.gradients) / _RADIUS)
            root = root.then(hessian.inverse_root(_magnitude))
        slope = root.transposed_times(found.gradients)
        step = root.times(slope)[0]
        promised = (slope**2).sum()
        if promised < 1e-14 * max(abs(found.values[0]), 1):
            break
        for size in 0.4 ** np.arange(_MOST_TRIES):
            trial = function((centre + size * step)[None])
            if (
                _is_finite(trial)
                and (gain := trial.values[0] - found.values[0]) > 0.1 * size * promised
            ):
                break
        else:
            break
        centre, found = centre + size * step, trial
        if gain < least_gain:
            break
    return Summit(centre, root, found.values[0], found)


def gaussian(function: Function, centre: np.ndarray, root: Arrow, fewest: int = 64) -> Summit:
    """Climb the average over fixed draws of N(centre, root root'), plus ln|root|.

    There are at least `fewest` pairs of draws.
    """
    draws = whitened_draws(*root.cross.shape, fewest)
    for _ in range(_MOST_TRIES):
        points = centre + root.times(draws)
        found = function(points)
        if _is_finite(found):
            break
        root = Arrow(*(part / 4 for part in root))
    for _ in range(_MOST_STEPS if len(centre) and _is_finite(found) else 0):
        slope = found.gradients.mean(0, keepdims=True)
        hessian = root.hessian(draws, found.gradients - slope)
        newton = root.then(hessian.inverse_root(_magnitude))
        step = newton.times(newton.transposed_times(slope))[0]
        for size in 0.4 ** np.arange(_MOST_TRIES // 2):
            change = hessian.inverse_root(lambda values: np.maximum(values, 0.1), size)
            new_root = root.then(change)
            moved = centre + size * step + new_root.times(draws)
            promised = (found.gradients * (moved - points)).sum(1).mean() + change.log_det()
            if size == 1 and abs(promised) < 1e-9:
                return Summit(centre, root, found.values.mean() + root.log_det(), found)
            trial = function(moved)
            gain = trial.values.mean() - found.values.mean() + change.log_det()
            if _is_finite(trial) and gain > 0.1 * abs(promised):
                break
        else:
            break
        centre, root = centre + size * step, new_root
        points, found = moved, trial
        if gain < _WORTH_A_STEP * size:
            break
    return Summit(centre, root, found.values.mean() + root.log_det(), found)


def _is_finite(found: Evaluation) -> bool:
    return bool((np.abs(found.values) < 1e150).all() and (np.abs(found.gradients) < 1e150).all())


def _magnitude(values: np.ndarray) -> np.ndarray:
    """Eigenvalues made positive, so that a step leaves a saddle. A zero becomes 1."""
    values = np.abs(values)
    return np.where(values < 1e-14, 1, np.maximum(values, 1e-2))


@lru_cache(maxsize=4)
def whitened_draws(k: int, b: int, s: int, fewest: int = 64) -> np.ndarray:
    """Antithetic draws with exactly the identity as covariance, over the shared and any block."""
    n = max(fewest, (b + s) * 5 // 4)
    rng = np.random.default_rng(0)
    shared = np.broadcast_to(rng.standard_normal((n, s)), (k, n, s))
    frames = np.linalg.qr(np.concatenate([shared, rng.standard_normal((k, n, b))], axis=2))[0]
    return _antithetic(frames, s)


def _axes(k: int, b: int, s: int) -> np.ndarray:
    """The same along the axes, with all the blocks moving at once."""
    return _antithetic(np.broadcast_to(np.eye(b + s), (k, b + s, b + s)), s)


def _antithetic(frames: np.ndarray, s: int) -> np.ndarray:
    half = _joined(np, frames[0, :, :s].T, frames[:, :, s:].mT) * np.sqrt(frames.shape[1])
    return np.concatenate([half, -half])
