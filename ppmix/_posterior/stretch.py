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

    `fewest_rows` (K,) is what the least observed entry of each mean rests on, with its prior.
    """
    size = len(information.q.scale)
    own, coupled = np.zeros(size), np.arange(size)
    if size > most_coupled:
        for term in information.terms():
            np.add.at(own, term.where, term.diagonal())
        coupled = np.sort(np.argsort(-own)[: min(most_coupled, np.count_nonzero(own > 1e-4))])
        own[coupled] = 0
    place = np.full(size, -1)
    place[coupled] = np.arange(len(coupled))
    curvature = np.eye(len(coupled))
    for term in information.terms():
        term.subtract_from(curvature, place)

    # Along a ridge, or beside a mode, no direction is left with less than one row's curvature.
    one_row = np.minimum(information.q.scale**2, 1)
    if fewest_rows is not None:
        means = information.q.cut(np.arange(size)).means
        one_row[means] *= np.minimum(fewest_rows, 1)[:, None]
    values, vectors = np.linalg.eigh(curvature)
    along = np.maximum(np.abs(values), one_row[coupled] @ vectors**2) ** -0.5
    diagonal = np.maximum(np.abs(1 - own), one_row) ** -0.5
    log_det = np.log(along).sum() + np.log(diagonal).sum()
    return Stretch(diagonal, coupled, vectors * along @ vectors.T, float(log_det))
