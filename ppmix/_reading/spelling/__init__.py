"""Every usual way to write a mixture in NumPyro, as one canonical model."""

from ppmix._reading.spelling.own_model import HiddenLikelihood, OwnModel
from ppmix._reading.spelling.row_mixture import RowMixture

__all__ = ["HiddenLikelihood", "OwnModel", "RowMixture"]
