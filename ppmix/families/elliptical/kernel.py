"""The log density of Gaussians and Student-t's, and their sums, on one chunk of rows.

With D the squared distance plus `excess`, and c observed cells, the log density is

    Gaussian:   (E ln|T| - c ln 2 pi - D) / 2
    Student-t:  (E ln|T| - c ln 2 pi) / 2 + ln Gamma(a + c / 2) - ln Gamma(a) - c / 2 ln b
                - (a + c / 2) ln(1 + D / 2b)

where the latent scale is Gamma(a, b). The same code runs on NumPy and, compiled, on JAX.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import betaln, digamma, gammaln, zeta

from ppmix.families.elliptical import geometry, incomplete
from ppmix.families.elliptical.geometry import Cells, Centred, Geometry, Measured
from ppmix.families.elliptical.records import Components
from ppmix.families.records import Array, Chunk, Holes, Namespace, Request


class Tables(NamedTuple):
    """What a log density takes from its component, besides the squared distance.

    A table is (K, d + 1), by the number of observed cells, or (K, 1) for complete rows.
    """

    constant: Array  # table
    excess: Array  # (K, 1)
    shape: Array = None  # (K, 1); None for Gaussians
    rate: Array = None
    digamma: Array = None  # table, at shape + cells / 2
    trigamma: Array = None


class Terms(NamedTuple):
    geometry: tuple[Array, ...]
    tables: Tables
    origin: Array  # (d,) from which the rows and the means are measured


class Scored(NamedTuple):
    """A chunk, as the components see it. The last three are for Student-t's."""

    terms: Terms
    measured: Measured
    power: Array = None  # a + c / 2
    stretch: Array = None  # 1 + D / 2b
    log_stretch: Array = None


class Sums(NamedTuple):
    """As in `Statistics`."""

    moments: tuple[Array, ...]
    log_scale: Array = None
    curvature: Array = None


@dataclass(frozen=True)
class EllipticalKernel:
    geometry: Geometry
    independent_tails: bool  # a product of one Student-t for each column
    sums_weights: bool  # as Gaussians do, whose latent scales are 1

    def measure(self, xp: Namespace, terms: Terms, chunk: Chunk) -> Measured:
        return self.geometry.measure(xp, terms.geometry, _cells(xp, terms, chunk))

    def score(
        self, xp: Namespace, terms: Terms, chunk: Chunk, offset: Array
    ) -> tuple[Array, Scored]:
        return self.log_density(xp, terms, chunk, self.measure(xp, terms, chunk), offset)

    def log_density(
        self, xp: Namespace, terms: Terms, chunk: Chunk, measured: Measured, offset: Array
    ) -> tuple[Array, Scored]:
        """`score`, of rows that have been measured."""
        tables = terms.tables
        constant = _lookup(tables.constant + offset, measured)
        if measured.seen is not None:
            constant = constant + measured.log_volume
        if tables.shape is None:
            logits = measured.distance * -0.5
            logits += constant - tables.excess / 2  # in place, for NumPy's sake
            return logits, Scored(terms, measured)
        if self.independent_tails:
            stretch = 1 + measured.basis**2 * terms.geometry[1] / (2 * tables.rate[:, None])
            return constant - (tables.shape + 0.5) * xp.log(stretch).sum(1), Scored(terms, measured)
        power = tables.shape + (chunk.x.shape[1] if measured.seen is None else measured.seen) / 2
        stretch = 1 + (measured.distance + tables.excess) * (0.5 / tables.rate)
        log_stretch = xp.log(stretch)
        return constant - power * log_stretch, Scored(terms, measured, power, stretch, log_stretch)

    def sums(self, xp: Namespace, scored: Scored, chunk: Chunk, weight: Array) -> Sums:
        return self.pulled_sums(xp, scored, weight, self.pull(scored, weight))

    def pull(self, scored: Scored, weight: Array) -> Array:
        """A row's latent scale z is Gamma(power, b stretch), and E z weights its moments."""
        tables = scored.terms.tables
        if tables.shape is None:
            return weight
        return weight * (scored.power / tables.rate) / scored.stretch

    def pulled_sums(self, xp: Namespace, scored: Scored, weight: Array, pull: Array) -> Sums:
        tables, measured = scored.terms.tables, scored.measured
        if tables.shape is None:
            return Sums(self.geometry.moments(xp, measured, weight, weight))
        shrink = 1 / scored.stretch
        log_scale = _lookup(tables.digamma, measured) - xp.log(tables.rate) - scored.log_stretch
        curvature = tables.shape**2 * _lookup(tables.trigamma, measured)
        curvature = curvature + shrink * (scored.power * shrink - 2 * tables.shape)
        return Sums(
            self.geometry.moments(xp, measured, pull, weight),
            (weight * log_scale).sum(1),
            (weight * curvature).sum(1),
        )

    def expected_rows(self, xp: Namespace, scored: Scored, chunk: Chunk) -> Array:
        """(K, d, rows) with each component's regression in the missing cells; None if none is."""
        if scored.measured.seen is None:
            return None
        assert isinstance(self.geometry, Centred)
        terms = scored.terms
        offsets = self.geometry.offsets(scored.measured, _cells(xp, terms, chunk))
        return offsets + terms.geometry[0] + terms.origin[:, None]

    def scratch(self, k: int, d: int, n_holes: int) -> int:
        return self.geometry.scratch(k, d, n_holes)

    @property
    def suits_columns(self) -> bool:
        """Gaussians with full matrices do, in the expanded form."""
        form = self.geometry
        return self.sums_weights and form.size > 1 and form == geometry.Expanded(form.size)

    def on_columns(
        self, xp: Namespace, terms: Terms, columns: Array
    ) -> tuple[Self, dict[str, Any]]:
        with_one = columns - xp.pad(terms.origin, (1, 0))[:, None]
        memo = {"origin": terms.origin, "cells": Cells(xp, with_one[1:], with_one=with_one)}
        return replace(self, geometry=geometry.ExpandedWhole(self.geometry.size)), memo


def prepare(
    at: Components, excess: np.ndarray, independent_tails: bool, request: Request
) -> tuple[EllipticalKernel, Terms]:
    """The fastest geometry that keeps enough digits, and its terms."""
    k, d = at.mean.shape
    origin: Array = request.memo.get("origin")
    # The origin moves only when it must, since the rows' features are kept for it.
    near = origin is not None and geometry.is_near(at.mean - origin, at.precision)
    if not near:
        origin = request.memo["origin"] = at.weight @ at.mean / at.weight.sum()
        near = geometry.is_near(at.mean - origin, at.precision)
    form = geometry.choose(k, d, at.precision.shape[-1], near, request.compiled)
    if request.holes is not Holes.NONE:
        form = incomplete.choose(form, request.holes)
    elif independent_tails:
        form = Centred(1)
    return in_form(form, origin, at, excess, independent_tails, request)


def in_form(
    form: Geometry,
    origin: np.ndarray,
    at: Components,
    excess: np.ndarray,
    independent_tails: bool,
    request: Request,
) -> tuple[EllipticalKernel, Terms]:
    """The kernel with this geometry, and its terms."""
    d = len(origin)
    cells = np.array([d]) if request.holes is Holes.NONE else np.arange(d + 1)
    tables = _tables(at, excess, cells, independent_tails)
    tables = Tables(*(None if table is None else table[request.slots] for table in tables))
    arrays = form.prepare(np, (at.mean - origin)[request.slots], at.precision[request.slots])
    kernel = EllipticalKernel(form, independent_tails, sums_weights=at.shape is None)
    return kernel, Terms(arrays, tables, origin)


def _tables(at: Components, excess: np.ndarray, cells: np.ndarray, independent: bool) -> Tables:
    half = cells / 2
    constant = at.log_det / 2 if at.slack is None else at.log_det / 2 - at.slack
    constant = constant[:, None] - half * np.log(2 * np.pi)
    if at.shape is None:
        return Tables(constant, excess[:, None])
    shape, rate = at.shape[:, None], at.rate[:, None]
    # ln Gamma(shape + half) - ln Gamma(shape), in a form that survives a huge shape.
    step = 0.5 if independent else np.maximum(half, 0.5)
    rise = (gammaln(step) - betaln(shape, step)) * (half / step)
    constant = constant + rise - half * np.log(rate)
    power = shape + half
    return Tables(constant, excess[:, None], shape, rate, digamma(power), zeta(2, power))


def _lookup(table: Array, measured: Measured) -> Array:
    return table if measured.seen is None else table[:, measured.seen]


def _cells(xp: Namespace, terms: Terms, chunk: Chunk) -> Cells:
    memo = {} if chunk.memo is None else chunk.memo
    if memo.get("origin") is not terms.origin:
        memo.update(origin=terms.origin, cells=Cells(xp, (chunk.x - terms.origin).T, chunk.holes))
    return memo["cells"]
