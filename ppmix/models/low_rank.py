"""The prior of a mixture of factor analysers (Ghahramani and Beal 2000)."""

from collections.abc import Callable
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ppmix.data.summary import Summary

#: A hyper-parameter by name, start and constraint: the user's value, a param or the start.
Hyper = Callable[[str, Any, constraints.Constraint], Any]

_MOST_RANK = 64
# The units come from the rows, so a prior that weighed more would count them twice.
_MOST_DOF = 2.0
_LEAST_DOF = 0.01


def most_rank(rank: int | None, d: int) -> int:
    """The number of factors that a component may use."""
    if rank is None:
        return int(np.clip(d // 2, 1, _MOST_RANK))
    if rank >= d:
        raise ValueError(
            f"rank must be below the number of fitted columns, {d}, not {rank}. "
            "Lower it, or leave it out to have it found."
        )
    return rank


def sample_analysers(
    summary: Summary, k: int, rank: int, centre_precision: float, hyper: Hyper, *, is_tied: bool
) -> tuple[Any, Any, Any]:
    """The (K, d) means, the (K, rank, d) loadings and the (d,) precisions tau = 1 / psi.

        tau_j spread_j ~ Gamma(dof / 2, scatter / 2)
        centre_j       ~ Normal(the data's centre, 1 / (centre_precision scatter tau_j))
        mean_kj        ~ Normal(centre_j, 1 / (mean_precision tau_j))
        W_kjr          ~ Normal(0, relevance_kr / tau_j)

    With a common centre, the gap between two means costs what a factor along it does. Without it
    one component would take the place of two. The scatter keeps the centre's prior as wide however
    small psi is, or a component for each row would gain by narrowing it. A factor whose relevance
    is 0 is out of use. Tied loadings are one W for all components, (rank, d).
    """
    d = len(summary.centre)
    dof = hyper("dof", _MOST_DOF / 2, constraints.interval(_LEAST_DOF, _MOST_DOF))
    least_scatter = float(np.min(summary.floor / summary.spread))
    scatter = hyper("scatter", 0.5, constraints.greater_than(least_scatter))
    prior = dist.Gamma(dof / 2, scatter / 2).expand((d,))
    precisions = numpyro.sample("unit_precisions", prior.to_event(1)) / summary.spread
    sd = precisions**-0.5

    about_data = dist.Normal(summary.centre, sd * (centre_precision * scatter) ** -0.5)
    centre = numpyro.sample("centre", about_data.to_event(1))
    beta = hyper("mean_precision", 0.5, constraints.interval(0.0, max(summary.total, 1.0)))
    means = numpyro.sample("means", dist.Normal(centre, sd * beta**-0.5).expand((k, d)).to_event(2))

    shape = (1 if is_tied else k, rank)
    relevance: Any = numpyro.param("relevance", np.ones(shape), constraint=constraints.nonnegative)
    unit = numpyro.sample("unit_loadings", dist.Normal(0.0, sd).expand((*shape, d)).to_event(3))
    loadings = relevance[..., None] ** 0.5 * unit
    return means, loadings[0] if is_tied else loadings, precisions
