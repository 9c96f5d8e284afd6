"""Categorical variables, and how a row's cells show their levels.

The F levels of C categories are numbered side by side, and the number F stands for an unknown one.
`xp` is numpy or jax.numpy.
"""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

# Up to this size, a product with a matrix of ones and zeros is the fastest way to sum segments.
_MOST_MEMBERS = 2**13
_LEAST_SHARE = 1e-4  # of an even one, so that a prior's rarest level keeps its digits


class Category(NamedTuple):
    """One variable of L levels. Level l is shown by `value[l]` in `column[l]`.

    It is one column of codes, several indicator columns, or the spikes of a numeric column. A last
    value of NaN is the level of the rows that show no other: the indicators' reference level, or
    an amount off the spikes.
    """

    column: np.ndarray  # (L,)
    value: np.ndarray  # (L,)
    off: np.ndarray  # (L,) what an indicator holds at the other levels; otherwise NaN
    share: np.ndarray  # (L,) of the rows, all above 0

    @classmethod
    def coded(cls, column: int, values: np.ndarray, mass: np.ndarray) -> "Category":
        """Of one column, with so many rows at each of its values."""
        size = len(values)
        return cls(np.full(size, column), values, np.full(size, np.nan), shares(mass))

    @property
    def is_spikes(self) -> bool:
        return bool(np.isnan(self.value[-1]) and np.isnan(self.off[-1]))

    @property
    def rank(self) -> tuple[int, int]:
        """By which categories are ordered."""
        return len(self.value), int(self.column[0])


class Categories(NamedTuple):
    """Categories in the order of their sizes, as flat arrays. They are shown by D columns."""

    sizes: np.ndarray  # (C,)
    column: np.ndarray  # (F,) these four are those of `Category`, side by side
    value: np.ndarray
    off: np.ndarray
    share: np.ndarray
    shown_by: np.ndarray  # (D,) the columns, category by category
    category_of: np.ndarray  # (D,)
    blank: np.ndarray  # (D,) the `off` of each
    last: np.ndarray  # (C,) the place of each category's last column among the D
    rest: np.ndarray  # (C,) the level of the rows that show no other, or F
    alphabet: np.ndarray  # (V,) the sorted values of all levels
    keys: np.ndarray  # sorted: V times a column's place among the D, plus a value's among the V
    level_of_key: np.ndarray

    @classmethod
    def of(cls, categories: Sequence[Category]) -> Self:
        ordered = sorted(categories, key=lambda one: one.rank)
        sizes = np.array([len(one.value) for one in ordered])
        column, value, off, share = map(np.concatenate, zip(*ordered))
        category = np.repeat(np.arange(len(sizes)), sizes)
        shown = np.flatnonzero(~np.isnan(value))
        is_first = np.r_[True, np.diff(column[shown]) != 0]
        first = shown[is_first]
        alphabet, rank = np.unique(value[shown], return_inverse=True)
        keys = (np.cumsum(is_first) - 1) * len(alphabet) + rank
        final = np.cumsum(sizes) - 1
        return cls(
            sizes,
            column,
            value,
            off,
            share,
            shown_by=column[first],
            category_of=category[first],
            blank=off[first],
            last=np.cumsum(np.bincount(category[first])) - 1,
            rest=np.where(np.isnan(value[final]), final, len(value)),
            alphabet=alphabet,
            keys=np.sort(keys),
            level_of_key=shown[np.argsort(keys)],
        )

    @property
    def n_levels(self) -> int:
        return len(self.value)

    def each(self) -> list[tuple[slice, Category]]:
        """Each category, with its place among the F levels."""
        ends = np.cumsum(self.sizes).tolist()
        places = [slice(end - size, end) for end, size in zip(ends, self.sizes.tolist())]
        return [
            (at, Category(self.column[at], self.value[at], self.off[at], self.share[at]))
            for at in places
        ]

    def levels(self, xp: ModuleType, x: Any) -> Any:
        """(n, C) the levels that (n, d) rows show; F where a cell is missing or was never seen."""
        cells = x[:, self.shown_by]
        if xp is np and self._are_codes:
            code = np.fmax(np.fmin(cells, self.sizes - 1), 0).astype(np.int32)
            starts = (self.sizes.cumsum() - self.sizes).astype(np.int32)
            return np.where(code == cells, code + starts, self.n_levels)
        alphabet, keys = xp.asarray(self.alphabet), xp.asarray(self.keys)
        rank = xp.minimum(xp.searchsorted(alphabet, cells), len(alphabet) - 1)
        key = np.arange(len(self.shown_by)) * len(alphabet) + rank
        place = xp.minimum(xp.searchsorted(keys, key), len(keys) - 1)
        is_shown = (alphabet[rank] == cells) & (keys[place] == key)
        level = xp.where(is_shown, xp.asarray(self.level_of_key)[place], 0)
        is_blank = xp.where(xp.isnan(self.blank), ~xp.isnan(cells), cells == self.blank)

        def per_category(values: Any) -> Any:
            if len(self.last) == len(self.shown_by):
                return values
            return xp.diff(xp.cumsum(values, axis=1)[:, self.last], axis=1, prepend=0)

        n_shown = per_category(is_shown)
        unshown = xp.where(per_category(~is_blank) == 0, self.rest, self.n_levels)
        return xp.where(n_shown == 1, per_category(level), unshown)

    def cells(self, xp: ModuleType, levels: Any) -> Any:
        """(n, D) the cells that show (n, C) levels; NaN for an amount off the spikes."""
        level = levels[:, self.category_of]
        value = xp.asarray(self.value)[level]
        shows = (xp.asarray(self.column)[level] == self.shown_by) & ~xp.isnan(value)
        return xp.where(shows, value, self.blank)

    def snapped(self, x: np.ndarray) -> np.ndarray:
        """(n, d) points, such as means, with each coded cell at its nearest possible value."""
        x = x.copy()
        for j in self.shown_by[np.isin(self.shown_by, self._hurdles, invert=True)]:
            values = np.r_[self.value[self.column == j], self.off[self.column == j]]
            values = values[~np.isnan(values)]
            nearest = values[np.abs(x[:, [j]] - values).argmin(1)]
            x[:, j] = np.where(np.isnan(x[:, j]), np.nan, nearest)
        return x

    @property
    def _are_codes(self) -> bool:
        """Whether each category is one column with the numbers of its levels, as text is."""
        starts = (self.sizes.cumsum() - self.sizes).repeat(self.sizes)
        return bool((self.value + starts == np.arange(self.n_levels)).all())

    @property
    def _hurdles(self) -> np.ndarray:
        return self.column[np.isnan(self.value) & np.isnan(self.off)]

    def quantile(self, xp: ModuleType, probabilities: Any, z: Any, u: Any) -> Any:
        """(n, C) levels at the cumulative probabilities u, in rows z of (K, F) probabilities."""
        n_categories = len(self.sizes)
        # Each category sums to 1, so one running sum serves them all.
        target = z[:, None] * n_categories + np.arange(n_categories) + u
        found = xp.searchsorted(xp.cumsum(xp.ravel(probabilities)), target)
        ends = xp.cumsum(self.sizes)
        return xp.clip(found - z[:, None] * self.n_levels, ends - self.sizes, ends - 1)


def shares(mass: np.ndarray) -> np.ndarray:
    """(L,) of the rows at each level, with a little for the levels that have none."""
    smoothed = mass + (1 + _LEAST_SHARE * mass.sum()) / len(mass)
    return smoothed / smoothed.sum()


def totals(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(..., C) sums of (..., F) values over each category's levels."""
    if values.shape[-1] * len(sizes) > _MOST_MEMBERS:
        return np.add.reduceat(values, sizes.cumsum() - sizes, axis=-1)
    return values @ _members(tuple(sizes.tolist()))


@lru_cache(4)
def _members(sizes: tuple[int, ...]) -> np.ndarray:
    """(F, C) whether each level is of each category."""
    return np.eye(len(sizes)).repeat(sizes, axis=0)


def normalised(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """(..., F) values, scaled to sum to 1 over each category's levels."""
    return values / totals(values, sizes).repeat(sizes, axis=-1)


def one_hot(levels: np.ndarray, n_levels: int) -> csr_array:
    """(n, F) sparse indicators of (n, C) levels."""
    is_known = levels < n_levels
    starts = np.r_[0, is_known.sum(1).cumsum()]
    return csr_array((np.ones(starts[-1]), levels[is_known], starts), (len(levels), n_levels))
