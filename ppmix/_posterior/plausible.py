"""Mixtures at draws of the parameters, for results that must carry the fit's own uncertainty."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np

from ppmix._fitted.density import Density
from ppmix._fitted.record import Fitted
from ppmix._posterior.conjugate import has_known_prior
from ppmix._posterior.intervals import MOST_PARAMETERS, linear_response, n_parameters
from ppmix._posterior.skew import skewed
from ppmix._util import blocks
from ppmix.distributions.dither import narrowed
from ppmix.families.records import Array
from ppmix.guides.weights import expected_weights


def plausible(fit: Fitted, n: int, rng: np.random.Generator) -> Iterator[Density]:
    """n of them, by linear response. Where that is not to be had, each is the predictive."""
    guide = fit.posterior.guide
    if not has_known_prior(guide) or n_parameters(guide, fit.n_components) > MOST_PARAMETERS:
        yield from repeat(fit.density, n)
        return
    q, widen = linear_response(fit)
    for _ in range(n):
        point = q.point(skewed(q, widen, widen(q.sample(1, rng, of_groups=False)))[0])
        yield _density(fit, {name: values[0] for name, values in point.fields.items()})


def _density(fit: Fitted, fields: dict[str, Array]) -> Density:
    """At one point, as the values were recorded. Each group keeps its ratios to the weights."""
    fitted = fit.density
    if "precision" in fields:
        maps = fit.posterior.of_amounts.undithering(fields["precision"])
        precision = narrowed(fields["precision"], maps)
        fields |= {"precision": precision, "log_det": blocks.log_det(precision).sum(1)}
    weight = np.maximum(fields["weight"], 1e-300)
    fields |= expected_weights(weight, np.log(weight), noise=fitted.noise is not None)
    family = fit.posterior.guide.observation
    family, at = family.predictive(family.components(**fields), fit.posterior.cell)
    if fitted.group_weights is not None:
        offset = fitted.components.group_offset
        at = at._replace(group_offset=offset - np.log(weight @ np.exp(offset)))
    return replace(fitted, family=family, components=at)
