"""The example family, registered only for as long as a test asks."""

import runpy
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ppmix import families, guides
from ppmix.families.base import FAMILIES
from ppmix.guides.factor import FACTORS

PATH = Path(__file__).parents[1] / "guides" / "poisson.py"


@contextmanager
def restored_registries():
    known_families, known_factors = FAMILIES.copy(), FACTORS.copy()
    try:
        yield
    finally:
        FAMILIES[:] = known_families
        FACTORS[:] = known_factors


@cache
def example():
    """The names that the file defines."""
    with restored_registries():
        return runpy.run_path(str(PATH))


@contextmanager
def registered():
    with restored_registries():
        families.register(example()["Poisson"])
        guides.register(example()["GammaRates"])
        yield
