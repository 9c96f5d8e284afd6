"""What a file of format 1 holds, in today's records."""

from dataclasses import replace
from typing import Any

import numpy as np

from ppmix._fitted.density import Density
from ppmix.data.columns import Columns
from ppmix.distributions import NoiseBox
from ppmix.families import Elliptical
from ppmix.families.covariances import Covariances
from ppmix.guides import Components


def _density(
    components: Components, columns: Columns, noise: NoiseBox | None, independent_tails: bool
) -> Density:
    """Every density was of Gaussians or Student-t's."""
    d, size = components.mean.shape[1], components.precision.shape[-1]
    family = Elliptical(d, size, noise=noise, independent_tails=independent_tails)
    return Density(family, components, columns)


#: The records whose fields have changed.
RECORDS = {"density": _density}


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    facts, density = content["fit"], content["fit"]["density"]
    # A column was set aside if no row was over 0.002 cluster widths from its combination.
    tolerance = 2e-3 * np.abs(density.columns.loading) @ np.sqrt(facts["data"].spread)
    density = replace(density, columns=replace(density.columns, tolerance=tolerance))
    # Every weight and every copy counted in full, which is the default of `Weighting`.
    declaration = content["declaration"] | {"weighting": {}}
    kept = density.columns.kept
    covariances = Covariances(facts.pop("covariances")[:, None, kept[:, None], kept])
    facts |= {"density": density, "compact_covariances": covariances}
    return {"fit": facts, "declaration": declaration}
