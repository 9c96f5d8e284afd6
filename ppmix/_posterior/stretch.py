"""(I - M)^(-1/2), for the missing information M."""

from typing import NamedTuple

import numpy as np

from ppmix._posterior.information import MissingInformation


class Stretch(NamedTuple):
    """A symmetric matrix that is diagonal outside the `coupled` coordinates."""

    diagonal: np.ndarray  # (P,), 1 at the coupled ones
    coupled: np.ndarray  # (c,)
    matrix: np.ndarray  # (c, c)
    log_det: float

    def __call__(self, coordinates: np.ndarray) -> np.ndarray:
        stretched = coordinates * self.diagonal
        stretched[:, self.coupled] = coordinates[:, self.coupled] @ self.matrix
        return stretched


def stretch(
    information: MissingInformation, most_coupled: int, fewest_rows: np.ndarray | None = None
) -> Stretch:
    """The coordinates that miss the most are corrected jointly, and any others one by one.

    A coordinate on its own is stretched by (1 - M_ii)^(-1/2). `fewest_rows` (K,) is the number of
    rows, the prior's included, behind the least observed entry of each mean.
    """
    size = information.q.size
    missing = np.zeros(size)
    coupled = np.arange(size)
    if size > most_coupled:
        for term in information.terms():
            np.add.at(missing, term.where, term.diagonal())
        coupled = np.sort(
            np.argsort(-missing)[: min(most_coupled, np.count_nonzero(missing > 1e-4))]
        )
        missing[coupled] = 0
    place = np.full(size, -1)
    place[coupled] = np.arange(len(coupled))
    curvature = np.eye(len(coupled))
    for term in information.terms():
        term.subtract_from(curvature, place)

    # Along a ridge, or beside a mode, no direction is left with less than one row's curvature.
    one_row = np.minimum(information.q.scale**2, 1)
    if fewest_rows is not None:
        means = information.q.index.means
        one_row[means] *= np.minimum(fewest_rows, 1)[:, None]
    values, vectors = np.linalg.eigh(curvature)
    factors = np.maximum(np.abs(values), one_row[coupled] @ vectors**2) ** -0.5
    diagonal = np.maximum(np.abs(1 - missing), one_row) ** -0.5
    log_det = np.log(factors).sum() + np.log(diagonal).sum()
    return Stretch(diagonal, coupled, vectors * factors @ vectors.T, float(log_det))
