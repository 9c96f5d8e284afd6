"""Straight lines through rows: least squares, and the cut of one regression into two."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from ppmix._util.blocks import identity
from ppmix.data.basis import Basis
from ppmix.data.cuts import Cut, best_cut, leading_axes
from ppmix.data.rows import Rows

MOST_VIEWED_ROWS = 768
_EM_STEPS = 10
_MOST_EXACT_AXES = 128
_RIDGE = 1e-9


def design_of(rows: Rows, basis: Basis | None) -> np.ndarray:
    """(n, 1 + r) ones, and then any whitened covariates."""
    ones = np.ones((len(rows), 1))
    return ones if basis is None else np.hstack([ones, basis.whitened(rows.extras["covariates"])])


def least_squares(design: np.ndarray, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """(m, d, q) coefficients of (n, d) cells on an (n, q) design, under (m, 1 or d, n) weights.

    Missing cells are left out. A slope that the rows leave open is 0.
    """
    missing = np.isnan(x)
    if missing.any():
        weight = weight * ~missing.T
    n, q = design.shape
    if q < weight.size // n:  # the rows' products then take less room than their weighted copies
        pairs = (design.T[:, None] * design.T).reshape(-1, n)
        squares = (weight.reshape(-1, n) @ pairs.T).reshape(*weight.shape[:2], q, q)
    else:
        squares = (design.T * weight[:, :, None]) @ design
    ridge = _RIDGE * squares.diagonal(axis1=-2, axis2=-1) + 1e-100
    ridge[..., 0] = 1e-100
    products = weight * np.where(missing, 0, x).T
    products = (products.reshape(-1, n) @ design).reshape(*products.shape[:2], q)
    squares = squares + ridge[..., None] * identity(q)
    return np.linalg.solve(squares, products[..., None])[..., 0]


def adjusted(rows: Rows, basis: Basis | None) -> np.ndarray:
    """(n, d) the cells of rows in memory, less what one regression on any covariates adds."""
    if basis is None:
        return rows.x
    design = design_of(rows, basis)
    slopes = least_squares(design, rows.x, rows.weights[None, None])[0, :, 1:]
    return rows.x - design[:, 1:] @ slopes.T


class Lines(NamedTuple):
    """m regressions with independent residuals, of cells whose own variance is about 1."""

    coefficients: np.ndarray  # (m, d, q)
    variance: np.ndarray  # (m, d)
    rows: np.ndarray  # (m,)

    def take(self, index: np.ndarray) -> "Lines":
        return Lines(*(field[index] for field in self))


class Points:
    """An (n, q) design and (n, d) cells, for EM on many `Lines` at once.

    `rounding` is the (d,) variance that rounding hides.
    """

    def __init__(self, design: np.ndarray, x: np.ndarray, rounding: np.ndarray) -> None:
        # Column by column, so that the loops run along the rows.
        self.design, self.x = np.asfortranarray(design), np.asfortranarray(x)
        self.rounding = rounding
        missing = np.isnan(x.T)
        self.gaps = np.nonzero(missing)
        self.seen = 1.0 - missing  # (d, n)

    def fitted(self, weight: np.ndarray) -> tuple[Lines, np.ndarray]:
        """The lines of the rows under (m, n) weights, and their `log_joint`."""
        coefficients = least_squares(self.design, self.x, weight[:, None])
        squares = self._squares(coefficients)
        spare = np.maximum(weight @ self.seen.T - self.design.shape[1], 0)
        variance = np.vecdot(squares, weight[:, None]) / np.maximum(spare, 1)
        # A few rows may lie on a line by chance, so m spare ones are at least 1 / m as wide as all.
        variance += self.rounding + 1 / (spare + 1) ** 2
        lines = Lines(coefficients, variance, weight.sum(1) + 1e-9)
        return lines, self._log_joint(lines, squares)

    def log_joint(self, lines: Lines) -> np.ndarray:
        """(m, n) ln (rows x density)."""
        return self._log_joint(lines, self._squares(lines.coefficients))

    def _log_joint(self, lines: Lines, squares: np.ndarray) -> np.ndarray:
        log_peak = -np.log(2 * np.pi * lines.variance) / 2
        log_peak = log_peak @ self.seen if self.gaps[0].size else log_peak.sum(1, keepdims=True)
        log_joint = np.einsum("md,mdn->mn", -0.5 / lines.variance, squares)
        log_joint += np.log(lines.rows)[:, None] + log_peak
        return log_joint

    def _squares(self, coefficients: np.ndarray) -> np.ndarray:
        """(m, d, n) of the residuals; 0 in a missing cell."""
        m, d, q = coefficients.shape
        residual = (coefficients.reshape(-1, q) @ self.design.T).reshape(m, d, -1)
        residual -= self.x.T
        residual[:, *self.gaps] = 0
        return np.square(residual, out=residual)


def chances(log_odds: np.ndarray) -> np.ndarray:
    """SciPy's `expit`, in a third of its time and with no subnormal numbers."""
    return 1 / (1 + np.exp(np.minimum(-log_odds, 300)))


def log_one_plus(log_odds: np.ndarray) -> np.ndarray:
    """ln(1 + odds): `np.logaddexp` with 0, which is not vectorised."""
    return np.maximum(log_odds, 0) + np.log(1 + np.exp(-np.abs(log_odds)))


def best_line_cut(
    joint: np.ndarray, weight: np.ndarray, rounding: np.ndarray, n_covariates: int
) -> Cut | None:
    """`best_cut` for rows of covariates and then cells: which of two regressions each follows.

    EM runs from a few partitions of one regression's residuals. The `gain` is that of the rows
    with their sides, and `z` is the root of twice the log likelihood ratio.
    """
    n, d = len(joint), joint.shape[1] - n_covariates
    total = weight.sum()
    if n < 2 * (n_covariates + 3):
        return None
    design = np.column_stack([np.ones(n), _whitened(joint[:, :n_covariates], weight)[0]])
    x = joint[:, n_covariates:]
    x = x - np.nan_to_num(np.fmax.reduce(x, axis=0))
    residual = x - design @ least_squares(design, x, weight[None, None])[0].T
    residual, rounding = _standardised(residual, weight, rounding[n_covariates:])

    few = slice(None, None, -(-n // MOST_VIEWED_ROWS))
    sides = _first_sides(design[few], residual[few], weight[few], rounding)
    viewed = weight[few] * (total / weight[few].sum())
    points = Points(design[few], residual[few], rounding)
    for _ in range(_EM_STEPS):
        lines, log_joint = points.fitted(np.concatenate([1 - sides, sides]) * viewed)
        sides = chances(log_joint[len(sides) :] - log_joint[: len(sides)])

    points = Points(design, residual, rounding)
    first, second = np.split(points.log_joint(lines) - points.fitted(weight[None])[1], 2)
    gain = (first + log_one_plus(second - first)) @ weight
    side = second > first
    gain[side.all(1) | ~side.any(1)] = -np.inf
    best = gain.argmax()
    if gain[best] == -np.inf:
        return None
    chance = chances(second[best] - first[best])
    entropy = (entr(chance) + entr(1 - chance)) @ weight
    n_parameters = d * (design.shape[1] + 1) + 1
    z = np.sqrt(2 * max(gain[best], 0))
    chance_z = np.sqrt(n_parameters * max(np.log(total + 1), 3))
    return Cut(side[best].astype(int), float(gain[best] - entropy), float(z), float(chance_z))


def _first_sides(
    design: np.ndarray, residual: np.ndarray, weight: np.ndarray, rounding: np.ndarray
) -> np.ndarray:
    """(m, n) partitions that suit lines which cross, lie one within the other, or are parallel.

    Where two lines differ by D, a residual e is about +-D u / 2. So the leading principal axis of
    the products e u' lies along D (Yi, Caramanis and Sanghavi 2014).
    """
    filled = np.nan_to_num(residual)
    products = (filled[:, :, None] * design[:, None]).reshape(len(design), -1)
    weighted = products * np.sqrt(weight)[:, None]
    if products.shape[1] > _MOST_EXACT_AXES:
        axes = leading_axes(weighted, 2)
    else:
        axes = np.linalg.eigh(weighted.T @ weighted)[1][:, -2:].T
    distance = np.vecdot(filled, filled)
    sides = [*(axes @ products.T > 0), distance > np.median(distance)]
    if (parallel := best_cut(residual, weight, rounding)) is not None:
        sides.append(parallel.side == 1)
    return np.array(sides, float)


def _standardised(
    residual: np.ndarray, weight: np.ndarray, rounding: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With unit variances, and uncorrelated where no cell is missing; and `rounding` to match."""
    observed = ~np.isnan(residual)
    if observed.all() and len(residual) > 3 * residual.shape[1]:
        white, whitening = _whitened(residual, weight)
        if white.size:
            return white, rounding @ whitening**2
    variance = weight @ np.nan_to_num(residual) ** 2 / (weight @ observed + 1e-300) + rounding
    variance[variance == 0] = 1
    return residual / np.sqrt(variance), rounding / variance


def _whitened(x: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows on those principal axes along which they vary, and the matrix that does this."""
    basis = Basis.of(Rows(x, weight, extras={"covariates": x}))
    return basis.whitened(x), basis.whitening[: basis.rank].T
