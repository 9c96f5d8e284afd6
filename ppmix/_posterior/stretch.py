"""A root of (I - M)^-1, for the missing information M."""

from typing import NamedTuple

import numpy as np

from ppmix._posterior.charts.groups import GroupsChart
from ppmix._posterior.information import MissingInformation
from ppmix._posterior.terms import Across, Within

# Entries between the groups' own coordinates and the coupled ones. A few copies are held.
_MOST_ACROSS = 10**7


class Following(NamedTuple):
    """The distribution of each group's own coordinates, given the coupled ones."""

    root: np.ndarray  # (G, K, K) the symmetric root of their covariance
    slopes: np.ndarray  # (G, K, c) of their mean


class Stretch(NamedTuple):
    """A symmetric matrix that is diagonal outside the `coupled` coordinates; and any groups'."""

    diagonal: np.ndarray  # (P,), 1 at the coupled ones
    coupled: np.ndarray  # (c,)
    matrix: np.ndarray  # (c, c)
    log_det: float
    groups: Following | None = None

    def __call__(self, coordinates: np.ndarray) -> np.ndarray:
        """Of (n, P) coordinates, after which the groups' own may follow."""
        size = len(self.diagonal)
        stretched = coordinates.copy()
        stretched[:, :size] *= self.diagonal
        stretched[:, self.coupled] = coordinates[:, self.coupled] @ self.matrix
        if self.groups is not None and coordinates.shape[1] > size:
            root, slopes = self.groups
            own = root @ coordinates[:, size:].T.reshape(*root.shape[:2], -1)
            own += slopes @ stretched[:, self.coupled].T
            stretched[:, size:] = own.reshape(-1, len(coordinates)).T
        return stretched

    def variances(self, where: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """(n,) of quantities with (n, p) gradients in the coordinates `where`."""
        coupled = np.isin(where, self.coupled)
        jointly = gradients[:, coupled] @ self.matrix[np.searchsorted(self.coupled, where[coupled])]
        return (jointly**2).sum(1) + gradients**2 @ np.where(coupled, 0, self.diagonal[where] ** 2)


def stretch(
    information: MissingInformation, most_coupled: int, fewest_rows: np.ndarray | None = None
) -> Stretch:
    """The coordinates that miss the most are corrected jointly, and any others one by one.

    A coordinate on its own is stretched by (1 - M_ii)^(-1/2). `fewest_rows` (K,) is the number of
    rows, the prior's included, behind the least observed entry of each mean.
    """
    q = information.q
    coupled, missing = _most_missing(information, most_coupled)
    place = np.full(q.size, -1)
    place[coupled] = np.arange(len(coupled))
    curvature = np.eye(len(coupled))
    n_groups, k = (0, 0) if q.groups is None else q.groups.concentration.shape
    across = np.zeros((n_groups * k, len(coupled)))
    within = np.zeros((n_groups, k, k))
    for term in information.terms():
        if isinstance(term, Across):
            term.add_to(across, place)
        elif isinstance(term, Within):
            within += term.blocks
        else:
            term.subtract_from(curvature, place)

    following = None
    log_det = 0.0
    if q.groups is not None:
        following, taken = _eliminated(q.groups, within, across.reshape(n_groups, k, -1))
        curvature -= taken
        log_det = np.linalg.slogdet(following.root)[1].sum()
    one_row = np.minimum(q.scale**2, 1)
    if fewest_rows is not None and q.numeric is not None:
        one_row[q.numeric.index.locations] *= np.minimum(fewest_rows, 1)[:, None, None]
    matrix = _inverse_root(curvature, one_row[coupled])
    diagonal = np.maximum(np.abs(1 - missing), one_row) ** -0.5
    log_det += np.linalg.slogdet(matrix)[1] + np.log(diagonal).sum()
    return Stretch(diagonal, coupled, matrix, float(log_det), following)


def _most_missing(information: MissingInformation, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates to couple, and the (P,) diagonal of M at the others."""
    q = information.q
    missing = np.zeros(q.size)
    if q.groups is not None:
        most = max(min(most, _MOST_ACROSS // q.groups.concentration.size), len(q.groups.where))
        missing[q.groups.where] = np.inf
    if q.size <= most:
        return np.arange(q.size), np.zeros(q.size)
    for term in information.terms():
        if not isinstance(term, Across | Within):
            np.add.at(missing, term.where, term.diagonal())
    coupled = np.sort(np.argsort(-missing)[: min(most, np.count_nonzero(missing > 1e-4))])
    missing[coupled] = 0
    return coupled, missing


def _eliminated(
    groups: GroupsChart, within: np.ndarray, across: np.ndarray
) -> tuple[Following, np.ndarray]:
    """How the groups follow the c coupled coordinates, and the (c, c) curvature that this takes.

    Those begin with the base measure, which the groups follow by B at given counts. With the
    (G, K, K) and (G, K, c) parts of M, and C = across + B, Schur's complement takes

        sum_g C' (I - within)^-1 C - B' B
    """
    k = within.shape[1]
    root = _inverse_root(np.eye(k) - within, np.minimum(1 / groups.concentration, 1))
    across[..., :k] += groups.following
    half = root @ across
    flat = half.reshape(-1, half.shape[2])
    taken = flat.T @ flat
    taken[:k, :k] -= (groups.following.mT @ groups.following).sum(0)
    return Following(root, root @ half), taken


def _inverse_root(curvature: np.ndarray, one_row: np.ndarray) -> np.ndarray:
    """Along a ridge, or beside a mode, no direction is left with less than one row's curvature."""
    values, vectors = np.linalg.eigh(curvature)
    least = np.vecdot(vectors.mT**2, one_row[..., None, :])
    factors = np.maximum(np.abs(values), least) ** -0.5
    return vectors * factors[..., None, :] @ vectors.mT
