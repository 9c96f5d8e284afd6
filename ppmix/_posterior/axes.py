"""Which axes of a model's sites run over the components, columns, covariates or groups."""

from typing import NamedTuple

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.written import outlines
from ppmix.models import Model

# The axes of built-in sites that run over neither the components nor the columns.
_BUILT_IN = {
    ("coefficients", 2): "covariate",
    ("shared_coefficients", 2): "covariate",
    ("group_weights", 0): "group",
}


class Axes(NamedTuple):
    """Of one latent or deterministic site."""

    shape: tuple[int, ...]
    of_components: tuple[int, ...]  # their length is K, or K + 1 with the noise last
    is_latent: bool


def site_axes(fit: Fitted) -> dict[str, Axes]:
    """In the model's order. An axis holds the components if it grows with K."""
    k = fit.n_components
    sizes = (k, k + (fit.density.noise is not None))
    sites = outlines(fit.declaration, k)
    try:
        grown = outlines(fit.declaration, k + 1)
    except Exception:
        grown = sites  # a prior written out for each of its components runs at no other K
    found = {}
    for name, (shape, is_latent, _) in sites.items():
        axes = [axis for axis, size in enumerate(shape) if size in sizes]
        if grown != sites and name in grown and len(grown[name].shape) == len(shape):
            axes = [axis for axis in axes if grown[name].shape[axis] == shape[axis] + 1]
        else:
            axes = axes[:1]
        found[name] = Axes(shape, tuple(axes), is_latent)
    return found


def dimensions(fit: Fitted, site: str, axes: Axes) -> list[str | None]:
    """What each axis runs over, or None where its length does not tell."""
    extras = fit.density.extras
    columns = fit.density.columns
    lengths = {
        "column": len(columns.measured),
        "covariate": extras.n_covariates,
        "group": len(extras.groups),
        "row": fit.n_rows,
    }
    kinds = fit.declaration.guide.observation.kinds
    if columns.aside.size or (kinds and not np.array_equal(kinds.numeric, columns.measured)):
        del lengths["column"]  # a site then has only some of them
    is_built_in = isinstance(fit.declaration.function, Model)
    names: list[str | None] = []
    for axis, size in enumerate(axes.shape):
        fitting = [name for name, length in lengths.items() if length == size]
        if axis in axes.of_components:
            fitting = ["component"] if size == fit.n_components else []
        elif is_built_in and (site == "rates" or site.startswith("probabilities_")):
            fitting = []
        elif is_built_in:
            fitting = [name for name in fitting if name == _BUILT_IN.get((site, axis), "column")]
        name = fitting[0] if len(fitting) == 1 else None
        if name is not None and name in names:
            name = None if f"{name}_bis" in names else f"{name}_bis"
        names.append(name)
    return names
