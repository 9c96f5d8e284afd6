"""`Fit.to_arviz`."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ppmix import models
from ppmix._fitted.density import Density
from ppmix._fitted.record import Fitted
from ppmix._posterior import naming, sampling
from ppmix._posterior.axes import Axes, dimensions, site_axes
from ppmix._posterior.compiled import Data
from ppmix._posterior.default import Drawn, Plan, default_draws
from ppmix._posterior.draws import AnyDraws, Draws, Sites, is_elliptical
from ppmix._posterior.likelihood import pointwise_log_likelihood
from ppmix._posterior.variables import fitted_variables, latent_sites, unwrapped
from ppmix._posterior.written import deterministic
from ppmix._util.arguments import check_choice
from ppmix._util.version import __version__
from ppmix.data.rows import Rows

# The most entries in a draws x rows array: that is built unasked, and that is built at all.
_MOST_UNASKED = 2 * 10**7
_MOST_ASKED = 5 * 10**8


class Asked(NamedTuple):
    """The optional groups."""

    log_likelihood: bool | None
    prior: bool
    prior_predictive: bool
    posterior_predictive: bool


class Variable(NamedTuple):
    values: np.ndarray  # with the draws first, except in the groups of data
    dims: list[str]  # of the other axes


Group = dict[str, Variable]


def to_arviz(
    fit: Fitted,
    x: object,
    draws: int,
    posterior: str,
    chains: int,
    asked: Asked,
    seed: int | np.random.Generator | None,
    extras: Mapping[str, object],
) -> Any:
    sampling.method(fit, posterior)
    rng = np.random.default_rng(seed)
    chains = chains if posterior == "nuts" else 1
    sampling.check_draws(fit, draws, chains, dense=True)
    check_choice("log_likelihood", asked.log_likelihood, (None, True, False))
    if (asked.prior or asked.prior_predictive) and not fit.declaration.guide.is_proper:
        raise ValueError("An improper prior cannot be drawn from; leave out the prior's groups.")
    rows = sampling.fitted_rows(fit, x, **extras)
    copies = _copies(fit, rows)
    asked = _within_size(asked, chains * draws * int(copies.sum()), len(fit.density.columns))
    if not (asked.log_likelihood or asked.prior_predictive or asked.posterior_predictive):
        copies = np.minimum(copies, 1)
    index = np.repeat(np.arange(len(rows)), copies)
    weight = None if rows.weight is None else rows.weight[index] / copies[index]
    used = replace(rows.take(index), weight=weight)

    drawn = _drawn(fit, rows, posterior, draws, chains, rng)
    if drawn.caution:
        warnings.warn(drawn.caution, stacklevel=3)
    groups: dict[str, Group] = {}
    groups["posterior"], groups["log_prior"] = _parameters(fit, drawn.draws, rows, of_prior=False)
    groups["sample_stats"] = {name: Variable(v.ravel(), []) for name, v in drawn.stats.items()}
    if asked.log_likelihood:
        pointwise = pointwise_log_likelihood(fit, drawn.draws, used)
        pointwise *= used.weights
        groups["log_likelihood"] = {"x": Variable(pointwise, ["row"])}
    if asked.posterior_predictive:
        groups["posterior_predictive"] = _predicted(fit, drawn.draws, used, rng, of_prior=False)
    if asked.prior or asked.prior_predictive:
        from_prior = sampling.prior_draws(fit, draws, rng)
        groups["prior"] = _parameters(fit, from_prior, rows, of_prior=True)[0]
    if asked.prior_predictive:
        groups["prior_predictive"] = _predicted(fit, from_prior, used, rng, of_prior=True)
    groups |= _data(replace(rows, columns=None).take(index), copies[index])
    return _assembled(fit, groups, index, chains, drawn.plan)


def _drawn(
    fit: Fitted, rows: Rows, posterior: str, n: int, chains: int, rng: np.random.Generator
) -> Drawn:
    if posterior == "corrected":
        return default_draws(fit, rows, n, rng)
    if posterior == "nuts":
        draws, stats = sampling.nuts_draws(fit, rows, n, chains, rng)
        return Drawn(draws, Plan(posterior), stats, None)
    draws = sampling.independent_draws(fit, rows, posterior, n, rng)
    return Drawn(draws, Plan(posterior), {}, None)


def _copies(fit: Fitted, rows: Rows) -> np.ndarray:
    """(N,) how often each row is listed, so that LOO leaves out one of its repeats at a time.

    A row with a count is listed that often, and a row of no weight was not fitted.
    """
    given = fit.declaration.given_weight
    is_fitted = rows.weights > 0
    is_counted = given is not None and fit.declaration.weighting.kind == "counts"
    if given is None or not is_counted or (given != np.floor(given)).any():
        return is_fitted.astype(int)
    return np.where(is_fitted, np.maximum(given, 1), 0).astype(int)


def _within_size(asked: Asked, cells: int, d: int) -> Asked:
    """With `log_likelihood` decided. `cells` is draws x rows."""
    sizes = (asked.log_likelihood, 1), (asked.prior_predictive, d), (asked.posterior_predictive, d)
    if (total := cells * sum(size for wanted, size in sizes if wanted)) > _MOST_ASKED:
        raise ValueError(
            f"The groups with a value for each draw and row would take {total * 8 / 1e9:.0f} GB, "
            f"and the limit is {_MOST_ASKED * 8 / 1e9:.0f} GB. Use fewer draws."
        )
    if asked.log_likelihood is not None:
        return asked
    if cells > _MOST_UNASKED:
        warnings.warn(
            f"The pointwise log likelihood would take {cells * 8 / 1e9:.1f} GB, so it is left out. "
            "Pass log_likelihood=True or False; ppmix.compare gives LOO without it.",
            stacklevel=4,
        )
    return asked._replace(log_likelihood=cells <= _MOST_UNASKED)


def _recorded(fit: Fitted, draws: AnyDraws, of_prior: bool) -> AnyDraws:
    return draws.as_recorded(fit.posterior, of_prior) if isinstance(draws, Draws) else draws


def _parameters(fit: Fitted, draws: AnyDraws, rows: Rows, of_prior: bool) -> tuple[Group, Group]:
    """The fit's variables beside the model's own sites; and each site's log prior."""
    variables = fitted_variables(fit, _recorded(fit, draws, of_prior), rows)
    sites = latent_sites(fit.posterior.guide, draws)
    axes: dict[str, Axes] = {}
    log_priors: Sites = {}
    try:
        with sampling.compiled(fit, hold_scatter=of_prior) as model:
            log_priors = {} if of_prior else model.log_priors(sites)
            if not _is_stock(fit):
                axes = site_axes(fit)
                wanted = _deterministic(fit, axes, draws.size)
                sites = sites | deterministic(model.declaration, sites, wanted)
    except ValueError as error:
        # Conjugate draws need no model, so a loaded fit has them without it.
        warnings.warn(f"log_prior and deterministic sites are left out. {error}", stacklevel=4)

    if not of_prior:
        sites = unwrapped(fit, draws, sites)
    if _is_stock(fit):
        sites = {}
    elif isinstance(fit.declaration.function, models.Model):
        # Its sites of these names are the same quantities, with any dither, in the fitted columns.
        sites = {site: values for site, values in sites.items() if site not in variables}
    names = naming.site_names([*(site for site in axes if site in sites), *sites, *log_priors])
    renamed = naming.variable_names(variables, sites)
    group = {renamed[name]: Variable(variables[name], naming.DIMS[name]) for name in variables}
    for site, name in names.items():
        if site in sites and name not in group:
            values = sites[site]
            known = dimensions(fit, site, axes[site]) if axes else [None] * (values.ndim - 1)
            group[name] = Variable(values, [_dim(dim, name, i) for i, dim in enumerate(known)])
    return group, {names[site]: Variable(values, []) for site, values in log_priors.items()}


def _is_stock(fit: Fitted) -> bool:
    """Whether the model is a built-in one whose sites add nothing to the fit's variables."""
    is_built_in = type(fit.declaration.function) in (models.DNW, models.StudentT, models.Improper)
    return is_built_in and is_elliptical(fit)


def _deterministic(fit: Fitted, axes: dict[str, Axes], n_draws: int) -> list[str]:
    """The deterministic sites that can be given."""
    n_read = len(fit.declaration.x)
    names = []
    for name, site in axes.items():
        # A streamed fit runs its model on made-up rows.
        if site.is_latent or (n_read in site.shape and 1 < n_read != fit.n_rows):
            continue
        if (cells := n_draws * prod(site.shape)) <= _MOST_UNASKED:
            names.append(name)
        else:
            warnings.warn(
                f"Site {name!r} would take {cells * 8 / 1e9:.1f} GB, so it is left out. "
                "Use fewer draws.",
                stacklevel=5,
            )
    return names


def _dim(known: str | None, name: str, axis: int) -> str:
    if known == "component" and not _has_inference_data():
        return "components"  # `psense_summary` takes "component" for an axis of its own
    # The export's rows leave out some of the fitted ones, and repeat others.
    return f"{name}_dim_{axis}" if known is None or known.startswith("row") else known


def _predicted(
    fit: Fitted, draws: AnyDraws, rows: Rows, rng: np.random.Generator, of_prior: bool
) -> Group:
    """New rows from each draw, with the extras of these."""
    columns = fit.density.columns
    draws = _recorded(fit, draws, of_prior)
    if isinstance(draws, Draws):
        family = fit.declaration.guide.observation
        x = np.empty((draws.size, len(rows), len(columns)))
        for s in range(len(x)):
            x[s] = Density(family, draws.components(s), columns).sample(len(rows), rng)
    else:
        with sampling.compiled(fit) as model:
            x = columns.widen(model.predicted(draws.sites, Data.of(rows), rng))
    return {"x": _by_row(x)}


def _data(rows: Rows, copies: np.ndarray) -> dict[str, Group]:
    given = {"sample_weight": rows.weight, "label": rows.label, "groups": rows.extras.get("groups")}
    given["copies"] = copies if copies.max() > 1 else None
    constants = {name: Variable(v, ["row"]) for name, v in given.items() if v is not None}
    if (covariates := rows.extras.get("covariates")) is not None:
        constants["covariates"] = Variable(covariates, ["row", "covariate"])
    if (errors := rows.extras.get("errors")) is not None:
        constants["errors"] = Variable(errors, ["row", "column", "column_bis"][: errors.ndim])
    return {"observed_data": {"x": _by_row(rows.x)}, "constant_data": constants}


def _by_row(x: np.ndarray) -> Variable:
    """Of (..., N, d) values. One column has no axis."""
    return Variable(x[..., 0], ["row"]) if x.shape[-1] == 1 else Variable(x, ["row", "column"])


def _assembled(
    fit: Fitted, groups: dict[str, Group], index: np.ndarray, chains: int, plan: Plan
) -> Any:
    import xarray
    from arviz_base import dict_to_dataset

    attrs: dict[str, Any] = {"inference_library": "ppmix", "inference_library_version": __version__}
    attrs["method"] = plan.method
    if plan.check is not None:
        attrs |= {"khat": plan.check.khat, "resampled": int(plan.is_resampled)}
    datasets: Any = {}
    for name, group in groups.items():
        values = {key: variable.values for key, variable in group.items()}
        if not (is_data := name.endswith("_data")):
            n_chains = 1 if name.startswith("prior") else chains
            shapes = {
                key: (n_chains, len(v) // n_chains, *v.shape[1:]) for key, v in values.items()
            }
            values = {key: v.reshape(shapes[key]) for key, v in values.items()}
        dims: Any = {key: variable.dims for key, variable in group.items()}
        coords: Any = naming.coordinates(fit, of_moments=name in ("posterior", "prior"))
        if values:
            datasets[name] = dict_to_dataset(
                values,
                attrs=attrs,
                coords=coords | {"row": index},
                dims=dims,
                sample_dims=[] if is_data else ["chain", "draw"],
                check_conventions=False,
            )
    if _has_inference_data():
        import arviz

        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _has_inference_data() -> bool:
    """ArviZ's own functions take a DataTree from 1.0, and refuse one before it."""
    return version("arviz").startswith("0.")
