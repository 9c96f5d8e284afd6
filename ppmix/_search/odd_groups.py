"""A new component for the rows that one group has in a component, where those are unlike the rest.

Among all the rows, a small group's own component can be too rare to be sampled and too near a
large one to be unlikely. Within its group it is plain to see.
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from ppmix._search.sketch import Edit, Sketch, guard
from ppmix._search.sketches import sketch
from ppmix._search.starts import Start, Starts
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.data.summary import filled
from ppmix.families.abilities import Ellipsoids
from ppmix.families.records import OwnStatistics

_MOST_ROWS = 2**16
_MOST_ROWS_EACH = 512
_FEWEST_ROWS_EACH = 8
_FALSE_ALARMS = 0.01
_ABSENT = -30.0  # the offset of a group that a new component starts without


def odd_groups(stats: OwnStatistics, data: DataPass, starts: Starts) -> list[Start]:
    """The start for the oddest pair of a group and a component, unless chance explains it."""
    rows, given_weight = _of_every_group(data.rows, starts.rng)
    drawn = sketch(stats, DataPass(rows, data.family), starts)
    k = len(drawn.count)
    groups = rows.extras["groups"]
    mass = drawn.responsibility[:k] * given_weight
    if rows.label is not None:
        mass = mass * (rows.label < 0)
    surprise = np.array([_surprise(drawn, j, mass[j], groups) for j in range(k)])
    j, group = np.unravel_index(surprise.sum(1).argmax(), (k, surprise.shape[2]))
    of_mean, of_width = surprise[j, :, group]
    d = drawn.rows.n_columns
    if of_mean + of_width < chdtri(d + 1, _FALSE_ALARMS / surprise[:, 0].size):
        return []
    members = np.flatnonzero((groups == group) & (mass[j] > given_weight / 4))
    if len(members) < 4:
        return []
    offsets = filled(drawn.rows.x[members], drawn.at.mean[j]) - drawn.at.mean[j]
    if of_mean > of_width:
        # Only some of the rows may be new, and then they lie furthest along the shift.
        shift = np.average(offsets, 0, mass[j, members])
        along = offsets @ blocks.apply(drawn.at.precision[[j]], shift[None])[0]
        outer = along >= np.median(along)
        members = members[outer]
        offsets = offsets[outer]
    if isinstance(starts.family, Ellipsoids):
        return [_with_gaussian(drawn, int(j), members, offsets)]
    return [_with_labels(drawn, members)]


def _of_every_group(rows: Rows, rng: np.random.Generator) -> tuple[Rows, np.ndarray]:
    """A few rows of each group, weighted to stand for it, and the weights that they were given."""
    shuffled = rng.permutation(np.flatnonzero(rows.weights))
    groups = rows.extras["groups"][shuffled]
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    rank = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[groups[order]]
    most = np.clip(_MOST_ROWS // len(sizes), _FEWEST_ROWS_EACH, _MOST_ROWS_EACH)
    taken = rows.take(np.sort(shuffled[order[rank < most]]))
    scale = np.maximum(sizes / most, 1)[taken.extras["groups"]]
    return replace(taken, weight=taken.weights * scale), taken.weights


def _surprise(drawn: Sketch, j: int, mass: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(2, G) chi-squares of each group's rows in component j: of their mean and their spread."""
    held = np.flatnonzero(mass > 0.01)
    n_groups = groups.max() + 1
    if not held.size:
        return np.zeros((2, n_groups))
    offsets = filled(drawn.rows.x[held], drawn.at.mean[j]) - drawn.at.mean[j]
    precision = drawn.at.precision[[j]]
    mass = mass[held]

    def summed(values: np.ndarray | float) -> np.ndarray:
        return np.bincount(groups[held], mass * values, n_groups)

    count = summed(1.0) + 1e-9
    first = np.column_stack([summed(column) for column in offsets.T])
    # The root of a distance has tails light enough for its mean to be nearly normal.
    radius = np.sqrt(np.maximum(blocks.quadratic(precision, offsets), 0))
    standing_for = drawn.weight[held] * drawn.responsibility[j, held]
    radius -= np.average(radius, weights=standing_for)
    variance = np.average(radius**2, weights=standing_for) + 1e-9
    return np.array([blocks.quadratic(precision, first), summed(radius) ** 2 / variance]) / count


def _with_gaussian(drawn: Sketch, j: int, members: np.ndarray, offsets: np.ndarray) -> Start:
    """With a last component on some rows of one group, which have these offsets from mean j."""
    weight = drawn.weight[members]
    mean = np.average(offsets, 0, weight)
    size = drawn.covariance.shape[-1]
    scatter = blocks.outer(offsets - mean, offsets - mean, size).sum(0)
    covariance = (scatter * guard(scatter) + size * drawn.covariance[j]) / (len(members) + size)
    rows = weight.sum(keepdims=True)
    at = drawn.edited([Edit(0.0, (), rows, (drawn.at.mean[j] + mean)[None], covariance[None])])
    groups = drawn.rows.extras["groups"]
    group = groups[members[0]]
    at.group_offset[-1] = _ABSENT
    at.group_offset[-1, group] = np.log(drawn.total / drawn.weight[groups == group].sum())
    return at


def _with_labels(drawn: Sketch, members: np.ndarray) -> Start:
    """The statistics of the sample, with some of its rows in a last component."""
    k = len(drawn.count)
    best = drawn.logits.argmax(0)
    label = np.where(best == k, k + 1, best)  # the noise stays last
    label[members] = k
    rows = replace(drawn.sample.rows, weight=drawn.weight, label=label)
    stats = drawn.starts.from_labels(rows, k + 1)
    owner = np.r_[drawn.owner, -1] if drawn.starts.n_classes else None
    return stats._replace(at=stats.at._replace(owner=owner))
