"""What `fit.k_posterior()` returns."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class KPosterior(dict[int, float]):
    """`{K: probability}`, for consecutive K's.

    Attributes:
        method: "sampling", or "bound" where it rests on the scores in `fit.path`.
        standard_error: `{K: the Monte Carlo error of its probability}`; None under the bound.
        note: how it was found, and why it was not sampled if it was not.
    """

    def __init__(
        self,
        chances: Mapping[int, float],
        method: str,
        note: str,
        standard_error: Mapping[int, float] | None = None,
    ) -> None:
        super().__init__(chances)
        self.method = method
        self.note = note
        self.standard_error = None if standard_error is None else dict(standard_error)

    def __repr__(self) -> str:
        entries = [self._entry(k) for k, chance in self.items() if chance >= 0.0005]
        rest = ["..."] if len(entries) < len(self) else []
        return f"KPosterior({', '.join(entries + rest)})\n{self.note}"

    def _entry(self, k: int) -> str:
        error = "" if self.standard_error is None else f" +- {self.standard_error[k]:.3f}"
        return f"{k}: {self[k]:.3f}{error}"


class Estimate(NamedTuple):
    """What a sampler found for K = 1, 2, ..."""

    chances: np.ndarray
    standard_errors: np.ndarray
    note: str

    @classmethod
    def of(cls, runs: np.ndarray, note: str) -> "Estimate":
        """From the (runs, K's) estimates of independent runs."""
        return cls(runs.mean(0), runs.std(0, ddof=1) / np.sqrt(len(runs)), note)

    @property
    def error(self) -> float:
        """Half the sum of the standard errors: a little above the error in total variation."""
        return float(self.standard_errors.sum() / 2)


class CannotSampleError(Exception):
    """The message says why, as a clause that can follow "because"."""
