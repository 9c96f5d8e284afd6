"""Choosing between models of the same rows by their evidence, without searching each in full."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np

from ppmix import models
from ppmix._posterior.intervals import MOST_PARAMETERS
from ppmix._search.rival import Rival
from ppmix._search.settings import SETTINGS
from ppmix.data.summary import Summary
from ppmix.families.elliptical.structure import FULL
from ppmix.families.regression.family import MOST_COLUMNS_WITH_ERRORS
from ppmix.report import structure
from ppmix.result import Fit

# With fewer columns, or more rows for each, a learned Wishart prior keeps full covariances in hand.
MANY_COLUMNS = 32
_FEW_ROWS_PER_COLUMN = 10
# A sweep with full covariances costs K d^3. Up to the first size they get a whole search. Up to
# the second they start from the best fit, if the rows could determine a matrix at all.
_MOST_SEARCHED_COLUMNS = 128
_MOST_TRIED_COLUMNS = 512


#: `ppmix.fit` on rows that are set up. It takes a model, and perhaps an `init` and a `rival`.
Fitter = Callable[..., Fit]


@dataclass(frozen=True)
class Contest:
    """In place of a model: it fits built-in ones to rows that `ppmix.fit` sets up once."""

    run: Callable[[Fitter, Summary], Fit]


def is_wide(summary: Summary) -> bool:
    """Whether the numeric columns are many for the rows."""
    d = summary.n_numeric
    return d >= MANY_COLUMNS and summary.total < _FEW_ROWS_PER_COLUMN * d


def best_structure(fit: Fitter, summary: Summary) -> Fit:
    """The Gaussian mixture with the highest evidence, with a note that says which it is."""
    d = summary.n_numeric
    if "errors" in summary.extras.names and d > MOST_COLUMNS_WITH_ERRORS:
        diagonal = fit(models.dnw(covariance="diag"))
        note = f"With errors in {d:,} columns, covariance='diag' is the one that can be fitted."
        return replace(diagonal, notes=(*diagonal.notes, note))
    takes_factors = _takes_factors(summary)
    is_searched = d <= _MOST_SEARCHED_COLUMNS or (not takes_factors and d <= _MOST_TRIED_COLUMNS)
    fits = [fit(models.dnw())] if is_searched else []
    for covariance in ("factor", "diag") if takes_factors else ("diag",):
        rival = Rival(max(map(evidence, fits))) if fits else Rival()
        fits.append(fit(models.dnw(covariance=covariance), rival=rival))
    if not is_searched and d <= _MOST_TRIED_COLUMNS and summary.total > 2 * d:
        best = max(fits, key=evidence)
        # Each component costs a matrix, so a K that tiles the rows is no start for them.
        if best.n_components * d < 4 * summary.total:
            fits.append(fit(models.dnw(), init=best, rival=Rival(evidence(best), True)))
    return _chosen(fits, summary)


def suits_proxy(model: object, summary: Summary) -> TypeGuard[models.Model]:
    """Whether these are Gaussians with matrices so large that factor analysers search first."""
    is_full = type(model) is type(models.dnw()) and getattr(model, "covariance", None) == "full"
    return is_full and summary.n_numeric > _MOST_SEARCHED_COLUMNS and _takes_factors(summary)


def by_proxy(fit: Fitter, model: models.Model, summary: Summary, *, may_choose: bool) -> Fit:
    """Full covariances, from the clusters that factor analysers find at a cost linear in d.

    With `may_choose` the better of the two is returned, unless that would give up the intervals
    which only the matrices have.
    """
    proxy = fit(models.dnw(covariance="factor", noise=model.noise))
    k, d = proxy.n_components, summary.n_numeric
    may_choose = may_choose and k * d + FULL.n_parameters(k, d) > MOST_PARAMETERS
    rival = Rival(evidence(proxy), True) if may_choose else Rival()
    # The proxy sees no clusters, or tiles the rows, where the covariances are not of low rank.
    is_start = 1 < k <= 2 * SETTINGS.first_k
    full = fit(model, init=proxy if is_start else None, rival=rival)
    # At a given K no move follows a start, so a proxy that describes the rows worse is not enough.
    is_given = full.k_limits[0] == full.k_limits[1]
    if is_start and is_given and (full.log_evidence or -np.inf) > evidence(proxy):
        full = max(full, fit(model), key=evidence)
    return _chosen([proxy, full], summary) if may_choose else full


def evidence(found: Fit) -> float:
    assert found.log_evidence is not None
    return found.log_evidence


def _takes_factors(summary: Summary) -> bool:
    return {*summary.extras.names} <= {"groups"}


def _chosen(fits: list[Fit], summary: Summary) -> Fit:
    best, *others = sorted(fits, key=evidence, reverse=True)
    if not others:
        return best
    leads = (f"{evidence(best) - evidence(one):,.1f} over {structure(one)!r}" for one in others)
    note = (
        f"With {summary.n_numeric:,} columns for {summary.total:,.0f} rows, "
        f"covariance={structure(best)!r} was chosen by its log evidence: {' and '.join(leads)}. "
        "Give a model to set it yourself."
    )
    return replace(best, notes=(*best.notes, note))
