"""Find the columns that only say again which level of a category a row has.

Within a component columns are independent, so only a component for each level could explain one.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import entr, gammaln

from ppmix.data.categories import Categories, Category
from ppmix.data.columns import Columns
from ppmix.data.levels import Levels
from ppmix.data.residuals import columns_with_errors
from ppmix.data.rows import Rows

# The least odds, in nats, against two columns' agreeing by chance.
_SURPRISE = 20.0


class Recoding(NamedTuple):
    """A column that is intercept + loading @ the `source` columns, which show one category."""

    column: int
    source: np.ndarray  # (m,)
    loading: np.ndarray  # (m,)
    intercept: float
    levels: tuple[Hashable, ...] | None  # if it has any, in the order that makes it so


def find_recodings(
    rows: Rows, sample: Rows, columns: Columns, categories: Sequence[Category]
) -> list[Recoding]:
    """The `sample` suggests them, and all rows must bear them out."""
    # Indicators come first, since any other coding is a sum of them.
    nominal = [one for one in categories if not np.isnan(one.off).all()]
    grouped = {j for one in nominal for j in one.column.tolist()}
    nominal += [one for one in categories if one.column[0] in columns.levels]
    if not nominal:
        return []
    is_free = np.ones(rows.n_columns, bool)
    shown = np.unique(np.concatenate([one.column for one in categories]))
    is_free[[*grouped, *(j for j in columns_with_errors(sample) if j not in shown)]] = False
    x = sample.x[~np.isnan(sample.x[:, shown]).any(1)]
    alike = defaultdict(list)
    for j in np.flatnonzero(is_free).tolist():
        alike[_partition(x[:, j])].append(j)
    found = []
    for one in nominal:
        category = Categories.of([one])
        for j in alike.pop(_partition(category.levels(np, x)[:, 0]), ()):
            if j not in one.column and (pairs := _pairs(rows, category, j)) is not None:
                found.append(_recoding(one, j, pairs, columns.levels))
    return [one for one in found if one is not None]


def with_recodings(columns: Columns, recodings: Sequence[Recoding]) -> Columns:
    """With those set aside too. None of their columns may be in a combination already."""
    if not recodings:
        return columns
    d, levels = len(columns), dict(columns.levels)
    aside = np.union1d(columns.aside, [one.column for one in recodings])
    kept = np.setdiff1d(columns.kept, aside)
    loading, intercept, tolerance = np.zeros((len(aside), d)), np.zeros(d), np.zeros(d)
    loading[np.ix_(np.isin(aside, columns.aside), columns.kept)] = columns.loading
    intercept[columns.aside], tolerance[columns.aside] = columns.intercept, columns.tolerance
    for one in recodings:
        loading[aside.searchsorted(one.column), one.source] = one.loading
        intercept[one.column] = one.intercept
        if one.levels is not None:
            levels[one.column] = one.levels
    return replace(
        columns,
        kept=kept,
        aside=aside,
        loading=loading[:, kept],
        intercept=intercept[aside],
        tolerance=tolerance[aside],
        levels=levels,
    )


def _partition(cells: np.ndarray) -> bytes:
    """The same for two columns that part the rows alike: the first row with each one's value."""
    _, first, place = np.unique(cells, return_index=True, return_inverse=True)
    return first[place].tobytes()


class _Pairs(NamedTuple):
    value: np.ndarray  # (L,) the column's at each level; NaN where it has none
    differ_in_gaps: bool


def _pairs(rows: Rows, category: Categories, j: int) -> _Pairs | None:
    """None unless the levels and the values of column j match one to one, beyond chance."""
    size = category.n_levels

    def each() -> Iterator[tuple[np.ndarray, ...]]:
        for batch in rows.batches():
            level, cells = category.levels(np, batch.x)[:, 0], batch.x[:, j]
            # Past the last level come the rows that have just one of the two.
            is_counted = ((level < size) | ~np.isnan(cells)) & (batch.weight > 0)
            level, cells = np.where(np.isnan(cells), size, level)[is_counted], cells[is_counted]
            low, high = np.full((2, size + 1), np.nan)
            np.fmin.at(low, level, cells)
            np.fmax.at(high, level, cells)
            yield low, high, np.bincount(level, batch.weight[is_counted], size + 1)

    parts = np.concatenate(rows.everywhere(lambda: np.array(list(each())).reshape(-1, 3, size + 1)))
    low, high = np.fmin.reduce(parts[:, 0, :-1]), np.fmax.reduce(parts[:, 1, :-1])
    *mass, unpaired = parts[:, 2].sum(0)
    values = low[~np.isnan(low)]
    surprise = entr(mass).sum() - entr(sum(mass)) - gammaln(len(values) + 1)
    if surprise < _SURPRISE or (low < high).any() or len(np.unique(values)) < len(values):
        return None
    return _Pairs(low, unpaired > 0)


def _recoding(one: Category, j: int, pairs: _Pairs, levels: Levels) -> Recoding | None:
    """Column j as a combination of the category's columns, if it can be written so."""
    value, own = pairs.value, levels.get(j)
    is_known = ~np.isnan(value)
    if own is not None and is_known.sum() < len(own):
        return None
    if not np.isnan(one.off).all():
        is_shown = ~np.isnan(one.value)
        base = value[is_known][-1]  # the reference level's, if there is one
        loading = np.nan_to_num((value - base) / (one.value - one.off))[is_shown]
        return Recoding(j, one.column[is_shown], loading, base - loading @ one.off[is_shown], own)
    text, step = one.column[:1], value[1] - value[0]
    if (value == value[0] + step * one.value).all():
        return Recoding(j, text, np.array([step]), value[0], own)
    # Otherwise its values become levels, in the order of the text's. The fitted rows keep their
    # old codes, so no gap may have to be filled from those.
    if pairs.differ_in_gaps or not is_known.all():
        return None
    in_order = value.tolist() if own is None else [own[i] for i in value.astype(int)]
    return Recoding(j, text, np.ones(1), 0.0, tuple(in_order))
