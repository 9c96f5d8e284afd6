"""The weights of the components in each group."""

import numpy as np
from matplotlib.axes import Axes

from ppmix._util.text import shortened
from ppmix.plots.style import axes, check_fit, colours, key, legend, plain
from ppmix.result import Fit

_MOST_NAMED = 40
_LONGEST_NAME = 24


def groups(fit: Fit, level: float = 0.9, *, ax: Axes | None = None) -> Axes:
    """Each group's weight of each component, with its interval. Of many groups, the weights alone.

    Example:
        >>> x = ppmix.datasets.penguins()
        >>> ppmix.plots.groups(ppmix.fit(x.bill_depth_mm, groups=x.island)).get_xlabel()
        'weight'
    """
    check_fit(fit)
    if fit.group_weights is None:
        raise ValueError("This fit has no groups; pass groups= to ppmix.fit.")
    names = list(fit.group_weights)
    k = fit.n_components
    is_few = len(names) <= _MOST_NAMED
    ax = axes(ax, (7.0, float(np.clip(1 + 0.12 * len(names) * (k + 1), 3, 10))))
    weights = np.array(list(fit.group_weights.values()))
    places = np.arange(len(names))[:, None] + 0.7 * ((np.arange(k) + 0.5) / k - 0.5)
    for j, colour in enumerate(colours(k)):
        ax.plot(weights[:, j], places[:, j], "o", color=colour, markersize=5 if is_few else 2)
    if is_few:
        ends = np.array(list((fit.intervals(level).group_weights or {}).values()))
        for j, colour in enumerate(colours(k)):
            ax.hlines(places[:, j], *ends[:, j].T, color=colour)
        ax.set_yticks(range(len(names)), [plain(shortened(name, _LONGEST_NAME)) for name in names])
        for border in np.arange(1, len(names)) - 0.5:
            ax.axhline(border, color="0.9", linewidth=0.8)
    ax.set(xlabel="weight", ylabel="group", xlim=(-0.01, None), ylim=(len(names) - 0.5, -0.5))
    entries = zip(fit.component_names, colours(k))
    keys = [key(plain(name), marker="o", color=colour) for name, colour in entries]
    legend(ax, keys, title="component", loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + k // 16)
    return ax
