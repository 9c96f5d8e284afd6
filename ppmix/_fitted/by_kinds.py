"""A predictive density's categories and counts, by the user's names of columns and levels."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from scipy.special import softmax

from ppmix.data import sorting
from ppmix.data.columns import Columns
from ppmix.data.kinds import CATEGORICAL, NUMERIC, Kinds
from ppmix.data.rows import Rows
from ppmix.families import Family, Product
from ppmix.families.product import completing, moments
from ppmix.families.product.records import Parts
from ppmix.families.records import OwnComponents

_TILE_CELLS = 2**21


def kinds(known: Kinds | None, columns: Columns) -> dict[Hashable, str]:
    names = [CATEGORICAL if j in columns.levels else NUMERIC for j in range(len(columns))]
    for j, name in zip(columns.kept, [] if known is None else known.names):
        names[j] = name
    for j, loading in zip(columns.aside, columns.loading):
        # A combination of columns of one kind, such as a copy of a flag, is of that kind.
        if len(theirs := {names[i] for i in columns.kept[loading != 0]}) == 1:
            names[j] = theirs.pop()
    return dict(zip(columns.labels(), names))


def level_probabilities(
    family: Any, at: OwnComponents, columns: Columns
) -> dict[Hashable, dict[Hashable, np.ndarray]]:
    if family.kinds is None or family.kinds.categories is None:
        return {}
    found = {}
    labels = columns.labels()
    for j in np.sort(family.kinds.categories.shown_by).tolist():
        values, probabilities = family.levels_of(at, j)
        column = int(columns.kept[j])
        levels = columns.levels.get(column) or [_plain(value) for value in values.tolist()]
        found[labels[column]] = dict(zip(levels, probabilities.T.copy()))
    return found


def at_centre(known: Kinds, log_means: np.ndarray) -> tuple[Product, Parts]:
    """Log-linear regressions with these (K, m) `log_means`, at the covariates' centre."""
    log_rates, log_odds = np.split(log_means, [len(known.counts)], axis=1)
    terms = {"rates": np.exp(log_rates)}
    if known.categories is not None:
        each = np.split(log_odds, np.cumsum(known.categories.sizes - 1)[:-1], axis=1)
        terms["probabilities"] = np.hstack([softmax(np.insert(a, 0, 0, 1), 1) for a in each])
    k = len(log_means)
    return Product(None, None, known), Parts(np.ones(k), np.zeros(k), None, terms)


def _plain(value: float) -> float:
    return int(value) if value.is_integer() else value


def rates(family: Family, at: OwnComponents, columns: Columns) -> dict[Hashable, np.ndarray]:
    if family.kinds is None or not family.kinds.counts.size:
        return {}
    labels = (columns.labels()[j] for j in columns.kept[family.kinds.counts])
    return dict(zip(labels, at.terms["rates"].T.copy()))


def check_counts(family: Family, rows: Rows, columns: Columns) -> None:
    """Of new rows, over the fitted columns."""
    if family.column_kinds is not None:
        names = tuple(columns.labels()[j] for j in columns.kept.tolist())
        sorting.check_counts(rows, family.column_kinds.counts.tolist(), names)


def choices(known: Kinds | None, columns: Columns) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each category's m fitted columns, and the (L, m) cells that show its levels."""
    if known is None:
        for place, j in enumerate(columns.kept.tolist()):
            if j in columns.levels:
                yield np.array([place]), np.arange(len(columns.levels[j]), dtype=float)[:, None]
    elif (categories := known.categories) is not None:
        for c, (at, category) in enumerate(categories.each()):
            if not category.is_spikes:
                levels = np.arange(at.start, at.stop)[:, None].repeat(len(categories.sizes), axis=1)
                is_own = categories.category_of == c
                yield categories.shown_by[is_own], categories.cells(np, levels)[:, is_own]


def tiles(rows: Rows, family: Any) -> Iterator[Rows]:
    """This process's rows in memory, so few at a time that each can have all levels' chances."""
    step = max(_TILE_CELLS // sum(part.n_features for part in family.discrete), 1)
    return (tile for _, tile in rows.tiles(step))


def expected_amounts(
    family: Any, at: OwnComponents, chances: np.ndarray, each: Iterable[np.ndarray]
) -> np.ndarray:
    """(n, m) given that they are off the spikes, from each component's and its (n, K) chances."""
    k, kinds = len(at.weight), family.kinds
    off_spikes = moments.unshown(kinds, at.terms)[:, kinds.numeric] + np.full((k, 1), 1e-300)
    total = chances[:, :k] @ off_spikes
    sums = sum(chances[:, [j]] * off_spikes[j] * amounts for j, amounts in enumerate(each))
    if family.noise is None:
        return sums / total
    return (sums + chances[:, k:] * family.noise.box.centre) / (total + chances[:, k:])


def drawn_levels(
    family: Any, at: OwnComponents, rows: Rows, z: np.ndarray, rng: np.random.Generator
) -> np.ndarray | None:
    """(n, C) for rows of the (n,) components z, where K is the noise."""
    if (categories := family.kinds.categories) is None:
        return None
    identity = np.eye(len(at.weight) + 1)
    return np.concatenate(
        [
            completing.drawn_levels(categories, at.terms, tile.x, identity[tile.extras["z"]], rng)
            for tile in tiles(Rows(rows.x, extras={"z": z}), family)
        ]
    )
