"""Run a kernel body over slabs: eagerly for few rows, compiled and on every core for many."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from os import getpid
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ppmix.engine.kernel import Chunk, Plan, Terms
from ppmix.engine.slabs import N_CORES, Slab

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def _chunk(chunks: Chunk, index: Any) -> Chunk:
    return Chunk(*(None if part is None else part[index] for part in chunks))


@partial(jax.jit, static_argnames="plan")
def _sum_chunks(plan: Plan, terms: Terms, chunks: Chunk, n_chunks: Any) -> Any:
    def body(index: Any) -> Any:
        return plan.body(jnp, plan, terms, _chunk(chunks, index))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(body, 0))
    return jax.lax.fori_loop(
        0, n_chunks, lambda i, sums: jax.tree.map(jnp.add, sums, body(i)), zeros
    )


@partial(jax.jit, static_argnames="plan")
def _map_chunks(plan: Plan, terms: Terms, chunks: Chunk, n_chunks: Any) -> Any:
    def body(index: Any) -> Any:
        return plan.body(jnp, plan, terms, _chunk(chunks, index))

    one = jax.eval_shape(body, 0)
    empty = jnp.zeros((len(chunks.x), *one.shape), one.dtype)
    return jax.lax.fori_loop(0, n_chunks, lambda i, out: out.at[i].set(body(i)), empty)


def run(plan: Plan, terms: Terms, slab: Slab, *, compiled: bool, summed: bool) -> Any:
    """The body's sums over a slab, or else its output for each position in the slab."""
    if not compiled:
        return plan.body(np, plan, terms, _chunk(slab.chunks, 0))
    with jax.enable_x64(True):
        result = (_sum_chunks if summed else _map_chunks)(plan, terms, slab.chunks, slab.n_chunks)
        result = jax.tree.map(np.asarray, result)
    return result if summed else result.reshape(-1, *result.shape[2:])


def place(slab: Slab) -> Slab:
    """The slab on the device, for rows that many sweeps will read."""
    with jax.enable_x64(True):
        return slab._replace(chunks=jax.device_put(slab.chunks))


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(N_CORES, thread_name_prefix="ppmix")


def in_parallel(work: Callable[[_In], _Out], items: Iterable[_In]) -> Iterator[_Out]:
    """`map` on host threads, since XLA keeps a loop of small products on one core.

    Few items are in flight, which bounds memory and lets Ctrl-C through.
    """
    waiting: deque[Future[_Out]] = deque()
    for item in items:
        waiting.append(_threads(getpid()).submit(work, item))
        if len(waiting) > 4 * N_CORES:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()
