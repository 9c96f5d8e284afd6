"""Share small values between the processes that `jax.distributed` has joined."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

_T = TypeVar("_T")
_SHORTEST_MESSAGE = 2**14


def together(work: Callable[[], _T]) -> list[_T]:
    """The result of `work` in each process. An error in one is raised in all, so none waits."""
    try:
        outcomes = _gathered((work(), None))
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        _gathered((None, kind(f"In process {jax.process_index()}: {error}")))
        raise
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def _gathered(value: Any) -> list[Any]:
    message = pickle.dumps(value)
    longest = int(process_allgather(np.int32(len(message))).max())
    # Each length of message is a program to compile, so there are few.
    length = max(1 << longest.bit_length(), _SHORTEST_MESSAGE)
    messages = process_allgather(np.frombuffer(message.ljust(length), np.uint8))
    return [pickle.loads(each) for each in messages]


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
