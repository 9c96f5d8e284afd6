"""From a model to its readings, and the way through the engine that suits those."""

from dataclasses import replace

import numpy as np

from ppmix import models
from ppmix._reading.reading import Reading
from ppmix._reading.spelling import OwnModel
from ppmix._reading.stand_in import on_stand_in
from ppmix._reading.tracing import ModelFn
from ppmix._search.driver import Driver, Init, Outcome, Problem
from ppmix.data.extras import Extras
from ppmix.data.rows import Rows
from ppmix.data.table import Table
from ppmix.families.abilities import Differentiates, Ellipsoids


def own_model(
    function: ModelFn, table: Table, rows: Rows, extras: Extras, n_components: int | None
) -> OwnModel:
    k = n_components or 2
    if rows.streamed and not rows.extras:
        model = on_stand_in(function, rows, table.is_vector, k)
    else:
        # A prior may be computed from x or its extras, so the model sees all of them.
        x = np.asarray(table.values)
        model = OwnModel(
            function, x[:, 0] if table.is_vector else x, extras.as_given(rows.extras), k
        )
    model.check_k(n_components or model.written_k or k)
    return model


def readings_of(
    model: ModelFn, problem: Problem, fixed_k: int | None, moves: bool
) -> list[Reading]:
    if isinstance(model, OwnModel):
        return [Reading(model, model.x, fixed_k, problem.sample)]
    assert isinstance(model, models.Model)
    stub = problem.summary.centre[None]
    # Only a search chooses between forms.
    forms = model.candidates(problem.summary)[: None if moves else 1]
    return [Reading(form, stub, fixed_k, problem.sample) for form in forms]


def run(driver: Driver, readings: list[Reading], init: Init | None) -> Outcome:
    try:
        if readings[0].one_fits_all:
            return driver.fit(readings, init)
        if isinstance(readings[0].any_guide.observation, Differentiates):
            if driver.bounds.fewest == driver.bounds.most:
                # Each K has programs of its own, and the model may run at no other.
                driver = replace(
                    driver, bounds=driver.bounds._replace(most_tried=driver.bounds.most)
                )
            return driver.fit(readings[:1], init)
        if not isinstance(readings[0].any_guide.observation, Ellipsoids):
            # A prior that was written for one K may run at no other.
            moves = driver.moves and driver.bounds.fewest < driver.bounds.most
            return replace(driver, moves=moves).fit(readings, init)
        return driver.fit_by_proxy(readings, _proxy(readings[0], driver.problem), init)
    except np.linalg.LinAlgError as error:
        raise ValueError(
            f"The fit broke down ({error}). A covariance has probably collapsed on repeated or "
            "collinear rows: give the prior's scale a floor on the scale of the clusters."
        ) from error


def _proxy(reading: Reading, problem: Problem) -> list[Reading]:
    """A built-in model like this one, which is quick to search with."""
    guide = reading.any_guide
    seen = guide.elliptical
    family = models.student_t if any("tails" in f.roles for f in guide.factors) else models.dnw
    covariance = seen.structure.name if seen.structure.has_matrices else "diag"
    proxy = family(covariance=covariance, noise=seen.noise is not None)
    return [
        Reading(form, problem.summary.centre[None]) for form in proxy.candidates(problem.summary)
    ]
