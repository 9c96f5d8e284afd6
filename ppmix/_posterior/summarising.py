"""What a summary says of the posterior: its intervals, and where they come from."""

from typing import NamedTuple

from ppmix._fitted.record import Fitted
from ppmix._posterior.conjugate import has_known_prior
from ppmix._posterior.drawn_intervals import are_quick, central_intervals, marginals
from ppmix._posterior.intervals import Intervals, intervals, n_parameters
from ppmix._util.arguments import check_level
from ppmix.families.abilities import Ellipsoids
from ppmix.models import Model

_MOST_IN_CLOSED_FORM = 5000  # parameters
_METHODS = {"laplace": "Laplace", "nuts": "NUTS", "linear_response": "linear response"}
_SLOW = "With so many parameters intervals take a while; call fit.intervals()."


class Shown(NamedTuple):
    intervals: Intervals | None
    source: str | None  # of the intervals, unless they are those of the fit's own guide
    notes: list[str]


def summary_intervals(fit: Fitted, level: float) -> Shown:
    """The intervals, if they take no more than seconds."""
    check_level(level)
    guide = fit.declaration.guide
    if has_known_prior(guide):
        if n_parameters(guide, fit.n_components) > _MOST_IN_CLOSED_FORM:
            return Shown(None, None, [_SLOW])
        place = "centred on" if fit.posterior_factors is None else "of the posterior near"
        source = None if fit.objective == "vb" else f"{place} the {fit.objective} estimate"
        # Of built-in Gaussians and Student-t's, a summary lists no site.
        is_plain = isinstance(guide.observation, Ellipsoids)
        is_plain &= isinstance(fit.declaration.function, Model)
        return Shown(intervals(fit, level, of_sites=not is_plain), source, [])
    if not are_quick(fit):
        return Shown(None, None, [_SLOW])
    try:
        found = marginals(fit)
    except ValueError as error:
        return Shown(None, None, [f"There are no intervals. {error}"])
    notes = [] if found.caution is None else [found.caution]
    return Shown(central_intervals(fit, level), f"from {_METHODS[found.method]} draws", notes)
