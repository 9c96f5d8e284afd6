"""The weights of known components in a new batch, under a fresh Dirichlet prior."""

import numpy as np
from scipy.special import betaincinv, digamma

#: Draws of the components, over which the estimate's variance is found to within a fifth.
N_PLAUSIBLE = 50


def estimate(likelihood: np.ndarray, concentration: float) -> np.ndarray:
    """(K,) variational posterior means, from the (N, K) likelihood of each row and component."""
    counts = np.ones(likelihood.shape[1])
    for _ in range(1000):
        before = counts
        prior = np.exp(digamma(concentration + counts))
        counts = prior * (1 / (likelihood @ prior) @ likelihood)
        if np.abs(counts - before).max() < 1e-7 * len(likelihood):
            break
    return (concentration + counts) / (concentration + counts).sum()


def variance(likelihood: np.ndarray, concentration: float, weights: np.ndarray) -> np.ndarray:
    """(K,) of the weights w, with the assignments summed out.

    With responsibilities r, the information about dw / w is sum_n r_n r_n' + concentration I. Its
    inverse is conditioned on the weights' summing to 1.
    """
    responsibility = likelihood * weights / (likelihood @ weights)[:, None]
    information = responsibility.T @ responsibility + concentration * np.eye(len(weights))
    covariance = np.linalg.inv(information) * np.outer(weights, weights)
    with_total = covariance.sum(1)
    return covariance.diagonal() - with_total**2 / with_total.sum()


def intervals(mean: np.ndarray, variance: np.ndarray, level: float) -> np.ndarray:
    """(K, 2) central ones, of the Betas with these moments."""
    if len(mean) == 1:
        return np.ones((1, 2))
    total = np.maximum(mean * (1 - mean) / variance - 1, 1)
    ends = np.array([1 - level, 1 + level]) / 2
    return betaincinv((total * mean)[:, None], (total * (1 - mean))[:, None], ends)
