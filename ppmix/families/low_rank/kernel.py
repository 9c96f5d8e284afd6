"""The arithmetic of factor analysers on a chunk of rows, which is linear in d.

With y a row less the origin, T = diag(E tau) and H = E A T A', the best q(s | component) is

    Normal(V h, V),    V = (I + H_ss)^-1,    h = W' T y - H_s0,

and the row's bound is (E ln|T / 2 pi| + ln|V| - y' T y + 2 mean' T y - H_00 + h' V h) / 2.
The sums are those of a regression of y on u = (1, s): "design" is sum E u u', "cross" is
sum E u y' and "squares" is sum E y^2.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppmix.families.low_rank.records import Analysers, moved
from ppmix.families.records import Array, Chunk, Holes, Namespace


class Terms(NamedTuple):
    origin: Array  # (d,)
    coefficients: Array  # (K, 1 + R, d), with the means less the origin
    weighted: Array  # (K, 1 + R, d) A T
    precision: Array  # (K, d)
    log_scale: Array  # (K, d) ln(tau / 2 pi)
    constant: Array  # (K, 1) twice the part of the bound that is the same for every row
    doubt: Array  # (K, 1 + R, 1 + R)
    # For complete rows
    pull: Array = None  # (K, R, 1) H_s0
    covariance: Array = None  # (K, R, R) V
    # For incomplete rows
    products: Array = None  # (K, d, (1 + R)^2) tau_j A_j A_j'


class Scored(NamedTuple):
    terms: Terms
    y: Array  # (rows, d), with 0 in the missing cells
    regressors: Array  # (K, 1 + R, rows) E u
    covariance: Array  # V: (K, R, R), or (K, rows, R, R) for incomplete rows


def prepare(at: Analysers, rounding: np.ndarray, holes: Holes) -> tuple["Complete", Terms]:
    """`rounding` is the (d,) variance of the dither."""
    coefficients = moved(at.coefficients, -at.origin)
    weighted = coefficients * at.precision[:, None]
    log_scale = np.log(at.precision / (2 * np.pi))
    constant = (at.log_gap - at.precision @ rounding)[:, None]
    terms = Terms(at.origin, coefficients, weighted, at.precision, log_scale, constant, at.doubt)
    if holes is not Holes.NONE:
        products = np.einsum("kaj,kbj->kjab", weighted, coefficients)
        return Incomplete(), terms._replace(products=products.reshape(*at.precision.shape, -1))
    gram = weighted @ coefficients.mT + at.doubt
    inner = np.eye(at.loadings.shape[1]) + gram[:, 1:, 1:]
    own = log_scale.sum(1) - np.linalg.slogdet(inner)[1] - gram[:, 0, 0]
    return Complete(), terms._replace(
        constant=constant + own[:, None], pull=gram[:, 1:, :1], covariance=np.linalg.inv(inner)
    )


@dataclass(frozen=True)
class Complete:
    """For rows with every cell, which share one V."""

    sums_weights = False

    def score(
        self, xp: Namespace, terms: Terms, chunk: Chunk, offset: Array
    ) -> tuple[Array, Scored]:
        y = chunk.x - terms.origin
        projected, distance = _projected(terms, y)
        pull = projected - terms.pull
        factors = terms.covariance @ pull
        bound = (terms.constant - distance + (pull * factors).sum(1)) / 2
        return offset + bound, Scored(terms, y, _with_ones(xp, factors), terms.covariance)

    def sums(self, xp: Namespace, scored: Scored, chunk: Chunk, weight: Array) -> dict[str, Array]:
        weighted = scored.regressors * weight[:, None]
        spread = weight.sum(1)[:, None, None] * _bordered(xp, scored.covariance)
        return {"design": weighted @ scored.regressors.mT + spread} | _seen(scored, weighted)

    def expected_rows(self, xp: Namespace, scored: Scored, chunk: Chunk) -> Array:
        return None

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        """The columns are left out: with few rows to a chunk, adding its sums would cost most."""
        return 8 * k + 64


@dataclass(frozen=True)
class Incomplete(Complete):
    """A missing cell is a latent, whose guide is its regression on the factors."""

    def score(
        self, xp: Namespace, terms: Terms, chunk: Chunk, offset: Array
    ) -> tuple[Array, Scored]:
        k, size, _ = terms.coefficients.shape
        seen = xp.where(xp.isnan(chunk.x), 0.0, 1.0)
        y = xp.where(xp.isnan(chunk.x), 0, chunk.x - terms.origin)
        projected, distance = _projected(terms, y)
        gram = (seen @ terms.products).reshape(k, len(y), size, size) + terms.doubt[:, None]
        inner = np.eye(size - 1) + gram[..., 1:, 1:]
        covariance = xp.linalg.inv(inner)
        pull = projected.mT - gram[..., 1:, 0]
        factors = (covariance * pull[..., None, :]).sum(-1)
        own = terms.log_scale @ seen.T - xp.linalg.slogdet(inner)[1] - gram[..., 0, 0]
        bound = (terms.constant + own - distance + (pull * factors).sum(-1)) / 2
        return offset + bound, Scored(terms, y, _with_ones(xp, factors.mT), covariance)

    def sums(self, xp: Namespace, scored: Scored, chunk: Chunk, weight: Array) -> dict[str, Array]:
        terms, regressors = scored.terms, scored.regressors.mT
        k, size, d = terms.coefficients.shape
        design = regressors[..., None] * regressors[..., None, :] + _bordered(xp, scored.covariance)
        design = design * weight[..., None, None]
        # Each column's design, over the rows that lack it.
        holes = xp.where(xp.isnan(chunk.x), 1.0, 0.0)
        lacking = (holes.T @ design.reshape(k, len(holes), -1)).reshape(k, d, size, size)
        cross = xp.einsum("kjab,kbj->kaj", lacking, terms.coefficients)
        squares = (cross * terms.coefficients).sum(1) + lacking[..., 0, 0] / terms.precision
        seen = _seen(scored, scored.regressors * weight[:, None])
        return {
            "design": design.sum(1),
            "cross": seen["cross"] + cross,
            "squares": seen["squares"] + squares,
        }

    def expected_rows(self, xp: Namespace, scored: Scored, chunk: Chunk) -> Array:
        """(K, d, rows)."""
        return scored.terms.coefficients.mT @ scored.regressors + scored.terms.origin[:, None]

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return 64 * k + d // 4


def _projected(terms: Terms, y: Array) -> tuple[Array, Array]:
    """(K, R, rows) W' T y, and (K, rows) y' T y - 2 mean' T y."""
    k, size, d = terms.weighted.shape
    projected = (terms.weighted.reshape(k * size, d) @ y.T).reshape(k, size, len(y))
    return projected[:, 1:], terms.precision @ (y * y).T - 2 * projected[:, 0]


def _seen(scored: Scored, weighted: Array) -> dict[str, Array]:
    """The observed cells' sums, from the (K, 1 + R, rows) weighted regressors."""
    k, size, n = weighted.shape
    cross = (weighted.reshape(k * size, n) @ scored.y).reshape(k, size, -1)
    return {"cross": cross, "squares": weighted[:, 0] @ (scored.y * scored.y)}


def _with_ones(xp: Namespace, factors: Array) -> Array:
    k, _, n = factors.shape
    return xp.concatenate([xp.ones((k, 1, n)), factors], axis=1)


def _bordered(xp: Namespace, covariance: Array) -> Array:
    """The covariance of (1, s), from that of s."""
    place = np.eye(covariance.shape[-1] + 1)[1:]
    return place.T @ covariance @ place
