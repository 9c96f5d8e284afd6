"""One set of components on its way through the data pass."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ppmix._sweep import programs
from ppmix._sweep.assignment import Assign, soft_assign
from ppmix._sweep.bodies import IMPOSSIBLE, Body, Plan, Terms
from ppmix._sweep.slabs import Layout, Maker, Slab
from ppmix.families import Family
from ppmix.families.records import (
    AnyComponents,
    Array,
    Counts,
    Holes,
    OwnStatistics,
    Request,
    owners,
)

_T = TypeVar("_T")

# With larger matrices, spare slots would soon cost more than a program for each K.
_MOST_PADDED_COLUMNS = 64


@dataclass
class Job:
    """Turns components into the terms of a body, and its sums into statistics.

    A compiled program has slots for a few sizes of K, so that it is reused as K changes.
    """

    family: Family
    layout: Layout
    one_k: bool
    memo: dict[str, Any]  # the family's, from the last job on these rows
    at: AnyComponents
    body: Body
    assign: Assign = soft_assign
    parameter: Array = None
    predictive: bool = False
    n_groups: int = 0
    has_runs: bool = False  # of groups, among the complete rows
    prepared: dict[Holes, tuple[Plan, Terms]] = field(default_factory=dict)

    @property
    def k(self) -> int:
        return len(self.at.weight)

    @cached_property
    def n_slots(self) -> int:
        if self.one_k or not self.layout.compiled or self.family.block_size > _MOST_PADDED_COLUMNS:
            return self.k
        step = 4 if self.k <= 16 else 8 if self.k <= 32 else 16 if self.k <= 64 else 32
        return -(-self.k // step) * step

    def run(
        self, sources: Iterable[Slab | Maker], finish: Callable[[Slab, Any], _T], *, summed: bool
    ) -> Iterator[_T]:
        """What `finish` makes of each slab and the body's result for it, on the slab's thread."""

        def work(source: Slab | Maker) -> _T:
            slab = source if isinstance(source, Slab) else source()
            plan, terms = self.plan_for(slab.kind)
            return finish(slab, programs.run(plan, terms, slab, self.layout, summed=summed))

        return programs.map_on(self.layout, work, sources)

    def plan_for(self, holes: Holes) -> tuple[Plan, Terms]:
        return self.prepared.get(holes) or self._prepare(holes)

    def _prepare(self, holes: Holes) -> tuple[Plan, Terms]:
        at, k = self.at, self.k
        slots: np.ndarray | slice = slice(None)
        log_weight, parameter = at.log_weight, self.parameter
        if self.n_slots > k:
            # Spare slots copy the last component, and can take no row.
            slots = np.minimum(np.arange(self.n_slots), k - 1)
            log_weight = np.r_[log_weight, np.full(self.n_slots - k, IMPOSSIBLE)]
            if np.ndim(parameter):
                parameter = np.concatenate([parameter[slots], parameter[k:]])
        request = Request(slots, holes, self.layout.compiled, self.predictive, self.memo)
        kernel, own = self.family.prepare(at, request)
        noise = None if at.log_noise is None else self.family.noise
        owner = None if at.owner is None else owners(at.owner, self.n_slots + 1, 0)[:, None]
        terms = Terms(
            own, log_weight[:, None], noise, at.log_noise, parameter, owner, self._offsets()
        )
        has_runs = self.has_runs and holes is Holes.NONE
        plan = Plan(self.body, kernel, self.assign, self.n_groups, has_runs)
        # Of two threads that prepare at once, both must go on with the first one's terms.
        return self.prepared.setdefault(holes, (plan, terms))

    def _offsets(self) -> np.ndarray | None:
        """The table of `Terms.group_offset`. Some of a fit's components may come without noise."""
        offset = getattr(self.at, "group_offset", None)
        if offset is None:
            return None
        has_noise = self.at.log_noise is not None
        table = np.zeros((offset.shape[1] + 1, self.n_slots + has_noise))
        table[1:, : self.k] = offset[: self.k].T
        if has_noise and len(offset) > self.k:
            table[1:, -1] = offset[-1]
        return table

    def unpadded(self, values: Array) -> Array:
        """An array over the slots and the noise, without the spare slots."""
        if values is None or self.n_slots == self.k:
            return values
        if len(values) == self.n_slots:
            return values[: self.k]
        return np.concatenate([values[: self.k], values[self.n_slots :]])

    def statistics(self, holes: Holes, counts: Counts, sums: Any) -> OwnStatistics:
        plan, terms = self.prepared[holes]
        share = self.unpadded(counts.share)
        pooled = Counts(counts.count, share, float(counts.value), float(counts.total))
        stats = self.family.statistics(self.at, (plan.kernel, terms.own), pooled, sums)
        if counts.by_group is None or "group_share" not in stats._fields:
            return stats
        by_group = counts.by_group[1:, : self.n_slots + (self.at.log_noise is not None)]
        return stats._replace(group_share=self.unpadded(by_group.T))
