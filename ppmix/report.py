"""A fit in words: notes on what the user should know, and the summary."""

from typing import Any

import numpy as np

from ppmix._clusters import Clusters
from ppmix._fitted.record import Fitted
from ppmix._posterior.intervals import Intervals
from ppmix._posterior.summarising import site_cells, summary_intervals
from ppmix._search.driver import Problem
from ppmix._util.text import Text, aligned, printable
from ppmix.objectives.base import State

_FEW_ROWS = 10


def notes_on(state: State, problem: Problem, max_components: int | None) -> list[str]:
    stats, summary, notes = state.stats, problem.summary, []
    if not (summary.high > summary.low).any():
        notes.append("All rows are equal, so the covariance comes from the prior alone.")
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


def summary(fit: Fitted, clusters: Clusters | None, level: float) -> Text:
    columns = fit.density.columns
    names = [f"x{n}" if columns.names is None else printable(n) for n in columns.labels()]
    lines = [
        headline(fit, clusters),
        f"model: {fit.model_name}",
        f"{fit.stop_reason} ({fit.n_iter} sweeps)",
    ]
    if fit.resolution is not None:
        steps = (f"{name} to {step:.3g}" for name, step in zip(names, fit.resolution) if step)
        lines.append(f"rounded: {', '.join(steps)}")
    ends, source, cautions = summary_intervals(fit, level)
    notes = [*fit.notes, *cautions]
    if source is not None:
        lines.append(f"intervals: {source}")
    if clusters is None:
        notes.append("Clusters take a while to find in so large a fit; call fit.clusters().")
    elif clusters.n_clusters < fit.n_components:
        lines += ["", *_cluster_table(fit, clusters)]
    lines += ["", *_component_table(fit, clusters, names, ends, level)]
    lines += [*_site_table(fit, ends, level), *[""] * bool(notes)]
    return Text("\n".join([*lines, *(f"Note: {note}" for note in notes)]))


def _cluster_table(fit: Fitted, clusters: Clusters) -> list[str]:
    table = [["cluster", "components", "rows", "weight"]]
    for name, group, weight in zip(clusters.names, clusters.members, clusters.weights):
        rows = fit.counts[list(group)].sum()
        table.append([printable(name), str(len(group)), f"{rows:.1f}", f"{weight:#.3g}"])
    return aligned(table, left=1)


def _component_table(
    fit: Fitted, clusters: Clusters | None, names: list[str], ends: Intervals | None, level: float
) -> list[str]:
    """The estimates, cluster by cluster. `names` are those of the columns."""
    spread = "sd" if fit.df is None else "scale"
    interval = [] if ends is None else [f"{100 * level:g}% interval"]
    table = [["cluster", "component", "rows", "", "estimate", *interval]]
    if clusters is None:
        component_names = fit.component_names  # which then tell the classes
        cluster_of = dict.fromkeys(range(fit.n_components), "")
    else:
        component_names = list(range(fit.n_components))
        named = zip(clusters.names, clusters.members)
        cluster_of = {j: printable(name) for name, group in named for j in group}
    variances = fit.variances
    for j, cluster in cluster_of.items():
        cells = [("weight", fit.weights[j], ends and ends.weights[j])]
        if fit.df is not None:
            cells.append(("df", fit.df[j], None if not ends or ends.df is None else ends.df[j]))
        for i, name in enumerate([] if fit.means is None else names):
            cells.append(
                (
                    f"mean {name}",
                    fit.means[j, i],
                    None if not ends or ends.means is None else ends.means[j, i],
                )
            )
        for i, name in enumerate([] if variances is None else names):
            cells.append(
                (
                    f"{spread} {name}",
                    np.sqrt(variances[j, i]),
                    None if not ends or ends.sds is None else ends.sds[j, i],
                )
            )
        table += _block(cluster, printable(component_names[j]), fit.counts[j], cells)
    if fit.density.noise:
        cells = [("weight", fit.noise_weight, ends and ends.noise_weight)]
        table += _block("", "noise", max(fit.data.total - fit.counts.sum(), 0), cells)
    if clusters is None:
        return aligned([row[1:] for row in table], left=3)
    return aligned(table, left=4)


def _site_table(fit: Fitted, ends: Intervals | None, level: float) -> list[str]:
    """The latent sites of a user's own model."""
    if not (cells := list(site_cells(fit, ends))):
        return []
    heading = ["site", "estimate", *([] if ends is None else [f"{100 * level:g}% interval"])]
    return ["", *aligned([heading, *(row[3:] for row in _block("", "", 0, cells))], left=1)]


def _block(cluster: str, component: str, count: float, cells: list[Any]) -> list[list[str]]:
    """A component's rows of the summary, from the (parameter, estimate, ends or None) of each."""
    rows = []
    for parameter, estimate, ends in cells:
        width = 0.0 if ends is None else ends[1] - ends[0]
        interval = [" to ".join(_to_scale(end, width) for end in ends)] if width else []
        rows.append(["", "", "", parameter, _to_scale(estimate, width), *interval])
    rows[0][:3] = cluster, component, f"{count:.1f}"
    return rows


def _to_scale(value: float, scale: float) -> str:
    """A value with enough digits to show a tenth of its scale; with six if it has none."""
    if not (value and 0 < scale < np.inf and np.isfinite(value)):
        return f"{value:.6g}"
    digits = int(np.clip(2 + np.floor(np.log10(abs(value))) - np.floor(np.log10(scale)), 2, 15))
    digits = max(digits, len(f"{abs(value):.0f}")) if abs(value) < 1e6 else digits
    return f"{value:#.{digits}g}".rstrip(".")
