"""How a factor's hyper-parameters follow a `numpyro.param`, found by moving the param."""

from dataclasses import replace

import jax
import numpy as np
from numpyro.distributions import biject_to, constraints

from ppmix._reading.supports import base_constraint
from ppmix._reading.tracing import Param, made_up
from ppmix._util.isolation import scoped
from ppmix.guides import Factor
from ppmix.guides.abilities import Learns
from ppmix.guides.factor import Learned
from ppmix.guides.trace import agree, changed, param_value


def nudge(param: Param, rng: np.random.Generator) -> np.ndarray:
    """A change of a param in every entry, on its own scale, that keeps it valid."""
    start, constraint = param
    base = base_constraint(constraint)
    if base is constraints.positive_definite:
        scale = np.sqrt(start.diagonal(axis1=-2, axis2=-1))
        return made_up(base, start.shape, rng, 0.2) * scale[..., None] * scale[..., None, :]
    if base.event_dim:
        with scoped():
            transform = biject_to(constraint)
            free = transform.inv(jax.numpy.asarray(start))
            return np.asarray(transform(free + rng.uniform(0.1, 0.5, free.shape))) - start
    room = np.minimum(getattr(base, "upper_bound", np.inf) - start, np.where(start, abs(start), 1))
    return rng.uniform(0.1, 0.5, start.shape) * np.where(room > 0, room, -0.1 * abs(start))


def learning(
    factor: Factor, moved: list[Factor], site: str, param: Param, moves: list[np.ndarray]
) -> Factor | None:
    """The factor set to learn a param, or None if it cannot.

    `moved` holds the factor as the model gives it after each of the `moves` of the param.
    """
    bounds = _bounds(param.constraint)
    if bounds is None or not isinstance(factor, Learns):
        return None
    start = param.value
    how = Learned(site, start.shape, 1.0, np.zeros(()), *bounds)
    before = factor.hyper_parameters()
    names = {name for other in moved for name in changed(other.hyper_parameters(), before)}
    if len(names) > 1 and (start == 1).all():
        found = [factor.follow(how, start + move, other) for move, other in zip(moves, moved)]
        return found[0] if all(found) else None
    if len(names) != 1 or (name := names.pop()) in factor.learned:
        return None
    value, *after = (np.asarray(getattr(f, name), dtype=float) for f in (factor, *moved))
    linear = _linear(how, start, value, moves, after)
    if linear is None or not factor.claim(name, linear):
        return None
    return replace(factor, learned=factor.learned | {name: linear})


def _bounds(constraint: constraints.Constraint) -> tuple[float, float] | None:
    """The range of a param's entries or eigenvalues, if all have the same one."""
    base = base_constraint(constraint)
    if base is constraints.positive_definite:
        return 0.0, np.inf
    low = getattr(base, "lower_bound", -np.inf)
    high = getattr(base, "upper_bound", np.inf)
    if np.ndim(low) or np.ndim(high) or not (base is constraints.real or np.isfinite(low)):
        return None
    return float(low), float(high)


def _linear(
    how: Learned,
    start: np.ndarray,
    value: np.ndarray,
    moves: list[np.ndarray],
    after: list[np.ndarray],
) -> Learned | None:
    """`how` for a hyper-parameter that is slope * param + intercept, with a slope above 0.

    It is `value` where the param is `start`, and `after` where that has made its `moves`.
    """
    as_diagonal = value.ndim == 4 and value.size == start.size**2
    if value.size != start.size and not as_diagonal:
        return None
    if any(other.shape != value.shape for other in after):
        return None

    def embed(param: np.ndarray) -> np.ndarray:
        return (np.diag(param.ravel()) if as_diagonal else param).reshape(value.shape)

    rises = param_value(after[0] - value, start.shape) / moves[0]
    slope = float(f"{rises.flat[0]:.8g}")
    predicted = (value + slope * embed(move) for move in moves)
    if not (slope > 0 and all(agree(*pair, 1e-7) for pair in zip(after, predicted))):
        return None
    intercept = value - slope * embed(start)
    intercept = np.where(abs(intercept) < 1e-12 * abs(value), 0, intercept)
    # A scatter's bounds are those of what it has above its intercept.
    shift = intercept.item() if value.size == 1 and value.ndim < 4 else 0
    low, high = slope * how.low + shift, slope * how.high + shift
    return how._replace(slope=slope, intercept=intercept, low=low, high=high)
