"""Which values a likelihood gives a probability, as it does a censored reading, not a density."""

import numpy as np

from ppmix._reading.autodiff.joint import fitted_to
from ppmix._reading.autodiff.route import Route
from ppmix._reading.tracing import ModelFn, run_model
from ppmix.data.rows import Rows
from ppmix.data.summary import SAMPLE_SIZE
from ppmix.data.weighting import Atoms
from ppmix.families.abilities import Differentiates
from ppmix.families.autodiff.records import Assignment

_MOST_TRIED = 8
_COPIES = 1e4  # enough to outweigh a prior


def atoms_of(model: ModelFn, x: np.ndarray, k: int, rows: Rows) -> Atoms | None:
    """Those of a model that takes the autodiff route; None for any other."""
    run = run_model(model, x, k, probe=0)
    if not isinstance(run.observation, Differentiates):
        return None
    if run.observation.is_discrete:
        return Atoms(is_grid=True, are_among=lambda piles: np.ones(len(piles), bool))

    def are_among(piles: Rows) -> np.ndarray:
        """A component that is fitted to one value takes a density there far above 1."""
        sample = rows.sample(SAMPLE_SIZE, np.random.default_rng(0)).merged()
        space = Route(model, x, run, sample, "").space(k)
        found = []
        for j in range(min(len(piles), _MOST_TRIED)):
            row = Rows(piles.x[[j]], extras=piles.extras_of(np.array([j])))
            with np.errstate(all="ignore"):
                top = fitted_to(space, Assignment(row, np.eye(k, 1)), _COPIES, False).point
            found.append(space.program.log_joint(top[space.place], row.x, row.extras).max() <= 0)
        return np.r_[found, np.full(len(piles) - len(found), all(found))].astype(bool)

    return Atoms(is_grid=False, are_among=are_among)
