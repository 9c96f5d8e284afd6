"""The distribution function and the quantiles of each column of a predictive density."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from ppmix._util.arguments import check_numbers
from ppmix.data.columns import Columns
from ppmix.data.extras import Arrays, Extras
from ppmix.data.rows import Rows
from ppmix.data.table import Table, column_name, matched
from ppmix.families import Family
from ppmix.families.abilities import Projects
from ppmix.families.records import OwnComponents

# Where there is no closed form. These give a probability to within 0.001 and 0.008 (one sd).
_DRAWS = 2**18
_DRAWS_FOR_EACH_ROW = 2**12
_TILE_CELLS = 2**20
_FURTHEST = 1e120

#: Columns by name or by position; None is all of them.
Chosen = Sequence[Hashable] | None


class Predictive(Protocol):
    """What is used here of a `Density`."""

    @property
    def family(self) -> Family: ...

    @property
    def components(self) -> OwnComponents: ...

    @property
    def columns(self) -> Columns: ...

    @property
    def extras(self) -> Extras: ...

    def given(self, n: int, extras: dict[str, Any]) -> Arrays: ...

    def chances(self, extras: Arrays) -> np.ndarray: ...

    def draw(self, n: int, extras: Arrays, rng: np.random.Generator) -> np.ndarray: ...


@dataclass(frozen=True)
class Marginals:
    """Of rows with these extras, which have an entry for each row or one for all."""

    density: Predictive
    extras: Arrays

    def cdf(self, j: int, values: np.ndarray) -> np.ndarray:
        """(n,) P(column j <= value)."""
        exact = self._closed_form(j, values)
        if exact is not None:
            return exact
        drawn = self._drawn[..., j]
        if len(drawn) == 1:
            return np.searchsorted(drawn[0], values, side="right") / drawn.size
        return (drawn <= values[:, None]).mean(1)

    def _closed_form(self, j: int, values: np.ndarray) -> np.ndarray | None:
        density = self.density
        family, columns = density.family, density.columns
        origin = columns.widen(np.zeros(family.n_columns))[j]
        direction = (columns.kept == j) + (columns.aside == j) @ columns.loading
        if not direction.any():
            return (values >= origin).astype(float)
        used = np.flatnonzero(direction)
        if not isinstance(family, Projects) or (family.noise is not None and len(used) > 1):
            return None
        each = family.cdf(density.components, direction, values - origin, self.extras)
        if each is None:
            return None
        if family.noise is not None:
            slope = direction[used[0]]
            below = family.noise.cdf(used[0], (values - origin) / slope)
            each = np.vstack([each, below if slope > 0 else 1 - below])
        return np.clip((density.chances(self.extras).T * each).sum(0), 0, 1)

    @cached_property
    def _drawn(self) -> np.ndarray:
        """(rows or 1, draws, d), sorted along the draws."""
        n = max(map(len, self.extras.values()), default=1)
        m = _DRAWS if n == 1 else _DRAWS_FOR_EACH_ROW
        extras = {name: values.repeat(m, axis=0) for name, values in self.extras.items()}
        drawn = self.density.draw(n * m, extras, np.random.default_rng(0))
        return np.sort(self.density.columns.widen(drawn).reshape(n, m, -1), axis=1)


def cdf(density: Predictive, x: Any, columns: Chosen, extras: dict[str, Any]) -> np.ndarray:
    chosen = _chosen(density.columns, columns)
    table = _table(density.columns, x, chosen)
    cells = np.asarray(table.values, dtype=float)[:, chosen]
    given = density.family.extras_for(table.values, density.extras.read(x, table, extras))
    rows = Rows(table.values, extras=given)
    rows = rows.with_columns(density.columns)
    width = _DRAWS_FOR_EACH_ROW if rows.extras else len(density.components.weight)
    step = max(_TILE_CELLS // width, 1)
    for_all = Marginals(density, {})
    result = np.empty(cells.shape)
    for start in range(0, len(cells), step):
        part = slice(start, start + step)
        marginals = Marginals(density, rows.extras_of(part)) if rows.extras else for_all
        for place, j in enumerate(chosen):
            values = np.clip(np.nan_to_num(cells[part, place]), -_FURTHEST, _FURTHEST)
            result[part, place] = marginals.cdf(j, values)
    return np.where(np.isnan(cells), np.nan, result)


def quantile(density: Predictive, q: Any, columns: Chosen, extras: dict[str, Any]) -> np.ndarray:
    chosen = _chosen(density.columns, columns)
    check_numbers("q", q)
    if np.ndim(q) > 1 or not np.array_equal(q, np.clip(q, 0, 1)):
        raise ValueError(f"q must be a probability between 0 and 1, or a list of them, not {q!r}.")
    marginals = Marginals(density, density.given(1, extras))
    levels = np.ravel(q).astype(float)
    found = np.transpose([_inverse(partial(marginals.cdf, j), levels) for j in chosen])
    found[levels == 0] = -np.inf
    found[levels == 1] = np.inf
    return found.reshape(*np.shape(q), len(chosen))


def _inverse(function: Callable[[np.ndarray], np.ndarray], q: np.ndarray) -> np.ndarray:
    """The least x with function(x) >= q.

    Floats have the order of their bits, so halving those needs no scale and ends on an atom.
    """

    def as_float(rank: np.ndarray) -> np.ndarray:
        return np.sign(rank) * np.abs(rank).view(np.float64)

    high = np.full(len(q), _FURTHEST).view(np.int64)
    low = -high
    for _ in range(64):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        reached = function(as_float(middle)) >= q
        low = np.where(reached, low, middle)
        high = np.where(reached, middle, high)
    return as_float(high)


def _table(columns: Columns, x: Any, chosen: list[int]) -> Table:
    """x has all the fit's columns, or the chosen ones alone, as `quantile` returns them."""
    shape: tuple[int, ...] = np.shape(x) if len(chosen) < len(columns) else ()
    if (*shape, 1)[1:2] != (len(chosen),):
        return columns.read(x)
    names = columns.names and tuple(columns.names[j] for j in chosen)
    values = np.full((*shape[:1], len(columns)), np.nan)
    values[:, chosen] = matched(x, names, len(chosen), {}, {})
    return Table(values, columns.names, False, columns.levels, columns.left_out)


def _chosen(columns: Columns, chosen: Chosen) -> list[int]:
    if isinstance(chosen, str):
        raise TypeError(f"columns must be a list, such as [{chosen!r}].")
    places = list(range(len(columns)) if chosen is None else map(columns.index, chosen))
    if not places:
        raise ValueError("columns is empty. Name at least one, or leave it out for all.")
    if text := [j for j in places if j in columns.levels]:
        numeric = [name for j, name in enumerate(columns.labels()) if j not in columns.levels]
        raise ValueError(
            f"The fit's {column_name(columns.names, text[0])} is text or a category, so it has no "
            "distribution function and no quantiles."
            + (f" For the others, pass columns={numeric!r:.200}." if numeric else "")
        )
    return places
