"""The choice of posterior, and the check that rows are the fitted ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.alignment import aligned
from ppmix._posterior.conjugate import Conjugate, is_conjugate
from ppmix._posterior.draws import Draws
from ppmix._posterior.joint import Joint
from ppmix._posterior.response import corrected_draws
from ppmix._posterior.scatter import freeing
from ppmix._util.arguments import check_choice, check_count
from ppmix._util.isolation import scoped
from ppmix.data.census import difference, fingerprint
from ppmix.data.rows import Rows
from ppmix.data.weighting import weigh
from ppmix.families.abilities import Ellipsoids, required

POSTERIORS = ("corrected", "linear_response", "laplace", "mean_field", "nuts")
# The most entries in the drawn covariances. Several copies are held: about 4 GB.
_MOST_DRAWN = 10**8

_joints: WeakKeyDictionary[Fitted, dict[bool, Joint]] = WeakKeyDictionary()


def fitted_rows(fit: Fitted, x: object) -> Rows:
    """x with the fitted weights and labels, if it holds the fitted rows."""
    required(fit.density.family, Ellipsoids, "Drawing from the posterior")
    declaration = fit.declaration
    rows = fit.density.rows(x)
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
        problem = "the values differ"
    else:
        problem = f"x has {len(rows):,} rows, not {fit.n_rows:,}"
    order = "" if weight is None and label is None else ", in the order of their weights or labels"
    raise ValueError(
        f"These are not the fitted rows: {problem}. Pass the x that was given to fit{order}. "
        "To judge new rows, use fit.score_samples(x) or ppmix.compare(fits, held_out=x)."
    )


def method(fit: Fitted, posterior: str) -> str:
    """The method that a `posterior` argument stands for."""
    check_choice("posterior", posterior, POSTERIORS)
    guide = fit.declaration.guide
    if posterior == "corrected":
        return "linear_response" if is_conjugate(guide) else "laplace"
    if posterior == "linear_response" and not is_conjugate(guide):
        raise ValueError("Linear response needs a conjugate prior; use posterior='laplace'.")
    if posterior == "mean_field" and guide.is_point:
        raise ValueError(
            "This fit holds parameters as points, so its guide has no spread to draw from. "
            "Leave posterior= at its default, or fit with objective='vb' and a proper prior."
        )
    return posterior


def independent_draws(
    fit: Fitted, rows: Rows, how: str, n: int, rng: np.random.Generator, hold_scatter: bool = False
) -> Draws:
    """Draws by any method but NUTS, with any dither. `hold_scatter` leaves the prior as it is."""
    check_draws(fit, n)
    guide = fit.posterior.guide
    counts = fit.posterior.counts
    if how == "linear_response":
        return corrected_draws(fit, rows, hold_scatter, n, rng)
    if how == "mean_field" and is_conjugate(guide):
        q = Conjugate.of(guide, counts, fit.data.total)
        free = freeing(fit)
        draws = q.draws(q.sample(n, rng))
        if free is None or hold_scatter:
            return draws
        return draws._replace(log_ratio=draws.log_ratio + free.log_factor(np, draws.precisions))
    with _joint(fit, hold_scatter) as joint:
        return joint.laplace(rows, n, rng) if how == "laplace" else joint.from_guide(n, rng)


def nuts_draws(
    fit: Fitted, rows: Rows, n: int, chains: int, rng: np.random.Generator
) -> tuple[Draws, dict[str, np.ndarray]]:
    check_draws(fit, n, chains, dense=True)
    with _joint(fit) as joint:
        draws, stats = joint.nuts(rows, n, chains, rng)
    return aligned(draws, fit), stats


def prior_draws(fit: Fitted, n: int, rng: np.random.Generator) -> Draws:
    with _joint(fit, hold_scatter=True) as joint:
        return joint.from_prior(n, rng)


def most_draws(fit: Fitted, dense: bool = False) -> int:
    """How many fit in memory, with their covariances as blocks or as whole matrices."""
    return _MOST_DRAWN // (fit.covariances if dense else fit.density.components.precision).size


def check_draws(fit: Fitted, n: int, chains: int = 1, dense: bool = False) -> None:
    check_count("draws", n)
    check_count("chains", chains)
    if n * chains > (most := most_draws(fit, dense)):
        raise ValueError(
            f"{n * chains:,} draws of {fit.covariances.shape} covariances would not fit in memory. "
            f"Use draws={most // chains} or fewer, or fit.intervals()."
        )


@contextmanager
def _joint(fit: Fitted, hold_scatter: bool = False) -> Iterator[Joint]:
    free = None if hold_scatter else freeing(fit)
    known = _joints.setdefault(fit, {})
    with scoped():
        declaration = replace(fit.declaration, guide=fit.posterior.guide)
        yield known.setdefault(free is None, Joint(declaration, free))
