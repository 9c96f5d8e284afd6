"""The moves that suit each kind of component, and the choice between them."""

from functools import cached_property

from ppmix._search import level_moves, new_lines
from ppmix._search.level_moves import LevelSketch
from ppmix._search.proposals import Proposals
from ppmix._search.settings import SETTINGS
from ppmix._search.sketch import Edit
from ppmix._search.sketches import moves_lines
from ppmix._search.soft import SoftSketch, soft_splits
from ppmix._search.starts import Start
from ppmix.families.abilities import Differentiates
from ppmix.guides import Guide


def repertoire(guide: Guide, n_classes: int) -> type[Proposals]:
    family = guide.observation
    if isinstance(family, Differentiates):
        return SoftProposals
    if moves_lines(family):
        return LineProposals
    return LevelProposals if level_moves.factor_of(guide) and not n_classes else Proposals


class LineProposals(Proposals):
    """For regressions."""

    def _births(self) -> list[Edit]:
        return new_lines.births(self.sketch, self.data)

    def _clumps(self) -> list[Edit]:
        return new_lines.clumps(self.sketch)


class LevelProposals(Proposals):
    """For latent classes."""

    @cached_property
    def sketch(self) -> LevelSketch:
        factor = level_moves.factor_of(self.trial.guide)
        assert factor is not None
        return LevelSketch(self.trial.stats, self.sample, self.starts, factor)

    @cached_property
    def _shrinks(self) -> list[Edit]:
        return level_moves.shrinks(self.sketch)

    @cached_property
    def _splits(self) -> list[Edit]:
        return level_moves.splits(self.sketch)

    def _births(self) -> list[Edit]:
        return level_moves.births(self.sketch, self.data)

    def _clumps(self) -> list[Edit]:
        return level_moves.clumps(self.sketch)


class SoftProposals(Proposals):
    """For the autodiff route, where each K has programs of its own."""

    @cached_property
    def sketch(self) -> SoftSketch:
        return SoftSketch(self.trial.stats, self.sample, self.starts)

    @cached_property
    def _splits(self) -> list[Edit]:
        return soft_splits(self.sketch)

    def _stride(self, least: int) -> list[Edit]:
        if least < SETTINGS.soft_stride:
            return []
        best_of_each = {edit.old: edit for edit in reversed(self._splits)}.values()
        return sorted(best_of_each, key=lambda edit: -edit.merit)[:least]

    def relocations(self) -> list[Start]:
        """A shrink and a split at once.

        Or neither: a fresh start from the same rows frees a parameter that is caught at a bound.
        """
        if self.trial.k <= max(self.starts.n_classes, 1):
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
