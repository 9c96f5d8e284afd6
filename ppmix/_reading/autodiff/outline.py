"""A model's sites at one K, found without computing anything."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import biject_to, constraints
from numpyro.ops.provenance import eval_provenance

from ppmix._reading.angles import middle_of
from ppmix._reading.general.division import is_flat
from ppmix._reading.general.sites import Slot, component_axes
from ppmix._reading.supports import support_of
from ppmix._reading.tracing import Message, ModelFn, is_factor, is_likelihood, sites_of
from ppmix._util.isolation import scoped
from ppmix.guides import Site


class Outline(NamedTuple):
    observed: str  # the name of that site
    slots: tuple[Slot, ...]  # of the latents and params, as yet without their components' axes
    supports: dict[str, constraints.Constraint]  # usable where they depend on no other site
    params: dict[str, np.ndarray]  # their first values
    has_flat_prior: bool
    is_proper: bool
    angles: dict[str, float]  # the middle of each one's range


def outline(model: ModelFn, x: np.ndarray, k: int) -> Outline:
    supports: dict[str, constraints.Constraint] = {}
    params: dict[str, np.ndarray] = {}
    slots: list[Slot] = []
    sites: dict[str, Message] = {}

    def factors(latent: Any, param: Any) -> list[Any]:
        """Run the model, with each site filled from one of these two numbers."""

        def fill(msg: Message) -> Any:
            name = msg["name"]
            if msg["type"] == "param":
                params[name] = np.asarray(msg["args"][0], dtype=float)
                site = Site(name, params[name].shape, 0)
            elif msg["type"] == "sample" and not msg["is_observed"]:
                site = Site(
                    name, msg["fn"].shape(msg["kwargs"]["sample_shape"]), msg["fn"].event_dim
                )
            else:
                return None
            supports[name] = support_of(msg)
            free_shape = tuple(biject_to(supports[name]).inverse_shape(site.shape))
            slots.append(Slot(site, free_shape, name in params, ()))
            return jnp.broadcast_to(param if name in params else latent, site.shape)

        sites.update(sites_of(model, x, k, numpyro.handlers.substitute(substitute_fn=fill)))
        others = (s for s in sites.values() if s["type"] == "sample" and is_factor(s))
        return [site["fn"].log_prob(site["value"]) for site in others]

    with scoped():
        made_from = eval_provenance(factors, latent=1.0, param=1.0)
    observed = next(name for name, site in sites.items() if is_likelihood(site))
    priors = [s for name, s in sites.items() if s["type"] == "sample" and name != observed]
    has_flat_prior = any(is_flat(site) for site in priors)
    # A factor on a latent, or a scale, leaves the prior's normaliser unknown.
    is_tilted = any("latent" in parents for parents in made_from)
    is_scaled = any(site["scale"] is not None for site in priors)
    is_proper = not (has_flat_prior or is_tilted or is_scaled)
    middles = {name: middle_of(sites[name]) for name in supports}
    angles = {name: middle for name, middle in middles.items() if middle is not None}
    return Outline(observed, tuple(slots), supports, params, has_flat_prior, is_proper, angles)


def slots_with_axes(
    outlines: Callable[[int], Outline], k: int, has_noise: bool
) -> tuple[Slot, ...]:
    """The slots at k. An axis is the components' if it grows with K."""
    try:
        grown = {slot.site.name: slot.site.shape for slot in outlines(k + 1).slots}
    except Exception:
        grown = {}  # a prior written out for each of its components runs at no other K
    lengths = (k, k + 1) if has_noise else (k,)
    return tuple(
        slot._replace(axes=component_axes(slot.site.shape, grown.get(slot.site.name), lengths))
        for slot in outlines(k).slots
    )
