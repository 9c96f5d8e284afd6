"""The conjugate factor of a mixture of factor analysers. `ppmix.models.low_rank` has the prior."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.optimize import brentq
from scipy.special import digamma, gammaln

from ppmix.families.low_rank.records import Analysers, moved
from ppmix.families.records import OwnStatistics
from ppmix.guides.abilities import Learns
from ppmix.guides.factor import Factor, Learned, Tilt, emit, register
from ppmix.guides.regressions import Regressions, ScaledColumns, posterior_covariance
from ppmix.guides.trace import Latent, Site, Trace

# A factor that adds fewer nats than this is on its way out.
_LEAST_WORTH = 1e-3
# While a step changes ln psi by more than this, a weak factor may yet come to pay.
_STEADY = 0.01
# The ratios to its present value at which `mean_precision` is tried.
RATIOS = np.exp(np.r_[0, np.geomspace(1e-4, 10, 30), -np.geomspace(1e-4, 10, 30)])


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class FactorAnalysers(Learns):
    """The prior below, with `Regressions` as its guide. Each component finds its own rank.

    tau_j unit_j ~ Gamma(dof / 2, scatter / 2)
    c_j          ~ Normal(mean_j, 1 / (centre_precision scatter tau_j))
    mean_kj      ~ Normal(c_j, 1 / (mean_precision tau_j))
    W_kjr        ~ Normal(0, relevance_kr / tau_j)
    """

    roles = ("analysers",)

    dof: float
    scatter: float
    unit: np.ndarray  # (d,)
    mean: np.ndarray  # (d,)
    centre_precision: float
    mean_precision: float
    relevance: np.ndarray  # (K, the largest rank allowed), always learned

    @property
    def _centre_ratio(self) -> float:
        """The prior precision of c over tau."""
        return self.centre_precision * self.scatter

    @property
    def _slope_precisions(self) -> np.ndarray:
        """(r,) over tau, of the loadings of known factors. Those come first, and always stay."""
        return np.zeros(0)

    @property
    def _known_precisions(self) -> np.ndarray:
        """(m,) over tau, of all the coefficients that come before the loadings."""
        return np.r_[self.mean_precision, self._slope_precisions]

    # Reading a model

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        is_plain = "coefficients" not in trace.parameters and trace.parameters["loadings"].ndim == 3
        return cls._read(trace) if is_plain else None

    @classmethod
    def _read(cls, trace: Trace, *more_sites: Site, **more: Any) -> Self | None:
        loadings, precision = trace.parameters["loadings"], trace.parameters["precisions"]
        loadings = np.array(loadings, ndmin=3)
        normals = trace.of_type(dist.Normal)
        scales = _of_shape(trace.of_type(dist.Gamma), precision.shape)
        centre = _of_shape(normals, precision.shape)
        unit = _of_shape(normals, loadings.shape)
        means = _of_shape(normals, trace.means.shape)
        if scales is None or centre is None or unit is None or means is None:
            return None

        def ratio(latent: Latent) -> np.ndarray:
            """The prior's precision over tau."""
            return np.asarray(latent.prior.scale, dtype=float) ** -2 / precision

        shape, rate = scales.parameter("concentration"), scales.parameter("rate")
        size = np.vecdot(unit.value, unit.value * precision)
        relevance = np.vecdot(loadings, loadings * precision) / np.maximum(size, 1e-300)
        expected = [
            (ratio(centre), ratio(centre).flat[0]),
            (ratio(means), ratio(means).flat[0]),
            (ratio(unit), 1.0),
            (means.value, trace.means),
            (means.prior.loc, centre.value),
            (loadings, np.sqrt(relevance)[..., None] * unit.value),
        ]
        if shape.ndim or rate.ndim or unit.parameter("loc").any():
            return None
        if not all(np.allclose(*pair, rtol=trace.tolerance, atol=0) for pair in expected):
            return None
        return cls(
            sites=(scales.site, centre.site, means.site, unit.site, *more_sites),
            dof=2 * float(shape),
            scatter=2 * float(rate),
            unit=scales.value / precision,
            mean=np.broadcast_to(centre.parameter("loc"), precision.shape),
            centre_precision=float(ratio(centre).flat[0] / (2 * rate)),
            mean_precision=float(ratio(means).flat[0]),
            relevance=relevance,
            **more,
        )

    def hyper_parameters(self) -> dict[str, Any]:
        """Relevances that are all equal count as one, so that a reading serves every K."""
        first = self.relevance.flat[0]
        is_even = np.allclose(self.relevance, first, rtol=1e-9, atol=0)
        return super().hyper_parameters() | ({"relevance": first} if is_even else {})

    def claim(self, name: str, how: Learned) -> bool:
        if name == "relevance":
            return how.low == 0 and how.high == np.inf and not np.any(how.intercept)
        return name in ("dof", "scatter", "mean_precision")

    def follow(self, how: Learned, value: np.ndarray, moved: Factor) -> None:
        """Each of its params feeds one field."""

    def inherit(self, other: Factor) -> Self:
        """The relevances are left out: an update takes them from the statistics."""
        names = self.learned.keys() - {"relevance"}
        return replace(self, **{name: getattr(other, name) for name in names})

    def params(self) -> dict[str, np.ndarray]:
        values = {}
        for name, how in self.learned.items():
            # The relevances have a row for each component, however many the model was read with.
            intercept = 0 if name == "relevance" else how.intercept
            values[how.site] = np.asarray((getattr(self, name) - intercept) / how.slope)
        return values

    @property
    def n_learned(self) -> int:
        return len(self.learned) - 1 + int(np.count_nonzero(self.relevance))

    # Updates

    def posterior(self, stats: OwnStatistics) -> Self:
        """`mean_precision`, then q, then the relevances. No step lowers the bound."""
        relevance = self._relevance_at(stats.at)
        beta = self._best_mean_precision(stats, relevance)
        q = self._regressed(stats, np.column_stack([np.full(len(relevance), 1 / beta), relevance]))
        q = q.reparametrised(stats.sums["design"], np.r_[beta, self._slope_precisions])
        return replace(self, mean_precision=beta)._with(q.only(q.in_use[:, 1:]))

    def _relevance_at(self, at: Analysers) -> np.ndarray:
        """(K, R) those that suit these components best, after the prior's own for any slopes."""
        if "relevance" not in self.learned:
            raise ValueError("The loadings' relevance must be a non-negative numpyro.param.")
        doubt = at.doubt.diagonal(axis1=1, axis2=2)[:, 1:]
        relevance = (np.vecdot(at.loadings**2, at.precision[:, None]) + doubt) / len(self.unit)
        relevance[:, : len(self._slope_precisions)] = 1 / self._slope_precisions
        return relevance

    def _regressed(self, stats: OwnStatistics, variance: np.ndarray) -> Regressions:
        """The conjugate update, from the (K, 1 + R) prior variances of A in units of psi."""
        design, cross = stats.sums["design"], stats.sums["cross"]
        origin, beta = stats.at.origin, 1 / variance[0, 0]
        covariance = posterior_covariance(design, variance)
        fitted = covariance @ cross  # where c is at the origin
        slope = beta * covariance[:, 0]
        mean = self.mean - origin
        centre_variance = 1 / (self._centre_ratio + np.vecdot(slope, design[:, 0]).sum())
        centre = centre_variance * (self._centre_ratio * mean + beta * fitted[:, 0].sum(0))
        residual = stats.sums["squares"].sum(0) - np.einsum("krj,krj->j", fitted, cross)
        residual += self._centre_ratio * mean**2 - centre**2 / centre_variance
        return Regressions(
            coefficients=moved(fitted + slope[..., None] * centre, origin),
            covariance=covariance,
            slope=slope,
            centre=origin + centre,
            centre_variance=float(centre_variance),
            shape=float(self.dof + stats.mass.sum()) / 2,
            rate=(self.scatter * self.unit + np.maximum(residual, 0)) / 2,
        )

    def _best_mean_precision(self, stats: OwnStatistics, relevance: np.ndarray) -> float:
        """The beta with the highest bound once A and c have followed it, which EM only crawls to.

        With the loadings integrated out, mean k has the precision p_k and the linear term b_k.
        With t = beta / (beta + p) and P = centre_precision scatter + t'p, twice the bound is

            sum_k (d ln t_k + |b_k|^2 / (beta + p_k)) - d ln P + |sum_k t_k b_k|^2 / P.
        """
        if (how := self.learned.get("mean_precision")) is None:
            return self.mean_precision
        design, cross = stats.sums["design"], stats.sums["cross"]
        through = design[:, :1, 1:] @ posterior_covariance(design[:, 1:, 1:], relevance)
        p = np.maximum(design[:, 0, 0] - (through @ design[:, 1:, :1])[:, 0, 0], 0)
        b = cross[:, 0] - (through @ cross[:, 1:])[:, 0] - np.outer(p, self.mean - stats.at.origin)
        gram, d = b * stats.at.precision[0] @ b.T, len(self.unit)
        beta = np.clip(self.mean_precision * RATIOS, how.low, how.high)[:, None]
        t = beta / (beta + p)
        pooled = self._centre_ratio + t @ p
        bound = (d * np.log(t) + gram.diagonal() / (beta + p)).sum(1)
        bound += np.vecdot(t @ gram, t) / pooled - d * np.log(pooled)
        return float(beta[bound.argmax(), 0])

    def _with(self, q: Regressions) -> Self:
        """With this guide, and the relevances that suit it best."""
        found = q.squares().diagonal(axis1=1, axis2=2) / len(self.unit)
        found = found[:, len(self._known_precisions) :]
        relevance = np.zeros((len(found), self.relevance.shape[1]))
        relevance[:, : found.shape[1]] = found
        return replace(self, q=q, relevance=relevance)

    def learn(self) -> Self:
        """The Gamma prior of the precisions, whose `scatter` is also in the prior of c."""
        dof, scatter = self.dof, self.scatter
        centre_squares = self._centre_squares()
        mean = np.mean(self.q.precision * self.unit + self.centre_precision * centre_squares)
        log_mean = np.mean(digamma(self.q.shape) - np.log(self.q.rate / self.unit))
        scatter_how = self.learned.get("scatter")

        def best_scatter(dof: float) -> float:
            if scatter_how is None:
                return scatter
            return float(np.clip((dof + 1) / mean, scatter_how.low, scatter_how.high))

        def slope(dof: float) -> float:
            return float(np.log(best_scatter(dof) / 2) + log_mean - digamma(dof / 2))

        if how := self.learned.get("dof"):
            low, high = max(how.low, 1e-9), min(how.high, 1e9)
            dof = high if slope(high) >= 0 else low if slope(low) <= 0 else brentq(slope, low, high)
        return replace(self, dof=dof, scatter=best_scatter(dof))

    def _centre_squares(self) -> Any:
        """(d,) E tau (c - its prior's mean)^2."""
        return self.q.precision * (self.q.centre - self.mean) ** 2 + self.q.centre_variance

    def _rows(self, stats: OwnStatistics) -> np.ndarray:
        """Those behind each W."""
        return stats.mass

    def leap(self, stats: OwnStatistics, factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        """Drop the factors that do not pay. Updates would shrink them for ever."""
        if np.abs(np.log(self.q.precision / stats.at.precision[0])).mean() > _STEADY:
            return factors
        kept = self.q.worth(self._rows(stats)) > _LEAST_WORTH
        kept[:, : len(self._known_precisions) - 1] = True
        if np.array_equal(kept, self.q.in_use[:, 1:]):
            return factors
        return tuple(self._with(self.q.only(kept)) if f is self else f for f in factors)

    def has_joint_mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> bool:
        return False

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> NoReturn:
        raise ValueError(
            "A covariance with factors needs objective='vb': the loadings and their relevance have "
            "no joint mode, so a point estimate cannot find the ranks."
        )

    def take(self, order: np.ndarray) -> Self:
        if self.q is None:
            return self
        return replace(self, q=self.q.take(order), relevance=self.relevance[order])

    # What the guide says

    def expected(self) -> dict[str, Any]:
        q, d = self.q, len(self.unit)
        return {
            "coefficients": q.coefficients,
            "doubt": q.doubt(),
            "precision": np.tile(q.precision, (len(q.slope), 1)),
            "log_gap": float(d * (digamma(q.shape) - np.log(q.shape))),
        }

    def penalty(self) -> float:
        """KL(q || prior) of tau, of c given tau, and of A given both."""
        q, d = self.q, len(self.unit)
        shape, rate = self.dof / 2, self.scatter * self.unit / 2
        of_tau = (q.shape - shape) * digamma(q.shape) - gammaln(q.shape) + gammaln(shape)
        of_tau += shape * np.log(q.rate / rate) + q.shape * (rate / q.rate - 1)

        squares = q.squares().diagonal(axis1=1, axis2=2)[q.in_use]
        log_det = np.linalg.slogdet(self._unit_covariance())[1]
        of_coefficients = (squares / self._variance[q.in_use] - d).sum() - d * log_det.sum()
        return float(of_tau.sum() + self._centre_penalty() + of_coefficients / 2)

    def _centre_penalty(self) -> float:
        """The KL of c given tau."""
        d, narrowing = len(self.unit), self._centre_ratio * self.q.centre_variance
        squares = self._centre_ratio * self._centre_squares().sum()
        return float(squares - d * (1 + np.log(narrowing))) / 2

    @property
    def _variance(self) -> np.ndarray:
        """(K, 1 + R) the prior variances of A in units of psi, with 1 for an unused factor."""
        k, size = self.q.slope.shape
        known = np.tile(1 / self._known_precisions, (k, 1))
        variance = np.c_[known, self.relevance][:, :size]
        return np.where(self.q.in_use, variance, 1)

    def _unit_covariance(self) -> np.ndarray:
        """That of A in units of its prior's. An unused factor keeps the prior."""
        sd = np.sqrt(self._variance)
        unused = np.eye(sd.shape[1]) * ~self.q.in_use[:, None]
        return self.q.covariance / (sd[:, :, None] * sd[:, None]) + unused

    def values(self) -> dict[str, np.ndarray]:
        scales, centre, means, unit = self.sites[:4]
        m = len(self._known_precisions)
        loadings = self.q.coefficients[:, m:] / np.sqrt(self._variance[:, m:, None])
        unused = self.relevance.shape[1] - loadings.shape[1]
        return {
            scales.name: self.q.precision * self.unit,
            centre.name: self.q.centre,
            means.name: self.q.coefficients[:, 0],
            unit.name: np.pad(loadings, [(0, 0), (0, unused), (0, 0)]),
        }

    def sample(self) -> None:
        """The sites in turn, each given those before it."""
        q, (scales_site, centre_site, means_site, unit_site) = self.q, self.sites[:4]
        sd = (emit(scales_site, dist.Gamma(q.shape, q.rate / self.unit)) / self.unit) ** -0.5
        centre = emit(centre_site, dist.Normal(q.centre, sd * np.sqrt(q.centre_variance)))
        expected = q.coefficients + q.slope[..., None] * (centre - q.centre)
        mean_sd = np.sqrt(q.covariance[:, :1, 0]) * sd
        means = emit(means_site, dist.Normal(expected[:, 0], mean_sd))

        # The rest of a Cholesky factor is that of the loadings, given the means.
        root = np.linalg.cholesky(self._unit_covariance())
        loadings = expected[:, 1:] / np.sqrt(self._variance[:, 1:, None])
        loadings += root[:, 1:, :1] * (sd * (means - expected[:, 0]) / mean_sd)[:, None]
        loadings, root = self._after_slopes(loadings, root[:, 1:, 1:], sd)
        (k, rank), used = self.relevance.shape, loadings.shape[1]
        tril = np.tile(np.eye(rank), (k, 1, 1))
        tril[:, :used, :used] = root
        loadings = jnp.pad(loadings, [(0, 0), (0, rank - used), (0, 0)])
        emit(unit_site, ScaledColumns(loadings, tril, sd))

    def _after_slopes(self, loadings: Any, root: np.ndarray, sd: Any) -> tuple[Any, np.ndarray]:
        """Emit any slopes. Returns the mean and the Cholesky factor of the rest, given those."""
        return loadings, root


def _of_shape(latents: list[Latent], shape: tuple[int, ...]) -> Latent | None:
    return next((latent for latent in latents if latent.site.shape == shape), None)
