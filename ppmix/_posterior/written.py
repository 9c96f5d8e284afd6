"""The model's sites as its author wrote them, which the canonical model has only some of."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.ops.provenance import eval_provenance

from ppmix._fitted.declaration import Declaration
from ppmix._posterior.draws import Sites
from ppmix._posterior.traced import Traced, with_constants
from ppmix._reading.spelling import OwnModel
from ppmix._util.isolation import scoped
from ppmix.families.records import Array


class Outline(NamedTuple):
    """Of one latent or deterministic site."""

    shape: tuple[int, ...]
    is_latent: bool
    is_discrete: bool = False  # as only the rows' assignments are


def outlines(declaration: Declaration, k: int) -> dict[str, Outline]:
    """At k components, in the model's order, without computing anything."""
    found = {}

    def run(one: Array) -> None:
        def fill(site: dict[str, Any]) -> Array:
            if site["type"] != "sample" or site["is_observed"]:
                return None
            shape = site["fn"].shape(site["kwargs"]["sample_shape"])
            return np.zeros(shape, int) if site["fn"].is_discrete else jnp.broadcast_to(one, shape)

        for name, site in _run(declaration, k, handlers.substitute(substitute_fn=fill)).items():
            if site["type"] == "deterministic":
                found[name] = Outline(jnp.shape(site["value"]), False)
            elif site["type"] == "sample" and not site["is_observed"]:
                found[name] = Outline(jnp.shape(site["value"]), True, site["fn"].is_discrete)

    with scoped():
        with_constants(lambda function: jax.eval_shape(function, 1.0), run)
    return found


def deterministic(declaration: Declaration, draws: Sites, names: list[str]) -> Sites:
    """The draws of these sites, except any that depend on the assignments, which are summed out."""
    if not names:
        return {}
    k = declaration.n_components
    discrete = ((name, site) for name, site in outlines(declaration, k).items() if site.is_discrete)
    assignments = {name: np.zeros(site.shape, int) for name, site in discrete}
    one_draw = {name: values[0] for name, values in draws.items()}
    params = declaration.guide.params()

    def values(held: Sites, sites: Sites) -> Sites:
        trace = _run(declaration, k, handlers.substitute(data=held | sites))
        return {name: trace[name]["value"] for name in names}

    def parents(function: Any) -> dict[str, frozenset[str]]:
        return eval_provenance(function, **assignments, **one_draw)

    with scoped():
        if assignments:
            found = with_constants(parents, lambda **sites: values(params, sites))
            names = [name for name in names if found[name].isdisjoint(assignments)]
        return Traced.of(values, params | assignments, one_draw).each(draws) if names else {}


def _run(declaration: Declaration, k: int, values: handlers.substitute) -> dict[str, Any]:
    model = declaration.function
    with handlers.trace() as trace, values:
        if isinstance(model, OwnModel):
            model.as_written(k)
        else:
            model(declaration.x, k)
    return trace
