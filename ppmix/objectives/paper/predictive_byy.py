"""Harmony learning with a Student-t Yang posterior: Eq 37 of Shi, Tu and Xu (2011).

Rows are assigned by the prior's predictive, a Student-t about each free mean, and are scored by
the Wishart posteriors. The harmony rises without bound in the prior's mean precision, so this is
its limit: the prior and the posterior of a mean are one point.

Each sweep stacks two sets of K Gaussians whose logits are minus half a squared distance. A pass
sums one count and one set of moments for each, and this objective needs two.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import zeta

from ppmix._util import blocks
from ppmix._util.arguments import check_choice
from ppmix.families.abilities import Ellipsoids
from ppmix.families.records import Array, Namespace
from ppmix.guides import Components, Guide, NormalWishart, Statistics, wishart
from ppmix.guides.wishart import LOG_2PI
from ppmix.objectives.base import Assign, State, Sweep, soft_assign
from ppmix.objectives.byy import BYY
from ppmix.objectives.paper.dirichlet_byy import YingYangWeights
from ppmix.objectives.paper.gaussians import plain_gaussians


class _Gradient(NamedTuple):
    """Of the harmony, with the posterior's scatters at their optimum."""

    log_yang: np.ndarray  # (K,) the rows' part
    mean: np.ndarray  # (K, d)
    scatter: np.ndarray  # (d, d)
    dof: float


@dataclass(frozen=True)
class PredictiveBYY(BYY):
    """BYY-DNW as the paper derives it, for `dnw(mean="free")`. A step costs two wide sweeps.

    One scatter shapes every Yang component, so it suits clusters of similar shape.

    Args:
        learn: fit the Dirichlet prior too, as in `DirichletBYY`. The model says which of the
            Wishart's hyper-parameters are learned.
    """

    name = "predictive-byy"
    takes_groups = False
    needs = (Ellipsoids,)  # type: ignore[assignment]
    learn: bool = True

    def attempt(self, state: State, size: float | None, sweep: Sweep) -> State:
        prior = _free_means(state.guide, sweep)
        stats = state.stats
        if size is None:
            weights = YingYangWeights.start(state.guide, stats, self.learn)
            mean = stats.at.mean + stats.first / np.maximum(stats.pull, 1.0)[:, None]
        else:
            weights, gradient = state.memo
            weights = weights.stepped(stats.count, gradient.log_yang, size, self.learn)
            mean = stats.at.mean + size * _mean_direction(gradient, stats)
            if prior.has_joint_mode(stats):
                prior = _stepped_prior(prior, gradient, stats.count, size)
        trial = _evaluate(state.guide, prior, weights, mean, sweep)
        if trial.value < state.value:
            return trial
        return trial._replace(memo=(weights, _gradient(trial, prior, weights, sweep)))

    def __post_init__(self) -> None:
        check_choice("learn", self.learn, (True, False))


def _free_means(guide: Guide, sweep: Sweep) -> NormalWishart:
    prior = plain_gaussians(guide)
    if not (prior and prior.normalised and prior.mean_precision is None and prior.is_exchangeable):
        raise ValueError(
            "PredictiveBYY needs model=ppmix.models.dnw(mean='free'), with full covariances and "
            "no noise: under one prior mean its Yang posterior cannot tell the components apart. "
            "For any other model use objective='byy'."
        )
    if sweep.has_missing:
        raise ValueError("PredictiveBYY cannot fit missing cells. Use objective='byy'.")
    return prior


def _evaluate(
    guide: Guide, prior: NormalWishart, weights: YingYangWeights, mean: np.ndarray, sweep: Sweep
) -> State:
    """The first sweep: the posterior that these hyper-parameters imply, and its harmony."""
    k, d = mean.shape
    both = _stacked_sweep(sweep, _posterior_assign, prior, weights, mean)
    count, second = both.mass[:k], both.second[:k]
    dof = prior.dof + count
    rows = dof[:, None, None, None]
    expected_scatter = prior.scatter + second + (second - both.second[k:]) / rows
    # A starved component under a weak prior has no best scatter, so its excess is held up.
    scatter = expected_scatter * rows / np.maximum(rows - d, 0.25)
    belief = prior.belief(mean, None, dof[:, None], scatter)
    precision, log_det = belief.precision, belief.log_det[:, 0]
    factors = (guide.factor("weights"), replace(prior, q=belief))
    guide = weights.placed_in(replace(guide, factors=factors))

    at = guide.components()
    common = count @ at.log_weight - both.total * d * LOG_2PI / 2
    value = (
        common
        + weights.log_prior
        + ((dof - d) @ log_det - (precision * expected_scatter).sum()) / 2
    )
    value -= k * wishart.log_normaliser(prior.dof, blocks.log_det(prior.scatter), d).item()
    value -= k * d * (1 + LOG_2PI) / 2
    harmony = common + (count @ blocks.log_det(precision)[:, 0] - (precision * second).sum()) / 2
    stats = Statistics(at, count, count, count, count, both.first[:k], second, harmony, both.total)
    first = both.first[:k] + (both.first[:k] - both.first[k:]) / dof[:, None]
    return State(guide, stats, float(value), first)


def _gradient(
    state: State, prior: NormalWishart, weights: YingYangWeights, sweep: Sweep
) -> _Gradient:
    """The second sweep: how the harmony moves with the Yang posterior."""
    stats, at = state.stats, state.stats.at
    k, d = at.mean.shape
    dof = prior.dof + stats.count
    # The derivative in each posterior dof, which is the prior's plus the count.
    in_dof = at.log_det - (at.precision * (prior.scatter + stats.second)).sum((1, 2, 3)) / dof
    in_dof = (in_dof + (dof - d) / 2 * zeta(2, np.subtract.outer(dof, np.arange(d)) / 2).sum(1)) / 2
    ying = (at.precision / dof[:, None, None, None], dof, at.log_weight + in_dof)
    both = _stacked_sweep(sweep, _gradient_assign, prior, weights, at.mean, ying)

    inverse = blocks.inverse(prior.scatter)[0, 0]
    mean = (prior.dof + 1) * both.first[:k] @ inverse + blocks.apply(at.precision, state.memo)
    scatter = (prior.dof + 1) * inverse @ both.second[:k].sum((0, 1)) @ inverse
    scatter += k * prior.dof * inverse - at.precision.sum((0, 1))
    normaliser = wishart.multi_digamma(prior.dof, d) + d * wishart.LOG_2
    normaliser -= blocks.log_det(prior.scatter).item()
    in_prior_dof = in_dof.sum() + (both.count[k:].sum() - k * normaliser) / 2
    return _Gradient(both.count[:k], mean, scatter / 2, in_prior_dof)


def _mean_direction(gradient: _Gradient, stats: Statistics) -> np.ndarray:
    """The natural gradient, cut to one standard deviation."""
    precision = stats.at.precision
    step = blocks.apply(blocks.inverse(precision), gradient.mean) / (stats.count[:, None] + 1e-3)
    return step / np.sqrt(np.maximum(blocks.quadratic(precision, step), 1))[:, None]


def _stepped_prior(
    prior: NormalWishart, gradient: _Gradient, count: np.ndarray, size: float
) -> NormalWishart:
    """Steps in the logarithms of the dof and of what the scatter has above its floor."""
    k, d = len(count), prior.size
    dof = prior.dof
    how = prior.learned.get("scatter")
    free = (prior.scatter - (how.intercept if how else prior.scatter))[0, 0]
    if limits := prior.learned.get("dof"):
        # A learned scatter grows with the dof, which leaves the expected precision as it is.
        slope = dof * gradient.dof + (gradient.scatter * free).sum()
        curvature = k * d * (d + 1 if how else d + 1 + dof) / 2
        dof = dof * np.exp(size * np.clip(slope / curvature, -1, 1))
        dof = min(max(dof, limits.low, d - 1 + 1e-6), limits.high)
    if not how:
        return replace(prior, dof=dof)
    root = np.linalg.cholesky(free)
    step = 2 * root.T @ gradient.scatter @ root / (prior.dof * count / (prior.dof + count)).sum()
    values, vectors = np.linalg.eigh(step) if len(how.shape) == 2 else (step.diagonal(), np.eye(d))
    root = root @ vectors * np.exp(size * np.clip(values, -1, 1) / 2)
    return replace(prior, dof=dof, scatter=how.intercept + root @ root.T * (dof / prior.dof))


def _stacked_sweep(
    sweep: Sweep,
    assign: Assign,
    prior: NormalWishart,
    weights: YingYangWeights,
    mean: np.ndarray,
    ying: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None,
) -> Statistics:
    """A pass over the K Yang components, and then over the Ying's or else the Yang's again.

    `ying` holds their precisions, dofs and merits. The assignment gets a table with a row for each
    of the 2 K components and the columns: in the first half, Yang index, Ying index, ln yang
    weight, the Student-t's power, dof, merit.
    """
    k, d = mean.shape
    yang = np.repeat((prior.dof + 1) * blocks.inverse(prior.scatter), k, axis=0)
    precision, dof, merit = ying or (yang, np.zeros(k), np.zeros(k))
    stack = Components(
        weight=np.tile(weights.ying, 2),
        log_weight=np.full(2 * k, d * LOG_2PI / 2),
        mean=np.tile(mean, (2, 1)),
        precision=np.concatenate([yang, precision]),
        log_det=np.zeros(2 * k),
        excess=np.zeros(2 * k),
    )
    own = np.tile(np.arange(k), 2)
    power = np.full(2 * k, (prior.dof + 1) / 2)
    table = [np.arange(2 * k) < k, own, own + k, np.log(weights.yang)[own], power]
    return sweep(stack, assign, np.column_stack([*table, dof[own], merit[own]]))


def _yang(xp: Namespace, logits: Array, table: Array) -> tuple[Array, Array, Array]:
    """Which components are in the first half; the Yang posterior and its stretch, for both."""
    first, own = table[:, :1] > 0, table[:, 1].astype(int)
    log_weight, power = table[:, 3:4], table[:, 4:5]
    stretch = 1 - logits[own] / power
    posterior = soft_assign(xp, xp.where(first, log_weight - power * xp.log(stretch), -xp.inf))[0]
    return first, posterior[own], stretch


def _posterior_assign(xp: Namespace, logits: Array, table: Array) -> tuple[Array, Array, Array]:
    """Moments weighted by p in the first half, and by p^2 in the second."""
    first, posterior, _ = _yang(xp, logits, table)
    weight = xp.where(first, posterior, posterior**2)
    return weight, weight, xp.zeros_like(logits[0])


def _gradient_assign(xp: Namespace, logits: Array, table: Array) -> tuple[Array, Array, Array]:
    """With D the gradient in a Yang logit: counts of D, then of -D ln stretch; moments too."""
    first, posterior, stretch = _yang(xp, logits, table)
    ying, dof, merit = logits[table[:, 2].astype(int)], table[:, 5:6], table[:, 6:7]
    # A label rules the second half out. Its row has no gradient, whatever stands in here.
    merit = merit + (dof + 1 - 2 * posterior) * xp.where(ying < -1e200, 0, ying)
    slope = posterior * (merit - (first * posterior * merit).sum(0))
    counted = xp.where(first, slope, -slope * xp.log(stretch))
    return counted, slope / stretch, xp.zeros_like(logits[0])
