"""From the engine's outcome to a `Fit`."""

from collections.abc import Hashable

import numpy as np

from ppmix._fitted.declaration import Declaration
from ppmix._k_posterior import rows_for_k
from ppmix._posterior.drawn_intervals import rows_for_intervals
from ppmix._posterior.settling import settle
from ppmix._posterior.typical import profile_of
from ppmix._search.driver import Driver, Outcome
from ppmix.data.census import take_census
from ppmix.data.columns import Columns
from ppmix.data.rows import Rows
from ppmix.data.weighting import Weighed
from ppmix.report import notes_on, notes_on_units
from ppmix.result import Fit


def result_of(
    outcome: Outcome,
    driver: Driver,
    columns: Columns,
    classes: list[Hashable],
    given: Rows,
    weighed: Weighed,
    missing: bool,
    max_components: int | None,
    k_limits: tuple[int, int | None],
) -> Fit:
    (state, history, converged), problem = outcome.ascent, driver.problem
    if missing and columns.aside.size:
        given = given.with_columns(columns).without_empty()
    declaration = Declaration(
        outcome.reading.model,
        outcome.reading.x,
        state.guide,
        columns,
        len(given),
        given.weight,
        given.label,
        missing,
        weighed.weighting,
        problem.summary.extras,
        kept_rows=rows_for_intervals(state.guide, problem.rows) or rows_for_k(problem),
    )
    if converged:
        reason = f"converged: three sweeps gained less than {outcome.tol:.3g} nats"
    elif outcome.path[state.n_components] < driver.rival.near:
        reason = "was left unfinished, far behind another model's evidence"
    elif driver.tol:
        reason = f"did not converge in max_iter={driver.max_iter} sweeps; raise max_iter or tol"
    else:
        reason = f"ran max_iter={driver.max_iter} sweeps, as tol=0 asks"
    return Fit.build(
        declaration,
        settle(outcome, driver),
        classes=classes,
        objective=driver.objective.name,
        elbo=driver.objective.elbo(state),
        log_evidence=driver.objective.log_evidence(state, problem.n_classes),
        history=np.array(history),
        path=outcome.path,
        k_limits=(int(k_limits[0]), k_limits[1] and int(k_limits[1])),
        converged=converged,
        stop_reason=reason,
        notes=(
            *columns.notes(),
            *notes_on_units(problem, columns),
            *notes_on(state, problem, max_components),
            *weighed.notes,
            *driver.objective.notes(state),
        ),
        data=problem.summary,
        census=take_census(problem.rows, problem.sample),
        profile=profile_of(state.guide, problem.sample),
    )
