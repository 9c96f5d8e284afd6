"""How often each distinct row occurs, in bounded memory.

Every result depends on the rows only through their total counts: not on their order, their batches,
or whether a count is written as a weight or as repeats.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ppmix.data.census import hashed_rows
from ppmix.data.rows import Batch, Fold, Rows

MOST_TALLIED = 2**16
_N_BUCKETS = 2**19


class Tally(NamedTuple):
    """G distinct rows, in the order of their hashes. Any leading part is a fair sample."""

    key: np.ndarray  # (G,) the hash of the row and its label
    count: np.ndarray  # type: ignore[assignment]  # (G,) the sum of its weights
    first: np.ndarray  # (G,) the number of the row where it first occurs

    @property
    def is_whole(self) -> bool:
        """Whether it had room for every distinct row."""
        return len(self.key) < MOST_TALLIED

    @property
    def largest(self) -> np.uint64:
        """The largest hash that could still enter."""
        return np.uint64(2**64 - 1) if self.is_whole else self.key[-1]

    def take(self, index: np.ndarray | slice) -> "Tally":
        return Tally(self.key[index], self.count[index], self.first[index])


def surely_differ(rows: Rows) -> bool:
    """True only if no two rows are equal. It is far quicker than a tally, where the hashes fit."""
    if len(rows) > _N_BUCKETS:
        return False
    parts = rows.everywhere(lambda: rows.folded(_add_keys))
    keys = np.sort(np.concatenate([key for part in parts for key in part]))
    return bool((keys[1:] != keys[:-1]).all())


def _add_keys(keys: list[np.ndarray] | None, batch: Batch) -> list[np.ndarray]:
    return [*(keys or []), *(key for _, key, _ in hashed_rows(batch))]


def first_fold(rows: Rows) -> Fold[Any]:
    """That with which a search for copies begins: of `surely_differ`, or else of `tally`."""
    return _add_keys if rows.weight is None and len(rows) <= _N_BUCKETS else _Tallying(len(rows))


def tally(rows: Rows) -> tuple[Tally, np.ndarray]:
    """The distinct rows with the smallest hashes; and the count of all rows in each hash bucket."""
    tallies, loads = zip(*rows.everywhere(lambda: rows.folded(_Tallying(len(rows)))))
    return _merged(tallies), reduce(np.add, loads)


@dataclass(frozen=True)
class _Tallying:
    """The fold of `tally`."""

    n_rows: int

    def __call__(
        self, found: tuple[Tally, np.ndarray] | None, batch: Batch
    ) -> tuple[Tally, np.ndarray]:
        earlier, loads = found or (None, np.zeros(_N_BUCKETS if self.n_rows >= MOST_TALLIED else 0))

        def add_to_buckets(key: np.ndarray, weight: np.ndarray) -> np.ndarray:
            if loads.size:
                np.add.at(loads, _bucket(key), np.ascontiguousarray(weight))
            return weight > 0

        return _smallest(add_to_buckets, earlier, batch), loads


def in_buckets(rows: Rows, chosen: np.ndarray) -> Tally:
    """The tally of the rows in the hash buckets that a mask chooses."""

    def is_chosen(key: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return chosen[_bucket(key)] & (weight > 0)

    return _merged(rows.everywhere(lambda: rows.folded(partial(_smallest, is_chosen))))


def counts_of(keys: np.ndarray, rows: Rows, known: Tally) -> np.ndarray:
    """The count of the row with each hash, or 0. The rows are read if `known` lacks some."""
    if known.is_whole:
        place = place_in(known.key, keys)
        return np.where(known.key[place] == keys, known.count[place], 0.0)
    wanted, inverse = np.unique(keys, return_inverse=True)
    index, which = occurrences(wanted, rows)
    return np.bincount(which, rows.weights[index], len(wanted))[inverse].reshape(keys.shape)


def occurrences(keys: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows that have one of these sorted hashes, and which one each has."""
    # Most rows are ruled out by their bucket, which is quicker than a binary search.
    possible = np.zeros(_N_BUCKETS, bool)
    possible[_bucket(keys)] = True

    def in_this_process() -> np.ndarray:
        found = [np.zeros((2, 0), int)]
        for start, key, weight in chain.from_iterable(map(hashed_rows, rows.batches())):
            index = np.flatnonzero(possible[_bucket(key)] & (weight > 0))
            which = place_in(keys, key[index])
            found.append(np.array([start + index, which])[:, keys[which] == key[index]])
        return np.concatenate(found, axis=1)

    index, which = np.concatenate(rows.everywhere(in_this_process), axis=1)
    return index, which


def place_in(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The index of each value in a sorted array; of some other entry, for one that is absent."""
    return np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)


def _bucket(key: np.ndarray) -> np.ndarray:
    return key.view(np.int64) & (_N_BUCKETS - 1)


def _smallest(
    choose: Callable[[np.ndarray, np.ndarray], np.ndarray], found: Tally | None, batch: Batch
) -> Tally:
    """With one batch more. `choose` maps hashes and weights to a mask."""
    parts = [found or Tally(np.zeros(0, np.uint64), np.zeros(0), np.zeros(0, int))]
    largest = parts[0].largest
    n_waiting = 0
    for start, key, weight in hashed_rows(batch):
        index = np.flatnonzero(choose(key, weight) & (key <= largest))
        parts.append(Tally(key[index], weight[index], start + index))
        n_waiting += len(index)
        if n_waiting > MOST_TALLIED:
            parts = [_merged(parts)]
            largest = parts[0].largest
            n_waiting = 0
    return _merged(parts)


def _merged(parts: Sequence[Tally]) -> Tally:
    joined = Tally(*map(np.concatenate, zip(*parts)))
    if not len(joined.key):
        return joined
    key, count, first = joined.take(np.argsort(joined.key))
    starts = np.flatnonzero(np.r_[True, key[1:] != key[:-1]])
    if len(starts) < len(key):
        key = key[starts]
        count = np.add.reduceat(count, starts)
        first = np.minimum.reduceat(first, starts)
    return Tally(key, count, first).take(slice(MOST_TALLIED))
