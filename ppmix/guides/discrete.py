"""What the factors of levels and of counts share: a prior whose weight is learned for each column.

The weight says how alike the components are. Where it is high, a column costs a component next to
nothing, so columns that are unrelated to the clusters do not merge them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from ppmix.families.records import OwnStatistics
from ppmix.guides.abilities import Learns
from ppmix.guides.factor import Factor, Learned, Tilt

# The evidence is flat in the weight, so a ladder of values serves, and an ascent ends exactly.
_RUNG = 1.5


class LearnsWeight(Learns):
    """It learns one field, with an entry for each column, in the update itself."""

    #: The name of that field.
    weight_field: ClassVar[str]

    def claim(self, name: str, how: Learned) -> bool:
        return name == self.weight_field and how.low > 0 and how.high < np.inf

    def follow(self, how: Learned, value: np.ndarray, moved: Factor) -> None:
        """Its param feeds one field."""

    def learn(self) -> Self:
        """`posterior` does this, on the evidence. A step on q alone would crawl."""
        return self

    def has_joint_mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> bool:
        """A prior that narrows onto a point rises for ever."""
        return False

    def inherit(self, other: Factor) -> Self:
        return replace(self, **{name: getattr(other, name) for name in self.learned})

    def params(self) -> dict[str, np.ndarray]:
        return {
            how.site: (getattr(self, name) - how.intercept) / how.slope
            for name, how in self.learned.items()
        }

    @property
    def n_learned(self) -> int:
        return sum(np.size(getattr(self, name)) for name in self.learned)

    def best_weight(self, log_evidence: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """(C,) the nearest peaks of a function from (C,) weights to each one's evidence."""
        weight = getattr(self, self.weight_field)
        how = self.learned.get(self.weight_field)
        if how is None:
            return weight
        height, rung = log_evidence(weight), np.full(len(weight), _RUNG)
        may_turn = True
        while True:
            tried = np.clip(weight * rung, how.low, how.high)
            reached = log_evidence(tried)
            rises = reached > height + 1e-6  # so that rounding moves nothing
            if not (may_turn or rises.any()):
                return weight
            weight, height = np.where(rises, tried, weight), np.where(rises, reached, height)
            if may_turn:
                rung, may_turn = np.where(rises, rung, 1 / rung), False
