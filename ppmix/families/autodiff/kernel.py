"""The autodiff family's work on one chunk. It runs on NumPy, and calls the model's programs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppmix.distributions import NoiseBox
from ppmix.families.autodiff.records import NO_DENSITY, Position, Program
from ppmix.families.records import Array, Chunk, Namespace

# The pass gives a row this much weight, or less, in a component that cannot have it.
_NO_WEIGHT = 1e-100


@dataclass(frozen=True)
class Differentiating:
    """Its sums are the gradient of the objective's row values.

    That is sum_nk w_nk d ln p(row n, component k), whichever weights w the objective has.
    """

    program: Program
    noise: NoiseBox | None
    predictive: bool
    ceiling: float  # a log density above which a component has collapsed
    sums_weights = False

    def score(self, xp: Namespace, at: Position, chunk: Chunk, offset: Array) -> tuple[Array, Any]:
        logits = self._log_joint(at, chunk)
        shift = np.zeros(len(chunk.x))
        if self.noise is not None and at.log_noise is not None and not self.predictive:
            # The pass adds the noise with a weight of its own. Each row is moved to agree with it.
            theirs = at.log_noise + self.noise.log_density(np, chunk.x)
            shift = np.where(logits[-1] > NO_DENSITY, theirs - logits[-1], 0)
        scored = at, shift, logits[at.order].max(1) > self.ceiling
        return logits[at.order] + (offset - at.own_log_weight[:, None]) + shift, scored

    def _log_joint(self, at: Position, chunk: Chunk) -> np.ndarray:
        """(C, rows) at the point, or averaged over the posterior's draws for a prediction."""
        if at.draws is None or not self.predictive:
            return self.program.log_joint(at.point, chunk.x, chunk.extras)
        top: Array = NO_DENSITY
        total: Array = 0.0
        for point in at.draws:
            logits = self.program.log_joint(point, chunk.x, chunk.extras)
            higher = np.maximum(top, logits)
            total = total * _exp(top - higher) + _exp(logits - higher)
            top = higher
        return top + np.log(total / len(at.draws))

    def sums(self, xp: Namespace, scored: Any, chunk: Chunk, weight: Array) -> Any:
        at, shift, is_spike = scored
        probes = at.point[None] if at.probes is None else at.probes
        gradients = np.zeros(probes.shape)
        if len(probes):
            full = np.zeros((at.size + (self.noise is not None), len(chunk.x)))
            full[at.order] = np.where(np.abs(weight) > _NO_WEIGHT, weight, 0)
            full[at.size :] = chunk.weight - weight.sum(0)
            for gradient, point in zip(gradients, probes):
                gradient[:] = self.program.gradient(point, chunk.x, chunk.extras, full)
        return gradients, shift @ chunk.weight, is_spike

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return 2 * k + d


@dataclass(frozen=True)
class Counting:
    """For a start, which has no parameters: the pass only counts its rows."""

    sums_weights = False

    def score(self, xp: Namespace, terms: None, chunk: Chunk, offset: Array) -> tuple[Array, Any]:
        return offset + xp.zeros_like(chunk.weight), None

    def sums(self, xp: Namespace, scored: None, chunk: Chunk, weight: Array) -> Any:
        return np.zeros((0, 0)), 0.0, False

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return k


def _exp(x: np.ndarray) -> np.ndarray:
    """Subnormal numbers would be slow."""
    return np.exp(np.maximum(x, -300.0))
