"""The arithmetic of factor analysers on a chunk of rows, which is linear in d.

With y a row less the origin, T = diag(E tau) and H = E A T A', the best q(s | component) is

    Normal(V h, V),    V = (I + H_ss)^-1,    h = W' T y - H_s0,

and the row's bound is (E ln|T / 2 pi| + ln|V| - y' T y + 2 mean' T y - H_00 + h' V h) / 2.
The sums are those of a regression of y on u = (1, s): "design" is sum E u u', "cross" is
sum E u y' and "squares" is sum E y^2.

With r whitened covariates, the m = 1 + r known regressors (1, c) take the place of the 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppmix.data.basis import Basis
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
    # For covariates
    centre: Array = None  # (p,)
    whitening: Array = None  # (r, p)
    # For complete rows
    gram: Array = None  # (K, 1 + R, m) the known regressors' columns of H
    covariance: Array = None  # (K, R, R) V
    # For incomplete rows
    products: Array = None  # (K, d, (1 + R)^2) tau_j A_j A_j'


class Scored(NamedTuple):
    terms: Terms
    y: Array  # (rows, d), with 0 in the missing cells
    regressors: Array  # (K, 1 + R, rows) E u
    covariance: Array  # V: (K, R, R), or (K, rows, R, R) for incomplete rows
    gain: Array = None  # for rows with errors


class Measured(NamedTuple):
    """Rows that each have a T of their own."""

    gram: Array  # (K, rows, 1 + R, 1 + R) A T A', or with the last two axes as one
    projected: Array  # (K, 1 + R, rows) A T y
    own: Array  # (K, rows) ln|T / 2 pi| - y' T y
    gain: Array = None


def prepare(
    at: Analysers, rounding: np.ndarray, holes: Holes, basis: Basis | None = None
) -> tuple["Complete", Terms]:
    """`rounding` is the (d,) variance of the dither."""
    coefficients = moved(at.coefficients, -at.origin)
    weighted = coefficients * at.precision[:, None]
    log_scale = np.log(at.precision / (2 * np.pi))
    constant = (at.log_gap - at.precision @ rounding)[:, None]
    terms = Terms(at.origin, coefficients, weighted, at.precision, log_scale, constant, at.doubt)
    m = 1
    if basis is not None:
        m += basis.rank
        terms = terms._replace(centre=basis.centre, whitening=basis.whitening[: basis.rank])
    if holes is not Holes.NONE:
        products = np.einsum("kaj,kbj->kjab", weighted, coefficients)
        return Incomplete(), terms._replace(products=products.reshape(*at.precision.shape, -1))
    gram = weighted @ coefficients.mT + at.doubt
    inner = np.eye(gram.shape[1] - m) + gram[:, m:, m:]
    own = log_scale.sum(1) - np.linalg.slogdet(inner)[1]
    return Complete(), terms._replace(
        constant=constant + own[:, None], gram=gram[..., :m], covariance=np.linalg.inv(inner)
    )


@dataclass(frozen=True)
class Complete:
    """For rows with every cell, which share one V."""

    sums_weights = False

    def score(
        self, xp: Namespace, terms: Terms, chunk: Chunk, offset: Array
    ) -> tuple[Array, Scored]:
        y = chunk.x - terms.origin
        known = _known(xp, terms, chunk)
        distance = terms.precision @ (y * y).T
        regressors, explained = _explained(
            xp,
            known,
            _projected(terms, y),
            terms.gram @ known,
            lambda pull: terms.covariance @ pull,
        )
        bound = (terms.constant - distance + explained) / 2
        return offset + bound, Scored(terms, y, regressors, terms.covariance)

    def sums(self, xp: Namespace, scored: Scored, chunk: Chunk, weight: Array) -> dict[str, Array]:
        weighted = scored.regressors * weight[:, None]
        spread = weight.sum(1)[:, None, None] * bordered(weighted.shape[1], scored.covariance)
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
        y = xp.where(xp.isnan(chunk.x), 0, chunk.x - terms.origin)
        known = _known(xp, terms, chunk)
        m = len(known)
        measured = self._measured(xp, terms, chunk, y)
        gram = measured.gram.reshape(k, len(y), size, size) + terms.doubt[:, None]
        inner = np.eye(size - m) + gram[..., m:, m:]
        covariance = xp.linalg.inv(inner)
        regressors, explained = _explained(
            xp,
            known,
            measured.projected,
            (gram[..., :m] * known.T[:, None]).sum(-1).mT,
            lambda pull: (covariance * pull.mT[..., None, :]).sum(-1).mT,
        )
        bound = (terms.constant + measured.own - xp.linalg.slogdet(inner)[1] + explained) / 2
        return offset + bound, Scored(terms, y, regressors, covariance, measured.gain)

    def _measured(self, xp: Namespace, terms: Terms, chunk: Chunk, y: Array) -> Measured:
        seen = xp.where(xp.isnan(chunk.x), 0.0, 1.0)
        own = terms.log_scale @ seen.T - terms.precision @ (y * y).T
        return Measured(seen @ terms.products, _projected(terms, y), own)

    def sums(self, xp: Namespace, scored: Scored, chunk: Chunk, weight: Array) -> dict[str, Array]:
        terms, regressors = scored.terms, scored.regressors.mT
        k, size, d = terms.coefficients.shape
        design = regressors[..., None] * regressors[..., None, :] + bordered(
            size, scored.covariance
        )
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


def _known(xp: Namespace, terms: Terms, chunk: Chunk) -> Array:
    """(m, rows) ones and the whitened covariates; (1, 1) without those."""
    if terms.whitening is None:
        return np.ones((1, 1))
    whitened = terms.whitening @ (chunk.extras["covariates"] - terms.centre).T
    return xp.concatenate([xp.ones((1, len(chunk.x))), whitened])


def _projected(terms: Terms, y: Array) -> Array:
    """(K, 1 + R, rows) A T y."""
    k, size, d = terms.weighted.shape
    return (terms.weighted.reshape(k * size, d) @ y.T).reshape(k, size, len(y))


def _explained(
    xp: Namespace, known: Array, projected: Array, held: Array, times_v: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """E u, and the (K, rows) part of y' T y that u explains. `held` is H times the known ones."""
    m, (k, _, n) = len(known), projected.shape
    pull = projected[:, m:] - held[:, m:]
    factors = times_v(pull)
    explained = ((2 * projected[:, :m] - held[:, :m]) * known).sum(1) + (pull * factors).sum(1)
    return xp.concatenate([xp.broadcast_to(known, (k, m, n)), factors], axis=1), explained


def _seen(scored: Scored, weighted: Array) -> dict[str, Array]:
    """The observed cells' sums, from the (K, 1 + R, rows) weighted regressors."""
    k, size, n = weighted.shape
    cross = (weighted.reshape(k * size, n) @ scored.y).reshape(k, size, -1)
    return {"cross": cross, "squares": weighted[:, 0] @ (scored.y * scored.y)}


def bordered(size: int, covariance: Array) -> Array:
    """The covariance of all `size` regressors, from that of s."""
    place = np.eye(size)[size - covariance.shape[-1] :]
    return place.T @ covariance @ place
