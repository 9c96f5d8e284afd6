"""Join what each process passed to `fit` into the arguments of one fit to all the rows."""

from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppmix.data.extras import Arrays, Extras
from ppmix.data.frames import check_index
from ppmix.data.levels import Seen
from ppmix.data.processes import together
from ppmix.data.sources import Distributed
from ppmix.data.table import Survey, Table, as_labels, one_per_row, surveyed, with_codes


def pooled(
    x: Any, labels: Any, sample_weight: Any, init: Any, seed: Any
) -> tuple[Table, Any, Any, Any, np.random.Generator]:
    """The cells stay where they are. What has one value for each row is copied to every process."""
    if not jax.distributed.is_initialized():
        raise ValueError("distributed=True needs a call of jax.distributed.initialize() first.")
    table = Table(None, None, False)  # read in `describe`, so that every process hears of an error
    rng = deepcopy(np.random.default_rng(seed))

    def describe() -> tuple[Any, ...]:
        nonlocal table
        table, seen = surveyed(x)
        n, d = table.values.shape
        is_partition = np.ndim(init) == 1 and (d > 1 or len(init) == n)
        vectors = {"labels": labels, "sample_weight": sample_weight}
        vectors["init"] = init if is_partition else None
        check_index({"x": x} | vectors)
        checked = {k: _sent(one_per_row(v, n, k), k) for k, v in vectors.items() if v is not None}
        sight = {j: tuple(each) for j, each in seen.items()}
        return n, list(table.names or range(d)), checked, rng.bit_generator.state, sight

    lengths, columns, vectors, states, sent = zip(*together(describe))
    for process in range(1, jax.process_count()):
        if columns[process] != columns[0]:
            raise ValueError(
                f"The columns of process {process} are {columns[process]}, but process 0 has "
                f"{columns[0]}."
            )
        if unshared := vectors[process].keys() ^ vectors[0].keys():
            raise ValueError(
                f"Only one of processes 0 and {process} gives {min(unshared)}; all or none must."
            )
    whole = {name: _joined([_received(*each[name]) for each in vectors]) for name in vectors[0]}
    if any(sent):
        table = _with_shared_codes(x, table, sent, lengths)
    table = table._replace(values=Distributed(table.values, list(lengths)))
    init = whole.get("init", init)
    rng.bit_generator.state = states[0]
    return table, whole.get("labels"), whole.get("sample_weight"), init, rng


def _with_shared_codes(
    x: Any, table: Table, sights: Sequence[Mapping[int, tuple[Any, ...]]], lengths: Sequence[int]
) -> Table:
    """This process's rows, coded by the levels that any process has seen."""
    seen: dict[int, Seen] = {}
    for process, sight in enumerate(sights):
        for j, own in sight.items():
            found = Seen(*own).shifted(sum(lengths[:process]))
            seen[j] = seen[j].joined(found) if j in seen else found

    def code() -> None:
        nonlocal table
        table = with_codes(x, Survey(table, seen))

    together(code)
    return table


def pooled_extras(x: Any, table: Table, given: Mapping[str, Any]) -> tuple[Extras, Arrays]:
    """`Extras.fitted` for the rows of every process. Each process gets all of them."""
    record = Extras()

    def describe() -> tuple[Any, ...]:
        nonlocal record
        record, arrays = Extras.fitted(x, table._replace(values=table.values.local), given)
        return (record.shapes, record.design and tuple(record.design)), record.groups, arrays

    forms, groups, arrays = zip(*together(describe))
    if unlike := [process for process, form in enumerate(forms) if form != forms[0]]:
        raise ValueError(
            f"Processes 0 and {unlike[0]} differ in their covariates, errors or groups: all must "
            "give the same ones, with the same columns and levels."
        )
    if "groups" in record.names:
        every = [name for names in groups for name in names]
        names, codes = as_labels(every, len(every), "groups")
        record = replace(record, groups=tuple(names))
        for each, recoded in zip(arrays, np.split(codes, np.cumsum([*map(len, groups)])[:-1])):
            each["groups"] = recoded[each["groups"]]
    return record, {name: np.concatenate([each[name] for each in arrays]) for name in record.names}


def _sent(values: np.ndarray, what: str) -> tuple[list[Hashable] | None, np.ndarray]:
    """Python objects cannot be sent as an array, so they go as codes into a list of them."""
    return as_labels(values, len(values), what) if values.dtype == object else (None, values)


def _received(distinct: list[Hashable] | None, codes: np.ndarray) -> np.ndarray:
    return codes if distinct is None else np.fromiter([*distinct, None], object)[codes]


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    # NumPy would turn one process's numbers into text to match another's.
    mixed = len({part.dtype.kind for part in parts}) > 1
    return np.concatenate(parts, dtype=object if mixed else None)
