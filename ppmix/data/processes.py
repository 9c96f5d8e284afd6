"""Share small values between the processes that `jax.distributed` has joined."""

import json
from collections.abc import Callable
from io import BytesIO
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from ppmix._util import plain
from ppmix._util.isolation import jax_settings

_T = TypeVar("_T")
_SHORTEST_MESSAGE = 2**14


def together(work: Callable[[], _T]) -> list[_T]:
    """The result of `work` in each process. An error in one is raised in all, so none waits.

    A result is made of arrays, numbers, text, lists, dicts and tuples. A message can name no type
    but the named tuples in this process's own result.
    """
    records: dict[str, type] = {}
    try:
        message = _packed({"result": work()}, records)
    except Exception as error:
        text = f"In process {jax.process_index()}: {error}"
        _gathered(_packed({"error": text, "of_type": isinstance(error, TypeError)}, records))
        raise
    outcomes = [_unpacked(each, records) for each in _gathered(message)]
    if failure := next((outcome for outcome in outcomes if "error" in outcome), None):
        raise (TypeError if failure["of_type"] else ValueError)(failure["error"])
    return [outcome["result"] for outcome in outcomes]


def _packed(value: Any, records: dict[str, type]) -> bytes:
    """A line of JSON, then the arrays as .npy. The named tuples are added to `records`."""

    def name_of(kind: type) -> str | None:
        if not (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            return None
        records[kind.__name__] = kind
        return kind.__name__

    arrays: list[np.ndarray] = []
    try:
        form = plain.encode(value, arrays, name_of)
    except plain.NotPlainError as error:
        raise TypeError(
            f"Processes cannot exchange {error}. Give classes and columns names that are text, "
            "numbers, dates or tuples of those."
        ) from None
    message = BytesIO()
    message.write(json.dumps([form, len(arrays)]).encode() + b"\n")
    for array in arrays:
        np.save(message, array, allow_pickle=False)
    return message.getvalue()


def _unpacked(message: bytes, records: dict[str, type]) -> Any:
    stream = BytesIO(message)
    form, n_arrays = json.loads(stream.readline())
    arrays = [np.load(stream, allow_pickle=False) for _ in range(n_arrays)]
    return plain.decode(form, arrays.__getitem__, records)


def _gathered(message: bytes) -> list[bytes]:
    with jax_settings():
        longest = int(process_allgather(np.int32(len(message))).max())
        # Each length of message is a program to compile, so there are few.
        length = max(1 << longest.bit_length(), _SHORTEST_MESSAGE)
        messages = process_allgather(np.frombuffer(message.ljust(length), np.uint8))
    return [each.tobytes() for each in messages]


def is_global(x: Any) -> bool:
    """Whether x is a JAX array of which other processes hold parts that this one does not."""
    return isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated)


def own_rows(x: Any) -> Any:
    """This process's rows of a global array. Anything else is returned as it is."""
    if not is_global(x):
        return x
    if x.sharding.shard_shape(x.shape)[1:] != x.shape[1:]:
        raise ValueError("x is sharded over its columns; shard it over its rows alone.")
    shards = [shard for shard in x.addressable_shards if shard.replica_id == 0]
    shards.sort(key=lambda shard: shard.index[0].start)
    return np.concatenate([np.empty((0, *x.shape[1:]), x.dtype), *(s.data for s in shards)])
