"""Coordinates for the covariates in which neither their units nor their overlap matter."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ppmix.data.rows import Rows

# Of a direction of the correlation matrix. Rounding alone leaves about a hundredth of this.
_LEAST_VARIANCE = 1e-13
_LEAST_RELATIVE_SD = 1e-14


@dataclass(frozen=True, eq=False)
class Basis:
    """u = whitening[:rank] (c - centre) has mean 0 and unit covariance over the fitted rows.

    Constant and collinear covariates leave p - rank directions in which those rows do not vary.
    A regression has no slope in them.
    """

    centre: np.ndarray  # (p,)
    whitening: np.ndarray  # (p, p)
    colouring: np.ndarray  # (p, p) its inverse
    rank: int

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """Of the covariates of all the rows, by their weights."""
        covariates = Rows(rows.extras["covariates"], rows.weight)
        # Measured from one of its values, a constant is exactly 0.
        origin = np.asarray(covariates.x[int(rows.weights.argmax())], dtype=float)
        total = rows.weights.sum()
        shift = sum(batch.weight @ (batch.x - origin) for batch in covariates.batches()) / total
        covariance = np.zeros((len(origin), len(origin)))
        for batch in covariates.batches():
            centred = batch.x - origin - shift
            covariance += centred.T * (batch.weight / total) @ centred
        centre = origin + shift
        sd = np.sqrt(covariance.diagonal())
        varies = sd > _LEAST_RELATIVE_SD * np.abs(centre)
        unit = np.where(varies, sd, np.where(centre, np.abs(centre), 1))
        correlation = covariance / np.outer(unit, unit) * np.outer(varies, varies)
        variance, axes = (part[..., ::-1] for part in np.linalg.eigh(correlation))
        is_real = variance > _LEAST_VARIANCE
        width = np.sqrt(np.where(is_real, variance, 1))
        colouring = unit[:, None] * axes * width
        return cls(centre, (axes / width).T / unit, colouring, int(is_real.sum()))

    def whitened(self, covariates: Any) -> Any:
        """(n, rank) from (n, p)."""
        return (covariates - self.centre) @ self.whitening[: self.rank].T

    def coefficients(self, slopes: Any) -> Any:
        """(..., p) in the covariates' own units, from (..., rank) slopes on the whitened ones."""
        return slopes @ self.whitening[: self.rank]

    def slopes(self, coefficients: Any) -> Any:
        """The inverse of `coefficients`."""
        return coefficients @ self.colouring[:, : self.rank]
