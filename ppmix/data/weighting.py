"""Each row's effective weight: how much evidence it is. This is decided once, before the search.

    effective weight = given weight x share / design effect

The share is 1, except in a pile of copies. The design effect is the dispersion of the counts
(`ppmix.data.copies`), times Kish's sum(w^2) / sum(w) for sampling weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppmix.data.copies import Copies, find_copies, kish_ratio
from ppmix.data.rows import Rows
from ppmix.data.summary import SAMPLE_SIZE
from ppmix.data.tally import occurrences, surely_differ

WEIGHTINGS = (None, "counts", "sampling")
_NONE = np.zeros(0, int)


class Weighting(NamedTuple):
    """The way from the given weights to the effective ones. It holds no row and no weight.

    Its fields are saved by name. Their defaults leave the weights as they were given.
    """

    kind: str = "counts"
    design_effect: float = 1.0
    piled: np.ndarray = _NONE  # the numbers of the rows that are in piles
    pile: np.ndarray = _NONE  # which pile each of those is in
    levels: np.ndarray = _NONE  # (piles,) the count that each is cut to

    @property
    def changes_weights(self) -> bool:
        return self.design_effect != 1 or bool(self.piled.size)

    def effective(self, given: np.ndarray | None, n_rows: int) -> np.ndarray | None:
        """(N,) effective weights of the rows that this was decided on; None if all are 1."""
        if not self.changes_weights:
            return given
        weight = np.ones(n_rows) if given is None else given.copy()
        counts = np.bincount(self.pile, weight[self.piled] if self.kind == "counts" else None)
        weight /= self.design_effect
        weight[self.piled] *= (self.levels / np.maximum(counts, 1))[self.pile]
        return weight


class Weighed(NamedTuple):
    """Rows with their effective weights."""

    rows: Rows  # where that is quicker or more exact, equal rows have their weight on the first
    weighting: Weighting
    notes: list[str]


class Atoms(NamedTuple):
    """The values that a user's likelihood gives a probability. Copies of those are evidence."""

    is_grid: bool  # whether it gives no others, and so explains any counts
    are_among: Callable[[Rows], np.ndarray]  # (n,) whether each of some rows is one


def weigh(
    rows: Rows, kind: str | None, nominal: Sequence[int] = (), atoms: Atoms | None = None
) -> Weighed:
    """`kind` is the argument `weighting` of `fit`. The `nominal` columns hold codes of no order."""
    if kind == "counts":
        return Weighed(rows, Weighting(), _notes_on_few(rows))
    given = rows.weight
    if given is None and surely_differ(rows):
        return Weighed(rows, Weighting(kind or "counts"), [])
    if given is None or (kind is None and (given == np.floor(given)).all()):
        copies = find_copies(rows, nominal)
    else:
        copies = find_copies(replace(rows, weight=None if given.all() else np.sign(given)), nominal)
        kind = "sampling"
    if atoms is not None:
        copies = _unexplained(copies, rows, atoms)
    weighting = Weighting(kind or "counts", copies.dispersion)
    if copies.piles.size:
        piled, pile = occurrences(copies.piles, copies.rows)
        weighting = weighting._replace(piled=piled, pile=pile, levels=copies.levels)
    if given is not None and weighting.kind == "sampling":
        weighting = weighting._replace(design_effect=copies.dispersion * kish_ratio(given))
    weighed = replace(rows, weight=weighting.effective(given, len(rows)))
    notes = _notes(rows, weighed, weighting, copies)
    return Weighed(_gathered(weighed, copies, weighting.changes_weights), weighting, notes)


def _unexplained(copies: Copies, rows: Rows, atoms: Atoms) -> Copies:
    if copies.piles.size:
        piled, pile = occurrences(copies.piles, copies.rows)
        kept = ~atoms.are_among(rows.take(piled[np.unique(pile, return_index=True)[1]]))
        copies = copies._replace(piles=copies.piles[kept], levels=copies.levels[kept])
    return copies._replace(dispersion=1.0) if atoms.is_grid else copies


def _gathered(rows: Rows, copies: Copies, is_discounted: bool) -> Rows:
    """With each distinct row's weight in one place, so that no sample draws its copies."""
    distinct = copies.distinct
    is_sampled = np.count_nonzero(rows.weights) > max(len(distinct.key), SAMPLE_SIZE)
    gains = is_discounted or len(distinct.key) <= SAMPLE_SIZE
    if not (distinct.is_whole and is_sampled and gains):
        return rows
    weight = np.zeros(len(rows))
    if rows.weight is None:
        weight[distinct.first] = distinct.count
    else:
        index, which = occurrences(distinct.key, copies.rows)
        weight[distinct.first] = np.bincount(which, rows.weight[index])
    return replace(rows, weight=weight)


def _notes(given: Rows, weighed: Rows, weighting: Weighting, copies: Copies) -> list[str]:
    notes = []
    remedy = "weighting='counts' counts them in full."
    size = f"an effective size of {weighed.weights.sum():,.0f} rows"
    has_weights = given.weight is not None and given.weight.max() > 1
    if n_piles := len(copies.piles):
        noun = "row" if n_piles == 1 else "rows"
        notes.append(
            f"Copies are no new evidence: {n_piles:,} distinct {noun}, such as "
            f"row {weighting.piled[0]}, occurred more often than chance explains, and counted as "
            f"the rows nearby do. {remedy}"
        )
    if weighting.kind == "sampling" and given.weight is not None:
        notes.append(f"The weights were taken as sampling weights, with {size}.")
    elif copies.dispersion > 1:
        what = "the whole-number weights" if has_weights else "the repeats of rows"
        notes.append(
            f"Copies are no new evidence, so {what} were taken as sampling weights, with {size}. "
            + remedy
        )
    elif has_weights and not n_piles and not _is_frequency_table(given, copies):
        notes.append(
            f"The whole-number weights were taken as counts, of {given.weights.sum():,.0f} rows. "
            "If they are sampling weights, pass weighting='sampling'."
        )
    return notes


def _is_frequency_table(rows: Rows, copies: Copies) -> bool:
    """Whether the rows are the cells of an even grid, each listed once."""
    return copies.is_table and np.count_nonzero(rows.weights) == len(copies.distinct.key)


def _notes_on_few(rows: Rows) -> list[str]:
    if rows.weight is None or not rows.weight.sum() < min(3, np.count_nonzero(rows.weight) - 1):
        return []
    return [
        f"The counts sum to {rows.weight.sum():.3g}. Scale them to sum to the number of "
        "observations, or pass weighting='sampling'."
    ]
