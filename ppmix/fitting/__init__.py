"""`ppmix.fit`: check what the user gave, run the engine, and report."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppmix import models
from ppmix._reading.autodiff import atoms_of
from ppmix._reading.spelling import OwnModel
from ppmix._reading.tracing import ModelFn
from ppmix._search.driver import Driver, Problem
from ppmix._search.progress import reporting
from ppmix._search.rival import Rival
from ppmix._search.settings import SETTINGS
from ppmix._util.arguments import check_choice, check_count, check_numbers
from ppmix._util.isolation import one_blas_thread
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
from ppmix.data.weighting import WEIGHTINGS, weigh
from ppmix.families.abilities import Ellipsoids, required
from ppmix.fitting.building import result_of
from ppmix.fitting.limits import bounds_on_k, keeps_matrices, memory_limit
from ppmix.fitting.routes import own_model, readings_of, run
from ppmix.objectives import VB, Objective, as_objective
from ppmix.result import Fit
from ppmix.structures import Contest, best_structure, by_proxy, is_wide, suits_proxy, unmerged
from ppmix.warm_start import as_init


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
        memory_limit(
            max(rows.n_columns - len(table.levels), 1), n_components or 2, keeps_matrices(model)
        )
    rows = read_for_set_up(rows, table.names)
    missing = rows.refuse_extremes(table.names)
    if model is not None and not isinstance(model, models.Model):
        model = own_model(model, table, rows, extras, n_components)
        rows = replace(rows, extras={**rows.extras, **model.own})
        n_components = model.written_k or n_components
    k_limits = (n_components or max(len(classes), 1), n_components or max_components)

    def fitted(model: ModelFn, init: Any = init, rival: Rival = Rival()) -> Fit:  # noqa: B008
        """One model's fit to the problem below."""
        d = max(rows.n_columns - len(problem.summary.centre) + problem.summary.n_numeric, 1)
        most_tried = memory_limit(d, n_components or 2, keeps_matrices(model))
        bounds = bounds_on_k(problem, n_components, max_components, most_tried)
        fixed = bounds.fewest == bounds.most
        moves = search == "moves" and not (fixed and (tol == 0 or init is not None))
        most = None if moves else max_components
        start = None
        if init is not None:
            start = as_init(init, problem, columns, classes, unlabelled, n_components, most)
        readings = readings_of(model, problem, n_components, moves)
        family = readings[0].any_guide.observation
        family.check_rows(problem.rows, missing)
        if table.levels and not isinstance(model, models.Model) and isinstance(family, Ellipsoids):
            raise ValueError(
                f"{column_name(table.names, min(table.levels))} holds text or categories, which "
                "your model's Gaussian or Student-t components cannot describe. Leave it out, "
                "convert it to numbers, or use ppmix.models.dnw()."
            )
        for ability in objective.needs:
            for part in (family, family.of_amounts or family):  # a product asks its numeric part
                required(part, ability, f"objective={objective.name!r}")
        if family.block_size > 1:
            most_tried = memory_limit(d, bounds.fewest, has_matrices=True)
            bounds = bounds_on_k(problem, n_components, max_components, most_tried)
        if search == "prune" and max_components is None:
            bounds = bounds._replace(most=max(min(bounds.most, SETTINGS.first_k), bounds.fewest))
        rng = np.random.default_rng(seed)
        escapes = search == "moves" and tol > 0
        driver = Driver(
            problem, objective, bounds, tol, max_iter, moves, rng, on_step, escapes, may_slide
        )
        driver = replace(driver, rival=rival) if tol else driver
        outcome = run(driver, readings, start)
        result = result_of(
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
        is_vb, is_searched = isinstance(objective, VB), search == "moves" and tol
        if contest is not None:
            result = contest.run(fitted, problem.summary)
        elif model is None and is_vb and is_wide(problem.summary):
            result = best_structure(fitted, problem.summary)
        elif is_vb and is_searched and init is None and suits_proxy(usual, problem):
            result = by_proxy(fitted, usual, problem, may_choose=model is None)
        else:
            result = fitted(usual)
        if contest is None and model is None and is_vb and is_searched and n_components is None:
            result = unmerged(fitted, result, problem)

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


def _rows(
    table: Table, sample_weight: Any, labels: Any, unlabelled: Hashable
) -> tuple[Rows, list[Hashable]]:
    rows = Rows(table.values, as_weights(sample_weight, len(table.values)))
    if labels is None:
        return rows, []
    classes, label = as_classes(labels, len(rows), unlabelled)
    return replace(rows, label=label if classes else None), classes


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
