"""A fit in words: notes on what the user should know, and the summary."""

from typing import TYPE_CHECKING

import numpy as np

from ppmix import blocks
from ppmix.engine.driver import Problem
from ppmix.objectives.base import State

if TYPE_CHECKING:
    from ppmix.result import Fit


class Text(str):
    """Text that shows as itself at a prompt, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def notes_on(state: State, problem: Problem, max_components: int | None) -> list[str]:
    stats, summary, notes = state.stats, problem.summary, []
    if not (summary.high > summary.low).any():
        notes.append("All rows are equal, so the covariance comes from the prior alone.")
    elif summary.total < 3 and len(problem.sample) > summary.total + 1:
        notes.append(
            f"The sample weights sum to {summary.total:.3g}. They count as repeats of the rows, "
            "so scale them to sum to the number of observations."
        )
    if starved := np.flatnonzero(stats.count < 0.5).tolist():
        notes.append(
            f"Components {starved} are starved: they hold no rows. A smaller K fits as well."
        )
    variance = 1 / blocks.diagonal(stats.at.precision)
    narrow = (variance < summary.floor / 2) & (summary.high > summary.low)
    if spikes := np.flatnonzero(narrow.any(1) & (stats.count >= 2)).tolist():
        notes.append(
            f"Components {spikes} are far narrower than the others, as on repeated values. "
            "The prior's floor may be setting their width."
        )
    if state.n_components == max_components and max_components > problem.n_classes:
        notes.append(f"K is at max_components={max_components}; more components may fit better.")
    return notes


def family(fit: "Fit") -> str:
    return "Gaussian" if fit.df is None else "Student-t"


def structure(fit: "Fit") -> str:
    """The covariance structure that the model turned out to have."""
    seen = fit.declaration.guide.observation
    tied = 0 in seen.pooled
    if seen.block_size == seen.n_columns:
        return "tied" if tied else "full"
    return "tied " * tied + ("spherical" if 1 in seen.pooled else "diag")


def headline(fit: "Fit") -> str:
    noise = " and noise" if fit.density.noise else ""
    plural = "s" * (fit.n_components != 1)
    score = "" if fit.log_evidence is None else f", log evidence {fit.log_evidence:.2f}"
    stopped = "" if fit.converged else ", not converged"
    return (
        f"{fit.n_components} {family(fit)} component{plural}{noise} on {fit.n_rows:,} x "
        f"{fit.means.shape[1]} rows, {fit.objective}{score}{stopped}"
    )


def summary(fit: "Fit") -> Text:
    columns = fit.density.columns
    names = [f"x{n}" if columns.names is None else str(n) for n in columns.labels()]
    spread = "sd" if fit.df is None else "scale"
    table = [["component", "weight", "rows", *["df"] * (fit.df is not None), *names]]
    for j in range(fit.n_components):
        cells = zip(fit.means[j], np.sqrt(fit.covariances[j].diagonal()))
        table.append(
            [
                str(j if fit.classes is None else fit.classes[j]),
                f"{fit.weights[j]:.3f}",
                f"{fit.counts[j]:.1f}",
                *([] if fit.df is None else [f"{fit.df[j]:.3g}"]),
                *(f"{_to_scale(mean, sd)} ({sd:.3g})" for mean, sd in cells),
            ]
        )
    if fit.density.noise:
        table.append(
            ["noise", f"{fit.noise_weight:.3f}", f"{fit.data.total - fit.counts.sum():.1f}"]
        )
    lines = [headline(fit), f"model: {fit.model_name}", f"{fit.stop_reason} ({fit.n_iter} sweeps)"]
    if fit.resolution is not None:
        steps = (f"{name} to {step:.3g}" for name, step in zip(names, fit.resolution) if step)
        lines.append(f"rounded: {', '.join(steps)}")
    lines += ["", f"mean ({spread}) of each column", *aligned(table)]
    return Text("\n".join([*lines, *[""] * bool(fit.notes), *(f"Note: {n}" for n in fit.notes)]))


def printable(name: object) -> str:
    """A user's name for something, with any control character spelt out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def aligned(table: list[list[str]], left: int = 0) -> list[str]:
    """The rows of a table, with each column after the first `left` flush right."""
    widths = [max(len(row[j]) for row in table if j < len(row)) for j in range(len(table[0]))]
    pads = [str.ljust] * left + [str.rjust] * (len(widths) - left)
    return ["  ".join(pad(c, width) for pad, c, width in zip(pads, row, widths)) for row in table]


def _to_scale(value: float, scale: float) -> str:
    """A value with enough digits to show a hundredth of its scale."""
    digits = (
        3 + np.floor(np.log10(abs(value))) - np.floor(np.log10(scale)) if value and scale else 6
    )
    return f"{value:.{int(np.clip(digits, 3, 15))}g}"
