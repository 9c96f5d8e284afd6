"""Regressions of complete, exact rows, as quadratic forms in their covariates and cells together.

With v = (u, x - mean) and M = [-slopes, I], a row's residual is M v. So its squared distance is
v' M' T M v, and all the sums follow from the moments of v: one matrix product each way.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppmix._util import blocks
from ppmix.families.elliptical import geometry
from ppmix.families.elliptical.geometry import Cells, Expanded
from ppmix.families.elliptical.records import Components, block_products
from ppmix.families.records import Array, Chunk, Holes, Namespace, Request
from ppmix.families.regression.kernel import LinearKernel, LinearSums, Terms, whitened


@dataclass(frozen=True)
class ExpandedKernel(LinearKernel):
    form: Expanded  # of the r + d columns

    def score(self, xp: Namespace, terms: Terms, chunk: Chunk, offset: Array) -> tuple[Array, Any]:
        memo = {} if chunk.memo is None else chunk.memo
        if "joint" not in memo:
            joint = xp.concatenate([whitened(terms, chunk), (chunk.x - terms.origin).T])
            memo["joint"] = Cells(xp, joint)
        measured = self.form.measure(xp, (terms.expanded,), memo["joint"])
        return self.elliptical.log_density(xp, terms.elliptical, chunk, measured, offset)

    def sums(self, xp: Namespace, scored: Any, chunk: Chunk, weight: Array) -> Any:
        return replace(self.elliptical, geometry=self.form).sums(xp, scored, chunk, weight)

    def collect(self, at: Components, terms: Terms, sums: Any) -> LinearSums:
        r, to_residual = self.n_terms - 1, _to_residual(at)
        pull, first, second = self.form.collect(sums.moments, _joint_mean(at, terms.origin))
        design = np.empty((len(pull), 1 + r, 1 + r))
        design[:, 0, 0] = pull
        design[:, 0, 1:] = design[:, 1:, 0] = first[:, :r]
        design[:, 1:, 1:] = second[:, 0, :r, :r]
        products = to_residual @ second[:, 0]
        squares = block_products(products, to_residual, self.elliptical.geometry.size)
        moments = pull, (to_residual @ first[..., None])[..., 0], squares
        return LinearSums(sums._replace(moments=moments), design, products[..., :r])

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return self.form.scratch(k, self.form.size, n_holes)


def fastest(
    kernel: LinearKernel, terms: Terms, at: Components, request: Request
) -> tuple[LinearKernel, Terms]:
    """This form in place of the given one, where it holds and keeps enough digits."""
    is_plain = not (kernel.has_errors or kernel.predictive or kernel.elliptical.independent_tails)
    if not (is_plain and kernel.n_terms > 1 and request.holes is Holes.NONE):
        return kernel, terms
    k, d, r = at.slopes.shape
    if geometry.choose(k, r + d, r + d, True, request.compiled) != (form := Expanded(r + d)):
        return kernel, terms
    origin = request.memo.setdefault("origin of lines", at.weight @ at.mean / at.weight.sum())
    mean, to_residual = _joint_mean(at, origin), _to_residual(at)
    precision = (to_residual.mT @ blocks.times(at.precision, to_residual))[:, None]
    # The covariates have unit variance, so a steep, tight line loses digits as a distant one does.
    if not geometry.is_near(mean + (np.arange(r + d) < r), precision):
        return kernel, terms
    if at.leverage is not None:
        precision[:, 0, :r, :r] += d * at.leverage[:, 1:, 1:]
    (expanded,) = form.prepare(np, mean, precision)
    if at.leverage is not None:
        expanded[:, 0] += d * at.leverage[:, 0, 0]
        expanded[:, 1 : 1 + r] += 2 * d * at.leverage[:, 0, 1:]
    terms = terms._replace(expanded=expanded[request.slots], origin=origin)
    return ExpandedKernel(**vars(kernel), form=form), terms


def _to_residual(at: Components) -> np.ndarray:
    """(K, d, r + d) M."""
    k, d, r = at.slopes.shape
    matrix = np.empty((k, d, r + d))
    matrix[..., :r], matrix[..., r:] = -at.slopes, blocks.identity(d)
    return matrix


def _joint_mean(at: Components, origin: np.ndarray) -> np.ndarray:
    """(K, r + d) where each line is at u = 0."""
    return np.concatenate([np.zeros_like(at.slopes[:, 0]), at.mean - origin], axis=1)
