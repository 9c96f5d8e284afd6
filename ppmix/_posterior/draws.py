"""Draws of a mixture's parameters, and the likelihood of rows under them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from ppmix._fitted.recorded import Recorded
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import MOST_EAGER_ROWS, DataPass
from ppmix.data.rows import Rows
from ppmix.distributions import dither
from ppmix.families.records import Array, allowed
from ppmix.guides import Components, Guide

# A tile of rows x components that stays in cache.
_TILE_ROWS = 512
_TILE_COMPONENTS = 128

#: By name, the value of each site; or its draws, along a first axis.
Sites = dict[str, Array]


class SiteDraws(NamedTuple):
    """S draws of any model."""

    sites: Sites
    log_ratio: Array = None  # (S,) ln prior - ln of the density that they were drawn from

    @property
    def size(self) -> int:
        return len(next(iter(self.sites.values())))

    def take(self, index: np.ndarray | slice) -> "SiteDraws":
        return jax.tree.map(lambda values: values[index], self)


class Draws(NamedTuple):
    """S draws of Gaussians or Student-t's, over the fitted columns. NumPy alone scores them."""

    weights: np.ndarray  # (S, K), or (S, K + 1) with the noise's last
    means: np.ndarray  # (S, K, d)
    precisions: np.ndarray  # (S, K, B, b, b); of a Student-t, the inverse of its scale matrix
    df: np.ndarray | None  # (S, K)
    sites: dict[str, np.ndarray]  # the model's own sites, where they were drawn
    log_ratio: Array = None  # (S,) ln prior - ln of the density that they were drawn from

    @property
    def size(self) -> int:
        return len(self.weights)

    def take(self, index: np.ndarray | slice) -> "Draws":
        return jax.tree.map(lambda values: values[index], self)

    def as_recorded(self, recorded: Recorded, of_prior: bool = False) -> "Draws":
        """Draws of a guide's model, from its posterior or its prior, without the dither."""
        if recorded.steps is None:
            return self
        maps = recorded.undithering(self.precisions.mean(0), of_prior)
        centre = self.means.mean(0)
        offsets = maps @ (self.means - centre).reshape(-1, *maps.shape[:-1], 1)
        means = centre + offsets.reshape(self.means.shape)
        return self._replace(means=means, precisions=dither.narrowed(self.precisions, maps))

    def components(self, index: int | slice) -> Components:
        """One draw; or those of a slice end to end, without their noise."""
        k, d = self.means.shape[1:]
        weights = np.maximum(self.weights[index], 1e-300)
        precisions = self.precisions[index].reshape(-1, *self.precisions.shape[2:])
        at = Components.gaussian(
            weights[..., :k].ravel(), self.means[index].reshape(-1, d), precisions
        )
        if self.df is not None:
            at = at._replace(shape=self.df[index].ravel() / 2, rate=self.df[index].ravel() / 2)
        has_noise = weights.shape == (k + 1,)
        return at._replace(log_noise=float(np.log(weights[k]))) if has_noise else at


AnyDraws = Draws | SiteDraws


def log_likelihood(draws: Draws, rows: Rows, guide: Guide) -> np.ndarray:
    """(S,) ln p(rows | draw)."""
    n_draws = len(draws.means)
    if len(rows) > MOST_EAGER_ROWS:
        data = DataPass(rows, guide.observation)
        each = (draws.components(s)._replace(owner=guide.owner) for s in range(n_draws))
        return np.array([data(at).value for at in each])
    total = np.zeros(n_draws)
    for (some_draws, some_rows), values in log_likelihoods(draws, rows, guide):
        total[some_draws] += values @ rows.weights[some_rows]
    return total


def log_likelihoods(
    draws: Draws, rows: Rows, guide: Guide
) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """ln p(row, its label | draw), a tile of draws x rows at a time, with its place.

    Many draws go through the data pass at once, as the components of one large mixture.
    """
    n_draws, k = draws.means.shape[:2]
    family = guide.observation
    step = max(_TILE_COMPONENTS // k, 1)
    groups = [slice(start, start + step) for start in range(0, n_draws, step)]
    mixtures = [draws.components(group) for group in groups]
    for where, part in rows.tiles(_TILE_ROWS):
        data = DataPass(replace(part, label=None), family)
        for group, mixture in zip(groups, mixtures):
            joint = data.each_row(mixture, bodies.log_joint).T.copy().reshape(-1, k, len(part))
            if family.noise is not None:
                log_noise = np.log(np.maximum(draws.weights[group, k:], 1e-300))
                background = log_noise + family.noise.log_density(np, part.x)
                joint = np.concatenate([joint, background[:, None]], axis=1)
            if part.label is not None:
                possible = allowed(part.label, guide.owner, joint.shape[1])
                joint = np.where(possible.T, joint, bodies.IMPOSSIBLE)
            top = joint.max(1)
            joint -= top[:, None]
            np.exp(np.maximum(joint, -300.0, out=joint), out=joint)
            yield (group, where), top + np.log(joint.sum(1))
