"""The one data pass: the only code that sees N."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import jax
import numpy as np

from ppmix import blocks
from ppmix.data.rows import Rows
from ppmix.data.sources import PIECE_CELLS, Spread
from ppmix.engine import geometry, kernel, programs, slabs
from ppmix.engine.kernel import Plan, Sums, Terms
from ppmix.engine.slabs import Slab
from ppmix.guides import Components, Observation, Statistics
from ppmix.objectives.base import Assign, soft_assign

# Up to here, a whole fit on NumPy takes less time than compiling the pass would.
MOST_EAGER_ROWS = 8192
# Streamed rows that take no more room than this (64 MB) are kept between sweeps.
_MOST_KEPT_CELLS = 2**23


class DataPass:
    """Maps components to statistics, or to an output for each row."""

    def __init__(self, rows: Rows, observation: Observation) -> None:
        few = len(rows) <= MOST_EAGER_ROWS
        self.rows = rows.take(np.arange(len(rows))) if few and rows.streamed else rows
        self.observation = observation
        self.layout = slabs.EAGER if few else slabs.COMPILED

    def __call__(
        self, components: Components, assign: Assign = soft_assign, parameter: Any = None
    ) -> Statistics:
        """One sweep."""
        parts = self.rows.everywhere(lambda: self._own_statistics(components, assign, parameter))
        stats = reduce(_added, [part for own in parts for part in own])._replace(at=components)
        if (steps := self.observation.resolution) is None:
            return stats
        rounding = blocks.from_diagonal(steps**2 / 12, self.observation.block_size)
        return stats._replace(second=stats.second + stats.pull[:, None, None, None] * rounding)

    def _own_statistics(self, at: Components, assign: Assign, parameter: Any) -> list[Statistics]:
        """Those of this process's complete rows, and of its others."""
        job = _Job(self, at, kernel.statistics, assign, parameter)
        sums: dict[bool, Sums] = {}
        for slab, part in job.run(self._kept or self._cut(), summed=True):
            kind = slab.chunks.holes is not None
            sums[kind] = jax.tree.map(np.add, sums[kind], part) if kind in sums else part
        return [job.statistics(kind, part) for kind, part in sums.items()]

    def each_row(
        self, components: Components, body: Callable[..., Any], independent_tails: bool = False
    ) -> np.ndarray:
        """A kernel body's output for every row of this process, in order."""
        job = _Job(self, components, body, independent_tails=independent_tails)
        result = None
        for slab, part in job.run(vars(self).get("_kept") or self._cut(), summed=False):
            if body in (kernel.log_joint, kernel.probabilities):
                part = job.unpadded(part.T).T
            if result is None:
                result = np.empty((len(self.rows), *part.shape[1:]), part.dtype)
            if isinstance(slab.index, slice):
                result[slab.index] = part[: slab.index.stop - slab.index.start]
            else:
                result[slab.index[slab.index >= 0]] = part[np.flatnonzero(slab.index >= 0)]
        assert result is not None
        return np.minimum(result, len(components.mean)) if body is kernel.most_probable else result

    def least_likely(self, components: Components, n: int) -> tuple[np.ndarray, ...]:
        """The n unlabelled rows of lowest density, worst first: cells, weights and -ln density."""
        return _worst(self.rows.everywhere(lambda: self._own_least_likely(components, n)), n)

    def _own_least_likely(self, components: Components, n: int) -> tuple[np.ndarray, ...]:
        job = _Job(self, components, kernel.log_density)
        found: tuple[np.ndarray, ...] = (np.empty((0, self.rows.n_columns)), *np.empty((2, 0)))
        for slab, density in job.run(self._kept or self._cut(), summed=False):
            x, weight, label, _ = jax.tree.map(np.asarray, slab.chunks)
            used = slab.n_chunks * weight.shape[1]
            eligible = weight.ravel()[:used] > 0
            if label is not None:
                eligible &= label.ravel()[:used] < 0
            rows = np.flatnonzero(eligible)
            if len(rows) > n:
                rows = rows[np.argpartition(density[rows], n)[:n]]
            here = x.reshape(-1, x.shape[-1])[rows], weight.ravel()[rows], -density[rows]
            found = _worst([found, here], n)
        return found

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator["DataPass"]:
        """An epoch of passes over `size` rows drawn by weight. Each stands for all the rows."""
        n, total = len(self.rows), self.rows.weights.sum()
        size = min(size, n)
        running, n_batches = np.cumsum(self.rows.weights), -(-n // size)
        # Taking rows costs a stream a whole reading, so many batches are taken at once.
        at_once = max(PIECE_CELLS // (size * self.rows.n_columns), 1)
        for done in range(0, n_batches, at_once):
            drawn = np.sort(rng.random((min(at_once, n_batches - done), size))).ravel()
            taken = self.rows.take(np.searchsorted(running, drawn * running[-1], side="right"))
            for index in np.arange(len(taken)).reshape(-1, size):
                rows = replace(taken.take(index), weight=np.full(size, total / size))
                yield DataPass(rows, self.observation)

    @cached_property
    def has_missing(self) -> bool:
        batches = self.rows.batches()
        return any(self.rows.everywhere(lambda: any(np.isnan(b.x.min()) for b in batches)))

    def _cut(self) -> Iterator[Slab]:
        for batch in self.rows.batches():
            yield from slabs.cut(batch, self.layout, self.observation.block_size)

    @cached_property
    def _kept(self) -> list[Slab] | None:
        if not self.layout.compiled:
            return list(self._cut())
        held = self.rows.x.own if isinstance(self.rows.x, Spread) else self.rows.x
        if Rows(held).streamed and len(held) * held.shape[1] > _MOST_KEPT_CELLS:
            return None
        return [programs.place(slab) for slab in self._cut()]


def _added(one: Statistics, other: Statistics) -> Statistics:
    if one.at is not other.at and not np.array_equal(one.at.mean, other.at.mean):
        raise ValueError(
            "The processes have reached different components. Each must call fit with the same "
            "arguments, on the same kind of machine and the same versions of the libraries."
        )
    return Statistics(one.at, *jax.tree.map(np.add, one[1:], other[1:]))


def _worst(found: list[tuple[np.ndarray, ...]], n: int) -> tuple[np.ndarray, ...]:
    x, weight, misfit = map(np.concatenate, zip(*found))
    worst = np.argsort(-misfit, kind="stable")[:n]
    return x[worst], weight[worst], misfit[worst]


class _Job:
    """One set of components on its way through the pass."""

    def __init__(
        self,
        data: DataPass,
        components: Components,
        body: Callable[..., Any],
        assign: Assign = soft_assign,
        parameter: Any = None,
        independent_tails: bool = False,
    ) -> None:
        self.components, self.observation = components, data.observation
        self.compiled = data.layout.compiled
        self.body, self.assign, self.parameter = body, assign, parameter
        self.independent_tails = independent_tails
        self.k = len(components.mean)
        self.n_slots = _n_slots(self.k) if self.compiled else self.k
        self.origin = components.weight @ components.mean / components.weight.sum()
        self.mean = components.mean - self.origin
        self.prepared: dict[bool, tuple[Plan, Terms]] = {}

    def run(self, source: Iterable[Slab], *, summed: bool) -> Iterator[tuple[Slab, Any]]:
        def work(task: tuple[Plan, Terms, Slab]) -> tuple[Slab, Any]:
            return task[2], programs.run(*task, compiled=self.compiled, summed=summed)

        tasks = ((*self._prepare(slab.chunks.holes is not None), slab) for slab in source)
        return programs.in_parallel(work, tasks) if self.compiled else map(work, tasks)

    def _prepare(self, incomplete: bool) -> tuple[Plan, Terms]:
        if incomplete in self.prepared:
            return self.prepared[incomplete]
        at, seen, d = self.components, self.observation, self.mean.shape[1]
        form = geometry.choose(self.mean, at.precision, incomplete)
        if self.independent_tails and not incomplete:
            form = geometry.Centred(1)
        cells = np.arange(d + 1) if incomplete else np.array([d])
        arrays = form.prepare(self.mean, at.precision)
        family = kernel.family(at, seen.excess(at), cells, self.independent_tails)
        parameter = self.parameter
        if self.n_slots > self.k:
            # Spare slots copy the last component, and can take no row.
            slot = np.minimum(np.arange(self.n_slots), self.k - 1)
            arrays, family = jax.tree.map(lambda values: values[slot], (arrays, family))
            family.constant[self.k :] = kernel.IMPOSSIBLE
            if np.ndim(parameter):
                parameter = np.concatenate([parameter[slot], parameter[self.k :]])
        noise = None if at.log_noise is None else seen.noise
        self.prepared[incomplete] = (
            Plan(self.body, form, self.assign, self.independent_tails),
            Terms(arrays, family, self.origin, noise, at.log_noise, parameter),
        )
        return self.prepared[incomplete]

    def unpadded(self, values: Any) -> Any:
        """An array over the slots and the noise, without the spare slots."""
        if values is None or self.n_slots == self.k:
            return values
        if len(values) == self.n_slots:
            return values[: self.k]
        return np.concatenate([values[: self.k], values[self.n_slots :]])

    def statistics(self, incomplete: bool, sums: Sums) -> Statistics:
        pull, first, second = self.prepared[incomplete][0].geometry.collect(sums.moments, self.mean)
        share = pull if sums.share is None else self.unpadded(sums.share)
        count = share if sums.count is None else sums.count
        return Statistics(
            at=self.components,
            count=count[: self.k],
            share=share,
            mass=share[: self.k],
            pull=pull,
            first=first,
            second=second,
            value=float(sums.value),
            total=float(sums.total),
            log_scale=self.unpadded(sums.log_scale),
            curvature=self.unpadded(sums.curvature),
        )


def _n_slots(k: int) -> int:
    """K rounded up to one of a few sizes, so that programs are reused as K changes."""
    step = 4 if k <= 24 else 8 if k <= 64 else 16
    return -(-k // step) * step
