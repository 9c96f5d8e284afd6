"""Check known measurement errors against the cells that they belong to."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from ppmix.data.frames import named_columns
from ppmix.data.sources import Source, pieces
from ppmix.data.table import Names, Table, as_numeric_table, column_name

_SLACK = 1e-6  # in a correlation, for covariances that were rounded


def as_errors(given: Any, x: Any, table: Table, wanted: Names) -> Table:
    """(N, d) standard deviations or (N, d, d) covariances, in the order of the table's columns.

    `wanted` are the names that the columns of the fitted errors had. A memmap is not copied
    unless it has gaps.
    """
    n, d = table.values.shape
    if isinstance(given, Real):
        errors = Table(np.broadcast_to(float(given), (n, d)), None, table.is_vector)
    elif len(getattr(given, "shape", ())) == 3 or (isinstance(given, list) and np.ndim(given) == 3):
        errors = Table(np.asarray(given, dtype=float), None, False)
    else:
        errors = _as_table(_repeated(given, n), wanted)
    if len(errors.values) != n:
        raise ValueError(f"errors has {len(errors.values)} rows, but x has {n}; give one each.")
    values = errors.values if isinstance(given, Real) else _in_order(errors, x, table)
    if values.shape[1:] not in ((d,), (d, d)):
        if table.names and (strays := [e for e in errors.names or () if e not in table.names]):
            raise ValueError(
                f"errors has a column {strays[0]!r}, which x lacks. Use the names of x, "
                f"{list(table.names)!r:.200}, or give a column for each of them, in that order."
            )
        raise ValueError(
            f"errors has shape {values.shape}, but x has {d} columns. Give ({n}, {d}) standard "
            f"deviations, or ({n}, {d}, {d}) covariances; 0 marks an exact value."
        )
    names = errors.names
    if not isinstance(given, Real):  # one number is for the columns that can have an error
        _refuse_on_levels(values, table)
    values = _without_gaps(values, table)
    _check_values(values, table.names)
    return Table(values, names, errors.is_vector)


def _repeated(given: Any, n: int) -> Any:
    """In a dict, one number stands for a whole column."""
    if not isinstance(given, Mapping):
        return given
    return {name: np.full(n, own) if isinstance(own, Real) else own for name, own in given.items()}


def _as_table(given: Any, wanted: Names) -> Table:
    try:
        columns = named_columns(given, None)
        errors = as_numeric_table(
            given, wanted if set(wanted or ()) <= set(columns or ()) else None
        )
    except (TypeError, ValueError) as error:
        raise type(error)(f"In errors: {error}") from None
    is_streamed = isinstance(errors.values, Source)
    return errors._replace(values=np.asarray(errors.values)) if is_streamed else errors


def _in_order(errors: Table, x: Any, table: Table) -> np.ndarray:
    """By name if they have x's names, where a column that is left out is exact; else by place.

    Those by place may skip the text columns.
    """
    values = errors.values
    d = table.values.shape[1]
    numeric = [j for j in range(d) if j not in table.levels]
    if table.names and errors.names and set(errors.names) <= set(table.names):
        if errors.names == table.names:
            return values
        ordered = np.zeros(table.values.shape)
        ordered[:, [table.names.index(name) for name in errors.names]] = values
        return ordered
    if values.ndim == 2 and values.shape[1] == len(numeric) < d:
        ordered = np.zeros(table.values.shape)
        ordered[:, numeric] = values
        return ordered
    if table.names is None:
        return values
    given = list(named_columns(x, None) or table.names)
    if errors.names or len(given) != values.shape[1] or not set(table.names) <= set(given):
        return values
    places = [given.index(name) for name in table.names]
    if places == list(range(len(given))):
        return values
    return values[:, places] if values.ndim == 2 else values[:, places][:, :, places]


def _refuse_on_levels(values: np.ndarray, table: Table) -> None:
    for j in table.levels:
        own = values[:, j] if values.ndim == 2 else values[:, j, j]
        if (rows := np.flatnonzero(np.abs(own) > 0)).size:
            raise ValueError(
                f"errors is {own[rows[0]]:g} in row {rows[0]}, {column_name(table.names, j)}, but "
                "text and categories are exact. Leave that column out of errors, or set it to 0."
            )


def _without_gaps(values: np.ndarray, table: Table) -> np.ndarray:
    """With 0 beside each missing cell and each level, whatever stood there."""
    cleaned = values
    for start, x in pieces(table.values):
        missing = np.isnan(x)
        missing[:, list(table.levels)] = True
        if values.ndim == 3:
            missing = missing[:, None] | missing[:, :, None]
        part = slice(start, start + len(x))
        if missing.any() and (values[part][missing] != 0).any():
            cleaned = np.array(values, dtype=float) if cleaned is values else cleaned
            cleaned[part][missing] = 0
    return cleaned


def _check_values(values: np.ndarray, names: Names) -> None:
    def refuse(row: int, column: int, problem: str) -> NoReturn:
        raise ValueError(f"errors is {problem} in row {row}, {column_name(names, column)}.")

    def each_piece(is_wrong: Callable[[np.ndarray], np.ndarray], problem: str) -> None:
        for start, piece in pieces(values):
            if wrong := np.argwhere(is_wrong(piece))[:1].tolist():
                refuse(start + wrong[0][0], wrong[0][1], problem)

    each_piece(np.isnan, "missing beside an observed cell")
    each_piece(np.isinf, "infinite")
    if values.ndim == 2:
        each_piece(lambda sds: sds < 0, "negative")
        return
    each_piece(lambda matrices: matrices.diagonal(axis1=1, axis2=2) < 0, "a negative variance")
    each_piece(_is_impossible, "not a symmetric, positive semi-definite covariance")


def _is_impossible(matrices: np.ndarray) -> np.ndarray:
    """(n, d) the columns that keep each matrix from being a covariance."""
    sds = np.sqrt(np.maximum(matrices.diagonal(axis1=1, axis2=2), 1e-150))
    correlations = matrices / sds[:, None] / sds[:, :, None]
    asymmetric = (np.abs(correlations - correlations.mT) > _SLACK).any(2)
    values, vectors = np.linalg.eigh(correlations)
    return asymmetric | (values[:, :1] < -_SLACK) & (np.abs(vectors[:, :, 0]) > _SLACK)
