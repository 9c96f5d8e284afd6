"""A likelihood as the `MixtureSameFamily` that it equals, which a fast family may know."""

from collections.abc import Callable
from functools import partial
from inspect import signature

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ppmix._reading.spelling.likelihood import Arrays, Part, RowLikelihood
from ppmix.families.records import Array

#: Arguments that leave the density as it is, given the others.
_REDUNDANT = {"validate_args", "is_sparse"}
_REDUNDANT_BESIDE_TRIL = {"covariance_matrix", "precision_matrix"}


def same_family(likelihood: RowLikelihood) -> Callable[[Arrays], dist.Distribution] | None:
    """The mixture as a function of the sites' values, if all rows and components are of a kind."""
    parts = likelihood.outline
    first = parts[0].distribution
    kind = type(first)
    names = _argument_names(first)
    if likelihood.needs or names is None or any(type(p.distribution) is not kind for p in parts):
        return None
    event_shape = likelihood.source.rows["x"].shape[1:]
    columns = [column for site in likelihood.source.form.observed for column in site.columns]
    is_one_event = first.event_shape == (len(columns),) and columns == sorted(columns)
    if first.event_shape and not is_one_event:
        return None
    k = likelihood.source.form.n_components

    def of_sites(parts: list[Part]) -> dict[str, Array]:
        return {name: jnp.concatenate([_argument(p, name) for p in parts], 1) for name in names}

    @jax.jit
    def arguments(values: Arrays) -> tuple[Arrays, Arrays]:
        found = likelihood.each(of_sites, values, {})
        if is_one_event:
            found = {name: array[:, 0] for name, array in found.items()}
        else:
            found = {name: array[:, np.argsort(columns)] for name, array in found.items()}
            found = {n: a.reshape(k, *event_shape, *a.shape[2:]) for n, a in found.items()}
        return likelihood.mixing(values, {}), found

    return partial(_mixture, kind, arguments, 0 if is_one_event else len(event_shape))


def _mixture(
    kind: type, arguments: Callable[[Arrays], tuple[Arrays, Arrays]], n_axes: int, values: Arrays
) -> dist.Distribution:
    # On NumPy values, the distributions compile nothing more.
    mixing, components = jax.tree.map(
        lambda array: array if isinstance(array, jax.core.Tracer) else np.asarray(array),
        arguments(values),
    )
    return dist.MixtureSameFamily(dist.Categorical(**mixing), kind(**components).to_event(n_axes))


def _argument_names(distribution: dist.Distribution) -> list[str] | None:
    """Those that make it again, if it keeps them all and `MixtureSameFamily` takes its kind."""
    kind = type(distribution)
    names = set(signature(kind.__init__).parameters) - {"self"} - _REDUNDANT
    names -= _REDUNDANT_BESIDE_TRIL if "scale_tril" in names else set()
    if not isinstance(kind.support, constraints.ParameterFreeConstraint):
        return None
    for name in names:
        constraint = kind.arg_constraints.get(name, constraints.dependent)
        if constraints.is_dependent(constraint) or vars(distribution).get(name) is None:
            return None
    return sorted(names)


def _argument(part: Part, name: str) -> Array:
    """(width, events, ...) the argument of each of the site's events."""
    distribution = part.distribution
    value = jnp.asarray(getattr(distribution, name))
    own_shape = value.shape[value.ndim - distribution.arg_constraints[name].event_dim :]
    batch_shape = part.full_shape[: len(part.full_shape) - distribution.event_dim]
    return jnp.broadcast_to(value, batch_shape + own_shape).reshape(part.width, -1, *own_shape)
