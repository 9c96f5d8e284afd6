"""What is decided about the columns before a search: their kinds, which to fit, and the summary."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ppmix.data.columns import Columns
from ppmix.data.kinds import CATEGORICAL
from ppmix.data.recodings import find_recodings, with_recodings
from ppmix.data.redundancy import find_redundant
from ppmix.data.residuals import determined
from ppmix.data.rows import Rows
from ppmix.data.sorting import Sorted, check_counts, sort_columns
from ppmix.data.summary import Summary, first_sample, of_residuals, summarise, summarise_kinds
from ppmix.data.table import Table, column_name


class Rules(NamedTuple):
    """What a model leaves to be decided from the rows."""

    #: The option `kinds`: by column, or one for all that are not text.
    kinds: Mapping[Hashable, str] | str | None = None
    by_values: bool = False  # whether a numeric column's values may give it another kind
    sets_aside: bool = False  # whether constants and combinations are left out


class Described(NamedTuple):
    rows: Rows  # over the fitted columns, as are the next two
    sample: Rows
    summary: Summary
    columns: Columns
    parts: np.ndarray | None = None  # as `Summarised` has them


def describe(rows: Rows, table: Table, rules: Rules | None, missing: bool) -> Described:
    """Of a table's rows, with their effective weights. Without `rules`, all cells are numbers."""
    names = table.names
    columns = Columns.all(names, rows.n_columns).coded_as(table)
    sample = first_sample(rows)
    found = Sorted()
    if rules is not None:
        given = given_kinds(rules.kinds, columns)
        found = sort_columns(rows, sample, columns, given, by_values=rules.by_values)
        check_counts(rows, found.counts, names)
        recodings = (
            find_recodings(rows, sample, columns, found.categories) if rules.sets_aside else []
        )
        # A column that follows from others would still have errors and slopes of its own.
        if rules.sets_aside and not rows.extras.keys() & {"covariates", "errors"}:
            columns = find_redundant(
                rows, sample.x, names, [*found.nominal, *(one.column for one in recodings)]
            )
            columns = found.with_exact_copies(columns).coded_as(table)
        columns = with_recodings(columns, recodings)
    if columns.aside.size:
        rows = rows.with_columns(columns)
        rows = rows.without_empty() if missing else rows
        sample = first_sample(rows)
        names = tuple(columns.labels()[j] for j in columns.kept)
    kinds = found.kinds(columns, sample)
    if kinds is None:
        about_lines = rules is not None and "covariates" in rows.extras
        plain = summarise(rows, names, sample, about_lines)
        summary, parts = plain if rules is None else of_residuals(plain, rows, sample)
        _check_responses(sample, summary, columns)
        return Described(rows, sample, summary, columns, parts)
    if not kinds.numeric.size and "errors" in rows.extras:
        raise ValueError(
            "errors= needs a numeric column, but x has only categories and counts. If "
            "a column is a measurement, say so: ppmix.models.dnw(kinds={column: 'numeric'})."
        )
    summary = summarise_kinds(rows, names, sample, kinds)
    _check_responses(sample, summary, columns)
    return Described(rows, sample, summary, columns)


def _check_responses(sample: Rows, summary: Summary, columns: Columns) -> None:
    """Refuse one that the covariates determine. Its slopes would set the prior of the others'."""
    amounts, place = summary.of_amounts, columns.kept
    if amounts is None or amounts.basis is None:
        return
    if summary.kinds is not None:
        sample = summary.kinds.take_amounts(sample)
        place = place[summary.kinds.numeric]
    exact = determined(sample, amounts.basis, amounts.spread, amounts.variance)
    if 0 < len(exact) < len(place):
        raise ValueError(
            f"The covariates determine {column_name(columns.names, place[exact[0]])} exactly, so "
            "it cannot be a response. Leave it out of x."
        )


def nominal_columns(table: Table, rules: Rules | None) -> list[int]:
    """Those whose codes have no order: text, and the columns that are declared categorical."""
    columns = Columns.all(table.names, table.values.shape[1]).coded_as(table)
    given = given_kinds(rules and rules.kinds, columns)
    return sorted({*columns.levels, *(j for j, kind in given.items() if kind == CATEGORICAL)})


def given_kinds(kinds: Mapping[Hashable, str] | str | None, columns: Columns) -> dict[int, str]:
    """The option `kinds`, by the columns' positions."""
    if isinstance(kinds, str):
        return {j: kinds for j in range(len(columns)) if j not in columns.levels}
    given = {}
    for column, kind in (kinds or {}).items():
        if column in columns.left_out.values():
            raise ValueError(
                f"kinds names column {column!r}, in which nearly every value differs, so it is "
                "left out. Take it out of kinds."
            )
        try:
            j = columns.index(column)
        except ValueError as error:
            raise ValueError(f"kinds names a column that x lacks. {error}") from None
        if j in columns.levels and kind != CATEGORICAL:
            raise ValueError(
                f"kinds makes {column_name(columns.names, j)} {kind!r}, but it holds text or "
                "categories. Convert it to numbers first."
            )
        given[j] = kind
    return given
