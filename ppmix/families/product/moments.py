"""The means and covariances of a product's components, over all d columns."""

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from ppmix._util import blocks
from ppmix.data.categories import Categories
from ppmix.data.kinds import Kinds, Power
from ppmix.families.covariances import Covariances
from ppmix.families.discrete import Arrays

_N_NODES = 16


def marginals(
    kinds: Kinds, terms: Arrays, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(K, d) means and variances of the cells, from the (K, m) ones of the amounts.

    A column is a mixture of its levels' values and of a rest, which is an indicator's `off` or a
    hurdle's amount. Its variance is that within the rest, plus that between all of these.
    """
    mean = np.zeros((len(means), kinds.n_columns))
    variance = np.zeros_like(mean)
    mean[:, kinds.numeric], variance[:, kinds.numeric], _ = _of_cells(kinds.power, means, variances)
    if kinds.counts.size:
        mean[:, kinds.counts] = variance[:, kinds.counts] = terms["rates"]
    if (categories := kinds.categories) is None:
        return mean, variance
    is_indicator = ~np.isnan(categories.blank)
    mean[:, categories.shown_by[is_indicator]] = categories.blank[is_indicator]
    probabilities, column = terms["probabilities"], categories.column
    value = np.nan_to_num(categories.value)
    rest = unshown(kinds, terms)
    whole = rest * mean + _by_column(kinds, probabilities * value)
    between = _by_column(kinds, probabilities * (value - whole[:, column]) ** 2)
    return whole, between + rest * (variance + (mean - whole) ** 2)


def covariances(
    kinds: Kinds, terms: Arrays, means: np.ndarray, numeric: Covariances
) -> Covariances:
    """From the amounts' (K, m) means and their covariances. They are diagonal where they can be."""
    k, d = len(means), kinds.n_columns
    variances = diagonals(numeric)
    # By Stein's lemma, each covariance with a cell is that with its amount, times this.
    rest = unshown(kinds, terms)[:, kinds.numeric] * _of_cells(kinds.power, means, variances)[2]
    loadings = None
    explained = np.zeros((k, d))
    if numeric.loadings is not None:
        loadings = np.zeros((k, numeric.loadings.shape[1], d))
        loadings[..., kinds.numeric] = numeric.loadings * rest[:, None]
        explained = (loadings**2).sum(1)
    diagonal = marginals(kinds, terms, means, variances)[1] - explained
    categories = kinds.categories
    has_indicators = categories is not None and len(categories.sizes) < len(categories.shown_by)
    if numeric.blocks.shape[-1] == 1 and not has_indicators:
        return Covariances(blocks.from_diagonal(diagonal, 1), loadings)
    matrices = np.zeros((k, d, d))
    among_amounts = blocks.dense(numeric.blocks) * rest[:, None] * rest[:, :, None]
    matrices[:, kinds.numeric[:, None], kinds.numeric] = among_amounts
    if categories is not None:
        _add_indicators(matrices, categories, terms["probabilities"])
    matrices[:, np.arange(d), np.arange(d)] = diagonal
    return Covariances(matrices[:, None], loadings)


def diagonals(numeric: Covariances) -> np.ndarray:
    """(K, m) variances."""
    own = blocks.diagonal(numeric.blocks)
    return own if numeric.loadings is None else own + (numeric.loadings**2).sum(1)


def _of_cells(
    power: Power, means: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(K, m) means, variances and slopes of the cells on their Gaussian amounts, by quadrature."""
    mean, variance, slope = means.copy(), variances.copy(), np.ones(means.shape)
    nodes, weights = hermegauss(_N_NODES)
    weights = weights / weights.sum()
    for j in np.flatnonzero(power.exponent != 1):
        sd = np.sqrt(variances[:, j])
        own = Power(power.origin[j], power.exponent[j])
        cells = own.cells(np, means[:, j, None] + sd[:, None] * nodes)
        mean[:, j] = cells @ weights
        offsets = cells - mean[:, j, None]
        variance[:, j] = offsets**2 @ weights
        slope[:, j] = offsets * nodes @ weights / sd
    return mean, variance, slope


def _add_indicators(
    matrices: np.ndarray, categories: Categories, probabilities: np.ndarray
) -> None:
    """Two indicators of one category have the covariance -p_i p_j, in their own units."""
    for place, one in categories.each():
        is_shown = ~np.isnan(one.value - one.off)
        rise = (probabilities[:, place] * (one.value - one.off))[:, is_shown]
        column = one.column[is_shown]
        matrices[:, column[:, None], column] = -rise[:, None] * rise[:, :, None]


def unshown(kinds: Kinds, terms: Arrays) -> np.ndarray:
    """(K, d) the chance that a cell shows no level; (1, d) ones if there are no categories."""
    if kinds.categories is None:
        return np.ones((1, kinds.n_columns))
    return np.maximum(1 - _by_column(kinds, terms["probabilities"]), 0)


def _by_column(kinds: Kinds, values: np.ndarray) -> np.ndarray:
    """(K, d) sums of (K, F) values over the levels that each column shows."""
    assert kinds.categories is not None
    is_shown = ~np.isnan(kinds.categories.value)
    column = kinds.categories.column[is_shown]
    firsts = np.flatnonzero(np.diff(column, prepend=-1))
    sums = np.zeros((len(values), kinds.n_columns))
    sums[:, column[firsts]] = np.add.reduceat(values[:, is_shown], firsts, axis=1)
    return sums
