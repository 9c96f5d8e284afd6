"""The guide of K factor analysers, as regressions of each column on u = (1, s).

    tau_j             ~ Gamma(shape, rate_j)
    c_j | tau         ~ Normal(centre_j, centre_variance / tau_j)
    A_kj | c, tau     ~ Normal(coefficients_kj + slope_k (c_j - centre_j), covariance_k / tau_j)

A_kj holds column j's mean and loadings in component k, and c is the centre of the means. Every
column has the same regressors, so all share one small covariance.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ppmix.families.low_rank.records import moved


class Regressions(NamedTuple):
    """A factor that a component does not use has zeros throughout."""

    coefficients: np.ndarray  # (K, 1 + R, d)
    covariance: np.ndarray  # (K, 1 + R, 1 + R)
    slope: np.ndarray  # (K, 1 + R)
    centre: np.ndarray  # (d,)
    centre_variance: float
    shape: float
    rate: np.ndarray  # (d,)

    @property
    def precision(self) -> np.ndarray:
        """(d,) E tau."""
        return self.shape / self.rate

    @property
    def in_use(self) -> np.ndarray:
        """(K, 1 + R)."""
        return self.covariance.diagonal(axis1=1, axis2=2) > 0

    def doubt(self, *, about_centre: bool = False) -> np.ndarray:
        """(K, 1 + R, 1 + R) sum_j tau_j Cov A_kj, or the same with c taken from the means."""
        slope = self.slope - np.eye(self.slope.shape[1])[0] if about_centre else self.slope
        through_centre = self.centre_variance * slope[:, :, None] * slope[:, None]
        return len(self.rate) * (self.covariance + through_centre)

    def squares(self) -> np.ndarray:
        """(K, 1 + R, 1 + R) sum_j E tau_j A_kj A_kj', with c taken from the means."""
        offsets = moved(self.coefficients, -self.centre)
        return offsets * self.precision @ offsets.mT + self.doubt(about_centre=True)

    def take(self, order: np.ndarray) -> "Regressions":
        return self._replace(
            coefficients=self.coefficients[order],
            covariance=self.covariance[order],
            slope=self.slope[order],
        )

    def mapped(self, maps: np.ndarray) -> "Regressions":
        """With each A_k multiplied from the left by its matrix."""
        return self._replace(
            coefficients=maps @ self.coefficients,
            covariance=maps @ self.covariance @ maps.mT,
            slope=(maps @ self.slope[..., None])[..., 0],
        )

    def only(self, kept: np.ndarray) -> "Regressions":
        """With the factors that a (K, R) mask keeps, moved to the front."""
        kept = np.column_stack([np.ones(len(kept), bool), kept])
        order = np.argsort(~kept, axis=1, kind="stable")[:, : kept.sum(1).max()]
        return self.mapped(np.eye(kept.shape[1])[order] * kept[:, None])

    def reparametrised(self, design: np.ndarray, prior: np.ndarray) -> "Regressions":
        """With the shift and the linear map of the factors that raise the bound most.

        They change no fitted value, and plain updates would take hundreds of sweeps to make them.
        The factors become white, and the loadings orthogonal and ordered by their size.

        Args:
            design: (K, 1 + R, 1 + R) sum E u u'.
            prior: (m,) the prior precisions over tau of the mean, and of any slopes after it.
        """
        (k, size, _), m = design.shape, len(prior)
        used = self.in_use[:, m:]
        identity, both = np.eye(size - m), used[:, :, None] & used[:, None]
        known = design[:, :m, :m] + 1e-12 * np.eye(m)
        n = known[:, :1, :1]
        sums = design[:, m:, :m] * used[..., None]
        squares = self.squares()
        gram = squares[:, m:, m:]
        # A shift b gives mean + W b and s - b, so it weighs one's prior against the other's.
        # That is b known + gram b diag(prior) = pull, which parts along the axes of the gram.
        sizes, axes = np.linalg.eigh(gram)
        pull = axes.mT @ (sums - prior * squares[:, m:, :m])
        stiffness = known[:, None] + np.maximum(sizes, 0)[..., None, None] * np.diag(prior)
        shift = axes @ np.linalg.solve(stiffness, pull[..., None])[..., 0] * used[..., None]
        scatter = design[:, m:, m:] + 1e-12 * identity - sums @ shift.mT - shift @ sums.mT
        scatter += shift @ known @ shift.mT
        root = np.linalg.cholesky(np.where(both, scatter / n, identity))
        # A negative eigenvalue keeps each unused factor apart, and last.
        sizes, axes = np.linalg.eigh(np.where(both, root.mT @ gram @ root, -identity))
        axes = (axes * (sizes > 0)[:, None])[..., ::-1]
        maps = np.zeros((k, size, size))
        maps[:, :m, :m] = np.eye(m)
        maps[:, :m, m:] = shift.mT
        maps[:, m:, m:] = (root @ axes).mT
        return self.mapped(maps)

    def worth(self, count: np.ndarray) -> np.ndarray:
        """(K, R) the nats that each factor adds to the bound, once it has settled.

        With l = w' T w, its doubt u and P = 1 + l + u, n rows gain n (P - 1 - ln P) / 2, and the
        loadings cost d ln(1 + l / u) / 2.
        """
        signal = self.coefficients[:, 1:] ** 2 @ self.precision
        doubt = self.doubt().diagonal(axis1=1, axis2=2)[:, 1:]
        gain = count[:, None] * (signal + doubt - np.log1p(signal + doubt))
        return (gain - len(self.rate) * np.log1p(signal / np.maximum(doubt, 1e-300))) / 2


def posterior_covariance(design: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """(design + diag(1 / variance))^-1, in a form that allows a variance of 0."""
    scale = np.sqrt(variance[:, :, None] * variance[:, None])
    return scale * np.linalg.inv(np.eye(variance.shape[1]) + scale * design)


class ScaledColumns(dist.Distribution):
    """(..., R, d) arrays whose columns are independent, Normal(loc_kj, sd_j^2 tril_k tril_k').

    NumPyro's MatrixNormal would take the columns' scales as a d x d matrix.
    """

    pytree_data_fields = ("loc", "tril", "sd")

    def __init__(self, loc: Any, tril: Any, sd: Any) -> None:
        self.loc = loc
        self.tril = tril
        self.sd = sd
        super().__init__(event_shape=jnp.shape(loc))

    @property
    def support(self) -> Any:  # type: ignore[override]
        return dist.constraints.independent(dist.constraints.real, self.event_dim)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        white = dist.Normal().sample(key, sample_shape + self.event_shape)
        return self.loc + self.tril @ white * self.sd

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        white = jnp.linalg.inv(self.tril) @ ((value - self.loc) / self.sd)
        scale = jnp.diagonal(self.tril, axis1=-2, axis2=-1)[..., None] * self.sd
        return (dist.Normal().log_prob(white) - jnp.log(scale)).sum(
            tuple(range(-self.event_dim, 0))
        )
