"""Weights for each group, over the components of any built-in model."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from ppmix.distributions import GroupDirichlet, Grouped
from ppmix.families.records import Array

_LEAST_CONCENTRATION = 0.1


def by_group(
    declare: Callable[[], Any], group_rows: np.ndarray, groups: Array = None
) -> dist.Distribution:
    """A hierarchical Dirichlet (Teh and others 2006) on the weights of a mixture.

        base_weights    ~ the model's own prior on its weights
        group_weights_g ~ Dirichlet(group_concentration_g x base_weights)
        weights         = sum_g (the share of the rows in g) group_weights_g

    Args:
        declare: samples the model's parameters, and returns the distribution of one row.
        group_rows: (G,) the fitted rows in each group.
        groups: (n,) the group of each row, or -1. Without them, every row has the pooled `weights`.
    """
    with _AsBase():
        mixture = copy(declare())
    total = group_rows.sum()
    # Beyond all the rows, a higher concentration makes the groups no more alike.
    bounds = constraints.interval(_LEAST_CONCENTRATION, total + 100)
    concentration = numpyro.param(
        "group_concentration", np.ones(len(group_rows)), constraint=bounds
    )
    prior = GroupDirichlet(mixture.weights, concentration, group_rows / total)
    group_weights = numpyro.sample("group_weights", prior.to_event(1))
    mixture.weights = numpyro.deterministic("weights", prior.pooled(group_weights))
    return mixture if groups is None else Grouped(mixture, group_weights, groups)


class _AsBase(Messenger):
    """Renames the site of a model's weights."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic") and msg["name"] == "weights":
            msg["name"] = "base_weights"
