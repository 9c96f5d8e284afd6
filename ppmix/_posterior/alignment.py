"""Undo label switching: name the components of each draw after those of the fit."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from ppmix._fitted.record import Fitted
from ppmix._fitted.recorded import inverse_scales
from ppmix._posterior.draws import Draws
from ppmix._reading.general.factor import General
from ppmix._reading.general.sites import Slot
from ppmix._util import blocks
from ppmix.families.records import owners
from ppmix.guides import Guide


def aligned(draws: Draws, fit: Fitted) -> Draws:
    """Each draw in the order that is nearest to the fit. Labelled classes stay where they are.

    To name drawn component j after fitted component i costs the expected -2 ln p(row, j) over
    the rows of i (Stephens 2000):

        w_i [(m_i - m_j)' T_j (m_i - m_j) + tr(S_i T_j) - ln|T_j| - 2 ln w_j]
    """
    guide = fit.posterior.guide
    n_classes = len(fit.census.labelled)
    n, k = draws.means.shape[:2]
    if not guide.is_exchangeable or k - n_classes < 2:
        return draws
    at = guide.components()
    size = guide.observation.block_size
    covariance = blocks.inverse(inverse_scales(at))
    owner = owners(guide.owner, k, n_classes)
    orders = np.tile(np.arange(k), (n, 1))
    for s, (weights, means, precisions) in enumerate(
        zip(draws.weights, draws.means, draws.precisions)
    ):
        gaps = (at.mean[:, None] - means).reshape(k, k, -1, size)
        cost = np.einsum("ijab,jabc,ijac->ij", gaps, precisions, gaps)
        cost += covariance.reshape(k, -1) @ precisions.reshape(k, -1).T
        cost -= np.linalg.slogdet(precisions)[1].sum(1) + 2 * np.log(weights[:k] + 1e-300)
        cost = np.where(owner == owner[:, None], cost * at.weight[:, None], np.inf)
        orders[s, n_classes:] = n_classes + linear_sum_assignment(cost[n_classes:, n_classes:])[1]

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
