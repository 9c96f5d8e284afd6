"""The conjugate factor for means and precisions, under every covariance structure."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.optimize import linear_sum_assignment

from ppmix import blocks
from ppmix.guides import normal_wishart_sites, wishart
from ppmix.guides.factor import Factor, Learned, Tilt, emit, emit_point, register
from ppmix.guides.statistics import Statistics
from ppmix.guides.trace import Trace

_LOG_2PI = float(np.log(2 * np.pi))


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


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class NormalWishart(Factor):
    """T ~ Wishart(dof, scatter) block by block, and mean ~ Normal(mean, (mean_precision T)^-1).

    Full covariances are one block. Diagonal ones are d blocks of size 1, spherical ones share
    those blocks, and tied ones share a block between the components. Improper priors are limits:
    a mean_precision of 0, or None for a flat mean.
    """

    roles = ("components",)
    mean: np.ndarray  # (1 or K, d)
    mean_precision: Any  # (1 or K,)
    dof: Any  # one number, or (K', B')
    scatter: np.ndarray  # (1 or K', B', b, b)
    normalised: bool
    inverted: bool  # the model's site holds covariances
    pooled: tuple[int, ...] = field(default=(), compare=False)  # the shared block axes

    @classmethod
    def recognise(cls, trace: Trace) -> Self | None:
        found = normal_wishart_sites.read(trace)
        return None if found is None else cls(**found)

    @property
    def size(self) -> int:
        return self.scatter.shape[-1]

    def posterior(self, stats: Statistics) -> Self:
        if self.is_flat:
            return self.mode(stats)
        mean, mean_precision, scatter = self._combine(stats)
        # An improper prior and too few rows leave no posterior, so a starved dof is held up.
        dof = self.dof + self._pool(stats.mass)
        dof = dof if self.normalised else np.maximum(dof, self.size)
        certainty = None if self.mean_precision is None else mean_precision
        return replace(self, q=self.belief(mean, certainty, dof, scatter))

    def belief(self, mean: Any, mean_precision: Any, dof: Any, scatter: Any) -> Belief:
        """From a posterior's parameters."""
        log_det = wishart.multi_digamma(dof, self.size) + self.size * wishart.LOG_2
        log_det = log_det - blocks.log_det(scatter)
        precision = dof[..., None, None] * blocks.inverse(scatter)
        return Belief(mean, mean_precision, precision, log_det, dof)

    def mode(self, stats: Statistics, tilt: Tilt | None = None) -> Self:
        mean, _, scatter = self._combine(stats)
        # Too few rows leave no mode, so they are made up, whatever an objective adds to their mass.
        lacking = np.maximum(0.25 - self.dof - self._rows_at_mode(stats.count, tilt), 0)
        rows = np.maximum(self.dof + self._rows_at_mode(stats.mass, tilt) + lacking, 0.25)
        log_det = self.size * np.log(rows) - blocks.log_det(scatter)
        precision = rows[..., None, None] * blocks.inverse(scatter)
        return replace(self, q=Belief(mean, None, precision, log_det, None))

    def has_joint_mode(self, stats: Statistics, tilt: Tilt | None = None) -> bool:
        # With too few rows, the density rises for ever as the scatter and the covariances grow.
        return "scatter" not in self.learned or self._rows_at_mode(stats.count, tilt).mean() > 0.25

    def _rows_at_mode(self, rows: np.ndarray, tilt: Tilt | None) -> np.ndarray:
        """(K', B') twice the power of each |T| at a point, less the prior's dof."""
        extra = (self.mean_precision is not None) + (2 * tilt.log_det if tilt else 0)
        # A mode depends on the site's coordinates. A message length does not.
        edge = self.size + 1 if self.inverted and not tilt else -self.size - 1
        return edge + self._pool(rows + extra)

    def _combine(self, stats: Statistics) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The posterior's mean, mean precision and scatter."""
        first, second, strength = stats.first, stats.second, stats.pull
        if self.mean_precision is not None:
            offset = self.mean - stats.at.mean
            prior_pull = self.mean_precision[:, None] * offset
            first, strength = first + prior_pull, strength + self.mean_precision
            second = second + blocks.outer(prior_pull, offset, self.size)
        strength = np.maximum(strength, 1e-100)
        shift = first / strength[:, None]
        # Raising the diagonal by its own rounding error keeps the difference positive definite.
        second = second * _rounding_guard(self.size) - blocks.outer(first, shift, self.size)
        if self.pooled:
            second = second.sum(self.pooled, keepdims=True)
        return stats.at.mean + shift, strength, self.scatter + second

    def _pool(self, rows: np.ndarray) -> np.ndarray:
        """Per-component counts as the counts behind each free block, (K', B')."""
        counts = rows[:, None].repeat(self.mean.shape[1] // self.size, axis=1)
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
        return (
            distance if q.mean_precision is None else distance + q.mean.shape[1] / q.mean_precision
        )

    def penalty(self) -> float:
        q, size = self.q, self.size
        k, d = q.mean.shape
        log_prior = ((self.dof - size - 1) * q.log_det).sum() - (self.scatter * q.precision).sum()
        log_prior /= 2
        if self.normalised:
            normaliser = wishart.log_normaliser(self.dof, blocks.log_det(self.scatter), size)
            log_prior -= normaliser.sum() * (q.log_det.size / normaliser.size)
        log_det = q.log_det.sum() * (k * d / size / q.log_det.size)
        if self.mean_precision is not None:
            log_prior += log_det / 2
            if self.mean_precision[0]:
                log_mean_precision = np.log(self.mean_precision).sum() / len(self.mean_precision)
                log_prior += k * d / 2 * (log_mean_precision - _LOG_2PI)
                log_prior -= (self.mean_precision * self.distance_from_prior()).sum() / 2
        if q.dof is None:
            return float(-log_prior - self.log_jacobian())
        entropy = wishart.entropy(q.dof, q.log_det, size)
        if q.mean_precision is not None:
            entropy += (d * (k * (1 + _LOG_2PI) - np.log(q.mean_precision).sum()) - log_det) / 2
        return float(-log_prior - entropy)

    def log_jacobian(self) -> float:
        return (self.size + 1) * self.q.log_det.sum() if self.inverted else 0.0

    def claim(self, name: str, learned: Learned) -> bool:
        if not (self.normalised and name in ("mean", "mean_precision", "dof", "scatter")):
            return False
        value, unbounded = np.asarray(getattr(self, name)), np.isinf(learned.high)
        if name == "mean":
            return value.shape == (1, *learned.shape) and unbounded and np.isinf(learned.low)
        if name == "scatter":
            whole = (len(learned.shape) == 2) == (self.size > 1 and len(learned.shape) > 1)
            floored = (blocks.diagonal(learned.intercept) >= 0).all() and learned.low == 0
            shared = len(value) == 1 and np.ndim(self.dof) == 0
            return bool(shared and whole and floored and unbounded)
        return value.size == 1 and (name != "dof" or len(self.scatter) == 1)

    def learn(self) -> Self:
        q, new = self.q, self
        if "mean" in self.learned:
            precision = self.expected()["precision"]
            pulled = blocks.apply(precision, q.mean).sum(0, keepdims=True)
            total = precision.sum(0, keepdims=True)
            new = replace(new, mean=blocks.apply(blocks.inverse(total), pulled))
        changes: dict[str, Any] = {}
        if how := self.learned.get("mean_precision"):
            best = q.mean.size / max(new.distance_from_prior().sum(), 1e-300)
            changes["mean_precision"] = np.array([min(max(best, how.low), how.high, 1e12)])
        if "dof" in self.learned or "scatter" in self.learned:
            changes["dof"], changes["scatter"] = wishart.learn(
                self.dof,
                self.scatter,
                self.learned,
                q.precision.sum(0, keepdims=True) / len(q.precision),
                q.log_det.sum() / q.log_det.size,
            )
        return replace(new, **changes)

    def leap(self, stats: Statistics, factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        """MacKay's update of a diagonal scatter, since the H-step crawls with few rows a column."""
        how, q = self.learned.get("scatter"), self.q
        if how is None or q.dof is None or len(how.shape) == 2:
            return factors
        rows, diagonal = q.dof - self.dof, blocks.diagonal(self.scatter)
        if self.size == 1 or rows.mean() > self.size:
            return factors
        explained = (q.dof - diagonal * blocks.diagonal(q.precision)).sum(0) / rows.sum()
        scatter = np.maximum(self.scatter * np.clip(explained, 0.25, 4), how.intercept)
        bolder = replace(self, scatter=scatter).posterior(stats)
        return tuple(bolder if factor is self else factor for factor in factors)

    def scaled(self, factor: np.ndarray) -> Self:
        """With each T times its `factor`, and the covariance of the means as it was."""
        q = self.q
        return replace(
            self,
            q=q._replace(
                mean_precision=None if q.mean_precision is None else q.mean_precision / factor,
                precision=q.precision * factor[:, None, None, None],
                log_det=q.log_det + self.size * np.log(factor)[:, None],
            ),
        )

    def scale_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """(K,) P and C such that `scaled(t)` lowers the penalty by P ln t - C (t - 1)."""
        q = self.q
        power = self.dof - (self.size + 1) * (q.dof is None) * (-1 if self.inverted else 1)
        power = self.size * (power + np.zeros_like(q.log_det)).sum(1)
        cost = (self.scatter * q.precision).sum((1, 2, 3))
        if self.mean_precision is not None:
            power = power + q.mean.shape[1]
            cost = cost + self.mean_precision * self.distance_from_prior()
        return power / 2, cost / 2

    def values(self) -> dict[str, np.ndarray]:
        precisions, means = self.sites
        matrices = blocks.inverse(self.q.precision) if self.inverted else self.q.precision
        return {
            precisions.name: matrices.reshape(precisions.shape),
            means.name: self.q.mean.reshape(means.shape),
        }

    def sample(self) -> None:
        q, (precisions, means), values = self.q, self.sites, self.values()
        if q.dof is None:
            emit_point(precisions, values[precisions.name])
        else:
            scatter = q.dof[..., None, None] * blocks.inverse(q.precision)
            guide = normal_wishart_sites.block_guide(precisions, q.dof, scatter, self.inverted)
            drawn = jnp.reshape(emit(precisions, guide), q.precision.shape)
        if q.mean_precision is None:
            emit_point(means, values[means.name])
            return
        drawn = jnp.linalg.inv(drawn) if self.inverted else drawn
        precision = drawn * q.mean_precision[:, None, None, None]
        if self.size > 1:
            emit(means, dist.MultivariateNormal(q.mean, precision_matrix=precision[:, 0]))
        else:
            scale = jnp.broadcast_to(precision[..., 0, 0] ** -0.5, q.mean.shape)
            emit(means, dist.Normal(values[means.name], scale.reshape(means.shape)))

    def arrange(self, stats: Statistics) -> np.ndarray | None:
        if len(self.mean) == 1:
            return None
        at = stats.at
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
    def is_point(self) -> bool:
        return self.q.mean_precision is None

    @property
    def is_exchangeable(self) -> bool:
        parts = (self.mean, self.mean_precision, self.dof, self.scatter)
        return all(np.shape(part)[:1] in ((), (1,)) for part in parts)

    def kinds(self, k: int) -> np.ndarray:
        parts = (self.mean, self.mean_precision, self.dof, self.scatter)
        return np.hstack(
            [np.reshape(part, (k, -1)) for part in parts if np.shape(part)[:1] == (k,)]
        )

    @property
    def min_count(self) -> float:
        return 0.5 if self.normalised else self.size + 1.0
