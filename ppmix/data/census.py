"""What a fit remembers of its rows: enough to recognise them, and too little to rebuild one."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from ppmix.data.rows import Batch, Rows, flat_extras

_MOST_PATTERNS = 256
_MIX = np.uint64(0x9E3779B97F4A7C15)


class Census(NamedTuple):
    """Sums over the rows, so neither their order nor repeats in place of weights change it."""

    fingerprint: np.ndarray  # see `fingerprint`
    labelled: np.ndarray  # (classes,) the weight of each class's labelled rows
    patterns: np.ndarray  # (m, d) which cells are missing, in a sample of the rows
    pattern_shares: np.ndarray  # (m,) summing to 1
    without_extras: np.ndarray | None = None  # the fingerprint, where the rows had extras

    @property
    def of_cells(self) -> np.ndarray:
        """The fingerprint of the rows without their extras."""
        return self.fingerprint if self.without_extras is None else self.without_extras


def take_census(rows: Rows, sample: Rows) -> Census:
    missing = np.isnan(sample.x)
    patterns = missing[:1]
    shares = np.ones(1)
    if missing.any():
        patterns, which = np.unique(missing, axis=0, return_inverse=True)
        running = np.cumsum(np.bincount(which, sample.weights))
        picks = (np.arange(_MOST_PATTERNS) + 0.5) / _MOST_PATTERNS * running[-1]
        kept, counts = np.unique(np.searchsorted(running, picks), return_counts=True)
        patterns = patterns[kept]
        shares = counts / _MOST_PATTERNS
    without_extras = None
    if rows.extras:
        without_extras = np.sum(rows.everywhere(lambda: rows.folded(add_hashes_of_cells)), axis=0)
    return Census(fingerprint(rows), rows.class_weights, patterns, shares, without_extras)


def fingerprint(rows: Rows) -> np.ndarray:
    """The total weight, then weighted sums of a hash of each row: without and with its label."""
    return np.sum(rows.everywhere(lambda: rows.folded(add_hashes)), axis=0)


def add_hashes(sums: np.ndarray | None, batch: Batch) -> np.ndarray:
    """The fold of `fingerprint`."""
    sums = np.zeros(3) if sums is None else sums
    for start, hashed, weight in hashed_rows(batch._replace(label=None, start=0)):
        alone = with_label = _weighted_sum(hashed, weight)
        if batch.label is not None:
            label = batch.label[start : start + len(hashed)]
            with_label = _weighted_sum(_with_label(hashed, label), weight)
        sums += weight.sum(), alone, with_label
    return sums


def add_hashes_of_cells(sums: np.ndarray | None, batch: Batch) -> np.ndarray:
    """The same without the extras."""
    return add_hashes(sums, batch._replace(extras={}))


def hashed_rows(batch: Batch) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """A few rows at a time: the number of the first, their hashes and their weights."""
    step = max(2**15 // batch.x.shape[1], 1)  # keeps the temporaries in cache
    for start in range(0, len(batch.x), step):
        part = slice(start, start + step)
        label = None if batch.label is None else batch.label[part]
        extras = {name: values[part] for name, values in batch.extras.items()}
        yield batch.start + start, row_hashes(batch.x[part], label, extras), batch.weight[part]


def row_hashes(
    x: np.ndarray, label: np.ndarray | None, extras: dict[str, np.ndarray]
) -> np.ndarray:
    """(n,) 64 bits from each row's cells, extras and label."""
    if extras:
        x = np.column_stack([x, *flat_extras(extras)])
    # Every NaN becomes infinity, and -0 becomes 0.
    bits = (np.fmin(x, np.inf) + 0.0).view(np.uint64)
    hashed = _stirred((bits ^ (bits >> 32)) @ _multipliers(x.shape[1]))
    return hashed if label is None else _with_label(hashed, label)


@cache
def _multipliers(d: int) -> np.ndarray:
    return _stirred(_stirred(np.arange(1, d + 1, dtype=np.uint64))) | np.uint64(1)


def _with_label(hashed: np.ndarray, label: np.ndarray) -> np.ndarray:
    return hashed + _stirred((label + 1).astype(np.uint64))


def difference(one: np.ndarray, other: np.ndarray) -> str | None:
    """What two fingerprints show to differ, in words; None if nothing does."""
    differs = np.abs(one - other) > 1e-12 * one[0]
    if differs[:2].any():
        return "rows or weights"
    return "labels" if differs[2] else None


def _stirred(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ (bits >> 29)) * _MIX
    return bits ^ (bits >> 32)


def _weighted_sum(hashed: np.ndarray, weight: np.ndarray) -> float:
    return float((hashed.view(np.int64) * weight).sum()) * 2.0**-63
