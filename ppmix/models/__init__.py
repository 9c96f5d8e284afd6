"""The built-in models. Each is a NumPyro function `model(x, n_components)`."""

from ppmix.models.base import Model
from ppmix.models.conjugate import DNW, StudentT, dnw, student_t
from ppmix.models.improper import Improper, dirichlet, flat, jeffreys

__all__ = [
    "DNW",
    "Improper",
    "Model",
    "StudentT",
    "dirichlet",
    "dnw",
    "flat",
    "jeffreys",
    "student_t",
]
