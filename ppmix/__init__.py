"""Bayesian mixture models written in NumPyro, with the number of components found while fitting."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppmix._util import forks as forks
from ppmix._util.version import __version__ as __version__

if TYPE_CHECKING:
    from ppmix.comparison import Comparison as Comparison
    from ppmix.comparison import compare as compare
    from ppmix.comparison import select as select
    from ppmix.data.files import Files as Files
    from ppmix.distributions import Mixture as Mixture
    from ppmix.fitting import ConvergenceWarning as ConvergenceWarning
    from ppmix.fitting import fit as fit
    from ppmix.image import segment as segment
    from ppmix.objectives import Objective as Objective
    from ppmix.result import Fit as Fit
    from ppmix.result import load as load

# Names load on first use, so that the command's --help does not wait for JAX.
_HOMES = {
    "Comparison": "comparison",
    "ConvergenceWarning": "fitting",
    "Files": "data.files",
    "Fit": "result",
    "Mixture": "distributions",
    "Objective": "objectives",
    "compare": "comparison",
    "fit": "fitting",
    "load": "result",
    "select": "comparison",
    "segment": "image",
}
_SUBMODULES = [
    "datasets",
    "distributions",
    "families",
    "guides",
    "image",
    "models",
    "objectives",
    "plots",
    "sklearn",
]
__all__ = [*_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"ppmix.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"ppmix.{name}")
    raise AttributeError(f"module 'ppmix' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES])
