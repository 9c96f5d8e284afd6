"""`Fit.k_posterior`: sample where that can be done, and otherwise say why not."""

import warnings
from typing import Any

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._k_posterior.bound import from_bound
from ppmix._k_posterior.declared import Declared
from ppmix._k_posterior.held import held_params
from ppmix._k_posterior.prior import UNIFORM_UP_TO, KPrior, log_weights, sampled_range
from ppmix._k_posterior.record import CannotSampleError, KPosterior
from ppmix._k_posterior.sampling import Effort, sampled
from ppmix._posterior.sampling import fitted_rows
from ppmix._search.driver import Problem
from ppmix._search.progress import share_done
from ppmix._util.arguments import check_choice, check_numbers
from ppmix._util.isolation import one_blas_thread, scoped
from ppmix.data.census import difference, fingerprint
from ppmix.data.rows import Rows
from ppmix.data.summary import SAMPLE_SIZE

MOST_ROWS = 1000
TOL = 0.02
_WORK = 15.0  # roughly seconds
_UNSETTLED = 3  # times `tol`
_NO_MASS = 1e-6
_AT_THE_END = 0.01


def rows_for_k(problem: Problem) -> Rows | None:
    """All the rows, merged and with their effective weights, if they are few enough to sample."""
    is_few = len(problem.rows) <= SAMPLE_SIZE and _is_few(problem.summary.total)
    return problem.sample if is_few else None


def k_posterior(
    fit: Fitted,
    prior: KPrior,
    x: Any,
    extras: dict[str, Any],
    method: str,
    tol: float,
    seed: Any,
    progress: bool | None,
) -> KPosterior:
    check_choice("method", method, ("auto", "sampling", "bound"))
    check_numbers("tol", tol, low=0)
    _check_proper(fit)
    rng = np.random.default_rng(seed)
    if method == "bound":
        return _by_bound(fit, prior, rng, "that was asked for")
    # A smaller tol is allowed the longer run that it needs.
    effort = Effort(tol, _WORK * max(TOL / tol, 1) ** 2)
    try:
        return _by_sampling(fit, prior, _rows(fit, prior, x, extras), effort, rng, progress)
    except CannotSampleError as cause:
        if method == "sampling":
            raise ValueError(f"This fit's p(K | x) cannot be sampled, because {cause}.") from None
        return _by_bound(fit, prior, rng, str(cause))


def _check_proper(fit: Fitted) -> None:
    improper = [factor for factor in fit.declaration.guide.factors if not factor.is_proper]
    if improper:
        names = [site.name for factor in improper for site in factor.sites]
        raise ValueError(
            f"p(K | x) needs the evidence, and an improper prior has none: that of {names} is "
            "improper, or has a factor whose normaliser is unknown. Fit with a proper prior."
        )


def _is_few(total: float) -> bool:
    return total < MOST_ROWS + 0.5


def _rows(fit: Fitted, prior: KPrior, x: Any, extras: dict[str, Any]) -> Rows:
    """The fitted rows, merged, with their effective weights."""
    if prior is None and fit.k_limits is not None and fit.k_limits[0] == fit.k_limits[1]:
        raise CannotSampleError("K was given; pass prior= to weigh other K's")
    if not _is_few(fit.data.total):
        raise CannotSampleError(f"there are more than {MOST_ROWS:,} rows")
    if fit.classes is not None:
        raise CannotSampleError("the model has no prior on which class a further component is of")
    rows = fit.declaration.kept_rows if x is None else fitted_rows(fit, x, **extras)
    # Those that are kept may be a sample, where many rows have small weights.
    if rows is None or difference(fit.census.fingerprint, fingerprint(rows)):
        raise CannotSampleError("the fit does not hold its rows; pass them as x=")
    return rows.take(np.flatnonzero(rows.weights)).merged()


def _by_sampling(
    fit: Fitted,
    prior: KPrior,
    rows: Rows,
    effort: Effort,
    rng: np.random.Generator,
    progress: bool | None,
) -> KPosterior:
    fewest, ceiling = fit.k_limits or (1, None)
    n_rows = round(fit.data.total)
    ks = sampled_range(prior, fit.n_components, n_rows, None if fewest == ceiling else ceiling)
    log_prior = log_weights(prior, ks)
    held = held_params(fit.declaration)
    declared = Declared(fit.declaration, rows, held.params)
    # Draws from a vague prior may overflow. They then take no rows, or are rejected.
    quietly = np.errstate(all="ignore")
    with scoped(), one_blas_thread(), quietly, share_done(progress, "p(K | x)") as on_progress:
        estimate = sampled(declared, log_prior, effort, rng, on_progress)
    note = estimate.note + held.note
    if estimate.error > _UNSETTLED * effort.tol:
        caution = f"The runs disagree on p(K | x): its standard error is {estimate.error:.2f}."
        warnings.warn(caution, RuntimeWarning, stacklevel=4)
        note += f" {caution}"
    if prior is None and len(ks) >= UNIFORM_UP_TO and estimate.chances[-1] > _AT_THE_END:
        note += f" The rows do not rule out K = {ks[-1]}, where the prior ends: pass a prior=."
    last = max(np.flatnonzero(estimate.chances > _NO_MASS)[-1] + 1, max(fit.path))
    chances, errors = (dict(zip(ks[:last], part.tolist())) for part in estimate[:2])
    total = sum(chances.values())
    return KPosterior({k: p / total for k, p in chances.items()}, "sampling", note, errors)


def _by_bound(fit: Fitted, prior: KPrior, rng: np.random.Generator, cause: str) -> KPosterior:
    if fit.log_evidence is None:
        raise ValueError(
            f"p(K | x) is not sampled, because {cause}. So it needs the evidence: use "
            "objective='vb' and a proper prior."
        )
    fewest, ceiling = fit.k_limits or (min(fit.path), max(fit.path))
    chances, spread = from_bound(fit.path, prior, range(fewest, (ceiling or fit.n_rows) + 1), rng)
    note = f"From the bound, not sampled, because {cause}."
    if spread:
        note += f" The search's scores vary by about {spread:.1f} nats from one K to the next."
    if len(chances) == 1 and fewest != ceiling:
        note += " The search tried no other K."
    return KPosterior(chances, "bound", note)
