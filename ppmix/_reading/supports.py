"""A prior's hard limits, where NumPyro's `support` does not show them."""

from itertools import pairwise
from typing import Any

import jax
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import ComposeTransform, Transform

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


def base_constraint(support: Any) -> Any:
    """The constraint on one entry, vector or matrix, without `independent` around it."""
    while isinstance(support, type(constraints.independent(constraints.real, 1))):
        support = support.base_constraint
    return support


class Image(constraints.Constraint):
    """The values that a chain of bijections makes of those in `base`."""

    def __init__(self, base: constraints.Constraint, transforms: list[Transform]) -> None:
        self.base = base
        self.transforms = transforms

    @property
    def event_dim(self) -> int:
        return biject_to(self).codomain.event_dim

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.base, self.transforms), (("base", "transforms"), {})


@biject_to.register(Image)
def _biject_to_image(image: Image) -> Transform:
    return ComposeTransform([biject_to(image.base), *image.transforms])


def support_of(site: dict[str, Any]) -> constraints.Constraint:
    """Where a param may lie, or a latent's prior has mass."""
    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real)
    return support(site["fn"])


def support(prior: Any) -> constraints.Constraint:
    """Where a prior has mass. For exp(Uniform(a, b)), NumPyro reports every positive number."""
    inner = prior
    while isinstance(inner, _WRAPPERS):
        inner = inner.base_dist
    if type(inner).support is not dist.TransformedDistribution.support:
        return prior.support
    base = support(inner.base_dist)
    transforms = _flattened(inner.transforms)
    joints = [(base, transforms[0].domain)]
    joints += [(before.codomain, after.domain) for before, after in pairwise(transforms)]
    if all(_fills(given, domain) for given, domain in joints):
        return prior.support
    image = Image(base, transforms)
    return constraints.independent(image, prior.event_dim - image.event_dim)


def _flattened(transforms: list[Transform]) -> list[Transform]:
    return [
        part
        for one in transforms
        for part in (_flattened(one.parts) if isinstance(one, ComposeTransform) else [one])
    ]


def _fills(given: constraints.Constraint, domain: constraints.Constraint) -> bool:
    """Whether a transform is given its whole domain. One with bounds was stated by the user."""
    domain = base_constraint(domain)
    return base_constraint(given) is domain or bool(jax.tree.leaves(domain))
