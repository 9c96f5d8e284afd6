"""The hierarchical Dirichlet's update: a base measure, and how closely the groups follow it.

    base ~ Dirichlet(prior)        weights_g ~ Dirichlet(alpha_g base)

or with a stick-breaking base, the truncated hierarchical Dirichlet process.

The guide is q(base) = Dirichlet(b) with mean m, and given n_kg rows the conjugate
q(weights_g) = Dirichlet(alpha_g m + n_g). Arrays have the components first, and then the groups.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.special import digamma, expit, gammaln, log_expit

from ppmix.guides.weights import Simplex, by_stick

_NODES = np.linspace(-9, 9, 49)  # in standard deviations of a logit
_MOST_STEPS = 30
_LONGEST_STEP = 1.5  # in the logarithm of a concentration
_HALVINGS = 4
_FLATTEST = 0.1  # the least curvature that a step in ln alpha assumes
# In nats: a step that promises less than the first is not taken, and none follows one that gains
# less than the second, since the next sweep changes the counts by more.
_WORTHLESS = 1e-4
_SETTLED = 0.1
# Where the common alpha is less than this many times an odd group's, no group is odd.
_LEAST_RATIO = 4
_LEFT = 0.1  # as a share of what Newton's steps gained
_MOST_WAITED = 8  # sweeps; `promise` does not see a group become odd
_UNCOUNTED = ("base", "_is_common", "_levels", "_prior_rows", "_log_normaliser", "_price_of_base")


class Table(NamedTuple):
    """What an update is given."""

    counts: np.ndarray  # (K, G) n
    sizes: np.ndarray  # (G,) their sums
    prior: np.ndarray  # (K,) the concentration of the base measure
    normalised: bool  # whether that prior has its normaliser
    #: (K - 1, 2) those of its Beta sticks, if it has any. `prior` is then their powers of base_k.
    sticks: np.ndarray | None = None

    def divergence(self, base: np.ndarray) -> float:
        """The KL of Dirichlet(base) from the base measure's prior."""
        if self.sticks is None:
            return Simplex.dirichlet(base).penalty(self.prior, self.normalised)
        return Simplex.dirichlet(by_stick(base)).penalty(self.sticks)

    def prior_slope(self, m: np.ndarray) -> np.ndarray:
        """(K,) of ln prior in each ln m_k, up to a multiple of m.

        Sticks Beta(a_k, c_k) give the density of a Dirichlet, times the sum of the weights from k
        on to the power c_(k-1) - a_k - c_k (Connor and Mosimann 1969).
        """
        if self.sticks is None:
            return self.prior
        powers = self.sticks[:-1, 1] - self.sticks[1:].sum(1)
        return self.prior + m * np.cumsum(np.r_[0, powers / by_stick(m)[:-1, 1], 0])


class _Levels(NamedTuple):
    """The few values that alpha takes."""

    alpha: np.ndarray  # (L,) rising
    of_groups: np.ndarray  # (G, L) one-hot
    n_groups: np.ndarray  # (L,)


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """A choice of m and alpha, with the best guide that goes with them."""

    table: Table
    mean: np.ndarray  # (K,) m
    alpha: np.ndarray  # (G,)

    def recounted(self, table: Table) -> Self:
        """With other counts under the same prior. It keeps what does not depend on them."""
        other = replace(self, table=table)
        vars(other).update({name: vars(self)[name] for name in _UNCOUNTED if name in vars(self)})
        return other

    @cached_property
    def concentration(self) -> np.ndarray:
        """(K, G) of the groups' guides."""
        return self._prior_rows + self.table.counts

    @cached_property
    def log_weights(self) -> np.ndarray:
        """(K, G) E ln weights."""
        return self._digamma - digamma(self.alpha + self.table.sizes)

    @cached_property
    def base(self) -> np.ndarray:
        """(K,) b. Each group tells of m_k what 1 + alpha_g m_k rows in component k would."""
        if len(self.mean) == 1:
            return self.table.prior
        behind = self.table.prior + len(self.alpha) + self.alpha.sum() * self.mean
        return self.mean * (behind @ (1 / self.mean - 1)) / (len(self.mean) - 1)

    @cached_property
    def value(self) -> float:
        """The weights' part of the ELBO: sum_kg n_kg E ln weights_kg - KL(guide || prior).

        With the groups' guides at their optimum that is, less the KL of the base measure,

            sum_g [ln Gamma(alpha_g) - ln Gamma(alpha_g + N_g)
                   + sum_k ln Gamma(alpha_g m_k + n_kg) - E ln Gamma(alpha_g base_k)]
        """
        if len(self.mean) == 1:
            return 0.0
        return float(self._evidence.sum() - self._price_of_base)

    def fitted(self, bounds: tuple[float, float] | None) -> Self:
        """With a higher `value`, or as it is. alpha is learned within the `bounds`, if given."""
        if len(self.mean) == 1:
            return self
        best = self._climbed(bounds)
        if bounds is None:
            return best
        regrouped = best._regrouped()
        return best if regrouped is best else regrouped._climbed(bounds)

    @cached_property
    def _is_common(self) -> np.ndarray:
        """(G,) which groups share the highest alpha."""
        return self.alpha == self.alpha.max()

    @cached_property
    def _levels(self) -> _Levels:
        alpha = np.unique(self.alpha)
        of_groups = (self.alpha[:, None] == alpha).astype(float)
        return _Levels(alpha, of_groups, of_groups.sum(0))

    @cached_property
    def _prior_rows(self) -> np.ndarray:
        """(K, G) alpha_g m_k."""
        return self.mean[:, None] * self.alpha

    @cached_property
    def _log_normaliser(self) -> np.ndarray:
        """(G,) of Dirichlet(alpha_g m)."""
        alpha = self._levels.alpha
        return self._levels.of_groups @ _log_beta(self.mean[:, None] * alpha, alpha)

    @cached_property
    def _price_of_base(self) -> float:
        """What the doubt about the base measure costs the groups, and its KL."""
        doubt = self._levels.n_groups @ _jensen_gaps(self._levels.alpha, self.base).sum(1)
        return doubt + self.table.divergence(self.base)

    @cached_property
    def _digamma(self) -> np.ndarray:
        return digamma(self.concentration)

    @cached_property
    def _evidence(self) -> np.ndarray:
        """(G,) ln of each group's Dirichlet-multinomial probability, were the base measure m."""
        return _log_beta(self.concentration, self.alpha + self.table.sizes) - self._log_normaliser

    @cached_property
    def _curvature(self) -> tuple[np.ndarray, float]:
        """Minus the second derivatives, less the first, in (K,) ln m and in the common ln alpha."""
        alpha, level, n_groups = self._levels
        own = self.mean[:, None] * alpha
        bend = own**2 * (
            n_groups * rough_trigamma(own) - rough_trigamma(self.concentration) @ level
        )
        totals = alpha[-1] + self.table.sizes[self._is_common]
        of_totals = alpha[-1] ** 2 * (rough_trigamma(alpha[-1]) - rough_trigamma(totals)).sum()
        return np.maximum(bend.sum(1), 0) + self.table.prior, bend[:, -1].sum() - of_totals

    def promise(self, summit: Self) -> float:
        """What a step should gain, if m and alpha were the best for the counts of `summit`.

        The slope in ln(alpha m_k) changes by sum_g alpha_g m_k (the change in E ln weights_kg).
        """
        tilt = np.vecdot(self._prior_rows, self.log_weights - summit.log_weights)
        stiffness, curvature = summit._curvature
        return (tilt @ (tilt / stiffness) + tilt.sum() ** 2 / max(curvature, _FLATTEST)) / 2

    def _climbed(self, bounds: tuple[float, float] | None) -> Self:
        """Newton's steps, each shortened until it gains."""
        best = self
        for _ in range(_MOST_STEPS):
            before = best
            turn, rise, promise = before._newton_step(bounds)
            for halving in range(_HALVINGS):
                if promise < _WORTHLESS * 30**halving:
                    break
                trial = before._moved(turn / 2**halving, rise / 2**halving)
                if trial.value > before.value:
                    best = trial
                    break
            if best.value < before.value + _SETTLED:
                break
        return best

    def _moved(self, turn: np.ndarray, rise: float) -> Self:
        """By a (K,) step in ln m, and one in the logarithm of the common alpha."""
        mean = self.mean * np.exp(turn)
        common = self.alpha.max() * np.exp(rise)
        alpha = np.where(self._is_common, common, np.minimum(self.alpha, common))
        return replace(self, mean=mean / mean.sum(), alpha=alpha)

    def _newton_step(self, bounds: tuple[float, float] | None) -> tuple[np.ndarray, float, float]:
        """The steps that `_moved` takes, and what they should gain.

        They are those of `value` under Laplace's approximation for the base measure, which adds
        sum_k (prior_k - 1/2) ln m_k - (K - 1) / 2 ln sum(b) to the groups' evidence. m and alpha
        are nearly orthogonal in Fisher's metric, so each takes its own.
        """
        m, prior = self.mean, self.table.prior
        own = m[:, None] * self._levels.alpha
        level = self._levels.of_groups
        # The derivatives of the evidence in each ln(alpha m_k), level by level.
        slope = own * (self._digamma @ level - self._levels.n_groups * digamma(own))
        stiffness, curvature = self._curvature

        pull = slope.sum(1) + self.table.prior_slope(m) - 0.5
        behind = (prior + len(self.alpha)) / m
        gradient = pull - m * pull.sum() - (m * behind.sum() - behind) / (2 * self.base.sum())
        turn = (gradient - m * (m @ (gradient / stiffness)) / (m @ (m / stiffness))) / stiffness
        turn *= _LONGEST_STEP / max(np.abs(turn).max(), _LONGEST_STEP)
        if bounds is None:
            return turn, 0.0, float(gradient @ turn) / 2

        alpha = self._levels.alpha[-1]
        totals = alpha + self.table.sizes[self._is_common]
        along = slope[:, -1].sum() - alpha * (digamma(totals) - digamma(alpha)).sum()
        curvature = max(curvature - along, abs(along), _FLATTEST)
        along -= (len(m) - 1) / 2 * alpha * len(totals) / self.base.sum()
        rise = np.clip(along / curvature, -_LONGEST_STEP, _LONGEST_STEP)
        rise = float(np.clip(rise, *np.log(np.array(bounds) / alpha)))
        return turn, rise, float(gradient @ turn + along * rise) / 2

    def _regrouped(self) -> Self:
        """With alpha = K for each group that is too unlike the others to share theirs.

        One odd group among very many would otherwise be shrunk to their weights. Its alpha is one
        more learned number, so it must gain the price of that, and of choosing the group.
        """
        counts, sizes = self.table.counts, self.table.sizes
        common = self.alpha.max()
        loose = float(len(self.mean))
        if common < _LEAST_RATIO * loose:
            return self
        price = np.log(max(sizes.sum(), 1)) / 2
        price = np.where(self._is_common, price + np.log(len(sizes)), price)
        # A lower alpha gains about half of Pearson's statistic at most, so few groups need a trial.
        pearson = (1 / self.mean) @ counts**2 / np.maximum(sizes, 1e-9) - sizes
        pearson *= (common + 1) / (common + sizes)
        tried = np.flatnonzero(~self._is_common | (pearson > 2 * price))
        if not tried.size:
            return self
        is_common = self._is_common[tried]
        other = np.where(is_common, loose, common)
        own = self.mean[:, None] * other
        gain = _log_beta(own + counts[:, tried], other + sizes[tried]) - _log_beta(own, other)
        gain -= self._evidence[tried]
        changes = gain > np.where(is_common, price[tried], -price[tried])
        alpha = self.alpha.copy()
        alpha[tried[changes]] = other[changes]
        if not changes.any() or 2 * np.count_nonzero(alpha < common) >= len(alpha):
            return self
        trial = replace(self, alpha=alpha)
        is_simpler = n_concentrations(alpha) < n_concentrations(self.alpha)
        return trial if is_simpler or trial.value > self.value else self


class Climb(NamedTuple):
    """A hierarchy from sweep to sweep.

    Newton's steps cost several times what the groups' conjugate update does. So they wait until
    they promise as much as that gains, and at most for a few sweeps.
    """

    best: Hierarchy
    summit: Hierarchy  # where the last steps ended
    left: float  # about what those left to gain
    n_waited: int = 0

    @classmethod
    def of(cls, first: Hierarchy, bounds: tuple[float, float] | None) -> "Climb":
        best = first.fitted(bounds)
        return cls(best, best, _LEFT * (best.value - first.value))

    def updated(self, table: Table, bounds: tuple[float, float] | None) -> "Climb":
        last, first = self.best, self.best.recounted(table)
        gain = np.vdot(table.counts - last.table.counts, first.log_weights - last.log_weights) / 2
        is_due = self.left + first.promise(self.summit) > max(gain, _WORTHLESS)
        if is_due or self.n_waited == _MOST_WAITED:
            return self.of(first, bounds)
        return self._replace(best=first, n_waited=self.n_waited + 1)


def n_concentrations(alpha: np.ndarray) -> int:
    """How many numbers a learned alpha holds: the common one, and one for each odd group."""
    return 1 + int(np.count_nonzero(alpha < alpha.max()))


def _log_beta(concentration: np.ndarray, total: np.ndarray) -> np.ndarray:
    """(G,) the multivariate Beta function's logarithm, of (K, G) concentrations with these sums."""
    return gammaln(concentration).sum(0) - gammaln(total)


def _jensen_gaps(alpha: np.ndarray, base: np.ndarray) -> np.ndarray:
    """(levels, K) E ln Gamma(alpha base_k) - ln Gamma(alpha m_k), under Dirichlet(base).

    In ln Gamma(x) = ln Gamma(1 + x) - ln x the second term has a closed form. The first is smooth,
    so the trapezoid rule in the logit of the Beta marginal gives it to about ten digits.
    """
    total = base.sum()
    mean = (base / total)[:, None]
    taken = base[:, None]
    left = total - taken
    logit = np.log(taken / left) + np.sqrt(1 / taken + 1 / left) * _NODES
    log_density = taken * log_expit(logit) + left * log_expit(-logit)
    density = np.exp(log_density - log_density.max(1, keepdims=True))
    x = alpha[:, None, None] * expit(logit)
    centre = alpha[:, None, None] * mean
    # Without its tangent, whose mean is known, the integrand is small and so are its errors.
    rest = gammaln(1 + x) - gammaln(1 + centre) - digamma(1 + centre) * (x - centre)
    of_log = np.log(mean[:, 0]) - digamma(base) + digamma(total)
    return np.vecdot(rest, density) / density.sum(1) + of_log


def rough_trigamma(x: np.ndarray) -> np.ndarray:
    """To 1%, and far closer for a large x. SciPy's own costs more than the rest of an update."""
    inverse = 1 / (x + 0.5)
    return 1 / (x * x) + inverse / (1 + inverse * inverse / 12)
