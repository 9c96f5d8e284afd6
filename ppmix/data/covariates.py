"""Covariates as a design matrix. Text has an indicator for each level but its first."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ppmix.data.levels import Levels, decoded
from ppmix.data.sources import pieces
from ppmix.data.table import Names, Table, as_table, column_name, matched

#: For each of the user's columns, its levels; None for numbers.
ColumnLevels = tuple[tuple[Hashable, ...] | None, ...]
_MOST_INDICATOR_CELLS = 2**28


class Design(NamedTuple):
    """The user's columns of covariates."""

    names: Names
    levels: ColumnLevels

    @classmethod
    def of(cls, given: Any, n: int) -> tuple["Design", Table]:
        """With the (n, p) matrix, and the names of its columns."""
        try:
            table = as_table(given)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In covariates: {error}") from None
        if table.left_out:
            raise ValueError(
                f"Nearly every value differs in the covariates' column "
                f"{next(iter(table.left_out.values()))!r}, as names do. Leave it out."
            )
        design = cls(table.names, tuple(map(table.levels.get, range(table.values.shape[1]))))
        matrix = design._matrix(table.values, n)
        return design, Table(matrix, design._labels(), table.is_vector and not table.levels)

    def read(self, given: Any, n: int) -> np.ndarray:
        """The matrix of new rows."""
        if given is None:
            named = f" {list(self.names)}" if self.names else ""
            raise ValueError(
                f"The fit had the covariates{named}, so these rows need theirs: pass covariates=."
            )
        return self._matrix(self.coded(given), n)

    def coded(self, given: Any) -> Any:
        """New rows in the user's columns, with codes for levels."""
        try:
            return matched(given, self.names, len(self.levels), self._by_column(), {})
        except (TypeError, ValueError) as error:
            raise type(error)(f"In covariates: {error}") from None

    def decoded(self, matrix: np.ndarray) -> np.ndarray:
        """The user's columns, with their levels, from rows of the matrix."""
        widths = [1 if own is None else len(own) - 1 for own in self.levels]
        parts = np.split(matrix, np.cumsum(widths)[:-1], axis=1)
        codes = [part @ np.arange(1, part.shape[1] + 1) for part in parts]
        return decoded(np.column_stack(codes), self._by_column())

    def _by_column(self) -> Levels:
        return {j: own for j, own in enumerate(self.levels) if own is not None}

    def _labels(self) -> Names:
        if not any(self.levels):
            return self.names
        labels: list[Hashable] = []
        for name, levels in zip(self.names or range(len(self.levels)), self.levels):
            labels += [name] if levels is None else [f"{name}={level}" for level in levels[1:]]
        return tuple(labels)

    def _matrix(self, values: Any, n: int) -> np.ndarray:
        if len(values) != n:
            raise ValueError(f"covariates has {len(values)} rows, but x has {n}; give one each.")
        values = np.asanyarray(values)
        self._refuse_gaps(values)
        if not any(self.levels):
            return values
        width = len(self._labels() or ())
        if not 0 < n * width <= _MOST_INDICATOR_CELLS:
            raise ValueError(
                f"The covariates' levels make {width:,} columns, but there must be at least one, "
                f"and at most {_MOST_INDICATOR_CELLS:,} cells."
            )
        parts = [
            column if levels is None else column[:, None] == np.arange(1, len(levels))
            for column, levels in zip(values.T, self.levels)
        ]
        return np.column_stack(parts).astype(float)

    def _refuse_gaps(self, values: np.ndarray) -> None:
        for start, piece in pieces(values):
            if wrong := np.argwhere(~np.isfinite(piece))[:1].tolist():
                row, column = wrong[0]
                problem = "missing" if np.isnan(piece[row, column]) else "infinite"
                if self.levels[column] is not None:
                    problem = "missing, or a level that the fit has not seen,"
                raise ValueError(
                    f"covariates is {problem} in row {start + row}, "
                    f"{column_name(self.names, column)}. Fill the cell, or drop the row."
                )
