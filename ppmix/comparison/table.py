"""The table that `compare` and `select` return."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any, NamedTuple

from ppmix._util.text import aligned, printable
from ppmix.result import Fit


class Entry(NamedTuple):
    """One row of a comparison. None is a figure that was not asked for, or does not exist."""

    name: Hashable
    n_components: int
    family: str
    covariance: str
    noise: bool
    objective: str
    n_learned: int  # hyper-parameters
    n_rounded: int  # columns that were treated as rounded
    log_evidence: float | None = None
    difference: float | None = None  # from the highest log evidence
    probability: float | None = None  # among these fits, if each is as likely beforehand
    sampled_evidence: float | None = None
    evidence_khat: float | None = None
    loo: float | None = None
    loo_se: float | None = None
    loo_khat: float | None = None
    held_out: float | None = None  # the mean log density of a held-out row
    held_out_se: float | None = None  # of the paired difference from the highest


# Where they are not the field's name, and two decimals.
_HEADINGS = {
    "name": "",
    "n_components": "K",
    "n_learned": "learned",
    "n_rounded": "rounded",
    "log_evidence": "log evidence",
    "sampled_evidence": "sampled",
    "evidence_khat": "k-hat",
    "loo": "LOO",
    "loo_se": "se",
    "loo_khat": "k-hat",
    "held_out": "held out",
    "held_out_se": "se of gap",
}
_DECIMALS = {"probability": 3, "held_out": 4, "held_out_se": 4}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Mapping[Hashable, Fit]):
    """Fits by name, best first.

    Attributes:
        entries: the rows of the table.
        by: the column that ranks them.
        notes: what you should know before trusting the ranking, and then each fit's own.
    """

    fits: dict[Hashable, Fit]
    entries: tuple[Entry, ...]
    by: str
    notes: tuple[str, ...] = ()

    @property
    def best(self) -> Fit:
        return self.fits[self.best_name]

    @property
    def best_name(self) -> Hashable:
        return self.entries[0].name

    def to_frame(self) -> Any:
        """The table as a pandas DataFrame, indexed by name."""
        import pandas as pd

        names = pd.Index(list(self), name="name", tupleize_cols=False)
        columns = {field: self._column(field) for field in self._filled() if field != "name"}
        return pd.DataFrame(columns, index=names)

    def __getitem__(self, name: Hashable) -> Fit:
        return self.fits[name]

    def __iter__(self) -> Iterator[Hashable]:
        return (entry.name for entry in self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return "\n".join([*aligned(self._cells(), left=1), *self._footer()])

    def _repr_html_(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

        heading, *rows = self._cells()
        body = "".join(row(cells, "td") for cells in rows)
        footer = "".join(f"<p>{escape(line)}</p>" for line in self._footer())
        # The classes keep a notebook from reading a name's dollar signs as LaTeX.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table><thead>{row(heading, "th")}</thead>'
            f"<tbody>{body}</tbody></table>{footer}</div>"
        )

    def _column(self, field: str) -> list[Any]:
        return [getattr(entry, field) for entry in self.entries]

    def _filled(self) -> list[str]:
        return [f for f in Entry._fields if any(value is not None for value in self._column(f))]

    def _cells(self) -> list[list[str]]:
        """The heading and the rows as text, without the columns that say nothing."""
        usual = {"noise": False, "objective": "vb", "n_rounded": 0}
        fields = [f for f in self._filled() if f not in usual or set(self._column(f)) != {usual[f]}]
        rows = [[_text(e, f) for f in fields] for e in self.entries]
        return [[_HEADINGS.get(field, field) for field in fields], *rows]

    def _footer(self) -> list[str]:
        return [f"Ranked by {self.by}.", *(f"Note: {note}" for note in self.notes)]


def _text(entry: Entry, field: str) -> str:
    value = getattr(entry, field)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None:
        return "-"
    is_figure = field in Entry._field_defaults
    return f"{value:.{_DECIMALS.get(field, 2)}f}" if is_figure else printable(value)
