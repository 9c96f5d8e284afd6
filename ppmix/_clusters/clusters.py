"""A cut of the tree, and what it predicts."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppmix._clusters import bodies
from ppmix._clusters.pairs import measure_pairs
from ppmix._clusters.tree import Tree, build_tree, cut, tree_of_classes
from ppmix._fitted.density import Density
from ppmix._fitted.record import Fitted
from ppmix._util.arguments import check_count, check_numbers
from ppmix._util.frozen import ReadOnly
from ppmix.families.abilities import Differentiates, Ellipsoids

# In the multiplications of a large factorisation.
_CELL_WORK = 500
_JOIN_WORK = 1000
_MOST_QUICK_WORK = 10**10


@dataclass(frozen=True, eq=False, repr=False)
class Clusters(ReadOnly):
    """The components of a fit, joined into C clusters.

    Attributes:
        members: each cluster's components. Labelled classes come first, then the other clusters
            in the order of their first components.
        classes: with labels, the name of each column of `predict_proba`.
        linkage: the whole tree in SciPy's format. Row t joins two nodes into node K + t, and gives
            its height and its number of components. The first K - C rows make these clusters.
            Labelled classes are never joined, so each has a root of its own.
        density: the fit's predictive mixture.
    """

    members: tuple[tuple[int, ...], ...]
    classes: tuple[Hashable, ...] | None
    linkage: np.ndarray
    density: Density

    @property
    def n_clusters(self) -> int:
        return len(self.members)

    @property
    def of_components(self) -> np.ndarray:
        """(K,) the number of each component's cluster."""
        numbers = np.empty(self.density.n_components, int)
        for number, group in enumerate(self.members):
            numbers[list(group)] = number
        return numbers

    @property
    def names(self) -> tuple[Hashable, ...]:
        """What `predict` calls each column of `predict_proba`."""
        noise = () if self.density.noise is None else (-1,)
        return self.classes or (*range(self.n_clusters), *noise)

    @property
    def weights(self) -> np.ndarray:
        """(C,), summing to 1 with the fit's `noise_weight`."""
        return np.bincount(self.of_components, self.density.weights)

    def predict_proba(self, x: Any, **extras: Any) -> np.ndarray:
        """(N, C) probabilities of the clusters, with a last column for any noise."""
        return self._each_row(x, bodies.Probabilities, extras)

    def predict(self, x: Any, **extras: Any) -> np.ndarray:
        """(N,) most probable clusters, or classes. Noise is -1, or None beside classes."""
        names = self.names
        best, _ = self.most_probable(x, **extras)
        plain = len(set(map(type, names))) == 1 and np.isscalar(names[0])
        return (np.array(names) if plain else np.fromiter(names, object))[best]

    def most_probable(self, x: Any, **extras: Any) -> tuple[np.ndarray, np.ndarray]:
        """The (N,) argmax and (N,) max of `predict_proba`, which is never held for all rows."""
        best, probability = self._each_row(x, bodies.MostProbable, extras).T
        return best.astype(int), probability

    def outlier_score(self, x: Any, min_weight: float = 0.05, **extras: Any) -> np.ndarray:
        """(N,) minus the log density under the clusters whose weight is at least `min_weight`.

        Anomalies that are alike get components of their own, under which they are ordinary.
        """
        check_numbers("min_weight", min_weight, low=0, inclusive=True)
        weights = self.weights
        if min_weight > weights.max():
            raise ValueError(
                f"min_weight must be at most {weights.max():.3g}, the weight of the largest "
                f"cluster, not {min_weight}."
            )
        kept = np.flatnonzero(weights[self.of_components] >= min_weight)
        large = replace(self.density, components=self.density.components.take(kept))
        return large.outlier_score(x, **extras)

    def _each_row(
        self, x: Any, body: type[bodies.Probabilities], extras: dict[str, Any]
    ) -> np.ndarray:
        noise = () if self.density.noise is None else (self.n_clusters,)
        cluster_of = (*self.of_components.tolist(), *noise)
        return self.density.each_row(self.density.rows(x, **extras), body(cluster_of))

    def __repr__(self) -> str:
        return f"Clusters({self.n_clusters} of {self.density.n_components} components)"


def find_clusters(
    density: Density,
    counts: np.ndarray,
    class_of: np.ndarray,
    names: tuple[Hashable, ...] | None,
    n_clusters: int | None = None,
) -> Clusters:
    """Join the components of a predictive density.

    Args:
        counts: (K,) the rows that each component holds.
        class_of: (K,) each component's class, as an index into `names`; -1 where it has none.
        names: of the labelled classes, then enough for the components that have none.
        n_clusters: where to cut the tree. None cuts it where the fit says.
    """
    k = density.n_components
    if k == 1 or (class_of >= 0).all():
        tree = tree_of_classes(class_of)
    else:
        tree = build_tree(measure_pairs(density), counts, class_of)
    # Lines that meet at the covariates' centre may part anywhere else, and Gaussians cannot tell
    # whether components of the user's own shape belong together.
    is_unknown = density.extras.n_covariates or isinstance(density.family, Differentiates)
    n_joins = tree.n_forced if is_unknown else tree.n_supported
    if n_clusters is not None:
        _check_reachable(n_clusters, tree, k)
        n_joins = k - int(n_clusters)

    def place(group: list[int]) -> tuple[bool, int, int]:
        label = int(class_of[group].max())
        return label < 0, label, group[0]

    members = tuple(map(tuple, sorted(cut(tree.linkage, k, n_joins), key=place)))
    if names is not None:
        noise = () if density.noise is None else (None,)
        names = names[: len(members)] + noise
    return Clusters(members, names, tree.linkage, density)


def is_quick(fit: Fitted) -> bool:
    """Whether the clusters are found within about a second, so that printing may wait for them."""
    k = fit.n_components
    classes = fit.component_classes
    if k == 1 or (classes is not None and classes.max() < len(fit.census.labelled)):
        return True
    family = fit.density.family.of_amounts
    d = 1 if family is None else family.n_columns
    block = family.block_size if isinstance(family, Ellipsoids) else d
    # Each pair factorises its blocks, and each of the K joins looks at every pair.
    return k**2 * (d * block * (block + _CELL_WORK) + k * _JOIN_WORK) <= _MOST_QUICK_WORK


def _check_reachable(n_clusters: int, tree: Tree, k: int) -> None:
    check_count("n_clusters", n_clusters)
    most = k - tree.n_forced
    fewest = k - len(tree.linkage)
    if n_clusters > most:
        reason = ", and those of one class stay together" if tree.n_forced else ""
        raise ValueError(
            f"n_clusters must be at most {most}, not {n_clusters}: the fit has K = {k} "
            f"components{reason}. For more, fit with a larger n_components."
        )
    if n_clusters < fewest:
        raise ValueError(
            f"n_clusters must be at least {fewest}, not {n_clusters}: the labels hold {fewest} "
            "classes, which are never joined."
        )
