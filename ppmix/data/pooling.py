"""Join what each process passed to `fit` into the arguments of one fit to all the rows."""

from typing import Any

import jax
import numpy as np

from ppmix.data.frames import check_index
from ppmix.data.processes import together
from ppmix.data.sources import Spread
from ppmix.data.table import Table, as_table, one_per_row


def pooled(
    x: Any, labels: Any, sample_weight: Any, init: Any, seed: Any
) -> tuple[Table, Any, Any, Any, np.random.Generator]:
    """The cells stay where they are. What has one value for each row is copied to every process."""
    if not jax.distributed.is_initialized():
        raise ValueError("distributed=True needs a call of jax.distributed.initialize() first.")
    own: list[Table] = []

    def describe() -> tuple[Any, ...]:
        own.append(table := as_table(x))
        n, d = table.values.shape
        is_partition = np.ndim(init) == 1 and (d > 1 or len(init) == n)
        vectors = {"labels": labels, "sample_weight": sample_weight}
        vectors["init"] = init if is_partition else None
        check_index({"x": x} | vectors)
        checked = {k: one_per_row(v, n, k) for k, v in vectors.items() if v is not None}
        return n, list(table.names or range(d)), checked, np.random.default_rng(seed)

    lengths, columns, vectors, generators = zip(*together(describe))
    for process in range(1, jax.process_count()):
        if columns[process] != columns[0]:
            raise ValueError(
                f"The columns of process {process} are {columns[process]}, but process 0 has "
                f"{columns[0]}."
            )
        for name in vectors[process].keys() ^ vectors[0].keys():
            raise ValueError(
                f"Only one of processes 0 and {process} gives {name}; all or none must."
            )
    whole = {name: _joined([each[name] for each in vectors]) for name in vectors[0]}
    table = own[0]._replace(values=Spread(own[0].values, list(lengths)))
    init = whole.get("init", init)
    return table, whole.get("labels"), whole.get("sample_weight"), init, generators[0]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    # NumPy would turn one process's numbers into text to match another's.
    mixed = len({part.dtype.kind for part in parts}) > 1
    return np.concatenate(parts, dtype=object if mixed else None)
