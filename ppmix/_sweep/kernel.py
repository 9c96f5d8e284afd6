"""What the data pass does to one chunk. The same code runs on NumPy and, compiled, on JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln, digamma, gammaln, zeta

from ppmix.distributions import NoiseBox
from ppmix.families.elliptical.geometry import Cells, Centred, Geometry, Measured
from ppmix.guides import Components
from ppmix.objectives.base import Assign, soft_assign

# Finite, so that zero times it is zero.
IMPOSSIBLE = -1e250


class Chunk(NamedTuple):
    """Rows to process together. Padding has weight 0."""

    x: Any  # (rows, d)
    weight: Any  # (rows,)
    label: Any  # (rows,) or None
    holes: Any  # see `ppmix.families.elliptical.incomplete`; None where the form needs none
    memo: Any = None  # where an eager pass keeps its `Cells`


class Plan(NamedTuple):
    """The choices that a program is compiled for."""

    body: Callable[..., Any]
    geometry: Geometry
    assign: Assign = soft_assign
    independent_tails: bool = False  # a product of one Student-t for each column


class Family(NamedTuple):
    """The log density of each component, as a function of a row's squared distance.

    A table is (K, d + 1), by the number of observed cells, or (K, 1) for complete rows.
    """

    constant: Any  # table
    excess: Any  # (K, 1)
    shape: Any = None  # (K, 1); None for Gaussians
    rate: Any = None
    digamma: Any = None  # table, at shape + cells / 2
    trigamma: Any = None


class Terms(NamedTuple):
    """The arrays that a program takes besides the rows."""

    geometry: tuple[Any, ...]
    family: Family
    origin: Any
    noise: NoiseBox | None
    log_noise: Any
    parameter: Any


class Sums(NamedTuple):
    """What a chunk adds to the statistics. None stands for a sum that another one equals."""

    moments: tuple[Any, ...]
    value: Any
    total: Any
    count: Any
    share: Any
    log_scale: Any = None
    curvature: Any = None


def family(
    components: Components, excess: np.ndarray, cells: np.ndarray, independent: bool
) -> Family:
    """Tabulate the components' log densities for rows with each number of observed `cells`."""
    half = cells / 2
    constant = components.log_weight + components.log_det / 2
    if components.slack is not None:
        constant = constant - components.slack
    constant = constant[:, None] - half * np.log(2 * np.pi)
    if components.shape is None:
        return Family(constant, excess[:, None])
    shape, rate = components.shape[:, None], components.rate[:, None]
    # ln Gamma(shape + half) - ln Gamma(shape), in a form that survives a huge shape.
    step = 0.5 if independent else np.maximum(half, 0.5)
    rise = (gammaln(step) - betaln(shape, step)) * (half / step)
    constant = constant + rise - half * np.log(rate)
    return Family(
        constant, excess[:, None], shape, rate, digamma(shape + half), zeta(2, shape + half)
    )


class _Scored(NamedTuple):
    logits: Any  # (K, rows), then the noise's row if there is one
    measured: Measured
    power: Any = None  # shape + cells / 2
    stretch: Any = None  # 1 + distance / (2 rate)
    log_stretch: Any = None


def _lookup(table: Any, measured: Measured) -> Any:
    return table if measured.seen is None else table[:, measured.seen]


def _cells(xp: Any, terms: Terms, chunk: Chunk) -> Cells:
    memo = {} if chunk.memo is None else chunk.memo
    if memo.get("origin") is not terms.origin:
        memo.update(origin=terms.origin, cells=Cells(xp, (chunk.x - terms.origin).T, chunk.holes))
    return memo["cells"]


def _score(xp: Any, plan: Plan, terms: Terms, chunk: Chunk) -> _Scored:
    """ln p(row, component), up to what the guide leaves uncertain."""
    density = terms.family
    measured = plan.geometry.measure(xp, terms.geometry, _cells(xp, terms, chunk))
    constant = _lookup(density.constant, measured)
    if measured.seen is not None:
        constant = constant + measured.log_volume
    if density.shape is None:
        scored = _Scored((constant - density.excess / 2) - measured.distance * 0.5, measured)
    elif plan.independent_tails:
        stretch = 1 + measured.basis**2 * terms.geometry[1] / (2 * density.rate[:, None])
        scored = _Scored(constant - (density.shape + 0.5) * xp.log(stretch).sum(1), measured)
    else:
        power = density.shape + (chunk.x.shape[1] if measured.seen is None else measured.seen) / 2
        stretch = 1 + (measured.distance + density.excess) * (0.5 / density.rate)
        log_stretch = xp.log(stretch)
        scored = _Scored(constant - power * log_stretch, measured, power, stretch, log_stretch)
    logits = scored.logits
    if terms.noise is not None:
        background = terms.log_noise + terms.noise.log_density(xp, chunk.x)
        logits = xp.concatenate([logits, background[None]])
    if chunk.label is not None:
        allowed = (chunk.label < 0) | (chunk.label == xp.arange(len(logits))[:, None])
        logits = xp.where(allowed, logits, IMPOSSIBLE)
    return scored._replace(logits=logits)


def statistics(xp: Any, plan: Plan, terms: Terms, chunk: Chunk) -> Sums:
    """The body of a sweep."""
    scored, density = _score(xp, plan, terms, chunk), terms.family
    responsibility, weight, value = plan.assign(xp, scored.logits, terms.parameter)
    count = None if weight is responsibility else responsibility @ chunk.weight
    weight = weight * chunk.weight
    share = None if density.shape is None and terms.noise is None else weight.sum(1)
    mass = weight[: len(density.excess)]
    sums = Sums((), (value * chunk.weight).sum(), chunk.weight.sum(), count, share)
    if density.shape is None:
        return sums._replace(moments=plan.geometry.moments(xp, scored.measured, mass, mass))
    shrink = 1 / scored.stretch
    pull = mass * shrink * (scored.power / density.rate)
    log_scale = (
        _lookup(density.digamma, scored.measured) - xp.log(density.rate) - scored.log_stretch
    )
    curvature = density.shape**2 * _lookup(density.trigamma, scored.measured)
    curvature = curvature + shrink * (scored.power * shrink - 2 * density.shape)
    return sums._replace(
        moments=plan.geometry.moments(xp, scored.measured, pull, mass),
        log_scale=(mass * log_scale).sum(1),
        curvature=(mass * curvature).sum(1),
    )


# The bodies below return (rows, ...) arrays.


def log_joint(xp: Any, plan: Plan, terms: Terms, chunk: Chunk) -> Any:
    return _score(xp, plan, terms, chunk).logits.T


def distances(xp: Any, plan: Plan, terms: Terms, chunk: Chunk) -> Any:
    return plan.geometry.measure(xp, terms.geometry, _cells(xp, terms, chunk)).distance.T


def log_density(xp: Any, plan: Plan, terms: Terms, chunk: Chunk) -> Any:
    return soft_assign(xp, _score(xp, plan, terms, chunk).logits)[2]


def probabilities(xp: Any, plan: Plan, terms: Terms, chunk: Chunk) -> Any:
    return soft_assign(xp, _score(xp, plan, terms, chunk).logits)[0].T


def most_probable(xp: Any, plan: Plan, terms: Terms, chunk: Chunk) -> Any:
    logits = _score(xp, plan, terms, chunk).logits
    if xp is np:
        return logits.argmax(0)
    # XLA does not vectorise argmax.
    numbers = np.arange(len(logits), dtype=float)[:, None]
    return xp.where(logits < logits.max(0), np.inf, numbers).min(0).astype(int)


def completed(xp: Any, plan: Plan, terms: Terms, chunk: Chunk) -> Any:
    """The rows with their expected values in the missing cells."""
    scored = _score(xp, plan, terms, chunk)
    if scored.measured.seen is None:
        return chunk.x
    assert isinstance(plan.geometry, Centred)
    offsets = plan.geometry.offsets(scored.measured, _cells(xp, terms, chunk))
    responsibility = soft_assign(xp, scored.logits)[0]
    guesses = offsets + terms.geometry[0] + terms.origin[:, None]
    guess = (responsibility[: len(guesses), None] * guesses).sum(0).T
    if terms.noise is not None:
        guess = guess + responsibility[-1][:, None] * terms.noise.centre
    return xp.where(xp.isnan(chunk.x), guess, chunk.x)
