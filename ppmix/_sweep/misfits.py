"""The rows that the components explain worst, gathered slab by slab."""

import jax
import numpy as np

from ppmix._sweep.slabs import Slab

#: Some rows' -ln density, cells, weights and extras.
Misfits = tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]


def of_slab(slab: Slab, density: np.ndarray, n: int) -> Misfits:
    """Its n unlabelled rows of lowest ln `density`, in any order."""
    used = slab.n_chunks * slab.chunks.weight.shape[-1]
    weight = np.ravel(np.asarray(slab.chunks.weight))
    label = slab.chunks.label
    eligible = weight[:used] > 0
    if label is not None:
        eligible &= np.asarray(label).ravel()[:used] < 0
    rows = np.flatnonzero(eligible)
    if len(rows) > n:
        rows = rows[np.argpartition(density[rows], n)[:n]]
    x = np.asarray(slab.chunks.x).reshape(len(weight), -1)
    n_axes = slab.chunks.weight.ndim
    extras = {
        name: np.asarray(values).reshape(len(weight), *values.shape[n_axes:])[rows]
        for name, values in slab.chunks.extras.items()
    }
    return -density[rows], x[rows], weight[rows], extras


def worst(found: list[Misfits], n: int) -> Misfits:
    """The n worst of them all, worst first."""
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *found)
    order = np.argsort(-joined[0], kind="stable")[:n]
    return jax.tree.map(lambda values: values[order], joined)
