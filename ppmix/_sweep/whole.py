"""A GPU's sweep as one call on all the rows, which stay on the device as (1 + d, N).

The program gathers the features, and takes one product, the softmax and the moments' product. It
has no loop, and does not transpose the rows: long (rows, d) chunks were up to 12 times slower on an
H100 than short ones. The shapes are those near which this layout was measured to be fast.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ppmix._sweep import compiled_math, groups
from ppmix._sweep.bodies import Plan, Terms
from ppmix._sweep.job import Job
from ppmix._util.isolation import jax_settings
from ppmix.data.rows import Rows
from ppmix.families.records import Array, Chunk, Holes, Kernel, Namespace

# Each N is a program of its own, which fewer rows would not repay.
FEWEST_ROWS = 10**6
_MOST_COLUMNS = 32
_MOST_SLOTS = 32

_AXIS = "rows"
_BY_ROWS = PartitionSpec(_AXIS)
_BY_COLUMNS = PartitionSpec(None, _AXIS)


@runtime_checkable
class ReadsColumns(Protocol):
    """A kernel that may work on (1 + d, N) columns, of which the first is all ones."""

    @property
    def suits_columns(self) -> bool: ...

    def on_columns(
        self, xp: Namespace, terms: Any, columns: Array
    ) -> tuple[Kernel, dict[str, Any]]:
        """The kernel for them, and a chunk's memo in which it finds them."""


class Placed(NamedTuple):
    """Rows on the devices. Each has an equal share, for which the last row repeats at weight 0."""

    columns: jax.Array  # (1 + d, N)
    weight: jax.Array | None  # None if all are 1
    label: jax.Array | None
    extras: dict[str, jax.Array]


def suits(rows: Rows, job: Job) -> bool:
    """Whether these rows, if they are complete, should be swept in one call."""
    room = job.layout.whole_cells
    if not room or len(rows) < FEWEST_ROWS:
        return False
    if rows.streamed or rows.columns is not None or rows.extras.keys() - {"groups"}:
        return False
    if rows.n_columns > _MOST_COLUMNS or job.n_slots > _MOST_SLOTS:
        return False
    plan, terms = job.plan_for(Holes.NONE)
    if not (isinstance(plan.kernel, ReadsColumns) and plan.kernel.suits_columns):
        return False
    kernel: Kernel = plan.kernel  # type: ignore[assignment]
    cells = len(rows) * kernel.scratch(job.n_slots, rows.n_columns, 0)
    return terms.noise is None and cells <= room


def place(rows: Rows, devices: tuple[jax.Device, ...]) -> Placed:
    """A JAX array is laid out where it lies. Other rows are copied from the host."""
    mesh = _mesh(devices)
    n_spare = -len(rows) % len(devices)

    def by_rows(values: np.ndarray) -> jax.Array:
        return jax.device_put(np.pad(values, (0, n_spare)), NamedSharding(mesh, _BY_ROWS))

    mirror = rows.mirror
    x = mirror.device if mirror and mirror.host is rows.x else np.asarray(rows.x, float)
    with jax_settings():
        return Placed(
            jax.device_put(_as_columns(x, n_spare), NamedSharding(mesh, _BY_COLUMNS)),
            None if rows.weight is None and not n_spare else by_rows(rows.weights),
            None if rows.label is None else by_rows(rows.label),
            {name: by_rows(values) for name, values in rows.extras.items()},
        )


def sums(job: Job, placed: Placed) -> Any:
    """The sums of the job's body. The host adds those of the devices, in order."""
    plan, terms = job.plan_for(Holes.NONE)
    with jax_settings():
        result = jax.device_get(program(plan, job.layout.devices, terms, placed))
    return jax.tree.map(lambda each: each.sum(0), result)


@partial(jax.jit, static_argnames=("plan", "devices"))
def program(plan: Plan, devices: tuple[jax.Device, ...], terms: Terms, placed: Placed) -> Any:
    def on_device(terms: Terms, placed: Placed) -> Any:
        columns = placed.columns
        kernel, memo = plan.kernel.on_columns(compiled_math, terms.own, columns)
        weight = jnp.ones(columns.shape[1]) if placed.weight is None else placed.weight
        chunk = Chunk(None, weight, placed.label, None, memo, placed.extras)
        as_placed = plan._replace(kernel=kernel, has_runs=False)
        found = plan.body(compiled_math, as_placed, terms, chunk)
        total = jax.tree.map(groups.added, groups.zeros_for(found), found)
        return jax.tree.map(lambda part: part[None], total)

    by_rows: Any = _BY_ROWS
    by_columns: Any = _BY_COLUMNS
    return jax.shard_map(
        on_device,
        mesh=_mesh(devices),
        in_specs=(PartitionSpec(), Placed(by_columns, by_rows, by_rows, by_rows)),
        out_specs=_BY_ROWS,
        check_vma=False,
    )(terms, placed)


@partial(jax.jit, static_argnames="n_spare")
def _as_columns(x: Array, n_spare: int) -> jax.Array:
    columns = jnp.pad(x.astype(float).T, ((1, 0), (0, 0)), constant_values=1)
    return jnp.pad(columns, ((0, 0), (0, n_spare)), mode="edge")


def _mesh(devices: tuple[jax.Device, ...]) -> Mesh:
    return Mesh(np.array(devices), (_AXIS,))
