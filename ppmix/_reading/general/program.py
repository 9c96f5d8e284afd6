"""The one program of the general route, for one model at one K."""

from hashlib import sha256
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import biject_to, constraints

from ppmix._reading.general.features import Features, Source, compiled, of_roles
from ppmix._reading.general.newton import Evaluation
from ppmix._reading.general.sites import (
    Placed,
    Slot,
    log_densities,
    mixture_of,
    slots_for,
    split,
    typical,
)
from ppmix._reading.general.symmetry import Symmetry
from ppmix._reading.supports import base_constraint
from ppmix._reading.tracing import ModelFn, Run, sites_of
from ppmix._util.isolation import jax_settings, scoped
from ppmix.families.records import Array

#: The most entries in the Hessian's blocks. A step holds about ten copies: 1.6 GB.
MOST_ENTRIES = 20_000_000
# Up to this many coordinates, every pair may be correlated.
_MOST_DENSE = 48
_LINEAR = (constraints.real, constraints.positive_definite, constraints.lower_cholesky)


class Layout(NamedTuple):
    """What a finished fit needs of a program."""

    slots: tuple[Slot, ...]
    place: np.ndarray  # of the slots' coordinates in a point
    held: dict[str, np.ndarray]  # any valid values of the sites that are fitted elsewhere
    is_exchangeable: bool
    n_tied: int
    has_hyperprior: bool = False
    kinds: np.ndarray | None = None  # this and the next as `Symmetry` has them
    n_sorted: int = 0


class Program:
    """The part of a model that no closed form fits.

    A point holds the params, then the coordinates that components share, then each one's own.

    Args:
        run: of `model` on `x`.
        names: the latent sites, factors and params to fit.
        roles: those of the mixture's parameters that are made from these sites.
    """

    def __init__(
        self, model: ModelFn, x: np.ndarray, run: Run, names: set[str], roles: tuple[str, ...]
    ) -> None:
        self.model = model
        self.x = x
        self.run = run
        self.names = names
        self.roles = roles
        self.k, self.d = run.trace.means.shape
        self.slots = slots_for(names, model, x, self.k, run)
        self.is_latent = np.array([not slot.is_param for slot in self.slots], dtype=bool)
        self._base_supports = {
            slot.site.name: base_constraint(run.supports[slot.site.name]) for slot in self.slots
        }
        self.size = sum(prod(slot.free_shape) for slot in self.slots)
        self._check_size(self.size // self.k)
        self.no_origin = np.zeros((self.k, self.d))
        self.chart: Any = None  # made when a message length needs it
        self._compile()
        self.index = self._place = np.arange(self.size)  # of a point's entries among the slots'
        self._lay_out()

    def __call__(self, points: np.ndarray, coefficients: np.ndarray, origin: Array) -> Evaluation:
        """The features times their coefficients at (n, P) points, and the mean of the features.

        The coefficients are flat, and serve all the points or have a row for each.
        """
        n, batch = len(points), self._batch
        points = points[:, self._place]
        coefficients = np.broadcast_to(coefficients, (n, self.n_features))
        values = np.empty(n)
        gradients = np.empty(points.shape)
        total = np.zeros(self.n_features)
        buffers = np.empty((batch, self.size)), np.empty((batch, self.n_features))
        with jax_settings(), np.errstate(all="ignore"):
            for start in range(0, n, batch):
                used = min(batch, n - start)
                rows = slice(start, start + used)
                buffers[0][:used], buffers[1][:used] = points[rows], coefficients[rows]
                value, gradient, summed = map(np.asarray, self._loop(*buffers, origin, used))
                values[rows], gradients[rows] = value[:used], gradient[:used]
                total += summed
        return Evaluation(values, gradients[:, self.index], self.view(total / max(n, 1)))

    def view(self, flat: np.ndarray) -> Features:
        return Features(*split(flat, self._shapes))

    def zeros(self, *leading: int) -> tuple[np.ndarray, Features]:
        """Flat coefficients, and a view to fill them through."""
        flat = np.zeros((*leading, self.n_features))
        return flat, self.view(flat)

    def features(self, point: np.ndarray, origin: Array = None) -> Features:
        origin = self.no_origin if origin is None else origin
        return self(point[None], self.zeros()[0], origin).features

    def gradients(self, point: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """At one point, for each row of coefficients."""
        points = np.broadcast_to(point, (len(coefficients), self.size))
        return self(points, coefficients, self.no_origin).gradients

    def jacobian(self, point: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The derivatives of the features at these flat positions."""
        parts = np.array_split(positions, len(positions) // self._batch + 1)
        columns = np.arange(self.n_features)
        return np.concatenate([self.gradients(point, part[:, None] == columns) for part in parts])

    def site_values(self, features: Features) -> dict[str, np.ndarray]:
        pieces = split(features.values, (slot.site.shape for slot in self.slots))
        return {slot.site.name: piece for slot, piece in zip(self.slots, pieces)}

    def each_coordinate(self, per_slot: list[Array]) -> np.ndarray:
        """A point filled with a number or an array for each slot."""
        full = [np.broadcast_to(v, s.free_shape).ravel() for v, s in zip(per_slot, self.slots)]
        return np.concatenate([np.zeros(0), *full])[self.index]

    def explain(self, found: Evaluation) -> str:
        """Name the sites that keep a point's value or gradient from being finite."""
        values = self.run.values | self.site_values(found.features)
        given = numpyro.handlers.substitute(data=jax.tree.map(np.asarray, values))
        with scoped():
            sites = sites_of(self.model, self.x, self.k, given)
            densities = log_densities(sites, self.names)
        for name, density in densities.items():
            if not np.isfinite(density):
                return (
                    f"The prior at site {name!r} is {'NaN' if np.isnan(density) else density} at "
                    "the start. Check its arguments, and put a hard limit into a site's support."
                )
        pieces = split(found.gradients[0, self._place], (slot.free_shape for slot in self.slots))
        names = [
            s.site.name for s, piece in zip(self.slots, pieces) if not np.isfinite(piece).all()
        ]
        return (
            f"The gradient at sites {names} is NaN at the start. Look for a logarithm, a square "
            "root or a norm of zero, such as the distance from a mean to itself."
        )

    def _features(self, point: Array, origin: Array) -> Features:
        placed = Placed(self.slots, point, self.run.values)
        sites = sites_of(self.model, self.x, self.k, placed)
        densities = log_densities(sites, self.names)
        empty = jnp.zeros(0)
        found = {
            "log_prior": sum(densities.values(), jnp.zeros(1)),
            "log_jacobian": jnp.array([placed.log_jacobians[s.site.name] for s in self.slots]),
            "values": jnp.concatenate(
                [empty, *(jnp.ravel(placed.values[s.site.name]) for s in self.slots)]
            ),
        }
        found |= of_roles(mixture_of(sites), self.roles, origin, self.run.observation.block_size)
        return Features(*(jnp.asarray(found.get(name, empty), float) for name in Features._fields))

    def _compile(self) -> None:
        with scoped():
            function = jax.jit(self._features)
            lowered = function.lower(np.zeros(self.size), self.no_origin)
            self._shapes = [info.shape for info in lowered.out_info]
            self.n_features = sum(map(prod, self._shapes))
            self.positions = self.view(np.arange(self.n_features))  # of each among them all
            self._batch = int(np.clip(2**17 // self.n_features, 1, 64))
            # The text holds every constant, so a model that was edited is compiled again.
            digest = sha256(lowered.as_text().encode()).digest()
            shapes = (self._batch, self.size), (self._batch, self.n_features), (self.k, self.d)
            self._loop = compiled(Source(digest, shapes, [function]))

    def _lay_out(self) -> None:
        """Find what each coordinate moves, from gradients at a generic point, and order them."""
        rng = np.random.default_rng(0)
        is_param = self.each_coordinate([slot.is_param for slot in self.slots]) > 0
        start = self._coordinates({name: p.value for name, p in self.run.params.items()})
        generic = start + rng.uniform(0.1, 0.6, self.size) * rng.choice([-1, 1], self.size)
        by_weight, by_mean, by_precision, by_tails = (
            self._reached(generic, rng, *names)
            for names in (["log_weight"], ["offset"], ["precision"], ["shape", "rate"])
        )
        reached = by_weight | by_mean | by_precision | by_tails
        is_own = (reached.sum(0) == 1) & ~is_param
        start, width = self._start(start, reached.any(0))
        # Equal means could be a pole of a repulsive prior.
        start = np.where(by_mean.any(0) & is_own, generic / 10, start)
        n_free = self.k * self.d + self.run.elliptical.n_precision_parameters(self.k)
        n_moving = int(((by_mean | by_precision).any(0) & ~is_param).sum())
        n_tied = max(n_free - n_moving, 0) if "components" in self.roles else 0
        owned = [np.flatnonzero(row & is_own) for row in reached]
        self.n_params = int(is_param.sum())
        self.n_own = min(map(len, owned)) if self.size > _MOST_DENSE else 0
        own = np.concatenate([columns[: self.n_own] for columns in owned])
        shared = np.setdiff1d(np.flatnonzero(~is_param), own)
        self._check_size(self.n_own, len(shared))
        self.index = np.concatenate([np.flatnonzero(is_param), shared, own])
        self._place = np.argsort(self.index)
        self.start, self.generic, self.is_own = (v[self.index] for v in (start, generic, is_own))
        self.width = width[self.index]
        self.is_hyper = ~reached.any(0)[self.index]
        self.reaches_tails = (by_tails & ~by_mean.any(0) & ~by_precision.any(0))[:, self.index]
        symmetry = Symmetry(
            self.slots,
            generic,
            (reached & is_own) | by_weight,
            lambda pieces: self.features(self.each_coordinate(pieces)),
            self._unconstrained,
        )
        is_exchangeable = symmetry.is_exchangeable()
        held = {name: value for name, value in self.run.values.items() if name not in self.names}
        has_hyperprior = n_moving > n_free or bool(self.is_hyper[self.n_params :].any())
        self.layout = Layout(self.slots, self._place, held, is_exchangeable, n_tied, has_hyperprior)
        if not is_exchangeable:
            self.layout = self.layout._replace(kinds=symmetry.kinds(), n_sorted=symmetry.n_sorted())
        if self.layout.n_sorted:
            # In the order under which each coordinate was found to be a component's own.
            self.start = np.where(self.is_own, self.generic / 10, self.start)

    def _reached(self, point: np.ndarray, rng: np.random.Generator, *names: str) -> np.ndarray:
        """(K, P): the coordinates that move these features of each component."""
        flat, probe = self.zeros(self.k)
        for part in (getattr(probe, name) for name in names):
            for j in range(min(part.shape[1], self.k)):
                part[j, j] = rng.uniform(1, 2, part.shape[2:])
        return np.abs(self.gradients(point, flat)) > 0

    def _start(self, params: np.ndarray, is_reached: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A point and its (P,) widths, from the priors of the sites that no cluster determines."""
        pieces = split(is_reached, (slot.free_shape for slot in self.slots))
        bases = self._base_supports
        names = {
            slot.site.name
            for slot, reached in zip(self.slots, pieces)
            if not (slot.is_param or (slot.axes and reached.any()))
            and bases[slot.site.name] in (constraints.positive, *_LINEAR)
        }
        found = typical(names, self.model, self.x, self.k, self.run)
        start = params + self._coordinates({name: centre for name, (centre, _) in found.items()})
        widths = [found[n][1] if n in found and bases[n] is constraints.real else 0 for n in bases]
        width = self.each_coordinate(widths) + np.where(self.has_units, abs(params) / 10, 0)
        return start, np.where(width > 0, width / 3, 0.3)

    def _coordinates(self, values: dict[str, np.ndarray]) -> np.ndarray:
        """The point where these sites have these values, and zero elsewhere."""
        names = (slot.site.name for slot in self.slots)
        return self.each_coordinate(
            [self._unconstrained(name, values[name]) if name in values else 0.0 for name in names]
        )

    def _unconstrained(self, name: str, value: np.ndarray) -> np.ndarray:
        with scoped():
            free = np.asarray(biject_to(self.run.supports[name]).inv(jnp.asarray(value)))
        if name in self.run.params and not np.isfinite(free).all():
            raise ValueError(f"Start the param {name!r} strictly inside its constraint.")
        return free

    @property
    def has_units(self) -> np.ndarray:
        """Which coordinates may be on the data's scale, as a logarithm or a logit is not."""
        return self.each_coordinate([base in _LINEAR for base in self._base_supports.values()]) > 0

    def _check_size(self, own: int, shared: int = 0) -> None:
        if self.k * own * (own + shared) + shared**2 > MOST_ENTRIES:
            raise ValueError(
                f"The prior at sites {sorted(self.names)} is not conjugate, and its {self.size:,} "
                f"parameters are too many for the general route: K x (parameters of a component)^2 "
                f"may be {MOST_ENTRIES:,}. Use diagonal covariances, fewer columns or a "
                "Normal-Wishart prior."
            )
