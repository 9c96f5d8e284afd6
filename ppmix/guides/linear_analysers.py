"""The conjugate factor of factor analysers with covariates."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ppmix.data.basis import Basis
from ppmix.distributions import Slopes
from ppmix.guides.factor import Learned, emit, register
from ppmix.guides.factor_analysers import FactorAnalysers
from ppmix.guides.trace import Trace


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class LinearAnalysers(FactorAnalysers):
    """`FactorAnalysers`, with slopes B_kjr ~ Normal(0, 1 / (slope_precision tau_j)).

    They are the loadings of the r whitened covariates, and follow the mean in each A_k.
    """

    slope_precision: float
    basis: Basis = field(compare=False)
    free_scale: np.ndarray  # (d,) as `Slopes` has it

    @property
    def _slope_precisions(self) -> np.ndarray:
        return np.full(self.basis.rank, self.slope_precision)

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        if "coefficients" not in trace.parameters or trace.parameters["loadings"].ndim == 2:
            return None
        latent = trace.find(trace.parameters["coefficients"], Slopes)
        if latent is None or latent.prior.slope_precision is None or latent.prior.loc is not None:
            return None
        prior, precision = latent.prior, np.asarray(latent.prior.slope_precision, dtype=float)
        is_on_psi = trace.close(np.asarray(prior.precisions), trace.parameters["precisions"][None])
        if not is_on_psi or np.ptp(precision) or precision[0] <= 0:
            return None
        return cls._read(
            trace,
            latent.site,
            slope_precision=float(precision[0]),
            basis=prior.basis,
            free_scale=np.asarray(prior.free_scale, dtype=float),
        )

    def claim(self, name: str, how: Learned) -> bool:
        return name == "slope_precision" or super().claim(name, how)

    def learn(self) -> Self:
        learned = super().learn()
        if (how := self.learned.get("slope_precision")) is None:
            return learned
        squares = self.q.squares().diagonal(axis1=1, axis2=2)[:, 1 : 1 + self.basis.rank]
        best = np.clip(len(self.unit) / squares.mean(), how.low, how.high)
        return replace(learned, slope_precision=float(best))

    def values(self) -> dict[str, np.ndarray]:
        slopes = self.q.coefficients[:, 1 : 1 + self.basis.rank].mT
        return super().values() | {self.sites[-1].name: self.basis.coefficients(slopes)}

    def _after_slopes(self, loadings: Any, root: np.ndarray, sd: Any) -> tuple[Any, np.ndarray]:
        """`loadings` and `root` are in units of the prior's sd."""
        r, unit = self.basis.rank, self.slope_precision**-0.5
        guide = Slopes(
            sd[None] ** -2,
            np.full(len(root), self.slope_precision),
            self.basis,
            self.free_scale,
            loc=unit * loadings[:, :r].mT,
            root=root[:, :r, :r],
        )
        offsets = self.basis.slopes(emit(self.sites[-1], guide)).mT / unit - loadings[:, :r]
        through = root[:, r:, :r] @ np.linalg.inv(root[:, :r, :r])
        return loadings[:, r:] + through @ offsets, root[:, r:, r:]
