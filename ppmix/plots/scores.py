"""The score against K, the ascent at the final K, and a comparison of fits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, MaxNLocator

from ppmix.comparison import Comparison, compare
from ppmix.plots.style import GREY, axes, check_fit, plain
from ppmix.result import Fit

# Differences of a few nats decide; those of thousands only need to look large.
_LINEAR_NATS = 10
_RANKED_BY = {
    "log_evidence": "log evidence",
    "sampled_evidence": "sampled log evidence",
    "loo": "leave-one-out log density",
    "held_out": "held-out log density per row",
}


def path(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """The best score at each K that the search tried, less that of the K it chose.

    Example:
        >>> ppmix.plots.path(ppmix.fit(ppmix.datasets.galaxies())).get_xlabel()
        'components K'
    """
    check_fit(fit)
    ax = axes(ax)
    ks = sorted(fit.path)
    chosen = fit.path.get(fit.n_components, max(fit.path.values()))
    gaps = np.array([fit.path[k] - chosen for k in ks])
    ax.plot(ks, gaps, "o-", markersize=4)
    ax.plot(fit.n_components, 0, "o", color="C3", markersize=9)
    ax.set_title(f"chosen: K = {fit.n_components}", loc="right", fontsize="medium")
    score = "log evidence" if fit.log_evidence is not None else f"{plain(fit.objective)} score"
    ax.set(xlabel="components K", ylabel=f"{score}, less the chosen (nats)")
    if _is_wide(gaps):
        ax.set_yscale("symlog", linthresh=_LINEAR_NATS)
        _mark_nats(ax.yaxis)
    return _over_counts(ax)


def convergence(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """The objective at each sweep at the final K, less its last value, on a logarithmic scale.

    Example:
        >>> ax = ppmix.plots.convergence(ppmix.fit(ppmix.datasets.galaxies()))
    """
    check_fit(fit)
    ax = axes(ax)
    ax.plot(np.arange(1, fit.n_iter + 1), fit.history - fit.history[-1], ".-")
    ax.set_yscale("symlog", linthresh=1e-3)
    objective = "ELBO" if fit.elbo is not None else f"{plain(fit.objective)} objective"
    ax.set(xlabel=f"sweep at K = {fit.n_components}", ylabel=f"{objective}, less the last (nats)")
    ax.set_title("converged" if fit.converged else "not converged", loc="right", fontsize="medium")
    return _over_counts(ax)


def comparison(table: Comparison | Mapping[Any, Fit], *, ax: Axes | None = None) -> Axes:
    """How far each fit in the table of `compare` or `select` falls behind the best.

    Example:
        >>> x = ppmix.datasets.galaxies()
        >>> ax = ppmix.plots.comparison({k: ppmix.fit(x, n_components=k) for k in (1, 3)})
    """
    table = table if isinstance(table, Comparison) else compare(table)
    entries = table.entries
    ax = axes(ax, (7.0, 1.3 + 0.32 * len(entries)))
    gaps = np.array([getattr(entry, table.by) for entry in entries])
    gaps = gaps - gaps[0]
    places = np.arange(len(entries))
    ax.hlines(places, gaps, 0, color="0.85", zorder=1)
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    if table.by == "held_out":
        ax.errorbar(gaps, places, xerr=[entry.held_out_se or 0 for entry in entries], fmt="none")
    ax.scatter(gaps, places, c=["C3", *["C0"] * (len(entries) - 1)], zorder=3)
    if _is_wide(gaps):
        ax.set_xscale("symlog", linthresh=_LINEAR_NATS)
        _mark_nats(ax.xaxis)
        ax.set_xlim(1.5 * gaps.min(), 0.1 * _LINEAR_NATS)
    ax.set_yticks(places, [f"{plain(entry.name)} (K = {entry.n_components})" for entry in entries])
    ax.set_ylim(len(entries) - 0.5, -0.5)
    ax.set_xlabel(f"{_RANKED_BY[table.by]}, less the best (nats)")
    return ax


def _over_counts(ax: Axes) -> Axes:
    """With whole numbers along the bottom, and lines across."""
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.grid(axis="y", alpha=0.3)
    return ax


def _mark_nats(axis: Axis) -> None:
    decades = _LINEAR_NATS * 10.0 ** np.arange(12)
    axis.set_major_locator(FixedLocator([*-decades, -_LINEAR_NATS / 2, 0, *decades]))
    axis.set_major_formatter("{x:g}")


def _is_wide(gaps: np.ndarray) -> bool:
    return bool(np.ptp(gaps) > 10 * _LINEAR_NATS)
