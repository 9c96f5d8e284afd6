"""What the pictures share."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from ppmix._clusters import Clusters
from ppmix._util.text import printable
from ppmix.result import Fit

MOST_COLUMNS = 5
GREY = "0.55"
#: A white edge, by which a line shows over a crowd of rows.
HALO: list[Any] = [withStroke(linewidth=2.5, foreground="white", alpha=0.5)]
_MOST_NAMED = 12


def figure_size(n_columns: int) -> tuple[float, float]:
    """The inches that suit `mixture` for so many columns."""
    side = 1.5 + 1.7 * min(n_columns, MOST_COLUMNS)
    return (7.0, 4.5) if n_columns <= 2 else (side, side)


def axes(ax: object, size: tuple[float, float] = (6.0, 4.0)) -> Axes:
    """`ax`, or the axes of a new figure."""
    if ax is None:
        from matplotlib import pyplot  # it picks a backend, which the command does without

        return pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {ax!r:.60}.")
    return ax


def grid_of(ax: Any, shape: tuple[int, int], size: tuple[float, float]) -> np.ndarray:
    """An array of axes: `ax` itself, or the parts of that subplot or of a new figure."""
    if np.ndim(ax):
        if np.shape(ax) != shape:
            raise ValueError(f"ax has shape {np.shape(ax)}; the picture needs one Axes or {shape}.")
        return np.asarray(ax)
    whole: Any = axes(ax, size)
    if shape == (1, 1):
        return np.array([[whole]])
    cells = whole.get_subplotspec()
    if cells is None:
        raise ValueError(f"Only a subplot can be divided; give a {shape} array of axes.")
    whole.remove()
    return cells.subgridspec(*shape).subplots(squeeze=False)


def colours(k: int) -> np.ndarray:
    """(k, 4) RGBA. Grey is kept for noise."""
    if k <= 9:
        return matplotlib.colormaps["tab10"]([0, 1, 2, 3, 4, 5, 6, 8, 9][:k])
    # The golden ratio keeps neighbouring clusters apart in hue.
    return matplotlib.colormaps["turbo"](0.05 + 0.9 * (np.arange(k) * 0.618034 % 1))


def darker(clusters: Clusters) -> np.ndarray:
    """(K, 4) for the lines of each component, over the rows of its cluster."""
    return colours(clusters.n_clusters)[clusters.of_components] * [0.75, 0.75, 0.75, 1]


def key(label: str, **style: Any) -> Line2D:
    """An entry of a legend."""
    return Line2D([], [], label=label, linestyle="", markeredgewidth=0.7, **style)


def cluster_keys(clusters: Clusters) -> list[Line2D]:
    """The name and the share of each cluster, or the number of them if they are many."""
    if clusters.n_clusters > _MOST_NAMED:
        return [key(f"{clusters.n_clusters} clusters")]
    entries = zip(clusters.names, clusters.weights, colours(clusters.n_clusters))
    return [
        key(f"{plain(name)} ({100 * weight:.3g}%)", marker="o", color=colour)
        for name, weight, colour in entries
    ]


def legend(ax: Axes, keys: list[Line2D], **place: Any) -> Legend:
    """With the labels given apart, so that one which starts with an underscore is kept."""
    return ax.legend(keys, [str(each.get_label()) for each in keys], frameon=False, **place)


def plain(name: object) -> str:
    """A user's name as text, which matplotlib will not read as mathematics."""
    return printable(name).replace("$", r"\$")


def column_label(fit: Fit, column: int) -> str:
    return f"x{column}" if fit.columns is None else plain(fit.columns[column])


def check_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"Give the result of ppmix.fit first (an estimator's `fit_`), not {type(fit).__name__}."
        )
