"""Real coordinates for categories, by multiple correspondence analysis.

With shares p, a level's indicator becomes (1[level] - p) / sqrt(p). Where the categories are
independent, their covariance has no eigenvalue above 1, and in n rows of F such columns chance
reaches (1 + sqrt(F / n))^2. Latent classes show as axes beyond that.
"""

import numpy as np

from ppmix.data.categories import Categories, one_hot, totals
from ppmix.data.cuts import leading_axes
from ppmix.data.rows import Rows

_MOST_AXES = 16
_MOST_LEVELS = 1024  # the most frequent ones
_MARGIN = 1.05


def principal_levels(categories: Categories, sample: Rows, *, are_alone: bool) -> np.ndarray:
    """(F, a) coordinates of the levels. A row's are the sum of those of its levels.

    Categories that show nothing beyond chance get none, unless they `are_alone` in the table.
    """
    sizes, share = categories.sizes, categories.share
    levels = categories.levels(np, sample.x)
    used = np.argsort(-share, kind="stable")[:_MOST_LEVELS]
    category = np.repeat(np.arange(len(sizes)), sizes)
    is_known = levels[:, category[used]] < categories.n_levels
    white = one_hot(levels, categories.n_levels)[:, used].toarray() - is_known * share[used]
    n = sample.weights.sum()
    white *= np.sqrt(sample.weights[:, None] / n / share[used])
    axes = leading_axes(white, min(_MOST_AXES, len(used)))
    variance = ((white @ axes.T) ** 2).sum(0)
    n_free = min(len(used), categories.n_levels - len(sizes))
    n_clear = np.count_nonzero(variance > _MARGIN * (1 + np.sqrt(n_free / n)) ** 2)
    if not (n_clear or are_alone):
        return np.zeros((categories.n_levels, 0))
    # Small classes lie below the edge, so as many axes again are kept, if they are above average.
    kept = int(np.clip(np.count_nonzero(variance > 1), 1, 2 * n_clear + 2))
    table = np.zeros((kept, categories.n_levels))
    table[:, used] = axes[:kept] / np.sqrt(share[used])
    return (table - totals(table * share, sizes)[:, category]).T
