"""Factors for the Gamma(shape, rate) prior on a Student-t's latent scales, with shape = df / 2.

q(shape) and q(rate) are Gamma. E ln Gamma(shape) has no closed form, so it is bounded by
Jensen's inequality on the concave ln Gamma(a) - a ln a + ln a. The bound costs each row a
`slack`, about 0.25 nat for a whole component, and the ELBO stays a true lower bound.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import numpyro.distributions as dist
from scipy.special import digamma, gammaln, zeta

from ppmix.families.elliptical.records import Statistics
from ppmix.families.records import Array
from ppmix.guides.abilities import Rescales
from ppmix.guides.factor import Constant, Factor, Tilt, emit, emit_point, register
from ppmix.guides.trace import Latent, Trace, shared

FIRST_SHAPE = 5.0
# A scale collapses where over (df + q) / (df + d) of the rows lie in q of d dimensions.
# Below the Cauchy's df of 1, a few ties would be enough.
_SHAPE_LIMITS = (0.5, 1e5)
_NEWTON_STEPS = 4


class Tails(NamedTuple):
    """The (K,) means of q(shape) and q(rate), and their own Gamma shapes: None at a point."""

    shape: np.ndarray
    rate: np.ndarray
    shape_evidence: np.ndarray | None = None
    rate_evidence: np.ndarray | None = None


def _log_gap(evidence: np.ndarray | None) -> Array:
    """ln E y - E ln y for a Gamma variable."""
    return 0.0 if evidence is None else np.log(evidence) - digamma(evidence)


def _rescale(
    stats: Statistics,
    factors: tuple[Factor, ...],
    shape: np.ndarray,
    rate_terms: tuple[float, np.ndarray] | None = None,
) -> tuple[tuple[Factor, ...], Array]:
    """Trade the size of T against that of the latent scales, along which plain updates crawl.

    Each T is multiplied by the t that is returned, and the latent scales z are divided by it. With
    the P and C of `Rescales.scale_terms`, t maximises

        (P - shape sum w) ln t - C t - shape (sum w z) / t

    A free rate grows by t too, and has its own P and C in `rate_terms`. Then t = sum P / sum C.
    """
    for factor in factors:
        if not isinstance(factor, Rescales) or (terms := factor.scale_terms()) is None:
            continue
        power, cost = terms
        if rate_terms is None:
            power = power - stats.mass * shape
            scales = shape * stats.pull
            root = np.sqrt(power**2 + 4 * cost * scales)
            # Two forms of one root of a quadratic, each free of cancellation on its side.
            by = np.where(
                power > 0, (power + root) / (2 * cost), 2 * scales / (root + abs(power) + 1e-300)
            )
        else:
            by = (power + rate_terms[0]) / (cost + rate_terms[1])
        by = np.clip(by, 0.25, 4)
        return tuple(factor.scaled(by) if other is factor else other for other in factors), by
    return factors, 1.0


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class FixedTails(Constant):
    """Degrees of freedom that the model fixes."""

    roles = ("tails",)
    df_steps = "none"
    df: np.ndarray  # (1,) or (K,)

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        return None if trace.df is None or trace.rate is not None else cls(df=shared(trace.df))

    def posterior(self, stats: Statistics) -> Self:
        shape = self.df / 2 + np.zeros(len(stats.mass))
        return replace(self, q=Tails(shape, shape))

    def leap(self, stats: Statistics, factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        return factors if stats.log_scale is None else _rescale(stats, factors, self.q.shape)[0]

    def expected(self) -> dict[str, Any]:
        return {"shape": self.q.shape, "rate": self.q.rate}

    @property
    def is_exchangeable(self) -> bool:
        return len(self.df) == 1

    def kinds(self, k: int) -> np.ndarray:
        return self.df


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class GammaTails(Factor):
    """A Gamma or exponential prior on each df. The rate is df / 2, or free with its own prior."""

    roles = ("tails",)
    shape_prior: np.ndarray  # the concentration and rate of the Gamma prior on df / 2
    rate_prior: np.ndarray | None

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        wanted = [values for values in (trace.df, trace.rate) if values is not None]
        latents = [trace.find(values, dist.Gamma, dist.Exponential) for values in wanted]
        priors = [_gamma_prior(latent) for latent in latents]
        if not priors or any(prior is None for prior in priors):
            return None
        return cls(
            sites=tuple(latent.site for latent in latents if latent),
            shape_prior=priors[0] * [1, 2],
            rate_prior=priors[1] if len(priors) > 1 else None,
        )

    def posterior(self, stats: Statistics) -> Self:
        return self._update(stats, point=False)

    def mode(self, stats: Statistics, tilt: Tilt | None = None) -> Self:
        return self._update(stats, point=True)

    def _update(self, stats: Statistics, point: bool) -> Self:
        """Newton's method on ln shape, with the latent scales' guide held."""
        at = stats.at
        shape = np.full(len(stats.mass), FIRST_SHAPE) if at.shape is None else at.shape
        if stats.log_scale is None:
            rate = shape if at.rate is None else at.rate
            return replace(self, q=self._tails(stats, shape, point, rate))
        for _ in range(_NEWTON_STEPS):
            slope = self._slope(stats, self._tails(stats, shape, point))
            curvature = stats.mass * shape * (1 - shape * zeta(2, shape)) - self.shape_prior[0]
            shape = _newton(shape, slope, curvature)
        return replace(self, q=self._tails(stats, shape, point))

    def _tails(
        self, stats: Statistics, shape: np.ndarray, point: bool, rate: np.ndarray | None = None
    ) -> Tails:
        """The rest of q for a mean shape."""
        # At a point, a free rate only rescales T, and their joint density has no mode.
        if self.rate_prior is None or point:
            return Tails(shape, shape, None if point else self.shape_prior[0] + stats.mass)
        evidence = self.rate_prior[0] + stats.mass * shape
        if rate is None:
            rate = evidence / (self.rate_prior[1] + stats.pull)
        return Tails(shape, rate, self.shape_prior[0] + stats.mass * (1 + shape), evidence)

    def _slope(self, stats: Statistics, q: Tails) -> np.ndarray:
        """The objective's derivative in ln shape, with the rate in proportion."""
        concentration, decay = self.shape_prior
        # A point is a mode in df itself, which takes 1 from each concentration.
        at_mode = 1 if q.shape_evidence is None else 0
        rows = np.log(q.rate) + 1 - digamma(q.shape)
        slope = concentration - at_mode - decay * q.shape - q.rate * stats.pull
        if self.rate_prior is not None:
            rows = rows - _log_gap(q.shape_evidence) - _log_gap(q.rate_evidence)
            slope = slope + self.rate_prior[0] - at_mode - self.rate_prior[1] * q.rate
        return slope + q.shape * (stats.mass * rows + stats.log_scale)

    def leap(self, stats: Statistics, factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        """A Newton step with the latent scales integrated out: 10 sweeps in place of hundreds."""
        if stats.log_scale is None:
            return factors
        shape = stats.at.shape
        point = self.is_point
        before = self._tails(stats, shape, point, stats.at.rate)
        slope = self._slope(stats, before)
        curvature = stats.tail_bend()
        curvature += slope - (self.shape_prior[0] - (1 if point else 0))
        q = self._tails(stats, _newton(shape, slope, curvature), point)
        if self.rate_prior is None or point:
            factors = _rescale(stats, factors, shape)[0]
        else:
            terms = (self.rate_prior[0], self.rate_prior[1] * q.rate)
            factors, by = _rescale(stats, factors, shape, terms)
            q = q._replace(rate=q.rate * by)
        return tuple(replace(self, q=q) if factor is self else factor for factor in factors)

    def expected(self) -> dict[str, Any]:
        q = self.q
        slack = _log_gap(q.shape_evidence) + np.zeros(len(q.shape))
        if self.rate_prior is not None:
            slack = (1 + q.shape) * slack + q.shape * _log_gap(q.rate_evidence)
        return {"shape": q.shape, "rate": q.rate, "slack": slack}

    def penalty(self) -> float:
        q = self.q
        penalty = _gamma_penalty(2 * q.shape, q.shape_evidence, self.shape_prior / [1, 2])
        if self.rate_prior is not None:
            penalty += _gamma_penalty(q.rate, q.rate_evidence, self.rate_prior)
        return penalty

    def values(self) -> dict[str, np.ndarray]:
        means = (2 * self.q.shape, self.q.rate)
        return {site.name: mean.reshape(site.shape) for site, mean in zip(self.sites, means)}

    def sample(self) -> None:
        for site, evidence in zip(self.sites, (self.q.shape_evidence, self.q.rate_evidence)):
            mean = self.values()[site.name]
            if evidence is None:
                emit_point(site, mean)
            else:
                evidence = evidence.reshape(site.shape)
                emit(site, dist.Gamma(evidence, evidence / mean))

    @property
    def df_steps(self) -> str:
        """For an extrapolation: "newton" if `leap` alone sets the tails, or else "plain"."""
        return "newton" if self.rate_prior is None else "plain"

    @property
    def is_point(self) -> bool:
        return self.q.shape_evidence is None


def _gamma_prior(latent: Latent | None) -> Any:
    """[concentration, rate] of a prior that all components share; otherwise None."""
    if latent is None:
        return None
    exponential = type(latent.prior) is dist.Exponential
    prior = (1.0 if exponential else latent.parameter("concentration"), latent.parameter("rate"))
    return None if any(map(np.ndim, prior)) else np.array(prior)


def _newton(shape: np.ndarray, slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """After a Newton step in ln shape, of at most 1."""
    step = slope / np.maximum(-curvature, np.abs(slope) + 1e-300)
    return np.clip(shape * np.exp(step), *_SHAPE_LIMITS)


def _gamma_penalty(mean: np.ndarray, evidence: np.ndarray | None, prior: np.ndarray) -> float:
    """KL(Gamma(evidence, evidence / mean) || Gamma(*prior)), or -ln prior(mean) at a point."""
    concentration, rate = prior
    log = np.log(mean) - _log_gap(evidence)
    penalty = rate * mean - (concentration - 1) * log - concentration * np.log(rate)
    if evidence is not None:
        penalty += (
            evidence * np.log(evidence / mean) + (evidence - 1) * log - evidence - gammaln(evidence)
        )
    return float((penalty + gammaln(concentration)).sum())
