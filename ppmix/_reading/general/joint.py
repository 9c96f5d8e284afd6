"""Between the data pass and the features: statistics as their coefficients, and the way back."""

from typing import Any

import numpy as np
from scipy.special import digamma, gammaln

from ppmix._reading.general.features import Features
from ppmix._reading.general.newton import Evaluation
from ppmix._reading.general.program import Program
from ppmix._util import blocks
from ppmix.guides import Statistics, Tilt, wishart
from ppmix.guides.tails import FIRST_SHAPE
from ppmix.guides.weights import expected_weights


class Joint:
    """The log prior plus the log likelihood of the statistics, at a cost that is free of N.

    With each mean's offset e from the origin, the components' part of that likelihood is

        sum_k  mass / 2 ln|T| - tr(second T) / 2 + first' T e - pull / 2 e' T e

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
        self.program = program
        self.origin = np.ascontiguousarray(stats.at.mean)
        self.flat, self.coefficients = program.zeros()
        by = self.coefficients
        by.log_prior[:] = 1
        if with_jacobian:
            by.log_jacobian[program.is_latent] = 1
        if "weights" in program.roles:
            by.log_weight[:] = stats.share + (tilt.log_weight if tilt else 0)
        if "components" in program.roles:
            by.log_det[:] = stats.mass / 2 + (tilt.log_det if tilt else 0)
            by.precision[:] = -stats.second / 2
            by.weighted_offset[:] = stats.first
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
    shape, rate = (FIRST_SHAPE, FIRST_SHAPE) if at.shape is None else (at.shape, at.rate)
    return stats.mass * (digamma(shape) - np.log(rate)), -stats.mass * shape / rate


def expected_from(mean: Features, stats: Statistics) -> dict[str, Any]:
    """The fields of `Components` that give each row its average log density."""
    if not np.isfinite(np.concatenate([part.ravel() for part in mean.of_mixture])).all():
        raise np.linalg.LinAlgError("the parameters are not finite")
    found: dict[str, Any] = {}
    if mean.weight.size:
        noise = len(mean.weight) > len(stats.count)
        found |= expected_weights(mean.weight, mean.log_weight, noise)
    if mean.precision.size:
        precision = (mean.precision + mean.precision.mT) / 2
        shift = blocks.apply(blocks.inverse(precision), mean.weighted_offset)
        found |= {
            "mean": stats.at.mean + shift,
            "precision": precision,
            "log_det": mean.log_det,
            "excess": np.maximum(mean.distance - np.vecdot(shift, mean.weighted_offset), 0),
            "dof": None,
        }
    if mean.shape.size:
        slack = mean.shape * np.log(mean.rate) - gammaln(mean.shape) - mean.log_norm
        found |= {"shape": mean.shape, "rate": mean.rate, "slack": slack}
    return found


def predictive_dof(expected: dict[str, Any]) -> dict[str, Any]:
    """`Components.dof`, from the Wishart with the same ln|E T| - E ln|T|, if T is uncertain."""
    if "precision" not in expected:
        return {}
    _, n_blocks, size, _ = expected["precision"].shape
    gap = (blocks.log_det(expected["precision"]).sum(1) - expected["log_det"]) / n_blocks
    if not (gap > 1e-9).all():
        return {}
    student_dof = size * (size + 1) / (2 * gap)
    for _ in range(20):
        dof = student_dof + size - 1
        student_dof = student_dof * np.sqrt(
            (size * np.log(dof / 2) - wishart.multi_digamma(dof, size)) / gap
        )
    return {"dof": student_dof}
