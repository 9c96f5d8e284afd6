"""Linear response (Giordano, Broderick and Jordan 2015), applied to the guide's own draws.

In the coordinates of `Conjugate` the guide's curvature is I and the posterior's is I - M, where M
is the missing information. Stretching draws by (I - M)^(-1/2) corrects their covariance, keeps
their skew, and leaves an exact guide exact.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppmix.data.rows import Rows
from ppmix.posterior.conjugate import Conjugate
from ppmix.posterior.draws import Draws
from ppmix.posterior.information import MissingInformation
from ppmix.posterior.scatter import FreeScatter

#: The most coordinates that are corrected jointly. Any others are corrected one by one.
MOST_COUPLED = 1500
_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS = 200_000, 2000, 10**8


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


def stretch(information: MissingInformation, most_coupled: int = MOST_COUPLED) -> Stretch:
    size = len(information.q.scale)
    own, coupled = np.zeros(size), np.arange(size)
    if size > most_coupled:
        for term in information.terms():
            own[term.index] += term.sign * np.einsum("np,np->p", term.vectors, term.vectors)
        coupled = np.sort(np.argsort(-own)[: min(most_coupled, np.count_nonzero(own > 1e-4))])
        own[coupled] = 0
    place = np.full(size, -1)
    place[coupled] = np.arange(len(coupled))
    curvature = np.eye(len(coupled))
    for index, vectors, sign in information.terms():
        inside = place[index] >= 0
        at, vectors = place[index[inside]], vectors if inside.all() else vectors[:, inside]
        curvature[np.ix_(at, at)] -= sign * (vectors.T @ vectors)

    # Along a ridge, or beside a mode, no direction is left with less than one row's curvature.
    one_row = np.minimum(information.q.scale**2, 1)
    values, vectors = np.linalg.eigh(curvature)
    along = np.maximum(np.abs(values), one_row[coupled] @ vectors**2) ** -0.5
    diagonal = np.maximum(np.abs(1 - own), one_row) ** -0.5
    log_det = np.log(along).sum() + np.log(diagonal).sum()
    return Stretch(diagonal, coupled, vectors * along @ vectors.T, float(log_det))


def corrected_draws(
    q: Conjugate, rows: Rows, free: FreeScatter | None, n: int, rng: np.random.Generator
) -> Draws:
    size = int(np.clip(_MOST_CELLS // len(q.scale), _FEWEST_ROWS, _MOST_ROWS))
    widen = stretch(MissingInformation(q, q.guide.components(), standing_for(rows, size), free))
    plain = q.sample(n, rng)
    wide = widen(plain)
    draws = q.draws(wide)
    change = q.log_density(wide) - q.log_density(plain) + widen.log_det
    if free is not None:
        change += free.log_factor(np, draws.precisions)
    return draws._replace(log_ratio=draws.log_ratio + change)


def standing_for(rows: Rows, size: int) -> Rows:
    """About `size` of the rows, weighted to stand for them all."""
    sample = rows.sample(size, np.random.default_rng(0))
    return replace(sample, weight=sample.weights * (rows.weights.sum() / sample.weights.sum()))
