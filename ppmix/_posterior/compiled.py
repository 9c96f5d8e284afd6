"""The fitted NumPyro model as compiled functions of its sites, whatever its family."""

from collections.abc import Callable, Iterator
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from numpyro import handlers
from numpyro.distributions.transforms import Transform
from numpyro.infer.util import compute_log_probs, log_density

from ppmix._fitted.declaration import Declaration
from ppmix._posterior.draws import SiteDraws, Sites
from ppmix._posterior.moments import Moments, of_any, of_ellipsoids
from ppmix._posterior.scatter import FreeScatter
from ppmix._posterior.traced import Traced, Tree
from ppmix._reading.angles import middle_of, nearest, transform_of
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.families.abilities import Differentiates
from ppmix.families.records import Array, allowed
from ppmix.models import Model

_TILE_ROWS = 4096
# The most entries in the log likelihoods that are held at once.
_TILE_CELLS = 4 * 10**6


class Data(NamedTuple):
    """Rows in memory, as a program takes them."""

    x: Array  # (n, d)
    weight: Array  # (n,) effective
    label: Array  # (n,) or None
    extras: dict[str, Array]

    @classmethod
    def of(cls, rows: Rows) -> "Data":
        return cls(rows.x, np.array(rows.weights), rows.label, dict(rows.extras))


class Compiled:
    """Use it under `scoped`, and keep it: each function is traced once.

    The model's coordinates are its latent sites, unconstrained and end to end.
    """

    def __init__(self, declaration: Declaration, free_scatter: FreeScatter | None) -> None:
        self.declaration = declaration
        self.free_scatter = free_scatter
        self.central = {n: np.asarray(v, float) for n, v in declaration.guide.values().items()}
        self._wraps_angles = isinstance(declaration.guide.observation, Differentiates)
        self._traced: dict[object, Traced] = {}

    @cached_property
    def start(self) -> np.ndarray:
        """(P,) the coordinates of the guide's central values."""
        flat = np.concatenate([values.ravel() for values in self._unconstrained.values()])
        # A weight or a scale that the fit drove to zero has no finite coordinate.
        return np.nan_to_num(flat, posinf=30, neginf=-30)

    def unwrapped(self, sites: Sites) -> Sites:
        """With each angle within half a turn of the fit's, so that means and quantiles hold."""
        angles = self._coordinates[1].keys() & sites.keys() if self._wraps_angles else ()
        return sites | {name: nearest(sites[name], self.central[name]) for name in angles}

    def potential(self, data: Data) -> Traced:
        """(coordinates, data) -> -ln prior - ln|Jacobian| - sum of weight x ln p(row, label)."""
        return self._trace(self._potential, self.start, data)

    def at(self, points: np.ndarray) -> SiteDraws:
        """The sites at (S, P) coordinates, whose log prior is the `log_ratio`."""
        return SiteDraws(*self._trace(self._placed, self.start).each(points))

    def from_guide(self, n: int, rng: np.random.Generator) -> SiteDraws:
        bits = random_bits(rng, n)
        return SiteDraws(*self._trace(self._from_guide, bits[0]).each(bits))

    def from_prior(self, n: int, rng: np.random.Generator) -> SiteDraws:
        bits = random_bits(rng, n)
        return SiteDraws(self._trace(self._from_prior, bits[0]).each(bits))

    def log_likelihoods(
        self, sites: Sites, rows: Rows
    ) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
        """ln p(row, its label | draw), a tile of draws x rows at a time, with its place."""
        size = min(len(rows), _TILE_ROWS)
        step = _TILE_CELLS // size
        for where, tile in rows.tiles(size):
            data = Data.of(tile.take(np.minimum(np.arange(size), len(tile) - 1)))
            score = self._trace(self._log_likelihood, self.central, data)
            for start in range(0, SiteDraws(sites).size, step):
                some = slice(start, start + step)
                values = score.each(SiteDraws(sites).take(some).sites, data)
                yield (some, where), values[:, : len(tile)]

    def matches(self, sites: Sites, data: Data) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's log prior, and its (K, K) sums of r_i ln p(row, j), with any noise last.

        r_i is the responsibility of component i at the guide's central values.
        """
        return self._trace(self._match, self.central, self.central, data).each(
            sites, self.central, data
        )

    def ellipsoids(self, sites: Sites) -> Moments:
        """Of each draw of Gaussians or Student-t's."""
        return self._trace(self._ellipsoids, self.central).each(sites)

    def moments(self, sites: Sites, data: Data) -> Moments:
        """Of each draw. What varies by row is pooled over `data`."""
        return self._trace(self._moments, self.central, data).each(sites, data)

    def log_priors(self, sites: Sites) -> dict[str, np.ndarray]:
        """(S,) for each latent site and each factor."""
        return self._trace(self._log_priors, self.central).each(sites)

    def predicted(self, sites: Sites, data: Data, rng: np.random.Generator) -> np.ndarray:
        """(S, n, d) new rows from each draw, with the extras of these."""
        bits = random_bits(rng, SiteDraws(sites).size)
        draw = self._trace(self._predicted, (self.central, bits[0]), data)
        return draw.each((sites, bits), data)

    def _trace(self, method: Callable[..., Tree], *example: Tree) -> Traced:
        leaves, structure = jax.tree.flatten(example)
        key = method.__name__, structure, *map(np.shape, leaves)
        if key not in self._traced:
            self._traced[key] = Traced.of(method, self.declaration.guide.params(), *example)
        return self._traced[key]

    # Each of the rest is traced, for one draw. `params` are the learned hyper-parameters.

    @property
    def _unconstrained(self) -> Sites:
        return self._coordinates[0]

    def _transform(self, site: dict[str, Any], centre: Array) -> Transform:
        return transform_of(site, centre if self._wraps_angles else None)

    @cached_property
    def _coordinates(self) -> tuple[Sites, Sites]:
        """Those of the central values: of all the sites, and of the angles among them."""

        def unconstrained(params: Sites, sites: Sites) -> tuple[Sites, Sites]:
            model = handlers.substitute(self.declaration.mixture, sites)
            trace = handlers.trace(model).get_trace(params)
            free = {n: self._transform(trace[n], 0.0).inv(v) for n, v in _latents(trace).items()}
            return free, {n: v for n, v in free.items() if middle_of(trace[n]) is not None}

        return self._trace(unconstrained, self.central).at(self.central)

    def _placed(self, params: Sites, point: Array) -> tuple[Sites, Array]:
        """The sites, and the log prior of their coordinates. A support may depend on others."""
        shapes = {name: values.shape for name, values in self._unconstrained.items()}
        pieces = jnp.split(point, np.cumsum([prod(shape) for shape in shapes.values()])[:-1])
        free = {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces)}
        sites = {}
        jacobians = []

        def value_of(site: dict[str, Any]) -> Array:
            if (name := site["name"]) not in free:
                return None
            transform = self._transform(site, self._unconstrained[name])
            sites[name] = transform(free[name])
            jacobians.append(transform.log_abs_det_jacobian(free[name], sites[name]).sum())
            return sites[name]

        handlers.substitute(self.declaration.mixture, substitute_fn=value_of)(params)
        return sites, sum(self._log_priors(params, sites).values()) + sum(jacobians)

    def _log_priors(self, params: Sites, sites: Sites) -> Sites:
        each, _ = compute_log_probs(self.declaration.mixture, (params,), {}, sites)
        if (free := self.free_scatter) is not None:
            # As arrays, these numbers stay out of the code.
            dof: Array = np.full(1, free.dof)
            released: Array = np.full(1, free.released)
            free = free._replace(dof=dof, released=released)
            guide = self.declaration.guide
            matrices = self._mixture(params, sites, None).precision_matrices
            precisions = blocks.from_dense(matrices, guide.observation.block_size)
            name = guide.factor("components").sites[0].name
            each[name] = each[name] + free.log_factor(jnp, precisions).sum()
        return dict(each)

    def _mixture(self, params: Sites, sites: Sites, data: Data | None) -> Any:
        """The distribution of these rows."""
        model = handlers.substitute(self.declaration.mixture, sites)
        return (model(params) if data is None else model(params, data.x, data.extras))[1]

    def _log_joint(self, params: Sites, sites: Sites, data: Data) -> Array:
        """(n, K) ln p(row, component), with any noise last."""
        mixture = self._mixture(params, sites, data)
        return mixture.component_log_probs(data.x.reshape(len(data.x), *mixture.event_shape))

    def _log_likelihood(self, params: Sites, sites: Sites, data: Data) -> Array:
        joint = self._log_joint(params, sites, data)
        if data.label is not None:
            possible = allowed(data.label, self.declaration.guide.owner, joint.shape[1])
            joint = jnp.where(possible, joint, -jnp.inf)
        return logsumexp(joint, 1)

    def _potential(self, params: Sites, point: Array, data: Data) -> Array:
        sites, log_prior = self._placed(params, point)
        return -log_prior - data.weight @ self._log_likelihood(params, sites, data)

    def _match(self, params: Sites, sites: Sites, fitted: Sites, data: Data) -> tuple[Array, Array]:
        chances = jax.nn.softmax(self._log_joint(params, fitted, data), 1)
        joint = jnp.maximum(self._log_joint(params, sites, data), -1e6)
        return sum(self._log_priors(params, sites).values()), chances.T * data.weight @ joint

    def _ellipsoids(self, params: Sites, sites: Sites) -> Moments:
        return of_ellipsoids(self._mixture(params, sites, None), self.declaration.guide.observation)

    def _moments(self, params: Sites, sites: Sites, data: Data) -> Moments:
        # Without rows, a built-in model gives the mixture of a row whose extras are unknown.
        is_built_in = isinstance(self.declaration.function, Model)
        mixture = self._mixture(params, sites, None if is_built_in else data)
        return of_any(mixture, data.x, data.weight)

    def _from_guide(self, params: Sites, bits: Array) -> tuple[Sites, Array]:
        guide = handlers.seed(self.declaration.guide_fn, as_key(bits))
        log_guide, trace = log_density(guide, (), {}, {})
        sites = {name: trace[name]["value"] for name in self.central}
        return sites, sum(self._log_priors(params, sites).values()) - log_guide

    def _from_prior(self, params: Sites, bits: Array) -> Sites:
        model = handlers.seed(self.declaration.mixture, as_key(bits))
        return _latents(handlers.trace(model).get_trace(params))

    def _predicted(self, params: Sites, draw: tuple[Sites, Array], data: Data) -> Array:
        sites, bits = draw
        mixture = self._mixture(params, sites, data)
        n = len(data.x)
        try:
            return mixture.sample(as_key(bits), () if mixture.batch_shape else (n,)).reshape(n, -1)
        except NotImplementedError:
            raise ValueError(
                "The model's likelihood has no sample(), so leave out the predictive groups."
            ) from None


def random_bits(rng: np.random.Generator, n: int) -> np.ndarray:
    """(n, 2) for `as_key`."""
    return rng.integers(2**32, size=(n, 2), dtype=np.uint32)


def as_key(bits: Array) -> jax.Array:
    """A key that names its generator, so that JAX's default one does not matter."""
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def _latents(trace: dict[str, Any]) -> Sites:
    samples = (site for site in trace.values() if site["type"] == "sample")
    return {site["name"]: site["value"] for site in samples if not site["is_observed"]}
