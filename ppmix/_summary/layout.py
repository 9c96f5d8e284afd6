"""Two layouts of the estimates: a line for each, or a line for each component."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppmix._util.text import aligned, shortened

SCREEN_LINES = 50
SCREEN_WIDTH = 100
_WIDEST_CELL = 28


class Entry(NamedTuple):
    """One quantity, of each of n components."""

    label: str
    values: np.ndarray  # (n,)
    ends: np.ndarray | None = None  # (n, 2)

    def cells(self, j: int) -> list[str]:
        """The estimate, and the interval if it has a width."""
        width = 0.0 if self.ends is None else self.ends[j, 1] - self.ends[j, 0]
        if self.ends is None or not width > 0:
            return [to_scale(self.values[j], 0)]
        interval = " to ".join(to_scale(end, width) for end in self.ends[j])
        return [to_scale(self.values[j], width), interval]

    def estimates(self) -> list[str]:
        """Without intervals, to three digits or to those that an interval calls for."""
        if self.ends is None:
            return [to_scale(value, abs(value) / 10) for value in self.values]
        return [self.cells(j)[0] for j in range(len(self.values))]


class Brief(NamedTuple):
    """A column of the short layout."""

    heading: tuple[str, str]  # what it is about, and what it says of that
    cells: list[str]  # one for each component


def block(head: Sequence[str], entries: Sequence[Entry], j: int) -> list[list[str]]:
    """The rows for component j, the first of which starts with `head`."""
    rows = [[*[""] * len(head), entry.label, *entry.cells(j)] for entry in entries]
    rows[0][: len(head)] = head
    return rows


def panels(
    lead: Sequence[Brief], briefs: Sequence[Brief], order: Sequence[int], most_lines: int
) -> tuple[list[str], int]:
    """Tables as wide as a screen, and the number of `briefs` that fit in them; the first ones do.

    The first table starts with all of `lead`, and the others with its first column. Each has a
    line for the components in `order`.
    """
    height = len(order) + 3
    tables = [[_column(brief, order) for brief in lead]]
    n_shown = 0
    for column in (_column(brief, order) for brief in briefs):
        if sum(max(map(len, each)) + 2 for each in [*tables[-1], column]) - 2 > SCREEN_WIDTH:
            if (len(tables) + 1) * height > most_lines:
                break
            tables.append([_column(lead[0], order)])
        tables[-1].append(column)
        n_shown += 1
    lines = [["", *aligned([list(row) for row in zip(*table)], left=1)] for table in tables]
    return [line.rstrip() for table in lines for line in table], n_shown


def _column(brief: Brief, order: Sequence[int]) -> list[str]:
    return [
        shortened(cell, _WIDEST_CELL) for cell in (*brief.heading, *(brief.cells[j] for j in order))
    ]


def to_scale(value: float, scale: float) -> str:
    """A value with enough digits to show a tenth of its scale; with six if it has none."""
    if not (value and 0 < scale < np.inf and np.isfinite(value)):
        return f"{value:.6g}"
    digits = int(np.clip(2 + np.floor(np.log10(abs(value))) - np.floor(np.log10(scale)), 2, 15))
    digits = max(digits, len(f"{abs(value):.0f}")) if abs(value) < 1e6 else digits
    return f"{value:#.{digits}g}".rstrip(".")


def with_spreads(values: np.ndarray, spreads: np.ndarray) -> list[str]:
    """Cells such as 3.14 (0.25), all with the decimals that show a tenth of the typical spread."""
    usable = spreads[np.isfinite(spreads) & (spreads > 0)]
    decimals = 1 - int(np.floor(np.log10(np.median(usable)))) if usable.size else -99
    if not -5 <= decimals <= 6:
        return [f"{to_scale(value, sd)} ({sd:.2g})" for value, sd in zip(values, spreads)]
    decimals = max(decimals, 0)
    return [f"{value:z.{decimals}f} ({sd:.{decimals}f})" for value, sd in zip(values, spreads)]
