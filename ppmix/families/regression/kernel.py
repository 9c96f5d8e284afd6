"""The log densities and sums of residuals: each row's offset from a mean of its own.

Without errors, the residuals go through the elliptical kernel. A row whose covariates are u has
d (1, u) L (1, u)' more `excess`, or in a predictive density a scale that is wider by that share.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppmix.data.basis import Basis
from ppmix.families.elliptical import incomplete, kernel
from ppmix.families.elliptical.geometry import Cells, Centred, Measured
from ppmix.families.elliptical.kernel import EllipticalKernel, Sums
from ppmix.families.elliptical.records import Components
from ppmix.families.records import Array, Chunk, Holes, Namespace, Request
from ppmix.families.regression import deconvolution


class Terms(NamedTuple):
    elliptical: kernel.Terms
    with_errors: deconvolution.Terms
    mean: Array  # (K, d, 1)
    # Of regressions:
    slopes: Array = None  # (K, d, r)
    leverage: Array = None  # (K, 1 + r, 1 + r); None at a point
    centre: Array = None  # (p,)
    whitening: Array = None  # (r, p)
    # Of their `expanded` form:
    expanded: Array = None  # (K, P) the features' coefficients in a distance, with the leverage
    origin: Array = None  # (d,) of the cells


class Located(NamedTuple):
    """Where each component expects a chunk's rows."""

    mean: Array  # (K, d, rows or 1)
    design: Array = None  # (1 + r, rows) ones, then the whitened covariates
    leverage: Array = None  # (K, rows)


class Scored(NamedTuple):
    located: Located
    residuals: Any  # the elliptical kernel's record, or that of the deconvolution


class LinearSums(NamedTuple):
    """As in `Statistics`."""

    elliptical: Sums
    design: Array = None
    cross: Array = None


@dataclass(frozen=True)
class LinearKernel:
    elliptical: EllipticalKernel
    holes: Holes
    predictive: bool
    n_terms: int  # 1 + r
    has_errors: bool  # whether the fit had them. New rows may come without.

    @property
    def sums_weights(self) -> bool:
        return self.elliptical.sums_weights

    def measure(self, xp: Namespace, terms: Terms, chunk: Chunk) -> Measured:
        located = _located(xp, terms, chunk)
        if "errors" not in chunk.extras:
            return self._measured(xp, terms, chunk, located)
        rows = self._with_errors(xp, chunk, located)
        return Measured(deconvolution.distance(xp, terms.with_errors, rows), None)

    def score(
        self, xp: Namespace, terms: Terms, chunk: Chunk, offset: Array
    ) -> tuple[Array, Scored]:
        located = _located(xp, terms, chunk)
        residuals: Any
        if "errors" in chunk.extras:
            rows = self._with_errors(xp, chunk, located)
            separate = self.elliptical.independent_tails
            density, residuals = deconvolution.score(xp, terms.with_errors, rows, separate)
            return density + offset, Scored(located, residuals)
        own, leverage = terms.elliptical, located.leverage
        measured = self._measured(xp, terms, chunk, located)
        d = chunk.x.shape[1]
        if leverage is not None and not self.predictive:
            own = own._replace(tables=own.tables._replace(excess=own.tables.excess + d * leverage))
        density, residuals = self.elliptical.log_density(xp, own, chunk, measured, offset)
        if leverage is not None and self.predictive:
            density -= xp.log(1 + leverage) * ((d if measured.seen is None else measured.seen) / 2)
        return density, Scored(located, residuals)

    def _measured(self, xp: Namespace, terms: Terms, chunk: Chunk, located: Located) -> Measured:
        """In a predictive density, the offsets are in units of each row's own widening."""
        arrays = (located.mean, *terms.elliptical.geometry[1:])
        measured = self.elliptical.geometry.measure(xp, arrays, Cells(xp, chunk.x.T, chunk.holes))
        if located.leverage is None or not self.predictive:
            return measured
        widening = 1 + located.leverage
        basis = measured.basis / xp.sqrt(widening)[:, None]
        return measured._replace(distance=measured.distance / widening, basis=basis)

    def _with_errors(self, xp: Namespace, chunk: Chunk, located: Located) -> deconvolution.Rows:
        return deconvolution.Rows.of(
            xp,
            chunk,
            located.mean,
            located.leverage,
            self.elliptical.geometry.size,
            has_missing=self.holes is not Holes.NONE,
            predictive=self.predictive,
        )

    def sums(self, xp: Namespace, scored: Scored, chunk: Chunk, weight: Array) -> LinearSums:
        residuals, design = scored.residuals, scored.located.design
        if "errors" in chunk.extras:
            size = self.elliptical.geometry.size
            sums, pull, pulled = deconvolution.sums(xp, residuals, weight, size)
        else:
            pull = self.elliptical.pull(residuals, weight)
            sums = self.elliptical.pulled_sums(xp, residuals, weight, pull)
            pulled = residuals.measured.basis * pull[:, None]
        if design is None:
            return LinearSums(sums)
        return LinearSums(sums, (design * pull[:, None]) @ design.T, pulled @ design[1:].T)

    def collect(self, at: Components, terms: Terms, sums: Any) -> LinearSums:
        """From the totals of `sums` over all chunks."""
        return sums

    def expected_rows(self, xp: Namespace, scored: Scored, chunk: Chunk) -> Array:
        """(K, d, rows) with each component's expected value in the missing cells."""
        if self.holes is Holes.NONE:
            return None
        mean, _, leverage = scored.located
        if "errors" in chunk.extras:
            return mean + deconvolution.expected_offsets(xp, scored.residuals)
        offsets = scored.residuals.measured.basis
        if leverage is not None and self.predictive:
            offsets = offsets * xp.sqrt(1 + leverage)[:, None]
        return mean + offsets

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        if self.holes is Holes.ONE_PATTERN:
            return 0  # its chunk cannot be split
        matrices = k * d * self.elliptical.geometry.size if self.has_errors else 0
        return max(self.elliptical.scratch(k, d, n_holes), matrices) + k * self.n_terms


def whitened(terms: Terms, chunk: Chunk) -> Array:
    """(r, rows) u."""
    return terms.whitening @ (chunk.extras["covariates"] - terms.centre).T


def _located(xp: Namespace, terms: Terms, chunk: Chunk) -> Located:
    if terms.slopes is None:
        return Located(terms.mean)
    u = whitened(terms, chunk)
    design = xp.concatenate([xp.ones((1, len(chunk.x))), u])
    mean = terms.mean + terms.slopes @ u
    if terms.leverage is None:
        return Located(mean, design)
    return Located(mean, design, ((terms.leverage @ design) * design).sum(1))


def prepare(
    at: Components,
    excess: np.ndarray,
    independent_tails: bool,
    basis: Basis | None,
    has_errors: bool,
    request: Request,
) -> tuple[LinearKernel, Terms]:
    size, slots = at.precision.shape[-1], request.slots
    form: Any = Centred(size)
    if request.holes is Holes.ONE_PATTERN:
        form = incomplete.OnePatternOfOffsets(size)
    elif request.holes is Holes.MANY_PATTERNS:
        form = incomplete.choose(form, request.holes)
    origin = np.zeros(at.mean.shape[1])
    elliptical, own = kernel.in_form(form, origin, at, excess, independent_tails, request)
    with_errors = deconvolution.prepare(at, excess, slots) if has_errors else None
    terms = Terms(own, with_errors, at.mean[slots, :, None])  # type: ignore[arg-type]
    n_terms = 1
    if basis is not None:
        n_terms += basis.rank
        terms = terms._replace(
            slopes=at.slopes[slots],
            leverage=None if at.leverage is None else at.leverage[slots],
            centre=basis.centre,
            whitening=basis.whitening[: basis.rank],
        )
    return LinearKernel(elliptical, request.holes, request.predictive, n_terms, has_errors), terms
