"""Join what each process passed to `fit` into the arguments of one fit to all the rows."""

from copy import deepcopy
from typing import Any, NamedTuple

import jax
import numpy as np

from ppmix.data.cells import is_missing
from ppmix.data.frames import check_index
from ppmix.data.processes import together
from ppmix.data.sources import Spread
from ppmix.data.table import Table, as_table, one_per_row


class _Coded(NamedTuple):
    """A vector in a form that can be sent: Python objects as codes into a list of them."""

    distinct: list[Any] | None  # None where the codes are the values
    codes: np.ndarray


def pooled(
    x: Any, labels: Any, sample_weight: Any, init: Any, seed: Any
) -> tuple[Table, Any, Any, Any, np.random.Generator]:
    """The cells stay where they are. What has one value for each row is copied to every process."""
    if not jax.distributed.is_initialized():
        raise ValueError("distributed=True needs a call of jax.distributed.initialize() first.")
    own: list[Table] = []
    rng = deepcopy(np.random.default_rng(seed))

    def describe() -> tuple[Any, ...]:
        own.append(table := as_table(x))
        n, d = table.values.shape
        is_partition = np.ndim(init) == 1 and (d > 1 or len(init) == n)
        vectors = {"labels": labels, "sample_weight": sample_weight}
        vectors["init"] = init if is_partition else None
        check_index({"x": x} | vectors)
        checked = {k: _sent(one_per_row(v, n, k)) for k, v in vectors.items() if v is not None}
        return n, list(table.names or range(d)), checked, rng.bit_generator.state

    lengths, columns, vectors, states = zip(*together(describe))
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
    whole = {name: _joined([_received(each[name]) for each in vectors]) for name in vectors[0]}
    table = own[0]._replace(values=Spread(own[0].values, list(lengths)))
    init = whole.get("init", init)
    rng.bit_generator.state = states[0]
    return table, whole.get("labels"), whole.get("sample_weight"), init, rng


def _sent(values: np.ndarray) -> _Coded:
    if values.dtype != object:
        return _Coded(None, values)
    number: dict[Any, int] = {}
    codes = [number.setdefault(None if is_missing(v) else v, len(number)) for v in values]
    return _Coded(list(number), np.array(codes))


def _received(sent: _Coded) -> np.ndarray:
    if sent.distinct is None:
        return sent.codes
    return np.fromiter(sent.distinct, object)[sent.codes]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    # NumPy would turn one process's numbers into text to match another's.
    mixed = len({part.dtype.kind for part in parts}) > 1
    return np.concatenate(parts, dtype=object if mixed else None)
