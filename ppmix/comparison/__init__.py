"""Rank fits against each other, and search the built-in models."""

from ppmix.comparison.ranking import compare
from ppmix.comparison.selection import select
from ppmix.comparison.table import Comparison, Entry

__all__ = ["Comparison", "Entry", "compare", "select"]
