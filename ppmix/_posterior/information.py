"""The information that a mean-field guide counts but the rows do not hold.

The guide is as sure as if each row's assignment, latent scale and missing cells had been seen,
and a learned scatter had been given. The excess is the covariance of the complete-data score over
those unknowns (Louis 1982). In the coordinates of `Conjugate` it is a sum of `terms`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import digamma, zeta

from ppmix._posterior.conjugate import Conjugate
from ppmix._posterior.draws import tiles_of
from ppmix._posterior.scatter import FreeScatter
from ppmix._posterior.terms import Outer, Products, Term
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.families import Family
from ppmix.families.records import Array
from ppmix.guides import Components

_NEGLIGIBLE = 1e-6  # as a responsibility
_CHUNK_CELLS = 2**20
_RAKING_STEPS = 20


class _Whitened(NamedTuple):
    """Rows as offsets from one component, e = L' (x - mean), where L L' is its precision."""

    offset: np.ndarray  # (n, B, b), expected where cells are missing
    incomplete: np.ndarray  # (m,) the rows that have missing cells
    hidden_root: np.ndarray  # (m, B, b, b) a root of the covariance of e, given the other cells
    shape: Array  # (n,) of the latent scale's Gamma; None for Gaussians
    rate: Array


@dataclass(frozen=True, eq=False)
class MissingInformation:
    """Of some rows, whose responsibilities are taken `at` these components."""

    q: Conjugate
    at: Components
    rows: Rows
    free_scatter: FreeScatter | None

    def terms(self) -> Iterator[Term]:
        size = self.q.size
        d = self.q.mean.shape[1]
        step = int(np.clip(_CHUNK_CELLS // max(size, d * self.q.root.shape[-1]), 8, 8192))
        for _, rows in tiles_of(self.rows, step):
            yield from self._of_rows(rows)
        if self.free_scatter is not None:
            yield from self._of_scatter(self.free_scatter)

    def _of_rows(self, rows: Rows) -> Iterator[Term]:
        """By the law of total covariance, with r_k the responsibilities and s_k = E[score | k]:

        Cov(score) = sum_k r_k Cov(score | k) + sum_k r_k s_k s_k' - s s',  s = sum_k r_k s_k
        """
        q = self.q
        weight = rows.weights
        chances = DataPass(rows, q.guide.elliptical).each_row(self.at, bodies.probabilities)
        ambiguous = chances.max(1) < 1 - _NEGLIGIBLE
        place = np.cumsum(ambiguous) - 1
        average = np.zeros((ambiguous.sum(), q.size))
        wanted = ambiguous | np.isnan(rows.x).any(1) | (q.df is not None)
        for k, chance in enumerate(chances.T):
            chosen = np.flatnonzero(wanted & (chance > _NEGLIGIBLE))
            if not chosen.size:
                continue
            index = self.q.index.weights.ravel()
            mass = weight[chosen] * chance[chosen]
            score = np.tile(q.weight_scores[k], (len(chosen), 1))
            if k < len(q.mean):
                white = self._whitened(k, rows.x[chosen])
                yield from self._of_scales(k, white, mass)
                yield from self._of_cells(k, white, mass)
                index = np.r_[index, self._coordinates(k)]
                score = np.hstack([score, self._expected_score(k, white)])
            score, mass, chosen = (part[ambiguous[chosen]] for part in (score, mass, chosen))
            yield Outer(index, score * np.sqrt(mass)[:, None])
            average[np.ix_(place[chosen], index)] += score * chance[chosen, None]
        yield Outer(np.arange(q.size), average * np.sqrt(weight[ambiguous])[:, None], -1)

    def _whitened(self, k: int, x: np.ndarray) -> _Whitened:
        """(n, d) rows. With c observed cells, u is Gamma((df + c) / 2, (df + D) / 2)."""
        q = self.q
        root = self._root(k)
        offset = (x - q.mean[k]).reshape(len(x), *root.shape[:-1])
        holes = np.isnan(offset)
        offset[holes] = 0
        offset = _times(root.mT, offset)
        incomplete = np.flatnonzero(holes.any((1, 2)))
        # Whitened, the missing cells span these directions, and the rest is what was observed.
        spanned = np.where(holes[incomplete][..., None, :], root.mT, 0)
        if root.shape[-1] == 1:
            hidden_root = np.sign(spanned)
        else:
            gram = spanned.mT @ spanned + np.where(
                holes[incomplete][..., None], 0, np.eye(root.shape[-1])
            )
            hidden_root = np.linalg.solve(np.linalg.cholesky(gram), spanned.mT).mT
        offset[incomplete] -= _times(hidden_root, _times(hidden_root.mT, offset[incomplete]))
        if q.df is None:
            return _Whitened(offset, incomplete, hidden_root, None, None)
        distance = (offset**2).sum((1, 2)) + q.guide.elliptical.excess(self.at)[k]
        shape = (q.df[k] + (~holes).sum((1, 2))) / 2
        return _Whitened(offset, incomplete, hidden_root, shape, (q.df[k] + distance) / 2)

    def _expected_score(self, k: int, white: _Whitened) -> np.ndarray:
        """(n, p) over the latent scale u and the missing cells."""
        scale = np.ones(len(white.offset)) if white.shape is None else white.shape / white.rate
        squares = self._squares(k, white.offset) * scale[:, None, None]
        squares -= self._lower(np.eye(white.offset.shape[-1]))
        squares[white.incomplete] += self._lower(white.hidden_root @ white.hidden_root.mT)
        tail = np.zeros(len(scale))
        if self.q.df is not None:
            a = self.q.df[k] / 2
            tail = a * (np.log(a / white.rate) + 1 - digamma(a) + digamma(white.shape) - scale)
        return self._score(k, white.offset * scale[:, None, None], squares, tail)

    def _of_scales(self, k: int, white: _Whitened, mass: np.ndarray) -> Iterator[Term]:
        """The score is linear in the latent scale u and in ln u."""
        if self.q.df is None:
            return
        a = self.q.df[k] / 2
        index = self._coordinates(k)
        tail = a * (white.rate / white.shape - 1)
        along_u = self._score(k, white.offset, self._squares(k, white.offset), tail)
        yield Outer(index, along_u * (np.sqrt(mass * white.shape) / white.rate)[:, None])
        if self.q.df_evidence.size:
            rest = a * a * mass @ (zeta(2, white.shape) - 1 / white.shape)
            # The guide gives each row a curvature of 1 in ln df, where a known u gives this much.
            overcount = mass.sum() * (1 - a * (a * zeta(2, a) - 1))
            yield Outer(index[-1:], np.sqrt([[rest + overcount]]) * self.q.scale[index[-1]])

    def _of_cells(self, k: int, white: _Whitened, mass: np.ndarray) -> Iterator[Term]:
        """The covariance over missing cells. Every score is a product of two entries of (1, e)."""
        rows = white.incomplete
        row, column = self.q.triangle
        if not rows.size:
            return
        n_blocks, size = white.offset.shape[1:]
        centre = np.pad(white.offset[rows], [(0, 0), (0, 0), (1, 0)], constant_values=1)
        if white.shape is not None:
            centre *= np.sqrt(white.shape / white.rate)[rows, None, None]
        covariance = np.pad(
            white.hidden_root @ white.hidden_root.mT, [(0, 0), (0, 0), (1, 0), (1, 0)]
        )
        moment = centre[..., None] * centre[..., None, :] + covariance / 2
        precision = self.q.index.precisions[k % len(self.q.root)]
        precision = np.broadcast_to(precision, (n_blocks, len(row)))
        where = np.hstack([self.q.index.means[k].reshape(n_blocks, size), precision])
        yield Products(
            where,
            coefficient=self.q.scale[where] * np.r_[np.ones(size), -1 / self.q.repeats],
            left=np.r_[np.zeros(size, int), row + 1],
            right=np.r_[np.arange(size), column] + 1,
            moment=moment * mass[rows, None, None, None],
            covariance=covariance,
        )

    def _of_scatter(self, free_scatter: FreeScatter) -> Iterator[Term]:
        """The score of each precision is linear in the scatter, whose entries are Wishart."""
        row, column = self.q.triangle
        index = self.q.index.precisions
        root = self.q.root * np.sqrt(free_scatter.narrowing)
        if free_scatter.is_full:
            mixed = np.linalg.cholesky(free_scatter.scatter).mT @ root
            left, right = (row, column)
        else:
            mixed = np.sqrt(free_scatter.scatter) @ root
            left = right = np.arange(mixed.shape[-1])
        scale = self.q.scale[index] / self.q.repeats / np.sqrt(free_scatter.dof)
        step = max(_CHUNK_CELLS // index.size, 1)
        for block in range(index.shape[1]):
            for start in range(0, len(left), step):
                i = left[start : start + step]
                j = right[start : start + step]
                one = mixed[:, block, i]
                other = mixed[:, block, j]
                products = one[..., row] * other[..., column] + one[..., column] * other[..., row]
                vectors = (
                    products * scale[:, block, None] / np.where(i == j, np.sqrt(2), 1)[:, None]
                )
                yield Outer(index[:, block].ravel(), vectors.swapaxes(0, 1).reshape(len(i), -1))

    def _score(
        self, k: int, linear: np.ndarray, squares: np.ndarray, tail: np.ndarray
    ) -> np.ndarray:
        """(n, p) scores from their parts in u e, in the lower triangle of u e e', and in ln df."""
        n = len(linear)
        squares = -squares / self.q.repeats
        if self.q.root.shape[1] < squares.shape[1]:
            squares = squares.sum(1)
        parts = [linear.reshape(n, -1), squares.reshape(n, -1)]
        if self.q.df_evidence.size:
            parts.append(tail[:, None])
        return np.hstack(parts) * self.q.scale[self._coordinates(k)]

    def _squares(self, k: int, offset: np.ndarray) -> np.ndarray:
        """(n, B, the lower triangle) of e e', with the variance of rounding."""
        row, column = self.q.triangle
        steps = self.q.guide.observation.resolution
        squares = offset[..., row] * offset[..., column]
        if steps is None:
            return squares
        root = self._root(k)
        rounding = blocks.from_diagonal(steps**2 / 12, root.shape[-1])
        return squares + self._lower(root.mT @ rounding @ root)

    def _lower(self, matrices: np.ndarray) -> np.ndarray:
        return matrices[..., self.q.triangle[0], self.q.triangle[1]]

    def _coordinates(self, k: int) -> np.ndarray:
        """The coordinates of a component's mean, precision and df."""
        index = self.q.index
        precision = index.precisions[k % len(index.precisions)]
        return np.concatenate([index.means[k], precision.ravel(), index.df[k : k + 1]])

    def _root(self, k: int) -> np.ndarray:
        """(B, b, b) a component's L."""
        return np.broadcast_to(self.q.root, self.at.precision.shape)[k]


def with_counts(rows: Rows, family: Family, at: Components, counts: np.ndarray) -> Rows:
    """Rows that stand for the fitted ones, reweighted to give each component its count.

    The missing information is subtracted from that of the count. Where few rows observe a
    column, little is left, so an error of one row would matter. The weights are found by raking.
    """
    chances = DataPass(rows, family).each_row(at, bodies.probabilities)
    weight = np.array(rows.weights)
    ratio = np.ones(chances.shape[1])
    for _ in range(_RAKING_STEPS):
        ratio[: len(counts)] = (counts + 1e-9) / (weight @ chances[:, : len(counts)] + 1e-9)
        weight *= chances @ np.clip(ratio, 0.5, 2)
    return replace(rows, weight=weight)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Blocks, one set for all rows or one for each, times (n, B, b) vectors."""
    if vectors.shape[-1] == 1:
        return matrices[..., 0] * vectors
    if matrices.ndim == 3:
        return (vectors[:, 0] @ matrices[0].T)[:, None]
    return (matrices @ vectors[..., None])[..., 0]
