"""Components with any prior and likelihood, moved by Metropolis-Hastings on local Gaussians."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from ppmix._k_posterior.components import Clusters
from ppmix._k_posterior.single import Single

_N_PRIOR_DRAWS = 256
_MOST_STARTS = 1024
_NEWTON_STEPS = 3
_TAIL_DF = 4.0
# In units of the prior's width: the widest Gaussian's precision, and the longest Newton step.
_LEAST_CURVATURE = 0.5
_LONGEST_STEP = 3.0

#: (B,) values, (B, P) gradients and (B, P, P) Hessians of a log density.
_Derivatives = tuple[np.ndarray, np.ndarray, np.ndarray]


class _Local(NamedTuple):
    """Gaussians that match log densities at B points, in units of the prior's width."""

    value: np.ndarray  # (B,)
    newton: np.ndarray  # (B, P) from the point to the Gaussian's mean
    axes: np.ndarray  # (B, P, P) in columns
    widths: np.ndarray  # (B, P) along those

    @classmethod
    def of(cls, derivatives: _Derivatives, unit: np.ndarray) -> "_Local":
        value, *slopes = derivatives
        gradient, hessian = (np.where(np.abs(part) < 1e100, part, 0) for part in slopes)
        curvature, axes = np.linalg.eigh(hessian * np.outer(unit, unit))
        widths = np.maximum(np.abs(curvature), _LEAST_CURVATURE) ** -0.5
        newton = np.einsum("bij,bj->bi", axes, widths**2 * _along(axes, gradient * unit))
        newton /= np.maximum(np.linalg.norm(newton, axis=1, keepdims=True) / _LONGEST_STEP, 1)
        return cls(np.fmax(value, -np.inf), newton, axes, widths)

    def offsets(self, white: np.ndarray) -> np.ndarray:
        return np.einsum("bij,bj->bi", self.axes, self.widths * white)

    def distances(self, offsets: np.ndarray) -> np.ndarray:
        """(B,) squared, in widths."""
        return ((_along(self.axes, offsets) / self.widths) ** 2).sum(1)

    @property
    def log_volume(self) -> np.ndarray:
        return np.log(self.widths).sum(1)


class Laplace:
    """A `ComponentSampler`. Each chain's shared latents phi start at the fit's."""

    def __init__(self, single: Single, n_chains: int, rng: np.random.Generator) -> None:
        self.single = single
        self.rng = rng
        self.n_parameters = single.n_own
        self.cost = cost_of(single)
        fitted = single.fitted()
        self.n_kinds = single.declared.n_kinds
        self.phi = np.tile(fitted[0, : single.n_shared], (n_chains, 1))
        self._phi_unit = 10 * (1 + np.abs(self.phi[0]))
        chain = np.zeros(_N_PRIOR_DRAWS, int)
        kind = rng.integers(self.n_kinds, size=_N_PRIOR_DRAWS)
        drawn = self.from_prior(chain, kind)
        self._unit = np.subtract(*np.nanquantile(drawn, [0.84, 0.16], axis=0)) / 2
        # Newton's method starts from the best of these, whose densities are kept beside them.
        self._starts = np.zeros((0, single.n_own))
        self._start_densities = np.zeros((0, len(single.declared.rows)))
        self._remember(self._points(chain, drawn), kind)
        self._remember(fitted, np.arange(len(fitted)))
        #: Points near the fit, at which to check the model.
        self.probes = np.repeat(fitted, 8, axis=0)
        jitter = np.r_[np.full(single.n_shared, 0.1), np.minimum(0.1 * self._unit, 0.3)]
        self.probes += jitter * rng.standard_normal(self.probes.shape)

    def propose(self, clusters: Clusters, is_new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """q is a Student-t with the curvature at the mode, found from the rows and phi alone."""
        size, p = clusters.theta.shape
        centre, local = self._mode(clusters)
        white = self.rng.standard_normal((size, p))
        white /= np.sqrt(self.rng.chisquare(_TAIL_DF + p, (size, 1)) / (_TAIL_DF + p))
        drawn = centre + self._unit * local.offsets(white)
        theta = np.where(is_new[:, None], drawn, clusters.theta)
        log_q = _log_student(local.distances((theta - centre) / self._unit), _TAIL_DF + p, p)
        log_q -= local.log_volume + np.log(self._unit).sum()
        _, own, rows = self.single.densities(self._points(clusters.chain, theta), clusters.kind)
        return theta, np.fmax(own + np.where(clusters.member, rows, 0).sum(1), -np.inf) - log_q

    def step(self, clusters: Clusters, is_warming: bool) -> np.ndarray:
        if is_warming:
            few = clusters.take(self.rng.integers(len(clusters.chain), size=16))
            self._remember(self._points(few.chain, few.theta), few.kind)
        theta = self._metropolis(
            lambda theta: self._of_theta(clusters, theta), clusters.theta, self._unit
        )
        if self.single.n_shared:
            moved = clusters._replace(theta=theta)
            self.phi = self._metropolis(
                lambda phi: self._of_phi(moved, phi), self.phi, self._phi_unit
            )
        return theta

    def from_prior(self, chain: np.ndarray, kind: np.ndarray) -> np.ndarray:
        if not len(chain):
            return np.zeros((0, self.n_parameters))
        bits = self.rng.integers(2**32, size=(len(chain), 2), dtype=np.uint32)
        return self.single.draws(self.phi[chain], kind, bits)

    def log_densities(self, clusters: Clusters) -> np.ndarray:
        return self.single.densities(self._points(clusters.chain, clusters.theta), clusters.kind)[2]

    def _points(self, chain: np.ndarray, theta: np.ndarray) -> np.ndarray:
        return np.hstack([self.phi[chain], theta])

    def _remember(self, points: np.ndarray, kind: np.ndarray) -> None:
        _, own, rows = self.single.densities(points, kind)
        is_usable = np.isfinite(own)
        starts = np.r_[self._starts, points[is_usable, self.single.n_shared :]]
        densities = np.r_[self._start_densities, np.fmax(rows[is_usable], -1e10)]
        self._starts = starts[-_MOST_STARTS:]
        self._start_densities = densities[-_MOST_STARTS:]

    def _mode(self, clusters: Clusters) -> tuple[np.ndarray, _Local]:
        """After a few of Newton's steps. One that loses is tried again, shorter."""
        theta = self._starts[(clusters.member @ self._start_densities.T).argmax(1)]
        best = self._of_theta(clusters, theta)
        stride = np.ones((len(theta), 1))
        for _ in range(_NEWTON_STEPS - 1):
            trial = theta + stride * self._unit * best.newton
            local = self._of_theta(clusters, trial)
            gains = local.value > best.value
            theta = _where(gains, trial, theta)
            best = _Local(*(_where(gains, new, old) for new, old in zip(local, best)))
            stride = _where(gains, np.ones_like(stride), stride / 4)
        return theta + stride * self._unit * best.newton, best

    def _of_theta(self, clusters: Clusters, theta: np.ndarray) -> _Local:
        """Each cluster's conditional density of theta."""
        q = self.single.n_shared
        value, gradient, hessian = self.single.derivatives(
            self._points(clusters.chain, theta),
            clusters.kind,
            clusters.member,
            np.zeros(len(theta)),
        )
        return _Local.of((value, gradient[:, q:], hessian[:, q:, q:]), self._unit)

    def _of_phi(self, clusters: Clusters, phi: np.ndarray) -> _Local:
        """Each chain's conditional density of phi, whose prior its clusters count once in all."""
        q = self.single.n_shared
        sizes = np.bincount(clusters.chain, minlength=len(phi))
        value, gradient, hessian = self.single.derivatives(
            np.hstack([phi[clusters.chain], clusters.theta]),
            clusters.kind,
            clusters.member,
            1 / sizes[clusters.chain],
        )
        sums = np.zeros(len(phi)), np.zeros(phi.shape), np.zeros((*phi.shape, q))
        for total, part in zip(sums, (value, gradient[:, :q], hessian[:, :q, :q])):
            np.add.at(total, clusters.chain, part)
        sums[0][sizes == 0] = -np.inf  # a chain whose rows are all noise stays where it is
        return _Local.of(sums, self._phi_unit)

    def _metropolis(
        self, local_at: Callable[[np.ndarray], _Local], points: np.ndarray, unit: np.ndarray
    ) -> np.ndarray:
        """One step that would leave the local Gaussian as it is. With s drawn from (0, 1],

        new = point + (1 - sqrt(1 - s^2)) Newton's step + s x a draw of that Gaussian's width
        """
        size = np.minimum(self.rng.uniform(0.05, 1.2, (len(points), 1)), 1)
        pull = 1 - np.sqrt(1 - size**2)
        here = local_at(points)
        white = self.rng.standard_normal(points.shape)
        move = pull * here.newton + size * here.offsets(white)
        there = local_at(points + unit * move)
        log_forth = -(white**2).sum(1) / 2 - here.log_volume
        log_back = -there.distances((move + pull * there.newton) / size) / 2 - there.log_volume
        log_ratio = there.value - here.value + log_back - log_forth
        is_taken = -self.rng.standard_exponential(len(points)) < log_ratio
        return _where(is_taken, points + unit * move, points)


def cost_of(single: Single) -> float:
    """`ComponentSampler.cost`, which is known before anything is compiled."""
    size = single.n_shared + single.n_own
    declared = single.declared
    by_row = 100 + size * (50 + 30 * declared.rows.n_columns)
    if any("tails" in factor.roles for factor in declared.declaration.guide.factors):
        by_row += 1500  # for the derivatives of ln Gamma
    if declared.factorises_rows:
        by_row *= 8
    return 5e-5 + 1e-9 * (len(declared.rows) * by_row + 1000 * size**2)


def _along(axes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("bij,bi->bj", axes, vectors)


def _where(chosen: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Along the first axis."""
    return np.where(chosen, one.T, other.T).T


def _log_student(distances: np.ndarray, df: float, p: int) -> np.ndarray:
    """The standard Student-t in p dimensions, at these squared distances."""
    constant = gammaln((df + p) / 2) - gammaln(df / 2) - p / 2 * np.log(df * np.pi)
    return constant - (df + p) / 2 * np.log1p(distances / df)
