"""Proposals for how to split a cluster. They affect the sampler's speed, never its target."""

import numpy as np
from scipy.special import gammaln, log_expit

_MOST_FULL = 12  # columns; beyond this each part has a diagonal covariance
_GROWTH = 1.6  # of the number of rows that have been allocated, in each step
_MOST_ODDS = 12.0


def filled(values: np.ndarray, z: np.ndarray) -> np.ndarray:
    """(N, m) with each missing cell at the mean of its row's cluster z, or else of its column."""
    is_seen = np.isfinite(values)
    seen = np.where(is_seen, values, 0)
    overall = seen.sum(0) / np.maximum(is_seen.sum(0), 1)
    same = z[:, None] == z
    counts = same @ is_seen.astype(float)
    means = np.where(counts > 0, same @ seen / np.maximum(counts, 1), overall)
    return np.where(is_seen, values, means)


def standardised(points: np.ndarray) -> np.ndarray:
    """With unit variances."""
    sd = points.std(0)
    return (points - points.mean(0)) / np.where(sd > 0, sd, 1)


def cut(
    points: np.ndarray,
    whole: np.ndarray,
    anchors: np.ndarray,
    first: np.ndarray,
    is_drawn: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The (C, N) rows that go with the first anchor, and the (C,) log probability of that cut.

    Each part starts from one of the (2, C) anchors. The other rows of `whole` follow in a random
    order, each by its predictive density given those before it (Dahl and Newcomb 2022), though a
    few at a time. Where not `is_drawn` they go as in `first`, which tells a merge how likely the
    split is that undoes it.
    """
    moves = np.arange(len(whole))
    rank = np.where(whole, rng.random(whole.shape), 2)
    rank[moves, anchors[0]] = -2
    rank[moves, anchors[1]] = -1
    order = moves[:, None], rank.argsort(1)[:, : whole.sum(1).max()]
    is_member = whole[order]
    parts = _Parts(points[order[1]], is_member, rng)
    goes_first = first[order]
    goes_first[:, :2] = True, False
    # A row goes first if its log odds exceed this.
    bar = np.where(goes_first, -np.inf, np.inf)
    bar[is_drawn] = rng.logistic(size=bar.shape)[is_drawn]
    odds = np.zeros(bar.shape)
    rows = slice(0, 2)
    while rows.stop < bar.shape[1]:
        parts.add(rows, goes_first[:, rows])
        rows = slice(rows.stop, int(_GROWTH * rows.stop))
        odds[:, rows] = parts.log_odds(rows).clip(-_MOST_ODDS, _MOST_ODDS)
        goes_first[:, rows] = odds[:, rows] > bar[:, rows]
    log_chance = (is_member * log_expit(np.where(goes_first, odds, -odds)))[:, 2:].sum(1)
    first = np.zeros_like(whole)
    first[order] = goes_first & is_member
    return first, log_chance


class _Parts:
    """Two Normal-Wishart posteriors for each of C wholes, as arrays (2, C, blocks, ...).

    Their prior is drawn at random, but always predicts the whole's own mean and covariance.
    """

    def __init__(self, points: np.ndarray, is_member: np.ndarray, rng: np.random.Generator) -> None:
        n_moves, n_rows, m = points.shape
        # Correlations matter to parts that overlap, but hide the gap between parts that do not.
        size = m if m <= _MOST_FULL and rng.random() < 0.6 else 1
        count = is_member.sum(1)[:, None, None]
        centre = is_member[:, None] @ points / count
        offsets = (points - centre) * is_member[:, :, None]
        self.offsets = offsets.reshape(n_moves, n_rows, -1, size).swapaxes(1, 2)
        floor = 1e-9 + 0.1 / count[..., None] * (self.offsets**2).mean(2, keepdims=True)
        covariance = self.offsets.mT @ self.offsets / count[..., None] + floor * np.eye(size)
        each = (n_moves, 1, 1, 1)
        within = rng.uniform(0.1, 0.8, each)  # the share of the variance that is within a part
        self.beta = within / (1 - within)
        self.dof = size * np.exp(rng.uniform(1, 3.5, each))
        self.concentration = np.exp(rng.uniform(-1.5, 1, each))
        self.count = np.zeros((2, *each))
        self.first = np.zeros((2, n_moves, m // size, 1, size))
        self.second = np.stack([self.dof * within * covariance] * 2)

    def add(self, rows: slice, goes_first: np.ndarray) -> None:
        chosen = np.array([goes_first, ~goes_first])[:, :, None, :, None]
        offsets = chosen * self.offsets[:, :, rows]
        self.count += chosen.sum(3, keepdims=True)
        self.first += offsets.sum(3, keepdims=True)
        self.second += offsets.mT @ offsets

    def log_odds(self, rows: slice) -> np.ndarray:
        """(C, rows) of the first part, under each part's Student-t predictive."""
        size = self.offsets.shape[-1]
        beta = self.beta + self.count
        dof = self.dof + self.count
        mean = self.first / beta
        scale = (self.second - mean.mT * self.first) * (1 + 1 / beta)
        offsets = self.offsets[:, :, rows] - mean
        if size == 1:
            distances = offsets**2 / scale
            log_det = np.log(scale)
        else:
            distances = (offsets @ np.linalg.inv(scale) * offsets).sum(-1, keepdims=True)
            log_det = np.linalg.slogdet(scale)[1][..., None, None]
        power = (dof + size) / 2
        density = gammaln(power) - gammaln(dof / 2) - log_det / 2 - power * np.log1p(distances)
        joint = density.sum(2, keepdims=True) + np.log(self.concentration + self.count)
        return (joint[0] - joint[1])[:, 0, :, 0]
