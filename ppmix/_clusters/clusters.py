"""A cut of the tree, and what it predicts."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppmix._clusters.pairs import measure_pairs
from ppmix._clusters.tree import Tree, build_tree, cut
from ppmix._fitted.density import Density
from ppmix._util.arguments import check_count
from ppmix._util.frozen import ReadOnly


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
    def weights(self) -> np.ndarray:
        """(C,), summing to 1 with the fit's `noise_weight`."""
        return self._summed(self.density.weights)

    def predict_proba(self, x: Any) -> np.ndarray:
        """(N, C) probabilities of the clusters, with a last column for any noise."""
        return self._summed(self.density.predict_proba(x))

    def predict(self, x: Any) -> np.ndarray:
        """(N,) most probable clusters, or classes. Noise is -1, or None beside classes."""
        best = self.predict_proba(x).argmax(1)
        if self.classes is None:
            return np.where(best == self.n_clusters, -1, best)
        plain = len(set(map(type, self.classes))) == 1 and np.isscalar(self.classes[0])
        return (np.array(self.classes) if plain else np.fromiter(self.classes, object))[best]

    def _summed(self, shares: np.ndarray) -> np.ndarray:
        """(..., K) shares of the components as (..., C). One more, the noise's, stays last."""
        sums = [shares[..., list(group)].sum(-1, keepdims=True) for group in self.members]
        return np.concatenate([*sums, shares[..., self.density.n_components :]], axis=-1)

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
    tree = build_tree(measure_pairs(density), counts, class_of)
    n_joins = tree.n_supported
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
