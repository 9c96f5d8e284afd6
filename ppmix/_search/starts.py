"""Where a fit begins: partitions of a sample, or what the user gives."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial.distance import cdist

from ppmix._search import classes
from ppmix._sweep.data_pass import DataPass
from ppmix.data.cuts import partition
from ppmix.data.kmeans import kmeans
from ppmix.data.lines import adjusted
from ppmix.data.residuals import parts, reliable_weights
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary, filled
from ppmix.families import Family, LinearLowRank
from ppmix.families.abilities import Ellipsoids, Regresses
from ppmix.families.records import OwnComponents, OwnStatistics, owners

_FEWEST_ROWS = 4  # in a part that starts a component of its own

#: A trial begins from statistics, or from components that are yet to be swept.
Start = OwnComponents | OwnStatistics


@dataclass(frozen=True)
class Starts:
    """Makes starts for one model from one sample of the rows. Each is a pass with given labels."""

    sample: Rows
    summary: Summary
    family: Family
    n_classes: int
    rng: np.random.Generator
    parts: np.ndarray | None = None  # of the sample, if the summary has cut it

    @cached_property
    def embedded(self) -> tuple[np.ndarray, Summary]:
        """The sample in the family's coordinates, and its summary there."""
        x = self.family.coordinates(self.sample)
        if x is self.sample.x:
            return x, self.summary
        return x, self.family.embedded_summary(Rows(x, self.sample.weight), self.summary)

    @cached_property
    def _points(self) -> np.ndarray:
        """The embedded sample. Under shared slopes it is adjusted, or batches would be clusters."""
        x, family, kinds = self.embedded[0], self.family.of_amounts, self.family.kinds
        if not (isinstance(family, LinearLowRank) and family.is_tied and family.n_slopes):
            return x
        rows = self.sample if kinds is None else kinds.take_amounts(self.sample)
        cells = family.embed(adjusted(rows, family.basis))
        return np.column_stack([cells, x[:, cells.shape[1] :]])

    def by_cuts(self, most: int) -> OwnStatistics:
        """The parts that cuts find, after one cluster for each labelled class."""
        sample, n_classes, label = self.sample, self.n_classes, self._labels()
        free = np.flatnonzero(label < 0)
        if most == n_classes or not free.size:
            return self.from_labels(sample, n_classes)
        part = self._parts(free)
        size = np.bincount(part + 1, sample.weights[free])[1:]
        n_own = int(np.clip(np.sum(size >= _FEWEST_ROWS), 1, most - n_classes))
        rank = np.argsort(np.argsort(-size, kind="stable"))
        # Stray rows start together, as the noise or as one broad component.
        label[free] = np.where(part < 0, -1, n_classes + np.minimum(rank, n_own)[part])
        k = n_classes + n_own
        if self.family.noise is None and n_own < len(size):
            k = min(k + 1, most)
            label = np.minimum(label, k - 1)
        return self.from_labels(replace(sample, label=label), k)

    def _parts(self, free: np.ndarray) -> np.ndarray:
        own = self.summary
        are_of_residuals = own.basis is not None or own.has_errors
        known = self.parts if len(free) == len(self.sample) else None
        if isinstance(self.family, Regresses):
            if known is not None and are_of_residuals:
                return known
            return parts(self.sample.take(free), own.basis, own.spread, own.resolution**2 / 12)
        kinds = self.family.kinds
        if kinds is not None and not (kinds.numeric.size or kinds.counts.size or self.n_classes):
            # Levels have no gaps to cut at, and their own splits find what k-means has missed.
            return np.zeros(len(free), int)
        x, summary = self._points, self.embedded[1]
        if known is not None and x is self.sample.x and not are_of_residuals:
            return known
        return partition(x[free], self.sample.weights[free], summary.resolution**2 / 12)

    def by_kmeans(self, k: int) -> OwnStatistics:
        """The same for k-means clusters."""
        sample, n_classes, label = self.sample, self.n_classes, self._labels()
        x = self.standardised(self._points)
        free = np.flatnonzero(label < 0)
        if k > n_classes and free.size:
            weight = sample.weights
            if self.summary.has_errors:
                weight = reliable_weights(sample, self.summary.spread)
            label[free] = n_classes + kmeans(x[free], weight[free], k - n_classes, self.rng)
        return self.from_labels(replace(sample, label=label), k)

    def from_labels(self, rows: Rows, k: int) -> OwnStatistics:
        """The statistics of rows with these labels. The family places -1, and k is the noise."""
        known = rows.sample(len(self.sample) + 1, self.rng)
        return DataPass(rows, self.family)(self.family.guess(known, k, self.summary))

    def at_means(self, means: np.ndarray) -> Start:
        if isinstance(self.family, Ellipsoids):
            return self._owned(self.family.at_means(means, self.summary), None)
        with np.errstate(invalid="ignore", divide="ignore"):
            centres = self.family.embed(means)
        if not np.isfinite(centres).all():
            name = type(self.family).__name__
            raise ValueError(f"init holds means that {name} components cannot have.")
        x, centres = (self.standardised(at) for at in (self.embedded[0], centres))
        return self.from_clusters(cdist(x, centres).argmin(1), len(means))

    def from_clusters(
        self, cluster: np.ndarray, k: int, owner: np.ndarray | None = None
    ) -> OwnStatistics:
        """From a cluster for each row of the sample. A labelled row stays in its class."""
        label = self._labels()
        if owner is None and self.n_classes:
            order, owner = classes.matched(classes.tally(self.sample, cluster, k, self.n_classes))
            cluster = np.argsort(order)[cluster]
        is_allowed = (label < 0) | (owners(owner, k, self.n_classes)[cluster] == label)
        stats = self.from_labels(
            replace(self.sample, label=np.where(is_allowed, cluster, label)), k
        )
        return stats._replace(at=stats.at._replace(owner=owner))

    def like(
        self,
        weight: np.ndarray,
        means: np.ndarray,
        covariances: np.ndarray,
        owner: np.ndarray | None,
    ) -> Start:
        """From the components of another fit, for `Ellipsoids`. `covariances` are blocks."""
        assert isinstance(self.family, Ellipsoids)
        return self._owned(self.family.like(weight, means, covariances), owner)

    def from_partition(self, rows: Rows, cluster: np.ndarray, k: int) -> OwnStatistics:
        """From a user's cluster for each of all the rows, or -1."""
        owner = None
        if self.n_classes:
            order, owner = classes.matched(classes.tally(rows, cluster, k, self.n_classes))
            cluster = np.r_[np.argsort(order), -1][cluster].astype(cluster.dtype)
        stats = self.from_labels(replace(rows, label=cluster), k)
        return stats._replace(at=stats.at._replace(owner=owner))

    def _owned(self, at: OwnComponents, owner: np.ndarray | None) -> OwnComponents:
        """With these owners, or else with those that the labelled rows show."""
        if owner is None and self.n_classes:
            table = classes.claims(self.sample, self.family, at, self.n_classes)
            order, owner = classes.matched(table)
            at = at.take(order)
        return at._replace(owner=owner)

    def standardised(self, embedded: np.ndarray) -> np.ndarray:
        """Embedded rows in units of the spread within clusters, with 0 in the missing cells."""
        summary = self.embedded[1]
        return (filled(embedded, summary.centre) - summary.centre) / np.sqrt(summary.spread)

    def _labels(self) -> np.ndarray:
        label = self.sample.label
        return np.full(len(self.sample), -1) if label is None else label.copy()
