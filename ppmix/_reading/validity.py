"""Check the arguments of a model's distributions on NumPy, where NumPyro's checks would compile.

A distribution with an invalid argument often has a finite log density all the same, of some
other model.
"""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import LowerCholeskyAffine

from ppmix._reading.supports import base_constraint, support
from ppmix._reading.tracing import FormError, Run, is_likelihood, parts_of
from ppmix.distributions import Mixture, MultivariateNormal, Wishart

_WISHARTS = (Wishart, dist.WishartCholesky, dist.InverseWishartCholesky)
_STRUCTURED = (constraints.lower_cholesky, constraints.positive_definite, constraints.simplex)
# In units of a correlation. A computed inverse is symmetric only up to rounding.
_ASYMMETRY = 1e-4

Argument = tuple[str, np.ndarray, constraints.Constraint]


def check_arguments(run: Run, fitted: bool) -> None:
    """Refuse an argument that breaks its constraint, and name its site.

    Made-up values may lie where a prior has next to no mass, as a negative sd does under
    Normal(1, 0.1). So the ranges of the likelihood's arguments are checked only once `fitted`.
    """
    for name, site in run.messages.items():
        if site["type"] != "sample":
            continue
        for part in parts_of(site["fn"]):
            for argument, value, constraint in _arguments(part):
                wanted = _broken_form(value, constraint)
                if fitted or not is_likelihood(site):
                    wanted = wanted or _broken_range(value, constraint)
                if wanted:
                    raise ValueError(f"The {argument} at site {name!r} must be {wanted}.")
            if not is_likelihood(site) and _hides_limits(part):
                raise ValueError(
                    f"The prior at site {name!r} has hard limits that are not those of its "
                    "support. Give it one range, as Uniform and TruncatedNormal have."
                )


def structured_arguments(distribution: dist.Distribution) -> Iterator[tuple[str, Any, Any]]:
    """The matrices and probabilities in a distribution, which may be traced, for `check_form`."""
    for part in parts_of(distribution):
        for name, constraint in part.arg_constraints.items():
            is_structured = any(constraint is kind for kind in _STRUCTURED)
            if is_structured and vars(part).get(name) is not None:
                yield name, vars(part)[name], constraint


def check_form(site: str, argument: str, value: np.ndarray, constraint: Any) -> None:
    """Refuse what is wrong at any values of the latents."""
    wanted = _broken_form(value, constraint)
    if constraint is constraints.simplex and (abs(value.sum(-1) - 1) > 1e-5).any():
        wanted = "probabilities that sum to 1"
    if wanted:
        raise FormError(f"The {argument} at site {site!r} must be {wanted}.")


def _arguments(part: dist.Distribution) -> Iterator[Argument]:
    """Those that were given or already computed, except any that may be any real number."""
    wanted = dict(part.arg_constraints)
    if isinstance(part, _WISHARTS):
        wanted["concentration"] = constraints.greater_than(part.event_shape[-1] - 1)
    if isinstance(part, Wishart | MultivariateNormal):
        wanted |= dict.fromkeys(("rate_matrix", "precision_matrix"), constraints.positive_definite)
    if isinstance(part, Mixture):
        wanted |= dict.fromkeys(("precisions", "df", "rate"), constraints.positive)
        if np.ndim(part.precisions) == 3:
            wanted["precisions"] = constraints.positive_definite
    for name, constraint in wanted.items():
        value = vars(part).get(name)
        constraint = base_constraint(constraint)
        is_free = constraint is constraints.real or constraints.is_dependent(constraint)
        if value is not None and not is_free:
            yield name, np.asarray(value, dtype=float), constraint
    for transform in getattr(part, "transforms", ()):
        if isinstance(transform, LowerCholeskyAffine):
            yield "scale_tril", np.asarray(transform.scale_tril), constraints.lower_cholesky


def _broken_form(value: np.ndarray, constraint: constraints.Constraint) -> str | None:
    """What a matrix should be, if its entries are not where they belong."""
    if constraint is constraints.lower_cholesky and np.triu(value, 1).any():
        return "lower triangular, as from jnp.linalg.cholesky; jax.scipy's gives the upper factor"
    if constraint is constraints.positive_definite:
        root = np.sqrt(np.abs(value.diagonal(axis1=-2, axis2=-1)))
        if (np.abs(value - value.mT) > _ASYMMETRY * root[..., :, None] * root[..., None, :]).any():
            return "symmetric"
    return None


def _broken_range(value: np.ndarray, constraint: Any) -> str | None:
    """What the value should be, if it is not."""
    if constraint is constraints.positive_definite:
        # NumPyro's test by eigenvalues fails on columns of very different units.
        try:
            np.linalg.cholesky(value)
        except np.linalg.LinAlgError:
            return "positive definite"
        return None
    if np.all(constraint(value)):
        return None
    if constraint is constraints.positive:
        return "positive"
    if constraint is constraints.lower_cholesky:
        return "positive on its diagonal"
    if type(constraint) is constraints.greater_than:
        return f"above {constraint.lower_bound}"
    return f"within {constraint}"


def _hides_limits(part: dist.Distribution) -> bool:
    """Whether it folds or mixes ranges, whose densities NumPyro then continues past their ends."""
    if isinstance(part, dist.FoldedDistribution):
        return base_constraint(support(part.base_dist)) is not constraints.real
    if isinstance(part, dist.MixtureSameFamily):
        limits = support(part.component_distribution)
        differ = any(np.ptp(np.asarray(bound)) > 0 for bound in jax.tree.leaves(limits))
        return differ or not _same(limits, part.component_distribution.support)
    if isinstance(part, dist.MixtureGeneral):
        # Given a support of its own, it holds each component to the one that it reports.
        masks = part._support is not None
        return not all(
            _same(support(one), one.support if masks else part.support)
            for one in part.component_distributions
        )
    return False


def _same(one: constraints.Constraint, other: constraints.Constraint) -> bool:
    return bool(base_constraint(one).eq(base_constraint(other)))
