"""What the data pass does to one chunk. The same code runs on NumPy and, compiled, on JAX.

Only here do log weights, groups, noise, labels and row weights meet a family's log densities.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ppmix._sweep import groups
from ppmix._sweep.assignment import Assign, soft_assign
from ppmix.distributions import NoiseBox
from ppmix.families.records import Array, Chunk, Counts, Namespace

# Finite, so that zero times it is zero.
IMPOSSIBLE = -1e250


class Terms(NamedTuple):
    """The arrays that a program takes besides the rows."""

    own: Any  # the family's
    log_weight: Array  # (slots, 1)
    noise: NoiseBox | None
    log_noise: Array
    parameter: Array  # of `assign`
    owner: Array  # (slots + 1, 1) the class of each slot and of the noise; None if its number
    #: (1 + G, slots and any noise) what each group, from -1 on, adds to the log weights.
    group_offset: Array


class Plan(NamedTuple):
    """The choices that a program is compiled for."""

    body: "Body"
    kernel: Any  # a `Kernel`, with whatever more the body asks of it
    assign: Assign = soft_assign
    n_groups: int = 0  # by which a sweep sums the shares
    has_runs: bool = False  # whether compiled chunks hold their groups `in_runs`


Body = Callable[[Namespace, Plan, Terms, Chunk], Any]


def _score(xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> tuple[Array, Any]:
    """(slots, rows) E ln p(row, component), then the noise's row if there is one."""
    logits, scored = plan.kernel.score(xp, terms.own, chunk, terms.log_weight)
    if terms.noise is not None:
        background = terms.log_noise + terms.noise.log_density(xp, chunk.x)
        logits = xp.concatenate([logits, background[None]])
    if terms.group_offset is not None and "groups" in chunk.extras:
        of_rows = chunk.extras["groups"]
        logits = groups.offset(xp, logits, terms.group_offset, of_rows, plan.has_runs)
    if chunk.label is not None:
        owner = xp.arange(len(logits))[:, None] if terms.owner is None else terms.owner
        allowed = (chunk.label < 0) | (chunk.label == owner[: len(logits)])
        logits = xp.where(allowed, logits, IMPOSSIBLE)
    return logits, scored


def statistics(xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> tuple[Counts, Any]:
    """The body of a sweep."""
    logits, scored = _score(xp, plan, terms, chunk)
    responsibility, weight, value = plan.assign(xp, logits, terms.parameter)
    count = None if weight is responsibility else responsibility @ chunk.weight
    weight = weight * chunk.weight
    share = None if plan.kernel.sums_weights and terms.noise is None else weight.sum(1)
    by_group = None
    if plan.n_groups:
        by_group = groups.summed(xp, weight, chunk.extras["groups"], plan.n_groups, plan.has_runs)
    counts = Counts(count, share, (value * chunk.weight).sum(), chunk.weight.sum(), by_group)
    return counts, plan.kernel.sums(xp, scored, chunk, weight[: len(terms.log_weight)])


# The bodies below return (rows, ...) arrays.


def log_joint(xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> Array:
    return _score(xp, plan, terms, chunk)[0].T


def log_density(xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> Array:
    return soft_assign(xp, _score(xp, plan, terms, chunk)[0])[2]


def probabilities(xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> Array:
    return soft_assign(xp, _score(xp, plan, terms, chunk)[0])[0].T


def most_probable(xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> Array:
    logits = _score(xp, plan, terms, chunk)[0]
    if xp is np:
        return logits.argmax(0)
    # XLA does not vectorise argmax.
    numbers = np.arange(len(logits), dtype=float)[:, None]
    return xp.where(logits < logits.max(0), np.inf, numbers).min(0).astype(int)


def distances(xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> Array:
    """Squared, for a kernel that can `measure`."""
    return plan.kernel.measure(xp, terms.own, chunk).distance.T


def completed(xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> Array:
    """The rows with their expected values in the missing cells, for one with `expected_rows`."""
    logits, scored = _score(xp, plan, terms, chunk)
    guesses = plan.kernel.expected_rows(xp, scored, chunk)
    if guesses is None:
        return chunk.x
    responsibility = soft_assign(xp, logits)[0]
    guess = (responsibility[: len(guesses), None] * guesses).sum(0).T
    if terms.noise is not None:
        guess = guess + responsibility[-1][:, None] * terms.noise.centre
    return xp.where(xp.isnan(chunk.x), guess, chunk.x)
