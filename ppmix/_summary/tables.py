"""The tables of a summary, in full and for a screen."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppmix._clusters import Clusters
from ppmix._fitted.record import Fitted
from ppmix._posterior.intervals import Intervals
from ppmix._summary import topics
from ppmix._summary.layout import Brief, Entry, block, panels
from ppmix._util.text import aligned, printable, shortened

_MOST_SHARED = 6  # numbers of the sites that belong to no component, on a screen
_LONGEST_NAME = 16
_SAME_WEIGHT = 2e-3


@dataclass(frozen=True)
class Tables:
    fit: Fitted
    clusters: Clusters | None  # None where they take long to find
    ends: Intervals | None
    level: float

    @cached_property
    def _topics(self) -> tuple[list[Entry], list[Brief]]:
        return topics.topics(self.fit, self.ends)

    @cached_property
    def _sites(self) -> list[Entry]:
        return topics.own_sites(self.fit, self.ends)

    @property
    def n_estimates(self) -> int:
        """Fewer than the lines of `in_full`, and quicker to count."""
        return self.fit.n_components * len(self._topics[0]) + sum(
            s.values.size for s in self._sites
        )

    @property
    def _interval(self) -> list[str]:
        return [] if self.ends is None else [f"{100 * self.level:g}% interval"]

    @cached_property
    def _heads(self) -> dict[int, list[str]]:
        """Cluster by cluster, each component's cluster if that is known, its name and its rows."""
        fit = self.fit
        if self.clusters is None:
            names = enumerate(fit.component_names)  # which then tell the classes
            return {j: [printable(name), f"{fit.counts[j]:.1f}"] for j, name in names}
        named = zip(self.clusters.names, self.clusters.members)
        return {
            j: [printable(name), str(j), f"{fit.counts[j]:.1f}"]
            for name, group in named
            for j in group
        }

    @property
    def _headings(self) -> list[str]:
        return ["cluster", "component", "rows"][self.clusters is None :]

    @property
    def _weight(self) -> Entry:
        return Entry("weight", self.fit.weights, self.ends and self.ends.weights)

    @property
    def _noise(self) -> tuple[str, Entry]:
        """Its rows, and its weight."""
        fit = self.fit
        ends = None if self.ends is None else self.ends.noise_weight
        weight = Entry("weight", np.array([fit.noise_weight]), None if ends is None else ends[None])
        return f"{max(fit.data.total - fit.counts.sum(), 0):.1f}", weight

    @property
    def _tails(self) -> list[Entry]:
        df = self.fit.df
        return [] if df is None else [Entry("df", df, self.ends and self.ends.df)]

    def in_full(self) -> list[str]:
        """A line for each estimate."""
        entries = [self._weight, *self._tails, *self._topics[0]]
        table = [[*self._headings, "", "estimate", *self._interval]]
        for j, head in self._heads.items():
            table += block(head, entries, j)
        if self.fit.density.noise:
            rows, weight = self._noise
            table += block(["", "noise", rows][self.clusters is None :], [weight], 0)
        sites = [entry for site in self._sites for entry in topics.elements(site)]
        components = aligned(table, left=len(self._headings) + 1)
        return [*self._cluster_table(), "", *components, *self._site_table(sites)]

    def _cluster_table(self) -> list[str]:
        clusters = self.clusters
        if clusters is None or clusters.n_clusters == self.fit.n_components:
            return []
        table = [["cluster", "components", "rows", "weight"]]
        for name, group, weight in zip(clusters.names, clusters.members, clusters.weights):
            rows = self.fit.counts[list(group)].sum()
            table.append([printable(name), str(len(group)), f"{rows:.1f}", f"{weight:#.3g}"])
        return ["", *aligned(table, left=1)]

    def _site_table(self, entries: list[Entry]) -> list[str]:
        rows = [[entry.label, *entry.cells(0)] for entry in entries]
        return (
            ["", *aligned([["site", "estimate", *self._interval], *rows], left=1)] if rows else []
        )

    def in_brief(self, most_lines: int) -> list[str]:
        """A line for each component. The last line says what is left out."""
        fit = self.fit
        k = fit.n_components
        sizes = [(k,), (k + 1,)] if fit.density.noise else [(k,)]
        of_components = [site for site in self._sites if site.values.shape[:1] in sizes]
        others = [site for site in self._sites if site.values.shape[:1] not in sizes]
        most = max(_MOST_SHARED // max(len(others), 1), 1)
        shared = [entry for site in others for entry in topics.elements(site, most)]
        below = [*self._noise_line(), *self._site_table(shared[:_MOST_SHARED])]
        room = most_lines - len(below) - 2
        heaviest = np.argsort(-fit.weights, kind="stable")[: max(room - 3, 1)]
        order = [j for j in self._heads if j in heaviest]
        of_components = [site for site in of_components if not self._is_weights(site)]
        briefs = [
            *(Brief(("", entry.label), entry.estimates()) for entry in self._tails),
            *topics.site_briefs(of_components, k, f"{100 * self.level:g}%"),
            *self._topics[1],
        ]
        tables, n_shown = panels(self._lead(), briefs, order, room)
        parts = [f"The {len(order)} largest of {k} components"] if len(order) < k else []
        if n_shown < len(briefs):
            parts.append(
                f"{'and the' if parts else 'The'} first {n_shown} of {len(briefs)} columns"
            )
        shown = f"{' '.join(parts)} are shown. " if parts else ""
        return [*tables, *below, "", f"{shown}summary(full=True) lists every estimate."]

    def _is_weights(self, site: Entry) -> bool:
        """Those have a column of their own."""
        own = site.values[: self.fit.n_components]
        return own.ndim == 1 and np.allclose(own, self.fit.weights, rtol=0, atol=_SAME_WEIGHT)

    def _lead(self) -> list[Brief]:
        """The columns that the short layout starts with. The component's name is first."""
        heads = zip(*(self._heads[j] for j in range(self.fit.n_components)))
        lead = [
            Brief(("", heading), [shortened(cell, _LONGEST_NAME) for cell in cells])
            for heading, cells in zip(self._headings, heads)
        ]
        lead.sort(key=lambda brief: brief.heading[1] != "component")
        weights = [self._weight.cells(j) for j in range(self.fit.n_components)]
        lead.append(Brief(("", "weight"), self._weight.estimates()))
        intervals = ["".join(cells[1:]) for cells in weights]
        return lead + [Brief(("", heading), intervals) for heading in self._interval]

    def _noise_line(self) -> list[str]:
        if not self.fit.density.noise:
            return []
        rows, weight = self._noise
        return [f"noise: {rows} rows, weight {', '.join(weight.cells(0))}"]
