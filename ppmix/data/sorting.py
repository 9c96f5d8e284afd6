"""Decide the kind of each column. A sample suggests, and all the rows must bear it out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from ppmix.data import shapes
from ppmix.data.basis import Basis
from ppmix.data.batteries import battery
from ppmix.data.categories import Categories, Category, shares
from ppmix.data.columns import Columns
from ppmix.data.correspondence import principal_levels
from ppmix.data.exclusive import exclusive_groups
from ppmix.data.hurdles import find_hurdles
from ppmix.data.kinds import CATEGORICAL, COUNT, Kinds, Power
from ppmix.data.levels import MOST_LEVELS
from ppmix.data.lines import design_of, least_squares
from ppmix.data.residuals import columns_with_errors
from ppmix.data.rows import Rows
from ppmix.data.shapes import Histogram, histogram
from ppmix.data.table import Names, column_name

# Finding the flags that exclude each other takes a matrix with an entry for each pair.
_MOST_COMPARED_FLAGS = 2048


@dataclass(frozen=True)
class Sorted:
    """The columns that are not plain numbers, by their places among all of the table's."""

    categories: list[Category] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    powers: dict[int, Power] = field(default_factory=dict)  # of the hurdles
    nominal: list[int] = field(default_factory=list)  # which no sum of columns may include

    def with_exact_copies(self, columns: Columns) -> Columns:
        """A flag or a count that others give, such as a total, must not get fractions from them."""
        whole = [j for one in self.categories if not one.is_spikes for j in one.column.tolist()]
        is_whole = np.isin(columns.aside, [*whole, *self.counts]) & columns.loading.any(1)
        if not is_whole.any():
            return columns
        both = np.column_stack([columns.loading, columns.intercept])
        both = np.where(
            is_whole[:, None] & np.isclose(both, both.round(), 0, 1e-9), both.round(), both
        )
        return replace(columns, loading=both[:, :-1], intercept=both[:, -1])

    def kinds(self, columns: Columns, sample: Rows) -> Kinds | None:
        """Of the fitted columns, over which `sample` is. None if all are plain numbers."""
        kept = columns.kept
        categories = [
            one._replace(column=np.searchsorted(kept, one.column))
            for one in self.categories
            if one.column[0] in kept
        ]
        is_count = np.isin(kept, self.counts)
        if not (categories or is_count.any()):
            return None
        is_numeric = ~is_count
        for one in categories:
            is_numeric[one.column] = one.is_spikes
        powers = [self.powers.get(j, Power()) for j in kept[is_numeric].tolist()]
        kinds = Kinds.of(
            np.flatnonzero(is_numeric),
            np.flatnonzero(is_count),
            Categories.of(categories) if categories else None,
            Power(*np.reshape(powers, (-1, len(Power._fields))).T),
        )
        if kinds.categories is None:
            return kinds
        are_alone = not (is_numeric | is_count).any()
        return kinds._replace(axes=principal_levels(kinds.categories, sample, are_alone=are_alone))


def sort_columns(
    rows: Rows, sample: Rows, columns: Columns, given: Mapping[int, str], *, by_values: bool
) -> Sorted:
    """Text is categorical, and a column has the kind that is `given`.

    If the rest go `by_values`, flags and short scales are categorical, flags that exclude each
    other are one category, and spikes make a hurdle. `sample` is of distinct rows.

    Known errors would not keep the levels of a number from being tiled with components. So they
    decide no kind, but that of a lone column.
    """
    declared = [j for j, kind in given.items() if kind == CATEGORICAL and j not in columns.levels]
    counts = [j for j, kind in given.items() if kind == COUNT]
    free = np.full(rows.n_columns, by_values)
    free[[*given, *columns.levels]] = False
    n_values = _n_values(sample.x)
    is_short = n_values <= (shapes.MOST_RATINGS if rows.n_columns > 1 else 2)
    has_ties = n_values < (~np.isnan(sample.x)).sum(0)

    most = dict.fromkeys(np.flatnonzero(free & is_short).tolist(), shapes.MOST_RATINGS)
    most |= dict.fromkeys([*declared, *columns.levels], MOST_LEVELS)
    found = _histograms(rows, most)
    for j in declared:
        _check_levels(found[j], columns.names, j)
    levels = {j: _with_all(found[j], len(names)) for j, names in columns.levels.items()}
    levels |= {j: found[j] for j in declared}
    coded = {j for j, one in found.items() if free[j] and _is_coded(one, rows.n_columns)}
    if coded:
        coded -= battery(sample, {j: n_values[j] for j in found if free[j]})
    if "covariates" in sample.extras:
        coded -= _on_lines(sample, [j for j in coded if len(found[j].values) > 2])
    with_errors = set(columns_with_errors(sample))
    if with_errors <= {*declared, *counts}:
        _check_exact(sorted(with_errors), columns.names)
    if rows.n_columns == 1:
        coded -= with_errors
    levels |= {j: found[j] for j in sorted(coded)}

    flags = {j: one for j, one in levels.items() if len(one.values) == 2}
    groups = _indicators(rows, {j: one for j, one in flags.items() if j not in columns.levels})
    grouped = [j for one in groups for j in np.unique(one.column).tolist()]
    categories = [
        Category.coded(j, *levels[j]) for j in levels.keys() - grouped if levels[j].mass.size
    ]
    is_plain = ~np.isin(np.arange(len(free)), [*levels, *counts])
    hurdles, powers = find_hurdles(rows, sample, free & ~is_short & has_ties, is_plain)
    nominal = [*columns.levels, *(j for j in declared if j not in flags), *grouped]
    return Sorted([*categories, *groups, *hurdles], counts, powers, nominal)


def check_counts(rows: Rows, counts: list[int], names: Names) -> None:
    """Refuse a negative or fractional cell in these columns."""

    def check() -> None:
        for batch in rows.batches():
            cells = batch.x[:, counts]
            if wrong := np.argwhere((cells < 0) | (cells % 1 > 0))[:1].tolist():
                row, j = wrong[0]
                raise ValueError(
                    f"x is {cells[row, j]} in row {batch.start + row}, "
                    f"{column_name(names, counts[j])}, but a count is a whole number of 0 or "
                    "more. Correct it, set it to NaN, or fit the column as 'numeric'."
                )

    if counts:
        rows.everywhere(check)


def _n_values(x: np.ndarray) -> np.ndarray:
    """(d,) the number of distinct values in each column."""
    return (np.diff(np.sort(x, axis=0), axis=0) > 0).sum(0) + 1


def _histograms(rows: Rows, most: Mapping[int, int]) -> dict[int, Histogram]:
    """Of some columns over all rows. One is given up once it has more than its `most` values."""
    if not most:
        return {}

    def count() -> dict[int, Histogram]:
        found = dict.fromkeys(most, Histogram(np.zeros(0), np.zeros(0)))
        for batch in rows.batches():
            for j, earlier in found.items():
                if len(earlier.values) <= most[j]:
                    found[j] = earlier.joined(histogram(batch.x[:, j], batch.weight))
        return found

    parts = rows.everywhere(count)
    return {j: reduce(Histogram.joined, (part[j] for part in parts)) for j in most}


def _with_all(found: Histogram, n_levels: int) -> Histogram:
    """With the codes that only rows of no weight have."""
    mass = np.bincount(found.values.astype(int), found.mass, n_levels)
    return Histogram(np.arange(n_levels, dtype=float), mass) if found.values.size else found


def _check_exact(with_errors: list[int], names: Names) -> None:
    if with_errors:
        raise ValueError(
            f"errors= gives {column_name(names, with_errors[0])} an error, but a category or a "
            "count is exact. Set its errors to 0, or fit the column as 'numeric'."
        )


def _check_levels(found: Histogram, names: Names, j: int) -> None:
    if len(found.values) > MOST_LEVELS:
        raise ValueError(
            f"kinds makes {column_name(names, j)} categorical, but it has over {MOST_LEVELS:,} "
            "distinct values. Group them, or fit the column as 'numeric'."
        )


def _is_coded(found: Histogram, n_columns: int) -> bool:
    """Whether a numeric column is a flag or a short scale. Two rows are no sign of a flag."""
    values, mass = found
    if len(values) == 2:
        return mass.sum() > 2 or values.tolist() == [0, 1]
    # A lone category would have no clusters at all.
    is_short = n_columns > 1 and 2 < len(values) <= shapes.MOST_RATINGS
    return is_short and shapes.is_rating(values, mass)


def _on_lines(sample: Rows, ratings: list[int]) -> set[int]:
    """The ratings that a regression on the covariates predicts better than their shares do."""
    if not ratings:
        return set()
    design = design_of(sample, Basis.of(sample))
    cells = sample.x[:, ratings]
    residuals = cells - design @ least_squares(design, cells, sample.weights[None, None])[0].T
    squares = sample.weights @ np.nan_to_num(residuals) ** 2
    return {
        j
        for j, own in zip(ratings, squares)
        if shapes.follows_line(*histogram(sample.x[:, j], sample.weights), own, design.shape[1])
    }


def _indicators(rows: Rows, flags: Mapping[int, Histogram]) -> list[Category]:
    """The categories that several flags make. The higher of a flag's values is "on"."""
    if not 1 < len(flags) <= _MOST_COMPARED_FLAGS:
        return []
    column = np.array(sorted(flags))
    off, on = np.transpose([flags[j].values for j in column])
    mass = np.array([flags[j].mass for j in column])

    def both() -> np.ndarray:
        found = np.zeros((len(column), len(column)), bool)
        for batch in rows.batches():
            is_on = (batch.x[:, column] == on)[batch.weight > 0].astype(np.float32)
            found |= is_on.T @ is_on > 0
        return found

    groups = exclusive_groups(np.any(rows.everywhere(both), axis=0), mass[:, 1], mass.sum(1))

    def references() -> list[float]:
        found = np.zeros(len(groups))
        for batch in rows.batches():
            is_off = batch.x[:, column] == off
            found += [batch.weight @ is_off[:, group].all(1) for group in groups]
        return found.tolist()

    categories = []
    for group, reference in zip(groups, np.sum(rows.everywhere(references), 0) if groups else []):
        value, count = on[group], mass[group, 1]
        if reference > 0:
            group = np.r_[group, group[0]]
            value, count = np.r_[value, np.nan], np.r_[count, reference]
        categories.append(Category(column[group], value, off[group], shares(count)))
    return categories
