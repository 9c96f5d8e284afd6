"""Harmony learning by a constant step on random rows: the schedule of Shi, Tu and Xu (2011)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppmix._util.arguments import check_count, check_numbers
from ppmix.guides import Guide
from ppmix.objectives.base import State, Sweep
from ppmix.objectives.byy import BYY, advanced, harmony_assign

# The paper stops when this many epochs bring no gain.
_PATIENCE = 5


class _Walk(NamedTuple):
    """The end of the noisy steps so far, which may be worse than the best point."""

    guide: Guide
    rng: np.random.Generator
    record: float = -np.inf  # their best harmony, which noise may keep below that of the start
    idle: int = 0  # epochs since


@dataclass(frozen=True)
class MinibatchBYY(BYY):
    """BYY's own step, of a constant size, from the statistics of a few random rows.

    A sweep in `history` and `max_iter` is an epoch. The fit is the best point at the end of one.

    Args:
        batch_size: the rows behind each step, down to 1.
        step_size: the share of a full step that each takes. The default moves as far in an epoch
            as one full step would.
        seed: of the order of the rows.
    """

    name = "minibatch-byy"
    takes_groups = False
    batch_size: int = 32
    step_size: float | None = None
    seed: int = 0

    def step(self, state: State, sweep: Sweep) -> State:
        if state.memo is None:
            state = self.attempt(state, None, sweep)
            return state._replace(memo=_Walk(state.guide, np.random.default_rng(self.seed)))
        guide, rng, record, idle = state.memo
        size = self.step_size or min(self.batch_size / state.stats.total, 0.5)
        for batch in sweep.minibatches(self.batch_size, rng):
            stats = batch(guide.components(), harmony_assign)
            # A few rows cannot say how many a component holds, which is the scale of its step.
            guide = advanced(guide, stats._replace(count=stats.at.weight * stats.total), size)
        stats = sweep(guide.components(), harmony_assign)
        value = stats.value - guide.penalty()
        least = self.min_count(guide, state.n_components)
        walk = _Walk(guide, rng, max(value, record), 0 if value > record else idle + 1)
        if value > state.value or stats.count.min() <= least < state.stats.count.min():
            return State(guide, stats, value, walk)
        # The loop stops on the second repeat of a value.
        return state._replace(memo=walk, pending=walk.idle + 1 < _PATIENCE)

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)
        check_count("seed", self.seed, least=0)
        if self.step_size is not None:
            check_numbers("step_size", self.step_size, low=0)
            if np.ndim(self.step_size) or self.step_size > 1:
                raise ValueError(f"step_size must be one number up to 1, not {self.step_size!r}.")
