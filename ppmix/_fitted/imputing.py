"""Multiple imputation: missing cells drawn given the rest of their row.

Given its component, a row x with gaps m is completed from a new row y (Matheron's rule):

    x_m = E[x_m | x_o] + s (y_m - E[y_m | y_o])

For a Gaussian s is 1. For a Student-t it is sqrt((df + D_x) / (df + D_y)), with D the squared
distance in the observed cells o.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ppmix._fitted import by_kinds
from ppmix._fitted.density import Density, chosen
from ppmix._sweep import bodies
from ppmix.data.completing import completed
from ppmix.data.rows import Rows
from ppmix.families.abilities import Conditions, Widens


def imputations(
    fitted: Density,
    densities: Iterable[Density],
    x: Any,
    extras: dict[str, Any],
    rng: np.random.Generator,
) -> Any:
    """A completed copy of x for each density: a list of frames, or arrays stacked."""
    rows = fitted.rows(x, **extras)
    given = np.asarray(rows.x, dtype=float)
    gaps = np.isnan(given)
    index = np.flatnonzero(gaps.any(1))
    incomplete = rows.take(index)
    copies = []
    for density in densities:
        values = given.copy()
        if index.size:
            drawn = fitted.columns.widen(_drawn(density, incomplete, rng))
            values[gaps] = drawn[gaps[index]]
        copies.append(completed(x, fitted.columns, values))
    return np.stack(copies) if isinstance(copies[0], np.ndarray) else copies


def _drawn(density: Density, rows: Rows, rng: np.random.Generator) -> np.ndarray:
    z = chosen(density.each_row(rows, bodies.probabilities), len(rows), rng)
    kinds, numeric = density.family.kinds, density.of_amounts
    if kinds is None:
        return _drawn_from(z, density, rows, rng)
    amounts = rows.x[:, :0]
    if numeric is not None:
        amounts = _drawn_from(z, numeric, kinds.take_amounts(rows), rng)
    counts = density.draw_from(z, rows.extras, rng)[:, kinds.counts]
    levels = by_kinds.drawn_levels(density.family, density.components, rows, z, rng)
    new = kinds.joined(np, kinds.folded(np, amounts), counts, levels)
    return np.where(np.isnan(rows.x), new, rows.x)


def _drawn_from(
    z: np.ndarray, density: Density, rows: Rows, rng: np.random.Generator
) -> np.ndarray:
    new = density.draw_from(z, rows.extras, rng)
    gaps = np.isnan(rows.x)
    if isinstance(density.family, Conditions):
        for k in np.unique(z[z < density.n_components]):
            own = np.flatnonzero(z == k)
            new[own] = _conditioned(density.alone(k), rows.take(own), new[own])
    return np.where(gaps, new, rows.x)


def _conditioned(component: Density, rows: Rows, new: np.ndarray) -> np.ndarray:
    masked = replace(rows, x=np.where(np.isnan(rows.x), np.nan, new))
    residual = new - component.each_row(masked, bodies.completed)
    family = component.family
    if isinstance(family, Widens):
        ours, theirs = (component.each_row(each, bodies.distances) for each in (rows, masked))
        residual *= family.widening(component.components, ours, theirs)
    return component.each_row(rows, bodies.completed) + residual
