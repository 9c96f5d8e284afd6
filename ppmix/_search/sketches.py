"""The sketches of errors and covariates, and the choice of one for a family."""

from dataclasses import replace

import numpy as np

from ppmix._search.embedded_sketch import EmbeddedSketch
from ppmix._search.factor_sketch import FactorSketch
from ppmix._search.sketch import Edit, Sketch, guard
from ppmix._search.starts import Start, Starts
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.cuts import Cut
from ppmix.data.lines import best_line_cut
from ppmix.data.residuals import reliable_weights
from ppmix.families import Family
from ppmix.families.abilities import Ellipsoids, Regresses, required
from ppmix.families.low_rank.family import shares_loadings
from ppmix.families.records import OwnStatistics

_MOST_DENSE_COLUMNS = 128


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


def moves_lines(family: Family) -> bool:
    """Whether these are regressions that a `LineSketch` suits. It gives each a d x d matrix."""
    is_small = family.block_size > 1 or family.n_columns <= _MOST_DENSE_COLUMNS
    return isinstance(family, Regresses) and family.n_slopes > 0 and is_small


def sketch(stats: OwnStatistics, sample: DataPass, starts: Starts) -> Sketch:
    family = starts.family
    kind = Sketch if isinstance(family, Ellipsoids) else EmbeddedSketch
    if moves_lines(family):
        kind = LineSketch
    elif isinstance(family, Regresses) and not family.n_slopes:
        kind = DeconvolvedSketch
    if shares_loadings(family):
        kind = FactorSketch
    return kind(stats, sample, starts)
