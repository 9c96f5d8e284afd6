"""The log densities and sums of rows with known errors (Bovy, Hogg and Roweis 2011).

The guide of a row's true value is exact, given its component and its latent scale z. With
C = (E T)^-1, the error's covariance S, P = (C / z + S)^-1 and the row's offset e, the true
value's offset v is normal, with

    E z v = C P e        E z v v' = C + C (P e e' P - P) C / z

So the statistics are the elliptical ones. A missing cell has 0 in its row and column of P.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from ppmix._util import blocks
from ppmix.distributions.convolution import Errors, Given, given_scale, over_scales
from ppmix.families.elliptical.kernel import Sums
from ppmix.families.elliptical.records import Components
from ppmix.families.records import Array, Chunk, Namespace

_LOG_2PI = np.log(2 * np.pi)


class Terms(NamedTuple):
    covariance: Array  # (K, B, b, b) C
    constant: Array  # (K, 1) (E ln|T| - ln|E T|) / 2, less any slack
    excess: Array  # (K, 1)
    shape: Array = None  # (K, 1); None for Gaussians
    rate: Array = None
    log_normaliser: Array = None  # (K, 1) a ln a - a - ln Gamma(a), for the shape a


def prepare(at: Components, excess: np.ndarray, slots: np.ndarray | slice) -> Terms:
    constant = (at.log_det - blocks.log_det(at.precision).sum(1)) / 2
    each = [constant if at.slack is None else constant - at.slack, excess]
    if at.shape is not None:
        each += [at.shape, at.rate, at.shape * (np.log(at.shape) - 1) - gammaln(at.shape)]
    return Terms(blocks.inverse(at.precision)[slots], *(part[slots, None] for part in each))


class Rows(NamedTuple):
    """A chunk, as K components see it."""

    offset: Array  # (K, B, b, rows) e
    errors: Errors
    excess: Array  # (K, rows) that the slopes' uncertainty adds, or 0
    widening: Array  # (K, rows) or (1, 1) of a predictive density's scale
    predictive: bool

    @classmethod
    def of(
        cls,
        xp: Namespace,
        chunk: Chunk,
        mean: Array,
        leverage: Array,
        size: int,
        *,
        has_missing: bool,
        predictive: bool,
    ) -> "Rows":
        n, d = chunk.x.shape
        memo = {} if chunk.memo is None else chunk.memo
        if "errors" not in memo:
            missing = xp.isnan(chunk.x) if has_missing else None
            memo["errors"] = Errors.of(xp, chunk.extras["errors"], missing, size)
        errors = memo["errors"]
        offset = (chunk.x.T - mean).reshape(len(mean), -1, errors.size, n)
        rows = cls(offset, errors, 0.0, np.ones((1, 1)), predictive)
        if leverage is None:
            return rows
        if predictive:
            return rows._replace(widening=1 + leverage)
        return rows._replace(excess=d * leverage)


class Scored(NamedTuple):
    """Expectations over z. All but the first two are for Student-t's alone."""

    covariance: Array  # (K, B, b, b) C, in the errors' blocks
    reach: Array  # (K, B, b, rows) E P e / z, times any widening; C times it is E v
    precision: Array = None  # (K, B, b, b, rows) a Gaussian's P
    force: Array = None  # (K, B, b, rows) E P e
    bend: Array = None  # (K, B, b, b, rows) E (P e e' P - P) / z
    scale: Array = None  # (K, rows) E z
    log_scale: Array = None  # (K, rows) E ln z
    curvature: Array = None  # (K, rows) the variance of a ln z - b z


def _covariances(terms: Terms, rows: Rows) -> tuple[Array, Array]:
    """C in the errors' blocks, and that times each row's widening, with the rows' axis."""
    covariance = terms.covariance
    if covariance.shape[-1] < rows.errors.size:
        covariance = covariance[:, None, :, :, 0] * np.eye(rows.errors.size)
    return covariance, covariance[..., None] * rows.widening[:, None, None, None]


def distance(xp: Namespace, terms: Terms, rows: Rows) -> Array:
    """(K, rows) e' P e at z = 1."""
    return given_scale(xp, rows.offset, _covariances(terms, rows)[1], rows.errors).distance.sum(1)


def score(xp: Namespace, terms: Terms, rows: Rows, separate: bool) -> tuple[Array, Scored]:
    """(K, rows) log densities. `separate` gives each column its own z, if the errors allow it."""
    errors = rows.errors
    covariance, widened = _covariances(terms, rows)
    n_blocks = covariance.shape[1]
    n_cells = n_blocks * errors.size
    if errors.missing is not None:
        n_cells = n_cells - errors.missing.sum((0, 1))
    constant = terms.constant - n_cells * (_LOG_2PI / 2)
    excess = terms.excess + rows.excess
    if terms.shape is None:
        given = given_scale(xp, rows.offset, widened, errors)
        density = (constant - excess / 2) - (given.distance + given.log_det).sum(1) / 2
        reach = given.force * rows.widening[:, None, None] if rows.predictive else given.force
        return density, Scored(covariance, reach, given.precision)

    # The excess is one more term of the Gamma's rate. The nodes are those of z / its prior mean.
    shape = terms.shape[:, None]
    prior_mean = (terms.shape / (terms.rate + excess / 2))[:, None]
    log_prior_mean = xp.log(prior_mean)

    def integrand(given: Given, ratio: Array, log_ratio: Array) -> tuple[Array, ...]:
        scale = ratio * prior_mean
        reach = given.force / scale[:, :, None]
        if rows.predictive:
            return (reach * rows.widening[:, None, None],)
        bend = reach[:, :, None] * given.force[:, :, :, None]
        bend = bend - given.precision / scale[:, :, None, None]
        log_prior = shape * (log_ratio + 1) - terms.rate[:, None] * scale
        return reach, given.force, bend, scale, log_ratio, log_prior, log_prior**2

    widened = widened / prior_mean[:, :, None, None]
    integral, means = over_scales(xp, rows.offset, widened, errors, shape, integrand, separate)
    tilt = shape * (log_prior_mean + xp.log(terms.rate / terms.shape)[:, None])
    density = constant + (integral + tilt + terms.log_normaliser[:, None]).sum(1)
    if rows.predictive:
        return density, Scored(covariance, *means)
    reach, force, bend, scale, log_ratio, first, second = means
    tails = (part[:, 0] for part in (scale, log_ratio + log_prior_mean, second - first**2))
    return density, Scored(covariance, reach, None, force, bend, *tails)


def sums(xp: Namespace, scored: Scored, weight: Array, size: int) -> tuple[Sums, Array, Array]:
    """The sums for blocks of `size`; and the (K, rows) w E z and (K, d, rows) w E z v in them."""
    covariance = scored.covariance
    k, n = weight.shape
    by_row = weight[:, None, None]

    def summed(matrices: Array) -> Array:
        return (matrices.reshape(k, -1, n) @ weight[:, :, None]).reshape(covariance.shape)

    if scored.scale is None:
        pull, weighted = weight, scored.reach * by_row
        bend = weighted @ scored.reach.mT - summed(scored.precision)
        tails = []
    else:
        pull, weighted = weight * scored.scale, scored.force * by_row
        bend = summed(scored.bend)
        tails = [(weight * part).sum(1) for part in (scored.log_scale, scored.curvature)]
    second = weight.sum(1)[:, None, None, None] * covariance + covariance @ bend @ covariance
    if size < covariance.shape[-1]:
        second = xp.diagonal(second, axis1=-2, axis2=-1)
    pulled = _times(covariance, weighted)
    return Sums((pull.sum(1), pulled.sum(2), second), *tails), pull, pulled


def expected_offsets(xp: Namespace, scored: Scored) -> Array:
    """(K, d, rows) E v."""
    return _times(scored.covariance, scored.reach)


def _times(matrices: Array, vectors: Array) -> Array:
    """(K, d, rows) from (K, B, b, b) and (K, B, b, rows)."""
    product = matrices * vectors if matrices.shape[-1] == 1 else matrices @ vectors
    return product.reshape(len(product), -1, product.shape[-1])
