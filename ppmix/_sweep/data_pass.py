"""The one data pass: the only code that sees N."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import chain
from operator import call
from typing import Any

import jax
import numpy as np

from ppmix._sweep import bodies, groups, misfits, programs, regions, slabs, whole
from ppmix._sweep.assignment import Assign, soft_assign
from ppmix._sweep.bodies import Body
from ppmix._sweep.job import Job
from ppmix._sweep.slabs import Layout, Maker, Slab
from ppmix._util.isolation import one_blas_thread
from ppmix.data.rows import Rows
from ppmix.data.sources import PIECE_CELLS, Distributed, Source, is_small
from ppmix.families import Family
from ppmix.families.abilities import Differentiates, Ellipsoids
from ppmix.families.records import (
    MOST_COMPILED_BLOCK,
    WIDE_BLOCK,
    AnyComponents,
    Holes,
    OwnStatistics,
)

#: Up to here, NumPy adds less to a usual fit than compiling the pass would.
MOST_EAGER_ROWS = 2**15
# A long search compiles after all, once it has lost about the time that its programs would take.
_MOST_EAGER_WORK = 3 * 10**8
_FEWEST_COMPILED_ROWS = 2048
# Sorting the rows into regions costs a few sweeps, so it waits for this many that it could shorten.
_SWEEPS_BEFORE_REGIONS = 12
# Regions are given up if they leave more than this share of the work.
_MOST_IN_REACH = 0.7


class DataPass:
    """Maps components to statistics, or to an output for each row.

    Args:
        layout: by default NumPy for few rows, or for wide ones on a CPU; otherwise JAX's devices.
        one_k: whether K will stay as it is, so that a program can be compiled for that K alone.
    """

    def __init__(
        self,
        rows: Rows,
        family: Family,
        layout: Layout | None = None,
        one_k: bool = False,
    ) -> None:
        few = len(rows) <= MOST_EAGER_ROWS
        is_indirect = rows.streamed or rows.columns is not None
        self.rows = rows.take(np.arange(len(rows))) if few and is_indirect else rows
        self.family = family
        self.one_k = one_k
        if layout is None and isinstance(family, Differentiates):
            layout = slabs.for_own_programs(len(rows))
        self.layout = layout or _layout(len(rows), family.block_size)
        self._memo: dict[str, Any] = {}
        may_compile = layout is None and few and len(rows) > _FEWEST_COMPILED_ROWS
        self._eager_work_left = _MOST_EAGER_WORK if may_compile else np.inf
        self._regions: regions.Regions | None = None
        self._sweeps_left = _SWEEPS_BEFORE_REGIONS if layout is None and not one_k else np.inf

    def __call__(
        self, components: AnyComponents, assign: Assign = soft_assign, parameter: Any = None
    ) -> OwnStatistics:
        """One sweep."""
        if assign is soft_assign and (by_region := self._by_region(components)):
            return reduce(_added, by_region)
        self._spend(len(components.weight))
        parts = self.rows.everywhere(lambda: self._local_statistics(components, assign, parameter))
        stats = reduce(_added, chain.from_iterable(parts))
        return stats if stats.at is components else stats._replace(at=components)

    def _by_region(self, at: Any) -> list[OwnStatistics]:
        """Each region's statistics, where those cost less than a sweep of all the rows."""
        n = regions.n_regions(len(self.rows), len(at.weight), self.family.block_size)
        if n < 3:
            return []
        self._sweeps_left -= 1
        if self._sweeps_left == 0 and self._may_have_regions:
            self._regions = self._sorted(at, n)
        if self._regions is None:
            return []
        parts = self._regions(at)
        if self._sweeps_left == 0 and self._regions.share > _MOST_IN_REACH:
            self._regions = None
        return parts

    @property
    def _may_have_regions(self) -> bool:
        rows = self.rows
        is_plain = rows.label is None and not rows.extras and not rows.streamed
        return is_plain and self._on_cpu and isinstance(self.family, Ellipsoids)

    def _sorted(self, at: Any, n: int) -> regions.Regions:
        nearest = self.each_row(at._replace(log_noise=None), bodies.most_probable)
        region = regions.grouped(at, n)[nearest]
        parts = [self.rows.take(np.flatnonzero(region == one)) for one in np.unique(region)]
        return regions.Regions(
            [DataPass(part, self.family, self.layout) for part in parts],
            np.array([len(part) for part in parts]),
            min(float(self.rows.weights.mean()), 1.0),
            partial(programs.map_on, self.layout),
        )

    def _spend(self, k: int) -> None:
        """Charge a sweep on NumPy to the budget, and compile once that has run out.

        A program gains nothing on the first few rows. NumPy is far slower at completing rows, so
        with missing cells each beyond those that are too few for their own programs costs more.
        """
        if self._eager_work_left == np.inf:
            return
        n = len(self.rows)
        work = (n - _FEWEST_COMPILED_ROWS) * slabs.pair_cost(self.family.block_size)
        if self.has_missing:
            work += max(n - slabs.CPU.eager_rows, 0) * self.rows.n_columns**2 / 4
        self._eager_work_left -= k * work
        if self._eager_work_left < 0:
            self.layout = _layout(MOST_EAGER_ROWS + 1, self.family.block_size)
            self._eager_work_left = np.inf
            vars(self).pop("_kept", None)

    def _local_statistics(
        self, at: AnyComponents, assign: Assign, parameter: Any
    ) -> list[OwnStatistics]:
        """Those of this process's complete rows, and of its others."""
        by_group = {"n_groups": self._n_groups, "has_runs": self._has_runs}
        job = self._job(at, bodies.statistics, assign, parameter, **by_group)
        if whole.suits(self.rows, job) and not self.has_missing:
            return [job.statistics(Holes.NONE, *whole.sums(job, self._whole))]
        sums: dict[tuple[Holes, bool], Any] = {}
        for slab, part in job.run(self._sources(), lambda *both: both, summed=True):
            key = slab.kind, slab.compiled
            sums[key] = _sum(sums[key], part) if key in sums else part
        return [job.statistics(kind, *part) for (kind, _), part in sums.items()]

    def each_row(
        self, components: AnyComponents, body: Body, predictive: bool = False
    ) -> np.ndarray:
        """A body's output for every row of this process, in order."""
        job = self._job(components, body, predictive=predictive)
        first = self.rows.x.first if isinstance(self.rows.x, Distributed) else 0
        n = len(self._local_x)
        result: dict[None, np.ndarray] = {}

        def store(slab: Slab, part: np.ndarray) -> None:
            if body in (bodies.log_joint, bodies.probabilities, bodies.distances):
                part = job.unpadded(part.T).T
            # The first thread to finish sets it.
            out = result.setdefault(None, np.empty((n, *part.shape[1:]), part.dtype))
            if isinstance(index := slab.index, slice):
                out[index.start - first : index.stop - first] = part[: index.stop - index.start]
            else:
                out[index[index >= 0] - first] = part[np.flatnonzero(index >= 0)]

        with one_blas_thread() if self.layout is slabs.WIDE else nullcontext():
            list(job.run(self._sources(once=True), store, summed=False))
        out = result[None]
        return np.minimum(out, job.k, out=out) if body is bodies.most_probable else out

    def least_likely(self, components: AnyComponents, n: int) -> tuple[Rows, np.ndarray]:
        """The n unlabelled rows of lowest density, worst first, and their -ln density."""
        found = self.rows.everywhere(lambda: self._local_least_likely(components, n))
        misfit, x, weight, extras = misfits.worst(found, n)
        return Rows(x, weight, extras=extras), misfit

    def _local_least_likely(self, components: AnyComponents, n: int) -> misfits.Misfits:
        job = self._job(components, bodies.log_density)
        found = job.run(self._sources(), partial(misfits.of_slab, n=n), summed=False)
        return reduce(lambda one, other: misfits.worst([one, other], n), found)

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator["DataPass"]:
        """An epoch of passes over `size` rows drawn by weight. Each stands for all the rows."""
        n = len(self.rows)
        total = self.rows.weights.sum()
        size = min(size, n)
        running = np.cumsum(self.rows.weights)
        n_batches = -(-n // size)
        # Taking rows costs a stream a whole reading, so many batches are taken at once.
        at_once = max(PIECE_CELLS // (size * self.rows.n_columns), 1)
        for done in range(0, n_batches, at_once):
            drawn = np.sort(rng.random((min(at_once, n_batches - done), size))).ravel()
            taken = self.rows.take(np.searchsorted(running, drawn * running[-1], side="right"))
            for index in np.arange(len(taken)).reshape(-1, size):
                rows = replace(taken.take(index), weight=np.full(size, total / size))
                yield DataPass(rows, self.family)

    @cached_property
    def has_missing(self) -> bool:
        batches = self.rows.batches()
        return any(self.rows.everywhere(lambda: any(np.isnan(b.x.min()) for b in batches)))

    @cached_property
    def labelled(self) -> np.ndarray:
        return self.rows.class_weights

    @cached_property
    def _n_groups(self) -> int:
        return int(self.rows.extras["groups"].max()) + 1 if "groups" in self.rows.extras else 0

    @property
    def _has_runs(self) -> bool:
        """Sorting pays for rows that are kept, unless padding the groups would add over a tenth."""
        in_a_batch = min(len(self.rows), PIECE_CELLS // self.rows.n_columns)
        are_large = 0 < 5 * groups.RUN * self._n_groups <= in_a_batch
        return are_large and self.layout.compiled and self._on_cpu and not self.rows.streamed

    @property
    def _on_cpu(self) -> bool:
        return all(device.platform == "cpu" for device in self.layout.devices)

    def _job(self, components: AnyComponents, *how: Any, **options: Any) -> Job:
        return Job(self.family, self.layout, self.one_k, self._memo, components, *how, **options)

    def _sources(self, once: bool = False) -> Iterable[Slab | Maker]:
        """Every slab, placed, or what makes it. Rows that are read `once` are not kept."""
        if once and self.layout.compiled and "_kept" not in vars(self):
            # An output for each row can be far wider than the row, so these slabs are smaller.
            # And one reading takes more rows to repay compiling.
            cells = self.layout.slab_cells // 4
            few = self.layout.eager_rows * 4
            return self._cut(self.layout._replace(slab_cells=cells, eager_rows=few))
        if once and len(self.rows) > MOST_EAGER_ROWS:
            return vars(self).get("_kept") or self._cut(self.layout)
        return self._kept or self._cut(self.layout)

    def _cut(self, layout: Layout, has_runs: bool = False) -> Iterator[Maker]:
        for batch in self.rows.batches():
            for make in slabs.cut(
                self.family.encoded(batch), layout, self.family.block_size, has_runs
            ):
                yield lambda make=make: programs.place(make(), layout)  # type: ignore[misc]

    @property
    def _local_x(self) -> np.ndarray | Source:
        return self.rows.x.local if isinstance(self.rows.x, Distributed) else self.rows.x

    @cached_property
    def _whole(self) -> whole.Placed:
        return whole.place(self.rows, self.layout.devices)

    @cached_property
    def _kept(self) -> list[Slab] | None:
        if Rows(self._local_x).streamed and not is_small(self._local_x):
            return None
        return list(programs.map_on(self.layout, call, self._cut(self.layout, self._has_runs)))


def _layout(n_rows: int, block_size: int) -> Layout:
    if n_rows <= MOST_EAGER_ROWS:
        wide = block_size >= WIDE_BLOCK and n_rows > slabs.WIDE_ROWS
        return slabs.WIDE if wide else slabs.EAGER
    layout = programs.compiled_layout()
    wide = block_size > MOST_COMPILED_BLOCK
    return slabs.WIDE if wide and all(d.platform == "cpu" for d in layout.devices) else layout


def _sum(one: Any, other: Any) -> Any:
    """Of two trees of tuples and dicts: `jax.tree.map`, less a cost that small fits would feel."""
    if isinstance(one, dict):
        return {name: values + other[name] for name, values in one.items()}
    if isinstance(one, tuple):
        return getattr(one, "_make", tuple)(map(_sum, one, other))
    return None if one is None else one + other


def _added(one: OwnStatistics, other: OwnStatistics) -> OwnStatistics:
    if one.at is not other.at and not _equal(one.at, other.at):
        raise ValueError(
            "The processes have reached different components. Each must call fit with the same "
            "arguments, on the same kind of machine and the same versions of the libraries."
        )
    return one._make((one.at, *_sum(one[1:], other[1:])))


def _equal(one: AnyComponents, other: AnyComponents) -> bool:
    return all(map(np.array_equal, jax.tree.leaves(one), jax.tree.leaves(other)))
