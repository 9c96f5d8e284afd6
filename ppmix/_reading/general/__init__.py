"""The general route: any prior, fitted to the statistics by automatic differentiation."""

from ppmix._reading.general.division import with_general
from ppmix._reading.general.factor import General

__all__ = ["General", "with_general"]
