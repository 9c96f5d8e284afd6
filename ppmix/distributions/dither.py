"""Covariances of rounded values, with and without their dither.

A rounded column's log density is averaged over a uniform dither of one step h. That bounds the
probability of the recorded cell, so no component gains by shrinking onto one value. But it fits
the covariance C + h^2 / 12 to values whose own covariance is C.

Matrices are (..., b, b), and `xp` is numpy or jax.numpy.
"""

from types import ModuleType
from typing import Any

import numpy as np

#: The variance, in squared steps, below which a normal gives one cell a probability above 1.
CELL_VARIANCE = 1 / (2 * np.pi)


def undithering(xp: ModuleType, precision: Any, dither: Any, least: Any) -> Any:
    """A with A T^-1 A' = T^-1 - dither, though no direction is left below `least` x dither."""
    root = xp.linalg.cholesky(precision)
    share, axes = xp.linalg.eigh(root.mT @ dither @ root)
    kept = xp.minimum(xp.maximum(1 - share, least * share), 1)
    return xp.linalg.solve(root.mT, axes * xp.sqrt(kept)[..., None, :]) @ (root @ axes).mT


def narrowed(precision: np.ndarray, by: np.ndarray) -> np.ndarray:
    """The precision of A x, for x of this precision and A = `by`."""
    root = np.linalg.solve(by.mT, np.linalg.cholesky(precision))
    return root @ root.mT


def no_narrower(precision: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """The precision with its covariance raised to `floor`, in the directions where it is less."""
    root = np.linalg.cholesky(precision)
    share, axes = np.linalg.eigh(root.mT @ floor @ root)
    if share.max() <= 1:
        return precision
    root = root @ axes / np.sqrt(np.maximum(share, 1))[..., None, :]
    return root @ root.mT
