"""What a summary says of the posterior: its intervals, and a user's own sites."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from ppmix._fitted.record import Fitted
from ppmix._posterior.drawn_intervals import (
    are_quick,
    central_intervals,
    has_closed_form,
    marginals,
)
from ppmix._posterior.intervals import Intervals
from ppmix._util.arguments import check_level
from ppmix._util.text import printable
from ppmix.models import Model

_MOST_IN_CLOSED_FORM = 5000  # parameters
# The most entries of one site that a summary lists.
_MOST_LISTED = 60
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


def site_cells(
    fit: Fitted, ends: Intervals | None
) -> Iterator[tuple[str, float, np.ndarray | None]]:
    """The name, the estimate and any interval of each entry, unless the model is a built-in one."""
    if isinstance(fit.declaration.function, Model):
        return
    known = {} if ends is None else ends.parameters or {}
    for site, values in fit.parameters.items():
        for index in islice(np.ndindex(values.shape), _MOST_LISTED):
            name = printable(site) + (str(list(index)) if index else "")
            yield name, float(values[index]), known[site][index] if site in known else None
