"""Intervals for every fit: in closed form where there is one, and else from the default draws."""

from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np

from ppmix._fitted.marginals import Marginals
from ppmix._fitted.record import Fitted
from ppmix._posterior import sampling
from ppmix._posterior.chains import CHAIN_LENGTH, CHAINS
from ppmix._posterior.conjugate import has_known_prior
from ppmix._posterior.default import default_draws, has_factors, plan
from ppmix._posterior.intervals import Intervals, intervals
from ppmix._posterior.joint import MOST_CURVATURE_ROWS
from ppmix._posterior.strata import by_component
from ppmix._posterior.variables import fitted_variables, latent_sites, unwrapped
from ppmix._posterior.written import deterministic, outlines
from ppmix._util.arguments import check_level
from ppmix.data.rows import Rows
from ppmix.guides import Guide

# The most entries in the sites for which `summary` and `save` draw. Beyond, it takes minutes.
_MOST_UNASKED = 500
_MOST_KEPT_CELLS = 2 * 10**6

_marginals: WeakKeyDictionary[Fitted, Marginals] = WeakKeyDictionary()


def rows_for_intervals(guide: Guide, rows: Rows) -> Rows | None:
    """What a fit keeps in memory for them: its rows, or a sample that stands for many."""
    if has_known_prior(guide):
        return None
    return by_component(rows, guide, min(MOST_CURVATURE_ROWS, _MOST_KEPT_CELLS // rows.n_columns))


def central_intervals(fit: Fitted, level: float) -> Intervals:
    check_level(level)
    if has_known_prior(fit.declaration.guide):
        return intervals(fit, level)
    found = marginals(fit)
    ends: dict = dict.fromkeys(Intervals._fields) | found.ends(found.variables, level)
    if ends.get("group_weights") is not None:
        ends["group_weights"] = dict(zip(fit.density.extras.groups, ends["group_weights"]))
    ends["parameters"] = found.ends(found.sites, level)
    return Intervals(*(ends[name] for name in Intervals._fields))


def are_quick(fit: Fitted) -> bool:
    """Whether `summary` and `save` draw for its intervals."""
    return sampling.n_entries(fit) <= _MOST_UNASKED and not has_factors(fit)


def marginals(fit: Fitted) -> Marginals:
    """Those of the default draws at seed 0, which are made once."""
    if fit.marginals is not None:
        return fit.marginals
    if fit not in _marginals:
        _marginals[fit] = _drawn(fit, _rows(fit))
    return _marginals[fit]


def marginals_to_save(fit: Fitted) -> Marginals | None:
    """None where the fit needs none, where they take long, or where it has no draws."""
    if has_known_prior(fit.declaration.guide):
        return None
    if are_quick(fit):
        with suppress(ValueError):
            return marginals(fit)
    return fit.marginals or _marginals.get(fit)


def _drawn(fit: Fitted, rows: Rows) -> Marginals:
    chosen = plan(fit, rows)
    if chosen.chains is not None:
        draws, caution = chosen.chains.draws, chosen.chains.caution
    else:
        n = min(CHAINS * CHAIN_LENGTH, sampling.most_draws(fit, dense=True))
        draws, _, _, caution = default_draws(fit, rows, n, np.random.default_rng(0))
    variables = fitted_variables(fit, draws, rows)
    if "covariances" in variables:
        variables["sds"] = np.sqrt(variables.pop("covariances").diagonal(axis1=2, axis2=3))
    sites = unwrapped(fit, draws, latent_sites(fit.posterior.guide, draws))
    if fit.group_weights is not None and "group_weights" in sites:
        variables["group_weights"] = sites["group_weights"][..., : fit.n_components]
    if derived := fit.parameters.keys() - sites.keys():
        derived &= outlines(fit.declaration, fit.n_components).keys()
        with sampling.compiled(fit) as model:
            sites = sites | deterministic(model.declaration, sites, sorted(derived))
    return Marginals.of(
        variables,
        {name: sites[name] for name in fit.parameters if name in sites},
        chosen.method,
        caution,
    )


def _rows(fit: Fitted) -> Rows:
    if fit.declaration.kept_rows is not None:
        return fit.declaration.kept_rows
    try:
        return sampling.fitted_rows(fit, fit.declaration.x)
    except ValueError:
        raise ValueError(
            "This fit was saved without intervals, and they need its model and its rows. Use "
            "ppmix.load(path, model=..., x=...), or arviz.summary(fit.to_arviz(x))."
        ) from None
