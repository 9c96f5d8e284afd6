"""Panels in which a column has levels. Its axis counts them from 0."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from ppmix._util.text import shortened
from ppmix.plots.style import HALO, plain

_MOST_TICKS = 20
_LONGEST_LABEL = 14
_PER_INCH = 11  # letters
_WIDTH = 0.7  # of a level's place, which is 1
_LEAST_SHARE = 0.1  # of a component, in a level where it is drawn


class Category(NamedTuple):
    values: np.ndarray  # (L,) sorted, as the rows hold them
    names: tuple[object, ...]

    def places(self, values: np.ndarray) -> np.ndarray:
        """The number of each value's level, or NaN."""
        return np.where(np.isin(values, self.values), self.values.searchsorted(values), np.nan)

    def shares(self, values: np.ndarray) -> np.ndarray:
        """(L,) of those (n,) values that are levels."""
        places = self.places(values)
        counts = np.bincount(places[~np.isnan(places)].astype(int), minlength=len(self.values))
        return counts / max(counts.sum(), 1)

    def jittered(self, values: np.ndarray, seed: int) -> np.ndarray:
        offsets = np.random.default_rng(seed).uniform(-0.5, 0.5, len(values))
        return self.places(values) + _WIDTH * offsets

    def label(self, axis: Axis) -> None:
        ticks = range(0, len(self.names), -(-len(self.names) // _MOST_TICKS))
        labels = [plain(shortened(self.names[tick], _LONGEST_LABEL)) for tick in ticks]
        axis.set_ticks(ticks, labels)
        inches = axis.axes.bbox.width / axis.axes.figure.dpi
        if axis is axis.axes.xaxis and len(labels) * max(map(len, labels)) > _PER_INCH * inches:
            axis.set_tick_params(labelrotation=45 if len(labels) < 6 else 90)


def bars(
    ax: Axes, parts: np.ndarray, colours: np.ndarray, observed: np.ndarray | None = None
) -> None:
    """The (C, L) probability of each cluster and level, stacked, beside the (L,) rows' shares."""
    places = np.arange(parts.shape[1])
    for part, below, colour in zip(parts, np.cumsum(parts, 0) - parts, colours):
        ax.bar(places, part, _WIDTH, bottom=below, color=colour, alpha=0.6)
    if observed is not None:
        ax.hlines(observed, places - 0.45, places + 0.45, color="0.15", linewidth=1.2)


def ranges(
    ax: Axes, places: np.ndarray, values: np.ndarray, colours: np.ndarray, upright: bool
) -> None:
    """At each level, the middle 50% of each component, as thick as the level is likely in it.

    `places` and `values` are (K, m) draws of the category and of the other column.
    """
    for own, drawn, colour, offset in zip(places, values, colours, _offsets(len(places))):
        for level, count in zip(*np.unique(own[~np.isnan(own)], return_counts=True)):
            if (share := count / len(own)) >= _LEAST_SHARE:
                line = [np.full(2, level + offset), np.quantile(drawn[own == level], [0.25, 0.75])]
                style = {"color": colour, "linewidth": 0.6 + 3 * share, "path_effects": HALO}
                ax.plot(*(line if upright else line[::-1]), zorder=3, **style)


def bubbles(ax: Axes, across: np.ndarray, up: np.ndarray, colours: np.ndarray) -> None:
    """At each pair of levels, a ring whose area is its probability in each component.

    `across` and `up` are (K, m) draws.
    """
    for first, second, colour, offset in zip(across, up, colours, _offsets(len(across))):
        pairs, counts = np.unique([first, second], axis=1, return_counts=True)
        shares = counts / len(first)
        shown = shares >= _LEAST_SHARE
        x, y = pairs[:, shown]
        ax.scatter(
            x + offset, y, 160 * shares[shown], facecolors="none", edgecolors=[colour], zorder=3
        )


def _offsets(k: int) -> np.ndarray:
    """Side by side within a level."""
    return _WIDTH * ((np.arange(k) + 0.5) / k - 0.5)
