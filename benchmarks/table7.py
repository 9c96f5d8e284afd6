"""The data of Table 7 in Shi, Tu and Xu (2011), and the grid on which ppmix is measured."""

from typing import NamedTuple

import numpy as np
from scipy.stats import wishart


class Setting(NamedTuple):
    n: int = 300
    d: int = 5
    k: int = 3
    beta: float = 0.02  # the higher, the more the clusters overlap


GRID = [
    Setting(),
    *(Setting(n=n) for n in (100, 50, 30)),
    *(Setting(d=d) for d in (10, 20, 30)),
    *(Setting(k=k) for k in (8, 14, 20)),
    *(Setting(beta=beta) for beta in (0.2, 0.5, 1, 2)),
]


def draw(setting: Setting, seed: int) -> np.ndarray:
    """Equal weights, T_k ~ Wishart(50, I) and mean_k ~ Normal(0, (beta T_k)^-1)."""
    n, d, k, beta = setting
    rng = np.random.default_rng([seed, n, d, k, round(1000 * beta)])
    precisions = wishart(50, np.eye(d)).rvs(k, random_state=rng).reshape(k, d, d)
    roots = np.linalg.cholesky(np.linalg.inv(precisions))
    means = np.einsum("kij,kj->ki", roots, rng.standard_normal((k, d))) / np.sqrt(beta)
    z = rng.integers(k, size=n)
    return means[z] + np.einsum("nij,nj->ni", roots[z], rng.standard_normal((n, d)))
