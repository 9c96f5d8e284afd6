"""How each pair of components lies. No measure here changes under an affine map of the columns."""

from typing import NamedTuple

import numpy as np

from ppmix._fitted.density import Density
from ppmix._util import blocks
from ppmix.families.abilities import Ellipsoids
from ppmix.families.covariances import Covariances

_STEPS = 32  # points on each side of a valley
_MOST_CELLS = 2**21  # in the matrices that are factorised at once


class Pairs(NamedTuple):
    """(K, K) symmetric tables, and the (K,) peaks. Logarithms are natural.

    With u = (S_i + S_j)^-1 (m_j - m_i), Fisher's direction, two components project to curves
    w Normal(u'm, s^2), where s^2 = u'Su. The projection is what tells their rows apart. Unlike
    the density in all d columns, it does not let the narrower one swamp the other as d grows.
    """

    peak: np.ndarray  # ln w - ln|S| / 2, the log height up to a constant
    separation: np.ndarray  # u'(m_j - m_i) / (s_i + s_j); 2 for Gaussians that are 4 sd apart
    valley: np.ndarray  # ln(lower mode / saddle) of the two curves' sum; 0 if it has one mode
    step: np.ndarray  # |ln| of the ratio of the two curves' heights
    turn: np.ndarray  # the part of the Bhattacharyya distance that the shapes alone make
    overlap: np.ndarray  # ln of the integral of sqrt(w_i f_i w_j f_j), over the lesser weight


def measure_pairs(density: Density) -> Pairs:
    """The pairs of a predictive density. Other components than ellipsoids count as Gaussians."""
    weights, numeric = density.weights, density.of_amounts
    apart = None if numeric is density else density.family.distances(density.components)  # type: ignore[attr-defined]
    if numeric is None:
        k = len(weights)
        return elliptical_pairs(weights, np.zeros((k, 1)), np.ones((k, 1, 1, 1)), apart)
    return elliptical_pairs(weights, *_gaussians(numeric), apart)


def _gaussians(density: Density) -> tuple[np.ndarray, np.ndarray]:
    family, at = density.family, density.components
    if not isinstance(family, Ellipsoids):
        means, covariances = family.locations(at)[0], family.covariances(family.terms(at))
        if covariances.loadings is None:
            return means, covariances.blocks
        return _in_span(means, covariances)
    scales = blocks.inverse(at.precision)
    if at.shape is not None:
        scales = scales * (at.rate / at.shape)[:, None, None, None]
    return at.mean, scales


def _in_span(means: np.ndarray, covariances: Covariances) -> tuple[np.ndarray, np.ndarray]:
    """Factor analysers in the span of their means and loadings, outside which they are alike."""
    assert covariances.loadings is not None
    sd = np.sqrt(blocks.diagonal(covariances.blocks).mean(0))
    means = (means - means[0]) / sd
    loadings = covariances.loadings / sd
    basis = np.linalg.qr(np.concatenate([means, loadings[loadings.any(2)]]).T)[0]
    loadings = loadings @ basis
    return means @ basis, (np.eye(basis.shape[1]) + loadings.mT @ loadings)[:, None]


def elliptical_pairs(
    weights: np.ndarray, means: np.ndarray, scales: np.ndarray, apart: np.ndarray | None = None
) -> Pairs:
    """The pairs of Gaussians with (K,) weights, (K, d) means and (K, B, b, b) covariances.

    `apart` is their (K, K) Bhattacharyya distance in levels and counts. It counts as one more
    column, in which unit Gaussians lie sqrt(8 apart) from each other.
    """
    k = len(weights)
    log_weight = np.log(weights)
    log_det = blocks.log_det(scales).sum(1)
    upper = np.triu_indices(k, 1)
    tables = np.zeros((5, k, k))
    size = max(_MOST_CELLS // max(scales[0].size, 2 * _STEPS), 1)
    for start in range(0, len(upper[0]), size):
        i, j = (side[start : start + size] for side in upper)
        total = scales[i] + scales[j]
        offset = means[j] - means[i]
        direction = blocks.apply(blocks.inverse(total), offset)
        further = 0 if apart is None else 2 * apart[i, j]
        distance = np.vecdot(direction, offset) + 2 * further
        # The floors give components with one mean a separation of 0.
        sd_i = np.sqrt(np.maximum(blocks.quadratic(scales[i], direction) + further, 1e-200))
        sd_j = np.sqrt(np.maximum(blocks.quadratic(scales[j], direction) + further, 1e-200))
        log_ratio = log_weight[j] - log_weight[i]
        rise = log_ratio - np.log(sd_j / sd_i)
        turn = blocks.log_det(total / 2).sum(1) / 2 - (log_det[i] + log_det[j]) / 4
        tables[:, i, j] = (
            distance / (sd_i + sd_j),
            _valley(distance, sd_i, sd_j, rise),
            np.abs(rise),
            turn,
            np.abs(log_ratio) / 2 - distance / 4 - turn,
        )
    return Pairs(log_weight - log_det / 2, *(tables + tables.mT))


def _valley(
    distance: np.ndarray, sd_i: np.ndarray, sd_j: np.ndarray, rise: np.ndarray
) -> np.ndarray:
    """The depth between bell curves at 0 and at `distance`, the second e^rise times as high."""
    # Each curve gets points on its own scale, out to where it must have sunk below the other.
    reach = np.hypot(distance / (sd_i + sd_j), np.sqrt(2 * np.abs(rise))) + 2
    z = np.linspace(0, 1, _STEPS)[:, None] * reach
    t = np.sort(np.clip(np.concatenate([z * sd_i, distance - z * sd_j]), 0, distance), axis=0)
    curve = np.logaddexp(-((t / sd_i) ** 2) / 2, rise - ((distance - t) / sd_j) ** 2 / 2)
    left = np.maximum.accumulate(curve)
    right = np.maximum.accumulate(curve[::-1])[::-1]
    return (np.minimum(left, right) - curve).max(0)
