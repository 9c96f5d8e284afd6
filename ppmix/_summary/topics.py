"""What a summary says of each component: for each column, group or site, at length and in brief."""

from collections.abc import Hashable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from ppmix._fitted.levels import Named, categories_of, kinds_of
from ppmix._fitted.record import Fitted
from ppmix._posterior.intervals import Intervals
from ppmix._summary.layout import Brief, Entry, to_scale, with_spreads
from ppmix._util.text import printable, shortened
from ppmix.data.kinds import COUNT, NUMERIC
from ppmix.models import Model

_LONGEST_LEVEL = 12
_LEADING_GROUPS = 3  # which the short layout shows before any column


class Topic(NamedTuple):
    brief: list[Brief]
    entries: list[Entry]
    spreads: list[Entry]  # which come after the entries of all topics


def column_names(fit: Fitted) -> list[str]:
    columns = fit.density.columns
    is_numbered = columns.names is None or (columns.left_out and isinstance(columns.names[0], int))
    return [f"x{name}" if is_numbered else printable(name) for name in columns.labels()]


def topics(fit: Fitted, ends: Intervals | None) -> tuple[list[Entry], list[Brief]]:
    """All entries in the order of the columns, and all briefs with the most telling first."""
    of_columns = list(_of_columns(fit, ends))
    of_groups = list(_of_groups(fit, ends))
    entries = [entry for _, topic in of_columns for entry in topic.entries]
    entries += [entry for _, topic in of_columns for entry in topic.spreads]
    entries += [entry for topic in of_groups for entry in topic.entries]
    merit = fit.separation
    of_columns.sort(key=lambda pair: -merit[pair[0]])
    ranked = [
        *of_groups[:_LEADING_GROUPS],
        *(topic for _, topic in of_columns),
        *of_groups[_LEADING_GROUPS:],
    ]
    return entries, [brief for topic in ranked for brief in topic.brief]


def _of_columns(fit: Fitted, ends: Intervals | None) -> Iterator[tuple[int, Topic]]:
    """Each topic, after the column that it is about."""
    names = column_names(fit)
    columns = fit.density.columns
    categories = {one.columns[0]: one for one in categories_of(columns, fit.data.kinds)}
    level_ends = _level_ends(ends)
    for j, kind in enumerate(kinds_of(columns, fit.data.kinds)):
        if kind in (NUMERIC, COUNT) and j in fit.places_in_means:
            yield j, _of_numbers(fit, ends, fit.places_in_means[j], names[j], kind)
            yield j, _of_slopes(fit, ends, j, names[j])
        if j in categories:
            yield j, _of_levels(fit, level_ends, categories[j], names)


def _of_numbers(fit: Fitted, ends: Intervals | None, place: int, name: str, kind: str) -> Topic:
    def own(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[:, place]

    means = fit.means[:, place]
    sds = np.sqrt(fit.variances[:, place])
    mean = Entry(f"mean {name}", means, None if ends is None else own(ends.means))
    if kind == COUNT:
        return Topic([Brief((name, "mean"), [to_scale(m, m / 10) for m in means])], [mean], [])
    spread = "sd" if fit.df is None else "scale"
    sd = Entry(f"{spread} {name}", sds, None if ends is None else own(ends.sds))
    return Topic([Brief((name, f"mean ({spread})"), with_spreads(means, sds))], [mean], [sd])


def _of_slopes(fit: Fitted, ends: Intervals | None, column: int, name: str) -> Topic:
    """A built-in regression's coefficients for one response."""
    extras = fit.density.extras
    kept = fit.density.columns.kept
    responses = list(kept if fit.data.kinds is None else kept[fit.data.kinds.numeric])
    if not (extras.n_covariates and column in responses and _is_built_in(fit)):
        return Topic([], [], [])
    place = responses.index(column)
    slopes = fit.parameters["coefficients"][:, place]
    known = _site_ends(ends).get("coefficients")
    topic = Topic([], [], [])
    for i in range(extras.n_covariates):
        covariate = printable(extras.covariate_names[i]) if extras.covariate_names else f"c{i}"
        own = None if known is None else known[:, place, i]
        entry = Entry(f"slope {name} on {covariate}", slopes[:, i], own)
        topic.entries.append(entry)
        topic.brief.append(Brief((name, f"slope on {covariate}"), entry.estimates()))
    return topic


def _of_levels(fit: Fitted, ends: np.ndarray | None, category: Named, names: list[str]) -> Topic:
    """Of two levels, the entry for one says all; an amount off the spikes is no level."""
    chances = fit.density.components.terms["probabilities"][:, category.places]
    is_one_column = len(category.columns) == 1
    name = names[category.columns[0]] + ("" if is_one_column else f"..{names[category.columns[-1]]}")
    spelled = dict(zip(fit.density.columns.labels(), names))

    def spelling(level: Hashable) -> str:
        return "none" if level is None else printable(level) if is_one_column else spelled[level]

    levels = [spelling(level) for level in category.levels]
    shown = range(len(levels))
    if category.is_spikes:
        shown = shown[:-1]
    elif len(levels) == 2:
        shown = shown[1:]
    own = None if ends is None else ends[:, category.places]
    entries = [
        Entry(f"P({name} = {levels[i]})", chances[:, i], None if own is None else own[:, i])
        for i in shown
    ]
    if len(shown) == 1 or category.is_spikes:
        brief = [
            Brief((name, f"P({shortened(levels[i], _LONGEST_LEVEL)})"), _shares(chances[:, i]))
            for i in shown
        ]
        return Topic(brief, entries, [])
    modes = (shortened(levels[i], _LONGEST_LEVEL) for i in chances.argmax(1))
    cells = [f"{mode} {share}" for mode, share in zip(modes, _shares(chances.max(1)))]
    return Topic([Brief((name, "mode, P"), cells)], entries, [])


def _shares(values: np.ndarray) -> list[str]:
    return [f"{value:.2f}" for value in values]


def _level_ends(ends: Intervals | None) -> np.ndarray | None:
    """(K, F, 2) from the sites of the categories of each size."""
    sites = {
        int(size): values.reshape(len(values), -1, 2)
        for name, values in _site_ends(ends).items()
        if (size := name.removeprefix("probabilities_")).isdecimal()
    }
    return np.concatenate([sites[size] for size in sorted(sites)], axis=1) if sites else None


def _of_groups(fit: Fitted, ends: Intervals | None) -> Iterator[Topic]:
    known = getattr(ends, "group_weights", None) or {}
    for group, weights in (fit.group_weights or {}).items():
        name = printable(group)
        entry = Entry(f"weight in {name}", weights, known.get(group))
        yield Topic([Brief(("weight in", name), [f"{w:.3f}" for w in weights])], [entry], [])


def _is_built_in(fit: Fitted) -> bool:
    return isinstance(fit.declaration.function, Model)


def _site_ends(ends: Intervals | None) -> dict[str, np.ndarray]:
    return {} if ends is None else ends.parameters or {}


def own_sites(fit: Fitted, ends: Intervals | None) -> list[Entry]:
    """The latent sites of a user's own model, each in its own shape."""
    if _is_built_in(fit):
        return []
    known = _site_ends(ends)
    return [Entry(printable(site), v, known.get(site)) for site, v in fit.parameters.items()]


def elements(site: Entry, most: int | None = None, k: int | None = None) -> list[Entry]:
    """A site's first numbers, each alone; with `k`, each for the components on its first axis."""
    lead = () if k is None else (slice(k),)
    found = []
    for index in islice(np.ndindex(site.values.shape[len(lead) :]), most):
        where = ", ".join(map(str, ["k"] * len(lead) + list(index)))
        values = np.reshape(site.values[(*lead, *index)], -1)
        own = None if site.ends is None else site.ends[(*lead, *index)].reshape(-1, 2)
        found.append(Entry(f"{site.label}[{where}]" if where else site.label, values, own))
    return found


def site_briefs(sites: list[Entry], k: int, interval: str) -> list[Brief]:
    """Of sites that have the components first. They take turns, so that each one shows."""
    turns = zip_longest(*(elements(site, k=k) for site in sites))
    return [
        Brief(
            (entry.label, "" if entry.ends is None else f"({interval})"),
            [" (".join(cells) + ")" * (len(cells) - 1) for cells in map(entry.cells, range(k))],
        )
        for turn in turns
        for entry in turn
        if entry is not None
    ]
