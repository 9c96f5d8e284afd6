"""The change of coordinates that a message length needs.

The Fisher information is that of the weights, means and precisions, so the prior must be their
density too. Coordinates beyond those are hyper-parameters, and are held at their mode.
"""

import numpy as np
from scipy.linalg import qr

from ppmix._reading.general import newton
from ppmix._reading.general.joint import Joint
from ppmix._reading.general.program import Program

_MOST_PARAMETERS = 3000


class Chart:
    """The free weights, means and precisions, and as many coordinates that determine them.

    `rows` are their positions among the features, and `columns` those of the coordinates.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        structure = program.run.elliptical.structure
        where = program.positions
        precisions = where.precision
        if "components" in program.roles:
            for axis in structure.shared_axes:
                precisions = precisions.take([0], axis)
            precisions = precisions[(..., *np.tril_indices(precisions.shape[-1]))]
        # Constants drop out, if the Fisher information does not count them for each component.
        weights = where.weight[:-1]
        precisions = precisions.ravel()
        weights = weights[program.jacobian(program.generic, weights).any(1)]
        if program.k == 1 or structure.is_tied:
            precisions = precisions[program.jacobian(program.generic, precisions).any(1)]
        self.rows = np.concatenate([weights, where.offset.ravel(), precisions])
        if len(self.rows) > _MOST_PARAMETERS:
            raise ValueError(
                f"MML under a prior that is not conjugate takes up to {_MOST_PARAMETERS:,} "
                f"parameters, not {len(self.rows):,}. Use objective='vb' or 'map'."
            )
        self.columns = self._columns()
        slot = program.each_coordinate(list(range(len(program.slots))))
        self.slots = np.isin(np.arange(len(program.slots)), slot[self.columns]) & program.is_latent

    @classmethod
    def of(cls, program: Program) -> "Chart":
        program.chart = program.chart or cls(program)
        return program.chart

    def _columns(self) -> np.ndarray:
        """By a pivoted QR of the Jacobian, which prefers the components' own coordinates."""
        program = self.program
        n = len(self.rows)
        if not n:
            return self.rows
        jacobian = program.jacobian(program.generic, self.rows)
        for axis in (1, 0, 1, 0):
            jacobian /= np.maximum(np.linalg.norm(jacobian, axis=axis, keepdims=True), 1e-300)
        if n <= program.size:
            upper, columns = qr(
                jacobian * np.where(program.is_own, 1, 1e-3), mode="r", pivoting=True
            )
            if abs(upper[n - 1, n - 1]) > 1e-12:
                return columns[:n]
        raise ValueError(
            f"MML needs free means and a full, diagonal, spherical or tied covariance, but sites "
            f"{sorted(program.names)} fix or tie them in another way. Use objective='vb' or 'map'."
        )

    def log_volume(self, point: np.ndarray) -> float:
        """ln|d(parameters) / d(coordinates)|."""
        return float(np.linalg.slogdet(self.program.jacobian(point, self.rows)[:, self.columns])[1])

    def mode(
        self, joint: Joint, centre: np.ndarray, root: newton.Arrow
    ) -> tuple[newton.Summit, float]:
        """A step up joint - log_volume, and ln|d(parameters) / d(sites)| where it ends."""
        joint.coefficients.log_jacobian[self.slots] = 1
        volume, slope = self._linearised(centre, 1e-4 * root.row_norms())

        def tangent(points: np.ndarray) -> newton.Evaluation:
            values, gradients, _ = joint(points)
            return newton.Evaluation(values - (points - centre) @ slope, gradients - slope)

        summit = newton.mode(tangent, centre, root)
        before = joint(centre[None]).values[0] - volume
        for size in (1, 0.4, 0.1, 0.01, 0):
            point = centre + size * (summit.centre - centre)
            found = joint(point[None])
            volume = self.log_volume(point)
            if np.isfinite(volume) and found.values[0] - volume >= before:
                break
        summit = newton.Summit(point, summit.root, found.values[0], found)
        return summit, volume - found.features.log_jacobian[self.slots].sum()

    def _linearised(self, point: np.ndarray, steps: np.ndarray) -> tuple[float, np.ndarray]:
        """`log_volume` and its gradient, sum_j d/du_j (row j of J^-1 times J), by differences."""
        program, columns = self.program, self.columns
        jacobian = program.jacobian(point, self.rows)
        inverse = np.linalg.inv(jacobian[:, columns])
        flat = program.zeros(len(columns))[0]
        flat[:, self.rows] = inverse
        moved = np.tile(point, (len(columns), 1))
        moved[np.arange(len(columns)), columns] += steps[columns]
        change = program(moved, flat, program.no_origin).gradients - inverse @ jacobian
        slope = (change / steps[columns, None]).sum(0)
        return float(np.linalg.slogdet(jacobian[:, columns])[1]), slope
