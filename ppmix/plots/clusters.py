"""The fitted mixture over its rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from scipy import stats

from ppmix._clusters import Clusters
from ppmix._summary.topics import separation
from ppmix.families.abilities import Ellipsoids
from ppmix.plots import categories, components
from ppmix.plots.points import Limits, Points, keys
from ppmix.plots.regressions import regressions
from ppmix.plots.style import (
    HALO,
    MOST_COLUMNS,
    axes,
    check_fit,
    colours,
    column_label,
    darker,
    figure_size,
    grid_of,
    legend,
)
from ppmix.result import Fit

# The share of a component inside, and the line's width.
_ELLIPSES = {0.5: 1.6, components.OUTER_SHARE: 0.9}
_TILE_ELLIPSES = {0.5: 1.2}  # the outer ones of many tiles would hide the cluster's shape
_MOST_ERROR_BARS = 300
_BARS: dict[str, Any] = {"fmt": "none", "ecolor": "0.8", "elinewidth": 0.5, "zorder": 0}
_BLURRED: dict[str, Any] = {"color": "0.15", "linewidth": 1.2, "linestyle": ":"}


def mixture(
    fit: Fit,
    x: Any = None,
    *,
    columns: Sequence[Hashable] | None = None,
    n_clusters: int | None = None,
    ax: Any = None,
    **extras: Any,
) -> Any:
    """A density for one column, ellipses for two, and every pair for more; lines for regressions.

    Colours are clusters. Ellipses hold 50% and 95% of each component; in a cluster of several, 50%
    alone. A ring marks a row whose cluster has a probability under 0.8. A cross marks a row outside
    the 95% of every component, if it is also noise or beyond where 99.9% of each would lie if it
    were Gaussian. Marks go by all columns. Rows far beyond the clusters are on the axes' edge.

    Args:
        x: the rows to draw, fitted or new. Of more than 10,000, a sample and the strangest show.
        columns: names or positions. The default is all, or the five that best part the clusters.
        n_clusters: where to cut the tree of components, as for `fit.clusters`.
        ax: the axes to draw on. For n > 2 columns: axes to divide, or an (n, n) array.
        extras: the rows' `covariates`, `errors` and `groups`, if the fit had those.

    Returns:
        The axes, or an (n, n) array of them for n > 2 columns. With covariates, the array has a
        row for each response and a column for each covariate.

    Example:
        >>> x = ppmix.datasets.galaxies()
        >>> ppmix.plots.mixture(ppmix.fit(x), x).get_ylabel()
        'density'
    """
    check_fit(fit)
    named = [columns] if np.isscalar(columns) else columns
    if named is not None and (not len(named) or len(set(named)) < len(named)):
        raise ValueError(f"columns must list each column to draw once, not {columns!r}.")
    clusters = fit.clusters(n_clusters)
    points = None if x is None else Points.of(fit, clusters, x, extras)
    if "covariates" in fit.density.extras.names:
        return regressions(fit, clusters, points, None if named is None else list(named), ax)
    shown = _shown_columns(fit, named)
    rows = (None, {}) if points is None else (points.x, points.extras)
    drawn = np.array([own.T[shown] for own in components.all_draws(fit, *rows)])
    picture = _Picture(fit, clusters, points, dict(zip(shown, drawn.swapaxes(0, 1))))
    n = len(shown)
    if n > 2:
        return picture.pairs(grid_of(ax, (n, n), figure_size(n)), shown)
    ax = axes(ax, figure_size(n))
    if n == 1:
        picture.single(ax, shown[0])
        ax.set_ylabel("probability" if shown[0] in picture.levels else "density")
    else:
        picture.pair(ax, *shown)
        ax.set_ylabel(column_label(fit, shown[1]))
    ax.set_xlabel(column_label(fit, shown[0]))
    picture.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _shown_columns(fit: Fit, columns: Sequence[Hashable] | None) -> list[int]:
    known = fit.density.columns
    if columns is not None:
        shown = [known.index(column) for column in columns]
        if len(set(shown)) < len(shown):
            raise ValueError(f"columns must list each column to draw once, not {columns!r}.")
        return shown
    best = np.argsort(-separation(fit)[known.kept], kind="stable")[:MOST_COLUMNS]
    return sorted(known.kept[best].tolist())


@dataclass(frozen=True)
class _Picture:
    fit: Fit
    clusters: Clusters
    points: Points | None
    draws: dict[int, np.ndarray]  # of each column that shows, (K, m)

    @property
    def colours(self) -> np.ndarray:
        """(C, 4)."""
        return colours(self.clusters.n_clusters)

    @cached_property
    def levels(self) -> dict[int, categories.Category]:
        return components.categories(self.fit)

    @cached_property
    def limits(self) -> dict[int, Limits]:
        points = self.points
        return {
            j: None if points is None or j in self.levels else points.limits(points.x[:, j])
            for j in self.draws
        }

    def pairs(self, grid: np.ndarray, shown: list[int]) -> np.ndarray:
        last = len(shown) - 1
        for (row, column), ax in np.ndenumerate(grid):
            if column > row:
                ax.set_axis_off()
                continue
            if column == row:
                self.single(ax, shown[row], marks=False)
                ax.set_yticks([])
            else:
                ax.sharex(grid[column, column])
                self.pair(ax, shown[column], shown[row], size=0.6)
            ax.tick_params(labelbottom=row == last, labelleft=column == 0, labelsize="small")
        for place, column in enumerate(shown):
            name = fill(column_label(self.fit, column), 20)
            grid[last, place].set_xlabel(name)
            grid[place, 0].set_ylabel(name if place else "density")
            if self.limits[column] is None:
                grid[place, place].autoscale(axis="x")
        d = len(self.fit.density.columns)
        title = f"{len(shown)} of {d} columns" if len(shown) < d else None
        self.legend(grid[0, last], loc="upper right", title=title).set_in_layout(False)
        return grid

    def single(self, ax: Axes, column: int, marks: bool = True) -> None:
        if (category := self.levels.get(column)) is None:
            self._density(ax, column, marks)
            return
        each = self.fit.weights[:, None] * [category.shares(own) for own in self.draws[column]]
        parts = np.array([each[list(group)].sum(0) for group in self.clusters.members])
        observed = None if self.points is None else category.shares(self.points.every[:, column])
        categories.bars(ax, parts, self.colours, observed)
        category.label(ax.xaxis)

    def _density(self, ax: Axes, column: int, marks: bool) -> None:
        fit = self.fit
        points = self.points
        limits = self.limits[column]
        mean, variance = components.moments(fit, self.draws[column][..., None], [column])
        mean = mean.ravel()
        scale = np.sqrt(variance.ravel())
        if not scale.any():
            raise ValueError(
                f"Column {column_label(fit, column)!r} is constant: it has no density to draw."
            )
        scale = np.where(scale > 0, scale, scale.max())  # as where a component's counts are all 0
        values = np.empty(0) if points is None else points.every[:, column].astype(float)
        values = values[~np.isnan(values)]
        ends = np.r_[(mean - 3 * scale).min(), (mean + 3 * scale).max(), values]
        low, high = limits or (ends.min(), ends.max())
        # Points around each mean, so that a narrow component is not stepped over.
        near = mean[:, None] + scale[:, None] * np.linspace(-3, 3, 61)
        grid = np.union1d(np.linspace(low, high, 400), near.clip(low, high))
        reached = np.r_[self.draws[column].ravel(), values]
        step = 0 if fit.resolution is None else fit.resolution[column]
        if components.are_counts(self.draws[column]):
            step = 1
            grid = np.unique(grid.round().clip(reached.min()))
        elif not isinstance(fit.density.family, Ellipsoids):
            grid = grid[(grid > reached.min()) & (grid < reached.max())]  # within its support
        spikes = self._spikes(ax, column)
        grid = grid[~np.isin(grid, spikes)]
        parts = components.marginal(fit, column, grid, self.draws[column])
        if (inside := values[(values >= low) & (values <= high) & ~np.isin(values, spikes)]).size:
            bins = self._bins(inside, step, stats.hmean(scale, weights=fit.weights))
            heights = np.histogram(inside, bins)[0] / len(values) / np.diff(bins)
            style: dict[str, Any] = {"color": "0.88", "ec": "0.6", "histtype": "stepfilled"}
            ax.hist(bins[:-1], bins.tolist(), weights=heights, **style)
        total = parts.sum(1)
        ax.plot(grid, total, color="0.15", linewidth=1.8)
        for group, colour in zip(self.clusters.members, self.colours):
            own = parts[:, list(group)]
            ax.fill_between(grid, own.sum(1), color=colour, alpha=0.25, linewidth=0, zorder=2)
            ax.plot(grid, own.sum(1), color=colour, linewidth=1)
            if len(group) > 1:
                ax.plot(grid, own, color=colour, linewidth=0.7, linestyle="--")
        if points is not None and (errors := self._errors(column)).any():
            blurred = components.with_errors(fit, grid, self.draws[column], errors)
            ax.plot(grid, blurred, **_BLURRED)
        if marks and points is not None:
            floor = np.full(len(points.x), -0.03 * total.max())
            points.draw(ax, points.x[:, column], floor, (limits, None), marker="|", size=2)
        if limits:
            ax.set_xlim(limits)

    def _spikes(self, ax: Axes, column: int) -> np.ndarray:
        """Mark the values that have a probability in place of a density, and return them."""
        fit = self.fit
        spikes = fit.level_probabilities.get(fit.density.columns.labels()[column], {})
        values = np.array(list(spikes), float)
        for value, chances in zip(values, spikes.values()):
            ax.axvline(value, color="0.15", linewidth=1)
            text = f" {100 * fit.weights @ chances:.0f}% at {value:g}"
            ax.text(value, 0.98, text, transform=ax.get_xaxis_transform(), va="top", size="small")
        return values

    def _bins(self, values: np.ndarray, step: float, scale: float) -> np.ndarray:
        """Edges that suit a cluster's width, a whole number of steps apart in a rounded column."""
        scott = 3.5 * (len(values) / self.fit.n_components) ** (-1 / 3)
        # On few rows, Scott's rule alone would put a cluster in two or three bins.
        width = max(scale * min(scott, 2 / 3), np.ptp(values) / 200)
        width = step * max(round(width / step), 1) if step else width
        return values.min() - step / 2 + width * np.arange(np.ptp(values) // width + 2)

    def _errors(self, column: int) -> np.ndarray:
        """(n,) the standard deviations of the drawn rows' known errors."""
        assert self.points is not None
        errors = self.points.extras.get("errors", np.zeros(self.points.x.shape))
        return errors[:, column] if errors.ndim == 2 else np.sqrt(errors[:, column, column])

    def pair(self, ax: Axes, across: int, up: int, size: float = 1.0) -> None:
        limits = (self.limits[across], self.limits[up])
        if self.points is not None:
            places = [self._places(self.points.x[:, j], j) for j in (across, up)]
            self.points.draw(ax, places[0], places[1], limits, size=size)
            if "errors" in self.points.extras and len(self.points.x) <= _MOST_ERROR_BARS:
                ax.errorbar(places[0], places[1], self._errors(up), self._errors(across), **_BARS)
        drawn = [self.draws[across], self.draws[up]]
        for place, (column, axis) in enumerate([(across, ax.xaxis), (up, ax.yaxis)]):
            if column in self.levels:
                drawn[place] = self.levels[column].places(drawn[place])
                self.levels[column].label(axis)
        if across in self.levels and up in self.levels:
            categories.bubbles(ax, drawn[0], drawn[1], darker(self.clusters))
        elif across in self.levels:
            categories.ranges(ax, drawn[0], drawn[1], darker(self.clusters), upright=True)
        elif up in self.levels:
            categories.ranges(ax, drawn[1], drawn[0], darker(self.clusters), upright=False)
        else:
            self._ellipses(ax, np.dstack(drawn), [across, up])
        ax.autoscale_view()
        ax.set(**{name: ends for name, ends in zip(("xlim", "ylim"), limits) if ends})

    def _places(self, values: np.ndarray, column: int) -> np.ndarray:
        return self.levels[column].jittered(values, column) if column in self.levels else values

    def _ellipses(self, ax: Axes, drawn: np.ndarray, pair: list[int]) -> None:
        means, covariances = components.moments(self.fit, drawn, pair)
        for j, colour in enumerate(darker(self.clusters)):
            is_alone = len(self.clusters.members[self.clusters.of_components[j]]) == 1
            for share, width in (_ELLIPSES if is_alone else _TILE_ELLIPSES).items():
                curve, radius = components.ellipse(means[j], covariances[j], drawn[j], share)
                line = Line2D(*curve.T, color=colour, linewidth=width, zorder=3, path_effects=HALO)
                # The outer ellipse of a heavy tail may be far wider than the rows.
                (ax.add_artist if radius > 5 else ax.add_line)(line)

    def legend(self, ax: Axes, **place: Any) -> Legend:
        found = keys(self.clusters, self.points, any(self.limits.values()))
        if self.points is not None and "errors" in self.points.extras and len(self.draws) != 2:
            found.append(Line2D([], [], label="with the errors", **_BLURRED))
        return legend(ax, found, **place)
