"""From the statistics of some clusters to coordinates of a model that describe them."""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from ppmix._reading.general import newton
from ppmix._reading.general.features import Features
from ppmix._reading.general.joint import Joint
from ppmix._reading.general.program import Program
from ppmix._util import blocks
from ppmix.guides import Statistics

_N_PROBES = 16


class Start(NamedTuple):
    centre: np.ndarray
    scale: np.ndarray  # about how far the rows let each coordinate move

    def root(self, program: Program, first: int = 0) -> newton.Arrow:
        """For the coordinates from `first` on."""
        return newton.Arrow.diagonal(self.scale[first:], program.k, program.n_own)


def matched(program: Program, stats: Statistics) -> Start:
    """A point with the clusters' means and variances, wherever the columns' units put it."""
    weight = np.maximum(stats.pull, 0)[:, None] + 1e-6
    shift = stats.first / weight
    scatter = np.maximum(blocks.diagonal(stats.second) - shift * stats.first, 0)
    rows = np.maximum(stats.mass, 0) + 1
    variance = (scatter + blocks.diagonal(blocks.inverse(stats.at.precision))) / rows[:, None]
    centre = program.start
    if "components" in program.roles:
        centre = _gauss_newton(program, stats.at.mean + shift, variance)
    start = Start(centre, _scale(program, centre, rows, variance))
    return _with_hyper_parameters(program, stats, start)


def _with_hyper_parameters(program: Program, stats: Statistics, start: Start) -> Start:
    """With the hyper-parameters fitted to the clusters: a joint step might dissolve those."""
    free = program.is_hyper
    if not free.any():
        return start
    joint = Joint(program, stats, with_jacobian=True)
    centre, scale = start.centre.copy(), start.scale.copy()

    def function(points: np.ndarray) -> newton.Evaluation:
        full = np.tile(centre, (len(points), 1))
        full[:, free] = points
        values, gradients, _ = joint(full)
        return newton.Evaluation(values, gradients[:, free])

    root = newton.Arrow.diagonal(start.scale[free])
    # Small gains would lead on to where a scale is zero.
    summit = newton.mode(function, centre[free], root, least_gain=program.k + 1)
    centre[free] = summit.centre
    sd = summit.root.row_norms()
    scale[free] = np.where(program.has_units[free], sd, np.minimum(sd, 0.5))
    return Start(centre, scale)


def _gauss_newton(program: Program, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The point whose means and log precisions are nearest to these, both (K, d).

    They are nearly linear in most coordinates, which the likelihood is not.
    """
    where = program.positions
    positions = np.append(where.offset, blocks.diagonal(where.precision))

    def misfit(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The residuals, and their derivatives in the features."""
        found = program.features(point, mean)
        precision = blocks.diagonal(found.precision)
        residuals = np.append(found.offset / np.sqrt(variance), np.log(precision * variance))
        return residuals, np.append(variance**-0.5, 1 / precision)

    point = program.start
    residuals, slopes = misfit(point)
    for _ in range(30):
        jacobian = slopes[:, None] * program.jacobian(point, positions)
        if not (np.isfinite(jacobian).all() and np.isfinite(residuals).all()):
            break
        length = np.linalg.norm(jacobian, axis=0)
        free = length > np.where(program.has_units, 0, 1e-9)
        # What the components share moves only as far as their own coordinates cannot.
        unit = np.where(program.is_own, 1, 1e-3)[free] / length[free]
        step = np.zeros(program.size)
        step[free] = np.linalg.lstsq(jacobian[:, free] * unit, -residuals, rcond=1e-9)[0] * unit
        # Towards a hard limit the slope vanishes, and a full step would leave no way back.
        longest = np.where(program.has_units, np.inf, max(np.abs(residuals).max(), 2))
        step = np.clip(step, -longest, longest)
        before = residuals @ residuals
        for size in 0.4 ** np.arange(20):
            trial = misfit(point + size * step)
            if trial[0] @ trial[0] < before:
                break
        else:
            break
        point = point + size * step
        residuals, slopes = trial
        if np.abs(residuals).max() < 0.05 or residuals @ residuals > (1 - 0.05 * size) * before:
            break
    return point


def _scale(
    program: Program, point: np.ndarray, rows: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """From the diagonal of the Fisher information, estimated with random signs."""
    flat, probe = program.zeros(_N_PROBES)
    root = np.sqrt(rows)
    sd = np.sqrt(variance)
    if "weights" in program.roles:
        probe.log_weight[:, : program.k] = root
    if "components" in program.roles:
        probe.offset[:] = root[:, None] / sd
        probe.precision[:] = blocks.outer(root[:, None] * sd, sd, probe.precision.shape[-1])
    if "tails" in program.roles:
        probe.shape[:] = root / program.features(point).shape
    flat *= np.random.default_rng(0).choice([-1, 1], flat.shape)
    information = np.nan_to_num((program.gradients(point, flat) ** 2).mean(0))
    scale = np.where(information > 0, information**-0.5, program.width)
    return np.where(program.has_units, scale, np.minimum(scale, 0.5))


def likely_order(program: Program, stats: Statistics) -> np.ndarray | None:
    """Each cluster at the component where the prior expects one like it."""
    if program.layout.n_sorted and (order := _sorted_order(program, stats)) is not None:
        return order
    cost = _cost(climbed(program, _pooled(stats)).found.features, stats)
    return linear_sum_assignment(cost)[1] if np.isfinite(cost).all() else None


def _sorted_order(program: Program, stats: Statistics) -> np.ndarray | None:
    """By the first mean, precision or weight that the model always puts in one order."""
    points = program.start + np.random.default_rng(0).standard_normal((_N_PROBES * 2, program.size))
    found = [program.features(point) for point in points]
    keys = []
    if "components" in program.roles:
        keys.append(([f.offset for f in found], stats.at.mean))
        keys.append(
            ([blocks.diagonal(f.precision) for f in found], blocks.diagonal(stats.at.precision))
        )
    if "weights" in program.roles:
        keys.append(([f.weight[: program.k, None] for f in found], stats.count[:, None]))
    for of_model, of_clusters in keys:
        ranks = np.argsort(np.argsort(of_model, axis=1), axis=1)
        varies = np.ptp(of_model, axis=1).all(0)
        if (steady := (ranks == ranks[0]).all((0, 1)) & varies).any():
            column = steady.argmax()
            return np.argsort(of_clusters[:, column])[ranks[0, :, column]]
    return None


def climbed(program: Program, stats: Statistics) -> newton.Summit:
    """A rough mode of the coordinates."""
    start = matched(program, stats)
    joint = Joint(program, stats, with_jacobian=True)
    return newton.mode(joint, start.centre, start.root(program), steps=8)


def _pooled(stats: Statistics) -> Statistics:
    """One typical row for every component, which leaves the prior to tell them apart."""
    mean = np.tile(stats.count @ stats.at.mean / stats.count.sum(), (len(stats.count), 1))
    about = stats.about(stats.at._replace(mean=mean))
    sums = {name: getattr(about, name) for name in ("share", "mass", "pull", "first", "second")}
    typical: dict[str, Any] = {
        n: np.broadcast_to(v.sum(0) / stats.total, v.shape) for n, v in sums.items()
    }
    return about._replace(**typical, log_scale=None)


def _cost(slots: Features, stats: Statistics) -> np.ndarray:
    """(component, cluster): how badly what the prior expects of one explains the other."""
    k = len(stats.count)
    cost = np.zeros((k, k))
    if len(slots.log_weight):
        cost -= np.outer(slots.log_weight[:k], stats.count)
    if len(slots.offset):
        offsets = stats.at.mean - stats.count @ stats.at.mean / stats.count.sum()
        typical = slots.precision.mean(0, keepdims=True)
        cost += np.array([blocks.quadratic(typical, offsets - one) for one in slots.offset])
        covariance = blocks.inverse(stats.at.precision)
        cost += slots.precision.reshape(k, -1) @ covariance.reshape(k, -1).T
    return cost
