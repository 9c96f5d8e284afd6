"""One model on the autodiff route, at every K."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from ppmix._reading.autodiff.factor import Climber
from ppmix._reading.autodiff.outline import Outline, outline, slots_with_axes
from ppmix._reading.autodiff.program import ModelProgram
from ppmix._reading.autodiff.space import Space
from ppmix._reading.spelling import OwnModel
from ppmix._reading.supports import base_constraint
from ppmix._reading.tracing import ModelFn, Run, is_likelihood
from ppmix.data.extras import Arrays
from ppmix.data.rows import Rows
from ppmix.distributions import unwrap
from ppmix.families.autodiff.family import Autodiff
from ppmix.guides import Guide

# A component this many nats narrower than the rows' closest spacing has collapsed.
_SPIKE = 7.0
# Rows may lie far closer to a regression line than to each other.
_SPIKE_ON_A_LINE = 20.0


class Programs:
    """A model's program at each K. It pickles without what it has compiled."""

    def __init__(self, model: ModelFn, x: np.ndarray, has_noise: bool, sample: Rows | None) -> None:
        self.model = model
        self.x = x
        self.has_noise = has_noise
        self.sample = sample
        self._outlines: dict[int, Outline] = {}
        self._programs: dict[int, ModelProgram] = {}

    def __call__(self, k: int) -> ModelProgram:
        if k not in self._programs:
            slots = slots_with_axes(self._outline, k, self.has_noise)
            program = ModelProgram(
                self.model, k, self._outline(k), slots, self.x.shape[1:], self.sample
            )
            self._programs.setdefault(k, program)
        return self._programs[k]

    def extras_for(self, x: np.ndarray | None, given: Arrays) -> Arrays:
        """With those that a user's model adds, such as the arrays that it closes over."""
        return self.model.extras_for(x, given) if isinstance(self.model, OwnModel) else given

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_outlines": {}, "_programs": {}}

    def _outline(self, k: int) -> Outline:
        if k not in self._outlines:
            self._outlines[k] = outline(self.model, self.x, k)
        return self._outlines[k]


class Route:
    """Makes the guide at any K: one `Climber` for all the sites.

    Args:
        run: of `model` on `x`.
        sample: of the rows to be fitted.
        reason: why no faster route serves.
    """

    def __init__(self, model: ModelFn, x: np.ndarray, run: Run, sample: Rows, reason: str) -> None:
        observed = unwrap(next(s["fn"] for s in run.messages.values() if is_likelihood(s)))
        likelihood = Autodiff.read(observed)
        assert likelihood is not None and isinstance(likelihood.family, Autodiff)
        family, k = likelihood.family, run.trace.n_components
        self.reason = reason
        self.programs = Programs(model, x, family.noise is not None, sample)
        self._spaces = {k: Space(self.programs(k), self.programs.has_noise, None)}
        self.family = replace(
            family,
            n_each=self._spaces[k].n_each,
            first_k=k,
            log_scale=np.array([_log_scale(column) for column in sample.x.T]),
            ceiling=_ceiling(sample.x, bool(family.predictors(sample).size)),
            is_circular=base_constraint(observed.support) is constraints.circular,
        ).with_programs(self.programs)

    def guide(self, k: int) -> Guide:
        space = self.space(k)
        slots = space.program.slots
        factor = Climber(
            roles=("weights", "components"),
            sites=tuple(slot.site for slot in slots if not slot.is_param),
            reason=self.reason,
            proper=space.program.outline.is_proper,
            layout=space.layout,
            space=partial(self.space, k),
            family=self.family,
        )
        return Guide((factor,), self.family)

    def space(self, k: int) -> Space:
        if k not in self._spaces:
            self._spaces[k] = Space(self.programs(k), self.programs.has_noise, self.family.n_each)
        return self._spaces[k]


def _ceiling(x: np.ndarray, has_predictors: bool) -> float:
    """Well above 1, and above one over the volume between the closest values of each column.

    A density may be infinite at the bounds 0 and 1, so those count among the values.
    """
    least = [np.diff(np.unique(np.r_[0, 1, column[~np.isnan(column)]])).min() for column in x.T]
    return float(-np.log(least).sum() + (_SPIKE_ON_A_LINE if has_predictors else _SPIKE))


def _log_scale(column: np.ndarray) -> float:
    """The least positive value, if logarithms make a column without negative ones less skewed."""
    column = column[~np.isnan(column)]
    if column.min(initial=0) < 0 or np.ptp(column) <= 1e-6 * column.max():
        return 0.0
    least = float(column[column > 0].min())
    return least if _skew(np.arcsinh(column / least)) < _skew(column) else 0.0


def _skew(values: np.ndarray) -> float:
    return float(abs(np.mean(((values - values.mean()) / values.std()) ** 3)))
