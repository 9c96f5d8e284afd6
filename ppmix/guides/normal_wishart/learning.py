"""Empirical Bayes for the Normal-Wishart prior: hyper-parameters that follow a model's params."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ppmix._util import blocks
from ppmix.families.elliptical.records import Statistics
from ppmix.guides import wishart
from ppmix.guides.abilities import Learns
from ppmix.guides.factor import Factor, Learned, Tilt, register
from ppmix.guides.normal_wishart import narrowing
from ppmix.guides.normal_wishart.conjugate import FEWEST_ROWS, Conjugate
from ppmix.guides.trace import changed, param_value


@register
@dataclass(frozen=True, eq=False, kw_only=True)
class NormalWishart(Conjugate, Learns):
    """T ~ Wishart(dof, scatter) block by block, and mean ~ Normal(mean, (mean_precision T)^-1).

    It learns any of these four that the components share and that is linear in a param. A (K,)
    param of ones that multiplies both `scatter` and `mean_precision` is learned as the narrowing:
    it stays 1, except for components far narrower than the rest.
    """

    def claim(self, name: str, how: Learned) -> bool:
        if not self.normalised:
            return False
        if name == "mean":
            return self.mean.shape == (1, *how.shape) and np.isinf(how.low) and np.isinf(how.high)
        if name == "mean_precision":
            return self.mean_precision.size == 1
        if name == "dof":
            return np.size(self.dof) == 1 and len(self.scatter) == 1
        return name == "scatter" and self._can_learn_scatter(how)

    def _can_learn_scatter(self, how: Learned) -> bool:
        """Whether it is one for all components: a floor, plus any matrix or any diagonal."""
        is_shared = len(self.scatter) == 1 and np.ndim(self.dof) == 0
        floor = blocks.diagonal(how.intercept)
        if len(how.shape) == 2:
            has_form = self.size > 1
        else:
            is_diagonal = np.count_nonzero(how.intercept) == np.count_nonzero(floor)
            has_form = is_diagonal and (self.size == 1 or len(how.shape) < 2)
        is_free = how.low == 0 and how.high == np.inf
        return bool(is_shared and has_form and is_free and (floor >= 0).all())

    def follow(self, how: Learned, value: np.ndarray, moved: Factor) -> Self | None:
        is_shared = self.is_exchangeable and np.ndim(self.dof) == 0
        is_scale = value.ndim == 1 and how.low >= 0 and how.high == np.inf
        if not (is_shared and is_scale and self.is_proper) or self.structure.is_tied:
            return None
        if changed(self.hyper_parameters(value), moved.hyper_parameters(), 1e-7):
            return None
        how = how._replace(shape=(), low=max(how.low, 1e-12))
        return replace(self, learned=self.learned | {"narrowing": how})

    def narrowing_for(self, stats: Statistics) -> np.ndarray | None:
        """Which components have one is decided as an ascent begins, so that one objective rises."""
        if "narrowing" not in self.learned:
            return self.narrowing
        least = self.learned["narrowing"].low
        if self.q is None:
            return narrowing.choose(self, stats, least)
        return None if self.narrowing is None else narrowing.kept(self, stats, least)

    def has_joint_mode(self, stats: Statistics, tilt: Tilt | None = None) -> bool:
        # With too few rows, the density rises for ever as the scatter and the covariances grow.
        if "scatter" not in self.learned:
            return True
        return self.rows_at_mode(stats.count, tilt).mean() > FEWEST_ROWS

    def learn(self) -> Self:
        """Maximise E ln prior in each learned hyper-parameter:

            mean           = (sum_k E T_k)^-1 sum_k E T_k mean_k
            mean_precision = K d / sum_k E (mean_k - mean)' T_k (mean_k - mean)

        and the dof and the scatter by `wishart.learn`. Under a narrowing s, read s T for T.
        """
        q, new = self.q, self
        if q.narrowing is not None:
            if how := self.learned.get("narrowing"):
                q = q._replace(narrowing=narrowing.learn(self, how.low))
            new = self.scaled(q.narrowing)
        if "mean" in self.learned:
            precision = new.expected()["precision"]
            weighted = blocks.apply(precision, q.mean).sum(0, keepdims=True)
            total = precision.sum(0, keepdims=True)
            new = replace(new, mean=blocks.apply(blocks.inverse(total), weighted))
        mean_precision, dof, scatter = self.mean_precision, self.dof, self.scatter
        if how := self.learned.get("mean_precision"):
            best = q.mean.size / max(new.distance_from_prior().sum(), 1e-300)
            mean_precision = np.array([min(max(best, how.low), how.high, 1e12)])
        if "dof" in self.learned or "scatter" in self.learned:
            precision = new.q.precision.sum(0, keepdims=True) / len(q.precision)
            log_det = new.q.log_det.sum() / q.log_det.size
            dof, scatter = wishart.learn(dof, scatter, self.learned, precision, log_det)
        return replace(new, mean_precision=mean_precision, dof=dof, scatter=scatter, q=q)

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

    def inherit(self, other: Factor) -> Self:
        return replace(self, **{name: getattr(other, name) for name in self._learned_fields})

    def params(self) -> dict[str, np.ndarray]:
        params = {
            how.site: param_value((getattr(self, name) - how.intercept) / how.slope, how.shape)
            for name, how in self._learned_fields.items()
        }
        if self.narrowing is not None and "narrowing" in self.learned:
            params[self.learned["narrowing"].site] = self.narrowing
        return params

    @property
    def n_learned(self) -> int:
        """A narrowing counts twice: for its value, and for the choice of the component."""
        count = 0 if self.narrowing is None else 2 * np.count_nonzero(self.narrowing != 1)
        for how in self._learned_fields.values():
            is_matrix = len(how.shape) == 2
            count += how.shape[0] * (how.shape[0] + 1) // 2 if is_matrix else np.prod(how.shape)
        return int(count)

    @property
    def _learned_fields(self) -> dict[str, Learned]:
        """All but the narrowing, which `q` holds."""
        return {name: how for name, how in self.learned.items() if name != "narrowing"}
