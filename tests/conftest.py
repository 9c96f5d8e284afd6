import importlib
import io
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants
from matplotlib.figure import Figure

# Compiling is most of the suite's time. `XLA_FLAGS=""` tests the optimised programs.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws numbers that it finds in whichever modules are loaded, so the examples
# would depend on the order of the tests.
providers._get_local_constants = Constants


def pytest_configure(config):
    # ArviZ 0.23 writes a file on the day's first import, and workers that race to it fail.
    if config.getoption("numprocesses", None):
        importlib.import_module("arviz")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def ax():
    """Axes whose figure must still render after the test."""
    figure = Figure()
    yield figure.add_subplot()
    figure.savefig(io.BytesIO(), format="png", dpi=30)
