"""A mixture with covariates: each response against each covariate."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ppmix._clusters import Clusters
from ppmix.plots import components
from ppmix.plots.points import Points, keys
from ppmix.plots.style import HALO, MOST_COLUMNS, column_label, darker, grid_of, legend, plain
from ppmix.result import Fit

_N_STEPS = 25
_N_DRAWS = 1000
_BAND = (0.025, 0.975)
_MOST_COVARIATES = 4


def regressions(
    fit: Fit, clusters: Clusters, points: Points | None, columns: Sequence[Hashable] | None, ax: Any
) -> Any:
    """The axes, or a (responses, covariates) array of them. `columns` may name some of either."""
    if points is None:
        raise ValueError("A fit with covariates is drawn over its rows: pass x and covariates=.")
    known = fit.density.columns
    extras = fit.density.extras
    names = extras.covariate_names or ()
    responses = [known.index(name) for name in columns or () if name not in names]
    responses = responses or known.kept[:MOST_COLUMNS].tolist()
    covariates = [names.index(name) for name in columns or () if name in names]
    covariates = covariates or list(range(min(extras.n_covariates, _MOST_COVARIATES)))
    size = (3.5 + 3.5 * len(covariates) ** 0.7, 1.5 + 3 * len(responses) ** 0.7)
    grid = grid_of(ax, (len(responses), len(covariates)), size)
    categories = components.categories(fit)
    is_cut = False
    for place, covariate in enumerate(covariates):
        curves = _Curves.along(fit, points, covariate)
        for cell, response in zip(grid[:, place], responses):
            is_cut |= curves.draw(cell, clusters, points, response)
            cell.set_ylabel("" if place else column_label(fit, response))
            if response in known.levels:
                categories[response].label(cell.yaxis)
        grid[-1, place].set_xlabel(plain(names[covariate]) if names else f"covariate {covariate}")
    legend(grid[0, -1], keys(clusters, points, is_cut), loc="upper left", bbox_to_anchor=(1, 1))
    return grid.item() if grid.size == 1 else grid


@dataclass(frozen=True)
class _Curves:
    """Along one covariate, with the others at their means."""

    across: np.ndarray  # (n,) the rows' covariate
    up: np.ndarray  # (n, d) their cells, less what the other covariates add in their component
    steps: np.ndarray  # (S,) values of the covariate
    drawn: np.ndarray  # (K, S, m, d) new rows there

    @classmethod
    def along(cls, fit: Fit, points: Points, covariate: int) -> "_Curves":
        given = np.asarray(points.covariates, dtype=float)
        across = given[:, covariate]

        def held(values: np.ndarray) -> np.ndarray:
            return np.where(np.arange(given.shape[1]) == covariate, values[:, None], given.mean(0))

        steps = np.unique(across)
        if len(steps) > _N_STEPS:
            steps = np.linspace(steps[0], steps[-1], _N_STEPS)
        # Each call has the same random numbers, so the curves are smooth and differences exact.
        z = np.repeat(np.arange(fit.n_components), _N_DRAWS)
        each = [components.draws_given(fit, z, held(np.full(len(z), step))) for step in steps]
        drawn = np.reshape(each, (len(steps), fit.n_components, _N_DRAWS, -1)).swapaxes(0, 1)
        up = points.x
        if given.shape[1] > 1:
            own = fit.density.predict_proba(points.table, **points.extras)
            z = own[:, : fit.n_components].argmax(1)
            actual = components.draws_given(fit, z, given)
            shift = components.draws_given(fit, z, held(across)) - actual
            up = up + np.where((actual == actual.round()).all(0), 0, shift)
        return cls(across, up, steps, drawn)

    def draw(self, ax: Axes, clusters: Clusters, points: Points, response: int) -> bool:
        """Return whether some rows are beyond the axes."""
        up = self.up[:, response]
        limits = points.limits(up)
        points.draw(ax, self.across, up, (None, limits))
        ax.set_ylim(limits or ax.get_ylim())  # a line leaves the rows where its component has none
        for drawn, colour in zip(self.drawn[..., response], darker(clusters)):
            middle = drawn.mean(1) if components.are_counts(drawn) else np.median(drawn, 1)
            ax.plot(self.steps, middle, color=colour, linewidth=1.8, path_effects=HALO, zorder=3)
            band = np.quantile(drawn, _BAND, axis=1)
            ax.fill_between(self.steps, *band, color=colour, alpha=0.1, linewidth=0)
        return limits is not None
