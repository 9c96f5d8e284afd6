"""Choosing between covariance structures by their evidence, without searching each in full."""

from collections.abc import Callable
from dataclasses import replace

from ppmix import models
from ppmix.data.summary import Summary
from ppmix.families.regression.family import MOST_COLUMNS_WITH_ERRORS
from ppmix.report import structure
from ppmix.result import Fit

# With fewer columns, or more rows for each, a learned Wishart prior keeps full covariances in hand.
_MANY_COLUMNS = 32
_FEW_ROWS_PER_COLUMN = 10
# A sweep with full covariances costs K d^3. Up to the first size they get a whole search. Up to
# the second they get one ascent from the best fit, if the rows could determine a matrix at all.
_MOST_SEARCHED_COLUMNS = 128
_MOST_TRIED_COLUMNS = 512
_SPARE_COMPONENTS = 10
_HOPELESS_PER_ROW = 0.1


#: `ppmix.fit` on given rows. It takes a model, and options that replace those of the user.
Fitter = Callable[..., Fit]


def is_wide(summary: Summary) -> bool:
    """Whether the numeric columns are many for the rows."""
    d = summary.n_numeric
    return d >= _MANY_COLUMNS and summary.total < _FEW_ROWS_PER_COLUMN * d


def best_structure(fit: Fitter, summary: Summary, *, may_cap: bool) -> Fit:
    """The Gaussian mixture with the highest evidence, with a note that says which it is."""
    d = summary.n_numeric
    extras = summary.extras.names
    if "errors" in extras and d > MOST_COLUMNS_WITH_ERRORS:
        diagonal = fit(models.dnw(covariance="diag"))
        note = f"With errors in {d:,} columns, covariance='diag' is the one that can be fitted."
        return replace(diagonal, notes=(*diagonal.notes, note))
    takes_factors = {*extras} <= {"groups"}
    is_searched = d <= _MOST_SEARCHED_COLUMNS or (not takes_factors and d <= _MOST_TRIED_COLUMNS)
    fits = [fit(models.dnw())] if is_searched else []
    for covariance in ("factor", "diag") if takes_factors else ("diag",):
        best = max(fits, key=evidence, default=None)
        fits.append(challenger(fit, models.dnw(covariance=covariance), best if may_cap else None))
    if not is_searched and d <= _MOST_TRIED_COLUMNS and summary.total > 2 * d:
        best = max(fits, key=evidence)
        # Each component costs a matrix, so a K that tiles the rows is no start for them.
        if best.n_components * d < 4 * summary.total:
            full = fit(models.dnw(), init=best, n_components=best.n_components)
            is_ahead = evidence(full) > evidence(best)
            fits.append(fit(models.dnw(), init=full) if is_ahead else full)
    best, *others = sorted(fits, key=evidence, reverse=True)
    if not others:
        return best
    leads = (f"{evidence(best) - evidence(one):,.1f} over {structure(one)!r}" for one in others)
    note = (
        f"With {d:,} columns for {summary.total:,.0f} rows, covariance={structure(best)!r} was "
        f"chosen by its log evidence: {' and '.join(leads)}. Give a model to set it yourself."
    )
    return replace(best, notes=(*best.notes, note))


def challenger(fit: Fitter, model: models.Model, best: Fit | None) -> Fit:
    """A structure that does not suit the rows would tile them with hundreds of components.

    So beside a `best` fit K is capped at first, and the cap is lifted only if it could still win.
    """
    if best is None:
        return fit(model)
    cap = 2 * best.n_components + _SPARE_COMPONENTS
    found = fit(model, max_components=cap)
    behind = evidence(best) - evidence(found)
    if found.n_components < cap or behind > _HOPELESS_PER_ROW * found.data.total:
        return found
    return fit(model, init=found)


def evidence(found: Fit) -> float:
    assert found.log_evidence is not None
    return found.log_evidence
