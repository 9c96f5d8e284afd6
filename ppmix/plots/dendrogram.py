"""The tree in which components join into clusters."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from ppmix._clusters import Clusters
from ppmix.plots.style import GREY, axes, check_fit, cluster_keys, colours, legend
from ppmix.result import Fit

_MOST_NUMBERED = 40
_FOOT = -0.15  # where the leaves stand, so that a join across no valley still shows


def tree(fit: Fit, *, n_clusters: int | None = None, ax: Axes | None = None) -> Axes:
    """The components as leaves, joined at the depth of the valleys between them.

    Joins within a cluster have its colour. The others are grey, above a dashed line at the cut.

    Args:
        n_clusters: where to cut the tree, as for `fit.clusters`.

    Example:
        >>> ppmix.plots.tree(ppmix.fit(ppmix.datasets.galaxies())).get_xlabel()
        'component'
    """
    check_fit(fit)
    clusters = fit.clusters(n_clusters)
    ax = axes(ax, (7.0, 4.0))
    k = fit.n_components
    n_made = k - clusters.n_clusters
    palette = colours(clusters.n_clusters)
    leaves = _leaves(clusters)

    # Of each node: the leaves, and then the joins.
    place = np.argsort(leaves).tolist()
    height = [_FOOT] * k
    colour = list(palette[clusters.of_components])
    ax.scatter(place, height, 25, colour, zorder=3)
    for row, (left, right) in enumerate(clusters.linkage[:, :2].astype(int)):
        place.append((place[left] + place[right]) / 2)
        height.append(clusters.linkage[row, 2])
        colour.append(colour[left] if row < n_made else to_rgba(GREY))
        ax.plot(
            [place[left], place[left], place[right], place[right]],
            [height[left], height[-1], height[-1], height[right]],
            color=colour[-1],
        )
    if n_made < len(clusters.linkage):
        ax.axhline((height[k + n_made - 1] + height[k + n_made]) / 2, color="0.15", ls="--", lw=0.8)

    ax.set_yscale("symlog", linthresh=1)
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_ylim(2 * _FOOT, 1.5 * max(*height, 1))
    ax.set_xlim(-0.7, k - 0.3)
    numbered = leaves if k <= _MOST_NUMBERED else []
    ax.set_xticks(range(len(numbered)), map(str, numbered), fontsize="small")
    ax.set(xlabel="component", ylabel="depth of the valley (nats)")
    legend(ax, cluster_keys(clusters), title="cluster", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _leaves(clusters: Clusters) -> list[int]:
    """The components in an order in which no branches cross. Each class has a root of its own."""
    k = clusters.density.n_components
    under = {j: [j] for j in range(k)}
    for node, children in enumerate(clusters.linkage[:, :2].astype(int), start=k):
        left, right = sorted(under.pop(child) for child in children)
        under[node] = left + right
    return [j for root in sorted(under.values()) for j in root]
