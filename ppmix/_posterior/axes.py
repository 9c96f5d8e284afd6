"""Which axes of a model's sites run over the components, columns, covariates or groups."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers

from ppmix._fitted.record import Fitted
from ppmix._util.isolation import scoped
from ppmix.families.records import Array
from ppmix.models import Model


class Axes(NamedTuple):
    """Of one latent or deterministic site."""

    shape: tuple[int, ...]
    of_components: tuple[int, ...]  # their length is K, or K + 1 with the noise last
    is_latent: bool


def site_axes(fit: Fitted) -> dict[str, Axes]:
    """In the model's order. An axis holds the components if it grows with K."""
    k = fit.n_components
    sizes = (k, k + (fit.density.noise is not None))
    sites = _shapes(fit, k)
    try:
        grown = _shapes(fit, k + 1)
    except Exception:
        grown = sites  # a prior written out for each of its components runs at no other K
    found = {}
    for name, (shape, is_latent) in sites.items():
        axes = [axis for axis, size in enumerate(shape) if size in sizes]
        if grown != sites and name in grown and len(grown[name][0]) == len(shape):
            axes = [axis for axis in axes if grown[name][0][axis] == shape[axis] + 1]
        else:
            axes = axes[:1]
        found[name] = Axes(shape, tuple(axes), is_latent)
    return found


def dimensions(fit: Fitted, axes: Axes) -> list[str | None]:
    """What each axis runs over, or None where its length does not tell.

    The sites of a built-in model have their columns before their covariates.
    """
    extras = fit.density.extras
    columns = fit.density.columns
    lengths = {
        "column": len(columns.measured),
        "covariate": extras.n_covariates,
        "group": len(extras.groups),
        "row": fit.n_rows,
    }
    is_built_in = isinstance(fit.declaration.function, Model)
    kinds = fit.declaration.guide.observation.kinds
    if columns.aside.size or (kinds and not np.array_equal(kinds.numeric, columns.measured)):
        del lengths["column"]  # a site then has only some of them
    names: list[str | None] = []
    for axis, size in enumerate(axes.shape):
        fitting = [name for name, length in lengths.items() if length == size]
        if axis in axes.of_components:
            fitting = ["component"] * (size == fit.n_components)
        elif is_built_in and "group" in fitting and axis == 0:
            fitting = ["group"]
        elif is_built_in:
            fitting = [name for name in fitting if name not in names][:1] or fitting[:1]
        name = fitting[0] if len(fitting) == 1 else None
        if name is not None and name in names:
            name = None if f"{name}_bis" in names else f"{name}_bis"
        names.append(name)
    return names


def _shapes(fit: Fitted, k: int) -> dict[str, tuple[tuple[int, ...], bool]]:
    """At k components, without computing anything: each shape, and whether the site is latent."""
    found = {}

    def run(one: Array) -> None:
        def fill(site: dict[str, Any]) -> Array:
            if site["type"] == "sample" and not site["is_observed"]:
                return jnp.broadcast_to(one, site["fn"].shape(site["kwargs"]["sample_shape"]))

        model = handlers.substitute(fit.declaration.function, substitute_fn=fill)
        for name, site in handlers.trace(model).get_trace(fit.declaration.x, k).items():
            is_latent = site["type"] == "sample" and not site["is_observed"]
            if is_latent or site["type"] == "deterministic":
                found[name] = jnp.shape(site["value"]), is_latent

    with scoped():
        jax.eval_shape(run, 1.0)
    return found
