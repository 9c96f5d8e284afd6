"""The weights of groups. Their base measure is a chart, and each group has coordinates of its own.

Those are (G, K) Gammas, with any noise among the K. A group's are tied to no other group's, so
linear response eliminates them group by group.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.special import digamma, gammaln, log_softmax, logsumexp, zeta

from ppmix._posterior.charts.base import Chart, Point
from ppmix._posterior.charts.weights import log_dirichlet
from ppmix.data.rows import Rows
from ppmix.guides import GroupSticks, GroupWeights
from ppmix.guides.hierarchy import rough_trigamma

_LEAST_WEIGHT = 1e-300
_TINY = 1e-12  # as the shape of a Gamma


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupsChart(Chart):
    """base_k is proportional to m_k gamma_k / E gamma_k, for the guide's mean m.

    The guide is as sure of the base as if it had seen each group's weights. The Gammas here have
    the information that is left once those are integrated out: with a = alpha_g m_k,

        prior_k + sum_g a^2 (psi'(a) - psi'(a + n_gk))
    """

    factor: GroupWeights

    @cached_property
    def base(self) -> np.ndarray:
        """(K,) m."""
        return self.factor.q.base / self.factor.q.base.sum()

    @cached_property
    def concentration(self) -> np.ndarray:
        """(G, K) the shapes of the groups' own Gammas."""
        return self.factor.q.concentration.T

    @cached_property
    def mean(self) -> np.ndarray:
        """(G, K) the groups' weights."""
        return self.factor.q.mean.T

    @cached_property
    def gamma_shapes(self) -> np.ndarray:
        a = self._prior_rows
        information = a**2 * (zeta(2, a) - zeta(2, self.concentration))
        return self.factor.prior(len(self.base)) + np.maximum(information.sum(0), 0)

    @cached_property
    def gradients(self) -> np.ndarray:
        """(G, K, K) of each group's log weights, in its own coordinates."""
        return (np.eye(len(self.base)) - self.mean[:, None]) / np.sqrt(self.concentration[:, None])

    @cached_property
    def following(self) -> np.ndarray:
        """(G, K, K) how far the groups' coordinates follow each of the base's, at given counts."""
        of_base = (np.eye(len(self.base)) - self.base) * self.scale
        return (self._prior_rows / np.sqrt(self.concentration))[..., None] * of_base

    @property
    def _prior_rows(self) -> np.ndarray:
        return self.factor.group_concentration[:, None] * self.base

    def scores(self, k: int, rows: Rows) -> None:
        """The rows reach the base only through their groups' weights."""

    def spread(self, groups: np.ndarray, values: np.ndarray) -> csr_array:
        """(G x K, n) with each row's (n, K) values, as scores, at its own group's coordinates."""
        row, k = np.nonzero(values)
        place = groups[row] * values.shape[1] + k
        scores = values[row, k] / np.sqrt(self.concentration.ravel()[place])
        return csr_array((scores, (place, row)), shape=(self.concentration.size, len(values)))

    def point(self, coordinates: np.ndarray) -> Point:
        """Of the base alone. Its guide is a scaled Dirichlet."""
        shapes = self.gamma_shapes
        log_base = self._log_base(coordinates)
        log_rates = np.log(shapes / self.base)
        log_guide = log_dirichlet(log_base, shapes) + shapes @ log_rates
        log_guide -= shapes.sum() * logsumexp(log_base + log_rates, axis=1)
        if isinstance(self.factor, GroupSticks):
            log_left = np.logaddexp.accumulate(log_base[:, ::-1], axis=1)[:, ::-1]
            log_sticks = np.stack([log_base[:, :-1], log_left[:, 1:]], -1) - log_left[:, :-1, None]
            log_prior = log_dirichlet(log_sticks, self.factor.sticks(len(shapes))).sum(1)
            log_prior -= log_left[:, :-1].sum(1)  # from the sticks' density to the weights'
            site = np.exp(log_sticks[..., 0])
        else:
            log_prior = log_dirichlet(log_base, self.factor.prior(len(shapes)))
            site = np.exp(log_base)
        sites = {self.factor.sites[0].name: site}
        return Point({"weight": np.exp(log_base)}, sites, log_prior - log_guide)

    def reshaped(self, coordinates: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The groups' (S, G, K) coordinates given the base's (S, K), and the (S,) log Jacobian.

        Given the base, a Gamma's shape is alpha_g base_k + n_gk. Where a component is absent from
        a group that is below 1, and sets a long tail. So the linear `following` is replaced by a
        map that gives each logarithm the mean and variance of its own shape.
        """
        shape = self.concentration
        change = np.exp(self._log_base(coordinates)) - self.base
        given = np.maximum(
            shape + self.factor.group_concentration[:, None] * change[:, None], _TINY
        )
        log = (own - np.tensordot(coordinates, self.following, (1, 2))) / np.sqrt(shape)
        ratio = np.sqrt(rough_trigamma(given) / rough_trigamma(shape))
        log = digamma(given) - np.log(shape) + ratio * (log + np.log(shape) - digamma(shape))
        return log * np.sqrt(shape), np.log(ratio).sum((1, 2))

    def point_of_groups(self, coordinates: np.ndarray, own: np.ndarray) -> Point:
        """At (S, K) coordinates of the base, and (S, G, K) of the groups."""
        concentration = self.concentration
        log = log_softmax(own / np.sqrt(concentration) + np.log(concentration), axis=-1)
        alpha = self.factor.group_concentration
        base = np.exp(self._log_base(coordinates))
        log_prior = np.vecdot(alpha @ log, base) - log.sum((1, 2))
        for level, n_groups in zip(*np.unique(alpha, return_counts=True)):
            log_prior += n_groups * (gammaln(level) - gammaln(level * base).sum(1))
        sites = {self.factor.sites[1].name: np.maximum(np.exp(log), _LEAST_WEIGHT)}
        return Point({}, sites, log_prior - log_dirichlet(log, concentration).sum(1))

    def _log_base(self, coordinates: np.ndarray) -> np.ndarray:
        return log_softmax(coordinates * self.scale + np.log(self.base), axis=-1)
