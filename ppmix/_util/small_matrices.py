"""Arithmetic across very many small matrices at once. `xp` is numpy or its like for JAX."""

from collections.abc import Callable
from itertools import combinations_with_replacement
from types import ModuleType
from typing import Any

import jax
import numpy as np

# Beyond this size, compiling an operation for each entry takes longer than it saves.
_MOST_UNROLLED = 6


def inverse(xp: ModuleType, matrices: Any) -> tuple[Any, Any]:
    """The inverses and log determinants of (..., b, b, n) positive definite matrices."""
    size = matrices.shape[-2]
    if size == 1:
        return 1 / matrices, xp.log(matrices[..., 0, 0, :])
    if size > _MOST_UNROLLED:
        leading = xp.moveaxis(matrices, (-3, -2), (0, 1))
        swept, log_det = sweep(xp, leading.reshape(size, size, -1), xp.arange(size), size)
        inverses = xp.moveaxis(-swept.reshape(leading.shape), (0, 1), (-3, -2))
        return inverses, log_det.reshape(leading.shape[2:])

    # The same sweeps, on one array for each entry of the upper triangle.
    upper = list(combinations_with_replacement(range(size), 2))
    entry = {(i, j): matrices[..., i, j, :] for i, j in upper}
    log_det = 0.0
    for pivot in range(size):
        column = [entry[min(i, pivot), max(i, pivot)] for i in range(size)]
        log_det = log_det + xp.log(column[pivot])
        edge = [(-1 if i == pivot else column[i]) / column[pivot] for i in range(size)]
        for i, j in upper:
            if pivot in (i, j):
                entry[i, j] = edge[j if i == pivot else i]
            else:
                entry[i, j] = entry[i, j] - column[i] * edge[j]
    entries = [entry[min(i, j), max(i, j)] for i in range(size) for j in range(size)]
    return -xp.stack(entries, axis=-2).reshape(matrices.shape), log_det


def sweep(xp: ModuleType, matrices: Any, pivots: Any, n: Any) -> tuple[Any, Any]:
    """Sweep (h, h, G) positive definite matrices on the first n pivots.

    That leaves minus the inverse in the pivots' block, whose log determinant is also returned, the
    Schur complement in the other block, and the regression coefficients between them. One LAPACK
    call for each tiny matrix would cost far more than this arithmetic across them all.
    """

    def pivot_column(matrices: Any, i: Any) -> tuple[Any, ...]:
        j = pivots[xp.minimum(i, n - 1)]
        column = matrices[j]
        edge = xp.where((xp.arange(len(matrices)) == j)[:, None], -1.0, column) / column[j]
        return j, column, edge

    # The next column travels with the state, which lets XLA vectorise the update, in place.
    def step(i: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        matrices, log_det, j, column, edge = state
        matrices = matrices - column[:, None] * edge
        if xp is np:
            matrices[j] = matrices[:, j] = edge
        else:
            matrices = matrices.at[j].set(edge).at[:, j].set(edge)
        return matrices, log_det + xp.log(column[j]), *pivot_column(matrices, i + 1)

    start = matrices, xp.zeros_like(matrices[0, 0]), *pivot_column(matrices, 0)
    return repeat(xp, n, step, start)[:2]


def repeat(xp: ModuleType, n: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if xp is not np:
        return jax.lax.fori_loop(0, n, step, state)
    for i in range(n):
        state = step(i, state)
    return state
