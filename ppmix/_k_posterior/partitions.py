"""The prior over partitions of the rows, in a mixture of finite mixtures.

With K components and weights ~ Dirichlet(a_K, ..., a_K, b_K), where b_K is the noise's, a partition
of N rows into t clusters of n_c rows, and n_0 rows of noise, has (Miller and Harrison 2018)

    p(partition | K) = K! / (K - t)!  prod_c (a_K)^(n_c)  (b_K)^(n_0) / (K a_K + b_K)^(N)

where (a)^(n) = Gamma(a + n) / Gamma(a). The rows tell no more about K than their partition does.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln


class WeightPrior(NamedTuple):
    """Each field has an entry for K = 1, 2, ..."""

    concentration: np.ndarray  # a_K
    noise_concentration: np.ndarray | None  # b_K
    log_factor: np.ndarray  # of the model's factors that depend on K alone


class Partitions:
    """Tables of the formula above, for K = 1, 2, ... with the given ln p(K)."""

    def __init__(self, weights: WeightPrior, log_prior: np.ndarray, n_rows: int) -> None:
        self.most = len(log_prior)
        weights = WeightPrior._make(None if part is None else part[: self.most] for part in weights)
        self.weights = weights
        k = np.arange(1, self.most + 1)
        counts = np.arange(n_rows + 1)[:, None]
        total = k * weights.concentration
        self._by_count = _log_rising(weights.concentration, counts)
        self._by_noise = np.zeros_like(self._by_count)
        if weights.noise_concentration is not None:
            self._by_noise = _log_rising(weights.noise_concentration, counts)
            total = total + weights.noise_concentration
        t = np.arange(self.most + 2)[:, None]
        orders = np.where(t <= k, gammaln(k + 1) - gammaln(np.maximum(k - t, 0) + 1), -np.inf)
        self._by_clusters = log_prior + weights.log_factor + orders - _log_rising(total, n_rows)
        self._n_rows = n_rows

    def log_joint(self, counts: np.ndarray) -> np.ndarray:
        """(chains, most) ln p(K, partition), from (chains, slots) counts; 0 is an unused slot."""
        n_clusters = np.count_nonzero(counts, axis=1)
        by_noise = self._by_noise[self._n_rows - counts.sum(1)]
        return self._by_clusters[n_clusters] + self._by_count[counts].sum(1) + by_noise

    def log_prior(self, counts: np.ndarray) -> np.ndarray:
        """(chains,) ln p(partition)."""
        return np.logaddexp.reduce(self.log_joint(counts), axis=1)


def _log_rising(start: np.ndarray, n: np.ndarray | int) -> np.ndarray:
    return gammaln(start + n) - gammaln(start)
