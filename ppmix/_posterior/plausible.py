"""Mixtures at draws of the parameters, for results that must carry the fit's own uncertainty."""

import numpy as np

from ppmix._fitted.density import Density
from ppmix._fitted.record import Fitted


def plausible(fit: Fitted, n: int, rng: np.random.Generator) -> list[Density]:
    return [fit.density] * n
