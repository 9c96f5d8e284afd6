"""The mixing weights, as normalised Gammas."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self, cast

import numpy as np
from scipy.special import gammaln, log_softmax

from ppmix._posterior.charts.base import Chart, Point, Scores
from ppmix._posterior.draws import Sites
from ppmix.data.rows import Rows
from ppmix.guides import Dirichlet, EqualWeights, Factor, Guide, StickBreaking


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightsChart(Chart):
    """One Dirichlet, a Beta for each stick, or nothing for equal weights. The noise's is last."""

    factor: Factor
    concentration: np.ndarray  # (simplexes, entries)
    paths: np.ndarray  # (weights, simplexes x entries): which entries multiply to each weight

    @classmethod
    def of(cls, guide: Guide, share: np.ndarray, total: float) -> Self:
        """From the (K,) rows in the components, and the number of all rows."""
        factor = guide.factor("weights")
        if guide.observation.noise is not None:
            share = np.append(share, max(total - share.sum(), 0))
        size = len(share)
        prior = _prior(factor, size)
        paths = np.eye(size, prior.size)
        if isinstance(factor, StickBreaking):
            # Weight k is v_k times (1 - v_j) for each j < k.
            paths = np.stack([np.eye(size, size - 1), np.tri(size, size - 1, -1)], axis=-1)
            paths = paths.reshape(size, -1)
        if not prior.size:
            concentration = prior
        elif factor.q.concentration is not None:
            concentration = factor.q.concentration.reshape(prior.shape)
        else:
            # A point becomes the mean of a Dirichlet as concentrated as its counts would make it.
            sums = (prior + (share @ paths).reshape(prior.shape)).sum(-1, keepdims=True)
            concentration = np.maximum(sums * factor.q.mean.reshape(prior.shape), prior.min() / 2)
        return cls(start=0, factor=factor, concentration=concentration, paths=paths)

    @property
    def gamma_shapes(self) -> np.ndarray:
        return self.concentration.ravel()

    @cached_property
    def mean(self) -> np.ndarray:
        """(weights,)."""
        entries = self.concentration / self.concentration.sum(-1, keepdims=True)
        return np.exp(log_softmax(self.paths @ np.log(entries).ravel()))

    @cached_property
    def gradients(self) -> np.ndarray:
        """(weights, p) of each log weight."""
        concentration = self.concentration
        paths = self.paths.reshape(len(self.paths), *concentration.shape)
        mean = concentration / concentration.sum(-1, keepdims=True)
        gradients = (paths - paths.sum(-1, keepdims=True) * mean) / np.sqrt(concentration)
        return gradients.reshape(len(paths), -1)

    def scores(self, k: int, rows: Rows) -> Scores:
        return Scores(self.where, np.tile(self.gradients[k], (len(rows), 1)))

    def point(self, coordinates: np.ndarray) -> Point:
        n = len(coordinates)
        change = (coordinates * self.scale).reshape(n, *self.concentration.shape)
        log_entries = log_softmax(change + np.log(self.concentration), axis=-1)
        weights = np.exp(log_softmax(log_entries.reshape(n, -1) @ self.paths.T, axis=-1))
        prior = _prior(self.factor, len(self.paths))
        ratio = log_dirichlet(log_entries, prior) - log_dirichlet(log_entries, self.concentration)
        return Point({"weight": weights}, sites_of_weights(self.factor, weights), ratio.sum(1))


def sites_of_weights(factor: Factor, weights: np.ndarray) -> Sites:
    """The factor's site, if it has one, at (S, K) weights."""
    if isinstance(factor, StickBreaking):
        left = np.cumsum(weights[:, ::-1], 1)[:, ::-1]
        weights = (weights / np.maximum(left, 1e-300))[:, :-1]
    return {site.name: weights for site in factor.sites}


def log_dirichlet(log_entries: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    """The log density of each simplex, along the last axis."""
    normaliser = gammaln(concentration).sum(-1) - gammaln(concentration.sum(-1))
    return (log_entries * (concentration - 1)).sum(-1) - normaliser


def _prior(factor: Factor, size: int) -> np.ndarray:
    """(simplexes, entries) concentrations, for `size` weights."""
    if isinstance(factor, StickBreaking):
        return factor.prior(size - 1)
    if isinstance(factor, EqualWeights):
        return np.ones((0, 1))
    return cast(Dirichlet, factor).prior(size)[None]
