"""`ppmix.fit`: check what the user gave, run the engine, and report."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppmix import models
from ppmix._fitted.declaration import Declaration
from ppmix._k_posterior import rows_for_k
from ppmix._posterior.drawn_intervals import rows_for_intervals
from ppmix._posterior.settling import settle
from ppmix._posterior.typical import profile_of
from ppmix._reading.autodiff import atoms_of
from ppmix._reading.reading import Reading
from ppmix._reading.spelling import OwnModel
from ppmix._reading.stand_in import on_stand_in
from ppmix._reading.tracing import ModelFn
from ppmix._search.driver import Driver, Init, Outcome, Problem
from ppmix._search.progress import reporting
from ppmix._search.rival import Rival
from ppmix._search.settings import SETTINGS
from ppmix._search.trials import Bounds
from ppmix._util.arguments import check_choice, check_count, check_numbers
from ppmix._util.isolation import one_blas_thread
from ppmix.data.census import take_census
from ppmix.data.columns import Columns
from ppmix.data.describing import Rules, describe, nominal_columns
from ppmix.data.extras import Extras
from ppmix.data.frames import check_index
from ppmix.data.labels import Unstated, as_classes
from ppmix.data.pooling import pooled, pooled_extras
from ppmix.data.processes import is_global
from ppmix.data.rows import Mirror, Rows
from ppmix.data.set_up import read_for_set_up
from ppmix.data.table import Table, as_table, as_weights, column_name
from ppmix.data.weighting import WEIGHTINGS, Weighed, weigh
from ppmix.families.abilities import Differentiates, Ellipsoids, required
from ppmix.objectives import VB, Objective, as_objective
from ppmix.report import notes_on
from ppmix.result import Fit
from ppmix.structures import Contest, best_structure, by_proxy, is_wide, suits_proxy
from ppmix.warm_start import as_init

#: The most entries in the K covariance matrices. A sweep holds about ten copies: 4 GB.
MOST_STATE = 50_000_000


class ConvergenceWarning(UserWarning):
    """A fit ran out of sweeps."""


def fit(
    x: Any,
    model: ModelFn | None = None,
    objective: str | Objective = "vb",
    *,
    n_components: int | None = None,
    max_components: int | None = None,
    covariates: Any = None,
    errors: Any = None,
    groups: Any = None,
    labels: Any = None,
    unlabelled: Hashable = Unstated,
    sample_weight: Any = None,
    weighting: str | None = None,
    init: Any = None,
    seed: Any = 0,
    max_iter: int = 2000,
    tol: float | None = None,
    search: str = "moves",
    progress: bool | None = None,
    distributed: bool = False,
) -> Fit:
    """Fit a mixture model, and find its number of components K.

    Args:
        x: (N, d) or (N,): an array, list, DataFrame or JAX array. NaN marks a missing cell. For
            rows that do not fit in memory: a memmap, Parquet or .npy files, or batches that can be
            read again (an iterable, or a function that returns an iterator).
        model: one of `ppmix.models`, or a NumPyro function `model(x, n_components)`. The default
            is `ppmix.models.dnw()`. Where the columns are many for the rows, "vb" chooses its
            `covariance` by the evidence.
        objective: "vb", "byy", "mml", "map", or an `Objective`.
        n_components: fixes K. A component that gets no rows is kept, and reported.
        max_components: a ceiling on K. There is none by default.
        covariates: (N,) or (N, p). A built-in model becomes a mixture of regressions on them.
        errors: known measurement errors: standard deviations shaped like x, or (N, d, d)
            covariances. The components describe the values before the error.
        groups: each row's sample or batch. Groups share the components, and have their own weights.
        labels: each row's class, or None or NaN where it is unknown. Each class has one
            component or more, and unlabelled rows may form new clusters.
        unlabelled: a further value, such as -1, that marks a row without a class in `labels` or
            `init`. None says that there is none. Left out, -1 beside 0 is refused as ambiguous.
        sample_weight: a count or a sampling weight for each row.
        weighting: "counts" counts every weight and every copy of a row in full. "sampling" scales
            the weights to Kish's effective size. By default whole numbers are counts, as far as
            rounding explains that rows repeat, and other weights are sampling weights.
        init: a `Fit`, a cluster for each row, or (K, d) means to start from.
        seed: of the starts.
        max_iter: the most sweeps at the final K.
        tol: stop when three sweeps gain less than this many nats. 0 runs exactly `max_iter` plain
            sweeps, and with a fixed K skips the search for a good start. By default it is 0.001,
            or up to 0.02 for each parameter where over 25 components are slow to settle.
        search: "moves" descends through K and tries splits, merges and births. "prune" starts
            from `max_components` (or 25) and only drops the components that starve.
        progress: None shows it for a slow fit, on a terminal or in a notebook.
        distributed: x, `labels` and `sample_weight` are this process's share of the rows. Every
            process of `jax.distributed` makes the same call, and gets the same fit.
    """
    contest, model = (model, None) if isinstance(model, Contest) else (None, model)
    _check_model(model)
    objective = as_objective(objective)
    check_count("max_iter", max_iter)
    may_slide = tol is None and search != "prune"  # spare components starve only by sliding
    tol = SETTINGS.tol if tol is None else tol
    check_numbers("tol", tol, low=0, inclusive=True)
    if np.ndim(tol):
        raise ValueError(f"tol must be one number, not {tol!r}.")
    check_choice("search", search, ("moves", "prune"))
    check_choice("weighting", weighting, WEIGHTINGS)
    given = {"covariates": covariates, "errors": errors, "groups": groups}
    if distributed or is_global(x):
        table, labels, sample_weight, init, seed = pooled(x, labels, sample_weight, init, seed)
        extras, of_rows = pooled_extras(x, table, given)
    else:
        table = as_table(x)
        check_index({"x": x, "labels": labels, "sample_weight": sample_weight, "init": init})
        extras, of_rows = Extras.fitted(x, table, given)
    rows, classes = _rows(table, sample_weight, labels, unlabelled)
    mirror = Mirror(rows.x, x) if isinstance(x, jax.Array) else None
    rows = replace(rows, extras=of_rows, mirror=mirror)
    if groups is not None and not objective.takes_groups:
        raise ValueError(
            f"objective={objective.name!r} cannot fit groups=: it holds the weights as one point, "
            "and those of groups are integrated out. Use 'vb', 'map' or 'byy'."
        )
    if model is not None and getattr(model, "kinds", None) is None:
        _memory_limit(
            max(rows.n_columns - len(table.levels), 1), n_components or 2, _has_matrices(model)
        )
    rows = read_for_set_up(rows, table.names)
    missing = rows.refuse_extremes(table.names)
    if model is not None and not isinstance(model, models.Model):
        model = _own_model(model, table, rows, extras, n_components)
        rows = replace(rows, extras={**rows.extras, **model.own})
        n_components = model.written_k or n_components
    k_limits = (n_components or max(len(classes), 1), n_components or max_components)

    def fitted(model: ModelFn, init: Any = init, rival: Rival = Rival()) -> Fit:  # noqa: B008
        """One model's fit to the problem below."""
        d = max(rows.n_columns - len(problem.summary.centre) + problem.summary.n_numeric, 1)
        most_tried = _memory_limit(d, n_components or 2, _has_matrices(model))
        bounds = _bounds(problem, n_components, max_components, most_tried)
        fixed = bounds.fewest == bounds.most
        moves = search == "moves" and not (fixed and (tol == 0 or init is not None))
        most = None if moves else max_components
        start = None
        if init is not None:
            start = as_init(init, problem, columns, classes, unlabelled, n_components, most)
        readings = _readings(model, problem, n_components, moves)
        family = readings[0].any_guide.observation
        family.check_rows(problem.rows, missing)
        if table.levels and not isinstance(model, models.Model) and isinstance(family, Ellipsoids):
            raise ValueError(
                f"{column_name(table.names, min(table.levels))} holds text or categories, which "
                "your model's Gaussian or Student-t components cannot describe. Leave it out, "
                "convert it to numbers, or use ppmix.models.dnw()."
            )
        for ability in objective.needs:
            required(family, ability, f"objective={objective.name!r}")
        if family.block_size > 1:
            most_tried = _memory_limit(d, bounds.fewest, has_matrices=True)
            bounds = _bounds(problem, n_components, max_components, most_tried)
        if search == "prune" and max_components is None:
            bounds = bounds._replace(most=max(min(bounds.most, SETTINGS.first_k), bounds.fewest))
        rng = np.random.default_rng(seed)
        escapes = search == "moves" and tol > 0
        driver = Driver(
            problem, objective, bounds, tol, max_iter, moves, rng, on_step, escapes, may_slide
        )
        driver = replace(driver, rival=rival) if tol else driver
        outcome = _run(driver, readings, start)
        result = _result(
            outcome, driver, columns, classes, rows, weighed, missing, max_components, k_limits
        )
        if n_components is not None or result.n_components < most_tried:
            return result
        note = f"K is at {most_tried}, the most that fit in memory; more components may fit better."
        return replace(result, notes=(*result.notes, note))

    with one_blas_thread(), reporting(progress) as on_step:
        rows = rows.without_empty() if missing else rows
        usual = models.dnw() if model is None else model
        rules = _rules(usual, objective)
        weighed = weigh(rows, weighting, nominal_columns(table, rules))
        if isinstance(model, OwnModel) and weighed.weighting.changes_weights:
            # Copies are discounted where Gaussians could not give them, but this likelihood may.
            atoms = atoms_of(model, model.x, n_components or 2, rows)
            weighed = weighed if atoms is None else weigh(rows, weighting, atoms=atoms)
        problem, columns = _problem(weighed.rows, table, rules, len(classes), missing, extras)
        is_vb, from_nothing = isinstance(objective, VB), search == "moves" and tol and init is None
        if contest is not None:
            result = contest.run(fitted, problem.summary)
        elif model is None and is_vb and is_wide(problem.summary):
            result = best_structure(fitted, problem.summary)
        elif is_vb and from_nothing and suits_proxy(usual, problem):
            result = by_proxy(fitted, usual, problem, may_choose=model is None)
        else:
            result = fitted(usual)

    if tol and not result.converged:
        warnings.warn(f"The fit {result.stop_reason}.", ConvergenceWarning, stacklevel=2)
    return result


def _check_model(model: Any) -> None:
    if any(model is getattr(models, name) for name in models.__all__):
        raise TypeError(f"Call the model's factory: model=ppmix.models.{model.__name__}().")
    if model is not None and not callable(model):
        raise TypeError(
            "model must be one of ppmix.models, such as ppmix.models.dnw(), or a NumPyro function "
            f"model(x, n_components), not {model!r}."
        )


def _has_matrices(model: ModelFn) -> bool:
    """Only reading a model of the user's shows whether it has them."""
    covariance = getattr(model, "covariance", None)
    return covariance in ("full", "tied") or isinstance(model, models.Improper)


def _rows(
    table: Table, sample_weight: Any, labels: Any, unlabelled: Hashable
) -> tuple[Rows, list[Hashable]]:
    rows = Rows(table.values, as_weights(sample_weight, len(table.values)))
    if labels is None:
        return rows, []
    classes, label = as_classes(labels, len(rows), unlabelled)
    return replace(rows, label=label if classes else None), classes


def _memory_limit(d: int, k: Any, has_matrices: bool) -> int:
    """The largest K whose state fits, which must be at least `k`."""
    check_count("n_components", k)
    if not has_matrices:
        return max(MOST_STATE // d, k)
    if k * d * d > MOST_STATE:
        raise ValueError(
            f"{k} covariance matrices of {d} x {d} would not fit in memory: the limit is "
            f"K x d x d <= {MOST_STATE:,}. Use ppmix.models.dnw(covariance='factor') or 'diag', "
            "reduce the columns, for example by PCA, or lower K."
        )
    return MOST_STATE // (d * d)


def _rules(model: ModelFn, objective: Objective) -> Rules | None:
    """None for a model of the user's, which is given the cells as they are."""
    if not isinstance(model, models.Model):
        return None
    return model.rules._replace(by_values=False) if Ellipsoids in objective.needs else model.rules


def _problem(
    rows: Rows,
    table: Table,
    rules: Rules | None,
    n_classes: int,
    missing: bool,
    extras: Extras,
) -> tuple[Problem, Columns]:
    rows, sample, summary, columns, parts = describe(rows, table, rules, missing)
    return Problem(rows, sample, summary._replace(extras=extras), n_classes, parts), columns


def _bounds(
    problem: Problem, n_components: int | None, max_components: int | None, limit: int
) -> Bounds:
    rows, n_classes = problem.rows, problem.n_classes
    for name, k in (("n_components", n_components), ("max_components", max_components)):
        if k is not None:
            check_count(name, k)
            if k < n_classes:
                raise ValueError(f"The labels hold {n_classes} classes, more than {name}={k}.")
    if n_classes > limit:
        raise ValueError(f"The labels hold {n_classes} classes, but only {limit} fit in memory.")
    distinct = len(problem.sample)
    if n_components is None:
        limit = max(min(limit, distinct), n_classes)
        return Bounds(max(n_classes, 1), min(max_components or limit, limit), limit)
    if max_components is not None and n_components > max_components:
        raise ValueError(f"n_components={n_components} is above max_components={max_components}.")
    if n_components > distinct and n_components > (distinct := rows.count_distinct(n_components)):
        raise ValueError(
            f"n_components={n_components} is above the {distinct} distinct rows of x. Lower it, "
            "or leave it out to have K found."
        )
    k = int(n_components)
    return Bounds(k, k, max(min(limit, distinct), k))


def _own_model(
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


def _readings(model: ModelFn, problem: Problem, fixed_k: int | None, moves: bool) -> list[Reading]:
    if isinstance(model, OwnModel):
        return [Reading(model, model.x, fixed_k, problem.sample)]
    assert isinstance(model, models.Model)
    stub = problem.summary.centre[None]
    # Only a search chooses between forms.
    forms = model.candidates(problem.summary)[: None if moves else 1]
    return [Reading(form, stub, fixed_k, problem.sample) for form in forms]


def _run(driver: Driver, readings: list[Reading], init: Init | None) -> Outcome:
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


def _result(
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
            *notes_on(state, problem, max_components),
            *weighed.notes,
            *driver.objective.notes(state),
        ),
        data=problem.summary,
        census=take_census(problem.rows, problem.sample),
        profile=profile_of(state.guide, problem.sample),
    )
