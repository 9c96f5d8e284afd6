"""New rows from Gaussians and Student-t's: their distribution, draws and conditionals."""

import numpy as np
from scipy.special import digamma, ndtr, stdtr, zeta

from ppmix._util import blocks
from ppmix.distributions.dither import CELL_VARIANCE, no_narrower
from ppmix.families.elliptical.records import Components


def integrated(at: Components) -> Components:
    """The guide's uncertainty, integrated into the tails of its components.

    A Wishart T makes a Student-t of a Gaussian. A Student-t's latent scale is multiplied by that
    one, and the product is replaced by the Gamma whose logarithm has its mean and variance.
    """
    shape, rate = at.shape, at.rate
    widening = 1 + at.excess / at.mean.shape[1] * (1 if shape is None else shape / rate)
    if at.dof is not None:
        wishart = (at.dof / 2, (at.dof + at.precision.shape[-1] - 1) / 2)
        shape, rate = wishart if shape is None else _gamma_product((shape, rate), wishart)
    precision = at.precision / widening[:, None, None, None]
    point = Components.gaussian(at.weight, at.mean, precision)
    return point._replace(shape=shape, rate=rate, log_noise=at.log_noise)


def widened(at: Components, cell: np.ndarray) -> Components:
    """With no component giving a cell of these (d,) steps a probability above 1."""
    floor = blocks.from_diagonal(CELL_VARIANCE * cell**2, at.precision.shape[-1])
    if at.shape is not None:
        floor = floor * (at.shape / at.rate)[:, None, None, None]
    precision = no_narrower(at.precision, floor)
    return at._replace(precision=precision, log_det=blocks.log_det(precision).sum(1))


def draw(
    at: Components, z: np.ndarray, independent_tails: bool, rng: np.random.Generator
) -> np.ndarray:
    """(n, d) rows of the (n,) components z: mean + T^(-1/2) normal / sqrt(latent scale)."""
    k, d = at.mean.shape
    x = rng.standard_normal((len(z), d))
    root = np.linalg.cholesky(blocks.inverse(at.precision))
    for j in range(k):
        white = x[z == j]
        if at.shape is not None:
            size = (len(white), d if independent_tails else 1)
            white /= np.sqrt(np.maximum(rng.gamma(at.shape[j], 1 / at.rate[j], size), 1e-200))
        offsets = white @ root[j, 0].T if root.shape[1] == 1 else white * root[j, :, 0, 0]
        x[z == j] = at.mean[j] + offsets
    return x


def cdf(at: Components, direction: np.ndarray, values: np.ndarray) -> np.ndarray:
    """(K, n) of a' row, which has the location a' mean, the scale a' S a and the same tails."""
    each = np.broadcast_to(direction, at.mean.shape)
    scale = np.sqrt(blocks.quadratic(at.scale_blocks(), each))
    standard = (values - (at.mean @ direction)[:, None]) / scale[:, None]
    return ndtr(standard) if at.shape is None else stdtr(2 * at.shape[:, None], standard)


def conditional(at: Components, row: np.ndarray, independent_tails: bool) -> Components:
    """Over the cells r that are NaN in a row, given the others g.

    The precision is T_rr and the mean moves by -T_rr^-1 T_rg (x_g - mean_g). A latent scale
    becomes Gamma(a + |g| / 2, b + D_g / 2), with D_g the squared distance in the given cells.
    """
    rest = np.isnan(row)
    offset = np.nan_to_num(row - at.mean)
    force = blocks.apply(at.precision, offset)
    if at.precision.shape[-1] == 1:
        precision = at.precision[:, rest]
    else:
        precision = at.precision[:, :, rest][..., rest]
    shift = -blocks.apply(blocks.inverse(precision), force[:, rest])
    new = Components.gaussian(at.weight, at.mean[:, rest] + shift, precision)
    if at.shape is None or independent_tails:
        return new._replace(shape=at.shape, rate=at.rate)
    distance = np.vecdot(offset, force) + np.vecdot(shift, force[:, rest])
    return new._replace(shape=at.shape + np.sum(~rest) / 2, rate=at.rate + distance / 2)


Gamma = tuple[np.ndarray, np.ndarray]  # shapes and rates


def _gamma_product(one: Gamma, other: Gamma) -> Gamma:
    variance = zeta(2, one[0]) + zeta(2, other[0])
    shape = 0.5 + 1 / variance
    for _ in range(12):
        trigamma = zeta(2, shape)
        shape = shape - trigamma * (1 - trigamma / variance) / (2 * zeta(3, shape))
    return shape, one[1] * other[1] * np.exp(digamma(shape) - digamma(one[0]) - digamma(other[0]))
