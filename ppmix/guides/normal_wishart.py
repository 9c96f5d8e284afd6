"""The conjugate factor for means and precisions, under every covariance structure."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.optimize import linear_sum_assignment

from ppmix._util import blocks
from ppmix.families.elliptical.records import Statistics
from ppmix.guides import normal_wishart_sites, wishart
from ppmix.guides.factor import Factor, Learned, Tilt, emit, emit_point, register
from ppmix.guides.trace import Trace, changed

_LOG_2PI = float(np.log(2 * np.pi))
# A component may take a narrowing if its variance is below this share of the typical one.
_NARROW = 0.25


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


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class NormalWishart(Factor):
    """T ~ Wishart(dof, scatter) block by block, and mean ~ Normal(mean, (mean_precision T)^-1).

    Full covariances are one block. Diagonal ones are d blocks of size 1, spherical ones share
    those blocks, and tied ones share a block between the components. Improper priors are limits:
    a mean_precision of 0, or None for a flat mean.

    A model may multiply both `scatter` and `mean_precision` by a (K,) param, the narrowing. It
    is 1, except for components far narrower than the rest, which a shared scatter would dissolve.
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

    @property
    def narrowing(self) -> np.ndarray | None:
        return None if self.q is None else self.q.narrowing

    def own_prior(self, narrowing: np.ndarray | None) -> tuple[Any, np.ndarray]:
        """Each component's mean precision and scatter under a narrowing."""
        if narrowing is None:
            return self.mean_precision, self.scatter
        return self.mean_precision * narrowing, self.scatter * narrowing[:, None, None, None]

    def posterior(self, stats: Statistics) -> Self:
        if self.is_flat:
            return self.mode(stats)
        narrowing = self._narrowing_for(stats)
        mean, mean_precision, scatter = self._combine(stats, narrowing)
        # An improper prior and too few rows leave no posterior, so a starved dof is held up.
        dof = self.dof + self._pool(stats.mass)
        dof = dof if self.normalised else np.maximum(dof, self.size)
        certainty = None if self.mean_precision is None else mean_precision
        q = self.belief(mean, certainty, dof, scatter)
        return replace(self, q=q._replace(narrowing=narrowing))

    def belief(self, mean: Any, mean_precision: Any, dof: Any, scatter: Any) -> Belief:
        """From a posterior's parameters."""
        log_det = wishart.multi_digamma(dof, self.size) + self.size * wishart.LOG_2
        log_det = log_det - blocks.log_det(scatter)
        precision = dof[..., None, None] * blocks.inverse(scatter)
        return Belief(mean, mean_precision, precision, log_det, dof, self.narrowing)

    def mode(self, stats: Statistics, tilt: Tilt | None = None) -> Self:
        narrowing = self._narrowing_for(stats)
        mean, _, scatter = self._combine(stats, narrowing)
        # Too few rows leave no mode, so they are made up, whatever an objective adds to their mass.
        lacking = np.maximum(0.25 - self.dof - self._rows_at_mode(stats.count, tilt), 0)
        rows = np.maximum(self.dof + self._rows_at_mode(stats.mass, tilt) + lacking, 0.25)
        log_det = self.size * np.log(rows) - blocks.log_det(scatter)
        precision = rows[..., None, None] * blocks.inverse(scatter)
        return replace(self, q=Belief(mean, None, precision, log_det, None, narrowing))

    def has_joint_mode(self, stats: Statistics, tilt: Tilt | None = None) -> bool:
        # With too few rows, the density rises for ever as the scatter and the covariances grow.
        return "scatter" not in self.learned or self._rows_at_mode(stats.count, tilt).mean() > 0.25

    def _rows_at_mode(self, rows: np.ndarray, tilt: Tilt | None) -> np.ndarray:
        """(K', B') twice the power of each |T| at a point, less the prior's dof."""
        extra = (self.mean_precision is not None) + (2 * tilt.log_det if tilt else 0)
        # A mode depends on the site's coordinates. A message length does not.
        edge = self.size + 1 if self.inverted and not tilt else -self.size - 1
        return edge + self._pool(rows + extra)

    def _narrowing_for(self, stats: Statistics) -> np.ndarray | None:
        """Which components have a narrowing is decided as an ascent begins, by their evidence."""
        if self.q is not None or "narrowing" not in self.learned:
            return self.narrowing
        shift = stats.first / np.maximum(stats.pull, 1e-100)[:, None]
        within = stats.second - blocks.outer(stats.first, shift, self.size)
        trace = (within * blocks.inverse(self.scatter)).sum((1, 2, 3))
        own = self.dof * trace / (np.maximum(stats.mass - 1, 1) * shift.shape[1])
        typical = np.quantile(own, 0.5, weights=stats.count + 1e-9, method="inverted_cdf")
        # Rows that coincide have no width to learn.
        has_width = (stats.mass > 3) & (own > self.learned["narrowing"].low)
        narrow = has_width & (own < _NARROW * min(typical, 1))
        if not narrow.any():
            return None
        own = np.where(narrow, own, 1)
        gain = self._log_marginal(stats, own) - self._log_marginal(stats, np.ones(len(own)))
        narrow &= gain > np.log(stats.total + 1)
        return np.where(narrow, own, 1) if narrow.any() else None

    def _log_marginal(self, stats: Statistics, narrowing: np.ndarray) -> np.ndarray:
        """(K,) the terms of each component's log evidence that depend on its narrowing s:

        d (dof + 1) / 2 ln s - d / 2 ln(posterior mean precision) - posterior dof / 2 ln|scatter|
        """
        _, strength, scatter = self._combine(stats, narrowing)
        d, n_entries = self.mean.shape[1], self.size * scatter.shape[1]
        twice = (self.dof * n_entries + d) * np.log(narrowing) - d * np.log(strength)
        return (twice - ((self.dof + self._pool(stats.mass)) * blocks.log_det(scatter)).sum(1)) / 2

    def _combine(
        self, stats: Statistics, narrowing: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The posterior's mean, mean precision and scatter."""
        mean_precision, scatter = self.own_prior(narrowing)
        first, second, strength = stats.first, stats.second, stats.pull
        if mean_precision is not None:
            offset = self.mean - stats.at.mean
            prior_pull = mean_precision[:, None] * offset
            first, strength = first + prior_pull, strength + mean_precision
            second = second + blocks.outer(prior_pull, offset, self.size)
        strength = np.maximum(strength, 1e-100)
        shift = first / strength[:, None]
        # Raising the diagonal by its own rounding error keeps the difference positive definite.
        second = second * _rounding_guard(self.size) - blocks.outer(first, shift, self.size)
        if self.pooled:
            second = second.sum(self.pooled, keepdims=True)
        return stats.at.mean + shift, strength, scatter + second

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
                log_prior += k * d / 2 * (log_mean_precision - _LOG_2PI)
                log_prior -= (mean_precision * self.distance_from_prior()).sum() / 2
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

    def follow(self, how: Learned, value: np.ndarray, moved: Factor) -> Self | None:
        """Learn a param of ones as the narrowing, if at `value` it gives the prior `moved`."""
        shares = self.is_exchangeable and self.is_proper and 0 not in self.pooled
        if not (shares and value.ndim == 1 and how.low >= 0 and how.high == np.inf):
            return None
        mean_precision, scatter = self.own_prior(value)
        expected = replace(self, mean_precision=mean_precision, scatter=scatter).hyper_parameters()
        if changed(expected, moved.hyper_parameters(), 1e-7):
            return None
        how = how._replace(shape=(), low=max(how.low, 1e-12))
        return replace(self, learned=self.learned | {"narrowing": how})

    def hyper_parameters(self) -> dict[str, Any]:
        mean_precision, scatter = self.own_prior(self.narrowing)
        return super().hyper_parameters() | {"mean_precision": mean_precision, "scatter": scatter}

    def params(self) -> dict[str, np.ndarray]:
        params = Factor.params(self._without_narrowing())
        if self.narrowing is not None and "narrowing" in self.learned:
            params[self.learned["narrowing"].site] = self.narrowing
        return params

    @property
    def n_learned(self) -> int:
        """A narrowing counts twice: for its value, and for the choice of the component."""
        n_narrow = 0 if self.narrowing is None else np.count_nonzero(self.narrowing != 1)
        return super().n_learned - ("narrowing" in self.learned) + 2 * int(n_narrow)

    def inherit(self, other: Factor) -> Self:
        return replace(Factor.inherit(self._without_narrowing(), other), learned=self.learned)

    def _without_narrowing(self) -> Self:
        return replace(
            self, learned={n: how for n, how in self.learned.items() if n != "narrowing"}
        )

    def learn(self) -> Self:
        q, new = self.q, self
        if q.narrowing is not None:
            if how := self.learned.get("narrowing"):
                cost = (self.scatter * q.precision).sum((1, 2, 3))
                cost += self.mean_precision * self.distance_from_prior()
                best = (self.dof * self.size * q.log_det.shape[1] + q.mean.shape[1]) / cost
                q = q._replace(narrowing=np.where(q.narrowing == 1, 1, np.maximum(best, how.low)))
            # Given its narrowing s, a component's s T has the shared prior.
            shared = self.scaled(q.narrowing)
            return replace(replace(shared, q=shared.q._replace(narrowing=None)).learn(), q=q)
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
        """A step on the evidence itself, since the H-step crawls where the prior outweighs rows."""
        q = self.q
        if "scatter" not in self.learned or q.dof is None or self.size == 1:
            return factors
        rows = q.dof[:, 0] - self.dof
        # On small matrices with rows enough, it costs more than the sweeps that it saves.
        if rows.mean() > (2 * self.dof if self.size >= 10 else self.size):
            return factors
        inverse = q.precision[:, 0] / q.dof[:, :, None]
        if q.narrowing is not None:
            inverse = inverse * q.narrowing[:, None, None]
        dof, scatter = wishart.leap(self.dof, self.scatter, self.learned, inverse, rows)
        bolder = replace(self, dof=dof, scatter=scatter).posterior(stats)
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
        mean_precision, scatter = self.own_prior(q.narrowing)
        cost = (scatter * q.precision).sum((1, 2, 3))
        if mean_precision is not None:
            power = power + q.mean.shape[1]
            cost = cost + mean_precision * self.distance_from_prior()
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
    def prior_rows(self) -> float:
        return max(float(np.mean(self.dof)) - self.size, 0) if self.normalised else 0.0

    @property
    def min_count(self) -> float:
        return 0.5 if self.normalised else self.size + 1.0
