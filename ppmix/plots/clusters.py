"""The fitted mixture over its rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from scipy import stats

from ppmix.data.table import matched
from ppmix.plots.style import GREY, MOST_COLUMNS, axes, check_fit, colours, figure_size, plain
from ppmix.result import Fit

_MOST_POINTS, _MOST_OUTLIERS, _MOST_NAMED = 10_000, 200, 12
_CERTAIN = 0.8
_OUTLYING = 0.001
_ELLIPSES = {0.5: 1.6, 0.95: 0.9}  # the share of a component inside, and the line's width
_UNCERTAIN_MARK: dict[str, Any] = {"marker": "o", "markerfacecolor": "none", "markersize": 6}
_OUTLIER_MARK: dict[str, Any] = {"marker": "x", "markersize": 6}


def mixture(
    fit: Fit, x: Any = None, *, columns: Sequence[Hashable] | None = None, ax: Any = None
) -> Any:
    """A density for one column, ellipses for two, and every pair for more.

    Ellipses hold 50% and 95% of each component. A ring marks a row whose component has a
    probability under 0.8. A cross marks a row outside the 95% of every component, if it is also
    noise or beyond where 99.9% of each would lie if it were Gaussian. Marks go by all columns.

    Args:
        x: the rows to draw, fitted or new. Of more than 10,000, a sample and the strangest show.
        columns: names or positions. The default is all, or the five that best part the clusters.
        ax: the axes to draw on. For n > 2 columns: axes to divide, or an (n, n) array.

    Returns:
        The axes, or an (n, n) array of them for n > 2 columns.
    """
    check_fit(fit)
    shown = _shown_columns(fit, columns)
    picture = _Picture(fit, None if x is None else _Points.of(fit, x), colours(fit.n_components))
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
    kept, share = known.kept, fit.weights / fit.weights.sum()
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
    component: np.ndarray  # K for noise
    uncertain: np.ndarray
    outlying: np.ndarray

    @classmethod
    def of(cls, fit: Fit, given: Any) -> "_Points":
        x = matched(given, fit.columns, fit.means.shape[1])
        sample = drawn = np.arange(min(len(x), _MOST_POINTS))
        if len(x) > _MOST_POINTS:
            strangest = np.argpartition(fit.outlier_score(x), -_MOST_OUTLIERS)[-_MOST_OUTLIERS:]
            sample = np.sort(np.random.default_rng(0).choice(len(x), _MOST_POINTS, replace=False))
            drawn = np.union1d(strangest, sample)
        every = x if isinstance(x, np.ndarray) else x[sample]
        x = np.asarray(x[drawn], dtype=float)
        chances = fit.predict_proba(x)
        component = chances.argmax(1)
        outlying = _outlying(fit, x, is_noise=component == fit.n_components)
        return cls(every, x, component, (chances.max(1) < _CERTAIN) & ~outlying, outlying)


def _outlying(fit: Fit, x: np.ndarray, is_noise: np.ndarray) -> np.ndarray:
    kept = fit.density.columns.kept
    whole, n_seen = fit.impute(x)[:, kept], np.maximum((~np.isnan(x[:, kept])).sum(1), 1)
    nearest, outside = np.full(len(x), np.inf), np.ones(len(x), bool)
    for j, covariance in enumerate(fit.covariances[:, kept][:, :, kept]):
        white = np.linalg.solve(np.linalg.cholesky(covariance), (whole - fit.means[j, kept]).T)
        squared = (white**2).sum(0)
        nearest = np.minimum(nearest, squared)
        outside &= _squared_distance(fit, j, n_seen).cdf(squared) > max(_ELLIPSES)
    # A Student-t's own 99.9% would not do: its tails grow until they cover the outliers.
    return outside & (is_noise | (stats.chi2.sf(nearest, n_seen) < _OUTLYING))


def _squared_distance(fit: Fit, j: int, d: Any) -> Any:
    """The law of a row's squared Mahalanobis distance from component j, over d columns."""
    return stats.chi2(d) if fit.df is None else stats.f(d, fit.df[j], scale=d)


@dataclass(frozen=True)
class _Picture:
    fit: Fit
    points: _Points | None
    colours: np.ndarray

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
        fit, points = self.fit, self.points
        mean, scale = fit.means[:, column], np.sqrt(fit.variances[:, column])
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
        law = stats.norm(mean, scale) if fit.df is None else stats.t(fit.df, mean, scale)
        parts = fit.weights * law.pdf(grid[:, None])
        if values.size:
            bins = self._bins(values, column, stats.hmean(scale, weights=fit.weights)).tolist()
            ax.hist(values, bins, density=True, color="0.88", ec="0.6", histtype="stepfilled")
        total = parts.sum(1)
        kept = fit.density.columns.kept.tolist()
        if (noise := fit.density.noise) and column in kept:
            rows = np.where(np.equal(kept, column), grid[:, None], np.nan)
            total = total + fit.noise_weight * np.exp(noise.log_density(np, rows))
        ax.plot(grid, total, color="0.15", linewidth=1.8)
        for part, colour in zip(parts.T, self.colours):
            ax.fill_between(grid, part, color=colour, alpha=0.25, linewidth=0, zorder=2)
            ax.plot(grid, part, color=colour, linewidth=1)
        if marks and points is not None:
            floor = np.full(len(points.x), -0.03 * total.max())
            self._rows(ax, points.x[:, column], floor, marker="|", size=2)

    def _bins(self, values: np.ndarray, column: int, scale: float) -> np.ndarray:
        """Edges that suit a cluster's width, a whole number of steps apart in a rounded column."""
        scott = 3.5 * (len(values) / self.fit.n_components) ** (-1 / 3)
        # On few rows, Scott's rule alone would put a cluster in two or three bins.
        width = max(scale * min(scott, 2 / 3), np.ptp(values) / 200)
        step = 0 if self.fit.resolution is None else self.fit.resolution[column]
        width = step * max(round(width / step), 1) if step else width
        return values.min() - step / 2 + width * np.arange(np.ptp(values) // width + 2)

    def ellipses(self, ax: Axes, across: int, up: int, size: float = 1.0) -> None:
        fit, pair = self.fit, [across, up]
        if self.points is not None:
            self._rows(ax, self.points.x[:, across], self.points.x[:, up], "o", size)
        angle = np.linspace(0, 2 * np.pi, 121)
        for j, colour in enumerate(self.colours):
            covariance = fit.covariances[j][np.ix_(pair, pair)]
            scale = np.sqrt(covariance.diagonal())
            lag = np.arccos(np.clip(covariance[0, 1] / (scale.prod() or 1), -1, 1))
            outline = scale * np.cos(angle[:, None] + [0, lag])
            squared = _squared_distance(fit, j, 2)
            for share, width in _ELLIPSES.items():
                curve = fit.means[j, pair] + np.sqrt(squared.ppf(share)) * outline
                line = Line2D(
                    *curve.T, color=colour * [0.75, 0.75, 0.75, 1], linewidth=width, zorder=3
                )
                # The outer ellipse of a heavy tail may be far wider than the rows.
                (ax.add_artist if squared.ppf(share) > 25 else ax.add_line)(line)
        ax.autoscale_view()

    def _rows(self, ax: Axes, across: np.ndarray, up: np.ndarray, marker: str, size: float) -> None:
        points = self.points
        assert points is not None
        crowd = float(np.clip((500 / len(across)) ** 0.5, 0.2, 1))
        colour = np.vstack([self.colours, to_rgba(GREY)])[points.component]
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
            style = mark | {"markersize": mark["markersize"] * scale * shrink}
            ax.plot(
                across[which],
                up[which],
                linestyle="",
                color="0.15",
                markeredgewidth=0.7 * shrink,
                **style,
            )

    def legend(self, ax: Axes, **place: Any) -> Any:
        fit, entries = self.fit, []
        names = fit.classes or range(fit.n_components)
        if fit.n_components <= _MOST_NAMED:
            for name, weight, colour in zip(names, fit.weights, self.colours):
                entries.append(
                    (f"{plain(name)} ({100 * weight:.3g}%)", {"marker": "o", "color": colour})
                )
        else:
            entries.append((f"{fit.n_components} components", {}))
        if fit.density.noise:
            entries.append(
                (f"noise ({100 * fit.noise_weight:.3g}%)", {"marker": "o", "color": GREY})
            )
        if self.points is not None and self.points.uncertain.any():
            entries.append(("uncertain", _UNCERTAIN_MARK | {"color": "0.15"}))
        if self.points is not None and self.points.outlying.any():
            entries.append(("outlying", _OUTLIER_MARK | {"color": "0.15"}))
        handles = [
            Line2D([], [], linestyle="", markeredgewidth=0.7, **style) for _, style in entries
        ]
        return ax.legend(handles, [label for label, _ in entries], frameon=False, **place)
