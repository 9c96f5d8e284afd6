"""The figures of Shi, Tu and Xu (2011), drawn from the results of `paper_study.py`."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from paper_cells import METHODS, PEERS, PRIORS, SAME
from table7 import Setting

COLOURS = {"MAP": "#999999", "VB": "#0072b2", "MML": "#009e73", "BYY": "#d55e00"}
MARKERS = {"VB": "o", "MML": "s", "BYY": "^"}
SERIES = {"n": "rows N", "d": "columns d", "k": "true K", "beta": "overlap β"}
_LAST_BAR = 20


def draw(flat, series, search):
    """Figures by name, from the results on the 2-d set and on Table 7's series."""
    priors, methods = list(PRIORS), METHODS[1:]
    jeffreys = [(method, "Jeffreys") for method in methods]
    fixed = [(method, "DNW fixed") for method in methods]
    # The paper learns one prior mean for VB and MML, and free ones for BYY.
    learned = [("VB", "DNW shared mean"), ("MML", "DNW shared mean"), ("BYY", "DNW free means")]
    peer = PEERS[search]
    figures = {
        "figure2": histograms(flat, priors[:4], peer),
        "figure4": histograms(flat, priors[4:], peer),
        "figure5": curves(series, SERIES, jeffreys, [], peer),
        "figure6": curves(series, ["n"], learned, fixed, peer),
        "figure7": curves(series, SERIES, learned, [("BYY", "DNW shared mean")], peer),
        "figure8": curves(series, SERIES, learned, jeffreys, peer),
    }
    for name, figure in figures.items():
        trials = (flat if name in ("figure2", "figure4") else series).seed.nunique()
        figure.suptitle(f'Figure {name[-1]}, search="{search}", trials at each setting: {trials}')
    return figures


def _of(results, cell):
    method, prior = SAME.get(cell, cell)
    return results[(results.method == method) & (results.prior == prior)]


def histograms(results, priors, peer):
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    axes = figure.subplots(len(METHODS), len(priors) + 1, sharex=True, sharey=True)
    panels = {(i, j): (m, p) for i, m in enumerate(METHODS) for j, p in enumerate(priors)}
    for place, cell in (panels | {(len(METHODS) - 1, len(priors)): peer}).items():
        own, ks = _of(results, cell), np.arange(1, _LAST_BAR + 1)
        heights = np.bincount(np.minimum(own.found, _LAST_BAR), minlength=_LAST_BAR + 1)[1:]
        colours = np.where(ks == own.k.iloc[0], COLOURS.get(cell[0], "black"), "#d0d0d0")
        axes[place].bar(ks, heights, color=colours)
        name = cell[0] if cell == peer else ", ".join(cell)
        axes[place].set_title(f"{name}: {own.right.sum()} right", fontsize=9)
    for unused in axes[:-1, -1]:
        unused.remove()
    axes[0, 0].set_xticks([1, 5, 10, 15, _LAST_BAR], [1, 5, 10, 15, f"{_LAST_BAR}+"])
    axes[0, 0].yaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.supxlabel("K found (the true K is 5)")
    figure.supylabel("trials")
    return figure


def curves(results, varied, solid, dashed, peer):
    figure = Figure(figsize=(max(3.1 * len(varied), 7), 4.2), layout="constrained")
    axes = figure.subplots(1, len(varied), sharey=True, squeeze=False)[0]
    cells = [*solid, *dashed, peer]
    for ax, name in zip(axes, varied):
        held = {other: value for other, value in Setting()._asdict().items() if other != name}
        along = results[(results[list(held)] == list(held.values())).all(axis=1)]
        for index, cell in enumerate(cells):
            share = 100 * _of(along, cell).groupby(name).right.mean()
            ax.plot(
                # A slight offset keeps equal curves from hiding each other.
                share + 0.6 * (index - len(cells) / 2),
                linestyle=":" if cell == peer else "-" if cell in solid else "--",
                marker=MARKERS.get(cell[0], "x"),
                markersize=4,
                fillstyle="full" if cell in solid else "none",
                color=COLOURS.get(cell[0], "black"),
                label=cell[0] if cell == peer else ", ".join(cell),
            )
        ax.set(xlabel=SERIES[name], ylim=(-5, 105))
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=name != "beta"))
        ax.xaxis.set_inverted(name == "n")
    axes[0].set_ylabel("true K found, %")
    legend = axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=min(len(varied) + 2, 4), frameon=False)
    return figure
