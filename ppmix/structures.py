"""Choosing a covariance structure where rows are few for the columns, without a search of each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np

from ppmix import models
from ppmix._posterior.intervals import MOST_PARAMETERS
from ppmix._search.driver import Problem
from ppmix._search.rival import Rival
from ppmix._search.settings import SETTINGS
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix.data.lines import adjusted
from ppmix.data.summary import SAMPLE_SIZE, Summary
from ppmix.families.elliptical.structure import FULL
from ppmix.families.low_rank.misfit import FEW_STRAYS, misfit, misfit_in_parts, misfit_when_tied
from ppmix.families.regression.linear_rows import MOST_COLUMNS_WITH_ERRORS
from ppmix.models.low_rank import most_rank
from ppmix.report import structure
from ppmix.result import Fit

# With fewer columns, or more rows for each, a learned Wishart prior keeps full covariances in hand.
MANY_COLUMNS = 32
_FEW_ROWS_PER_COLUMN = 10
# With more rows for each entry of a matrix, a distant cluster pays for one of its own.
_FEW_ROWS_PER_ENTRY = 3
# A sweep with full covariances costs K d^3. Up to the first size they get a whole search. Up to
# the second they start from the best fit, if the rows could determine a matrix at all.
_MOST_SEARCHED_COLUMNS = 128
_MOST_TRIED_COLUMNS = 512
# In nats a row. Beyond it, a search with factor analysers is long, and leads astray.
_SLIGHT_MISFIT = 1.0
# In nats a row. Tied components cost so little that they tile one cluster for a smaller lead.
_CLEAR_LEAD = 0.3
# In nats a row. While clusters are still merged, tied analysers lag by less.
_LONGEST_LAG = 10.0
# In nats for each entry of a matrix. While like clusters are still merged, a tied one lags by less.
_LAG_PER_ENTRY = 3.0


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
    takes_full = "errors" not in summary.extras.names or d <= MOST_COLUMNS_WITH_ERRORS
    is_searched = takes_full and d <= _MOST_SEARCHED_COLUMNS
    fits = [fit(models.dnw())] if is_searched else []
    for covariance in ("factor", "diag"):
        rival = Rival(max(map(evidence, fits))) if fits else Rival()
        fits.append(fit(models.dnw(covariance=covariance), rival=rival))
    analysers = fits[-2]
    if takes_full and not is_searched and d <= _MOST_TRIED_COLUMNS and summary.total > 2 * d:
        best = max(fits, key=evidence)
        # Each component costs a matrix, so a K that tiles the rows is no start for them.
        if best.n_components * d < 4 * summary.total:
            fits.append(fit(models.dnw(), init=best, rival=Rival(evidence(best), True)))
    if (tied := _or_tied(fit, analysers, summary)) is not analysers:
        fits.append(tied)
    best, *others = sorted(fits, key=evidence, reverse=True)
    if not others:
        return best
    leads = (f"{evidence(best) - evidence(one):,.1f} over {structure(one)!r}" for one in others)
    note = (
        f"With {d:,} columns for {summary.total:,.0f} rows, covariance={structure(best)!r} was "
        f"chosen by its log evidence: {' and '.join(leads)}. Give a model to set it yourself."
    )
    return replace(best, notes=(*best.notes, note))


def _or_tied(fit: Fitter, other: Fit, summary: Summary, noise: bool = False) -> Fit:
    """Another fit, or the analysers with one set of loadings that it leads to, if they are better.

    Where clusters share their factors, each would pay for them anew, and so they would be merged.
    """
    model = models.dnw(covariance="tied_factor", noise=noise)
    rival = Rival(evidence(other))
    if other.k_limits == (other.n_components,) * 2:
        tied = fit(model, rival=rival)  # a given K takes no moves from a start
    else:
        # Moves are slow where each cluster has factors of its own, and the start shows that.
        tied = fit(model, init=other, rival=rival._replace(is_favourite=True))
        is_near = evidence(tied) > rival.score - _LONGEST_LAG * summary.total
        if is_near and evidence(tied) < rival.near:
            tied = fit(model, init=tied, rival=rival)
        # The start may have lumped outliers together, and then lags by any amount.
        if is_near or other.counts.min() < FEW_STRAYS:
            fresh = fit(model, rival=Rival(max(rival.score, evidence(tied))))
            tied = max(tied, fresh, key=evidence)
    return tied if evidence(tied) > rival.score + _CLEAR_LEAD * summary.total else other


def suits_proxy(model: object, problem: Problem) -> TypeGuard[models.Model]:
    """Whether these are Gaussians with large matrices, on rows that look to be of low rank."""
    summary, d = problem.summary, problem.summary.n_numeric
    is_full = type(model) is type(models.dnw()) and getattr(model, "covariance", None) == "full"
    if not (is_full and d > _MOST_SEARCHED_COLUMNS and _is_plain(problem)):
        return False
    gain = misfit_in_parts(problem.sample, summary, SETTINGS.first_k, most_rank(None, d))
    return gain < _SLIGHT_MISFIT


def by_proxy(fit: Fitter, model: models.Model, problem: Problem, *, may_choose: bool) -> Fit:
    """Full covariances, from the clusters that factor analysers find at a cost linear in d.

    With `may_choose`, the analysers themselves if matrices would add nothing: neither a better
    density, nor intervals. The evidence is no guide to that, since it charges for all that the
    matrices had to learn, and so may prefer analysers that predict new rows worse.
    """
    proxy = fit(models.dnw(covariance="factor", noise=model.noise))
    proxy = _or_tied(fit, proxy, problem.summary, model.noise)
    k, d = proxy.n_components, problem.summary.n_numeric
    has_intervals = k * d + FULL.n_parameters(k, d) <= MOST_PARAMETERS
    if may_choose and not has_intervals and _misfit(proxy, problem) < 0:
        note = (
            f"With {d:,} columns, covariance={structure(proxy)!r} was chosen, since it leaves "
            "nothing for full matrices to explain. Give a model to set it yourself."
        )
        return replace(proxy, notes=(*proxy.notes, note))
    # Analysers that do not suit the rows may see no clusters in them, or tile them.
    return fit(model, init=proxy if 1 < k <= 2 * SETTINGS.first_k else None)


def unmerged(fit: Fitter, found: Fit, problem: Problem) -> Fit:
    """A default fit, or one with a tied covariance if that sees more clusters in the rows.

    With about d^2 rows or fewer, a matrix can cost more than parting two distant clusters gains.
    """
    summary, d = problem.summary, problem.summary.n_numeric
    if summary.total >= _FEW_ROWS_PER_ENTRY * d**2 or structure(found) != FULL.name:
        return found
    tied = _more_by_analysers(fit, found, problem) or _more_by_one_matrix(fit, found, summary)
    if tied is None:
        return found
    note = (
        f"With {d:,} columns, covariance={structure(tied)!r} was chosen: full matrices found only "
        f"K = {found.n_components}, with a log evidence {evidence(tied) - evidence(found):,.1f} "
        "lower. Give a model to set it yourself."
    )
    return replace(tied, notes=(*tied.notes, note))


def _more_by_analysers(fit: Fitter, found: Fit, problem: Problem) -> Fit | None:
    """Tied analysers, if they suit the rows and have more components."""
    summary, d = problem.summary, problem.summary.n_numeric
    is_dear = d >= MANY_COLUMNS and summary.total < d**2
    if not (is_dear and _share_factors(problem, np.zeros(len(problem.sample), int))):
        return None
    tied = _or_tied(fit, found, summary)
    has_more = tied.n_components > found.n_components
    return tied if has_more and _share_factors(problem, _clusters(tied, problem)) else None


def _more_by_one_matrix(fit: Fitter, found: Fit, summary: Summary) -> Fit | None:
    """A tied matrix, if it has more clusters that are no strays, and owes its lead to them."""
    d, model = summary.n_numeric, models.dnw(covariance="tied")
    if d > _MOST_SEARCHED_COLUMNS:
        return None
    unmoved = fit(model, init=found, rival=Rival(np.inf, is_favourite=True))
    # A tied search tiles unlike clusters, and no rival stops it while it is on a sample.
    are_alike = evidence(unmoved) > evidence(found) - _LAG_PER_ENTRY * d**2
    has_strays = found.counts.min() < FEW_STRAYS  # lumped together, they lag by any amount
    if not (are_alike or (has_strays and summary.total <= SAMPLE_SIZE)):
        return None
    # Tying alone may gain evidence, which would pay for tiling clusters that were right.
    rival = Rival(max(evidence(found), evidence(unmoved)))
    tied = fit(model, init=None, rival=rival)
    if evidence(tied) <= rival.score + _CLEAR_LEAD * summary.total:
        return None
    joined = np.bincount(tied.clusters().of_components, tied.counts)  # tiles count once
    return tied if np.sum(joined >= FEW_STRAYS) > np.sum(found.counts >= FEW_STRAYS) else None


def evidence(found: Fit) -> float:
    assert found.log_evidence is not None
    return found.log_evidence


def _is_plain(problem: Problem) -> bool:
    """Whether the rows are complete and numeric, and have no extras but groups."""
    summary = problem.summary
    is_numeric = summary.kinds is None and {*summary.extras.names} <= {"groups"}
    return is_numeric and not np.isnan(problem.sample.x).any()


def _misfit(analysers: Fit, problem: Problem) -> float:
    at = analysers.declaration.guide.components()
    rows = replace(problem.sample, label=_clusters(analysers, problem))
    return misfit(rows, at.coefficients, 1 / at.precision[0])


def _share_factors(problem: Problem, cluster: np.ndarray) -> bool:
    """Whether one set of loadings leaves little covariance in these clusters of the sample."""
    rows, summary = replace(problem.sample, label=cluster), problem.summary
    if summary.kinds is not None:
        rows = summary.kinds.take_amounts(rows)
    amounts = summary.of_amounts
    assert amounts is not None
    rows = replace(rows, x=adjusted(rows, amounts.basis))
    return misfit_when_tied(rows, most_rank(None, summary.n_numeric), amounts) <= _SLIGHT_MISFIT


def _clusters(found: Fit, problem: Problem) -> np.ndarray:
    """(n,) the most probable component of each row of the sample."""
    guide = found.declaration.guide
    data = DataPass(problem.sample, guide.observation)
    return data.each_row(guide.components(), bodies.most_probable)
