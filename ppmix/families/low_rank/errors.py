"""The arithmetic of factor analysers whose rows have known errors, of covariance S.

A row's true value v is a latent, whose guide is exact given the regressors u:

    v | u ~ Normal(G y + (I - G) A'u, (I - G) psi),    G = psi (psi + S)^-1

So the bound is that of `kernel`, with (psi + S)^-1 in place of T, and the sums are those of v.
A missing cell has an infinite error, and 0 in G.
"""

from dataclasses import dataclass

import numpy as np

from ppmix.families.low_rank.kernel import Incomplete, Measured, Scored, Terms, bordered
from ppmix.families.records import Array, Chunk, Namespace


@dataclass(frozen=True)
class WithErrors(Incomplete):
    """G is (K, rows, d) for standard deviations, which is linear in d, or else (K, rows, d, d)."""

    def _measured(self, xp: Namespace, terms: Terms, chunk: Chunk, y: Array) -> Measured:
        errors = chunk.extras.get("errors", np.zeros(y.shape[1]))
        if errors.ndim == 3:
            return _correlated(xp, terms, y, xp.isnan(chunk.x), errors)
        seen = xp.where(xp.isnan(chunk.x), 0.0, 1.0)
        widening = 1 + terms.precision[:, None] * errors**2
        gain = seen / widening
        kept = gain * y
        own = terms.log_scale @ seen.T - xp.log(widening).sum(2)
        own -= ((kept * y) @ terms.precision[..., None])[..., 0]
        return Measured(gain @ terms.products, terms.weighted @ kept.mT, own, gain)

    def sums(self, xp: Namespace, scored: Scored, chunk: Chunk, weight: Array) -> dict[str, Array]:
        terms, gain, regressors = scored.terms, scored.gain, scored.regressors
        k, size, d = terms.coefficients.shape
        spread = bordered(size, scored.covariance) * weight[..., None, None]
        fitted = regressors.mT @ terms.coefficients
        # What Cov u adds to the products of u and v, and to the squares of v.
        if gain.ndim == 3:
            value = fitted + gain * (scored.y - fitted)
            lost = 1 - gain
            flat = spread.reshape(k, -1, size * size)
            once, twice = ((p.mT @ flat).reshape(k, d, size, size) for p in (lost, lost * lost))
            cross = xp.einsum("kjab,kbj->kaj", once, terms.coefficients)
            squares = (
                xp.einsum("kjab,kbj->kaj", twice, terms.coefficients) * terms.coefficients
            ).sum(1)
        else:
            value = fitted + (gain @ (scored.y - fitted)[..., None])[..., 0]
            lost = 1 - xp.diagonal(gain, axis1=2, axis2=3)
            through = terms.coefficients[:, None] @ (np.eye(d) - gain).mT
            moved = spread @ through
            cross, squares = moved.sum(1), (moved * through).sum((1, 2))
        weighted = regressors * weight[:, None]
        own = weight[:, None] @ (value * value + lost / terms.precision[:, None])
        return {
            "design": weighted @ regressors.mT + spread.sum(1),
            "cross": weighted @ value + cross,
            "squares": own[:, 0] + squares,
        }

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return k * (64 + d)


def _correlated(xp: Namespace, terms: Terms, y: Array, missing: Array, errors: Array) -> Measured:
    identity = np.eye(y.shape[1])
    is_out = missing[:, None] | missing[:, :, None]
    # In units of psi, so that the columns' own units cost no digits.
    root = xp.sqrt(terms.precision)[:, None]
    units = root[..., None] * root[..., None, :]
    total = identity + errors * units
    precision = xp.where(is_out, 0, xp.linalg.inv(total) * units)
    weighted = terms.coefficients[:, None] @ precision
    force = (precision @ y[..., None])[..., 0]
    own = terms.log_scale @ xp.where(missing, 0.0, 1.0).T - xp.linalg.slogdet(total)[1]
    return Measured(
        gram=weighted @ terms.coefficients[:, None].mT,
        projected=terms.coefficients @ force.mT,
        own=own - (force * y).sum(2),
        gain=precision / terms.precision[:, None, :, None],
    )
