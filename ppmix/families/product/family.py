"""The family of rows whose cells are of several kinds."""

from dataclasses import dataclass

from ppmix.families.base import register
from ppmix.families.product.fitting import ProductFitting
from ppmix.families.product.predictive import ProductPredictive


@register
@dataclass(frozen=True, eq=False)
class Product(ProductFitting, ProductPredictive):
    """Within a component the amounts, each category and each count are independent.

    Any family describes the amounts, with its own factors. Its `terms` are `Parts`, and its
    statistics are `PartSums`.
    """
