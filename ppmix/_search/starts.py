"""Where a fit begins: partitions of a sample, or what the user gives."""

from dataclasses import dataclass, replace

import numpy as np

from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.cuts import partition
from ppmix.data.kmeans import centres, isolation, kmeans
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary, filled
from ppmix.guides import Components, Observation, Statistics

_TRIMMED_SHARE = 0.15
_NOISE_WEIGHT = 0.05
_FEWEST_ROWS = 4  # in a part that starts a component of its own


@dataclass(frozen=True)
class Starts:
    """Makes starts for one model from one sample of the rows."""

    sample: Rows
    summary: Summary
    observation: Observation
    n_classes: int
    robust: bool  # keep outliers from capturing the seeds
    rng: np.random.Generator

    def by_cuts(self, most: int) -> Statistics:
        """The statistics of the parts that cuts find, after one cluster for each labelled class."""
        sample, n_classes = self.sample, self.n_classes
        label = np.full(len(sample), -1) if sample.label is None else sample.label.copy()
        free = np.flatnonzero(label < 0)
        if most == n_classes or not free.size:
            return self.from_labels(sample, n_classes)
        part = partition(sample.x[free], sample.weights[free], self.summary.resolution**2 / 12)
        size = np.bincount(part + 1, sample.weights[free])[1:]
        n_own = int(np.clip(np.sum(size >= _FEWEST_ROWS), 1, most - n_classes))
        rank = np.argsort(np.argsort(-size, kind="stable"))
        # Stray rows start together, as the noise or as one broad component.
        label[free] = np.where(part < 0, -1, n_classes + np.minimum(rank, n_own)[part])
        k = n_classes + n_own
        if self.observation.noise is None and n_own < len(size):
            k = min(k + 1, most)
            label = np.minimum(label, k - 1)
        return self.from_labels(replace(sample, label=label), k)

    def by_kmeans(self, k: int) -> Statistics:
        """The same for k-means clusters, in units of the spread within clusters."""
        sample, n_classes, centre = self.sample, self.n_classes, self.summary.centre
        x = (filled(sample.x, centre) - centre) / np.sqrt(self.summary.spread)
        label = np.full(len(x), -1) if sample.label is None else sample.label.copy()
        free = np.flatnonzero(label < 0)
        if self.robust and len(free) * (1 - _TRIMMED_SHARE) > max(k, 20):
            distance = isolation(x[free], rank=5)
            crowded = distance <= np.quantile(distance, 1 - _TRIMMED_SHARE)
            # Only rows that are far from any crowd start as noise; the rest join a cluster.
            if self.observation.noise is not None:
                label[free[~crowded & (distance > 6 * np.median(distance))]] = k
            free = free[crowded]
        if k > n_classes and free.size:
            label[free] = n_classes + kmeans(x[free], sample.weights[free], k - n_classes, self.rng)
        return self.from_labels(replace(sample, label=label), k)

    def from_labels(self, rows: Rows, k: int) -> Statistics:
        """The statistics of rows with these labels; -1 goes to the nearest, and k to the noise."""
        assert rows.label is not None
        known = rows.sample(len(self.sample) + 1, self.rng)
        assert known.label is not None
        chosen = (known.label >= 0) & (known.label < k)
        present, compact = np.unique(known.label[chosen], return_inverse=True)
        means = np.tile(self.summary.centre, (k, 1))
        if present.size:
            x = filled(known.x[chosen], self.summary.centre) - self.summary.centre
            means[present] += centres(x, known.weights[chosen], compact)
        return DataPass(rows, self.observation)(self.at_means(means))

    def at_means(self, means: np.ndarray) -> Components:
        diagonal = blocks.from_diagonal(1 / self.summary.spread, self.observation.block_size)
        precision = np.broadcast_to(diagonal, (len(means), *diagonal.shape))
        return self._with_noise(
            Components.gaussian(np.full(len(means), 1 / len(means)), means, precision)
        )

    def like(self, weight: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> Components:
        """The Gaussians of another fit, in this model's structure. `covariances` are blocks."""
        precision = blocks.inverse(blocks.resized(covariances, self.observation.block_size))
        return self._with_noise(Components.gaussian(weight, means, precision))

    def _with_noise(self, components: Components) -> Components:
        noisy = self.observation.noise is not None
        return components._replace(log_noise=float(np.log(_NOISE_WEIGHT)) if noisy else None)
