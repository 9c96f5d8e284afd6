"""Names for the export: the model's sites beside the fit's variables, in what netCDF can store."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.draws import Sites

#: Of each variable that `Fit` has too.
DIMS = {
    "weights": ["component"],
    "means": ["component", "column"],
    "covariances": ["component", "column", "column_bis"],
    "df": ["component"],
    "noise_weight": [],
}
_AXES = ("component", "components", "column", "covariate", "group", "row")
_RESERVED = {"chain", "draw", *_AXES, *(f"{name}_bis" for name in _AXES)}


def site_names(sites: Iterable[str]) -> dict[str, str]:
    """Each site's own name, with "." for the "/" of a scope, and "_" after one that is taken."""
    sites = list(sites)
    names = {site: site for site in sites if "/" not in site and site not in _RESERVED}
    for site in (site for site in sites if site not in names):
        name = site.replace("/", ".")
        while name in _RESERVED or name in names.values():
            name += "_"
        names[site] = name
    return {site: names[site] for site in sites}


def variable_names(variables: Sites, sites: Sites) -> dict[str, str]:
    """The name of each of the fit's variables: with "mixture_" before it, if a site has it.

    A site of the same name and values is the variable itself. So is one that adds the noise to
    the weights.
    """
    names = {}
    for variable, values in variables.items():
        name = variable
        if variable in sites and not _is_same(values, sites[variable], variable == "weights"):
            while name in sites:
                name = f"mixture_{name}"
        names[variable] = name
    return names


def _is_same(variable: np.ndarray, site: np.ndarray, may_have_noise: bool) -> bool:
    if may_have_noise and site.shape == (len(variable), variable.shape[1] + 1):
        site = site[:, :-1]
    return site.size == variable.size and np.allclose(site.ravel(), variable.ravel(), 1e-6, 0)


def coordinates(fit: Fitted, of_moments: bool) -> dict[str, Sequence[Hashable]]:
    """The labels of each axis. Text columns have no moments."""
    columns = fit.density.columns
    shown = columns.measured if of_moments else range(len(columns))
    extras = fit.density.extras
    labels = {
        "component": fit.component_names,
        "components": fit.component_names,
        "column": [columns.labels()[j] for j in shown],
        "covariate": extras.covariate_names or range(extras.n_covariates),
        "group": extras.groups,
    }
    stored = {name: _storable(values) for name, values in labels.items()}
    return stored | {f"{name}_bis": values for name, values in stored.items()}


def _storable(names: Sequence[Hashable]) -> Sequence[Hashable]:
    """All integers, or else all text."""
    if all(type(name) is int and abs(name) < 2**63 for name in names):
        return list(names)
    texts = [str(name) for name in names]
    return texts if len(set(texts)) == len(texts) else [repr(name) for name in names]
