"""The algebra of Wishart blocks with density |T|^((dof - b - 1) / 2) exp(-tr(scatter T) / 2).

A block of size 1 is Gamma(dof / 2, scatter / 2), so this serves every covariance structure.
"""

from collections.abc import Callable
from functools import cache
from math import log, pi

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, gammaln

from ppmix._util import blocks
from ppmix.families.records import Array
from ppmix.guides.factor import Learned

LOG_2 = log(2)
LOG_2PI = log(2 * pi)
_LOG_PI = log(pi)
# The factors by which a leap may change the dof.
_STRIDES = np.exp(np.r_[0, np.outer([-1, 1], 1.4 / 2 ** np.arange(8)).ravel()])


@cache
def _halves(size: int) -> np.ndarray:
    return np.arange(size) / 2


def multi_digamma(dof: Array, size: int) -> Array:
    """psi_b(dof / 2) = sum_j psi((dof - j) / 2), for j from 0 to b - 1."""
    return np.add.reduce(digamma(np.subtract.outer(dof / 2, _halves(size))), -1)


def log_normaliser(dof: Array, log_det_scatter: Array, size: int) -> Array:
    """dof / 2 (b ln 2 - ln|scatter|) + ln Gamma_b(dof / 2)."""
    multi_gamma = np.add.reduce(gammaln(np.subtract.outer(dof / 2, _halves(size))), -1)
    return (
        dof / 2 * (size * LOG_2 - log_det_scatter) + multi_gamma + size * (size - 1) / 4 * _LOG_PI
    )


def entropy(dof: np.ndarray, expected_log_det: np.ndarray, size: int) -> float:
    """Of (K', B') blocks with this dof and E ln|T|, summed."""
    halves = np.subtract.outer(dof / 2, _halves(size))
    shapes = gammaln(halves) - (dof / 2)[..., None] * (digamma(halves) - 1)
    constant = dof.size * size * (size - 1) / 4 * _LOG_PI
    return shapes.sum() + (size + 1) / 2 * expected_log_det.sum() + constant


def learn(
    dof: float,
    scatter: np.ndarray,
    learned: dict[str, Learned],
    precision: np.ndarray,
    log_det: float,
) -> tuple[float, np.ndarray]:
    """The dof and scatter that best explain blocks with these averages of E T and E ln|T|.

    They solve scatter = dof (E T)^-1, or its diagonal form, above the scatter's floor, and

        psi_b(dof / 2) = E ln|T| + ln|scatter| - b ln 2
    """
    size = scatter.shape[-1]
    if "scatter" in learned:
        is_full = len(learned["scatter"].shape) == 2
        floor = learned["scatter"].intercept
        if is_full:
            covariance = blocks.inverse(precision)
            log_det_covariance = -blocks.log_det(precision)
        else:
            variance = 1 / blocks.diagonal(precision)
            covariance = blocks.from_diagonal(variance, size)
            log_det_covariance = np.log(variance)
        joint = dof
        if "dof" in learned:
            # With the scatter at its optimum for each dof, the two move together.
            gap = float(log_det + log_det_covariance.sum() / precision.shape[1])
            joint = _solve(
                lambda g: multi_digamma(g, size) - size * log(g / 2) - gap, learned, size
            )
        if _raised(joint * covariance, floor, is_full) is None:
            return joint, joint * covariance
        raised = _raised(dof * covariance, floor, is_full)
        scatter = dof * covariance if raised is None else raised
    if "dof" in learned:
        target = log_det + blocks.log_det(scatter).mean() - size * LOG_2
        dof = _solve(lambda g: multi_digamma(g, size) - target, learned, size)
    return dof, scatter


def leap(
    dof: float,
    scatter: np.ndarray,
    learned: dict[str, Learned],
    inverse: np.ndarray,
    rows: np.ndarray,
) -> tuple[float, np.ndarray]:
    """A dof and a scatter S that raise the evidence of K blocks, with their T integrated out.

    `inverse` holds the (K, b, b) inverses of the posterior scatters, and `rows` their (K,) counts.
    With a the eigenvalues of S times those, the evidence of a dof nu and the scatter c S is

        sum_k  ln Gamma_b((nu + n_k) / 2) - ln Gamma_b(nu / 2) + nu / 2 sum ln(c a)
               - (nu + n_k) / 2 sum ln(1 + (c - 1) a)

    up to a constant. MacKay's update finds c for each of a few nu, and a diagonal S's shape.
    """
    size = scatter.shape[-1]
    is_full = len(learned["scatter"].shape) == 2
    root = np.linalg.cholesky(scatter[0, 0])
    sd = root.diagonal()
    whitened = root.T @ inverse @ root if is_full else inverse * np.outer(sd, sd)
    a = np.clip(np.linalg.eigvalsh(whitened), 1e-300, 1)
    nu = np.array([dof])
    if "dof" in learned:
        nu = np.clip(dof * _STRIDES, max(learned["dof"].low, size - 0.99), learned["dof"].high)
    c = nu / dof
    for _ in range(4):
        # The prior's share of each posterior's b directions, (candidates, K).
        share = (c[:, None, None] * a / (1 + (c[:, None, None] - 1) * a)).sum(2)
        c = c * np.clip(nu * (size - share).sum(1) / (share @ rows + 1e-300), 0.5, 2)
    after = nu[:, None] + rows
    evidence = log_normaliser(after, np.log1p((c[:, None, None] - 1) * a).sum(2), size).sum(1)
    evidence -= log_normaliser(nu[:, None], np.log(c[:, None, None] * a).sum(2), size).sum(1)
    best = evidence.argmax()

    scatter = c[best] * scatter
    if not is_full:
        share = whitened.diagonal(axis1=1, axis2=2)
        shape = np.clip(dof * (1 - share).sum(0) / (rows @ share + 1e-300), 0.25, 4)
        scatter = scatter * shape / np.exp(np.log(shape).mean())
    raised = _raised(scatter, learned["scatter"].intercept, is_full)
    return float(nu[best]), scatter if raised is None else raised


def _solve(increasing: Callable[[float], float], learned: dict[str, Learned], size: int) -> float:
    """The dof at which a function is zero, or else the nearer of its bounds."""
    low = max(learned["dof"].low, size - 1 + 1e-6)
    high = min(learned["dof"].high, 1e8)

    def at(reciprocal: float) -> float:
        """The equation is nearly linear in 1 / (dof - size + 1)."""
        return increasing(size - 1 + 1 / reciprocal)

    # The signs are read where the solver will read them: rounding may move a root across a bound.
    at_high, at_low = 1 / (high - size + 1), 1 / (low - size + 1)
    if at(at_high) <= 0:
        return high
    if at(at_low) >= 0:
        return low
    return size - 1 + 1 / brentq(at, at_high, at_low, xtol=1e-16, rtol=1e-8)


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
