"""The moves among latent classes, where every column is a category.

Given its rows, a class's evidence has a closed form. So a move's merit is what it adds to the bound
before any sweep, in nats.
"""

from functools import cached_property

import numpy as np
from scipy.special import entr, expit, gammaln

from ppmix._search.moves import deletions
from ppmix._search.settings import SETTINGS
from ppmix._search.sketch import Edit, Sketch
from ppmix._search.starts import Start, Starts
from ppmix._sweep.data_pass import DataPass
from ppmix.data.categories import normalised, one_hot, totals
from ppmix.data.rows import Rows
from ppmix.families.categorical import Categorical
from ppmix.families.elliptical.records import Components
from ppmix.families.product.records import Parts, PartSums
from ppmix.guides import Guide
from ppmix.guides.levels import LevelProbabilities

_POWER_STEPS = 4
_EM_STEPS = 4
_SPLITS_OF_EACH = 3
_SEEDS = 32
_SEED_ROWS = 4.0  # the copies of one row that a new class starts from
_REGAINED = 3.0  # the nats that a new class may lack until the others have made room for it


def factor_of(guide: Guide) -> LevelProbabilities | None:
    """The factor of the components, if they are nothing but levels under a conjugate prior."""
    own = [factor for factor in guide.factors if "weights" not in factor.roles]
    return own[0] if len(own) == 1 and isinstance(own[0], LevelProbabilities) else None


class LevelSketch(Sketch):
    """Each class lies at the shares of its rows at the F levels, in the chi-square metric.

    Attributes:
        at_levels: (K, F) each class's rows at each level.
    """

    def __init__(
        self, stats: PartSums, sample: DataPass, starts: Starts, factor: LevelProbabilities
    ) -> None:
        self.factor = factor
        self.at_levels = np.maximum(stats.sums[Categorical.role], 0)
        super().__init__(stats, sample, starts)

    def _embed(self) -> None:
        profile = self.at_levels / self.count[:, None]
        precision = np.broadcast_to(1 / self.factor.shares, profile.shape)[..., None, None]
        at = Components.gaussian(self.count / self.total, profile, precision)
        self.at = at._replace(group_offset=self.stats.at.group_offset)

    def levels_of(self, rows: Rows) -> np.ndarray:
        """(n, C), with F for an unknown one."""
        kinds = self.starts.family.kinds
        assert kinds is not None and kinds.categories is not None
        return kinds.categories.levels(np, rows.x)

    @cached_property
    def levels(self) -> np.ndarray:
        return self.levels_of(self.rows)

    def probabilities(self, at_levels: np.ndarray) -> np.ndarray:
        """(..., F) posterior means."""
        return normalised(self.factor.prior() + at_levels, self.factor.sizes)

    def worth(self, count: np.ndarray, at_levels: np.ndarray) -> np.ndarray:
        """ln count! + ln p(a class's rows): its term in the evidence of a partition."""
        return gammaln(count + 1) + self.factor.log_evidence(at_levels)

    def edit(
        self, merit: float, old: tuple[int, ...], count: np.ndarray, at_levels: np.ndarray
    ) -> Edit:
        """To m new classes with (m,) rows, of which (m, F) are at each level."""
        covariance = self.covariance[:1].repeat(len(count), 0)
        return Edit(merit, old, count, at_levels / count[:, None], covariance)

    def edited(self, edits: list[Edit]) -> Start:
        at = self._edited(edits)[0]
        q = self.factor.given(at.mean * (at.weight * self.total)[:, None])
        terms = {"probabilities": q.mean, "log_probabilities": q.log}
        log_noise = self.stats.at.log_noise
        return Parts(at.weight, at.log_weight, None, terms, log_noise, None, at.group_offset)


def shrinks(sketch: LevelSketch) -> list[Edit]:
    """Merges of each class with the two that explain its rows next best, and deletions."""
    k, count, at_levels = len(sketch.count), sketch.count, sketch.at_levels
    r = sketch.responsibility[:k]
    affinity = (r * sketch.weight) @ sketch.logits[:k].T
    np.fill_diagonal(affinity, -np.inf)
    nearest = np.argsort(-affinity, axis=1)[:, : min(2, k - 1)].tolist()
    pairs = sorted({(min(i, j), max(i, j)) for i in range(k) for j in nearest[i]})
    first, second = np.array(pairs).T
    apart = sketch.worth(count, at_levels) + sketch.entropy(r)
    both, at_both = count[first] + count[second], at_levels[first] + at_levels[second]
    merit = sketch.worth(both, at_both) + sketch.entropy(r[first] + r[second])
    merit += _price_of_weight(sketch.total, k - 1) - apart[first] - apart[second]
    edits = [
        sketch.edit(merit[n], pair, both[n, None], at_both[n, None]) for n, pair in enumerate(pairs)
    ]
    for edit in deletions(sketch, 0):
        # A deleted class no longer pays the KL of its probabilities.
        own = at_levels[list(edit.old)]
        kl = np.vdot(own, sketch.factor.given(own).log) - sketch.factor.log_evidence(own).sum()
        edits.append(edit._replace(merit=edit.merit + kl))
    return sorted(edits, key=lambda edit: -edit.merit)


def splits(sketch: LevelSketch) -> list[Edit]:
    """Each class's best split of the rows that it explains best, from m starts. Best first.

    EM starts across the first axes of a correspondence analysis of those rows. Each class has
    indicators of its own, so one sparse product serves all K.
    """
    k, f = sketch.at_levels.shape
    sizes = sketch.factor.sizes
    label = sketch.logits[:k].argmax(0)
    weight = sketch.rows.weights * (sketch.logits.argmax(0) < k)
    members = (label == np.arange(k)[:, None]) * weight
    size = members.sum(1) + 1e-9
    shown = one_hot(np.where(sketch.levels < f, sketch.levels + f * label[:, None], k * f), k * f)
    shown_by = shown.T

    def by_level(values: np.ndarray) -> np.ndarray:
        """(m, K, F) weighted sums of (m, n) values."""
        return (shown_by @ (values * weight).T).T.reshape(-1, k, f)

    def by_row(values: np.ndarray) -> np.ndarray:
        """(m, n) sums of (m, K, F) values over each row's class and levels."""
        return (shown @ values.reshape(-1, k * f).T).T

    def centred(scores: np.ndarray) -> np.ndarray:
        return scores - (scores @ members.T / size)[:, label]

    def halves(side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (2, m, K) rows in each, and the (2, m, K, F) at each level."""
        count, at_levels = side @ members.T, by_level(side)
        both = np.stack([size - count, count]), np.stack([whole - at_levels, at_levels])
        return np.maximum(both[0], 0), np.maximum(both[1], 0)

    whole = by_level(np.ones((1, len(label))))
    usual = sketch.probabilities(whole)
    scores = centred(sketch.starts.rng.standard_normal((_SPLITS_OF_EACH, len(label))))
    for _ in range(_POWER_STEPS):
        axes = by_level(scores)
        scores = centred(by_row(axes / usual - totals(axes, sizes).repeat(sizes, -1)))
    side = (scores > 0).astype(float)
    for _ in range(_EM_STEPS):
        count, at_levels = halves(side)
        one, other = sketch.probabilities(at_levels)
        log_odds = np.log1p(count[1]) - np.log1p(count[0])
        side = expit(log_odds[:, label] + by_row(np.log(other / one)))

    count, at_levels = halves(side)
    gain = sketch.worth(count, at_levels).sum(0) + _entropy(side) @ members.T
    gain -= sketch.worth(size, whole) + _price_of_weight(size.sum(), k)
    gain[count.min(0) < 1] = -np.inf
    edits = []
    for j in np.flatnonzero(np.isfinite(gain).any(0)).tolist():
        best = slice(None), gain[:, j].argmax(), j
        merit, scale = gain[:, j].max(), sketch.count[j] / size[j]
        # A split that loses on the sample may gain on all the rows, so it stays a likely one.
        merit /= max(1 - merit, 1)
        edits.append(sketch.edit(merit, (j,), scale * count[best], scale * at_levels[best]))
    return sorted(edits, key=lambda edit: -edit.merit)


def births(sketch: LevelSketch, data: DataPass) -> list[Edit]:
    """A class among the worst explained of all rows."""
    rows, misfit = data.least_likely(sketch.stats.at._replace(log_noise=None), SETTINGS.misfits)
    kept = slice(max(len(data.rows) // 10, 8))
    rows, total = rows.take(kept), data.rows.weights.sum()
    return _best_class(sketch, sketch.levels_of(rows), rows.weights, -misfit[kept], total)


def clumps(sketch: LevelSketch) -> list[Edit]:
    """A class where the sample is far denser than the fit expects."""
    weight = sketch.rows.weights
    return _best_class(sketch, sketch.levels, weight, sketch.log_density, weight.sum())


def _best_class(
    sketch: LevelSketch, levels: np.ndarray, weight: np.ndarray, log_p: np.ndarray, total: float
) -> list[Edit]:
    """Greedy EM: each candidate starts on one row, and climbs with the fit's density p held.

    Of `total` rows, all that a candidate reaches are among these.
    """
    shown = one_hot(levels, len(sketch.factor.shares))
    shown_by = shown.T
    seeds = sketch.starts.rng.permutation(len(levels))[:_SEEDS]
    count = np.full(len(seeds), _SEED_ROWS)
    at_levels = _SEED_ROWS * shown[seeds].toarray()
    for _ in range(_EM_STEPS):
        log_q = (shown @ np.log(sketch.probabilities(at_levels)).T).T
        r = expit(log_q - log_p + np.log(count / np.maximum(total - count, 1))[:, None])
        count, at_levels = r @ weight + 1e-9, (shown_by @ (r * weight).T).T
    gain = sketch.factor.log_evidence(at_levels) + (_entropy(r) - r * log_p) @ weight
    gain -= total * _entropy(np.minimum(count / total, 1))
    best = np.where(count < 1, -np.inf, gain).argmax()
    if count[best] < 1 or gain[best] < -_REGAINED:
        return []
    scale = sketch.total / total
    return [sketch.edit(gain[best], (), scale * count[[best]], scale * at_levels[[best]])]


def _price_of_weight(total: float, k: int) -> float:
    """What class k + 1 pays for its weight, under a flat prior and with the classes unnamed."""
    return float(np.log((total + k) / (k * (k + 1))))


def _entropy(chance: np.ndarray) -> np.ndarray:
    return entr(chance) + entr(1 - chance)
