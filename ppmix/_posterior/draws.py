"""Draws of a mixture's parameters, and the likelihood of rows under them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._fitted.recorded import Recorded
from ppmix._sweep import bodies, programs, slabs
from ppmix._sweep.data_pass import MOST_EAGER_ROWS, DataPass
from ppmix.data.rows import Rows
from ppmix.distributions import dither
from ppmix.families.abilities import Ellipsoids
from ppmix.families.records import Array, Chunk, Namespace, allowed
from ppmix.guides import Components, Guide

# A tile is one thread's work. It is scored in chunks of rows x components that stay in cache.
_TILE_ROWS = 4096
_TILE_DRAWS = 128
_TILE_COMPONENTS = 192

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


def is_elliptical(fit: Fitted) -> bool:
    """Whether weights, means and precisions alone give a row's density, as `Draws` has them."""
    return (
        isinstance(fit.declaration.guide.observation, Ellipsoids) and not fit.density.extras.names
    )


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
#: Makes so many independent draws.
Sampler = Callable[[int, np.random.Generator], AnyDraws]


def joined(batches: list[AnyDraws]) -> AnyDraws:
    """End to end."""
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def log_likelihood(draws: Draws, rows: Rows, guide: Guide) -> np.ndarray:
    """(S,) ln p(rows | draw)."""
    n_draws = len(draws.means)
    if len(rows) > MOST_EAGER_ROWS:
        data = DataPass(rows, guide.observation)
        each = (draws.components(s)._replace(owner=guide.owner) for s in range(n_draws))
        return np.array([data(at).value for at in each])
    total = np.zeros(n_draws)
    for (some_draws, some_rows), values in log_likelihoods(draws, rows, guide):
        total[some_draws] += values @ rows.weights[some_rows].copy()  # BLAS needs strides
    return total


def log_likelihoods(
    draws: Draws, rows: Rows, guide: Guide
) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """ln p(row, its label | draw), a tile of draws x rows at a time, with its place.

    Many draws go through the data pass at once, as the components of one large mixture.
    """
    k = draws.means.shape[1]
    step = max(_TILE_COMPONENTS // k, 1)

    def scored(tile: tuple[slice, slice, Rows]) -> tuple[tuple[slice, slice], np.ndarray]:
        some, where, part = tile
        data = DataPass(part, guide.observation, slabs.EAGER)
        values = []
        for start in range(some.start, some.stop, step):
            group = slice(start, min(start + step, some.stop))
            body = partial(_of_each_draw, draws.weights[group], k, guide)
            values.append(data.each_row(draws.components(group), body).T)
        return (some, where), np.concatenate(values)

    tiles = (
        (slice(start, min(start + _TILE_DRAWS, draws.size)), where, part)
        for where, part in rows.tiles(_TILE_ROWS)
        for start in range(0, draws.size, _TILE_DRAWS)
    )
    return programs.map_on(slabs.WIDE, scored, tiles)


def _of_each_draw(
    weights: np.ndarray,
    k: int,
    guide: Guide,
    xp: Namespace,
    plan: bodies.Plan,
    terms: bodies.Terms,
    chunk: Chunk,
) -> np.ndarray:
    """(rows, S): a body of the pass, for S draws of K components that lie end to end."""
    joint = bodies.log_joint(xp, plan, terms, chunk._replace(label=None)).T
    joint = joint.reshape(len(weights), k, -1)
    if (noise := guide.observation.noise) is not None:
        background = np.log(np.maximum(weights[:, k:], 1e-300)) + noise.log_density(np, chunk.x)
        joint = np.concatenate([joint, background[:, None]], axis=1)
    if chunk.label is not None:
        possible = allowed(chunk.label, guide.owner, joint.shape[1])
        joint = np.where(possible.T, joint, bodies.IMPOSSIBLE)
    top = joint.max(1)
    joint -= top[:, None]
    # An exponential that underflows takes ten times as long.
    np.exp(joint.clip(-300.0, 0.0, out=joint), out=joint)
    return (top + np.log(joint.sum(1))).T
