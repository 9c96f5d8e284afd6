"""The family of Gaussians and Student-t's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.distributions as dist

from ppmix._util import blocks
from ppmix.data.kmeans import centres
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary, filled
from ppmix.distributions import Mixture, as_mixture
from ppmix.families.base import Likelihood, register
from ppmix.families.elliptical import kernel, predictive
from ppmix.families.elliptical.base import EllipticalBase
from ppmix.families.elliptical.records import Components
from ppmix.families.records import Request


@register
@dataclass(frozen=True, eq=False)
class Elliptical(EllipticalBase):
    """Gaussians, or Student-t's where the components have a Gamma prior on a latent scale.

    Its `terms` are `Components`, and its statistics are `Statistics`.
    """

    @classmethod
    def read(cls, observed: dist.Distribution) -> Likelihood | None:
        mixture = as_mixture(observed)
        return None if mixture is None else cls.of_mixture(mixture)

    def declared(self, observed: dist.Distribution, missing: bool) -> Mixture:
        mixture = as_mixture(observed)
        assert mixture is not None
        mixture.missing = missing
        mixture.resolution = self.resolution
        return mixture

    def prepare(
        self, at: Components, request: Request
    ) -> tuple[kernel.EllipticalKernel, kernel.Terms]:
        at = at if self.cell is None else predictive.widened(at, self.cell)
        return kernel.prepare(at, self.excess(at), self.independent_tails, request)

    def guess(self, rows: Rows, k: int, summary: Summary) -> Components:
        assert rows.label is not None
        chosen = (rows.label >= 0) & (rows.label < k)
        present, compact = np.unique(rows.label[chosen], return_inverse=True)
        means = np.tile(summary.centre, (k, 1))
        if present.size:
            x = filled(rows.x[chosen], summary.centre) - summary.centre
            means[present] += centres(x, rows.weights[chosen], compact)
        return self.at_means(means, summary)

    def at_means(self, means: np.ndarray, summary: Summary) -> Components:
        return self._typical(means, summary)

    def like(self, weight: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> Components:
        precision = blocks.inverse(blocks.resized(covariances, self.block_size))
        return self._start(weight, means, precision)

    def left_out(
        self, at: Components, distance: np.ndarray, held: np.ndarray, rows: np.ndarray, nu: Any
    ) -> np.ndarray:
        """From (K, n) squared distances D, the share of each row that a component `held`, and the
        (K,) `rows` behind each mean and `nu` behind each covariance.

        With the leverage h = D / nu, D becomes -(nu - 1) ln(1 - h) for a row's own component and
        (nu + 1) ln(1 + h) for the others, as in the Normal-Wishart's predictive density.
        """
        nu, rows = nu[:, None], rows[:, None]
        leverage = np.maximum(distance, 0) / nu
        own = -(nu - 1) * np.log1p(-np.minimum(leverage * (1 + 1 / rows), 1 - 1e-9))
        other = (nu + 1) * np.log1p(leverage * rows / (rows + 1))

        def cost(squared: np.ndarray) -> np.ndarray:
            if at.shape is None:
                return squared / 2
            power = at.shape[:, None] + self.n_columns / 2
            return power * np.log1p(squared / (2 * at.rate[:, None]))

        return cost(distance + at.excess[:, None]) - held * cost(own) - (1 - held) * cost(other)
