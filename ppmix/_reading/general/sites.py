"""A model's sites under a JAX trace: their coordinates, their densities and their parents."""

from collections.abc import Container, Iterable
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, biject_to
from numpyro.distributions.util import scale_and_mask
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from ppmix._reading.angles import transform_of
from ppmix._reading.supports import base_constraint
from ppmix._reading.tracing import Message, ModelFn, Run, is_likelihood, sites_of
from ppmix._util.isolation import scoped
from ppmix.distributions import Mixture, as_mixture, unwrap
from ppmix.families.records import Array
from ppmix.guides import Site


class Slot(NamedTuple):
    """A latent or param site, and its place among the unconstrained coordinates."""

    site: Site
    free_shape: tuple[int, ...]
    is_param: bool
    axes: tuple[int, ...]  # of the site's value, along which the components lie

    def reordered(self, value: Array, order: np.ndarray | None) -> Array:
        """With the components in another order, if one is given. A noise component stays last."""
        if order is None:
            return value
        for axis in self.axes:
            value = value.take(np.r_[order, len(order) : value.shape[axis]], axis)
        return value


def split(flat: Array, shapes: Iterable[tuple[int, ...]]) -> list[Array]:
    """Views of the pieces that lie end to end along the last axis."""
    pieces, start = [], 0
    for shape in shapes:
        pieces.append(flat[..., start : start + prod(shape)].reshape(flat.shape[:-1] + shape))
        start += prod(shape)
    return pieces


class Placed(Messenger):
    """Give the slots' sites the values at a point of their coordinates, and others `held` ones.

    Angles wrap if there is a `centre`: the point around which their windows lie.
    """

    def __init__(
        self, slots: tuple[Slot, ...], point: Array, held: dict[str, Any], centre: Array = None
    ) -> None:
        def by_name(flat: Array) -> dict[str, Array]:
            pieces = split(flat, (slot.free_shape for slot in slots))
            return {slot.site.name: piece for slot, piece in zip(slots, pieces)}

        self.free = by_name(point)
        self.centres = {} if centre is None else by_name(centre)
        self.held = held
        self.values: dict[str, Array] = {}
        self.log_jacobians: dict[str, Array] = {}
        super().__init__()

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "param"):
            return
        if (name := msg["name"]) in self.free:
            transform = transform_of(msg, self.centres.get(name))
            msg["value"] = self.values[name] = transform(self.free[name])
            self.log_jacobians[name] = jnp.sum(
                transform.log_abs_det_jacobian(self.free[name], msg["value"])
            )
        elif name in self.held:
            msg["value"] = jnp.asarray(self.held[name])


def log_densities(sites: dict[str, Message], names: Container[str]) -> dict[str, Array]:
    """Of each latent site and each factor that has one of these names."""
    return {
        name: jnp.sum(scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"]))
        for name, site in sites.items()
        if name in names and site["type"] == "sample"
    }


def mixture_of(sites: dict[str, Message]) -> Mixture:
    mixture = as_mixture(next(site["fn"] for site in sites.values() if is_likelihood(site)))
    assert mixture is not None
    return mixture


def traceable(model: ModelFn, x: np.ndarray, k: int, run: Run) -> ModelFn:
    """The model, made to work out beforehand whatever it computes from the rows with JAX.

    Left in the program, that would cost a pass over the rows at each evaluation.
    """

    def declare(values: dict[str, Any]) -> None:
        sites_of(model, x, k, numpyro.handlers.substitute(data=values))

    def with_constants_evaluated(x: Any, k: int) -> None:
        with jax.ensure_compile_time_eval():
            model(x, k)

    try:
        with scoped():
            constants = jax.make_jaxpr(declare)(run.values).consts
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return with_constants_evaluated  # as for float(jnp.std(x))
    reads_rows = any(np.size(constant) >= len(x) // 2 for constant in constants)
    return with_constants_evaluated if reads_rows else model


class Dependencies(NamedTuple):
    """The latent and param sites that each density, and each role's parameters, are made from."""

    sites: dict[str, frozenset[str]]
    roles: dict[str, frozenset[str]]


def dependencies(model: ModelFn, x: np.ndarray, k: int, run: Run) -> Dependencies:
    """Read off the traced program, so a term that is zero at every probe still counts."""

    def outputs(**values: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        sites = sites_of(model, x, k, numpyro.handlers.substitute(data=values))
        mixture = mixture_of(sites)
        roles = {
            "weights": [mixture.weights],
            "components": [mixture.means, mixture.precisions],
            "tails": [part for part in (mixture.df, mixture.rate) if part is not None],
        }
        densities = log_densities(sites, {*run.sites, *run.others})
        return densities, {role: sum(map(jnp.sum, roles[role])) for role in run.roles}

    with scoped():
        return Dependencies(*eval_provenance(outputs, **run.values))


def typical(
    names: set[str], model: ModelFn, x: np.ndarray, k: int, run: Run
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A central value and a width for each of these latents, by its prior, parents first."""
    found = {}

    def value(msg: Message) -> Any:
        name = msg["name"]
        if name not in names or msg["type"] != "sample":
            return jax.device_put(run.values[name]) if name in run.values else None
        prior = unwrap(msg["fn"])
        shape = run.sites[name].shape
        # Not every prior has moments.
        centre = _first_finite(prior, "mean", "loc", "scale", "rate")
        if centre is None or not np.all(base_constraint(prior.support)(centre)):
            return jax.device_put(run.values[name])
        variance = _first_finite(prior, "variance")
        width = _first_finite(prior, "scale") if variance is None else np.sqrt(variance)
        centre = np.broadcast_to(centre, shape)
        found[name] = centre, np.broadcast_to(1.0 if width is None else width, shape)
        return jax.device_put(centre)

    with scoped():
        if names:
            sites_of(model, x, k, numpyro.handlers.substitute(substitute_fn=value))
    return found


def _first_finite(prior: Distribution, *attributes: str) -> np.ndarray | None:
    for attribute in attributes:
        with suppress(AttributeError, NotImplementedError):
            if np.isfinite(values := np.asarray(getattr(prior, attribute), dtype=float)).all():
                return values
    return None


def slots_for(names: set[str], model: ModelFn, x: np.ndarray, k: int, run: Run) -> tuple[Slot, ...]:
    """The slots of these sites, in the model's order."""
    try:
        grown = _shapes(model, x, k + 1)
    except Exception:
        grown = {}  # a prior written out for each of its components runs at no other K
    slots = []
    for name in (name for name in run.values if name in names):
        site = run.sites[name]
        axes = component_axes(site.shape, grown.get(name), (k, len(run.trace.weights)))
        with scoped():
            free_shape = tuple(biject_to(run.supports[name]).inverse_shape(site.shape))
        slots.append(Slot(site, free_shape, name in run.params, axes))
    return tuple(slots)


def component_axes(
    shape: tuple[int, ...], grown: tuple[int, ...] | None, lengths: tuple[int, ...]
) -> tuple[int, ...]:
    """The axes of these lengths that grow with K; the first, if the shape at K + 1 is unknown."""
    axes = [axis for axis, n in enumerate(shape) if n in lengths]
    if grown is None or len(grown) != len(shape):
        return tuple(axes[:1])
    return tuple(axis for axis in axes if grown[axis] == shape[axis] + 1)


def _shapes(model: ModelFn, x: np.ndarray, k: int) -> dict[str, tuple[int, ...]]:
    """Of the sites at k components, without computing anything."""

    def values(one: Array) -> dict[str, Array]:
        def fill(msg: Message) -> Any:
            if msg["type"] == "sample" and not msg["is_observed"]:
                return jnp.broadcast_to(one, msg["fn"].shape(msg["kwargs"]["sample_shape"]))

        sites = sites_of(model, x, k, numpyro.handlers.substitute(substitute_fn=fill))
        return {name: s["value"] for name, s in sites.items() if not is_likelihood(s)}

    with scoped():
        return {name: value.shape for name, value in jax.eval_shape(values, 1.0).items()}
