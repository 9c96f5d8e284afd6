"""The conjugate factors of factor analysers with covariates."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ppmix.data.basis import Basis
from ppmix.distributions import Slopes
from ppmix.guides.factor import Learned, emit, register
from ppmix.guides.factor_analysers import FactorAnalysers
from ppmix.guides.tied_analysers import TiedAnalysers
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

    @property
    def _slopes(self) -> slice:
        """Their place among the coefficients."""
        end = len(self._known_precisions)
        return slice(end - self.basis.rank, end)

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        if "coefficients" not in trace.parameters or trace.parameters["loadings"].ndim == 2:
            return None
        return cls._with_slopes(trace, trace.parameters["coefficients"])

    @classmethod
    def _with_slopes(cls, trace: Trace, coefficients: np.ndarray) -> Self | None:
        latent = trace.find(coefficients, Slopes)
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
        squares = self.q.squares().diagonal(axis1=1, axis2=2)[:, self._slopes]
        best = np.clip(len(self.unit) / squares.mean(), how.low, how.high)
        return replace(learned, slope_precision=float(best))

    def values(self) -> dict[str, np.ndarray]:
        slopes = self.q.coefficients[:, self._slopes].mT
        return super().values() | {self.sites[-1].name: self.basis.coefficients(slopes)}

    def means(self) -> dict[str, np.ndarray]:
        """With the (K, d) `intercepts`, at covariates of 0."""
        values = self.values()
        shift = values[self.sites[-1].name] @ self.basis.centre
        return values | {"intercepts": values[self.sites[2].name] - shift}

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


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class TiedLinearAnalysers(LinearAnalysers, TiedAnalysers):
    """`TiedAnalysers` with one B as well, so that the components differ only in their means."""

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        each = trace.parameters.get("coefficients")
        if each is None or trace.parameters["loadings"].ndim == 3 or (each != each[0]).any():
            return None
        return cls._with_slopes(trace, each[:1])

    def means(self) -> dict[str, np.ndarray]:
        """With the (K, d, p) `coefficients`, as any other regression has them."""
        means = super().means()
        return means | {"coefficients": means[self.sites[-1].name].repeat(self.n_means, 0)}
