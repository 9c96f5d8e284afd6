"""The scores of Gaussians and Student-t's, whose rows may hide a scale and their true values.

A value is hidden wholly in a missing cell, and in part behind a known error.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import digamma, zeta

from ppmix._posterior.charts.base import Chart, Scores
from ppmix._posterior.charts.normal_wishart import NormalWishartCoordinates
from ppmix._posterior.scatter import FreeScatter
from ppmix._posterior.terms import Outer, Products, Term
from ppmix._util import blocks
from ppmix.data.kinds import Kinds
from ppmix.data.lines import design_of
from ppmix.data.rows import Rows
from ppmix.families.records import Array

_CHUNK_CELLS = 2**20
_SCALE_STEPS = 4  # to a Student-t's latent scale, on which the share of an error depends


class _Whitened(NamedTuple):
    """Rows as offsets from one component, e = L' (x - mean), where L L' is its precision."""

    design: np.ndarray  # (n, 1 + r) by which each coordinate of a location moves the row's mean
    offset: np.ndarray  # (n, B, b), expected where it is hidden
    incomplete: np.ndarray  # (m,) the rows that hide some of it
    hidden: np.ndarray  # (m, B, b, b) the covariance of e given such a row, times its scale
    shape: Array  # (n,) of the latent scale's Gamma; None for Gaussians
    rate: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class EllipticalChart(NormalWishartCoordinates, Chart):
    kinds: Kinds | None = None  # if the rows have other cells than its own

    def hides(self, rows: Rows) -> np.ndarray | bool:
        if self.df is not None or "errors" in rows.extras:
            return True
        return np.isnan(self._amounts(rows).x).any(1)

    def scores(self, k: int, rows: Rows) -> Scores | None:
        if k >= len(self.mean):
            return None
        white = self._whitened(k, self._amounts(rows))
        terms = (*self._of_scales(k, white, rows.weights), *self._of_cells(k, white, rows.weights))
        return Scores(self._coordinates(k), self._expected_score(k, white), terms)

    def _amounts(self, rows: Rows) -> Rows:
        return rows if self.kinds is None else self.kinds.take_amounts(rows)

    def _whitened(self, k: int, rows: Rows) -> _Whitened:
        """Where a row shows c cells, u is Gamma((df + c) / 2, (df + |E e|^2) / 2).

        An error leaves a share of a cell, and then that Gamma has the mode of the true density.
        """
        root = self._root(k)
        n_blocks, size, _ = root.shape
        design = design_of(rows, self.basis)
        residual = (rows.x - design @ self.location[k]).reshape(len(rows), n_blocks, size)
        holes = np.isnan(residual)
        residual[holes] = 0
        offset = residual * root[:, 0] if size == 1 else residual @ root[0]
        errors = rows.extras.get("errors")
        incomplete = np.flatnonzero(holes.any((1, 2)) | (errors is not None))
        noise = np.zeros((1, 1, 1, 1))
        if errors is not None:
            is_matrix = errors.ndim == 3
            noise = (
                blocks.from_dense(errors, size)
                if is_matrix
                else blocks.from_diagonal(errors**2, size)
            )
        shape = rate = None
        scale = np.ones(1)
        for _ in range(1 if errors is None or self.df is None else _SCALE_STEPS):
            offset[incomplete], hidden = _given_row(
                root, residual[incomplete], holes[incomplete], noise * scale[:, None, None, None]
            )
            if self.df is not None:
                shown = np.full(len(rows), float(n_blocks * size))
                shown[incomplete] -= hidden.trace(axis1=2, axis2=3).sum(1)
                distance = (offset**2).sum((1, 2)) + self._rounding(k).trace(axis1=1, axis2=2).sum()
                shape = (self.df[k] + shown) / 2
                rate = (self.df[k] + distance) / 2
                scale = shape / rate
        return _Whitened(design @ self.mixing[k].T, offset, incomplete, hidden, shape, rate)

    def _expected_score(self, k: int, white: _Whitened) -> np.ndarray:
        """(n, p) over the latent scale u and the hidden values."""
        scale = np.ones(len(white.offset)) if white.shape is None else white.shape / white.rate
        squares = self._squares(k, white.offset) * scale[:, None, None]
        squares -= self._lower(np.eye(white.offset.shape[-1]))
        squares[white.incomplete] += self._lower(white.hidden)
        tail = np.zeros(len(scale))
        if self.df is not None:
            a = self.df[k] / 2
            tail = a * (np.log(a / white.rate) + 1 - digamma(a) + digamma(white.shape) - scale)
        return self._score(k, white.design * scale[:, None], white.offset, squares, tail)

    def _of_scales(self, k: int, white: _Whitened, mass: np.ndarray) -> Iterator[Term]:
        """The score is linear in the latent scale u and in ln u."""
        if self.df is None:
            return
        a = self.df[k] / 2
        index = self._coordinates(k)
        tail = a * (white.rate / white.shape - 1)
        along_u = self._score(k, white.design, white.offset, self._squares(k, white.offset), tail)
        yield Outer(index, along_u * (np.sqrt(mass * white.shape) / white.rate)[:, None])
        if self.df_evidence.size:
            rest = a * a * mass @ (zeta(2, white.shape) - 1 / white.shape)
            # The guide gives each row a curvature of 1 in ln df, where a known u gives this much.
            overcount = mass.sum() * (1 - a * (a * zeta(2, a) - 1))
            yield Outer(index[-1:], np.sqrt([[rest + overcount]]) * self.scale_at(index[-1]))

    def _of_cells(self, k: int, white: _Whitened, mass: np.ndarray) -> Iterator[Term]:
        """The covariance over hidden values. Every score is a product of two of (design, e)."""
        rows = white.incomplete
        row, column = self.triangle
        if not rows.size:
            return
        n_blocks, size = white.offset.shape[1:]
        n_located = white.design.shape[1]
        design = np.broadcast_to(white.design[rows, None], (len(rows), n_blocks, n_located))
        centre = np.concatenate([design, white.offset[rows]], axis=2)
        if white.shape is not None:
            centre *= np.sqrt(white.shape / white.rate)[rows, None, None]
        covariance = np.pad(white.hidden, [(0, 0), (0, 0), (n_located, 0), (n_located, 0)])
        moment = centre[..., None] * centre[..., None, :] + covariance / 2
        locations = self.index.locations[k].reshape(n_located, n_blocks, size).swapaxes(0, 1)
        precision = self.index.precisions[k % len(self.root)]
        precision = np.broadcast_to(precision, (n_blocks, len(row)))
        where = np.hstack([locations.reshape(n_blocks, -1), precision])
        yield Products(
            where,
            coefficient=self.scale_at(where) * np.r_[np.ones(n_located * size), -1 / self.repeats],
            left=np.r_[np.arange(n_located).repeat(size), row + n_located],
            right=np.r_[np.tile(np.arange(size), n_located), column] + n_located,
            moment=moment * mass[rows, None, None, None],
            covariance=covariance,
        )

    def of_scatter(self, free_scatter: FreeScatter) -> Iterator[Term]:
        """The score of each precision is linear in a learned scatter, whose entries are Wishart."""
        row, column = self.triangle
        index = self.index.precisions
        root = self.root * np.sqrt(free_scatter.narrowing)
        if free_scatter.is_full:
            mixed = np.linalg.cholesky(free_scatter.scatter).mT @ root
            left, right = (row, column)
        else:
            mixed = np.sqrt(free_scatter.scatter) @ root
            left = right = np.arange(mixed.shape[-1])
        scale = self.scale_at(index) / self.repeats / np.sqrt(free_scatter.dof)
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
        self, k: int, design: np.ndarray, offset: np.ndarray, squares: np.ndarray, tail: np.ndarray
    ) -> np.ndarray:
        """(n, p) scores from their parts in u design e, the lower triangle of u e e', and ln df."""
        n = len(offset)
        squares = -squares / self.repeats
        if self.root.shape[1] < squares.shape[1]:
            squares = squares.sum(1)
        linear = design[:, :, None] * offset.reshape(n, 1, -1)
        parts = [linear.reshape(n, -1), squares.reshape(n, -1)]
        if self.df_evidence.size:
            parts.append(tail[:, None])
        return np.hstack(parts) * self.scale_at(self._coordinates(k))

    def _squares(self, k: int, offset: np.ndarray) -> np.ndarray:
        """(n, B, the lower triangle) of e e', with the variance of rounding."""
        row, column = self.triangle
        return offset[..., row] * offset[..., column] + self._lower(self._rounding(k))

    def _rounding(self, k: int) -> np.ndarray:
        """(B, b, b) the covariance that a dither adds to e."""
        root = self._root(k)
        if (steps := self.family.resolution) is None:
            return np.zeros(root.shape)
        return root.mT @ blocks.from_diagonal(steps**2 / 12, root.shape[-1]) @ root

    def _lower(self, matrices: np.ndarray) -> np.ndarray:
        return matrices[..., self.triangle[0], self.triangle[1]]

    def _coordinates(self, k: int) -> np.ndarray:
        """The places of a component's location, precision and df."""
        index = self.index
        precision = index.precisions[k % len(index.precisions)]
        return np.concatenate([index.locations[k].ravel(), precision.ravel(), index.df[k : k + 1]])

    def _root(self, k: int) -> np.ndarray:
        """(B, b, b) a component's L."""
        size = self.root.shape[-1]
        shape = (self.mean.shape[1] // size, size, size)
        return np.broadcast_to(self.root[k % len(self.root)], shape)


def _given_row(
    root: np.ndarray, residual: np.ndarray, holes: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The (m, B, b) mean and (m, B, b, b) covariance of a standard normal e, given y = A e + error.

    A is the rows of L^-T for the observed cells. With R R' = A A' + the errors' covariance and
    G = R^-1 A, they are G' R^-1 y and I - G' G.
    """
    size = root.shape[-1]
    loading = np.where(holes[..., None], 0, np.linalg.inv(root.mT))
    total = loading @ loading.mT + np.where(holes[..., None] | holes[..., None, :], 0, noise)
    total += holes[..., None] * np.eye(size)
    both = np.concatenate([loading, residual[..., None]], axis=-1)
    if size == 1:
        both = both / np.sqrt(total)
    else:
        # In units of each cell's own sd, so that the pivots are blind to the columns' units.
        sd = np.sqrt(total.diagonal(axis1=-2, axis2=-1))[..., None]
        both = np.linalg.solve(np.linalg.cholesky(total / sd / sd.mT), both / sd)
    products = both[..., :size].mT @ both
    return products[..., size], np.eye(size) - products[..., :size]
