"""The autodiff route: any likelihood under any prior, fitted by gradients from the data pass."""

from ppmix._reading.autodiff.atoms import atoms_of
from ppmix._reading.autodiff.factor import Climber
from ppmix._reading.autodiff.route import Programs, Route

__all__ = ["Climber", "Programs", "Route", "atoms_of"]
