"""The Normal-Wishart update and its KL divergence, for given hyper-parameters."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.optimize import linear_sum_assignment

from ppmix._util import blocks
from ppmix.families.elliptical.records import Statistics
from ppmix.families.elliptical.structure import Structure, structure_of
from ppmix.guides import wishart
from ppmix.guides.abilities import Rescales
from ppmix.guides.factor import Tilt, emit, emit_point
from ppmix.guides.normal_wishart import sites
from ppmix.guides.trace import Trace
from ppmix.guides.wishart import LOG_2PI

#: A mode of T rests on no fewer rows than this.
FEWEST_ROWS = 0.25


@cache
def _rounding_guard(size: int) -> np.ndarray:
    return 1 + 1e-14 * np.eye(size)


class Belief(NamedTuple):
    """q(mean, T). The block axes (K', B') have length 1 where the structure shares a block."""

    mean: np.ndarray  # (K, d)
    mean_precision: np.ndarray | None  # (K,); None at a point
    precision: np.ndarray  # (K', B', b, b) E T
    log_det: np.ndarray  # (K', B') E ln|T|
    dof: np.ndarray | None  # (K', B'); None at a point
    narrowing: np.ndarray | None = None  # (K,) each component's own; None if all are 1
    # Of a regression, whose slopes given the mean and T are matrix normal. See `regression`.
    slopes: np.ndarray | None = None  # (K, d, r) their mean
    slope_covariance: np.ndarray | None = None  # (K, r, r) in units of T^-1; None at a point
    slope_centre: np.ndarray | None = None  # (K, r) by which they fall as the mean rises


@dataclass(frozen=True, eq=False, kw_only=True)
class Conjugate(Rescales):
    """T ~ Wishart(dof, scatter) block by block, and mean ~ Normal(mean, (mean_precision T)^-1).

    Full covariances are one block. Diagonal ones are d blocks of size 1, spherical ones share
    those blocks, and tied ones share a block between the components. Improper priors are limits:
    a mean_precision of 0, or None for a flat mean.
    """

    roles = ("components",)
    mean: np.ndarray  # (1 or K, d)
    mean_precision: Any  # (1 or K,), or None
    dof: Any  # one number, or (K', B')
    scatter: np.ndarray  # (1 or K', B', b, b)
    normalised: bool  # whether the Wishart is proper
    inverted: bool  # the model's site holds covariances
    pooled: tuple[int, ...] = field(default=(), compare=False)  # the shared block axes

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        found = None if "coefficients" in trace.parameters else sites.read(trace)
        return None if found is None else cls(**found)

    @property
    def size(self) -> int:
        """b, that of a block."""
        return self.scatter.shape[-1]

    @property
    def n_columns(self) -> int:
        return self.mean.shape[1]

    @property
    def n_located(self) -> int:
        """The numbers that place a component in each column: a mean, and any slopes."""
        return 1

    @property
    def structure(self) -> Structure:
        return structure_of(self.n_columns, self.size, self.pooled)

    @property
    def narrowing(self) -> np.ndarray | None:
        return None if self.q is None else self.q.narrowing

    def narrowing_for(self, stats: Statistics) -> np.ndarray | None:
        """(K,) factors on the prior for an update, or None. See the module `narrowing`."""
        return self.narrowing

    def own_prior(self, narrowing: np.ndarray | None) -> tuple[Any, np.ndarray]:
        """Each component's mean precision and scatter under a narrowing."""
        if narrowing is None:
            return self.mean_precision, self.scatter
        return self.mean_precision * narrowing, self.scatter * narrowing[:, None, None, None]

    def posterior(self, stats: Statistics) -> Self:
        if self.is_flat:
            return self.mode(stats)
        narrowing = self.narrowing_for(stats)
        mean, mean_precision, scatter = self.updated(stats, narrowing)
        dof = self.dof + self.rows_per_block(stats.mass)
        if not self.normalised:
            # An improper prior and too few rows would leave no posterior.
            dof = np.maximum(dof, self.size)
        q = self.belief(mean, None if self.mean_precision is None else mean_precision, dof, scatter)
        return replace(self, q=q._replace(narrowing=narrowing))

    def belief(
        self,
        mean: np.ndarray,
        mean_precision: np.ndarray | None,
        dof: np.ndarray,
        scatter: np.ndarray,
    ) -> Belief:
        """From a posterior's parameters, by

        E T = dof scatter^-1        E ln|T| = psi_b(dof / 2) + b ln 2 - ln|scatter|
        """
        log_det = wishart.multi_digamma(dof, self.size) + self.size * wishart.LOG_2
        log_det = log_det - blocks.log_det(scatter)
        precision = dof[..., None, None] * blocks.inverse(scatter)
        return Belief(mean, mean_precision, precision, log_det, dof, self.narrowing)

    def mode(self, stats: Statistics, tilt: Tilt | None = None) -> Self:
        """T = m scatter^-1, where the objective has |T|^(m / 2) exp(-tr(scatter T) / 2)."""
        narrowing = self.narrowing_for(stats)
        mean, _, scatter = self.updated(stats, narrowing)
        # Too few rows leave no mode, so they are made up, whatever an objective adds to their mass.
        lacking = np.maximum(FEWEST_ROWS - self.dof - self.rows_at_mode(stats.count, tilt), 0)
        rows = np.maximum(self.dof + self.rows_at_mode(stats.mass, tilt) + lacking, FEWEST_ROWS)
        log_det = self.size * np.log(rows) - blocks.log_det(scatter)
        precision = rows[..., None, None] * blocks.inverse(scatter)
        return replace(self, q=Belief(mean, None, precision, log_det, None, narrowing))

    def rows_at_mode(self, rows: np.ndarray, tilt: Tilt | None) -> np.ndarray:
        """(K', B') twice the power of each |T| at a point, less the prior's dof."""
        from_mean = 0 if self.mean_precision is None else self.n_located
        from_tilt = 2 * tilt.log_det if tilt else 0
        # A mode depends on the site's coordinates. A message length does not.
        edge = self.size + 1 if self.inverted and not tilt else -self.size - 1
        return edge + self.rows_per_block(rows + (from_mean + from_tilt))

    def updated(
        self, stats: Statistics, narrowing: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The posterior's (K, d) mean, (K,) mean precision and (K', B', b, b) scatter.

        The prior mean counts as `mean_precision` more rows. With n rows in all, and f and M the
        sums of their offsets e from `stats.at.mean` and of e e', the three are

            at.mean + f / n        n        scatter + M - f f' / n
        """
        mean_precision, scatter = self.own_prior(narrowing)
        stats = self.without_slopes(stats, narrowing)
        rows, first, second = stats.pull, stats.first, stats.second
        if mean_precision is not None:
            offset = self.mean - stats.at.mean
            weighted = mean_precision[:, None] * offset
            rows = rows + mean_precision
            first = first + weighted
            second = second + blocks.outer(weighted, offset, self.size)
        rows = np.maximum(rows, 1e-100)
        shift = first / rows[:, None]
        # Raising the diagonal by its own rounding error keeps the difference positive definite.
        second = second * _rounding_guard(self.size) - blocks.outer(first, shift, self.size)
        if self.pooled:
            second = second.sum(self.pooled, keepdims=True)
        return stats.at.mean + shift, rows, scatter + second

    def without_slopes(self, stats: Statistics, narrowing: np.ndarray | None) -> Statistics:
        """The statistics that the mean and T have once any slopes are integrated out."""
        return stats

    def log_det_slopes(self, stats: Statistics, narrowing: np.ndarray) -> np.ndarray | float:
        """(K,) the log determinant of the precision that those slopes have, in units of T."""
        return 0.0

    def rows_per_block(self, rows: np.ndarray) -> np.ndarray:
        """Per-component counts as the counts behind each free block, (K', B')."""
        counts = rows[:, None].repeat(self.n_columns // self.size, axis=1)
        return counts.sum(self.pooled, keepdims=True) if self.pooled else counts

    def expected(self) -> dict[str, Any]:
        q = self.q
        k, d = q.mean.shape
        precision, log_det = q.precision, q.log_det
        if self.pooled:
            precision = np.broadcast_to(precision, (k, d // self.size, self.size, self.size))
            log_det = np.broadcast_to(log_det, precision.shape[:2])
        return {
            "mean": q.mean,
            "precision": precision,
            "log_det": log_det.sum(1),
            "excess": np.zeros(k) if q.mean_precision is None else d / q.mean_precision,
            "dof": None if q.dof is None else q.dof.min(1) - (self.size - 1) + np.zeros(k),
        }

    def distance_from_prior(self) -> np.ndarray:
        """(K,) E (mean - prior mean)' T (mean - prior mean)."""
        q = self.q
        distance = blocks.quadratic(q.precision, q.mean - self.mean)
        if q.mean_precision is None:
            return distance
        return distance + self.n_columns / q.mean_precision

    def location_cost(self, narrowing: np.ndarray | None) -> np.ndarray:
        """(K,) the expected quadratic form in the prior of each mean, and of any slopes."""
        return self.own_prior(narrowing)[0] * self.distance_from_prior()

    def penalty(self) -> float:
        """-E ln prior(mean, T) - entropy(q). At a point, -ln of the sites' density."""
        q, size = self.q, self.size
        k, d = q.mean.shape
        mean_precision, scatter = self.own_prior(q.narrowing)
        log_prior = ((self.dof - size - 1) * q.log_det).sum() - (scatter * q.precision).sum()
        log_prior /= 2
        if self.normalised:
            normaliser = wishart.log_normaliser(self.dof, blocks.log_det(scatter), size)
            log_prior -= normaliser.sum() * (q.log_det.size / normaliser.size)
        log_det = q.log_det.sum() * (k * d / size / q.log_det.size)
        if mean_precision is not None:
            log_prior += log_det / 2
            if mean_precision[0]:
                log_mean_precision = np.log(mean_precision).sum() / len(mean_precision)
                log_prior += k * d / 2 * (log_mean_precision - LOG_2PI)
                log_prior -= (mean_precision * self.distance_from_prior()).sum() / 2
        if q.dof is None:
            return float(-log_prior - self.log_jacobian())
        entropy = wishart.entropy(q.dof, q.log_det, size)
        if q.mean_precision is not None:
            entropy += (d * (k * (1 + LOG_2PI) - np.log(q.mean_precision).sum()) - log_det) / 2
        return float(-log_prior - entropy)

    def log_jacobian(self) -> float:
        return (self.size + 1) * self.q.log_det.sum() if self.inverted else 0.0

    def hyper_parameters(self, narrowing: np.ndarray | None = None) -> dict[str, Any]:
        """As the model states them: under this narrowing, or else that of `q`."""
        mean_precision, scatter = self.own_prior(self.narrowing if narrowing is None else narrowing)
        return super().hyper_parameters() | {"mean_precision": mean_precision, "scatter": scatter}

    def scaled(self, by: np.ndarray) -> Self:
        q = self.q._replace(
            mean_precision=None if self.is_point else self.q.mean_precision / by,
            precision=self.q.precision * by[:, None, None, None],
            log_det=self.q.log_det + self.size * np.log(by)[:, None],
        )
        return replace(self, q=q)

    def scale_terms(self) -> tuple[np.ndarray, np.ndarray] | None:
        if self.structure.is_tied:
            return None
        q, power = self.q, self.dof
        if q.dof is None:
            power = power + (self.size + 1) * (1 if self.inverted else -1)
        power = self.size * (power + np.zeros_like(q.log_det)).sum(1)
        mean_precision, scatter = self.own_prior(q.narrowing)
        cost = (scatter * q.precision).sum((1, 2, 3))
        if mean_precision is not None:
            power = power + self.n_columns * self.n_located
            cost = cost + self.location_cost(q.narrowing)
        return power / 2, cost / 2

    def values(self) -> dict[str, np.ndarray]:
        precisions, means = self.sites[:2]
        matrices = blocks.inverse(self.q.precision) if self.inverted else self.q.precision
        return {
            precisions.name: matrices.reshape(precisions.shape),
            means.name: self.q.mean.reshape(means.shape),
        }

    def means(self) -> dict[str, np.ndarray]:
        """An inverse Wishart has a mean only if its dof is above b + 1."""
        values = self.values()
        if self.inverted and (dof := self.q.dof) is not None:
            site = self.sites[0]
            spare = dof - self.size - 1
            gain = np.divide(dof, spare, out=np.ones(dof.shape), where=spare > 0)
            matrices = gain[..., None, None] * blocks.inverse(self.q.precision)
            values[site.name] = matrices.reshape(site.shape)
        return values

    def sample(self) -> None:
        self._emit()

    def _emit(self) -> tuple[Any, Any] | None:
        """Emit both sites. Return the precisions' blocks and the (K, d) means, unless a point."""
        precisions, means = self.sites[:2]
        q, values = self.q, self.values()
        if q.dof is None:
            emit_point(precisions, values[precisions.name])
        else:
            scatter = q.dof[..., None, None] * blocks.inverse(q.precision)
            guide = sites.block_guide(precisions, q.dof, scatter, self.inverted)
            drawn = jnp.reshape(emit(precisions, guide), q.precision.shape)
        if q.mean_precision is None:
            emit_point(means, values[means.name])
            return None
        drawn = jnp.linalg.inv(drawn) if self.inverted else drawn
        precision = drawn * q.mean_precision[:, None, None, None]
        if self.size > 1:
            guide = dist.MultivariateNormal(q.mean, precision_matrix=precision[:, 0])
        else:
            scale = jnp.broadcast_to(precision[..., 0, 0] ** -0.5, q.mean.shape)
            guide = dist.Normal(values[means.name], scale.reshape(means.shape))
        return drawn, jnp.reshape(emit(means, guide), q.mean.shape)

    def arrange(self, stats: Statistics) -> np.ndarray | None:
        if len(self.mean) == 1:
            return None
        at = stats.at
        # Each cluster goes to the prior mean that is nearest in its own metric.
        cost = [blocks.quadratic(at.precision, at.mean - mean) for mean in self.mean]
        return linear_sum_assignment(self.mean_precision[:, None] * np.array(cost))[1]

    @property
    def is_proper(self) -> bool:
        return bool(
            self.normalised and self.mean_precision is not None and self.mean_precision.all()
        )

    @property
    def is_flat(self) -> bool:
        flat_blocks = not self.normalised and np.all(self.dof == self.size + 1)
        return bool(flat_blocks) and self.mean_precision is None

    @property
    def is_coded(self) -> bool:
        # A flat prior on the means leaves the unit of length in the message.
        return self.mean_precision is not None

    @property
    def is_point(self) -> bool:
        return self.q.mean_precision is None

    @property
    def is_exchangeable(self) -> bool:
        return all(np.shape(part)[:1] in ((), (1,)) for part in self._prior)

    def kinds(self, k: int) -> np.ndarray:
        return np.hstack(
            [part.reshape(k, -1) for part in self._prior if np.shape(part)[:1] == (k,)]
        )

    @property
    def _prior(self) -> tuple[np.ndarray, ...]:
        return self.mean, self.mean_precision, self.dof, self.scatter

    @property
    def prior_rows(self) -> float:
        return max(float(np.mean(self.dof)) - self.size, 0) if self.normalised else 0.0

    @property
    def min_count(self) -> float:
        return 0.5 if self.normalised else self.size + 1.0
