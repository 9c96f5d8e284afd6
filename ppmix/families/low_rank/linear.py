"""The family of factor analysers whose rows have covariates, known errors or both."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from ppmix.data.lines import design_of, least_squares
from ppmix.data.residuals import error_variances, reliable_weights
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.distributions import LinearLowRankMixture
from ppmix.distributions.linear import coloured
from ppmix.families.base import Likelihood, register
from ppmix.families.covariances import Covariances
from ppmix.families.low_rank import kernel
from ppmix.families.low_rank.errors import WithErrors
from ppmix.families.low_rank.family import LowRank
from ppmix.families.low_rank.records import Analysers
from ppmix.families.records import Holes, Request
from ppmix.families.regression.linear_rows import LinearRows


@register
@dataclass(frozen=True, eq=False)
class LinearLowRank(LinearRows, LowRank):
    """The r whitened covariates are factors that are known: their slopes are the first loadings.

    The components describe the residuals before the errors.
    """

    def n_parameters(self, k: int) -> int:
        n_sets = 1 if self.is_tied else k
        return super().n_parameters(k) + n_sets * self.n_columns * self.n_slopes

    @classmethod
    def read(cls, observed: dist.Distribution) -> Likelihood | None:
        if type(observed) is not LinearLowRankMixture:
            return None
        found = cls._of(observed, basis=observed.basis, has_errors=observed.errors is not None)
        if observed.basis is not None:
            found.parameters["coefficients"] = np.asarray(observed.coefficients, dtype=float)
        return found

    def _arithmetic(self, at: Analysers, request: Request) -> tuple[kernel.Complete, kernel.Terms]:
        holes = Holes.MANY_PATTERNS if self.has_errors else request.holes
        arithmetic, terms = kernel.prepare(at, self._rounding, holes, self.basis)
        return WithErrors() if self.has_errors else arithmetic, terms

    def _at_centre(self, at: Analysers) -> Analysers:
        """Without the slopes: the components of a row at the covariates' centre."""
        kept = np.r_[0, 1 + self.n_slopes : at.coefficients.shape[1]]
        return at._replace(
            coefficients=at.coefficients[:, kept], doubt=at.doubt[:, kept][..., kept]
        )

    def _shifts(self, at: Analysers, extras: dict[str, Any]) -> np.ndarray:
        """(K, n or 1, d) what the covariates add to the means."""
        if self.basis is None or "covariates" not in extras:
            return np.zeros_like(at.mean[:, None])
        return self.basis.whitened(extras["covariates"]) @ at.loadings[:, : self.n_slopes]

    # The search

    def guess(self, rows: Rows, k: int, summary: Summary) -> Analysers:
        """The principal factors of each cluster's residuals, led by the precise rows."""
        rows = replace(rows, weight=reliable_weights(rows, summary.spread))
        assert rows.label is not None
        design, residuals = design_of(rows, self.basis), rows.x.copy()
        r, members = self.n_slopes, np.equal.outer(np.arange(k), rows.label)
        slopes = np.zeros((k, r, self.n_columns))
        for sharing in [np.arange(k)] if self.is_tied else np.arange(k)[:, None]:
            if r and (own := np.flatnonzero(members[sharing].any(0))).size > 2 * r:
                x, weight = rows.x[own] - summary.centre, rows.weights[None, None, own]
                with_intercepts = np.c_[design[own], members[sharing[1:]][:, own].T]
                slopes[sharing] = found = least_squares(with_intercepts, x, weight)[0].T[1 : 1 + r]
                residuals[own] -= design[own, 1:] @ found
        at = super().guess(replace(rows, x=residuals), k, summary)
        variance = 1 / at.precision
        of_errors = np.average(error_variances(rows), 0, rows.weights)
        coefficients = np.concatenate([at.mean[:, None], slopes, at.loadings], axis=1)
        return at._replace(
            coefficients=coefficients,
            doubt=np.zeros((k, *(coefficients.shape[1],) * 2)),
            # EM is slow to widen a variance that starts far below the errors'.
            precision=1 / np.maximum(variance - of_errors, variance / 10),
        )

    def locations(self, at: Analysers) -> tuple[np.ndarray, np.ndarray]:
        return super().locations(self._at_centre(at))

    # A finished fit

    def draw(self, terms: Analysers, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return super().draw(self._at_centre(terms), z, rng)

    def draw_given(
        self, terms: Analysers, z: np.ndarray, extras: dict[str, Any], rng: np.random.Generator
    ) -> np.ndarray:
        shifts = self._shifts(terms, extras)
        x = self.draw(terms, z, rng) + shifts[z, np.arange(len(z)) % shifts.shape[1]]
        if "errors" in extras:
            x += coloured(np, extras["errors"], rng.standard_normal(x.shape))
        return x

    def covariances(self, terms: Analysers) -> Covariances:
        return super().covariances(self._at_centre(terms))

    def cdf(
        self, at: Analysers, direction: np.ndarray, values: np.ndarray, extras: dict[str, Any]
    ) -> np.ndarray | None:
        if "errors" in extras:
            return None
        residuals = values - self._shifts(at, extras) @ direction
        return super().cdf(self._at_centre(at), direction, residuals, extras)

    def condition(self, at: Analysers, row: np.ndarray) -> tuple[Self, Analysers]:
        self._refuse_conditioning()
        return super().condition(at, row)
