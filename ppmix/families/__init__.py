"""Families of components: what the data pass, the search and a fit need to know of a likelihood."""

from ppmix.families.autodiff.family import Autodiff
from ppmix.families.base import Family, register
from ppmix.families.elliptical.family import Elliptical
from ppmix.families.low_rank.family import LowRank
from ppmix.families.low_rank.linear import LinearLowRank
from ppmix.families.plain import PlainFamily
from ppmix.families.product.family import Product
from ppmix.families.records import Chunk, Expectations, Totals
from ppmix.families.regression.family import Linear

__all__ = [
    "Autodiff",
    "Chunk",
    "Elliptical",
    "Expectations",
    "Family",
    "Linear",
    "LinearLowRank",
    "LowRank",
    "PlainFamily",
    "Product",
    "Totals",
    "register",
]
