"""Looking a row's group up in a table, and summing by group, at a cost that G does not enter."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csc_array

from ppmix.families.records import Array, Chunk, Namespace

_IN_BOUNDS = "promise_in_bounds"


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Scattered:
    """A compiled chunk's share of a (size, slots) table, which is added to it in place."""

    groups: jax.Array  # (rows,)
    weight: jax.Array  # (rows, slots)
    size: int = field(metadata={"static": True})


def looked_up(xp: Namespace, table: Array, groups: Array) -> Array:
    """(slots, rows) from a (G + 1, slots) table. The group -1 has its last row."""
    if xp is np:
        return table.take(groups, axis=0).T
    return table.at[groups].get(mode=_IN_BOUNDS).T


def summed(xp: Namespace, weight: Array, chunk: Chunk, n_groups: int) -> Any:
    """(G + 1, slots) sums of (slots, rows) weights, or in a program what `added` takes."""
    groups = chunk.extras["groups"]
    if xp is not np:
        return _Scattered(groups, weight.T, n_groups + 1)
    memo = {} if chunk.memo is None else chunk.memo
    if "members" not in memo:
        n = len(groups)
        entries = (np.ones(n), groups % (n_groups + 1), np.arange(n + 1))
        memo["members"] = csc_array(entries, shape=(n_groups + 1, n))
    return memo["members"] @ weight.T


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
        return total.at[part.groups].add(part.weight, mode=_IN_BOUNDS)
    return total + part
