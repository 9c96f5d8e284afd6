"""What covariates and known errors mean to a family, whatever the shape of its residuals."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppmix.data.basis import Basis
from ppmix.data.lines import design_of
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary, plain_summary
from ppmix.families.base import Family

#: Each row and component has a matrix of its own to invert.
MOST_COLUMNS_WITH_ERRORS = 32


@dataclass(frozen=True, eq=False)
class LinearRows(Family):
    """A row is its component's mean, plus slopes times its covariates, a residual and its error.

    It comes first among a family's bases, before the family of the residuals.
    """

    basis: Basis | None = None  # None without covariates
    has_errors: bool = False

    @property
    def n_slopes(self) -> int:
        """r, for each component and column."""
        return 0 if self.basis is None else self.basis.rank

    def name(self, at: Any) -> str:
        return super().name(at) + ("" if self.basis is None else " regression")

    def check_rows(self, rows: Rows, missing: bool) -> None:
        errors, d = rows.extras.get("errors"), self.n_columns
        has_matrices = errors is not None and (errors.ndim == 3 or self.block_size > 1)
        if has_matrices and d > MOST_COLUMNS_WITH_ERRORS:
            raise ValueError(
                f"With errors=, matrices are limited to {MOST_COLUMNS_WITH_ERRORS} columns, but x "
                f"has {d}. Use covariance='diag' or 'factor', with standard deviations as errors."
            )

    def _refuse_conditioning(self) -> None:
        if self.basis is not None:
            raise ValueError(
                "A regression cannot be conditioned on cells alone. Use impute(x, covariates=), "
                "with NaN in the cells to predict."
            )

    # The search

    def embed(self, x: np.ndarray) -> np.ndarray:
        """Rows without covariates lie at their centre."""
        return np.column_stack([np.zeros((len(x), self.n_slopes)), x])

    def coordinates(self, rows: Rows) -> np.ndarray:
        """The whitened covariates, and then the cells."""
        if not self.n_slopes:
            return rows.x
        return np.column_stack([design_of(rows, self.basis)[:, 1:], rows.x])

    def embedded_summary(self, embedded: Rows, summary: Summary) -> Summary:
        """Lines reach across the whole cloud, so it has no narrower scale to seek."""
        return plain_summary(embedded, None)
