"""The evidence at each K by sequential Monte Carlo (Del Moral, Doucet and Jasra 2006).

It asks nothing of a model but a proper prior, and pays for that: it compiles at each K, and serves
only small models. Particles from the prior are reweighted, resampled and moved as the likelihood's
power rises from 0 to 1, and the product of the mean weights estimates the evidence.
"""

from collections.abc import Callable
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtr
from numpyro import handlers
from scipy.special import softmax

from ppmix._k_posterior.declared import Declared, coordinates, log_density
from ppmix._k_posterior.record import CannotSampleError, Estimate
from ppmix._reading.general.sites import Placed
from ppmix.families.records import Array

_RUNS = 8
_PARTICLES = 128  # in each run
_KEPT = 0.6  # the effective share of the particles after each rise of the power
_POWERS = 2.0 ** -np.arange(0, 100, 0.25)  # the rises to choose from, as shares of what is left
_MOST_COORDINATES = 24  # at the fit's K
_NO_MASS = 0.01  # a K with less than this share, and less than the one before, is the last
_USUAL_RISES = 200  # over all the K's that have mass
_MOST_SPREAD = 1.0  # nats
_COMPILING = 2.5  # seconds for each K


class _Evidence:
    """The programs of one K. A point ends with a standard normal for each narrowing's kind."""

    def __init__(self, declared: Declared, k: int) -> None:
        self.declared = declared
        self.k = k
        self.slots = tuple(declared.layout(k).latents.values())
        self.n_latent = sum(prod(slot.free_shape) for slot in self.slots)
        self.size = self.n_latent + (k if declared.n_kinds > 1 else 0)
        self.densities = declared.batched(self._densities)
        self.n_moves = 4 + self.size  # after each rise of the power
        #: About how many seconds it takes to score all the particles, and has taken so far.
        self.cost = 1e-9 * _RUNS * _PARTICLES * (4000 + 20 * declared.rows.x.size * k)
        self.work = _COMPILING

    def log_evidence(self, rng: np.random.Generator) -> np.ndarray:
        """(_RUNS,) estimates, whose exponentials are independent and nearly unbiased."""
        bits = rng.integers(2**32, size=(_RUNS * _PARTICLES, 2), dtype=np.uint32)
        points, factors = self.declared.batched(self._draw, reads_rows=False)(bits)
        points = points.reshape(_RUNS, _PARTICLES, self.size)
        densities = self._at(points)
        total = np.full(_RUNS, float(factors[0]))
        left = 1.0
        while left:
            rise = _rise(densities[..., 1].ravel(), left)
            left -= rise
            log_weight = rise * densities[..., 1]
            total += np.logaddexp.reduce(log_weight, axis=1) - np.log(_PARTICLES)
            if not np.isfinite(total).all():
                raise CannotSampleError("too few draws from its prior can give the rows")
            if left:
                chosen = np.arange(_RUNS)[:, None], _resampled(log_weight, rng)
                points, densities = self._moved(points[chosen], densities[chosen], 1 - left, rng)
        return total

    def _moved(
        self, points: np.ndarray, densities: np.ndarray, power: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Metropolis steps in about two coordinates each, on many scales: components differ."""
        spread = np.subtract(*np.quantile(points, [0.9, 0.1], axis=(0, 1)))
        for _ in range(self.n_moves):
            is_moved = rng.random(points.shape) < 2 / max(self.size, 1)
            scale = spread * np.exp(rng.uniform(-4, 0, (_RUNS, _PARTICLES, 1)))
            proposed = points + is_moved * scale * rng.standard_normal(points.shape)
            there = self._at(proposed)
            log_ratio = (there - densities) @ [1, power]
            is_taken = (-rng.standard_exponential(log_ratio.shape) < log_ratio)[..., None]
            points = np.where(is_taken, proposed, points)
            densities = np.where(is_taken, there, densities)
        return points, densities

    def _at(self, points: np.ndarray) -> np.ndarray:
        """(_RUNS, _PARTICLES, 2) the log prior and the log likelihood."""
        self.work += self.cost
        densities = self.densities(points.reshape(_RUNS * _PARTICLES, self.size))
        return np.fmax(densities, -np.inf).reshape(_RUNS, _PARTICLES, 2)

    def _kinds(self, normals: Array) -> Array:
        n_kinds = self.declared.n_kinds
        return jnp.minimum(ndtr(normals) * n_kinds, n_kinds - 1).astype(int)

    def _densities(self, point: Array) -> Array:
        normals = point[self.n_latent :]
        placed = Placed(self.slots, point, {})
        sites, joint = self.declared.run(self.k, self._kinds(normals), placed)
        log_prior = log_density(sites, sites) + sum(placed.log_jacobians.values())
        log_likelihood = self.declared.rows.weights @ logsumexp(joint, axis=1)
        return jnp.stack([log_prior - normals @ normals / 2, log_likelihood])

    def _draw(self, bits: Array) -> tuple[Array, Array]:
        """A point from the prior, and the sum of the factors, which depend on K alone."""
        keys = jax.random.split(jax.random.wrap_key_data(bits, impl="threefry2x32"))
        normals = jax.random.normal(keys[0], (self.size - self.n_latent,))
        sites, _ = self.declared.run(self.k, self._kinds(normals), handlers.seed(rng_seed=keys[1]))
        factors = sites.keys() - {slot.site.name for slot in self.slots}
        return jnp.append(coordinates(sites, self.slots), normals), log_density(sites, factors)


def by_tempering(
    declared: Declared,
    log_prior: np.ndarray,
    most_work: float,
    rng: np.random.Generator,
    on_progress: Callable[[float], None],
) -> Estimate:
    """K by K, until the posterior has died away beyond the fit's K."""
    fitted_k = declared.fitted_k
    fitted = _Evidence(declared, fitted_k)
    if fitted.size > _MOST_COORDINATES or _USUAL_RISES * fitted.n_moves * fitted.cost > most_work:
        raise CannotSampleError("it is too large for each K to be sampled apart")
    log_joint = np.full((_RUNS, len(log_prior)), -np.inf)
    work = 0.0
    for index in np.flatnonzero(log_prior > -np.inf):
        if work > most_work:
            raise CannotSampleError("too many K's have mass for each to be sampled apart")
        evidence = _Evidence(declared, int(index) + 1)
        log_joint[:, index] = log_prior[index] + evidence.log_evidence(rng)
        work += evidence.work
        on_progress(min(work / most_work, 1))
        chances = softmax(log_joint).sum(0)
        # Runs that differ by more have missed modes, and their spread would understate that.
        if chances[index] > _NO_MASS and log_joint[:, index].std() > _MOST_SPREAD:
            raise CannotSampleError(f"runs at K = {index + 1} alone disagree on its evidence")
        is_falling = chances[index] < min(_NO_MASS, chances[index - 1])
        if index >= fitted_k and is_falling and log_prior[index] >= log_prior[index:].max():
            break
    # The estimate is a ratio of means, so each run's part in its error is found by linearising.
    shares = _RUNS * softmax(log_joint)
    runs = chances + shares - chances * shares.sum(1, keepdims=True)
    estimate = Estimate.of(runs, f"Sampled at each K by {_RUNS} runs of sequential Monte Carlo.")
    return estimate._replace(chances=chances)


def _rise(log_likelihood: np.ndarray, left: float) -> float:
    """The largest rise of the power that keeps enough of the particles that are possible."""
    possible = log_likelihood[np.isfinite(log_likelihood)]
    weights = np.exp(np.outer(left * _POWERS, possible - possible.max(initial=-np.inf)))
    is_enough = weights.sum(1) ** 2 >= _KEPT * len(possible) * (weights**2).sum(1)
    is_enough[-1] = True
    return float(left * _POWERS[is_enough.argmax()])


def _resampled(log_weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(_RUNS, _PARTICLES) indices, by systematic resampling."""
    running = softmax(log_weight, axis=1).cumsum(1)
    marks = (np.arange(_PARTICLES) + rng.random((_RUNS, 1))) / _PARTICLES
    return (running[:, None, :-1] < marks[:, :, None]).sum(2)
