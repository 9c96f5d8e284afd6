"""The limits on K that memory, the rows and the user set."""

from typing import Any

from ppmix import models
from ppmix._reading.tracing import ModelFn
from ppmix._search.driver import Problem
from ppmix._search.trials import Bounds
from ppmix._util.arguments import check_count

#: The most entries in the K covariance matrices. A sweep holds about ten copies: 4 GB.
MOST_STATE = 50_000_000


def keeps_matrices(model: ModelFn) -> bool:
    """Only reading a model of the user's shows whether it has them."""
    covariance = getattr(model, "covariance", None)
    return covariance in ("full", "tied") or isinstance(model, models.Improper)


def memory_limit(d: int, k: Any, has_matrices: bool) -> int:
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


def bounds_on_k(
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
