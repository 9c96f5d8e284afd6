"""Undo label switching: name the components of each draw after those of the fit."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import linear_sum_assignment

from ppmix import blocks
from ppmix.engine.tracing import run_model
from ppmix.posterior.draws import Draws

if TYPE_CHECKING:
    from ppmix.result import Fit


def aligned(draws: Draws, fit: "Fit") -> Draws:
    """Each draw in the order that is nearest to the fit. Labelled classes stay where they are."""
    guide, first = fit.declaration.guide, len(fit.census.labelled)
    n, k = draws.means.shape[:2]
    if not guide.is_exchangeable or k - first < 2:
        return draws
    # The expected -ln p(row, drawn component) over the rows of each fitted one (Stephens 2000).
    at, size = guide.components(), guide.observation.block_size
    covariance = blocks.inverse(at.precision)
    if at.shape is not None:
        covariance = covariance * (at.rate / at.shape)[:, None, None, None]
    orders = np.tile(np.arange(k), (n, 1))
    for s, (weights, means, precisions) in enumerate(zip(*draws[:3])):
        gaps = (at.mean[:, None] - means).reshape(k, k, -1, size)
        cost = np.einsum("ijab,jabc,ijac->ij", gaps, precisions, gaps)
        cost += covariance.reshape(k, -1) @ precisions.reshape(k, -1).T
        cost -= np.linalg.slogdet(precisions)[1].sum(1) + 2 * np.log(weights[:k] + 1e-300)
        cost *= at.weight[:, None]
        orders[s, first:] = first + linear_sum_assignment(cost[first:, first:])[1]
    if (orders == np.arange(k)).all():
        return draws

    def moved(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values[np.arange(n)[:, None], orders], values[:, k:]], axis=1)

    own = _per_component(draws.sites, fit)
    sites = {name: moved(v) if name in own else v for name, v in draws.sites.items()}
    df = None if draws.df is None else moved(draws.df)
    return Draws(moved(draws.weights), moved(draws.means), moved(draws.precisions), df, sites)


def _per_component(sites: dict[str, np.ndarray], fit: "Fit") -> set[str]:
    """The sites whose first axis runs over the components."""
    declaration, k = fit.declaration, fit.n_components
    lengths = {k, k + (fit.density.noise is not None)}
    names = {name for name, v in sites.items() if v.ndim > 1 and v.shape[1] in lengths}
    if declaration.guide.observation.n_columns not in lengths:
        return names
    # The axis may as well run over the columns, so see whether it grows with K.
    latents = run_model(declaration.function, declaration.x, k + 1, 0).trace.latents
    shapes = {latent.site.name: latent.site.shape for latent in latents}
    return {name for name in names if shapes.get(name) != sites[name].shape[1:]}
