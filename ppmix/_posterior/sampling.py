"""Draws by a named method, and the check that rows are the fitted ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.alignment import aligned
from ppmix._posterior.compiled import Compiled
from ppmix._posterior.conjugate import Conjugate, is_conjugate
from ppmix._posterior.draws import AnyDraws, Draws, Sampler, SiteDraws, is_elliptical, joined
from ppmix._posterior.joint import Joint, Tuning, normal
from ppmix._posterior.response import corrected_sampler
from ppmix._posterior.scatter import freeing
from ppmix._util.arguments import check_choice, check_count
from ppmix._util.isolation import scoped
from ppmix.data.census import difference, fingerprint
from ppmix.data.rows import Rows
from ppmix.data.weighting import weigh

POSTERIORS = ("corrected", "linear_response", "laplace", "mean_field", "nuts")
# The most entries in the drawn covariances. Several copies are held: about 4 GB.
_MOST_DRAWN = 10**8
# The entries that are drawn at once. Their making holds about a dozen copies.
_BATCH_ENTRIES = 2 * 10**6

_models: WeakKeyDictionary[Fitted, dict[bool, Compiled]] = WeakKeyDictionary()
_normals: WeakKeyDictionary[Compiled, dict[bool, tuple[np.ndarray, np.ndarray]]] = (
    WeakKeyDictionary()
)


def fitted_rows(fit: Fitted, x: object, **extras: object) -> Rows:
    """x with the fitted weights and labels, if it holds the fitted rows."""
    declaration = fit.declaration
    if lacking := [name for name in fit.density.extras.names if extras.get(name) is None]:
        raise ValueError(f"The fitted rows had {lacking[0]}: pass them too, as {lacking[0]}=.")
    rows = fit.density.rows(x, **extras)
    weight = declaration.given_weight
    label = declaration.label
    if len(rows) == fit.n_rows:
        # Rows with no value and copies were given less weight, and are found again in any order.
        for given in (declaration.weight, None):
            found = replace(rows, weight=given, label=label)
            found = found.without_empty() if declaration.missing else found
            if given is None and declaration.weighting.changes_weights:
                found = weigh(found, None).rows
            if not difference(fit.census.fingerprint, fingerprint(found)):
                return found
        problem = " or ".join(["the values", *fit.density.extras.names]) + " differ"
    else:
        problem = f"x has {len(rows):,} rows, not {fit.n_rows:,}"
    order = "" if weight is None and label is None else ", in the order of their weights or labels"
    raise ValueError(
        f"These are not the fitted rows: {problem}. Pass the x that was given to fit{order}. "
        "To judge new rows, use fit.score_samples(x) or ppmix.compare(fits, held_out=x)."
    )


def method(fit: Fitted, posterior: str) -> str:
    """The method that a `posterior` argument names. For "corrected", the first one tried."""
    check_choice("posterior", posterior, POSTERIORS)
    if posterior == "corrected":
        return "linear_response" if _has_response(fit) else "laplace"
    if posterior == "linear_response" and not _has_response(fit):
        raise ValueError(
            "Linear response needs built-in components under a conjugate prior; "
            "use posterior='laplace'."
        )
    if posterior == "mean_field" and fit.declaration.guide.is_point:
        raise ValueError(
            "This fit holds parameters as points, so its guide has no spread to draw from. "
            "Leave posterior= at its default, or fit with objective='vb' and a proper prior."
        )
    return posterior


def _has_response(fit: Fitted) -> bool:
    return is_conjugate(fit.declaration.guide)


def independent_draws(
    fit: Fitted, rows: Rows, how: str, n: int, rng: np.random.Generator, hold_scatter: bool = False
) -> AnyDraws:
    """Draws by any method but NUTS, with any dither. `hold_scatter` leaves the prior as it is."""
    check_draws(fit, n)
    return joined(list(batches(fit, rows, how, n, rng, hold_scatter)))


def batches(
    fit: Fitted, rows: Rows, how: str, n: int, rng: np.random.Generator, hold_scatter: bool = False
) -> Iterator[AnyDraws]:
    """`independent_draws`, a few at a time, so that memory does not grow with n."""
    sample: Sampler
    if how == "linear_response":
        sample = corrected_sampler(fit, rows, hold_scatter)
    elif how == "mean_field" and _has_response(fit) and is_elliptical(fit):
        sample = partial(_from_charts, fit, hold_scatter)
    else:
        sample = partial(_from_model, fit, rows, how, hold_scatter)
    size = max(most_draws(fit) * _BATCH_ENTRIES // _MOST_DRAWN, 1)
    for start in range(0, n, size):
        yield sample(min(size, n - start), rng)


def _from_charts(fit: Fitted, hold_scatter: bool, n: int, rng: np.random.Generator) -> AnyDraws:
    q = Conjugate.of(fit.posterior.guide, fit.posterior.counts, fit.data.total)
    free = freeing(fit)
    draws = cast(Draws, q.draws(q.point(q.sample(n, rng))))
    if free is None or hold_scatter:
        return draws
    return draws._replace(log_ratio=draws.log_ratio + free.log_factor(np, draws.precisions))


def _from_model(
    fit: Fitted, rows: Rows, how: str, hold_scatter: bool, n: int, rng: np.random.Generator
) -> AnyDraws:
    with compiled(fit, hold_scatter) as model:
        if how == "laplace":
            return _in_own_form(fit, model, _joint(fit, model, rows).laplace(n, rng))
        return _in_own_form(fit, model, model.from_guide(n, rng))


def nuts_draws(
    fit: Fitted,
    rows: Rows,
    n: int,
    chains: int,
    rng: np.random.Generator,
    tuning: Tuning | None = None,
) -> tuple[AnyDraws, dict[str, np.ndarray]]:
    check_draws(fit, n, chains, dense=True)
    with compiled(fit) as model:
        draws, stats = _joint(fit, model, rows).nuts(rows, n, chains, rng, tuning or Tuning())
        return _in_own_form(fit, model, aligned(draws, fit, model, rows)), stats


def prior_draws(fit: Fitted, n: int, rng: np.random.Generator) -> AnyDraws:
    with compiled(fit, hold_scatter=True) as model:
        return _in_own_form(fit, model, model.from_prior(n, rng))


def most_draws(fit: Fitted, dense: bool = False) -> int:
    """How many fit in memory, with their covariances as blocks or as whole matrices."""
    if is_elliptical(fit) and not dense:
        return _MOST_DRAWN // fit.density.components.precision.size
    in_covariances = fit.n_components * len(fit.density.columns) ** 2 if dense else 0
    return _MOST_DRAWN // max(in_covariances, n_entries(fit))


def n_entries(fit: Fitted) -> int:
    """The size of all the latent sites together."""
    return max(sum(np.size(values) for values in fit.declaration.guide.values().values()), 1)


def check_draws(fit: Fitted, n: int, chains: int = 1, dense: bool = False) -> None:
    check_count("draws", n)
    check_count("chains", chains)
    if n * chains > (most := most_draws(fit, dense)):
        raise ValueError(
            f"{n * chains:,} draws of {fit.n_components} components in "
            f"{len(fit.density.columns)} columns would not fit in memory. "
            f"Use draws={most // chains} or fewer, or fit.intervals()."
        )


def is_whole(fit: Fitted, rows: Rows) -> bool:
    """Whether these are the fitted rows, and not a sample that stands for them."""
    return not difference(fit.census.fingerprint, fingerprint(rows))


@contextmanager
def compiled(fit: Fitted, hold_scatter: bool = False) -> Iterator[Compiled]:
    """The fit's model. Unless `hold_scatter`, its prior integrates over a learned scatter."""
    free = None if hold_scatter else freeing(fit)
    known = _models.setdefault(fit, {})
    if (free is None) not in known:
        known[free is None] = Compiled(replace(fit.declaration, guide=fit.posterior.guide), free)
    with scoped():
        yield known[free is None]


def _joint(fit: Fitted, model: Compiled, rows: Rows) -> Joint:
    known = _normals.setdefault(model, {})
    if (whole := is_whole(fit, rows)) not in known:
        known[whole] = normal(model, rows, whole)
    return Joint(model, *known[whole])


def _in_own_form(fit: Fitted, model: Compiled, draws: SiteDraws) -> AnyDraws:
    """As `Draws`, if that can hold them."""
    if not is_elliptical(fit):
        return draws
    found = model.ellipsoids(draws.sites)
    return Draws(found["weights"], found["means"], found["precisions"], found.get("df"), *draws)
