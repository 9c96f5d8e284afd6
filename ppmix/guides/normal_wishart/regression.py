"""The conjugate factor of linear regressions: a Normal-Wishart, and matrix normal slopes."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ppmix._util import blocks
from ppmix.data.basis import Basis
from ppmix.distributions import Slopes
from ppmix.families.elliptical.records import Statistics, block_products
from ppmix.guides.factor import Learned, Tilt, emit, emit_point, register
from ppmix.guides.normal_wishart import sites
from ppmix.guides.normal_wishart.learning import NormalWishart
from ppmix.guides.trace import Trace, shared
from ppmix.guides.wishart import LOG_2PI

# Holds a slope where it is, in the directions that a component's rows and its prior leave open.
_DAMPING = 1e-10


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixNormalWishart(NormalWishart):
    """`NormalWishart`, with the (d, r) slopes B on the whitened covariates u:

        each column of B ~ Normal(0, (slope_precision T)^-1)

    The guide is the exact posterior, given the statistics. With A = sum u u' + slope_precision I
    and c = A^-1 sum u, the slopes given the mean m and T are

        B ~ MatrixNormal(E B - (m - E m) c', T^-1, A^-1)

    and (m, T) is Normal-Wishart, on the statistics that are left when B is integrated out.
    The slopes' prior is flat or improper where the mean's is.
    """

    slope_precision: Any  # (1 or K,), or None
    basis: Basis = field(compare=False)
    free_scale: np.ndarray  # (d,) as `Slopes` has it

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        if "coefficients" not in trace.parameters:
            return None
        latent = trace.find(trace.parameters["coefficients"], Slopes)
        found = sites.read(trace)
        if latent is None or found is None:
            return None
        prior = latent.prior
        k, d = trace.means.shape
        theirs = blocks.from_any(np.asarray(prior.precisions, dtype=float), k, d)
        size = max(theirs.shape[-1], trace.precisions.shape[-1])
        if not trace.close(blocks.resized(theirs, size), blocks.resized(trace.precisions, size)):
            return None
        precision = prior.slope_precision
        if precision is not None:
            precision = shared(np.full(k, np.asarray(precision, dtype=float)))
        if prior.loc is not None or _kind(precision) != _kind(found["mean_precision"]):
            return None
        found["sites"] += (latent.site,)
        free_scale = np.asarray(prior.free_scale, dtype=float)
        return cls(**found, slope_precision=precision, basis=prior.basis, free_scale=free_scale)

    @property
    def n_located(self) -> int:
        return 1 + self.basis.rank

    def _own_precision(self, narrowing: np.ndarray | None) -> np.ndarray:
        """(1 or K,) the slopes' under a narrowing; 0 if they are flat."""
        precision = np.zeros(1) if self.slope_precision is None else self.slope_precision
        return precision if narrowing is None else precision * narrowing

    # The update

    def _normal_equations(
        self, stats: Statistics, narrowing: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """(K, r, r) A, and the (K, d, r) gradient C in the slopes at those of the sweep."""
        precision = self._own_precision(narrowing)[:, None, None]
        eye = blocks.identity(self.basis.rank)
        matrix = stats.design[:, 1:, 1:] * (1 + _DAMPING * eye) + (precision + 1e-100) * eye
        return matrix, stats.cross - precision * stats.at.slopes

    def without_slopes(self, stats: Statistics, narrowing: np.ndarray | None) -> Statistics:
        """With s = sum u, and B the slopes of the sweep, the three moments become

        pull - s' A^-1 s      first - C A^-1 s      second + slope_precision B B' - C A^-1 C'
        """
        matrix, gradient = self._normal_equations(stats, narrowing)
        root = np.linalg.cholesky(matrix)
        total = np.linalg.solve(root, stats.design[:, 1:, :1])
        gradient = np.linalg.solve(root, gradient.mT).mT
        slopes = stats.at.slopes
        weighted = self._own_precision(narrowing)[:, None, None] * slopes
        second = stats.second + block_products(weighted, slopes, self.size)
        # The difference stays positive definite where the slopes explain nearly everything.
        second = second * (1 + 1e-14 * blocks.identity(self.size))
        return stats._replace(
            pull=np.maximum(stats.pull - (total**2).sum((1, 2)), 0),
            first=stats.first - (gradient @ total)[..., 0],
            second=second - block_products(gradient, gradient, self.size),
        )

    def log_det_slopes(self, stats: Statistics, narrowing: np.ndarray) -> np.ndarray:
        return np.linalg.slogdet(self._normal_equations(stats, narrowing)[0])[1]

    def posterior(self, stats: Statistics) -> Self:
        return super().posterior(stats)._with_slopes(stats)

    def mode(self, stats: Statistics, tilt: Tilt | None = None) -> Self:
        return super().mode(stats, tilt)._with_slopes(stats)

    def _with_slopes(self, stats: Statistics) -> Self:
        """E B = B + (C - (E m - m) s') A^-1, from the m and B of the sweep."""
        matrix, gradient = self._normal_equations(stats, self.q.narrowing)
        covariance = blocks.inverse(matrix)
        centre = (covariance @ stats.design[:, 1:, :1])[..., 0]
        shift = self.q.mean - stats.at.mean
        slopes = stats.at.slopes + gradient @ covariance - shift[:, :, None] * centre[:, None]
        q = self.q._replace(slopes=slopes)
        if not self.is_point:
            q = q._replace(slope_covariance=covariance, slope_centre=centre)
        return replace(self, q=q)

    def location_covariance(self) -> np.ndarray:
        """(K, 1 + r, 1 + r) V, such that the mean beside the slopes has the covariance T^-1 x V."""
        q = self.q
        along = np.column_stack([np.ones(len(q.mean)), -q.slope_centre])
        covariance = along[:, :, None] * along[:, None] / q.mean_precision[:, None, None]
        covariance[:, 1:, 1:] += q.slope_covariance
        return covariance

    def expected(self) -> dict[str, Any]:
        expected = super().expected() | {"slopes": self.q.slopes}
        if self.is_point:
            return expected
        leverage = self.location_covariance()
        leverage[:, 0, 0] = 0  # `excess` has this entry
        return expected | {"leverage": leverage}

    def _slope_distance(self) -> np.ndarray:
        """(K,) E tr(B' T B)."""
        q = self.q
        distance = (q.precision * block_products(q.slopes, q.slopes, self.size)).sum((1, 2, 3))
        if self.is_point:
            return distance
        spread = self.location_covariance()[:, 1:, 1:].trace(axis1=1, axis2=2)
        return distance + self.n_columns * spread

    def location_cost(self, narrowing: np.ndarray | None) -> np.ndarray:
        of_slopes = self._own_precision(narrowing) * self._slope_distance()
        return super().location_cost(narrowing) + of_slopes

    def penalty(self) -> float:
        """With -E ln p(B | T) - entropy(q(B | m, T)), in which |T| cancels unless at a point."""
        penalty = super().penalty()
        if self.slope_precision is None:
            return penalty
        q = self.q
        k, d, r = q.slopes.shape
        precision = self._own_precision(q.narrowing)
        twice = (precision * self._slope_distance()).sum()
        if precision[0]:
            twice -= k * d * r * (np.log(precision).mean() - LOG_2PI)
        if self.is_point:
            twice -= r * self.expected()["log_det"].sum()
        else:
            twice -= d * (k * r * (1 + LOG_2PI) + np.linalg.slogdet(q.slope_covariance)[1].sum())
        return float(penalty + twice / 2)

    def scaled(self, by: np.ndarray) -> Self:
        new = super().scaled(by)
        if self.is_point:
            return new
        covariance = self.q.slope_covariance * by[:, None, None]
        return replace(new, q=new.q._replace(slope_covariance=covariance))

    # Hyper-parameters

    def hyper_parameters(self, narrowing: np.ndarray | None = None) -> dict[str, Any]:
        stated = super().hyper_parameters(narrowing)
        if self.slope_precision is None:
            return stated
        precision = self._own_precision(self.narrowing if narrowing is None else narrowing)
        return stated | {"slope_precision": precision}

    def claim(self, name: str, how: Learned) -> bool:
        if name == "slope_precision":
            return self.normalised and self.slope_precision.size == 1
        return super().claim(name, how)

    def learn(self) -> Self:
        """Also slope_precision = K d r / sum_k E tr(B_k' T_k B_k)."""
        new = super().learn()
        if (how := self.learned.get("slope_precision")) is None:
            return new
        distance = self._slope_distance() * (1 if new.narrowing is None else new.narrowing)
        best = self.q.slopes.size / max(distance.sum(), 1e-300)
        return replace(new, slope_precision=np.array([min(max(best, how.low), how.high, 1e12)]))

    @property
    def _prior(self) -> tuple[np.ndarray, ...]:
        return *super()._prior, self.slope_precision

    # The sites

    def values(self) -> dict[str, np.ndarray]:
        return super().values() | {self.sites[2].name: self.basis.coefficients(self.q.slopes)}

    def means(self) -> dict[str, np.ndarray]:
        """With the (K, d) `intercepts`, at covariates of 0."""
        shift = self.basis.coefficients(self.q.slopes) @ self.basis.centre
        return super().means() | {"intercepts": self.q.mean - shift}

    def sample(self) -> None:
        q, site = self.q, self.sites[2]
        drawn = self._emit()
        if drawn is None:
            emit_point(site, self.values()[site.name])
            return
        precisions, means = drawn
        guide = Slopes(
            precisions[:, 0] if self.size > 1 else precisions[..., 0, 0],
            np.ones(len(means)),
            self.basis,
            self.free_scale,
            loc=q.slopes - (means - q.mean)[:, :, None] * q.slope_centre[:, None],
            root=np.linalg.cholesky(q.slope_covariance),
        )
        emit(site, guide)


def _kind(precision: np.ndarray | None) -> str:
    if precision is None:
        return "flat"
    return "proper" if precision.all() else "improper"
