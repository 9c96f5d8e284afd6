"""The rows in a picture: which are drawn, how each is marked, and how far the axes reach."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D

from ppmix._clusters import Clusters
from ppmix.data.table import Table
from ppmix.plots import components
from ppmix.plots.style import GREY, cluster_keys, colours, key
from ppmix.result import Fit

Limits = tuple[float, float] | None  # None shows every row

_MOST_POINTS = 10_000
_MOST_OUTLIERS = 200
_CERTAIN = 0.8
_MOST_RINGS = 100  # more would hide the rows, so those are then drawn dark
_UNCERTAIN_SHADE = 0.3
_FULL_SIZE_CROSSES = 30
_MARK_SIZE = 6
_OUTLIER_MARK: dict[str, Any] = {"marker": "x", "color": "0.15"}
_UNCERTAIN_MARK = _OUTLIER_MARK | {"marker": "o", "markerfacecolor": "none"}
_BEYOND_MARK: dict[str, Any] = {"marker": "d", "color": "0.35", "markersize": 4}
_NORMAL_IQR = 1.349
_REACH = 6  # in a cluster's robust sds
_TAIL_WIDTH = 8  # times that of a typical cluster
_TAIL_SHARE = 0.1
_FEWEST_IN_VIEW = 5  # rows of a cluster
_FEWEST_TO_CUT = 200  # rows in all


@dataclass(frozen=True)
class Points:
    every: np.ndarray  # for histograms: all rows, or a sample of streamed ones
    x: np.ndarray  # (n, d) the rows that are drawn, with codes for levels
    extras: dict[str, Any]  # theirs, as a fit's methods take them
    covariates: np.ndarray | None  # (n, p) with indicators in place of text
    cluster: np.ndarray  # C for noise
    colour: np.ndarray  # (n, 4)
    uncertain: np.ndarray
    outlying: np.ndarray

    @classmethod
    def of(cls, fit: Fit, clusters: Clusters, given: Any, extras: Mapping[str, Any]) -> Self:
        rows = fit.density.rows(given, **extras)
        n = len(rows)
        sample = drawn = np.arange(n)
        if n > _MOST_POINTS:
            scores = fit.outlier_score(given, **extras)
            strangest = np.argpartition(scores, -_MOST_OUTLIERS)[-_MOST_OUTLIERS:]
            sample = np.sort(np.random.default_rng(0).choice(n, _MOST_POINTS, replace=False))
            drawn = np.union1d(strangest, sample)
        every = rows.x if isinstance(rows.x, np.ndarray) else rows.x[sample]
        x = np.asarray(rows.x[drawn], dtype=float)
        own: dict[str, Any] = {
            name: np.asarray(values[drawn]) for name, values in rows.extras.items()
        }
        covariates = own.get("covariates")
        if (design := fit.density.extras.design) is not None:
            own["covariates"] = Table(design.coded(extras["covariates"])[drawn], None, False)
        if "groups" in own:
            own["groups"] = np.fromiter([*fit.density.extras.groups, ()], object)[own["groups"]]
        cluster, probability = clusters.most_probable(Table(x, None, False), **own)
        outlying = components.outlying(fit, x, own, is_noise=cluster == clusters.n_clusters)
        colour = np.vstack([colours(clusters.n_clusters), to_rgba(GREY)])[cluster]
        uncertain = (probability < _CERTAIN) & ~outlying
        return cls(every, x, own, covariates, cluster, colour, uncertain, outlying)

    @property
    def table(self) -> Table:
        return Table(self.x, None, False)

    @property
    def has_rings(self) -> bool:
        return bool(self.uncertain.sum() <= _MOST_RINGS)

    def limits(self, values: np.ndarray) -> Limits:
        """The reach of the clusters in (n,) values, if a few rows lie much further out.

        A cluster that is small, and far wider than the others, is their tail.
        """
        observed = ~np.isnan(values)
        numbers, sizes = np.unique(self.cluster[observed], return_counts=True)
        is_large = sizes >= _FEWEST_IN_VIEW
        if observed.sum() < _FEWEST_TO_CUT or not is_large.any():
            return None
        sizes = sizes[is_large]
        parts = (values[observed & (self.cluster == number)] for number in numbers[is_large])
        lower, middle, upper = np.transpose([np.quantile(p, [0.25, 0.5, 0.75]) for p in parts])
        sds = (upper - lower) / _NORMAL_IQR
        typical = np.quantile(sds, 0.5, weights=sizes, method="inverted_cdf")
        is_body = (sds <= _TAIL_WIDTH * typical) | (sizes > _TAIL_SHARE * sizes.sum())
        least = np.nanmin(values)
        most = np.nanmax(values)
        low = max((middle - _REACH * sds)[is_body].min(), least)
        high = min((middle + _REACH * sds)[is_body].max(), most)
        if not typical or most - least < 2 * (high - low):
            return None
        margin = (high - low) / 40
        return low - margin, high + margin

    def draw(
        self,
        ax: Axes,
        across: np.ndarray,
        up: np.ndarray,
        limits: tuple[Limits, Limits] = (None, None),
        marker: str = "o",
        size: float = 1.0,
    ) -> None:
        """Each row in its colour, with its marks. One beyond the limits is at the edge."""
        crowd = float(np.clip((500 / len(across)) ** 0.5, 0.15, 1))
        colour = self.colour.copy()
        colour[:, 3] = 0.3 + 0.35 * crowd
        if not self.has_rings:
            colour[self.uncertain, :3] = _UNCERTAIN_SHADE
        # In the file's order, the last cluster would cover the others.
        order = np.random.default_rng(0).permutation(len(across)) if crowd < 1 else slice(None)
        ax.scatter(
            across[order],
            up[order],
            16 * size * crowd,
            colour[order],
            marker=marker,
            rasterized=crowd < 0.5,
            linewidths=0 if marker == "o" else 0.8,
        )
        few_crosses = float(np.clip(_FULL_SIZE_CROSSES / max(self.outlying.sum(), 1), 0.2, 1))
        for which, mark, shrink in (
            (self.uncertain & self.has_rings, _UNCERTAIN_MARK, crowd**0.5),
            (self.outlying, _OUTLIER_MARK, few_crosses**0.5),
        ):
            style: dict[str, Any] = mark | {"markersize": _MARK_SIZE * min(size, 1) ** 0.5 * shrink}
            ax.plot(across[which], up[which], linestyle="", markeredgewidth=0.7 * shrink, **style)
        places = np.column_stack([across, up])
        edges = places.clip(*np.transpose([ends or (-np.inf, np.inf) for ends in limits]))
        if (beyond := (np.abs(edges - places) > 0).any(1)).any():
            style = _BEYOND_MARK | {"linestyle": "", "markeredgewidth": 0, "alpha": 0.6}
            ax.plot(*edges[beyond].T, clip_on=False, in_layout=False, **style)


def keys(clusters: Clusters, points: Points | None, is_cut: bool) -> list[Line2D]:
    """The legend's entries for the colours and the marks."""
    found = cluster_keys(clusters)
    if clusters.density.noise:
        share = clusters.density.noise_weight
        found.append(key(f"noise ({100 * share:.3g}%)", marker="o", color=GREY))
    if points is not None and points.uncertain.any():
        dark = {"marker": ".", "color": str(_UNCERTAIN_SHADE)}
        found.append(key("uncertain", **(_UNCERTAIN_MARK if points.has_rings else dark)))
    if points is not None and points.outlying.any():
        found.append(key("outlying", **_OUTLIER_MARK))
    if is_cut:
        found.append(key("beyond the axes", **_BEYOND_MARK))
    return found
