"""Bodies of the data pass that sum over each cluster's components, one chunk at a time."""

from dataclasses import dataclass

import numpy as np

from ppmix._sweep import bodies
from ppmix._sweep.bodies import Plan, Terms
from ppmix.families.records import Array, Chunk, Namespace


@dataclass(frozen=True)
class Probabilities:
    """(rows, C) probabilities of the clusters. Equal bodies share a compiled program."""

    cluster_of: tuple[int, ...]  # for each component, and then for any noise

    def __call__(self, xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> Array:
        is_member = np.equal.outer(self.cluster_of, np.arange(max(self.cluster_of) + 1))
        sums = bodies.probabilities(xp, plan, terms, chunk) @ is_member.astype(float)
        return xp.minimum(sums, 1.0)  # rounding can carry a sum past 1


class MostProbable(Probabilities):
    """(rows, 2): the most probable cluster, and its probability."""

    def __call__(self, xp: Namespace, plan: Plan, terms: Terms, chunk: Chunk) -> Array:
        chances = super().__call__(xp, plan, terms, chunk)
        return xp.stack([chances.argmax(1), chances.max(1)], axis=1)
