"""Looking a row's group up in a table, and summing by group, at a cost that G does not enter."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppmix.families.records import Array, Namespace

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_VECTOR = 4
#: Rows that are sorted into runs of one group share a look-up and an addition to the sums.
RUN = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Scattered:
    """A compiled chunk's share of a (size, slots) table, which is added to it in place."""

    groups: jax.Array  # (rows,)
    weight: jax.Array  # (rows, slots)
    size: int = field(metadata={"static": True})


def in_runs(rows: np.ndarray | range, groups: np.ndarray) -> np.ndarray:
    """These row numbers sorted by their groups, with -1 after each group up to a whole run."""
    rows = np.arange(len(rows)) if isinstance(rows, range) else rows
    group = groups[rows] + 1
    sizes = np.bincount(group)
    spare = -sizes % RUN
    order = np.argsort(group.astype(np.min_scalar_type(len(sizes))), kind="stable")
    return np.insert(rows[order], np.repeat(np.cumsum(sizes), spare), -1)


def _run_length(xp: Namespace, groups: Array, has_runs: bool) -> int:
    """A program may split a chunk into parts that are shorter than a run."""
    return min(RUN, len(groups)) if has_runs and xp is not np else 1


def offset(xp: Namespace, logits: Array, table: Array, groups: Array, has_runs: bool) -> Array:
    """The (slots, rows) logits plus each row's entries of the table."""
    run = _run_length(xp, groups, has_runs)
    if run == 1:
        return logits + _looked_up(xp, table, groups)
    each = _looked_up(xp, table, groups[::run])
    return (logits.reshape(*each.shape, run) + each[..., None]).reshape(logits.shape)


def _looked_up(xp: Namespace, table: Array, groups: Array) -> Array:
    """(slots, rows) from a (1 + G, slots) table, whose first row is for the group -1."""
    index = _flat_index(groups, table.shape[1])
    if xp is np:
        return table.take(index)
    return table.ravel().at[index].get(**_IN_BOUNDS)


def summed(xp: Namespace, weight: Array, groups: Array, n_groups: int, has_runs: bool) -> Any:
    """Such a table of sums of (slots, rows) weights, or in a program what `added` takes.

    A program's narrow table has spare columns at its end. With rows of whole vectors, an addition
    need not wait for the last one's store.
    """
    if (run := _run_length(xp, groups, has_runs)) > 1:
        weight, groups = weight.reshape(len(weight), -1, run).sum(2), groups[::run]
    if xp is not np:
        spare = -len(weight) % _VECTOR if len(weight) < 2 * _VECTOR else 0
        return _Scattered(groups + 1, jnp.pad(weight, ((0, spare), (0, 0))).T, 1 + n_groups)
    size = (1 + n_groups) * len(weight)
    sums = np.bincount(_flat_index(groups, len(weight)).ravel(), weight.ravel(), size)
    return sums.reshape(-1, len(weight))


def _flat_index(groups: Array, n_slots: int) -> Array:
    """(slots, rows). XLA fuses the gathering of single numbers, but not that of rows."""
    return (groups + 1) * n_slots + np.arange(n_slots, dtype=groups.dtype)[:, None]


def zeros_for(sums: Any) -> Any:
    """What a program's sums start from, given the shapes that one chunk returns."""

    def zeros(part: Any) -> jax.Array:
        if isinstance(part, _Scattered):
            return jnp.zeros((part.size, part.weight.shape[1]), part.weight.dtype)
        return jnp.zeros_like(part)

    return jax.tree.map(zeros, sums, is_leaf=lambda part: isinstance(part, _Scattered))


def added(total: jax.Array, part: jax.Array | _Scattered) -> jax.Array:
    """One of a program's sums, with one chunk more."""
    if isinstance(part, _Scattered):
        return total.at[part.groups].add(part.weight, **_IN_BOUNDS)
    return total + part
