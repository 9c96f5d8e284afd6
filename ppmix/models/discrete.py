"""The priors of a component's levels and counts. Both centre on the whole table's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ppmix.data.summary import Summary
from ppmix.families.records import Array

#: A hyper-parameter by name, start and constraint: a param, or the start itself.
Hyper = Callable[[str, np.ndarray, constraints.Constraint], Array]

_LEAST_ROWS = 0.1
_LEAST_SHAPE = 0.05
_FIRST_SHAPE = 1.1  # above 1, so that a point estimate of a rate is above 0


def sample_probabilities(summary: Summary, k: int, hyper: Hyper) -> Array:
    """(K, F) probabilities of the levels; None if there are no categories.

        probabilities_kc ~ Dirichlet(1 + level_rows_c x the shares of category c's levels)

    The categories of L levels share the site `probabilities_L`. The shares come from the rows, so
    `level_rows` is at most N.
    """
    assert summary.kinds is not None
    categories = summary.kinds.categories
    if categories is None:
        return None
    sizes = categories.sizes
    bounds = constraints.interval(_LEAST_ROWS, max(summary.total, 2.0 * sizes.max()))
    level_rows = hyper("level_rows", sizes.astype(float), bounds)
    concentration = 1 + level_rows[np.arange(len(sizes)).repeat(sizes)] * categories.share
    size_of_level = sizes.repeat(sizes)
    drawn: list[Any] = []
    for size in np.unique(sizes).tolist():
        own = concentration[size_of_level == size].reshape(-1, size)
        prior = dist.Dirichlet(own).expand((k, len(own))).to_event(2)
        drawn.append(numpyro.sample(f"probabilities_{size}", prior))
    xp = drawn[0].__array_namespace__()
    return xp.concatenate([site.reshape(k, -1) for site in drawn], axis=1)


def sample_rates(summary: Summary, k: int, hyper: Hyper) -> Array:
    """(K, c) Poisson rates; None if there are no counts.

    rates_kj ~ Gamma(rate_shape_j, rate_shape_j / the mean of column j)
    """
    assert summary.kinds is not None
    counts = summary.kinds.counts
    if not counts.size:
        return None
    # A column of zeros has a mean too.
    mean = summary.centre[counts] + 0.5 / summary.total
    bounds = constraints.interval(_LEAST_SHAPE, max(summary.total, 10.0) * max(mean.max(), 1))
    shape = hyper("rate_shape", np.full(len(counts), _FIRST_SHAPE), bounds)
    prior = dist.Gamma(shape, shape / mean).expand((k, len(counts)))
    return numpyro.sample("rates", prior.to_event(2))
