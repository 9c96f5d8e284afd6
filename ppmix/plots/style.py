"""What the pictures share."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from ppmix._clusters import Clusters
from ppmix._util.text import printable
from ppmix.result import Fit

MOST_COLUMNS = 5
GREY = "0.55"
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


def colours(k: int) -> np.ndarray:
    """(k, 4) RGBA. Grey is kept for noise."""
    if k <= 9:
        return matplotlib.colormaps["tab10"]([0, 1, 2, 3, 4, 5, 6, 8, 9][:k])
    # The golden ratio keeps neighbouring clusters apart in hue.
    return matplotlib.colormaps["turbo"](0.05 + 0.9 * (np.arange(k) * 0.618034 % 1))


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


def check_fit(fit: object) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            f"Give the result of ppmix.fit first (an estimator's `fit_`), not {type(fit).__name__}."
        )
