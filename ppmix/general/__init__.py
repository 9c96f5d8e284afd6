"""The general route: any prior, fitted to the statistics by automatic differentiation."""

from ppmix.general.division import with_general
from ppmix.general.factor import General

__all__ = ["General", "with_general"]
