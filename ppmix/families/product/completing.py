"""Valid values for the missing cells of rows of several kinds."""

import numpy as np

from ppmix.data.categories import Categories, normalised, totals
from ppmix.data.kinds import Kinds
from ppmix.families.discrete import Arrays


def likeliest(
    kinds: Kinds, terms: Arrays, x: np.ndarray, chances: np.ndarray, amounts: np.ndarray
) -> np.ndarray:
    """(n, d) rows with the most probable levels, and the whole numbers nearest the mean counts.

    Args:
        x: (n, d) with gaps.
        chances: (n, K) of the components, with a last column for any noise.
        amounts: (n, m) expected ones.
    """
    counts = x[:, :0]
    levels = None
    if kinds.counts.size:
        held = chances[:, : len(terms["rates"])] + 1e-300
        counts = np.rint(held @ terms["rates"] / held.sum(1, keepdims=True))
    if (categories := kinds.categories) is not None:
        sizes = categories.sizes
        starts = sizes.cumsum() - sizes
        possible = _possible(categories, terms, x, chances)
        is_best = possible == np.maximum.reduceat(possible, starts, axis=1).repeat(sizes, axis=1)
        numbers = np.where(is_best, np.arange(categories.n_levels), categories.n_levels)
        levels = np.minimum.reduceat(numbers, starts, axis=1)
    return kinds.joined(np, np.clip(amounts, kinds.power.low, kinds.power.high), counts, levels)


def drawn_levels(
    categories: Categories,
    terms: Arrays,
    x: np.ndarray,
    chances: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """(n, C) levels that agree with the cells that the rows have."""
    possible = _possible(categories, terms, x, chances)
    u = rng.random((len(x), len(categories.sizes)))
    return categories.quantile(np, possible, np.arange(len(x)), u)


def _possible(
    categories: Categories, terms: Arrays, x: np.ndarray, chances: np.ndarray
) -> np.ndarray:
    """(n, F) probabilities of the levels, given those that the rows' cells rule out."""
    sizes, k = categories.sizes, len(terms["probabilities"])
    probabilities = chances[:, :k] @ terms["probabilities"]
    probabilities += chances[:, k:].sum(1, keepdims=True) / sizes.repeat(sizes)
    cells = x[:, categories.column]
    is_shown = cells == categories.value
    is_open = (cells != categories.off) | np.isnan(categories.value)
    is_known = totals(is_shown, sizes).repeat(sizes, axis=1) > 0
    return normalised(np.where(is_known, is_shown, probabilities * is_open) + 1e-300, sizes)
