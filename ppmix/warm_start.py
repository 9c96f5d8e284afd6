"""What a user may pass as `init`: a fit, a cluster for each row, or means."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ppmix._search.driver import Init, Problem
from ppmix._search.starts import Start, Starts
from ppmix._sweep import bodies
from ppmix.data.columns import Columns
from ppmix.data.covariates import Design
from ppmix.data.labels import as_classes, recoded
from ppmix.data.levels import decoded
from ppmix.data.rows import Rows
from ppmix.families.abilities import Differentiates, Ellipsoids
from ppmix.result import Fit


def as_init(
    init: Any,
    problem: Problem,
    columns: Columns,
    classes: list[Hashable],
    unlabelled: Hashable,
    fixed_k: int | None,
    most: int | None,
) -> Init:
    """Check a start, and return the function that makes it."""
    if isinstance(init, str) or (not isinstance(init, Fit) and np.ndim(init) not in (1, 2)):
        raise TypeError(
            f"init must be a Fit, a cluster for each row or (K, d) means, not {init!r:.60}."
        )
    if isinstance(init, Fit):
        k, start = init.n_components, _from_fit(init, problem, columns, classes)
    elif np.ndim(init) == 1 and (len(init) == len(problem.rows) or len(columns) > 1):
        k, start = _from_clusters(init, problem, classes, unlabelled)
    else:
        means = _as_means(init, columns)
        k, start = len(means), lambda starts: starts.at_means(means[:, columns.kept])
    if fixed_k is not None and k != fixed_k:
        raise ValueError(f"init has {k} components, but n_components is {fixed_k}.")
    if most is not None and k > most:
        raise ValueError(f"init has {k} components, more than max_components={most}.")
    if k < len(classes):
        raise ValueError(f"init has {k} components, fewer than the {len(classes)} classes.")
    return start


def _as_means(init: Any, columns: Columns) -> np.ndarray:
    """(K, d). As in `fit.means`, the text columns may be left out; they are NaN then."""
    given = np.arange(len(columns))
    read = columns
    if columns.levels and np.shape(init)[1:] == columns.measured.shape:
        given = columns.measured
        read = Columns.all(columns.names and tuple(columns.names[j] for j in given), len(given))
    try:
        values = np.asarray(read.read(init).values, dtype=float)
    except (ValueError, TypeError) as error:
        raise ValueError(f"init must hold means, (K, {len(columns.measured)}). {error}") from None
    if not np.isfinite(values).all():
        raise ValueError("The means in init must be finite.")
    means = np.full((len(values), len(columns)), np.nan)
    means[:, given] = values
    return means


def _from_fit(fit: Fit, problem: Problem, columns: Columns, classes: list[Hashable]) -> Init:
    theirs = fit.columns
    if len(fit.density.columns) != len(columns) or (
        theirs and columns.names and set(theirs) != set(columns.names)
    ):
        raise ValueError(
            f"init was fitted to the columns {list(theirs or range(len(fit.density.columns)))}, "
            f"but x has {list(columns.labels())}."
        )
    position = np.arange(len(columns))
    if theirs and columns.names:
        position = np.array([theirs.index(name) for name in columns.names])
    place = position[columns.kept]
    order = list(range(fit.n_components))
    if fit.classes is not None and all(name in fit.classes for name in classes):
        first = [fit.classes.index(name) for name in classes]
        order = first + [j for j in order if j not in first]
    owner = None
    if classes and fit.classes is not None and all(name in fit.classes for name in classes):
        their_classes = np.asarray(fit.component_classes)[order]
        owner = recoded(their_classes, fit.classes, classes)
    # The earlier fit may have set aside a column that now varies.
    floor = problem.summary.floor

    def start(starts: Starts) -> Start:
        if isinstance(fit.density.family, Differentiates):
            # The sample's extras include those that a model closes over.
            x = columns.widen(starts.sample.x)[:, np.argsort(position)]
            rows = Rows(x, extras=starts.sample.extras).with_columns(fit.density.columns)
            cluster = fit.density.each_row(rows, bodies.probabilities)[:, order].argmax(1)
            return starts.from_clusters(cluster, len(order), owner)
        if not isinstance(starts.family, Ellipsoids) or fit.density.columns.levels:
            # Components that differ only in shape would be lost by starting from their means.
            x = decoded(columns.widen(starts.sample.x), columns.levels)[:, np.argsort(position)]
            extras = _extras_for(fit, starts.sample, position, problem.summary.extras.design)
            cluster = fit.density.predict_proba(x, **extras)[:, order].argmax(1)
            return starts.from_clusters(cluster, len(order), owner)
        assert fit.means is not None and fit.variances is not None
        if starts.family.block_size == 1:
            covariances = (fit.variances[order][:, place] + floor)[..., None, None]
        else:
            assert fit.covariances is not None
            covariances = (fit.covariances[order][:, place][:, :, place] + np.diag(floor))[:, None]
        return starts.like(fit.weights[order], fit.means[order][:, place], covariances, owner)

    return start


def _extras_for(
    fit: Fit, rows: Rows, position: np.ndarray, design: Design | None
) -> dict[str, Any]:
    """The rows' covariates and errors, if the fit had those, as it would take them from a user."""
    used = rows.extras.keys() & {*fit.density.extras.names} - {"groups"}
    extras: dict[str, Any] = {name: rows.extras[name] for name in used}
    if design is not None and "covariates" in extras:
        cells = design.decoded(extras["covariates"])
        theirs = getattr(fit.density.extras.design, "names", None)
        is_named = design.names and theirs and set(theirs) <= set(design.names)
        extras["covariates"] = dict(zip(design.names or (), cells.T)) if is_named else cells
    if "errors" in extras:
        order = np.argsort(position)
        errors = extras["errors"][:, order]
        extras["errors"] = errors if errors.ndim == 2 else errors[..., order]
    return extras


def _from_clusters(
    init: Any, problem: Problem, classes: list[Hashable], unlabelled: Hashable
) -> tuple[int, Init]:
    rows = problem.rows
    names, label = as_classes(init, len(rows), unlabelled, "init")
    if not names:
        raise ValueError("init gives no row a cluster.")
    if set(classes) <= set(names):
        order = classes + [name for name in names if name not in classes]
        label = recoded(label, names, order)
    return len(names), lambda starts: starts.from_partition(rows, label, len(names))
