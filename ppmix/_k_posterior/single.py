"""One component of a model, as programs that serve every K. Use all of this under `scoped`.

If the model at K is symmetric Dirichlet weights, shared latents phi, and K independent copies of
what it declares at K = 1,

    p(phi) p(weights) prod_k p(theta_k | phi)        p(row, k) = weight_k p(row | theta_k, phi)

then nothing need be compiled for each K. `Single.confirm` checks that it is.
"""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from ppmix._k_posterior.declared import Declared, coordinates, lazily_compiled, log_density
from ppmix._k_posterior.partitions import WeightPrior
from ppmix._k_posterior.record import CannotSampleError
from ppmix._reading.general.sites import Placed
from ppmix.families.records import Array

_N_PROBES = 8


class Single:
    """A point is the Q unconstrained coordinates of phi, and then the P of theta."""

    def __init__(self, declared: Declared) -> None:
        self.declared = declared
        one, two, three = (declared.layout(k) for k in (1, 2, 3))
        if not {*one.latents, two.weights} == {*two.latents, two.weights} >= set(three.latents):
            raise CannotSampleError("its sites are not the same at every K")
        self.weights = two.weights
        shapes = {n: (s.site.shape, three.latents[n].site.shape) for n, s in two.latents.items()}
        shapes.pop(self.weights or "", None)
        self.axes = {name: _component_axis(a, b) for name, (a, b) in shapes.items() if a != b}
        if not self.axes:
            raise CannotSampleError("it has no site with an entry for each component")
        self.shared = tuple(one.latents[name] for name in shapes if name not in self.axes)
        self.own = tuple(one.latents[name] for name in self.axes)
        self.n_shared = sum(prod(slot.free_shape) for slot in self.shared)
        self.n_own = sum(prod(slot.free_shape) for slot in self.own)
        #: (points, kind) to ln p(phi), ln p(theta | phi) and the (B, N) ln p(row | theta, phi).
        self.densities = declared.batched(lambda point, kind: self._terms(point, kind)[:3])
        #: (points, kind, member, share) to the value, gradient and Hessian of `_log_joint`.
        self.derivatives = declared.batched(self._derivatives)
        #: (phi, kind, (B, 2) random bits) to theta from the prior.
        self.draws = declared.batched(self._draw, reads_rows=False)

    def fitted(self) -> np.ndarray:
        """(K, Q + P) the points of the fit's components."""
        values = self.declared.declaration.guide.values()

        def point(kind: Array) -> Array:
            own = {n: jnp.take(values[n], kind[None], axis) for n, axis in self.axes.items()}
            placed = handlers.substitute(data=values | own | self._even_weights(1))
            return coordinates(self.declared.run(1, kind[None], placed)[0], self.shared + self.own)

        return np.asarray(lazily_compiled(jax.vmap(point))(np.arange(self.declared.fitted_k)))

    def confirm(
        self, k: int, points: np.ndarray, prior: WeightPrior, rng: np.random.Generator
    ) -> None:
        """Refuse a model that is not k independent components, at random sets of these points."""
        noise = self.declared.declaration.guide.observation.noise
        concentration = np.full(k, prior.concentration[k - 1])
        log_noise = np.zeros((0, len(self.declared.rows)))
        if noise is not None and prior.noise_concentration is not None:
            concentration = np.append(concentration, prior.noise_concentration[k - 1])
            log_noise = noise.log_density(np, self.declared.rows.x)[None]

        @lazily_compiled
        def whole(points: Array, kind: Array, weights: Array) -> tuple[Array, Array]:
            """The log prior of the points, and the (k, N) log densities."""
            placed, shared_jacobian, own_jacobian = jax.vmap(self._terms)(points, kind)[3]
            values = {name: stacked[0] for name, stacked in placed.items()}
            for name, axis in self.axes.items():
                values[name] = jnp.moveaxis(placed[name].squeeze(axis + 1), 0, axis)
            log_prior = shared_jacobian[0] + own_jacobian.sum() - prior.log_factor[k - 1]
            if self.weights is not None:
                values[self.weights] = weights
                log_prior -= dist.Dirichlet(concentration).log_prob(weights)
            sites, joint = self.declared.run(k, kind, handlers.substitute(data=values))
            return log_prior + log_density(sites, sites), (joint - jnp.log(weights)).T

        def holds(sorted_by: int | None) -> bool:
            """A model may sort the values of one coordinate, if the prior is blind to their order.

            It then gives each mixture the prior of the model that does not, up to the labels.
            """
            probe = points[rng.integers(len(points), size=k)]
            probe[:, : self.n_shared] = probe[0, : self.n_shared]
            kind = rng.integers(self.declared.n_kinds, size=k)
            weights = rng.dirichlet(np.full(len(concentration), 5.0))
            if self.weights is None:
                weights = np.full_like(weights, 1 / len(weights))
            log_prior, densities = jax.device_get(whole(probe, kind, weights))
            if sorted_by is not None:
                probe[:, sorted_by].sort()
            shared, own, rows = self.densities(probe, kind)
            return _agree(log_prior, shared[0] + own.sum()) and _agree(
                densities, np.r_[rows, log_noise]
            )

        for sorted_by in (None, *range(self.n_shared, points.shape[1])):
            if all(holds(sorted_by) for _ in range(_N_PROBES)):
                return
        raise CannotSampleError("its components or its weights depend on each other or on K")

    def _even_weights(self, k: int) -> dict[str, np.ndarray]:
        size = k + self.declared.n_noise
        return {} if self.weights is None else {self.weights: np.full(size, 1 / size)}

    def _terms(self, point: Array, kind: Array) -> tuple[Array, Array, Array, Any]:
        """`densities` of one point; then its sites' values, and the Jacobians in the two priors."""
        placed = Placed(self.shared + self.own, point, self._even_weights(1))
        sites, joint = self.declared.run(1, kind[None], placed)
        names = [[slot.site.name for slot in slots] for slots in (self.shared, self.own)]
        jacobians = [sum((placed.log_jacobians[n] for n in part), 0.0) for part in names]
        shared, own = (log_density(sites, part) + jac for part, jac in zip(names, jacobians))
        rows = joint[:, 0] + np.log(1 + self.declared.n_noise)
        return shared, own, rows, (placed.values, *jacobians)

    def _log_joint(self, point: Array, kind: Array, member: Array, share: Array) -> Array:
        """share ln p(phi) + ln p(theta | phi) + the sum of ln p(row | theta, phi) over members."""
        shared, own, rows, _ = self._terms(point, kind)
        return share * shared + own + jnp.where(member, rows, 0).sum()

    def _derivatives(self, point: Array, *given: Array) -> tuple[Array, Array, Array]:
        def gradient(point: Array) -> tuple[Array, tuple[Array, Array]]:
            value, slope = jax.value_and_grad(self._log_joint)(point, *given)
            return slope, (value, slope)

        hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(point)
        return value, slope, hessian

    def _draw(self, phi: Array, kind: Array, bits: Array) -> Array:
        key = jax.random.wrap_key_data(bits, impl="threefry2x32")
        placed = Placed(self.shared, phi, self._even_weights(1))
        sites, _ = self.declared.run(1, kind[None], placed, handlers.seed(rng_seed=key))
        return coordinates(sites, self.own)


def _component_axis(at_two: tuple[int, ...], at_three: tuple[int, ...]) -> int:
    """The one axis that has K entries, from an array's shapes at K = 2 and 3."""
    grown = [axis for axis, sizes in enumerate(zip(at_two, at_three)) if len(set(sizes)) > 1]
    if len(grown) != 1 or (at_two[grown[0]], at_three[grown[0]]) != (2, 3):
        raise CannotSampleError("it has a site that is neither shared nor one for each component")
    return grown[0]


def _agree(one: np.ndarray, other: np.ndarray) -> bool:
    return np.shape(one) == np.shape(other) and np.allclose(one, other, 1e-7, 1e-6, equal_nan=True)
