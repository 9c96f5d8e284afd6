"""The moves from one trial, each kind as a method that gives starts."""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np

from ppmix._search import births, level_moves, moves, new_lines
from ppmix._search.level_moves import LevelSketch
from ppmix._search.odd_groups import odd_groups
from ppmix._search.settings import SETTINGS
from ppmix._search.sketch import Edit, Sketch
from ppmix._search.sketches import sketch
from ppmix._search.soft import SoftSketch, soft_splits
from ppmix._search.starts import Start, Starts
from ppmix._search.trials import Bounds, Trial
from ppmix._sweep.data_pass import DataPass
from ppmix.families.abilities import Differentiates, Regresses


@dataclass
class Proposals:
    trial: Trial
    data: DataPass
    sample: DataPass  # on which moves are worked out
    starts: Starts
    bounds: Bounds

    @cached_property
    def sketch(self) -> Sketch:
        if (factor := level_moves.factor_of(self.trial.guide)) and not self.starts.n_classes:
            return LevelSketch(self.trial.stats, self.sample, self.starts, factor)
        make = SoftSketch if self._is_soft else sketch
        return make(self.trial.stats, self.sample, self.starts)

    @property
    def _is_soft(self) -> bool:
        return isinstance(self.starts.family, Differentiates)

    @property
    def _newcomers(self) -> ModuleType:
        """The module whose `births` and `clumps` suit the components."""
        family = self.starts.family
        if isinstance(family, Regresses) and family.n_slopes:
            return new_lines
        return level_moves if isinstance(self.sketch, LevelSketch) else births

    @cached_property
    def _shrinks(self) -> list[Edit]:
        if isinstance(self.sketch, LevelSketch):
            return level_moves.shrinks(self.sketch)
        return moves.shrinks(self.sketch, self.starts.n_classes)

    @cached_property
    def _splits(self) -> list[Edit]:
        if isinstance(self.sketch, LevelSketch):
            return level_moves.splits(self.sketch)
        return soft_splits(self.sketch) if self._is_soft else moves.splits(self.sketch)

    @property
    def n_clear_splits(self) -> int:
        return sum(edit.merit > 0 for edit in self._splits)

    @property
    def has_room(self) -> bool:
        return self.trial.k < self.bounds.most_tried

    def reassignments(self) -> list[Start]:
        """Only where a covariance has fewer rows behind it than entries."""
        guide = self.trial.guide
        size = guide.observation.block_size
        if size == 1 or size**2 < self.trial.stats.count.min() + guide.prior_rows:
            return []
        return self.sketch.reassigned(guide.prior_rows)

    def adoptions(self) -> list[Start]:
        return self.sketch.adopted() if self.starts.n_classes else []

    def births(self) -> list[Start]:
        return self._each(self._newcomers.births(self.sketch, self.data) if self.has_room else [])

    def clumps(self) -> list[Start]:
        return self._each(self._newcomers.clumps(self.sketch) if self.has_room else [])

    def relocations(self) -> list[Start]:
        """A shrink and a split at once, where a trial at another K would need other programs.

        Or neither: a fresh start from the same rows frees a parameter that is caught at a bound.
        """
        if not self._is_soft or self.trial.k <= max(self.starts.n_classes, 1):
            return []
        pairs = [
            (rank + other_rank, [shrink, split])
            for rank, shrink in enumerate(self._shrinks)
            for other_rank, split in enumerate(self._splits)
            if split.old[0] not in shrink.old
        ]
        pairs.sort(key=lambda pair: pair[0])
        chosen = [edits for _, edits in pairs[: SETTINGS.relocations]]
        return [self.sketch.edited(edits) for edits in [[], *chosen]]

    def odd_groups(self) -> list[Start]:
        if self.trial.guide.groups is None or not self.has_room:
            return []
        return odd_groups(self.trial.stats, self.data, self.starts)

    def splits(self, how_many: int, least_merit: float = -np.inf) -> list[Start]:
        """The components that look most like two, each cut alone."""
        edits = self._splits[:how_many] if self.has_room else []
        return self._each([edit for edit in edits if edit.merit > least_merit])

    def strides(self, least: int, most: int | None = None) -> list[Start]:
        """Several components cut at once: all that are clearly two, or the `least` likeliest."""
        room = self.bounds.most - self.trial.k
        room = room if most is None else min(room, most)
        if room <= 1 or (self._is_soft and least < SETTINGS.soft_stride):
            return []
        if self._is_soft:
            best_of_each = {edit.old: edit for edit in reversed(self._splits)}.values()
            chosen = sorted(best_of_each, key=lambda edit: -edit.merit)[: min(least, room)]
        else:
            chosen = self._splits[: min(max(self.n_clear_splits, least), room)]
        return [self.sketch.edited(chosen)] if len(chosen) > 1 else []

    def shrinks(self, how_many: int, most_loss: float = np.inf) -> list[Start]:
        """The merges and deletions that should lose the least likelihood, each alone."""
        edits = self._shrinks[:how_many] if self.trial.k > self.bounds.fewest else []
        return self._each([edit for edit in edits if -edit.merit <= most_loss])

    def joint_shrinks(self, most: int, harmless: float, fewest: int = 1) -> list[Start]:
        """The best shrink, with others that each lose less than `harmless`: `fewest` to `most`."""
        most = min(most, self.trial.k - self.bounds.fewest)
        chosen = moves.together(self._shrinks, most, harmless) if most >= fewest else []
        return [self.sketch.edited(chosen)] if len(chosen) >= fewest else []

    def _each(self, edits: list[Edit]) -> list[Start]:
        return [self.sketch.edited([edit]) for edit in edits]
