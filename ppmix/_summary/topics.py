"""What a summary says of each component: for each column, group or site, at length and in brief."""

from collections.abc import Hashable, Iterator
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.intervals import Intervals
from ppmix._summary.layout import Brief, Entry, to_scale, with_spreads
from ppmix._util.text import printable, shortened
from ppmix.data.kinds import CATEGORICAL, COUNT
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
    merit = separation(fit)
    of_columns.sort(key=lambda pair: -merit[pair[0]])
    ranked = [
        *of_groups[:_LEADING_GROUPS],
        *(topic for _, topic in of_columns),
        *of_groups[_LEADING_GROUPS:],
    ]
    return entries, [brief for topic in ranked for brief in topic.brief]


def places_in_means(fit: Fitted) -> dict[int, int]:
    """By its position in x, the place of each column that `fit.means` describes."""
    described = [] if fit.compact_covariances is None else fit.density.columns.measured.tolist()
    return {column: place for place, column in enumerate(described)}


def separation(fit: Fitted) -> np.ndarray:
    """(d,) each column's variance between the components, over that within them.

    A category's are summed over its levels' indicators.
    """
    share = fit.weights / fit.weights.sum()
    between = np.zeros(len(fit.density.columns))
    within = np.ones(len(between))
    if fit.means is not None and fit.variances is not None:
        described = fit.density.columns.measured
        between[described] = share @ (fit.means - share @ fit.means) ** 2
        within[described] = share @ fit.variances
    probabilities = fit.level_probabilities
    for j, (label, kind) in enumerate(fit.kinds.items()):
        if kind == CATEGORICAL and label in probabilities:
            chances = np.column_stack(list(probabilities[label].values()))
            between[j] = (share @ (chances - share @ chances) ** 2).sum()
            within[j] = (share @ (chances * (1 - chances))).sum()
    return np.divide(between, within, out=np.zeros(len(within)), where=within > 0)


def _of_columns(fit: Fitted, ends: Intervals | None) -> Iterator[tuple[int, Topic]]:
    """Each topic, after the column that it is about."""
    names = column_names(fit)
    places = places_in_means(fit)
    # A log-linear regression's levels are among its sites, which have intervals.
    probabilities = {} if fit._is_log_linear else fit.level_probabilities
    level_ends = _level_ends(fit, ends)
    sds = np.empty(0) if fit.variances is None else np.sqrt(fit.variances)
    for j, (label, kind) in enumerate(fit.kinds.items()):
        if kind != CATEGORICAL and j in places:
            yield j, _of_numbers(fit, ends, sds, places[j], names[j], kind)
            yield j, _of_slopes(fit, ends, j, names[j])
        if label in probabilities:
            yield j, _of_levels(probabilities[label], level_ends.get(j), names[j], kind)


def _of_numbers(
    fit: Fitted, ends: Intervals | None, sds: np.ndarray, place: int, name: str, kind: str
) -> Topic:
    def own(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[:, place]

    assert fit.means is not None
    means = fit.means[:, place]
    sds = sds[:, place]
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
    responses = kept if fit.data.kinds is None else kept[fit.data.kinds.numeric]
    if not (extras.n_covariates and column in responses and is_built_in(fit)):
        return Topic([], [], [])
    place = responses.searchsorted(column)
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


def _of_levels(
    chances: dict[Hashable, np.ndarray], ends: np.ndarray | None, name: str, kind: str
) -> Topic:
    """A category's levels, or a column's spikes. The last L of them have the (K, L, 2) ends."""
    levels = [shortened(level, _LONGEST_LEVEL) for level in chances]
    entries = [
        Entry(f"P({name} = {printable(level)})", values) for level, values in chances.items()
    ]
    if kind == CATEGORICAL and len(levels) == 2:  # of which one says all
        del levels[0], entries[0]
    if ends is not None:
        own = ends[:, -len(entries) :].swapaxes(0, 1)
        entries = [entry._replace(ends=each) for entry, each in zip(entries, own)]
    if kind != CATEGORICAL or len(levels) == 1:
        pairs = zip(levels, entries)
        return Topic([Brief((name, f"P({a})"), _shares(b.values)) for a, b in pairs], entries, [])
    table = np.array([entry.values for entry in entries])
    cells = [f"{levels[i]} ({share})" for i, share in zip(table.argmax(0), _shares(table.max(0)))]
    return Topic([Brief((name, "mode (P)"), cells)], entries, [])


def _shares(values: np.ndarray) -> list[str]:
    return [f"{value:.2f}" for value in values]


def _level_ends(fit: Fitted, ends: Intervals | None) -> dict[int, np.ndarray]:
    """By column, (K, L, 2) for the levels that it shows. Categories of one size share a site."""
    categories = fit.data.kinds and fit.data.kinds.categories
    if fit._is_log_linear or not (categories and (sites := _site_ends(ends))):
        return {}
    each = (sites[f"probabilities_{size}"] for size in np.unique(categories.sizes))
    joined = np.concatenate([own.reshape(len(own), -1, 2) for own in each], axis=1)
    column = np.where(np.isnan(categories.value), -1, categories.column)
    return {int(fit.density.columns.kept[j]): joined[:, column == j] for j in categories.shown_by}


def _of_groups(fit: Fitted, ends: Intervals | None) -> Iterator[Topic]:
    known = getattr(ends, "group_weights", None) or {}
    for group, weights in (fit.group_weights or {}).items():
        name = printable(group)
        entry = Entry(f"weight in {name}", weights, known.get(group))
        yield Topic([Brief(("weight in", name), [f"{w:.3f}" for w in weights])], [entry], [])


def is_built_in(fit: Fitted) -> bool:
    return isinstance(fit.declaration.function, Model)


def _site_ends(ends: Intervals | None) -> dict[str, np.ndarray]:
    return {} if ends is None else ends.parameters or {}


def own_sites(fit: Fitted, ends: Intervals | None) -> list[Entry]:
    """The latent sites of a user's own model, each in its own shape."""
    if is_built_in(fit) and not fit._is_log_linear:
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
