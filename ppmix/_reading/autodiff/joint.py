"""The log joint density as a function of a `Space`'s vectors, by way of the data pass."""

from dataclasses import dataclass

import numpy as np

from ppmix._reading.autodiff import ascent
from ppmix._reading.autodiff.ascent import Foothold
from ppmix._reading.autodiff.space import Space
from ppmix._reading.general.newton import Arrow, Evaluation
from ppmix.families.autodiff.records import NO_DENSITY, Assignment, Gradients

_MOST_NEWTON_STEPS = 30


@dataclass(frozen=True)
class Joint:
    """The log prior plus the objective's row values, in which the assignments are summed out.

    Args:
        stats: of a sweep, which each evaluation repeats at its own point.
        with_jacobian: make it a density of the coordinates, not of the sites.
    """

    space: Space
    stats: Gradients
    with_jacobian: bool

    def swept(self, vector: np.ndarray, probes: np.ndarray | None = None) -> Gradients:
        assert self.stats.again is not None
        place = self.space.place
        at = self.stats.at._replace(point=vector[place], memo=None, axes=None)
        return self.stats.again(at._replace(probes=None if probes is None else probes[:, place]))

    def __call__(self, vectors: np.ndarray) -> Evaluation:
        prior = self.space.prior(vectors, self.with_jacobian)
        swept = [self.swept(vector) for vector in vectors]
        gradients = np.array([one.gradients[0, self.space.index] for one in swept])
        return Evaluation(prior.values + [one.value for one in swept], prior.gradients + gradients)

    def values(self, vectors: np.ndarray) -> np.ndarray:
        """The same without gradients."""
        prior = self.space.prior(vectors, self.with_jacobian)
        return prior.values + [self.swept(vector, vectors[:0]).value for vector in vectors]

    def stepped(self, at: Foothold, steps: int, least_gain: float) -> Foothold:
        """Further up from the sweep's point, with its curvature there."""
        index = self.space.index
        sweeps = {at.point.tobytes(): self.stats}

        def prior(vector: np.ndarray) -> tuple[float, np.ndarray]:
            if self.with_jacobian:
                return self.space.smoothed_prior(vector, at.root)
            found = self.space.prior(vector[None], with_jacobian=False)
            return found.values[0], found.gradients[0]

        def slope(vector: np.ndarray) -> tuple[float, np.ndarray]:
            if (key := vector.tobytes()) not in sweeps:
                sweeps[key] = self.swept(vector)
            value, gradient = prior(vector)
            return value + sweeps[key].value, gradient + sweeps[key].gradients[0, index]

        def probed(vector: np.ndarray, probes: np.ndarray) -> np.ndarray:
            return self.swept(vector, probes).gradients[:, index] + [prior(p)[1] for p in probes]

        first = Foothold(at.point, *slope(at.point), at.root, at.pairs)
        last = ascent.climbed(slope, first, steps, least_gain)
        if last.value > first.value + 10 * least_gain:
            last = ascent.measured(probed, last, looks=3)
        return last


def fitted_to(space: Space, assigned: Assignment, total: float, has_noise: bool) -> Foothold:
    """The mode with these assignments known, for rows that stand for `total`: an M-step."""
    program, rows, chances = space.program, assigned.rows, assigned.chances
    if has_noise:
        chances = np.vstack([chances, np.maximum(1 - chances.sum(0), 0.01)])
    weight = chances * (rows.weights * total / rows.weights.sum())
    root: Arrow = space.start_root

    def log_joint(vector: np.ndarray) -> np.ndarray:
        return program.log_joint(vector[space.place], rows.x, rows.extras)

    def gradient(vector: np.ndarray) -> np.ndarray:
        return program.gradient(vector[space.place], rows.x, rows.extras, weight)[space.index]

    def slope(vector: np.ndarray) -> tuple[float, np.ndarray]:
        prior, rise = space.smoothed_prior(vector, root)
        return prior + np.vdot(weight, log_joint(vector)), rise + gradient(vector)

    def probed(vector: np.ndarray, probes: np.ndarray) -> np.ndarray:
        return np.array([space.smoothed_prior(p, root)[1] + gradient(p) for p in probes])

    # A bound of the support may be a parameter, and a density may underflow far from its rows.
    for point in program.trial_points:
        if ((is_possible := log_joint(point[space.index]) > NO_DENSITY).any(0)).all():
            break
    weight = np.where(is_possible & (weight > 1e-12 * weight.max()), weight, 0)
    return ascent.summit(slope, probed, point[space.index], root, _MOST_NEWTON_STEPS)
