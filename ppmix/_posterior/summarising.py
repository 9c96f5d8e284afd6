"""What a summary says of the posterior: its intervals, and where they come from."""

from typing import NamedTuple

from ppmix._fitted.record import Fitted
from ppmix._posterior.drawn_intervals import (
    are_quick,
    central_intervals,
    has_closed_form,
    marginals,
)
from ppmix._posterior.intervals import Intervals
from ppmix._util.arguments import check_level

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
    if has_closed_form(guide, fit.density.extras):
        if guide.n_parameters(fit.n_components) > _MOST_IN_CLOSED_FORM:
            return Shown(None, None, [_SLOW])
        place = "centred on" if fit.posterior_factors is None else "of the posterior near"
        source = None if fit.objective == "vb" else f"{place} the {fit.objective} estimate"
        return Shown(central_intervals(fit, level), source, [])
    if not are_quick(fit):
        return Shown(None, None, [_SLOW])
    try:
        found = marginals(fit)
    except ValueError as error:
        return Shown(None, None, [f"There are no intervals. {error}"])
    notes = [] if found.caution is None else [found.caution]
    return Shown(central_intervals(fit, level), f"from {_METHODS[found.method]} draws", notes)
