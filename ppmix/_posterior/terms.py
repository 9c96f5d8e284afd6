"""Terms of the missing information, in forms that need not hold their whole matrix.

`subtract_from(curvature, place)` takes a term from the matrix in which coordinate i has the row
`place[i]`, or none where that is -1.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array


class Outer(NamedTuple):
    """sign * vectors' vectors, at the coordinates `where`."""

    where: np.ndarray  # (p,) without repeats
    vectors: np.ndarray  # (n, p)
    sign: int = 1

    def diagonal(self) -> np.ndarray:
        return self.sign * np.einsum("np,np->p", self.vectors, self.vectors)

    def subtract_from(self, curvature: np.ndarray, place: np.ndarray) -> None:
        inside = place[self.where] >= 0
        at = place[self.where[inside]]
        vectors = self.vectors if inside.all() else self.vectors[:, inside]
        curvature[np.ix_(at, at)] -= self.sign * (vectors.T @ vectors)


class Products(NamedTuple):
    """The covariance of the scores c e_i e_j, summed over rows with e ~ Normal(m, P) in each block.

    By Isserlis' theorem, with Q = m m' + P / 2,

        Cov(e_i e_j, e_k e_l) = Q_ik P_jl + Q_il P_jk + Q_jk P_il + Q_jl P_ik.

    It has to be exact: of a column that few rows observe, it leaves next to nothing.
    """

    where: np.ndarray  # (B, p) the coordinate of each score; blocks may share one
    coefficient: np.ndarray  # (B, p) c
    left: np.ndarray  # (p,) i
    right: np.ndarray  # (p,) j
    moment: np.ndarray  # (n, B, b, b) Q, times the row's weight
    covariance: np.ndarray  # (n, B, b, b) P

    def diagonal(self) -> np.ndarray:
        moment = self.moment
        covariance = self.covariance
        half = np.einsum("nbii,nbjj->bij", moment, covariance)
        half += np.einsum("nbij,nbij->bij", moment, covariance)
        return (half + half.mT)[:, self.left, self.right] * self.coefficient**2

    def subtract_from(self, curvature: np.ndarray, place: np.ndarray) -> None:
        for block, places in enumerate(place[self.where]):
            inside = places >= 0
            at = places[inside]
            coefficient = self.coefficient[block, inside]
            left = self.left[inside]
            right = self.right[inside]
            moment = self.moment[:, block]
            covariance = self.covariance[:, block]
            for row, c, i, j in zip(at, coefficient, left, right):
                half = moment[:, i].T @ covariance[:, j] + moment[:, j].T @ covariance[:, i]
                curvature[row, at] -= c * coefficient * (half + half.T)[left, right]


Term = Outer | Products


class Across(NamedTuple):
    """own @ vectors, between the groups' own coordinates and those at `where`."""

    where: np.ndarray  # (p,)
    own: csr_array  # (G x K, n)
    vectors: np.ndarray  # (n, p)

    def add_to(self, across: np.ndarray, place: np.ndarray) -> None:
        """To the (G x K, c) matrix in which coordinate i has the column `place[i]`, if any."""
        inside = place[self.where] >= 0
        touched = np.flatnonzero(np.diff(self.own.indptr))
        at = np.ix_(touched, place[self.where[inside]])
        across[at] += self.own[touched] @ self.vectors[:, inside]


class Within(NamedTuple):
    """Among each group's own coordinates."""

    blocks: np.ndarray  # (G, K, K)

    @classmethod
    def of(cls, own: csr_array, chances: np.ndarray, concentration: np.ndarray) -> "Within":
        """The sum of diag(r) - r r' over each group's rows, in the units of (G, K) Gammas.

        `own` has the rows' weighted responsibilities, as `Across` has them.
        """
        n_groups, k = concentration.shape
        products = (own @ chances).reshape(n_groups, k, k)
        covariance = products.sum(2, keepdims=True) * np.eye(k) - products
        return cls(covariance / np.sqrt(concentration)[:, None])
