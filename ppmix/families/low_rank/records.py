"""K factor analysers as the data pass takes them.

A row of component k is x = A_k' (1, s) + e, with factors s ~ Normal(0, I) and independent errors
e_j ~ Normal(0, 1 / tau_j). The first row of A_k is the mean, and the others are the loadings W_k'.
"""

from typing import NamedTuple

import numpy as np

#: The names of `covariance=` for loadings of each component's own, and for those that all share.
OWN_FACTORS, TIED_FACTORS = FACTOR_STRUCTURES = ("factor", "tied_factor")


class Analysers(NamedTuple):
    """Expectations under a guide. A component of less than the largest rank R has rows of zeros."""

    weight: np.ndarray  # (K,) E weight
    log_weight: np.ndarray  # (K,) E ln weight
    coefficients: np.ndarray  # (K, 1 + R, d) E A
    doubt: np.ndarray  # (K, 1 + R, 1 + R) sum_j E tau_j (A_j - E A_j) (A_j - E A_j)'
    precision: np.ndarray  # (K, d) E tau
    log_gap: float  # sum_j E ln tau_j - ln E tau_j
    origin: np.ndarray  # (d,) from which the sums measure the rows, so that they keep their digits
    log_noise: float | None = None
    owner: np.ndarray | None = None  # (K,) as `AnyComponents` has it
    group_offset: np.ndarray | None = None  # (K, G) likewise

    @property
    def mean(self) -> np.ndarray:
        """(K, d)."""
        return self.coefficients[:, 0]

    @property
    def loadings(self) -> np.ndarray:
        """(K, R, d)."""
        return self.coefficients[:, 1:]

    def take(self, index: np.ndarray) -> "Analysers":
        return self._replace(
            weight=self.weight[index],
            log_weight=self.log_weight[index],
            coefficients=self.coefficients[index],
            doubt=self.doubt[index],
            precision=self.precision[index],
            owner=None if self.owner is None else self.owner[index],
            group_offset=None if self.group_offset is None else self.group_offset[index],
        )


def moved(coefficients: np.ndarray, step: np.ndarray) -> np.ndarray:
    """(K, 1 + R, d) coefficients with a (d,) step added to the means."""
    coefficients = coefficients.copy()
    coefficients[:, 0] += step
    return coefficients
