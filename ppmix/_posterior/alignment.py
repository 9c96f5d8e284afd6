"""Undo label switching: name the components of each draw after those of the fit."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from ppmix._fitted.record import Fitted
from ppmix._posterior.draws import Draws
from ppmix._reading.general.factor import General
from ppmix._reading.general.sites import Slot
from ppmix._util import blocks
from ppmix.guides import Guide


def aligned(draws: Draws, fit: Fitted) -> Draws:
    """Each draw in the order that is nearest to the fit. Labelled classes stay where they are."""
    guide, first = fit.posterior.guide, len(fit.census.labelled)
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

    sites = {
        name: np.stack([slot.reordered(*pair) for pair in zip(draws.sites[name], orders)])
        for name, slot in own_sites(guide).items()
    }
    df = None if draws.df is None else moved(draws.df)
    return Draws(moved(draws.weights), moved(draws.means), moved(draws.precisions), df, sites)


def own_sites(guide: Guide) -> dict[str, Slot]:
    """The latent sites that have no closed form, with the axes that their components lie on."""
    layouts = [f.layout for f in guide.factors if isinstance(f, General) and f.layout]
    return {s.site.name: s for layout in layouts for s in layout.slots if not s.is_param}
