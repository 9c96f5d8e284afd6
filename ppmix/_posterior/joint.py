"""Draws from the curvature or the gradient of the NumPyro model: Laplace and NUTS."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState

from ppmix._posterior.compiled import Compiled, Data, as_key, random_bits
from ppmix._posterior.draws import SiteDraws
from ppmix._posterior.strata import by_component, without_repeats
from ppmix._posterior.traced import Traced
from ppmix.data.rows import Rows
from ppmix.families.records import Array

#: The Hessian is dense, and costs a gradient for each parameter.
MOST_PARAMETERS = 3000
MOST_CURVATURE_ROWS = 50_000
_FEWEST_CURVATURE_ROWS = 4000
# Rows x parameters^2, of which a Hessian takes some seconds.
_MOST_CURVATURE_WORK = 2 * 10**9
# Few, since the mode of a hierarchical prior may lie far down a funnel.
_NEWTON_STEPS = 3
_WARM_UP = 500


class Tuning(NamedTuple):
    """Of NUTS."""

    acceptance: float = 0.9  # above NumPyro's default, since a component with few rows is a funnel
    thinning: int = 1  # transitions for each draw
    most_gradients: float = np.inf  # of one chain


class TooSlowError(Exception):
    """A chain has used up its gradients."""


class Joint(NamedTuple):
    """A model, with the normal that is nearest to its posterior. Use it under `scoped`."""

    model: Compiled
    centre: np.ndarray  # (P,)
    root: np.ndarray  # (P, P) of the covariance

    def laplace(self, n: int, rng: np.random.Generator) -> SiteDraws:
        """A normal with the curvature of the model, its assignments summed out."""
        size = len(self.centre)
        white = rng.standard_normal((n, size))
        sites, log_prior = self.model.at(self.centre + white @ self.root.T)
        log_normal = -((white**2).sum(1) + size * np.log(2 * np.pi)) / 2
        return SiteDraws(sites, log_prior - log_normal + np.linalg.slogdet(self.root)[1])

    def nuts(
        self, rows: Rows, n: int, chains: int, rng: np.random.Generator, tuning: Tuning
    ) -> tuple[SiteDraws, dict[str, np.ndarray]]:
        """The chains end to end, and (chains, n) statistics. Laplace starts and whitens them."""
        data = Data.of(without_repeats(rows.take(np.flatnonzero(rows.weights))))
        potential = self.model.potential(data)
        runs = []
        for _ in range(chains):
            start = rng.uniform(-1, 1, len(self.centre))
            bits = random_bits(rng, 1)[0]
            spent, run = _chain(potential, bits, start, self.centre, self.root, data, tuning, n=n)
            if spent > tuning.most_gradients:
                raise TooSlowError
            runs.append(run)
        white, stats = jax.tree.map(lambda *parts: np.stack(parts), *runs)
        points = self.centre + white.reshape(-1, len(self.centre)) @ self.root.T
        return SiteDraws(self.model.at(points).sites), stats


def normal(model: Compiled, rows: Rows, is_whole: bool) -> tuple[np.ndarray, np.ndarray]:
    """The (P,) centre, after a few Newton steps, and a (P, P) root of the inverse Hessian.

    `is_whole` is whether these are all the fitted rows, and not a sample that stands for them.
    """
    centre = model.start
    if len(centre) > MOST_PARAMETERS:
        raise ValueError(
            f"The model has {len(centre):,} parameters, and the Laplace approximation and NUTS "
            f"are limited to {MOST_PARAMETERS:,}. Use fewer columns or a simpler covariance, "
            "or another posterior=."
        )
    affordable = _MOST_CURVATURE_WORK // len(centre) ** 2
    size = int(np.clip(affordable, _FEWEST_CURVATURE_ROWS, MOST_CURVATURE_ROWS))
    data = Data.of(by_component(rows, model.declaration.guide, size))
    potential = model.potential(data)
    # The mode of a sample of the rows is further from that of them all than the fit is.
    n_steps = _NEWTON_STEPS if is_whole and np.count_nonzero(rows.weights) <= size else 0
    for steps_left in range(n_steps, -1, -1):
        gradient, hessian = map(np.asarray, _curvature(potential, centre, data))
        root = _inverse_root(hessian)
        white = root.T @ gradient
        if not steps_left or white @ white < 1e-3:
            break
        trials = centre - np.outer([0, 1, 0.5, 0.1], root @ white)
        centre = trials[np.nanargmin([potential.at(trial, data) for trial in trials])]
    return centre, root


@jax.jit
def _curvature(potential: Traced, point: Array, data: Data) -> tuple[Array, Array]:
    gradient, times = jax.linearize(jax.grad(lambda at: potential(at, data)), point)
    return gradient, jax.lax.map(times, jnp.eye(len(point)))


class _Walk(NamedTuple):
    state: HMCState
    spent: Array  # gradients


#: Whitened coordinates, and the sampler's statistics.
_Draw = tuple[Array, dict[str, Array]]


@partial(jax.jit, static_argnames="n")
def _chain(
    potential: Traced,
    bits: Array,
    start: Array,
    centre: Array,
    root: Array,
    data: Data,
    tuning: Tuning,
    n: int,
) -> tuple[Array, _Draw]:
    """The gradients that it took, and n draws. It stands still once it has taken too many."""
    whitened = jax.jit(lambda white: potential(centre + root @ white, data))
    kernel = NUTS(potential_fn=whitened, step_size=0.5, target_accept_prob=tuning.acceptance)

    def transition(_: Array, walk: _Walk) -> _Walk:
        moved = kernel.sample(walk.state, (), {})
        moved = moved._replace(diverging=moved.diverging | walk.state.diverging)
        return _Walk(moved, walk.spent + moved.num_steps)

    def step(walk: _Walk, _: None) -> tuple[_Walk, _Draw]:
        repeats = jnp.where(walk.state.i < _WARM_UP, 1, tuning.thinning)
        repeats = jnp.where(walk.spent > tuning.most_gradients, 0, repeats)
        walk = walk._replace(state=walk.state._replace(diverging=jnp.zeros((), bool)))
        walk = jax.lax.fori_loop(0, repeats, transition, walk)
        stats = {
            "diverging": walk.state.diverging,
            "energy": walk.state.energy,
            "n_steps": walk.state.num_steps,
            "acceptance_rate": walk.state.accept_prob,
        }
        return walk, (walk.state.z, stats)

    first = _Walk(kernel.init(as_key(bits), _WARM_UP, start, (), {}), jnp.zeros(()))
    last, draws = jax.lax.scan(step, first, length=_WARM_UP + n)
    return last.spent, jax.tree.map(lambda values: values[_WARM_UP:], draws)


def _inverse_root(hessian: np.ndarray) -> np.ndarray:
    """R with R R' the inverse of a Hessian, whose negative curvatures count as positive."""
    if not np.isfinite(hessian).all():
        raise ValueError(
            "The model's curvature is not finite at the fit, as when a parameter lies on the edge "
            "of its support. Refit with a smaller K, or use posterior='mean_field'."
        )
    scale = np.maximum(np.abs(hessian.diagonal()), 1e-300) ** -0.5
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(scale, scale))
    return scale[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), 1e-10))
