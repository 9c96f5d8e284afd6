"""The statistics of regressions as vectors, whitened by the Fisher metric."""

from typing import Any

import numpy as np

from ppmix._util import blocks
from ppmix.families.elliptical.frame import FisherFrame
from ppmix.families.elliptical.records import Statistics


class LineFrame(FisherFrame):
    """The entries of a `FisherFrame`, after those of the design, which follow, and before

        L' (cross - first c') R^-T

    where c is the mean of a component's covariates at the frame's state, and R R' their scatter.
    """

    def __init__(self, stats: Statistics, guide: Any) -> None:
        super().__init__(stats, guide)
        self.n_followers += stats.design.size
        self.size += stats.design.size + stats.cross.size
        total = stats.design[:, 1:, :1]
        self.centre = total.mT / (stats.pull + 1)[:, None, None]
        scatter = stats.design[:, 1:, 1:] - total @ self.centre
        self.slope_root = np.linalg.cholesky(scatter + blocks.identity(total.shape[1]))

    def beyond(self, move: np.ndarray) -> Statistics | None:
        end = self.end
        design, rest, cross = np.split(move, [end.design.size, len(move) - end.cross.size])
        stats = super().beyond(rest)
        if stats is None:
            return None
        cross = blocks.times(self.inverse_root, cross.reshape(end.cross.shape))
        cross = cross @ self.slope_root.mT + (stats.first - end.first)[:, :, None] * self.centre
        design = end.design + design.reshape(end.design.shape)
        return stats._replace(design=design, cross=end.cross + cross)

    def _vector(self, stats: Statistics, shape: np.ndarray) -> np.ndarray:
        cross = blocks.times(self.root.mT, stats.cross - stats.first[:, :, None] * self.centre)
        cross = np.linalg.solve(self.slope_root, cross.mT).mT
        return np.concatenate([stats.design.ravel(), super()._vector(stats, shape), cross.ravel()])
