"""A fit in words: notes on what the user should know, and the summary."""

from textwrap import wrap

import numpy as np

from ppmix._clusters import Clusters
from ppmix._fitted.record import Fitted
from ppmix._posterior.summarising import summary_intervals
from ppmix._search.driver import Problem
from ppmix._summary.layout import SCREEN_LINES, SCREEN_WIDTH
from ppmix._summary.tables import Tables
from ppmix._summary.topics import column_names, is_built_in
from ppmix._util.text import Text, shortened
from ppmix.data.columns import Columns
from ppmix.data.kinds import KINDS
from ppmix.data.residuals import columns_with_errors
from ppmix.objectives.base import State

_FEW_ROWS = 10
_LONGEST_HEAD = 180  # characters of a line above a short table, such as a list of columns


def notes_on(state: State, problem: Problem, max_components: int | None) -> list[str]:
    stats, summary, notes = state.stats, problem.summary, []
    if not (summary.high > summary.low).any():
        notes.append("All rows are equal, so the covariance comes from the prior alone.")
    if summary.kinds is not None and summary.numeric and summary.numeric.basis is not None:
        notes.append("Only the numeric columns depend on the covariates, not categories or counts.")
    if starved := np.flatnonzero(stats.count < 0.5).tolist():
        notes.append(
            f"Components {starved} are starved: they hold no rows. A smaller K fits as well."
        )
    means, widths = state.guide.observation.locations(stats.at)
    # A narrowing scales a component's floor with the rest of its prior.
    floor = np.outer(state.guide.params().get("narrowing", 1), summary.floor)
    narrow = (widths**2 < floor / 2) & (summary.high > summary.low)
    if spikes := np.flatnonzero(narrow.any(1) & (stats.count >= 2)).tolist():
        notes.append(
            f"Components {spikes} are far narrower than the others, as on repeated values. "
            "The prior's floor may be setting their width."
        )
    if summary.bulk is not None and stats.at.log_noise is None:
        outside = (means < summary.bulk[0]) | (means > summary.bulk[1])
        if wild := np.flatnonzero(outside.any(1) & (stats.count < _FEW_ROWS)).tolist():
            notes.append(
                f"Components {wild} hold only a few wild rows, so at a given K real clusters may "
                "have been merged. Set placeholders such as -999 to NaN, or use noise=True."
            )
    if state.n_components == max_components and max_components > problem.n_classes:
        notes.append(f"K is at max_components={max_components}; more components may fit better.")
    return notes


def notes_on_units(problem: Problem, columns: Columns) -> list[str]:
    """On columns whose kind changes what their errors or slopes mean."""
    kinds = problem.summary.kinds
    if kinds is None:
        return []
    labels = [columns.labels()[j] for j in columns.kept]
    notes = []
    if exact := [labels[j] for j in columns_with_errors(problem.sample) if j not in kinds.numeric]:
        notes.append(
            f"The errors of {exact} are not used: categories and counts are exact. If those are "
            "measurements, give them the kind 'numeric'."
        )
    bent = [labels[j] for j in kinds.numeric[kinds.power.exponent != 1]]
    if bent and "covariates" in problem.sample.extras:
        notes.append(
            f"The columns {bent} are skewed and show no dependence on the covariates. Their "
            "coefficients are those of a power of the distance from their limit."
        )
    return notes


def family(fit: Fitted) -> str:
    guide = fit.declaration.guide
    return guide.observation.name(guide.components())


def structure(fit: Fitted) -> str:
    """The covariance structure that the model turned out to have."""
    return fit.declaration.guide.observation.structure_name


def _counted(n: int, thing: str) -> str:
    return f"{n} {thing}" if n == 1 else f"{n} {thing}s"


def headline(fit: Fitted, clusters: Clusters | None) -> str:
    """One line. `clusters` is None, here and in the summary, where they take long to find."""
    lead = "" if clusters is None else f"{_counted(clusters.n_clusters, 'cluster')}, of "
    noise = " and noise" if fit.density.noise else ""
    components = _counted(fit.n_components, f"{family(fit)} component")
    score = "" if fit.log_evidence is None else f", log evidence {fit.log_evidence:.2f}"
    stopped = "" if fit.converged else ", not converged"
    return (
        f"{lead}{components}{noise} on {fit.n_rows:,} x "
        f"{len(fit.density.columns)} rows, {fit.objective}{score}{stopped}"
    )


def summary(fit: Fitted, clusters: Clusters | None, level: float, full: bool) -> Text:
    """Every estimate on a line of its own, if that is asked for or fits on a screen."""
    ends, source, cautions = summary_intervals(fit, level)
    head = [
        headline(fit, clusters),
        f"model: {fit.model_name}",
        f"{fit.stop_reason} ({fit.n_iter} sweeps)",
        *_about_columns(fit),
        *([] if source is None else [f"intervals: {source}"]),
    ]
    notes = [*fit.notes, *cautions]
    if clusters is None:
        notes.append("Clusters take a while to find in so large a fit; call fit.clusters().")
    notes = [f"Note: {note}" for note in notes]
    tables = Tables(fit, clusters, ends, level)
    if full or tables.n_estimates < SCREEN_LINES:
        body = tables.in_full()
        lines = [*head, *body, *[""] * bool(notes), *notes]
        if full or (len(lines) <= SCREEN_LINES and max(map(len, body)) <= SCREEN_WIDTH):
            return Text("\n".join(lines))
    head = [part for line in head for part in _lines(shortened(line, _LONGEST_HEAD))]
    notes = _wrapped(notes)
    return Text("\n".join([*head, *tables.in_brief(SCREEN_LINES - len(head) - len(notes)), *notes]))


def _wrapped(notes: list[str]) -> list[str]:
    """In a screen's width. Of many notes that start alike, the first stands for the others."""
    alike: dict[str, list[str]] = {}
    for note in notes:
        alike.setdefault(" ".join(note.split()[:3]), []).append(note)
    kept = []
    for each in alike.values():
        kept += each if len(each) <= 2 else [f"{each[0]} fit.notes has {len(each) - 1} like it."]
    return [line for note in kept for line in _lines(note)]


def _lines(text: str) -> list[str]:
    return wrap(text, SCREEN_WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _about_columns(fit: Fitted) -> list[str]:
    """Their kinds, unless all are numeric; their rounding; and what else the rows had."""
    names = column_names(fit)
    extras = fit.density.extras
    lines = []
    if fit.data.kinds is not None:
        for kind in KINDS:
            if own := [name for name, its in zip(names, fit.kinds.values()) if its == kind]:
                lines.append(f"{kind}: {', '.join(own)}")
    elif levels := fit.density.columns.levels:
        lines.append(
            f"levels, numbered from 0 in sorted order: {', '.join(names[j] for j in levels)}"
        )
    if fit.resolution is not None and fit.resolution.any():
        steps = (f"{name} to {step:.3g}" for name, step in zip(names, fit.resolution) if step)
        lines.append(f"rounded: {', '.join(steps)}")
    centred = " (the means are at their average)" if is_built_in(fit) else ""
    told = {
        "covariates": _counted(extras.n_covariates, "covariate") + centred,
        "errors": "known errors",
        "groups": _counted(len(extras.groups), "group"),
    }
    if extras.names:
        lines.append(f"with {', '.join(told[name] for name in extras.names)}")
    return lines
