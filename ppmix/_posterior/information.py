"""The information that a mean-field guide counts but the rows do not hold.

The guide is as sure as if each row's assignment, latent scale and true values had been seen, and a
learned scatter had been given. The excess is the covariance of the complete-data score over those
unknowns (Louis 1982). In the coordinates of `Conjugate` it is a sum of `terms`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ppmix._posterior.conjugate import Conjugate
from ppmix._posterior.scatter import FreeScatter
from ppmix._posterior.terms import Across, Outer, Term, Within
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows
from ppmix.families import Family
from ppmix.families.records import OwnComponents

_NEGLIGIBLE = 1e-6  # as a responsibility
_CHUNK_CELLS = 2**20
_RAKING_STEPS = 20


@dataclass(frozen=True, eq=False)
class MissingInformation:
    """Of some rows, whose responsibilities are taken `at` these components."""

    q: Conjugate
    at: OwnComponents
    rows: Rows
    free_scatter: FreeScatter | None

    def terms(self) -> Iterator[Term | Across | Within]:
        family = self.q.guide.observation
        cells = max(self.q.size, family.n_columns * family.block_size)
        for _, rows in self.rows.tiles(int(np.clip(_CHUNK_CELLS // cells, 8, 8192))):
            yield from self._of_rows(rows)
        if self.free_scatter is not None and self.q.numeric is not None:
            yield from self.q.numeric.of_scatter(self.free_scatter)

    def _of_rows(self, rows: Rows) -> Iterator[Term | Across | Within]:
        """By the law of total covariance, with r_k the responsibilities and s_k = E[score | k]:

        Cov(score) = sum_k r_k Cov(score | k) + sum_k r_k s_k s_k' - s s',  s = sum_k r_k s_k

        In the coordinates of a row's own group, s_k is the kth unit vector less a constant.
        """
        q = self.q
        weight = rows.weights
        chances = DataPass(rows, q.guide.observation).each_row(self.at, bodies.probabilities)
        chances[chances < _NEGLIGIBLE] = 0
        ambiguous = chances.max(1) < 1 - _NEGLIGIBLE
        place = np.cumsum(ambiguous) - 1
        average = np.zeros((ambiguous.sum(), q.size))
        wanted = ambiguous.copy()
        for chart in q.charts:
            wanted |= chart.hides(rows)
        for k, chance in enumerate(chances.T):
            chosen = np.flatnonzero(wanted & (chance > 0))
            mass = weight[chosen] * chance[chosen]
            members = replace(rows.take(chosen), weight=mass)
            each = [chart.scores(k, members) for chart in q.charts] if chosen.size else []
            if not (found := [scores for scores in each if scores is not None]):
                continue
            yield from (term for scores in found for term in scores.covariance)
            where = np.concatenate([scores.where for scores in found])
            score = np.hstack([scores.expected[ambiguous[chosen]] for scores in found])
            mass = mass[ambiguous[chosen]]
            chosen = chosen[ambiguous[chosen]]
            yield Outer(where, score * np.sqrt(mass)[:, None])
            average[np.ix_(place[chosen], where)] += score * chance[chosen, None]
            if q.groups is not None:
                own = mass[:, None] * (np.arange(chances.shape[1]) == k)
                yield Across(where, q.groups.spread(rows.extras["groups"][chosen], own), score)
        everywhere = np.arange(q.size)
        yield Outer(everywhere, average * np.sqrt(weight[ambiguous])[:, None], -1)
        if q.groups is not None:
            held = (chances * weight[:, None])[ambiguous]
            spread = q.groups.spread(rows.extras["groups"][ambiguous], held)
            yield Across(everywhere, -spread, average)
            yield Within.of(spread, chances[ambiguous], q.groups.concentration)


def with_counts(rows: Rows, family: Family, at: OwnComponents, counts: np.ndarray) -> Rows:
    """Rows that stand for the fitted ones, reweighted to give each component its count.

    The missing information is subtracted from that of the count. Where few rows observe a
    column, little is left, so an error of one row would matter. The weights are found by raking.
    """
    chances = DataPass(rows, family).each_row(at, bodies.probabilities)
    weight = np.array(rows.weights)
    ratio = np.ones(chances.shape[1])
    for _ in range(_RAKING_STEPS):
        ratio[: len(counts)] = (counts + 1e-9) / (weight @ chances[:, : len(counts)] + 1e-9)
        weight *= chances @ np.clip(ratio, 0.5, 2)
    return replace(rows, weight=weight)
