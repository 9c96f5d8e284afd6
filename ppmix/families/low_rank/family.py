"""The family of factor analysers."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist
from scipy.special import ndtr

from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.distributions import LowRankMixture, NoiseBox, unwrap
from ppmix.distributions.dither import CELL_VARIANCE
from ppmix.distributions.low_rank import recorded_variance
from ppmix.families.base import Family, Likelihood, register
from ppmix.families.covariances import Covariances
from ppmix.families.low_rank import kernel
from ppmix.families.low_rank.records import OWN_FACTORS, TIED_FACTORS, Analysers
from ppmix.families.low_rank.start import common_factors, principal_factors
from ppmix.families.records import Counts, Request, Totals

_FIRST_NOISE_WEIGHT = 0.05


@register
@dataclass(frozen=True, eq=False)
class LowRank(Family):
    """Gaussians with covariances W_k W_k' + diag(psi). Its `terms` are `Analysers`."""

    roles = ("analysers",)
    takes_missing_cells = True

    n_columns: int
    most_rank: int
    noise: NoiseBox | None = None
    resolution: np.ndarray | None = None
    cell: np.ndarray | None = None  # (d,) steps that no predictive density is narrower than
    is_tied: bool = False  # whether the components share one W

    @property
    def structure_name(self) -> str:
        return TIED_FACTORS if self.is_tied else OWN_FACTORS

    def name(self, at: Analysers) -> str:
        return "factor analyser"

    def n_parameters(self, k: int) -> int:
        """The means and psi. The loadings are left out, since each component finds its rank."""
        return (k + 1) * self.n_columns

    # Reading a model

    @classmethod
    def read(cls, observed: dist.Distribution) -> Likelihood | None:
        return cls._of(observed) if type(observed) is LowRankMixture else None

    @classmethod
    def _of(cls, observed: LowRankMixture, **more: Any) -> Likelihood:
        names = ("means", "loadings", "precisions")
        parameters = {name: np.asarray(getattr(observed, name), dtype=float) for name in names}
        k, (rank, d) = len(parameters["means"]), parameters["loadings"].shape[-2:]
        noise = None if observed.noise is None else observed.noise.in_columns(d)
        steps = None if observed.resolution is None else np.full(d, observed.resolution, float)
        family = cls(d, rank, noise, steps, is_tied=parameters["loadings"].ndim == 2, **more)
        return Likelihood(family, k, np.asarray(observed.weights), parameters)

    def declared(self, observed: dist.Distribution, missing: bool) -> LowRankMixture:
        mixture = unwrap(observed)
        assert isinstance(mixture, LowRankMixture)
        mixture.missing = missing
        return mixture

    # The data pass

    def components(self, **expected: Any) -> Analysers:
        largest = expected["weight"].argmax()
        return Analysers(**expected, origin=expected["coefficients"][largest, 0])

    def terms(self, at: Analysers) -> Analysers:
        return at

    def prepare(self, at: Analysers, request: Request) -> tuple[kernel.Complete, kernel.Terms]:
        at = at.take(np.arange(len(at.weight))[request.slots])
        if self.cell is not None:
            variance = np.maximum(1 / at.precision, CELL_VARIANCE * self.cell**2)
            at = at._replace(precision=1 / variance)
        return self._arithmetic(at, request)

    def _arithmetic(self, at: Analysers, request: Request) -> tuple[kernel.Complete, kernel.Terms]:
        return kernel.prepare(at, self._rounding, request.holes)

    def statistics(
        self, at: Analysers, prepared: tuple[Any, Any], counts: Counts, sums: Any
    ) -> Totals:
        totals = Totals.of(at, counts, sums)
        squares = totals.sums["squares"] + np.outer(totals.mass, self._rounding)
        return totals._replace(sums=totals.sums | {"squares": squares})

    @property
    def _rounding(self) -> np.ndarray:
        """(d,) the variance of the dither."""
        return np.zeros(self.n_columns) if self.resolution is None else self.resolution**2 / 12

    # The search

    def guess(self, rows: Rows, k: int, summary: Summary) -> Analysers:
        factors = common_factors if self.is_tied else principal_factors
        coefficients, variance = factors(rows, k, self.most_rank, summary)
        size = coefficients.shape[1]
        return Analysers(
            weight=np.full(k, 1 / k),
            log_weight=np.full(k, -np.log(k)),
            coefficients=coefficients,
            doubt=np.zeros((k, size, size)),
            precision=np.tile(1 / variance, (k, 1)),
            log_gap=0.0,
            origin=summary.centre,
            log_noise=None if self.noise is None else float(np.log(_FIRST_NOISE_WEIGHT)),
        )

    def locations(self, at: Analysers) -> tuple[np.ndarray, np.ndarray]:
        return at.mean, np.sqrt(1 / at.precision + (at.loadings**2).sum(1))

    def rounding_error(self, stats: Totals) -> float:
        """It grows with the rows' distances from the origin, in units of psi."""
        return float(1e-14 * (stats.sums["squares"] * stats.at.precision).sum())

    # A finished fit

    def predictive(self, at: Analysers, cell: np.ndarray) -> tuple[Self, Analysers]:
        """The Gaussians with the predictive's moments: the doubt about A_k widens psi."""
        widening = 1 + np.trace(at.doubt, axis1=1, axis2=2) / self.n_columns
        variance = recorded_variance(np, widening[:, None] / at.precision, self.resolution)
        at = at._replace(precision=1 / variance, doubt=np.zeros_like(at.doubt), log_gap=0.0)
        return replace(self, resolution=None, cell=self.resolution), at

    def draw(self, terms: Analysers, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        x = rng.standard_normal((len(z), self.n_columns))
        for j, loadings in enumerate(terms.loadings):
            own = z == j
            factors = rng.standard_normal((own.sum(), len(loadings)))
            x[own] = terms.mean[j] + factors @ loadings + x[own] / np.sqrt(terms.precision[j])
        return x

    def covariances(self, terms: Analysers) -> Covariances:
        variance = recorded_variance(np, 1 / terms.precision, self.resolution)
        return Covariances(variance[..., None, None], terms.loadings)

    def moments(self, terms: Analysers) -> tuple[np.ndarray, np.ndarray]:
        return terms.mean.copy(), self.covariances(terms).dense()

    def cdf(
        self, at: Analysers, direction: np.ndarray, values: np.ndarray, extras: dict[str, Any]
    ) -> np.ndarray | None:
        variance = (1 / at.precision) @ direction**2 + ((at.loadings @ direction) ** 2).sum(1)
        return ndtr((values - (at.mean @ direction)[:, None]) / np.sqrt(variance)[:, None])

    def condition(self, at: Analysers, row: np.ndarray) -> tuple[Self, Analysers]:
        """The given cells make s Normal(V h, V), which moves the mean and narrows the loadings."""
        rest = np.isnan(row)
        weighted = at.loadings * np.where(rest, 0, at.precision)[:, None]
        covariance = np.linalg.inv(np.eye(at.loadings.shape[1]) + weighted @ at.loadings.mT)
        factors = covariance @ (weighted @ np.where(rest, 0, row - at.mean)[..., None])
        mean = at.mean[:, None] + factors.mT @ at.loadings
        loadings = np.linalg.cholesky(covariance).mT @ at.loadings
        family = replace(
            self,
            n_columns=int(rest.sum()),
            noise=self.noise and self.noise.given(row),
            cell=None if self.cell is None else self.cell[rest],
        )
        return family, at._replace(
            coefficients=np.concatenate([mean, loadings], axis=1)[..., rest],
            precision=at.precision[:, rest],
            origin=at.origin[rest],
        )

    def marginal(self, at: Analysers, kept: np.ndarray) -> tuple[Self, Analysers]:
        family = replace(
            self,
            n_columns=int(kept.sum()),
            noise=self.noise and self.noise.over(kept),
            cell=None if self.cell is None else self.cell[kept],
        )
        return family, at._replace(
            coefficients=at.coefficients[..., kept],
            precision=at.precision[:, kept],
            origin=at.origin[kept],
        )


def shares_loadings(family: Family) -> bool:
    """Whether its numeric columns are those of tied analysers."""
    return isinstance(family.of_amounts, LowRank) and family.of_amounts.is_tied
