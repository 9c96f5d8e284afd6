"""The algebra of Wishart blocks with density |T|^((dof - b - 1) / 2) exp(-tr(scatter T) / 2).

A block of size 1 is Gamma(dof / 2, scatter / 2), so this serves every covariance structure.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, gammaln

from ppmix import blocks
from ppmix.guides.factor import Learned

LOG_2 = float(np.log(2))


def multi_digamma(dof: Any, size: int) -> Any:
    return digamma(np.subtract.outer(dof, np.arange(size)) / 2).sum(-1)


def log_normaliser(dof: Any, log_det_scatter: Any, size: int) -> Any:
    multi_gamma = gammaln(np.subtract.outer(dof, np.arange(size)) / 2).sum(-1)
    constant = size * (size - 1) / 4 * np.log(np.pi)
    return dof / 2 * (size * LOG_2 - log_det_scatter) + multi_gamma + constant


def entropy(dof: np.ndarray, expected_log_det: np.ndarray, size: int) -> np.ndarray:
    log_det_scatter = multi_digamma(dof, size) + size * LOG_2 - expected_log_det
    exponent = (dof - size - 1) * expected_log_det - dof * size
    return log_normaliser(dof, log_det_scatter, size) - exponent / 2


def learn(
    dof: Any,
    scatter: np.ndarray,
    learned: dict[str, Learned],
    precision: np.ndarray,
    log_det: float,
) -> tuple[Any, np.ndarray]:
    """The dof and scatter that best explain blocks with these averages of E T and E ln|T|."""
    size = scatter.shape[-1]
    if "scatter" in learned:
        is_full = len(learned["scatter"].shape) == 2
        floor = learned["scatter"].intercept
        if is_full:
            covariance = blocks.inverse(precision)
        else:
            covariance = blocks.from_diagonal(1 / blocks.diagonal(precision), size)
        joint = dof
        if "dof" in learned:
            # With the scatter at its optimum for each dof, the two move together.
            gap = log_det + blocks.log_det(covariance).mean()
            joint = _solve(
                lambda g: multi_digamma(g, size) - size * np.log(g / 2) - gap, learned, size
            )
        if _raised(joint * covariance, floor, is_full) is None:
            return joint, joint * covariance
        raised = _raised(dof * covariance, floor, is_full)
        scatter = dof * covariance if raised is None else raised
    if "dof" in learned:
        target = log_det + blocks.log_det(scatter).mean() - size * LOG_2
        dof = _solve(lambda g: multi_digamma(g, size) - target, learned, size)
    return dof, scatter


def _solve(increasing: Callable[[float], float], learned: dict[str, Learned], size: int) -> float:
    low, high = max(learned["dof"].low, size - 1 + 1e-6), min(learned["dof"].high, 1e8)
    if increasing(high) <= 0:
        return high
    return low if increasing(low) >= 0 else brentq(increasing, low, high, xtol=1e-10, rtol=1e-10)


def _raised(scatter: np.ndarray, floor: np.ndarray, is_full: bool) -> np.ndarray | None:
    """The best scatter that is no smaller than the floor; None if this one already is."""
    if not is_full:
        return np.maximum(scatter, floor) if (scatter < floor).any() else None
    if not (blocks.diagonal(floor) > 0).all():
        return None
    root = np.linalg.cholesky(floor)
    whiten = np.linalg.inv(root)
    values, vectors = np.linalg.eigh(whiten @ scatter @ whiten.mT)
    if values.min() >= 1:
        return None
    axes = root @ vectors
    return scatter + axes * np.maximum(1 - values, 0)[..., None, :] @ axes.mT
