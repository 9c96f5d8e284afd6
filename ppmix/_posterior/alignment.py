"""Undo label switching: name the components of each draw after those of the fit."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from ppmix._fitted.record import Fitted
from ppmix._posterior.axes import site_axes
from ppmix._posterior.compiled import Compiled, Data
from ppmix._posterior.draws import SiteDraws, Sites
from ppmix._posterior.strata import by_component
from ppmix.data.rows import Rows
from ppmix.families.records import owners

_MATCHED_ROWS = 1000
# Nats, by which a component that holds none of those rows keeps its name.
_TIE_BREAK = 1e-6


def aligned(draws: SiteDraws, fit: Fitted, model: Compiled, rows: Rows) -> SiteDraws:
    """Each draw in the order that is nearest to the fit, of those that the model treats alike.

    To name drawn component j after fitted component i gains sum r_i ln p(row, j) over the rows,
    where r_i is the fit's responsibility (Stephens 2000).
    """
    k = fit.n_components
    alike = _alike(fit)
    if alike.sum() == k:
        return draws
    data = Data.of(by_component(rows, fit.posterior.guide, _MATCHED_ROWS))
    log_prior, gains = model.matches(draws.sites, data)
    gains = np.nan_to_num(gains[:, :k, :k])
    worth = np.where(alike, gains + _TIE_BREAK * np.eye(k), -np.inf)
    orders = np.array([linear_sum_assignment(each, maximize=True)[1] for each in worth])
    switched = np.flatnonzero((orders != np.arange(k)).any(1))
    if not switched.size:
        return draws

    orders = orders[switched]
    moved = _reordered(draws.take(switched).sites, orders, fit)
    # The model itself confirms that each new order is the same draw under other names.
    moved_prior, moved_gains = model.matches(moved, data)
    expected = np.take_along_axis(gains[switched], orders[:, None], 2)
    is_same = np.isclose(moved_gains[:, :k, :k], expected).all((1, 2))
    is_same &= np.isclose(moved_prior, log_prior[switched])
    sites = {name: values.copy() for name, values in draws.sites.items()}
    for name, values in sites.items():
        values[switched[is_same]] = moved[name][is_same]
    return draws._replace(sites=sites)


def _alike(fit: Fitted) -> np.ndarray:
    """(K, K) whether two components have one prior and one class, and so may change places."""
    guide = fit.posterior.guide
    k = fit.n_components
    kinds = [factor.kinds(k) for factor in guide.factors if not factor.is_exchangeable]
    traits = np.column_stack([owners(guide.owner, k, len(fit.census.labelled)), *kinds])
    return np.isclose(traits[:, None], traits).all(2)


def _reordered(sites: Sites, orders: np.ndarray, fit: Fitted) -> Sites:
    """Each draw in its row of the (S, K) orders. A noise component stays last."""
    n, k = orders.shape
    with_noise = np.column_stack([orders, np.full(n, k)])
    axes = site_axes(fit)
    moved = {}
    for name, values in sites.items():
        for axis in axes[name].of_components:
            first = np.moveaxis(values, axis + 1, 1)
            first = first[np.arange(n)[:, None], with_noise[:, : first.shape[1]]]
            values = np.moveaxis(first, 1, axis + 1)
        moved[name] = values
    return moved
