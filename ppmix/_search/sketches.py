"""The sketches of errors, covariates and shared factors, and the choice of one for a family."""

from dataclasses import replace

import numpy as np

from ppmix._search.embedded_sketch import EmbeddedSketch
from ppmix._search.sketch import Edit, Sketch, guard
from ppmix._search.starts import Start, Starts
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.cuts import Cut, pursued_cut
from ppmix.data.lines import best_line_cut
from ppmix.data.residuals import reliable_weights
from ppmix.families.abilities import Ellipsoids, Regresses, required
from ppmix.families.low_rank.family import LowRank
from ppmix.families.records import OwnStatistics


class DeconvolvedSketch(Sketch):
    """Of ellipsoids whose rows have errors: the precise rows show where to move them."""

    def _embed(self) -> None:
        weight = reliable_weights(self.rows, self.starts.summary.spread)
        self.rows = replace(self.rows, weight=weight)


class LineSketch(DeconvolvedSketch):
    """Of regressions: each as a Gaussian over the covariates and the cells together."""

    def __init__(self, stats: OwnStatistics, sample: DataPass, starts: Starts) -> None:
        super().__init__(stats, sample, starts)
        self.family = required(starts.family, Regresses, "This")
        self.rows = replace(self.rows, x=self.family.coordinates(sample.rows))
        self.rounding = np.r_[np.zeros(self.family.n_slopes), self.rounding]
        mean, covariance = self.family.joint(stats)
        self.covariance = covariance * guard(covariance)
        precision = blocks.inverse(self.covariance)
        gain = blocks.log_det(precision)[:, 0] - blocks.log_det(self.at.precision).sum(1)
        self.at = self.at._replace(mean=mean, precision=precision, log_det=self.at.log_det + gain)

    def cut(self, members: np.ndarray) -> Cut | None:
        rows = self.rows.take(members)
        return best_line_cut(rows.x, rows.weights, self.rounding, self.family.n_slopes)

    def edited(self, edits: list[Edit]) -> Start:
        joint, order = self._edited(edits)
        at = self.family.conditional(joint)
        # The old ones keep the digits that a tight line loses on the way.
        is_old = order < len(self.count)
        for name in ("mean", "slopes", "precision", "log_det"):
            getattr(at, name)[is_old] = getattr(self.stats.at, name)[order[is_old]]
        return at


class FactorSketch(EmbeddedSketch):
    """Of analysers that share their loadings. A factor may be the gap between two clusters."""

    def _axes(self, x: np.ndarray) -> np.ndarray:
        """Those of the loadings and the means, in which the shared covariance is the identity."""
        at, sd = self.stats.at, np.sqrt(self.starts.summary.spread)
        root = np.sqrt(at.precision[0])
        loadings = at.loadings[0] * root
        spanning = np.concatenate([loadings, (at.mean[1:] - at.mean[0]) * root])
        _, lengths, basis = np.linalg.svd(spanning, full_matrices=False)
        basis = basis[lengths > 1e-6]
        if len(basis) < 2:
            return super()._axes(x)
        loadings = loadings @ basis.T
        lower = np.linalg.cholesky(np.eye(len(basis)) + loadings.T @ loadings)
        return np.linalg.solve(lower, basis) * root * sd

    def cut(self, members: np.ndarray) -> Cut | None:
        rows = self.rows.take(members)
        cuts = super().cut(members), pursued_cut(rows.x, rows.weights, self.rounding)
        return max(filter(None, cuts), key=lambda cut: cut.z - cut.chance_z, default=None)


def sketch(stats: OwnStatistics, sample: DataPass, starts: Starts) -> Sketch:
    family = starts.family
    kind = Sketch if isinstance(family, Ellipsoids) else EmbeddedSketch
    if isinstance(family, Regresses):
        kind = LineSketch if family.n_slopes else DeconvolvedSketch
    if isinstance(family, LowRank) and family.is_tied:
        kind = FactorSketch
    return kind(stats, sample, starts)
