"""Whether two fits score a column's cells alike: by a probability, or by a density."""

from collections.abc import Hashable, Mapping
from itertools import combinations

import numpy as np

from ppmix.data.kinds import Kinds
from ppmix.families.abilities import Ellipsoids
from ppmix.models import Model
from ppmix.result import Fit

_MASS = "probabilities"
_DENSITY = "densities"


def check_measures(fits: Mapping[Hashable, Fit]) -> None:
    """Refuse fits whose scores differ in their units, so that no figure ranks them."""
    by_name = all(fit.columns for fit in fits.values())
    measures = {name: _measures(fit, by_name) for name, fit in fits.items()}
    for (first, ours), (second, theirs) in combinations(measures.items(), 2):
        for column, readings in ours.items():
            others = theirs.get(column, readings)
            if set(readings).isdisjoint(others):
                raise ValueError(
                    f"{first!r} gives column {column!r} {readings[0]} and {second!r} {others[0]}, "
                    "so not even their held-out scores can be compared. Give both the same "
                    "kinds=, or declare a numeric column of whole numbers with resolution=1."
                )


def _measures(fit: Fit, by_name: bool) -> dict[Hashable, list[str]]:
    """What each fitted column's scores can be read as. A user's own components may give either."""
    family = fit.declaration.guide.observation
    if not isinstance(fit.declaration.function, Model) and not isinstance(family, Ellipsoids):
        return {}
    columns = fit.density.columns
    steps = fit.resolution
    measures = {}
    for place, j in enumerate(columns.kept.tolist()):
        readings = [_measure(family.kinds, place)]
        # A density over a cell of width 1 is the probability of that cell.
        if steps is not None and np.isclose(steps[j], 1):
            readings.append(_MASS)
        measures[columns.labels()[j] if by_name else j] = readings
    return measures


def _measure(kinds: Kinds | None, place: int) -> str:
    if kinds is None:
        return _DENSITY
    if place not in kinds.numeric:
        return _MASS
    spikes = kinds.spikes[kinds.numeric == place]
    spikes = spikes[~np.isnan(spikes)].tolist()
    return f"{_DENSITY} with spikes at {spikes}" if spikes else _DENSITY
