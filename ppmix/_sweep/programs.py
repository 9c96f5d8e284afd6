"""Run a kernel body over slabs: eagerly for few rows, compiled and on every core for many."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from os import getpid
from threading import current_thread
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ppmix._sweep import compiled_math, groups, slabs
from ppmix._sweep.bodies import Plan, Terms
from ppmix._sweep.slabs import N_CORES, Layout, Slab
from ppmix._util.forks import lost_jax
from ppmix._util.isolation import jax_settings
from ppmix.families.records import Array, Chunk

_In = TypeVar("_In")
_Out = TypeVar("_Out")

_AXIS = "chunks"
_WORKER = "ppmix-sweep"
_SHARDED = PartitionSpec(_AXIS)
_WHOLE = PartitionSpec()
_FEWEST_ROWS = 16
_MOST_SPILL = 32


def compiled_layout() -> Layout:
    """For all of this process's devices, or for the one that `jax.default_device` names.

    A process that has lost JAX to a fork runs on NumPy, in threads.
    """
    if lost_jax():
        return slabs.WIDE
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        devices = tuple(jax.local_devices(backend=chosen))
    else:
        devices = (chosen,)
    layout = slabs.CPU if devices[0].platform == "cpu" else slabs.ACCELERATOR
    return layout._replace(devices=devices, whole_cells=_whole_cells(devices[0]))


def _whole_cells(device: jax.Device) -> int:
    """The float64 numbers that fill a quarter of what JAX may use of a GPU's memory."""
    if device.platform != "gpu":
        return 0
    return (device.memory_stats() or {}).get("bytes_limit", 0) // 4 // 8


@cache
def _sharding(devices: tuple[jax.Device, ...]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), (_AXIS,)), _SHARDED)


def _chunk(chunks: Chunk, index: Array) -> Chunk:
    x, weight, label, holes = (None if part is None else part[index] for part in chunks[:4])
    extras = {name: values[index] for name, values in chunks.extras.items()}
    return Chunk(x, weight, label, holes, extras=extras)


def _parts(plan: Plan, terms: Terms, chunks: Chunk, scratch_cells: int) -> int:
    """Into how many parts to split each chunk, for its arrays to stay within `scratch_cells`."""
    _, length, d = chunks.x.shape
    n_holes = 0 if chunks.holes is None else chunks.holes.shape[-1]
    cells = plan.kernel.scratch(len(terms.log_weight), d, n_holes)
    parts = 1
    while (rows := length // parts) > 1:
        # A matrix product wants about as many rows as it has columns, even if they spill the cache.
        room = scratch_cells * (1 if rows > max(_FEWEST_ROWS, d) else _MOST_SPILL)
        if cells * rows <= room:
            break
        parts *= 2
    return parts


@partial(
    jax.jit,
    static_argnames=("plan", "layout", "summed"),
    compiler_options={
        # Every core has a slab of its own, so handing part of one step to another only delays it.
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        # XLA stops at 256 bits, even where the processor has more.
        "xla_cpu_prefer_vector_width": 512,
    },
)
def _program(
    plan: Plan, layout: Layout, summed: bool, terms: Terms, chunks: Chunk, n_chunks: int
) -> Any:
    """Each device loops over its share of the chunks. The host adds their sums, in order."""
    parts = _parts(plan, terms, chunks, layout.scratch_cells)

    def on_device(terms: Terms, chunks: Chunk, n_chunks: int) -> Any:
        share = len(chunks.x)
        n = jnp.clip(n_chunks - jax.lax.axis_index(_AXIS) * share, 0, share) * parts
        if parts > 1:
            chunks = jax.tree.map(lambda a: a.reshape(share * parts, -1, *a.shape[2:]), chunks)

        @jax.jit  # so that it is traced once
        def body(chunk: Chunk) -> Any:
            return plan.body(compiled_math, plan, terms, chunk)

        def add(i: jax.Array, sums: Any) -> Any:
            return jax.tree.map(groups.added, sums, body(_chunk(chunks, i)))

        def store(i: jax.Array, outputs: jax.Array) -> jax.Array:
            return outputs.at[i].set(body(_chunk(chunks, i)))

        one = jax.eval_shape(body, _chunk(chunks, 0))
        if summed:
            sums = jax.lax.fori_loop(0, n, add, groups.zeros_for(one))
            return jax.tree.map(lambda part: part[None], sums)
        return jax.lax.fori_loop(0, n, store, jnp.zeros((share * parts, *one.shape), one.dtype))

    return jax.shard_map(
        on_device,
        mesh=_sharding(layout.devices).mesh,
        in_specs=(_WHOLE, _SHARDED, _WHOLE),
        out_specs=_SHARDED,
        check_vma=False,
    )(terms, chunks, n_chunks)


def run(plan: Plan, terms: Terms, slab: Slab, layout: Layout, *, summed: bool) -> Any:
    """The body's sums over a placed slab, or else its output for each position in the slab."""
    if not slab.compiled:
        return plan.body(np, plan, terms, slab.chunks)
    with jax_settings():
        result = _program(plan, layout, summed, terms, slab.chunks, slab.n_chunks)
        if summed:
            return jax.tree.map(lambda each: np.asarray(each).sum(0), result)
        return np.asarray(result).reshape(-1, *result.shape[2:])


def place(slab: Slab, layout: Layout) -> Slab:
    """The slab sharded over the devices; for NumPy, as its one chunk, with room for a memo."""
    if not slab.compiled:
        memo: Any = None if layout is slabs.WIDE else {}
        return slab._replace(chunks=_chunk(slab.chunks, 0)._replace(memo=memo))
    with jax_settings():
        return slab._replace(chunks=jax.device_put(slab.chunks, _sharding(layout.devices)))


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Keyed by process, because threads do not survive a fork."""
    return ThreadPoolExecutor(N_CORES, thread_name_prefix=_WORKER)


def map_on(layout: Layout, work: Callable[[_In], _Out], items: Iterable[_In]) -> Iterator[_Out]:
    """`map`, on every core where the layout gains from it. A worker hands nothing on."""
    is_serial = not layout.threaded or current_thread().name.startswith(_WORKER)
    return map(work, items) if is_serial else _in_parallel(work, items)


def _in_parallel(work: Callable[[_In], _Out], items: Iterable[_In]) -> Iterator[_Out]:
    """`map` on host threads, since XLA keeps a loop of small products on one core.

    Few items are in flight, which bounds memory, and Ctrl-C drops those that have not begun.
    """
    waiting: deque[Future[_Out]] = deque()
    try:
        for item in items:
            waiting.append(_threads(getpid()).submit(work, item))
            if len(waiting) > 2 * N_CORES + 2:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
