"""Proposals for how to split a cluster. They affect the sampler's speed, never its target."""

import numpy as np
from scipy.special import expit

_MOST_STEPS = 5
_MOST_FULL = 12  # columns; beyond this each part has a diagonal covariance
# Each part's covariance is shrunk, by this many rows, towards a share of that of both.
_PRIOR_ROWS = 2.0
_PRIOR_SHARE = 0.3
_MOST_ODDS = 12.0


def standardised(points: np.ndarray) -> np.ndarray:
    """(N, m) with unit variances, and 0 for a missing cell."""
    cells = np.ma.masked_invalid(points)
    return ((cells - cells.mean(0)) / cells.std(0)).filled(0)


def log_odds(
    points: np.ndarray, member: np.ndarray, anchors: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """(C, N) for each row to go with the first of two anchors, after a few steps of EM.

    As the launch state of Jain and Neal (2004), it depends only on the (C, N) rows of both parts
    and on the (2, C) anchors, so a merge can tell how likely the split that undoes it is.
    """
    chains = np.arange(len(member))
    nearness = -((points - points[anchors][:, :, None]) ** 2).sum(-1)
    # Half of the cuts start midway, and the rest with one part far smaller than the other.
    reach = np.where(rng.random(len(member)) < 0.5, 1, rng.random(len(member)) ** 3)
    first = (nearness[0] >= reach[:, None] * nearness[1]).astype(float)
    both = member / member.sum(1, keepdims=True)
    floor = _PRIOR_ROWS * (_PRIOR_SHARE * (both @ points**2 - (both @ points) ** 2) + 1e-9)
    for _ in range(rng.integers(_MOST_STEPS) + 1):
        first[chains, anchors[0]] = 1
        first[chains, anchors[1]] = 0
        scores = _log_joint(points, np.stack([first, 1 - first]) * member, floor)
        odds = np.clip(scores[0] - scores[1], -_MOST_ODDS, _MOST_ODDS)
        first = expit(odds)
    return odds


def _log_joint(points: np.ndarray, weight: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """(2, C, N) ln count + ln density, of Gaussians fitted under these weights of the rows."""
    count = weight.sum(-1, keepdims=True)
    offsets = points - (weight @ points / count)[..., None, :]
    rows = count + _PRIOR_ROWS
    if points.shape[1] == 1 or points.shape[1] > _MOST_FULL:
        widths = np.sqrt(((weight[..., None, :] @ offsets**2)[..., 0, :] + floor) / rows)
        white = offsets / widths[..., None, :]
    else:
        scatter = (weight[..., None] * offsets).mT @ offsets
        scatter += floor[..., None] * np.eye(points.shape[1])
        root = np.linalg.cholesky(scatter / rows[..., None])
        widths = root.diagonal(axis1=-2, axis2=-1)
        white = offsets @ np.linalg.inv(root).mT
    distances = np.einsum("...i,...i->...", white, white)
    return np.log(count) - np.log(widths).sum(-1, keepdims=True) - distances / 2
