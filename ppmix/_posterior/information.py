"""The information that a mean-field guide counts but the rows do not hold.

The guide is as sure as if each row's assignment, latent scale and missing cells had been seen,
and a learned scatter had been given. The excess is the covariance of the complete-data score over
those unknowns (Louis 1982). In the coordinates of `Conjugate` it is a sum of `terms`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import digamma, zeta

from ppmix._posterior.conjugate import Conjugate, Parts
from ppmix._posterior.draws import tiles_of
from ppmix._posterior.scatter import FreeScatter
from ppmix._posterior.terms import Outer, Products, Term
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.guides import Components, Observation

_NEGLIGIBLE = 1e-6  # as a responsibility
_CHUNK_CELLS = 2**20
_RAKING_STEPS = 20


class _Seen(NamedTuple):
    """Rows as one component sees them, whitened by its L."""

    offset: np.ndarray  # (n, B, b), expected where cells are missing
    incomplete: np.ndarray  # (m,) the rows that have missing cells
    unknown: np.ndarray  # (m, B, b, b) a root of the covariance that those leave
    power: Any  # (n,) the shape and the rate of the latent scale's Gamma; None for Gaussians
    rate: Any


@dataclass(frozen=True, eq=False)
class MissingInformation:
    """Of some rows, whose responsibilities are taken `at` these components."""

    q: Conjugate
    at: Components
    rows: Rows
    free: FreeScatter | None

    def terms(self) -> Iterator[Term]:
        size, d = len(self.q.scale), self.q.mean.shape[1]
        step = int(np.clip(_CHUNK_CELLS // max(size, d * self.q.root.shape[-1]), 8, 8192))
        for _, rows in tiles_of(self.rows, step):
            yield from self._of_rows(rows)
        if self.free is not None:
            yield from self._of_scatter(self.free)

    def _of_rows(self, rows: Rows) -> Iterator[Term]:
        q, weight = self.q, rows.weights
        chances = DataPass(rows, q.guide.elliptical).each_row(self.at, bodies.probabilities)
        torn = chances.max(1) < 1 - _NEGLIGIBLE
        place = np.cumsum(torn) - 1
        average = np.zeros((torn.sum(), len(q.scale)))
        wanted = torn | np.isnan(rows.x).any(1) | (q.df is not None)
        for k, chance in enumerate(chances.T):
            chosen = np.flatnonzero(wanted & (chance > _NEGLIGIBLE))
            if not chosen.size:
                continue
            index, mass = self._index.weights.ravel(), weight[chosen] * chance[chosen]
            score = np.tile(q.weight_scores[k], (len(chosen), 1))
            if k < len(q.mean):
                seen = self._seen(k, rows.x[chosen])
                yield from self._of_scales(k, seen, mass)
                yield from self._of_cells(k, seen, mass)
                index = np.r_[index, self._own(k)]
                score = np.hstack([score, self._expected_score(k, seen)])
            score, mass, chosen = (part[torn[chosen]] for part in (score, mass, chosen))
            yield Outer(index, score * np.sqrt(mass)[:, None])
            average[np.ix_(place[chosen], index)] += score * chance[chosen, None]
        yield Outer(np.arange(len(q.scale)), average * np.sqrt(weight[torn])[:, None], -1)

    def _seen(self, k: int, x: np.ndarray) -> _Seen:
        q, root = self.q, self._roots[k]
        offset = (x - q.mean[k]).reshape(len(x), *root.shape[:-1])
        holes = np.isnan(offset)
        offset[holes] = 0
        offset = _times(root.mT, offset)
        incomplete = np.flatnonzero(holes.any((1, 2)))
        # Whitened, the missing cells span these directions, and the rest is what was observed.
        spanned = root.mT * holes[incomplete][..., None, :]
        if root.shape[-1] == 1:
            unknown = np.sign(spanned)
        else:
            gram = spanned.mT @ spanned + np.eye(root.shape[-1]) * ~holes[incomplete][..., None]
            unknown = np.linalg.solve(np.linalg.cholesky(gram), spanned.mT).mT
        offset[incomplete] -= _times(unknown, _times(unknown.mT, offset[incomplete]))
        if q.df is None:
            return _Seen(offset, incomplete, unknown, None, None)
        distance = (offset**2).sum((1, 2)) + q.guide.elliptical.excess(self.at)[k]
        power = (q.df[k] + (~holes).sum((1, 2))) / 2
        return _Seen(offset, incomplete, unknown, power, (q.df[k] + distance) / 2)

    def _expected_score(self, k: int, seen: _Seen) -> np.ndarray:
        scale = np.ones(len(seen.offset)) if seen.power is None else seen.power / seen.rate
        squares = self._squares(k, seen.offset) * scale[:, None, None]
        squares -= self._lower(np.eye(seen.offset.shape[-1]))
        squares[seen.incomplete] += self._lower(seen.unknown @ seen.unknown.mT)
        tail = 0.0
        if self.q.df is not None:
            a = self.q.df[k] / 2
            tail = a * (np.log(a / seen.rate) + 1 - digamma(a) + digamma(seen.power) - scale)
        return self._score(k, seen.offset * scale[:, None, None], squares, tail)

    def _of_scales(self, k: int, seen: _Seen, mass: np.ndarray) -> Iterator[Term]:
        """The score is linear in the latent scale u and in ln u."""
        if self.q.df is None:
            return
        a, index = self.q.df[k] / 2, self._own(k)
        tail = a * (seen.rate / seen.power - 1)
        along_u = self._score(k, seen.offset, self._squares(k, seen.offset), tail)
        yield Outer(index, along_u * (np.sqrt(mass * seen.power) / seen.rate)[:, None])
        if self.q.df_evidence.size:
            rest = a * a * mass @ (zeta(2, seen.power) - 1 / seen.power)
            # The guide gives each row a curvature of 1 in ln df, where a known u gives this much.
            overcount = mass.sum() * (1 - a * (a * zeta(2, a) - 1))
            yield Outer(index[-1:], np.sqrt([[rest + overcount]]) * self.q.scale[index[-1]])

    def _of_cells(self, k: int, seen: _Seen, mass: np.ndarray) -> Iterator[Term]:
        """With a constant put before the offset e, the mean's score is a product like the rest."""
        rows, (row, column) = seen.incomplete, self.q.triangle
        if not rows.size:
            return
        n_blocks, size = seen.offset.shape[1:]
        centre = np.pad(seen.offset[rows], [(0, 0), (0, 0), (1, 0)], constant_values=1)
        if seen.power is not None:
            centre *= np.sqrt(seen.power / seen.rate)[rows, None, None]
        covariance = np.pad(seen.unknown @ seen.unknown.mT, [(0, 0), (0, 0), (1, 0), (1, 0)])
        moment = centre[..., None] * centre[..., None, :] + covariance / 2
        precision = self._index.precisions[k % len(self.q.root)]
        precision = np.broadcast_to(precision, (n_blocks, len(row)))
        where = np.hstack([self._index.means[k].reshape(n_blocks, size), precision])
        yield Products(
            where,
            coefficient=self.q.scale[where]
            * np.r_[np.ones(size), np.where(row == column, -0.5, -1)],
            left=np.r_[np.zeros(size, int), row + 1],
            right=np.r_[np.arange(size), column] + 1,
            moment=moment * mass[rows, None, None, None],
            covariance=covariance,
        )

    def _of_scatter(self, free: FreeScatter) -> Iterator[Term]:
        """The score of each precision is linear in the scatter, whose entries are Wishart."""
        (row, column), index = self.q.triangle, self._index.precisions
        root = self.q.root * np.sqrt(free.narrowing)
        if free.is_full:
            mixed, (left, right) = np.linalg.cholesky(free.scatter).mT @ root, (row, column)
        else:
            mixed = np.sqrt(free.scatter) @ root
            left = right = np.arange(mixed.shape[-1])
        scale = self.q.scale[index] / (1 + (row == column)) / np.sqrt(free.dof)
        step = max(_CHUNK_CELLS // index.size, 1)
        for block in range(index.shape[1]):
            for start in range(0, len(left), step):
                i, j = left[start : start + step], right[start : start + step]
                one, other = mixed[:, block, i], mixed[:, block, j]
                products = one[..., row] * other[..., column] + one[..., column] * other[..., row]
                vectors = products * scale[:, block, None] / np.sqrt(1 + (i == j))[:, None]
                yield Outer(index[:, block].ravel(), vectors.swapaxes(0, 1).reshape(len(i), -1))

    def _score(self, k: int, linear: np.ndarray, squares: np.ndarray, tail: Any) -> np.ndarray:
        """(n, p) scores from their parts in u e, in the lower triangle of u e e', and in ln df."""
        (row, column), n = self.q.triangle, len(linear)
        squares = squares / -(1.0 + (row == column))
        if self.q.root.shape[1] < squares.shape[1]:
            squares = squares.sum(1)
        tails = [np.broadcast_to(tail, n)[:, None]] * bool(self.q.df_evidence.size)
        score = np.hstack([linear.reshape(n, -1), squares.reshape(n, -1), *tails])
        return score * self.q.scale[self._own(k)]

    def _squares(self, k: int, offset: np.ndarray) -> np.ndarray:
        (row, column), steps = self.q.triangle, self.q.guide.observation.resolution
        squares = offset[..., row] * offset[..., column]
        if steps is None:
            return squares
        root = self._roots[k]
        rounding = blocks.from_diagonal(steps**2 / 12, root.shape[-1])
        return squares + self._lower(root.mT @ rounding @ root)

    def _lower(self, matrices: np.ndarray) -> np.ndarray:
        return matrices[..., self.q.triangle[0], self.q.triangle[1]]

    def _own(self, k: int) -> np.ndarray:
        """The coordinates of a component's mean, precision and df."""
        index = self._index
        precision = index.precisions[k % len(index.precisions)]
        return np.concatenate([index.means[k], precision.ravel(), index.df[k : k + 1]])

    @cached_property
    def _index(self) -> Parts:
        return self.q.cut(np.arange(len(self.q.scale)))

    @cached_property
    def _roots(self) -> np.ndarray:
        return np.broadcast_to(self.q.root, self.at.precision.shape)


def with_counts(rows: Rows, observation: Observation, at: Components, counts: np.ndarray) -> Rows:
    """Rows that stand for the fitted ones, reweighted to give each component its count.

    What they miss is taken from what the count holds, so an error of one row would be a lot
    beside a column that few rows observe.
    """
    chances = DataPass(rows, observation).each_row(at, bodies.probabilities)
    weight, ratio = np.array(rows.weights), np.ones(chances.shape[1])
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
