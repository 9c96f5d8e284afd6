"""Another model's score on the same rows, beside which a search may be left unfinished."""

from typing import NamedTuple

import numpy as np

from ppmix._search.settings import SETTINGS


class Rival(NamedTuple):
    """The default is none."""

    score: float = -np.inf
    is_favourite: bool = False  # so strong a one that moves are tried only from close behind it

    @property
    def near(self) -> float:
        """From this score on, a search goes to its end."""
        return self.score - 3 * SETTINGS.clear_loss

    def is_out_of_reach(self, scores: list[float]) -> bool:
        """Of a search with these best scores: at its start, and after each move."""
        if self.is_favourite:
            return scores[-1] < self.near
        # One move may gain little by chance, so the pace is that of two.
        return len(scores) > 2 and self.near - scores[-1] > SETTINGS.chase * (
            scores[-1] - scores[-3]
        )
