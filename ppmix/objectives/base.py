"""The protocol of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from ppmix._sweep.assignment import Assign as Assign
from ppmix._sweep.assignment import soft_assign as soft_assign
from ppmix.families.records import OwnComponents, OwnStatistics
from ppmix.guides import Guide


class Sweep(Protocol):
    """The data pass. `parameter` is a number, or has one row for each weight."""

    def __call__(
        self, components: OwnComponents, assign: Assign = soft_assign, parameter: Any = None
    ) -> OwnStatistics: ...

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator["Sweep"]:
        """An epoch of passes over `size` random rows, each scaled to stand for all the rows."""

    @property
    def has_missing(self) -> bool:
        """Whether any cell is missing."""

    @property
    def labelled(self) -> np.ndarray:
        """The weight of each class's labelled rows."""


class State(NamedTuple):
    """A point of the ascent. After a start or a move, only `stats` is fitted to the rows."""

    guide: Guide
    stats: OwnStatistics
    value: float = -np.inf  # the objective; -inf after a start or a move
    memo: Any = None  # the objective's own; None after a start or a move
    pending: bool = False  # the step was rejected or is part of a schedule, so do not stop on it

    @property
    def n_components(self) -> int:
        return len(self.stats.count)


class Objective(ABC):
    """Subclass this and write `step`. The loop, the pruning and the search over K are ppmix's.

    Example:
        class EM(Objective):
            def step(self, state, sweep):
                return ascend(state, state.guide.mode(state.stats), sweep)
    """

    #: Whether `step` is a map of the statistics that never loses, so the loop may extrapolate it.
    extrapolates: ClassVar[bool] = False
    #: The protocols of `ppmix.families.abilities` that a family must have for it.
    needs: ClassVar[tuple[type, ...]] = ()
    #: False if it sets the weights by a rule of its own, which knows nothing of `groups=`.
    takes_groups: ClassVar[bool] = True

    @abstractmethod
    def step(self, state: State, sweep: Sweep) -> State:
        """Update the guide from `state.stats`, and sweep the rows with it."""

    def min_count(self, guide: Guide, k: int) -> float:
        """A component with no more rows than this is dropped."""
        return guide.min_count

    def score(self, state: State, sweep: Sweep, n_classes: int) -> float:
        """What the search over K maximises. The first `n_classes` components are labelled."""
        return bic(state, sweep(state.stats.at).value)

    def elbo(self, state: State) -> float | None:
        """The lower bound on the evidence, if the objective has one."""
        return None

    def log_evidence(self, state: State, n_classes: int) -> float | None:
        """The estimate of the evidence that different models can be ranked by, if there is one."""
        return None

    def notes(self, state: State) -> list[str]:
        """What the user should know about a finished fit."""
        return []

    @property
    def name(self) -> str:
        return type(self).__name__.lower()


def ascend(
    state: State, guide: Guide, sweep: Sweep, extra: Callable[[Guide], float] | None = None
) -> State:
    """Sweep with an updated guide, or with its bolder form unless that loses.

    The value is the sum of the row values, less the guide's penalty, plus `extra(guide)`.
    """

    def evaluate(guide: Guide) -> State:
        stats = sweep(guide.components())
        return State(guide, stats, stats.value - guide.penalty() + (extra(guide) if extra else 0))

    if (bolder := guide.leap(state.stats)) is not None:
        trial = evaluate(bolder)
        if trial.value >= state.value:
            return trial
    return evaluate(guide)


def gave_up(state: State, guide: Guide) -> bool:
    """Whether the updated guide has given up a learned number, and so climbs another objective."""
    return guide.n_learned < state.guide.n_learned


def bic(state: State, log_likelihood: float) -> float:
    """The score of a fit that has none of its own across K, in nats.

    It is ln likelihood - (free parameters) / 2 ln N. A parameter counts in the share that the rows,
    not the prior, decide: one that a learned prior ties to others must not pay in full.
    """
    guide, stats = state.guide, state.stats
    n_weights = len(stats.share) - 1
    if guide.groups is not None:
        # The groups' weights are integrated out, so their price is known.
        log_likelihood -= guide.groups.penalty()
        n_weights = 0
    n_parameters: float = guide.n_parameters(state.n_components) + n_weights + guide.n_learned
    n_parameters -= guide.observation.n_shrunk(stats.count, guide.prior_rows)
    return float(log_likelihood - n_parameters * half_log_rows(state))


def half_log_rows(state: State) -> float:
    """(1/2) ln N: the price of one fitted number."""
    return float(np.log(max(state.stats.total, 1.0))) / 2
