"""One set of components on its way through the data pass."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from ppmix._sweep import kernel, programs
from ppmix._sweep.kernel import Plan, Sums, Terms
from ppmix._sweep.slabs import Kind, Layout, Maker, Slab
from ppmix.families.elliptical import geometry, incomplete
from ppmix.guides import Components, Observation, Statistics
from ppmix.objectives.base import Assign, soft_assign

_T = TypeVar("_T")

# With more columns, spare slots would soon cost more than a program for each K.
_MOST_PADDED_COLUMNS = 64


class Job:
    """Turns components into the terms of a kernel body, and its sums into statistics.

    `origin` is the last job's. It moves only when it must, since features are kept for it.
    """

    def __init__(
        self,
        observation: Observation,
        layout: Layout,
        one_k: bool,
        origin: np.ndarray | None,
        components: Components,
        body: Callable[..., Any],
        assign: Assign = soft_assign,
        parameter: Any = None,
        independent_tails: bool = False,
    ) -> None:
        self.components, self.observation, self.layout = components, observation, layout
        self.body, self.assign, self.parameter = body, assign, parameter
        self.independent_tails = independent_tails
        self.k = len(components.mean)
        d, size = components.mean.shape[1], components.precision.shape[-1]
        exact = one_k or not layout.compiled or size > _MOST_PADDED_COLUMNS
        self.n_slots = self.k if exact else _n_slots(self.k)
        near = origin is not None and self._measure_from(origin)
        if not near:
            near = self._measure_from(components.weight @ components.mean / components.weight.sum())
        self.complete = geometry.choose(self.k, d, size, near, layout.compiled)
        self.prepared: dict[Kind, tuple[Plan, Terms]] = {}

    def _measure_from(self, origin: np.ndarray) -> bool:
        """Take this origin, and return whether the components are near it."""
        self.origin, self.mean = origin, self.components.mean - origin
        return geometry.is_near(self.mean, self.components.precision)

    def run(
        self, sources: Iterable[Slab | Maker], finish: Callable[[Slab, Any], _T], *, summed: bool
    ) -> Iterator[_T]:
        """What `finish` makes of each slab and the body's result for it, on the slab's thread."""
        layout = self.layout

        def work(source: Slab | Maker) -> _T:
            slab = source if isinstance(source, Slab) else source()
            plan, terms = self.prepared.get(slab.kind) or self._prepare(slab.kind)
            return finish(slab, programs.run(plan, terms, slab, layout, summed=summed))

        return programs.map_on(layout, work, sources)

    def _form(self, kind: Kind) -> geometry.Geometry:
        size = self.complete.size
        if kind is Kind.COMPLETE:
            return geometry.Centred(1) if self.independent_tails else self.complete
        if kind is Kind.ONE_PATTERN:
            # A marginal precision is singular, and `Wide` needs a root.
            wide = isinstance(self.complete, geometry.Wide)
            return incomplete.OnePattern(size, geometry.Centred(size) if wide else self.complete)
        return incomplete.IncompleteDiagonal(1) if size == 1 else incomplete.ManyPatterns(size)

    def _prepare(self, kind: Kind) -> tuple[Plan, Terms]:
        at, seen, d = self.components, self.observation, self.mean.shape[1]
        cells = np.array([d]) if kind is Kind.COMPLETE else np.arange(d + 1)
        family = kernel.family(at, seen.excess(at), cells, self.independent_tails)
        form, mean, precision, parameter = self._form(kind), self.mean, at.precision, self.parameter
        if self.n_slots > self.k:
            # Spare slots copy the last component, and can take no row.
            slot = np.minimum(np.arange(self.n_slots), self.k - 1)
            mean, precision = mean[slot], precision[slot]
            family = kernel.Family(*(None if table is None else table[slot] for table in family))
            family.constant[self.k :] = kernel.IMPOSSIBLE
            if np.ndim(parameter):
                parameter = np.concatenate([parameter[slot], parameter[self.k :]])
        arrays = form.prepare(np, mean, precision)
        noise = None if at.log_noise is None else seen.noise
        self.prepared[kind] = (
            Plan(self.body, form, self.assign, self.independent_tails),
            Terms(arrays, family, self.origin, noise, at.log_noise, parameter),
        )
        return self.prepared[kind]

    def unpadded(self, values: Any) -> Any:
        """An array over the slots and the noise, without the spare slots."""
        if values is None or self.n_slots == self.k:
            return values
        if len(values) == self.n_slots:
            return values[: self.k]
        return np.concatenate([values[: self.k], values[self.n_slots :]])

    def statistics(self, kind: Kind, sums: Sums) -> Statistics:
        pull, first, second = self.prepared[kind][0].geometry.collect(sums.moments, self.mean)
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
