"""The conjugate factor of factor analysers that share their loadings."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ppmix.families.low_rank.records import moved
from ppmix.families.records import OwnStatistics
from ppmix.guides.factor import emit, register
from ppmix.guides.factor_analysers import RATIOS, FactorAnalysers
from ppmix.guides.regressions import Regressions, ScaledColumns, posterior_covariance
from ppmix.guides.trace import Trace


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class TiedAnalysers(FactorAnalysers):
    """`FactorAnalysers` with one W, and so with one row of relevances.

    The guide is one regression of each column on (1, the K indicators of the component, s). Its
    coefficients are the centre c, the means less c, and the loadings.
    """

    n_means: int = field(default=0, compare=False)  # K, of the guide

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        is_tied = "coefficients" not in trace.parameters and trace.parameters["loadings"].ndim == 2
        return cls._read(trace) if is_tied else None

    @property
    def _known_precisions(self) -> np.ndarray:
        of_means = np.full(self.n_means, self.mean_precision)
        return np.r_[self._centre_ratio, of_means, self._slope_precisions]

    def _maps(self, rank: int) -> np.ndarray:
        """(K, 1 + R, 1 + K + R) from the one regression's coefficients to each component's."""
        k = self.n_means
        maps = np.tile(np.delete(np.eye(1 + k + rank), np.s_[1 : 1 + k], axis=0), (k, 1, 1))
        maps[:, 0, 1 : 1 + k] = np.eye(k)
        return maps

    @property
    def _rank(self) -> int:
        """The factors in use, with any known ones."""
        return self.q.slope.shape[1] - 1 - self.n_means

    # Updates

    def posterior(self, stats: OwnStatistics) -> Self:
        """`mean_precision`, then q, then the relevances. No step lowers the bound."""
        at, relevance = stats.at, self._relevance_at(stats.at)[0]
        sized = replace(self, n_means=len(stats.mass))
        maps = sized._maps(len(relevance))
        design = (maps.mT @ stats.sums["design"] @ maps).sum(0)
        cross = np.tensordot(maps, stats.sums["cross"], ((0, 1), (0, 1)))
        mean = self.mean - at.origin
        cross[0] += self._centre_ratio * mean
        gram = cross * at.precision[0] @ cross.T
        sized = replace(sized, mean_precision=sized._best_precision(design, gram, relevance))

        variance = np.r_[1 / sized._known_precisions[: 1 + sized.n_means], relevance]
        covariance = posterior_covariance(design[None], variance[None])
        fitted = covariance @ cross
        residual = stats.sums["squares"].sum(0) + self._centre_ratio * mean**2
        residual -= (fitted[0] * cross).sum(0)
        q = Regressions(
            coefficients=moved(fitted, at.origin),
            covariance=covariance,
            slope=np.zeros_like(variance[None]),
            centre=self.mean,
            centre_variance=0.0,
            shape=float(self.dof + stats.mass.sum()) / 2,
            rate=(self.scatter * self.unit + np.maximum(residual, 0)) / 2,
        )
        q = q.reparametrised(design[None], sized._known_precisions)
        return sized._with(q.only(q.in_use[:, 1:]))

    def _best_precision(self, design: np.ndarray, gram: np.ndarray, relevance: np.ndarray) -> float:
        """The `mean_precision` beta with the highest bound, once the coefficients have followed it.

        With c and W integrated out, the means have a precision with the eigenvalues p_i, and along
        its axes the linear terms b_i. `gram` is that of all linear terms. Twice the bound is

            sum_i d ln(beta / (beta + p_i)) + |b_i|^2 / (beta + p_i).
        """
        if (how := self.learned.get("mean_precision")) is None:
            return self.mean_precision
        means = slice(1, 1 + self.n_means)
        variance = np.r_[1 / self._centre_ratio, np.zeros(self.n_means), relevance]
        others = posterior_covariance(design[None], variance[None])[0]
        left = np.eye(len(design))[means] - design[means] @ others
        p, axes = np.linalg.eigh(left @ design[:, means])
        squares = np.vecdot(axes.T @ left @ gram, axes.T @ left)
        beta = np.clip(self.mean_precision * RATIOS, how.low, how.high)[:, None]
        total = beta + np.maximum(p, 0)
        bound = (len(self.unit) * np.log(beta / total) + squares / total).sum(1)
        return float(beta[bound.argmax(), 0])

    def _centre_squares(self) -> Any:
        offset = self.q.coefficients[0, 0] - self.mean
        return self.q.precision * offset**2 + self.q.covariance[0, 0, 0]

    def _rows(self, stats: OwnStatistics) -> np.ndarray:
        return stats.mass.sum(keepdims=True)

    def take(self, order: np.ndarray) -> Self:
        if self.q is None:
            return self
        k = self.n_means
        kept = np.r_[0, 1 + np.arange(k)[order], 1 + k + np.arange(self._rank)]
        q = self.q.mapped(np.eye(1 + k + self._rank)[None, kept])
        return replace(self, q=q, n_means=len(order))

    # What the guide says

    def expected(self) -> dict[str, Any]:
        one, maps = super().expected(), self._maps(self._rank)
        return one | {
            "coefficients": maps @ one["coefficients"],
            "doubt": maps @ one["doubt"] @ maps.mT,
            "precision": np.tile(self.q.precision, (self.n_means, 1)),
        }

    def _centre_penalty(self) -> float:
        """Here c is one of the coefficients."""
        return 0.0

    def _as_sites(self) -> Regressions:
        """Over c, the means themselves and the loadings in units of their prior's sd."""
        m = 1 + self.n_means
        to_sites = np.diag(np.r_[np.ones(m), self._variance[0, m:] ** -0.5])
        to_sites[:m, 0] = 1
        return self.q.mapped(to_sites[None])

    def values(self) -> dict[str, np.ndarray]:
        scales, centre, means, unit = self.sites[:4]
        coefficients = self._as_sites().coefficients
        loadings = coefficients[:, len(self._known_precisions) :]
        unused = self.relevance.shape[1] - loadings.shape[1]
        return {
            scales.name: self.q.precision * self.unit,
            centre.name: coefficients[0, 0],
            means.name: coefficients[0, 1 : 1 + self.n_means],
            unit.name: np.pad(loadings, [(0, 0), (0, unused), (0, 0)]),
        }

    def sample(self) -> None:
        """The sites in turn, each given those before it. An unused factor keeps the prior."""
        scales_site, centre_site, means_site, unit_site = self.sites[:4]
        q, m = self._as_sites(), 1 + self.n_means
        sd = (emit(scales_site, dist.Gamma(q.shape, q.rate / self.unit)) / self.unit) ** -0.5
        used, size = q.slope.shape[1], len(self._known_precisions) + self.relevance.shape[1]
        root = np.eye(size)
        root[:used, :used] = np.linalg.cholesky(q.covariance[0])
        loc = np.pad(q.coefficients[0], [(0, size - used), (0, 0)])

        centre = emit(centre_site, dist.Normal(loc[0], root[0, 0] * sd))
        given = loc[1:m] + root[1:m, :1] / root[0, 0] * (centre - loc[0])
        means = emit(means_site, ScaledColumns(given, root[1:m, 1:m], sd))
        offsets = jnp.vstack([centre, means]) - loc[:m]
        given = loc[m:] + root[m:, :m] @ np.linalg.inv(root[:m, :m]) @ offsets
        loadings, root = self._after_slopes(given[None], root[None, m:, m:], sd)
        emit(unit_site, ScaledColumns(loadings, root, sd))
