"""The categories and counts of a product that are left once some cells of a row are given."""

from typing import NamedTuple

import numpy as np

from ppmix.data.categories import Categories, Category
from ppmix.data.kinds import Kinds, Power
from ppmix.families.discrete import Arrays

_RULED_OUT = 1e-300


class Remainder(NamedTuple):
    """Over the columns that are NaN in the row."""

    kinds: Kinds
    terms: Arrays
    chance: np.ndarray  # (K,) of the indicators that are off, where that leaves their level open


def remainder(kinds: Kinds, terms: Arrays, row: np.ndarray) -> Remainder:
    is_left = np.isnan(row)
    place = np.cumsum(is_left) - 1
    chance = np.ones(len(next(iter(terms.values()))))
    left: list[tuple[Category, np.ndarray]] = []
    for levels, one in [] if kinds.categories is None else kinds.categories.each():
        if not is_left[one.column].any():
            continue
        probabilities = terms["probabilities"][:, levels]
        if not is_left[one.column].all():
            one, probabilities, possible = _some_indicators(one, probabilities, row)
            chance = chance * possible
        left.append((one._replace(column=place[one.column]), probabilities))
    left.sort(key=lambda pair: pair[0].rank)

    new = {}
    if left:
        new["probabilities"] = np.concatenate([part for _, part in left], axis=1)
        new["log_probabilities"] = np.log(new["probabilities"])
    if (stays := is_left[kinds.counts]).any():
        new |= {name: v[:, stays] for name, v in terms.items() if "rate" in name}
    has_amount = is_left[kinds.numeric]
    kinds = Kinds.of(
        place[kinds.numeric[has_amount]],
        place[kinds.counts[stays]],
        Categories.of([one for one, _ in left]) if left else None,
        Power(*(field[has_amount] for field in kinds.power)),
    )
    return Remainder(kinds, new, chance)


def _some_indicators(
    one: Category, probabilities: np.ndarray, row: np.ndarray
) -> tuple[Category, np.ndarray, np.ndarray | float]:
    """The category of the indicators that are not given, and the (K,) chance of those that are."""
    is_open = np.isnan(row[one.column]) & ~np.isnan(one.value)
    reference = probabilities[:, np.isnan(one.value)].sum(1)
    kept = np.column_stack([probabilities[:, is_open], reference])
    possible: np.ndarray | float = kept.sum(1)
    if (row[one.column] == one.value).any():
        # The level is known, so the row's own density has it.
        kept = np.zeros_like(kept)
        kept[:, -1] = 1
        possible = 1.0
    index = np.flatnonzero(is_open)
    index = np.r_[index, index[0]]
    kept = np.maximum(kept / kept.sum(1, keepdims=True), _RULED_OUT)
    value = np.r_[one.value[is_open], np.nan]
    return Category(one.column[index], value, one.off[index], kept.mean(0)), kept, possible
