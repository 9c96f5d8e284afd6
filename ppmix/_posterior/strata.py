"""A sample that stands for many rows, and in which no component is too rare to be seen."""

from dataclasses import replace

import numpy as np

from ppmix._posterior.response import standing_for
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows
from ppmix.data.sources import Distributed
from ppmix.guides import Guide

# A plain sample will do if each component gets this much of an equal share of it.
_FAIR_SHARE = 0.25

_MOST_SORTED = 200_000  # rows, which are copied for it


def by_component(rows: Rows, guide: Guide, size: int) -> Rows:
    """About `size` rows, as many from each component, weighted to stand for them all."""
    at = guide.components()
    is_even = at.weight.min() * len(at.weight) > _FAIR_SHARE
    if is_even or np.count_nonzero(rows.weights) <= size or isinstance(rows.x, Distributed):
        return standing_for(rows, size)
    best = DataPass(rows, guide.observation, one_k=True).each_row(at, bodies.most_probable)
    counts = np.bincount(best, rows.weights)
    weight = rows.weights / np.maximum(counts, 1e-300)[best]
    marked = replace(rows, weight=weight, extras=rows.extras | {"component": best})
    sample = marked.sample(size, np.random.default_rng(0))
    extras = dict(sample.extras)
    drawn = extras.pop("component")
    shares = sample.weights / np.bincount(drawn, sample.weights)[drawn]
    return replace(sample, weight=shares * counts[drawn], extras=extras)


def without_repeats(rows: Rows) -> Rows:
    """Equal rows as one with their weight, if that halves their number, as with a few categories.

    Copies of no weight fill them up to a power of 2, so that like tables share their programs.
    """
    if len(rows) > _MOST_SORTED:
        return rows
    merged = rows.take(np.flatnonzero(rows.weights)).merged()
    size = 1 << len(merged).bit_length()
    if 2 * size > len(rows):
        return rows
    filled = merged.take(np.arange(size) % len(merged))
    return replace(filled, weight=np.pad(merged.weights, (0, size - len(merged))))
