"""Objectives: what a fit maximises, and how it ranks one K against another."""

from ppmix.objectives.base import Objective, State, Sweep, ascend, bic, soft_assign
from ppmix.objectives.byy import BYY
from ppmix.objectives.map import MAP
from ppmix.objectives.mml import MML
from ppmix.objectives.paper.dirichlet_byy import DirichletBYY
from ppmix.objectives.paper.laplace_vb import LaplaceVB
from ppmix.objectives.paper.minibatch_byy import MinibatchBYY
from ppmix.objectives.paper.predictive_byy import PredictiveBYY
from ppmix.objectives.vb import VB

__all__ = [
    "BYY",
    "MAP",
    "MML",
    "VB",
    "DirichletBYY",
    "LaplaceVB",
    "MinibatchBYY",
    "Objective",
    "PredictiveBYY",
    "State",
    "Sweep",
    "as_objective",
    "ascend",
    "bic",
    "soft_assign",
]

_BY_NAME: dict[str, type[Objective]] = {
    kind().name: kind
    for kind in (VB, BYY, MML, MAP, LaplaceVB, DirichletBYY, PredictiveBYY, MinibatchBYY)
}


def as_objective(objective: str | Objective) -> Objective:
    """The objective that a name stands for."""
    if isinstance(objective, Objective):
        return objective
    if isinstance(objective, str) and objective.lower() in _BY_NAME:
        return _BY_NAME[objective.lower()]()
    error = ValueError if isinstance(objective, str) else TypeError
    raise error(f"objective must be one of {list(_BY_NAME)} or an Objective, not {objective!r}.")
