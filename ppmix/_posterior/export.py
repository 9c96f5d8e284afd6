"""`Fit.to_arviz`."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ppmix._fitted.density import Density
from ppmix._fitted.record import Fitted
from ppmix._posterior import sampling
from ppmix._posterior.alignment import own_sites
from ppmix._posterior.draws import Draws, pointwise_log_likelihood
from ppmix._reading.general.sites import Slot
from ppmix._util import blocks
from ppmix._util.arguments import check_choice
from ppmix._util.version import __version__
from ppmix.data.rows import Rows

# The most entries in a draws x rows array: that is built unasked, and that is built at all.
_MOST_UNASKED = 2 * 10**7
_MOST_ASKED = 5 * 10**8
_DIMS = {
    "weights": ["component"],
    "means": ["component", "column"],
    "covariances": ["component", "column", "column_bis"],
    "df": ["component"],
    "noise_weight": [],
}


def to_arviz(
    fit: Fitted,
    x: object,
    draws: int,
    posterior: str,
    chains: int,
    log_likelihood: bool | None,
    prior: bool,
    prior_predictive: bool,
    posterior_predictive: bool,
    seed: int | np.random.Generator | None,
) -> Any:
    how = sampling.method(fit, posterior)
    rng = np.random.default_rng(seed)
    chains = chains if how == "nuts" else 1
    sampling.check_draws(fit, draws, chains, dense=True)
    check_choice("log_likelihood", log_likelihood, (None, True, False))
    if (prior or prior_predictive) and not fit.declaration.guide.is_proper:
        raise ValueError("An improper prior cannot be drawn from; leave out the prior's groups.")
    rows = sampling.fitted_rows(fit, x)
    # Rows of no weight were not fitted.
    index = np.flatnonzero(rows.weights)
    used = rows if len(index) == len(rows) else rows.take(index)
    cells = chains * draws * len(used)
    d = len(fit.density.columns)
    groups_of_rows = (log_likelihood, 1), (prior_predictive, d), (posterior_predictive, d)
    _check_size(cells * sum(size for asked, size in groups_of_rows if asked))
    if log_likelihood is None and cells <= _MOST_UNASKED:
        log_likelihood = True
    elif log_likelihood is None:
        warnings.warn(
            f"The pointwise log likelihood would take {cells * 8 / 1e9:.1f} GB, so it is left out. "
            "Pass log_likelihood=True or False; ppmix.compare gives LOO without it.",
            stacklevel=3,
        )

    groups: dict[str, dict[str, np.ndarray]] = {}
    if how == "nuts":
        drawn, groups["sample_stats"] = sampling.nuts_draws(fit, rows, draws, chains, rng)
    else:
        drawn = sampling.independent_draws(fit, rows, how, draws, rng)
    recorded = drawn.as_recorded(fit.posterior)
    groups["posterior"] = by_chain(variables(fit, recorded), chains)
    if log_likelihood:
        pointwise = pointwise_log_likelihood(drawn, used, fit.posterior.guide)
        pointwise *= used.weights
        groups["log_likelihood"] = by_chain({"x": pointwise}, chains)
    if posterior_predictive:
        groups["posterior_predictive"] = by_chain(_predicted(fit, recorded, len(used), rng), chains)
    if prior or prior_predictive:
        drawn = sampling.prior_draws(fit, draws, rng).as_recorded(fit.posterior, of_prior=True)
        groups["prior"] = by_chain(variables(fit, drawn), 1)
    if prior_predictive:
        groups["prior_predictive"] = by_chain(_predicted(fit, drawn, len(used), rng), 1)
    return _assembled(fit, groups, replace(rows, columns=None).take(index), index, how)


def variables(fit: Fitted, draws: Draws) -> dict[str, np.ndarray]:
    """The draws as `Fit` names and shapes them, then the sites that have no closed form."""
    columns = fit.density.columns
    n, k, d = draws.means.shape
    covariances = blocks.dense(blocks.inverse(np.concatenate(draws.precisions)))
    named = {
        "weights": draws.weights[:, :k],
        "means": columns.widen(draws.means),
        "covariances": columns.widen_covariances(covariances.reshape(n, k, d, d)),
    }
    if draws.df is not None:
        named["df"] = draws.df
    if draws.weights.shape[1] > k:
        named["noise_weight"] = draws.weights[:, k]
    others = (name for name in own_sites(fit.declaration.guide) if name not in _DIMS)
    return named | {name: draws.sites[name] for name in others}


def by_chain(values: dict[str, np.ndarray], chains: int) -> dict[str, np.ndarray]:
    return {name: v.reshape(chains, -1, *v.shape[1:]) for name, v in values.items()}


def _check_size(cells: int) -> None:
    if cells > _MOST_ASKED:
        raise ValueError(
            f"The groups with a value for each draw and row would take {cells * 8 / 1e9:.0f} GB, "
            f"and the limit is {_MOST_ASKED * 8 / 1e9:.0f} GB. Use fewer draws."
        )


def _predicted(
    fit: Fitted, draws: Draws, n: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """(S, n, d) new rows from each draw."""
    family = fit.declaration.guide.observation
    x = np.empty((len(draws.means), n, len(fit.density.columns)))
    for s in range(len(x)):
        density = Density(family, draws.components(s), fit.density.columns)
        x[s] = density.sample(n, rng)
    return {"x": x[..., 0] if x.shape[-1] == 1 else x}


def _assembled(
    fit: Fitted, groups: dict[str, dict[str, np.ndarray]], rows: Rows, index: np.ndarray, how: str
) -> Any:
    import arviz
    import xarray
    from arviz_base import dict_to_dataset

    k = fit.n_components
    one_column = rows.n_columns == 1
    columns = _coordinate(fit.density.columns.labels())
    components = _coordinate(fit.component_names)
    coords: Any = {"component": components, "column": columns, "column_bis": columns, "row": index}
    groups["observed_data"] = {"x": rows.x[:, 0] if one_column else rows.x}
    given = {"sample_weight": rows.weight, "label": rows.label}
    if constants := {name: values for name, values in given.items() if values is not None}:
        groups["constant_data"] = constants
    attrs = {"inference_library": "ppmix", "inference_library_version": __version__, "method": how}
    site_dims = {name: _dims_of(slot, k) for name, slot in own_sites(fit.declaration.guide).items()}
    datasets: Any = {}
    for group, values in groups.items():
        per_row = ["row"] if one_column or group == "log_likelihood" else ["row", "column"]
        dims: Any = site_dims | _DIMS if group in ("posterior", "prior") else {"x": per_row}
        datasets[group] = dict_to_dataset(
            values,
            attrs=attrs,
            coords=coords,
            dims=dict.fromkeys(values, ("row",)) if group == "constant_data" else dims,
            sample_dims=[] if group.endswith("_data") else ["chain", "draw"],
            check_conventions=False,
        )
    # ArviZ's own functions take a DataTree from 1.0, and refuse one before it.
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _dims_of(slot: Slot, k: int) -> list[str]:
    name, shape, _ = slot.site
    along = [axis for axis in slot.axes if shape[axis] == k][:1]
    return ["component" if axis in along else f"{name}_dim_{axis}" for axis in range(len(shape))]


def _coordinate(names: Sequence[Hashable]) -> Sequence[Hashable]:
    """Names that netCDF can store: all integers, or else all text."""
    if all(type(name) is int and abs(name) < 2**63 for name in names):
        return list(names)
    texts = [str(name) for name in names]
    return texts if len(set(texts)) == len(texts) else [repr(name) for name in names]
