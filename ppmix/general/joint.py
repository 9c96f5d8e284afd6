"""The log prior plus the log likelihood of the statistics, as a function of the coordinates."""

import numpy as np
from scipy.special import digamma

from ppmix.general.program import Evaluation, Program
from ppmix.guides import Statistics, Tilt

_FIRST_SHAPE = 5.0


class Joint:
    """Its cost does not depend on the number of rows.

    Args:
        with_jacobian: make it a density of the coordinates, not of the sites.
    """

    def __init__(
        self,
        program: Program,
        stats: Statistics,
        with_jacobian: bool = False,
        tilt: Tilt | None = None,
    ) -> None:
        self.program, self.origin = program, np.ascontiguousarray(stats.at.mean)
        self.flat, self.coefficients = program.zeros()
        by = self.coefficients
        by.log_prior[:] = 1
        by.log_jacobian[:] = [with_jacobian and not slot.is_param for slot in program.slots]
        if "weights" in program.roles:
            by.log_weight[:] = stats.share + (tilt.log_weight if tilt else 0)
        if "components" in program.roles:
            by.log_det[:] = stats.mass / 2 + (tilt.log_det if tilt else 0)
            by.precision[:] = -stats.second / 2
            by.pulled[:] = stats.first
            by.distance[:] = -stats.pull / 2
        if "tails" in program.roles:
            by.log_norm[:] = stats.mass
            by.shape[:], by.rate[:] = _scale_sums(stats)

    def __call__(self, points: np.ndarray) -> Evaluation:
        return self.program(points, self.flat, self.origin)


def _scale_sums(stats: Statistics) -> tuple[np.ndarray, np.ndarray]:
    """The sums of ln z and of -z. Without them, those that leave the tails where they are."""
    if stats.log_scale is not None:
        return stats.log_scale, -stats.pull
    at = stats.at
    shape, rate = (_FIRST_SHAPE, _FIRST_SHAPE) if at.shape is None else (at.shape, at.rate)
    return stats.mass * (digamma(shape) - np.log(rate)), -stats.mass * shape / rate
