"""The moves from one trial, each kind as a method that gives starts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppmix._search import births, moves
from ppmix._search.odd_groups import odd_groups
from ppmix._search.sketch import Edit, Sketch
from ppmix._search.sketches import sketch
from ppmix._search.starts import Start, Starts
from ppmix._search.trials import Bounds, Trial
from ppmix._sweep.data_pass import DataPass


@dataclass
class Proposals:
    """For components that Gaussians resemble. `repertoires` has the others."""

    trial: Trial
    data: DataPass
    sample: DataPass  # on which moves are worked out
    starts: Starts
    bounds: Bounds

    @cached_property
    def sketch(self) -> Sketch:
        return sketch(self.trial.stats, self.sample, self.starts)

    @cached_property
    def _shrinks(self) -> list[Edit]:
        return moves.shrinks(self.sketch, self.starts.n_classes)

    @cached_property
    def _splits(self) -> list[Edit]:
        return moves.splits(self.sketch)

    def _births(self) -> list[Edit]:
        return births.births(self.sketch, self.data)

    def _clumps(self) -> list[Edit]:
        return births.clumps(self.sketch)

    def _stride(self, least: int) -> list[Edit]:
        """Splits of different components, best first."""
        return self._splits[: max(self.n_clear_splits, least)]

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
        return self._each(self._births() if self.has_room else [])

    def clumps(self) -> list[Start]:
        return self._each(self._clumps() if self.has_room else [])

    def relocations(self) -> list[Start]:
        """Moves that keep K, for a repertoire in which another K is costly."""
        return []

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
        chosen = self._stride(least)[:room] if room > 1 else []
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
