"""Posterior quantiles of each parameter, by which a saved fit has intervals without its rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

# Standard normal scores. Some thousands of draws say nothing of the tails beyond them.
_SCORES = np.linspace(-3.5, 3.5, 57)


class Marginals(NamedTuple):
    """Each table is (Q, ...): the quantiles of an array's entries at the Q `scores`."""

    scores: np.ndarray
    variables: dict[str, np.ndarray]  # by the fields of `Intervals`
    sites: dict[str, np.ndarray]
    method: str  # of the draws
    caution: str | None  # why they may be wrong

    @classmethod
    def of(
        cls,
        variables: dict[str, np.ndarray],
        sites: dict[str, np.ndarray],
        method: str,
        caution: str | None,
    ) -> "Marginals":
        """From draws along the first axes."""

        def tables(draws: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {name: np.quantile(v, ndtr(_SCORES), axis=0) for name, v in draws.items()}

        return cls(_SCORES, tables(variables), tables(sites), method, caution)

    def ends(self, tables: dict[str, np.ndarray], level: float) -> dict[str, np.ndarray]:
        """(..., 2) central intervals, interpolated on the scores."""
        wanted = ndtri([(1 - level) / 2, (1 + level) / 2])
        hats = np.array([np.interp(wanted, self.scores, one) for one in np.eye(len(self.scores))])
        return {name: np.tensordot(table, hats, (0, 0)) for name, table in tables.items()}
