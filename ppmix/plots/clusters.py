"""The fitted mixture over its rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from scipy import stats

from ppmix._clusters import Clusters
from ppmix.plots import components
from ppmix.plots.style import (
    GREY,
    MOST_COLUMNS,
    axes,
    check_fit,
    cluster_keys,
    colours,
    figure_size,
    key,
    legend,
    plain,
)
from ppmix.result import Fit

_MOST_POINTS = 10_000
_MOST_OUTLIERS = 200
_CERTAIN = 0.8
# The share of a component inside, and the line's width.
_ELLIPSES = {0.5: 1.6, components.OUTER_SHARE: 0.9}
_TILE_ELLIPSES = {0.5: 1.2}  # the outer ones of many tiles would hide the cluster's shape
_MARK_SIZE = 6
_OUTLIER_MARK: dict[str, Any] = {"marker": "x", "color": "0.15"}
_UNCERTAIN_MARK = _OUTLIER_MARK | {"marker": "o", "markerfacecolor": "none"}


def mixture(
    fit: Fit,
    x: Any = None,
    *,
    columns: Sequence[Hashable] | None = None,
    n_clusters: int | None = None,
    ax: Any = None,
) -> Any:
    """A density for one column, ellipses for two, and every pair for more.

    Colours are clusters. Ellipses hold 50% and 95% of each component; in a cluster of several, 50%
    alone. A ring marks a row whose cluster has a probability under 0.8. A cross marks a row outside
    the 95% of every component, if it is also noise or beyond where 99.9% of each would lie if it
    were Gaussian. Marks go by all columns.

    Args:
        x: the rows to draw, fitted or new. Of more than 10,000, a sample and the strangest show.
        columns: names or positions. The default is all, or the five that best part the clusters.
        n_clusters: where to cut the tree of components, as for `fit.clusters`.
        ax: the axes to draw on. For n > 2 columns: axes to divide, or an (n, n) array.

    Returns:
        The axes, or an (n, n) array of them for n > 2 columns.

    Example:
        >>> x = ppmix.datasets.galaxies()
        >>> ppmix.plots.mixture(ppmix.fit(x), x).get_ylabel()
        'density'
    """
    check_fit(fit)
    shown = _shown_columns(fit, columns)
    clusters = fit.clusters(n_clusters)
    points = None if x is None else _Points.of(fit, clusters, x)
    drawn = np.array([components.draws(fit, j).T[shown] for j in range(fit.n_components)])
    picture = _Picture(fit, clusters, points, dict(zip(shown, drawn.swapaxes(0, 1))))
    n = len(shown)
    if n > 2:
        return picture.pairs(_grid(ax, n), shown)
    ax = axes(ax, figure_size(n))
    if n == 1:
        picture.density(ax, shown[0])
        ax.set(xlabel=picture.name(*shown), ylabel="density")
    else:
        picture.ellipses(ax, *shown)
        ax.set(xlabel=picture.name(shown[0]), ylabel=picture.name(shown[1]))
    picture.legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _shown_columns(fit: Fit, columns: Sequence[Hashable] | None) -> list[int]:
    known = fit.density.columns
    if columns is not None:
        shown = [known.index(c) for c in ([columns] if np.isscalar(columns) else columns)]  # type: ignore[list-item]
        if not shown or len(set(shown)) < len(shown):
            raise ValueError(f"columns must list each column to draw once, not {columns!r}.")
        return shown
    kept = known.kept
    share = fit.weights / fit.weights.sum()
    between = share @ (fit.means - share @ fit.means) ** 2
    within = share @ fit.variances
    best = np.argsort(-between[kept] / within[kept], kind="stable")[:MOST_COLUMNS]
    return sorted(kept[best].tolist())


def _grid(ax: Any, n: int) -> np.ndarray:
    if np.ndim(ax):
        if np.shape(ax) != (n, n):
            raise ValueError(
                f"ax has shape {np.shape(ax)}; {n} columns need one Axes or ({n}, {n})."
            )
        return np.asarray(ax)
    whole: Any = axes(ax, figure_size(n))
    cells = whole.get_subplotspec()
    if cells is None:
        raise ValueError(f"Only a subplot can be divided; give an ({n}, {n}) array of axes.")
    whole.remove()
    return cells.subgridspec(n, n).subplots()


@dataclass(frozen=True)
class _Points:
    every: np.ndarray  # for histograms: all rows, or a sample of streamed ones
    x: np.ndarray  # the rows that are drawn
    cluster: np.ndarray  # C for noise
    uncertain: np.ndarray
    outlying: np.ndarray

    @classmethod
    def of(cls, fit: Fit, clusters: Clusters, given: Any) -> "_Points":
        x = fit.density.columns.read(given).values
        sample = drawn = np.arange(min(len(x), _MOST_POINTS))
        if len(x) > _MOST_POINTS:
            strangest = np.argpartition(fit.outlier_score(x), -_MOST_OUTLIERS)[-_MOST_OUTLIERS:]
            sample = np.sort(np.random.default_rng(0).choice(len(x), _MOST_POINTS, replace=False))
            drawn = np.union1d(strangest, sample)
        every = x if isinstance(x, np.ndarray) else x[sample]
        x = np.asarray(x[drawn], dtype=float)
        cluster, probability = clusters.most_probable(x)
        outlying = components.outlying(fit, x, is_noise=cluster == clusters.n_clusters)
        return cls(every, x, cluster, (probability < _CERTAIN) & ~outlying, outlying)


@dataclass(frozen=True)
class _Picture:
    fit: Fit
    clusters: Clusters
    points: _Points | None
    draws: dict[int, np.ndarray]  # of each column that shows, (K, m)

    @property
    def colours(self) -> np.ndarray:
        """(C, 4)."""
        return colours(self.clusters.n_clusters)

    def name(self, column: int) -> str:
        return f"x{column}" if self.fit.columns is None else plain(self.fit.columns[column])

    def pairs(self, grid: np.ndarray, shown: list[int]) -> np.ndarray:
        last = len(shown) - 1
        for (row, column), ax in np.ndenumerate(grid):
            if column > row:
                ax.set_axis_off()
                continue
            if column == row:
                self.density(ax, shown[row], marks=False)
                ax.set_yticks([])
            else:
                self.ellipses(ax, shown[column], shown[row], size=0.6)
                ax.sharex(grid[column, column])
            ax.tick_params(labelbottom=row == last, labelleft=column == 0, labelsize="small")
        for place, column in enumerate(shown):
            name = fill(self.name(column), 20)
            grid[last, place].set_xlabel(name)
            grid[place, 0].set_ylabel(name if place else "density")
            grid[place, place].autoscale(axis="x")
        d = self.fit.means.shape[1]
        title = f"{len(shown)} of {d} columns" if len(shown) < d else None
        self.legend(grid[0, last], loc="upper right", title=title).set_in_layout(False)
        return grid

    def density(self, ax: Axes, column: int, marks: bool = True) -> None:
        fit = self.fit
        points = self.points
        mean = fit.means[:, column]
        scale = np.sqrt(fit.variances[:, column])
        if not scale.all():
            raise ValueError(
                f"Column {self.name(column)!r} is constant: it has no density to draw."
            )
        values = np.empty(0) if points is None else points.every[:, column].astype(float)
        values = values[~np.isnan(values)]
        ends = np.r_[(mean - 3 * scale).min(), (mean + 3 * scale).max(), values]
        # Points around each mean, so that a narrow component is not stepped over.
        near = mean[:, None] + scale[:, None] * np.linspace(-3, 3, 61)
        grid = np.union1d(np.linspace(ends.min(), ends.max(), 400), near)
        step = 0 if fit.resolution is None else fit.resolution[column]
        if components.are_counts(self.draws[column]):
            step = 1
            grid = np.unique(grid.round().clip(np.r_[self.draws[column].min(), values].min()))
        parts = components.marginal(fit, column, grid, self.draws[column])
        if values.size:
            bins = self._bins(values, step, stats.hmean(scale, weights=fit.weights)).tolist()
            ax.hist(values, bins, density=True, color="0.88", ec="0.6", histtype="stepfilled")
        total = parts.sum(1)
        ax.plot(grid, total, color="0.15", linewidth=1.8)
        for group, colour in zip(self.clusters.members, self.colours):
            own = parts[:, list(group)]
            ax.fill_between(grid, own.sum(1), color=colour, alpha=0.25, linewidth=0, zorder=2)
            ax.plot(grid, own.sum(1), color=colour, linewidth=1)
            if len(group) > 1:
                ax.plot(grid, own, color=colour, linewidth=0.7, linestyle="--")
        if marks and points is not None:
            floor = np.full(len(points.x), -0.03 * total.max())
            self._rows(ax, points.x[:, column], floor, marker="|", size=2)

    def _bins(self, values: np.ndarray, step: float, scale: float) -> np.ndarray:
        """Edges that suit a cluster's width, a whole number of steps apart in a rounded column."""
        scott = 3.5 * (len(values) / self.fit.n_components) ** (-1 / 3)
        # On few rows, Scott's rule alone would put a cluster in two or three bins.
        width = max(scale * min(scott, 2 / 3), np.ptp(values) / 200)
        width = step * max(round(width / step), 1) if step else width
        return values.min() - step / 2 + width * np.arange(np.ptp(values) // width + 2)

    def ellipses(self, ax: Axes, across: int, up: int, size: float = 1.0) -> None:
        fit = self.fit
        pair = [across, up]
        if self.points is not None:
            self._rows(ax, self.points.x[:, across], self.points.x[:, up], "o", size)
        drawn = np.dstack([self.draws[across], self.draws[up]])
        darker = self.colours * [0.75, 0.75, 0.75, 1]
        for j, cluster in enumerate(self.clusters.of_components):
            is_alone = len(self.clusters.members[cluster]) == 1
            covariance = fit.covariances[j][np.ix_(pair, pair)]
            for share, width in (_ELLIPSES if is_alone else _TILE_ELLIPSES).items():
                curve, radius = components.ellipse(fit.means[j, pair], covariance, drawn[j], share)
                line = Line2D(*curve.T, color=darker[cluster], linewidth=width, zorder=3)
                # The outer ellipse of a heavy tail may be far wider than the rows.
                (ax.add_artist if radius > 5 else ax.add_line)(line)
        ax.autoscale_view()

    def _rows(self, ax: Axes, across: np.ndarray, up: np.ndarray, marker: str, size: float) -> None:
        points = self.points
        assert points is not None
        crowd = float(np.clip((500 / len(across)) ** 0.5, 0.2, 1))
        colour = np.vstack([self.colours, to_rgba(GREY)])[points.cluster]
        ax.scatter(
            across,
            up,
            16 * size * crowd,
            colour,
            marker=marker,
            alpha=0.65,
            rasterized=crowd < 0.5,
            linewidths=0 if marker == "o" else 0.8,
        )
        scale = min(size, 1) ** 0.5
        for which, mark, shrink in (
            (points.uncertain, _UNCERTAIN_MARK, crowd**0.5),
            (points.outlying, _OUTLIER_MARK, 1),
        ):
            style: dict[str, Any] = mark | {"markersize": _MARK_SIZE * scale * shrink}
            ax.plot(across[which], up[which], linestyle="", markeredgewidth=0.7 * shrink, **style)

    def legend(self, ax: Axes, **place: Any) -> Legend:
        fit = self.fit
        keys = cluster_keys(self.clusters)
        if fit.density.noise:
            keys.append(key(f"noise ({100 * fit.noise_weight:.3g}%)", marker="o", color=GREY))
        if self.points is not None and self.points.uncertain.any():
            keys.append(key("uncertain", **_UNCERTAIN_MARK))
        if self.points is not None and self.points.outlying.any():
            keys.append(key("outlying", **_OUTLIER_MARK))
        return legend(ax, keys, **place)
