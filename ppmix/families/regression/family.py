"""The family of Gaussians and Student-t's whose rows have covariates, known errors or both."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist
from scipy.special import gammaincinv, ndtr, stdtr

from ppmix._util import blocks
from ppmix.data.lines import design_of, least_squares
from ppmix.data.residuals import error_variances
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.distributions import LinearMixture, unwrap
from ppmix.distributions.linear import coloured
from ppmix.families.base import Likelihood, register
from ppmix.families.elliptical import predictive
from ppmix.families.elliptical.base import EllipticalBase
from ppmix.families.elliptical.frame import FisherFrame
from ppmix.families.elliptical.records import Components, Statistics
from ppmix.families.records import Counts, Request
from ppmix.families.regression import expanded, kernel
from ppmix.families.regression.frame import LineFrame
from ppmix.families.regression.linear_rows import LinearRows


@register
@dataclass(frozen=True, eq=False)
class Linear(LinearRows, EllipticalBase):
    """The components describe the residuals before the errors.

    They are no `Ellipsoids`, since a row's density does not follow from its cells alone.
    """

    def n_parameters(self, k: int) -> int:
        return super().n_parameters(k) + k * self.n_columns * self.n_slopes

    # Reading a model

    @classmethod
    def read(cls, observed: dist.Distribution) -> Likelihood | None:
        mixture: Any = unwrap(observed)
        if type(mixture) is not LinearMixture:
            return None
        found = cls.of_mixture(mixture, basis=mixture.basis, has_errors=mixture.errors is not None)
        if mixture.basis is not None:
            found.parameters["coefficients"] = np.asarray(mixture.coefficients, dtype=float)
        return found

    def declared(self, observed: dist.Distribution, missing: bool) -> dist.Distribution:
        mixture: Any = unwrap(observed)
        mixture.missing = missing
        mixture.resolution = self.resolution
        return mixture

    # The data pass

    def prepare(self, at: Components, request: Request) -> tuple[kernel.LinearKernel, kernel.Terms]:
        at = at if self.cell is None else predictive.widened(at, self.cell)
        centred = kernel.prepare(
            at, self.excess(at), self.independent_tails, self.basis, self.has_errors, request
        )
        return expanded.fastest(*centred, at, request)

    def statistics(
        self, at: Components, prepared: tuple[Any, Any], counts: Counts, sums: Any
    ) -> Statistics:
        arithmetic, terms = prepared
        sums = arithmetic.collect(at, terms, sums)
        own = (arithmetic.elliptical, terms.elliptical)
        stats = super().statistics(at, own, counts, sums.elliptical)
        if self.basis is None:
            return stats
        k = len(at.mean)
        return stats._replace(design=sums.design[:k], cross=sums.cross[:k])

    # The search

    @property
    def n_rounds(self) -> int:
        """A prior that lagged an extrapolation would pull harder than rows with large errors do."""
        return 3 if self.has_errors else 1

    def guess(self, rows: Rows, k: int, summary: Summary) -> Components:
        """Least squares on each one's rows, which count as far as their errors allow."""
        design = design_of(rows, self.basis)
        weight = rows.weights[:, None] / (1 + error_variances(rows) / summary.spread)
        x = rows.x - summary.centre
        fitted = np.zeros((k, self.n_columns, design.shape[1]))
        for j in range(k):
            if (own := np.flatnonzero(rows.label == j)).size:
                fitted[j] = least_squares(design[own], x[own], weight[own].T[None])[0]
        at = self._typical(summary.centre + fitted[..., 0], summary)
        return at if self.basis is None else at._replace(slopes=fitted[..., 1:])

    def joint(self, stats: Statistics) -> tuple[np.ndarray, np.ndarray]:
        """The Gaussians in `coordinates` that have each one's regression and its rows' covariates.

        Their means are (K, r + d), and their covariances are one block.
        """
        at, r = stats.at, self.n_slopes
        # One more row, spread as all the rows are, keeps the covariates' covariance regular.
        moments = stats.design * np.sign(stats.pull)[:, None, None] + np.eye(1 + r)
        moments = moments / moments[:, :1, :1]
        centre = moments[:, 1:, :1]
        spread = moments[:, 1:, 1:] - centre @ centre.mT
        # BYY's signed weights may leave it indefinite.
        spread = _raised(spread, 1 / (stats.count + 1))
        lift = np.concatenate([np.broadcast_to(np.eye(r), spread.shape), at.slopes], axis=1)
        mean = (lift @ centre)[..., 0]
        mean[:, r:] += at.mean
        covariance = lift @ spread @ lift.mT
        covariance[:, r:, r:] += blocks.dense(blocks.inverse(at.precision))
        return mean, covariance[:, None]

    def conditional(self, joint: Components) -> Components:
        """The regressions of such Gaussians, with all their other fields."""
        r = self.n_slopes
        precision = joint.precision[:, 0]
        covariance = blocks.inverse(precision[:, r:, r:])
        slopes = -covariance @ precision[:, r:, :r]
        own = blocks.inverse(blocks.from_dense(covariance, self.block_size))
        gain = blocks.log_det(own).sum(1) - blocks.log_det(precision)
        mean = joint.mean[:, r:] - (slopes @ joint.mean[:, :r, None])[..., 0]
        return joint._replace(mean=mean, slopes=slopes, precision=own, log_det=joint.log_det + gain)

    def _squared_gaps(self, at: Components) -> np.ndarray:
        """Averaged over the covariates of all the rows."""
        gaps = super()._squared_gaps(at)
        for j in range(self.n_slopes):
            gaps = gaps + super()._squared_gaps(at._replace(mean=at.slopes[..., j]))
        return gaps

    def frame(self, stats: Statistics, guide: Any) -> FisherFrame:
        return FisherFrame(stats, guide) if self.basis is None else LineFrame(stats, guide)

    # Objectives

    def log_det_power(self, k: int) -> float:
        """|F| has one more factor |T_k| for each covariate."""
        return super().log_det_power(k) - self.n_slopes / 2

    def _squared_drift(self, stats: Statistics) -> np.ndarray:
        drift = super()._squared_drift(stats)
        if self.basis is None:
            return drift
        return drift + (blocks.times(stats.at.precision, stats.cross) * stats.cross).sum((1, 2))

    def imagined(self, stats: Statistics, size: float, reach: float) -> Statistics:
        """Their covariates are spread as all the rows' are, and make up for negative weights."""
        more = super().imagined(stats, size, reach)
        if self.basis is None:
            return more
        design = stats.design.copy()
        design[:, 0, 0] = more.pull
        total = design[:, 1:, :1]
        explained = total @ total.mT / np.maximum(more.pull, 1e-100)[:, None, None]
        scatter = _raised(design[:, 1:, 1:] - explained, np.zeros(len(design)))
        added = (more.pull - stats.pull)[:, None, None] * np.eye(self.n_slopes)
        design[:, 1:, 1:] = explained + scatter + added
        return more._replace(design=design)

    # A finished fit

    def predictive(self, at: Components, cell: np.ndarray) -> tuple[Self, Components]:
        family, new = super().predictive(at, cell)
        leverage = at.leverage
        if leverage is not None:
            # Relative to the widening at the covariates' centre, which `new` has already.
            scale = 1 if at.shape is None else at.shape / at.rate
            leverage = leverage * (scale / (1 + at.excess / self.n_columns * scale))[:, None, None]
        return family, new._replace(slopes=at.slopes, leverage=leverage)

    def _at_covariates(self, at: Components, extras: dict[str, Any]) -> tuple[Any, Any]:
        """The (K, d, n) shifts of the means, and (K, n) factors on the scale matrices."""
        k, d = at.mean.shape
        if self.basis is None or "covariates" not in extras:
            return np.zeros((k, d, 1)), np.ones((k, 1))
        whitened = self.basis.whitened(extras["covariates"]).T
        design = np.vstack([np.ones(whitened.shape[1]), whitened])
        widening = np.ones((k, design.shape[1]))
        if at.leverage is not None:
            widening += ((at.leverage @ design) * design).sum(1)
        return at.slopes @ whitened, widening

    def draw_given(
        self, terms: Components, z: np.ndarray, extras: dict[str, Any], rng: np.random.Generator
    ) -> np.ndarray:
        x = self.draw(terms, z, rng)
        if self.basis is not None:
            shift, widening = self._at_covariates(terms, extras)
            each = np.arange(len(z)) % shift.shape[2]
            x += shift[z, :, each] + (x - terms.mean[z]) * (np.sqrt(widening[z, each, None]) - 1)
        if "errors" in extras:
            x += coloured(np, extras["errors"], rng.standard_normal(x.shape))
        return x

    def cdf(
        self, at: Components, direction: np.ndarray, values: np.ndarray, extras: dict[str, Any]
    ) -> np.ndarray | None:
        if self.independent_tails and np.count_nonzero(direction) > 1:
            return None
        shift, widening = self._at_covariates(at, extras)
        each = np.broadcast_to(direction, at.mean.shape)
        variance = blocks.quadratic(at.scale_blocks(), each)[:, None] * widening
        standard = (values - (at.mean @ direction)[:, None] - direction @ shift) / np.sqrt(variance)
        if (errors := extras.get("errors")) is not None:
            added = errors**2 @ direction**2 if errors.ndim == 2 else errors @ direction @ direction
            return _cdf_with_error(at, standard, added / variance)
        return ndtr(standard) if at.shape is None else stdtr(2 * at.shape[:, None], standard)

    def condition(self, at: Components, row: np.ndarray) -> tuple[Self, Components]:
        self._refuse_conditioning()
        return super().condition(at, row)


def _cdf_with_error(at: Components, standard: np.ndarray, added: np.ndarray) -> np.ndarray:
    """(K, n) E Phi(standard / sqrt(1 / z + added)), over a latent scale z of mean 1.

    The trapezoid rule takes z at evenly spaced normal scores.
    """
    if at.shape is None:
        return ndtr(standard / np.sqrt(1 + added))
    scores = np.linspace(-6, 6, 49)
    weights = np.exp(-(scores**2) / 2)
    scales = np.maximum(gammaincinv(at.shape, ndtr(scores)[:, None]) / at.shape, 1e-300)
    total = np.zeros(np.broadcast_shapes(standard.shape, added.shape))
    for weight, z in zip(weights, scales):
        total += weight * ndtr(standard / np.sqrt(1 / z[:, None] + added))
    return total / weights.sum()


def _raised(matrices: np.ndarray, least: np.ndarray) -> np.ndarray:
    """(K, r, r) symmetric matrices with no eigenvalue below the (K,) `least`."""
    values, axes = np.linalg.eigh(matrices)
    return axes * np.maximum(values, least[:, None])[:, None] @ axes.mT
