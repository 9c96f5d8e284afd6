"""Markov chains over K, the assignments and the parameters, which all advance together.

A sweep is that of the telescoping sampler (Fruhwirth-Schnatter, Malsiner-Walli and Grun 2021):
update the clusters, draw K given the partition, add empty components from the prior, then draw
the weights and the assignments. That changes a large cluster only row by row, so each sweep also
proposes a split or a merge.
"""

import numpy as np
from scipy.special import softmax

from ppmix._k_posterior import cuts
from ppmix._k_posterior.components import Clusters, ComponentSampler
from ppmix._k_posterior.partitions import Partitions

N_CHAINS = 16
_WARMING_JUMPS = 3
_DISPLACED = 2  # clusters that some chains start without, and others with too many


class Chains:
    """`N_CHAINS` independent chains.

    Args:
        points: (N, m) standardised coordinates of the rows, in which clusters are cut.
        log_noise: (N,) ln of each row's density as noise, if the model has any.
        start: (N_CHAINS, N) a cluster for each row, or -1 for noise.
    """

    def __init__(
        self,
        components: ComponentSampler,
        partitions: Partitions,
        points: np.ndarray,
        log_noise: np.ndarray | None,
        start: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.components = components
        self.partitions = partitions
        self.points = points
        self.log_noise = log_noise
        self.rng = rng
        #: The sum of the components' `cost` so far.
        self.work = 0.0
        chain, slot = np.nonzero((start[:, :, None] == np.arange(start.max() + 1)).any(1))
        first = self._new(chain, start[chain] == slot[:, None])
        self.clusters = first._replace(theta=components.propose(first, chain >= 0)[0])

    def sweep(self, is_warming: bool) -> np.ndarray:
        """Advance, and return (N_CHAINS, most) p(K | partition), whose mean is p(K | x)."""
        if len(self.clusters.chain):
            for _ in range(_WARMING_JUMPS if is_warming else 1):
                self._split_or_merge(is_warming)
            if self.components.n_kinds > 1:
                self._change_kinds()
            theta = self.components.step(self.clusters, is_warming)
            self.clusters = self.clusters._replace(theta=theta)
        chances = softmax(self.partitions.log_joint(_count_table(self.clusters)), axis=1)
        k = 1 + _categorical(chances, self.rng)
        self._assign(k)
        # An empty component is drawn and scored, but not updated.
        self.work += self.components.cost * (len(self.clusters.chain) + k.sum() / 4 + N_CHAINS)
        return chances

    def _new(self, chain: np.ndarray, member: np.ndarray) -> Clusters:
        """Clusters of random kinds, whose theta is yet to be drawn."""
        kind = self.rng.integers(self.components.n_kinds, size=len(chain))
        return Clusters(chain, member, kind, np.zeros((len(chain), self.components.n_parameters)))

    def _assign(self, k: np.ndarray) -> None:
        """Fill each chain up to its K, and draw the weights and then each row's component."""
        n_rows = len(self.points)
        chain = np.repeat(np.arange(N_CHAINS), k - _sizes(self.clusters))
        empty = self._new(chain, np.zeros((len(chain), n_rows), bool))
        empty = empty._replace(theta=self.components.from_prior(chain, empty.kind))
        every = _by_chain(self.clusters.joined(empty))
        slot = _slots(every)
        prior = self.partitions.weights
        log_weight = _log_gamma(prior.concentration[k - 1][every.chain] + every.counts, self.rng)
        joint = np.full((N_CHAINS, k.max() + 1, n_rows), -np.inf)
        densities = self.components.log_densities(every)
        joint[every.chain, slot] = log_weight[:, None] + np.fmax(densities, -np.inf)  # not NaN
        if prior.noise_concentration is not None:
            n_noise = n_rows - np.bincount(every.chain, every.counts, N_CHAINS)
            log_share = _log_gamma(prior.noise_concentration[k - 1] + n_noise, self.rng)
            joint[:, -1] = log_share[:, None] + self.log_noise
        joint -= joint.max(1, keepdims=True)
        z = _categorical(np.exp(joint, out=joint), self.rng)
        every = every._replace(member=z[every.chain] == slot[:, None])
        self.clusters = every.take(np.flatnonzero(every.counts))

    def _change_kinds(self) -> None:
        """Offer each cluster another kind, with parameters to suit it."""
        old = self.clusters
        size = len(old.chain)
        both = old.joined(self._new(old.chain, old.member))
        theta, log_weight = self.components.propose(both, np.arange(2 * size) >= size)
        is_taken = self._accepts(log_weight[size:] - log_weight[:size])
        self.clusters = both._replace(theta=theta).take(np.arange(size) + size * is_taken)

    def _split_or_merge(self, is_warming: bool) -> None:
        """One reversible jump in each chain, between a whole of m rows and parts of m_1 and m_2.

        With t clusters beside the whole, a split picks it and two anchors with probability
        1 / ((t + 1) m (m - 1)), and a merge picks the parts and the same anchors with
        1 / ((t + 2) (t + 1) m_1 m_2).
        """
        old, rng = self.clusters, self.rng
        one, other = self._pairs()
        if not len(one):
            return
        chain = old.chain[one]
        moves = np.arange(len(one))
        is_split = one == other
        whole = old.member[one] | old.member[other]
        anchor = _categorical(old.member[one], rng)
        is_spare = np.arange(whole.shape[1]) != anchor[:, None]
        anchors = np.stack([anchor, _categorical(old.member[other] & is_spare, rng)])
        first, log_cut = cuts.cut(self.points, whole, anchors, old.member[one], is_split, rng)
        if is_warming:
            # A start's own cuts are most unlikely, which would keep them from being undone.
            log_cut = np.where(is_split, log_cut, 0)

        # The wholes, the first parts and the second parts; each is either current or proposed.
        three = self._new(np.tile(chain, 3), np.concatenate([whole, first, whole & ~first]))
        is_new = np.r_[~is_split, is_split, is_split]
        current = np.r_[one, one, other][~is_new]
        three.kind[~is_new] = old.kind[current]
        three.theta[~is_new] = old.theta[current]
        theta, log_weight = self.components.propose(three, is_new)
        log_weight = log_weight.reshape(3, -1)

        m, m_1, m_2 = three.counts.reshape(3, -1)
        rest = _count_table(old)[chain]
        rest[moves, _slots(old)[one]] = 0
        rest[moves, _slots(old)[other]] = 0
        gain = log_weight[1] + log_weight[2] - log_weight[0] - log_cut
        gain += self.partitions.log_prior(np.column_stack([rest, m_1, m_2]))
        gain -= self.partitions.log_prior(np.column_stack([rest, m]))
        gain += np.log(m * (m - 1) / ((np.count_nonzero(rest, axis=1) + 2) * m_1 * m_2))
        is_taken = self._accepts(np.where(is_split, gain, -gain))

        stays = np.ones(len(old.chain), bool)
        stays[np.r_[one[is_taken], other[is_taken]]] = False
        added = three._replace(theta=theta).take(is_new & np.tile(is_taken, 3))
        self.clusters = _by_chain(old.take(stays).joined(added))

    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Two clusters to merge, or one twice to split, in each chain where that can be done."""
        sizes = _sizes(self.clusters)
        is_split = self.rng.random(N_CHAINS) < 0.5
        slot = self.rng.integers(np.maximum(sizes, 1))
        further = np.where(is_split, 0, 1 + self.rng.integers(np.maximum(sizes - 1, 1)))
        offset = np.cumsum(sizes) - sizes
        has_enough = sizes >= np.where(is_split, 1, 2)
        one = (offset + slot)[has_enough]
        other = (offset + (slot + further) % np.maximum(sizes, 1))[has_enough]
        is_possible = (one != other) | (self.clusters.counts[one] > 1)
        return one[is_possible], other[is_possible]

    def _accepts(self, log_ratio: np.ndarray) -> np.ndarray:
        return -self.rng.standard_exponential(len(log_ratio)) < log_ratio


def starts(
    fitted: np.ndarray, points: np.ndarray, most: int, rng: np.random.Generator
) -> np.ndarray:
    """(N_CHAINS, N) the fit's assignments, or fewer clusters or more, so that slow mixing shows."""
    start = np.tile(fitted, (N_CHAINS, 1))
    for fewer, more in zip(start[0::4], start[1::4]):
        for _ in range(_DISPLACED):
            pair = rng.permutation(np.unique(fewer))[:2]
            fewer[fewer == pair[0]] = pair[-1]
            row = rng.integers(len(points))
            is_beyond = (points - points[row]) @ rng.standard_normal(points.shape[1]) >= 0
            more[is_beyond & (more == more[row])] = more.max() + 1
    return np.minimum(start, most - 1)


def _by_chain(clusters: Clusters) -> Clusters:
    return clusters.take(np.argsort(clusters.chain, kind="stable"))


def _sizes(clusters: Clusters) -> np.ndarray:
    """(N_CHAINS,) the number of clusters in each."""
    return np.bincount(clusters.chain, minlength=N_CHAINS)


def _slots(clusters: Clusters) -> np.ndarray:
    """(B,) each one's place in its chain, if they are sorted by chain."""
    return np.arange(len(clusters.chain)) - np.searchsorted(clusters.chain, clusters.chain)


def _count_table(clusters: Clusters) -> np.ndarray:
    """(N_CHAINS, slots) the rows in each cluster."""
    table = np.zeros((N_CHAINS, _sizes(clusters).max()), int)
    table[clusters.chain, _slots(clusters)] = clusters.counts
    return table


def _categorical(weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Indices along axis 1, drawn in proportion to the weights."""
    running = weight.cumsum(1)
    total = running[:, -1:]
    return (running <= rng.random(total.shape) * total).sum(1)


def _log_gamma(shape: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """ln of Gamma(shape, 1) draws, which does not underflow where the shape is tiny."""
    return np.log(rng.standard_gamma(shape + 1)) - rng.standard_exponential(len(shape)) / shape
