"""The sketch of tied analysers, where a factor may be the gap between two clusters."""

from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from ppmix._search.embedded_sketch import MOST_COORDINATES, EmbeddedSketch
from ppmix.data.cuts import Cut, best_cut, pursued_cut
from ppmix.families.low_rank.records import Analysers


class FactorSketch(EmbeddedSketch):
    """Its coordinates are r covariates, then the numeric cells, then q for counts and levels."""

    @cached_property
    def _analysers(self) -> Analysers:
        return self.stats.at if self.starts.family.kinds is None else self.stats.at.of_amounts

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """r and q."""
        kinds = self.starts.family.kinds
        q = 0 if kinds is None else kinds.n_coordinates
        return len(self.starts.embedded[1].spread) - len(self._analysers.origin) - q, q

    def _parts(self, x: np.ndarray) -> list[np.ndarray]:
        """The three kinds of coordinate, along the last axis."""
        r, q = self._sizes
        return np.split(x, [r, x.shape[-1] - q], axis=-1)

    def _axes(self, x: np.ndarray) -> np.ndarray:
        """Those of the loadings and the means, in which the shared covariance is the identity."""
        at, (r, q) = self._analysers, self._sizes
        _, cells, discrete = self._parts(x)
        root = np.sqrt(at.precision[0])
        loadings = at.loadings[0, r:] * root
        spanning = np.concatenate([loadings, (at.mean[1:] - at.mean[0]) * root])
        _, lengths, basis = np.linalg.svd(spanning, full_matrices=False)
        basis = basis[lengths > 1e-6]
        if len(basis) < 2:
            axes = super()._axes(cells)
        else:
            loadings = loadings @ basis.T
            lower = np.linalg.cholesky(np.eye(len(basis)) + loadings.T @ loadings)
            sd = self._parts(np.sqrt(self.starts.embedded[1].spread))[1]
            axes = np.linalg.solve(lower, basis) * root * sd
        of_levels = np.eye(q) if q <= MOST_COORDINATES else super()._axes(discrete)
        return block_diag(np.eye(r), axes, of_levels)

    @cached_property
    def _views(self) -> list[np.ndarray]:
        """The residuals and the cells: slopes take up part of a gap that covariates predict."""
        r, q = self._sizes
        of_covariates, of_cells, _ = self._parts(np.sqrt(self.starts.embedded[1].spread))
        slopes = self._analysers.loadings[0, :r] * of_covariates[:, None] / of_cells
        slopes = np.pad(slopes, [(0, 0), (r, q)])
        if self.axes is not None:
            slopes = slopes @ self.axes.T
        x = self.rows.x
        return [x - x[:, :r] @ slopes, x] if r else [x]

    def cut(self, members: np.ndarray) -> Cut | None:
        r, q = self._sizes
        cells = slice(r, len(self.rounding) - min(q, MOST_COORDINATES))
        weight, rounding = self.rows.weights[members], self.rounding[cells]
        views = (x[members, cells] for x in self._views)
        cuts = (cutter(x, weight, rounding) for x in views for cutter in (best_cut, pursued_cut))
        covariates = self.rows.x[members, :r]
        cut = max(filter(None, cuts), key=lambda cut: _lead(cut, covariates), default=None)
        is_clear = cut is not None and cut.z > cut.chance_z
        return cut if is_clear or not q else super().cut(members)


def _lead(cut: Cut, covariates: np.ndarray) -> float:
    """Over chance, and less as far as the (n, r) covariates tell the sides: slopes do that too."""
    lead = cut.z - cut.chance_z
    if lead <= 0 or not covariates.size:
        return lead
    side, design = cut.side - cut.side.mean(), covariates - covariates.mean(0)
    left = side - design @ np.linalg.lstsq(design, side)[0]
    return float(lead * np.linalg.norm(left) / np.linalg.norm(side))
