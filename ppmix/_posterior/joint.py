"""Draws that go through the NumPyro model, and so serve any prior: Laplace, NUTS, guide, prior."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import NUTS
from numpyro.infer.hmc import HMCState
from numpyro.infer.util import log_density

from ppmix._fitted.declaration import Declaration, Labelled
from ppmix._posterior.draws import Draws
from ppmix._posterior.response import standing_for
from ppmix._posterior.scatter import FreeScatter
from ppmix._reading.supports import support_of
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.distributions import Mixture
from ppmix.families.records import Array

#: The Hessian is dense, and costs a gradient for each parameter.
MOST_PARAMETERS = 3000
_CURVATURE_ROWS = 50_000
# Few, since the mode of a hierarchical prior may lie far down a funnel.
_NEWTON_STEPS = 3
_WARM_UP = 500

#: The (N, d) rows, their effective weights, and their labels or None.
_Data = tuple[np.ndarray, np.ndarray, np.ndarray | None]


class Joint:
    """A fitted model's density over its sites, flattened and unconstrained.

    Use it under `scoped`. Each method compiles once, so keep the object.
    """

    def __init__(self, declaration: Declaration, free_scatter: FreeScatter | None) -> None:
        self.declaration = declaration
        self.free_scatter = free_scatter
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._hessian = jax.jit(self._hessian_fn)
        self._potential = jax.jit(self._potential_fn)
        self._at = jax.jit(partial(jax.lax.map, self._at_fn, batch_size=128))
        self._chain = jax.jit(self._chain_fn, static_argnames="n")

    def laplace(self, rows: Rows, n: int, rng: np.random.Generator) -> Draws:
        """A normal with the curvature of the model, its assignments summed out."""
        centre, root = self._normal(rows)
        white = rng.standard_normal((n, len(centre)))
        draws = _on_host(self._at(centre + white @ root.T))
        log_normal = -((white**2).sum(1) + len(centre) * np.log(2 * np.pi)) / 2
        return draws._replace(log_ratio=draws.log_ratio - log_normal + np.linalg.slogdet(root)[1])

    def nuts(
        self, rows: Rows, n: int, chains: int, rng: np.random.Generator
    ) -> tuple[Draws, dict[str, np.ndarray]]:
        """The chains end to end, and (chains, n) statistics. Laplace starts and whitens them."""
        centre, root = self._normal(rows)
        data = _arrays(rows.take(np.flatnonzero(rows.weights)))
        runs = []
        for _ in range(chains):
            start = rng.uniform(-1, 1, len(centre))
            runs.append(self._chain(_keys(rng, 1)[0], start, centre, root, data, n=n))
        white, stats = jax.tree.map(lambda *parts: np.stack(parts), *runs)
        draws = _on_host(self._at(centre + white.reshape(-1, len(centre)) @ root.T))
        return draws._replace(log_ratio=None), stats

    def from_guide(self, n: int, rng: np.random.Generator) -> Draws:
        def one(key: jax.Array) -> Draws:
            log_guide, trace = log_density(
                handlers.seed(self.declaration.guide_fn, key), (), {}, {}
            )
            draw, _ = self._draw(_latents(trace))
            return draw._replace(log_ratio=draw.log_ratio - log_guide)

        return _on_host(jax.jit(partial(jax.lax.map, one))(_keys(rng, n)))

    def from_prior(self, n: int, rng: np.random.Generator) -> Draws:
        def one(key: jax.Array) -> Draws:
            trace = handlers.trace(handlers.seed(self.declaration.mixture, key)).get_trace()
            return self._draw(_latents(trace))[0]._replace(log_ratio=None)

        return _on_host(jax.jit(partial(jax.lax.map, one))(_keys(rng, n)))

    def _normal(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The (P,) centre, after a few Newton steps, and a (P, P) root of the inverse Hessian."""
        centre = self._start
        data = _arrays(standing_for(rows, _CURVATURE_ROWS))
        # The mode of a sample of the rows is further from that of them all than the fit is.
        for steps_left in range(_NEWTON_STEPS if len(rows) <= _CURVATURE_ROWS else 0, -1, -1):
            gradient, hessian = map(np.asarray, self._hessian(centre, data))
            root = _inverse_root(hessian)
            white = root.T @ gradient
            if not steps_left or white @ white < 1e-3:
                break
            trials = centre - np.outer([0, 1, 0.5, 0.1], root @ white)
            centre = trials[np.nanargmin([self._potential(trial, data) for trial in trials])]
        return centre, root

    @cached_property
    def _start(self) -> np.ndarray:
        """(P,) the coordinates of the guide's central values."""

        def unconstrained(values: dict[str, Array]) -> dict[str, Array]:
            trace = handlers.trace(
                handlers.substitute(self.declaration.mixture, values)
            ).get_trace()
            return {n: biject_to(support_of(trace[n])).inv(v) for n, v in _latents(trace).items()}

        sites = jax.jit(unconstrained)(self.declaration.guide.values())
        self._shapes = {name: value.shape for name, value in sites.items()}
        flat = np.concatenate([np.ravel(np.asarray(value)) for value in sites.values()])
        if len(flat) > MOST_PARAMETERS:
            raise ValueError(
                f"The model has {len(flat):,} parameters, and the Laplace approximation and NUTS "
                f"are limited to {MOST_PARAMETERS:,}. Use fewer columns or a simpler covariance, "
                "or another posterior=."
            )
        # A weight or a scale that the fit drove to zero has no finite coordinate.
        return np.nan_to_num(flat, posinf=30, neginf=-30)

    def _constrained(self, flat: Array) -> tuple[dict[str, Array], Array]:
        """The sites' values, and the log Jacobian. A support may depend on earlier sites."""
        _, unravel = ravel_pytree({name: jnp.zeros(shape) for name, shape in self._shapes.items()})
        free = unravel(flat)
        values = {}
        jacobians = []

        def value_of(site: dict[str, Any]) -> Array:
            if (name := site["name"]) not in free:
                return None
            transform = biject_to(support_of(site))
            values[name] = transform(free[name])
            jacobians.append(transform.log_abs_det_jacobian(free[name], values[name]).sum())
            return values[name]

        handlers.substitute(self.declaration.mixture, substitute_fn=value_of)()
        return values, sum(jacobians)

    def _draw(self, values: dict[str, Array]) -> tuple[Draws, Mixture]:
        """The parameters at these sites, with the log prior; and the distribution of a row."""
        mixtures: list[Mixture] = []
        log_prior, _ = log_density(
            lambda: mixtures.append(self.declaration.mixture()[1]), (), {}, values
        )
        (mixture,) = mixtures
        block_size = self.declaration.guide.observation.block_size
        precisions = blocks.from_dense(mixture.precision_matrices, block_size)
        if self.free_scatter is not None:
            log_prior += self.free_scatter.log_factor(jnp, precisions)
        df = None
        if mixture.df is not None:
            shape, rate = mixture.scale_prior
            precisions = precisions * (shape / rate)[:, None, None, None]
            df = 2 * shape
        return Draws(mixture.weights, mixture.means, precisions, df, values, log_prior), mixture

    def _at_fn(self, flat: Array) -> Draws:
        """The draw at (P,) coordinates, with their log prior."""
        values, log_jacobian = self._constrained(flat)
        draw, _ = self._draw(values)
        return draw._replace(log_ratio=draw.log_ratio + log_jacobian)

    def _potential_fn(self, flat: Array, data: _Data) -> Array:
        """-ln prior - ln|Jacobian| - sum of weight x ln p(row, its label)."""
        x, weight, label = data
        values, log_jacobian = self._constrained(flat)
        draw, mixture = self._draw(values)
        likelihood = (
            mixture if label is None else Labelled(mixture, label, self.declaration.guide.owner)
        )
        return -draw.log_ratio - log_jacobian - weight @ likelihood.log_prob(x)

    def _hessian_fn(self, flat: Array, data: _Data) -> tuple[Array, Array]:
        gradient, times = jax.linearize(jax.grad(partial(self._potential_fn, data=data)), flat)
        return gradient, jax.lax.map(times, jnp.eye(len(flat)))

    def _chain_fn(
        self, key: jax.Array, start: Array, centre: Array, root: Array, data: _Data, n: int
    ) -> Array:
        potential = jax.jit(lambda white: self._potential_fn(centre + root @ white, data))
        kernel = NUTS(potential_fn=potential, step_size=0.5)

        def step(state: HMCState, _: None) -> tuple[HMCState, tuple[Array, dict[str, Array]]]:
            state = kernel.sample(state, (), {})
            stats = {
                "diverging": state.diverging,
                "energy": state.energy,
                "n_steps": state.num_steps,
                "acceptance_rate": state.accept_prob,
            }
            return state, (state.z, stats)

        first = kernel.init(key, _WARM_UP, start, (), {})
        kept = jax.lax.scan(step, first, length=_WARM_UP + n)[1]
        return jax.tree.map(lambda values: values[_WARM_UP:], kept)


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


def _latents(trace: dict[str, Any]) -> dict[str, Array]:
    samples = (site for site in trace.values() if site["type"] == "sample")
    return {site["name"]: site["value"] for site in samples if not site["is_observed"]}


def _arrays(rows: Rows) -> _Data:
    return rows.x, np.array(rows.weights), rows.label


def _keys(rng: np.random.Generator, n: int) -> jax.Array:
    """Keys that name their generator, so that JAX's default one does not matter."""
    bits = rng.integers(2**32, size=(n, 2), dtype=np.uint32)
    return jax.random.wrap_key_data(jnp.asarray(bits), impl="threefry2x32")


def _on_host(draws: Draws) -> Draws:
    return jax.tree.map(np.array, draws)
