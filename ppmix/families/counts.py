"""The family of independent Poisson counts.

A row's 2c + 1 features are its counts, whether each is observed, and the sum of their ln x!. The
coefficients are E ln(rate), -E rate and -1.
"""

from dataclasses import dataclass

import jax.scipy.special
import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import betainc, gammaincc, gammaln

from ppmix.families.discrete import Arrays, Discrete
from ppmix.families.records import Array, Chunk, Namespace


@dataclass(frozen=True)
class Poisson(Discrete):
    """Its terms are the (K, c) `rates` and `log_rates` that the guide expects.

    Unless the rates are points, `rate_shapes` has the shapes of their Gamma distributions.
    """

    role = "counts"

    n_columns: int

    @property
    def n_features(self) -> int:
        return 2 * self.n_columns + 1

    @property
    def n_parameters(self) -> int:
        return self.n_columns

    @staticmethod
    def encoded(cells: np.ndarray) -> np.ndarray:
        """(n, 2c + 1) features of (n, c) cells."""
        counts = np.nan_to_num(cells)
        return np.column_stack([counts, ~np.isnan(cells), gammaln(counts + 1).sum(1)])

    @staticmethod
    def parts(sums: Array) -> tuple[Array, Array]:
        """From (..., 2c + 1) features or their sums: the events, and the observed cells."""
        c = sums.shape[-1] // 2
        return sums[..., :c], sums[..., c : 2 * c]

    def coefficients(self, terms: Arrays) -> np.ndarray:
        rates = terms["rates"]
        return np.column_stack([terms["log_rates"], -rates, -np.ones(len(rates))])

    def features(self, xp: Namespace, chunk: Chunk) -> Array:
        return chunk.extras[self.role].T

    def log_predictive(self, xp: Namespace, terms: Arrays, chunk: Chunk) -> Array:
        """A negative binomial in each column, or a Poisson at a point."""
        features = chunk.extras[self.role]
        x, is_seen = self.parts(features)
        rates = terms["rates"]
        if "rate_shapes" not in terms:
            return xp.log(rates) @ x.T - rates @ is_seen.T - features[:, -1]
        log_gamma = gammaln if xp is np else jax.scipy.special.gammaln
        shape = terms["rate_shapes"]
        ways = (log_gamma(shape[:, None] + x) - log_gamma(shape)[:, None]).sum(2)
        powers = xp.log1p(shape / rates) @ x.T + (shape * xp.log1p(rates / shape)) @ is_seen.T
        return ways - powers - features[:, -1]

    def at_point(self, terms: Arrays) -> Arrays:
        return terms | {"log_rates": np.log(terms["rates"])}

    def roots(self, terms: Arrays) -> np.ndarray:
        return np.sqrt(terms["rates"])

    def distances(self, terms: Arrays) -> np.ndarray:
        return cdist(self.roots(terms), self.roots(terms), "sqeuclidean") / 2

    def imagined(
        self, terms: Arrays, sums: np.ndarray, rows: np.ndarray, reach: float
    ) -> np.ndarray:
        events, cells = self.parts(sums)
        explained = events / terms["rates"]
        falling = (cells - reach * explained) / (reach - 1)
        rising = (explained - reach * cells) / (reach - 1)
        added = np.maximum(np.maximum(falling, rising), rows[:, None])
        return sums + np.column_stack([added * terms["rates"], added, np.zeros(len(rows))])

    @staticmethod
    def cdf(terms: Arrays, j: int, values: np.ndarray) -> np.ndarray:
        """(K, n) P(count j <= value)."""
        rates = terms["rates"][:, [j]]
        beyond = np.floor(np.clip(values, 0, 2.0**53)) + 1
        if "rate_shapes" in terms:
            shape = terms["rate_shapes"][:, [j]]
            below = betainc(shape, beyond, shape / (shape + rates))
        else:
            below = gammaincc(beyond, rates)
        return np.where(values < 0, 0, below)

    def draw(self, terms: Arrays, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(n, c) counts of the (n,) components z."""
        rates = terms["rates"][z]
        if (shape := terms.get("rate_shapes")) is not None:
            rates = rng.gamma(shape[z], rates / shape[z])
        return rng.poisson(rates).astype(float)
