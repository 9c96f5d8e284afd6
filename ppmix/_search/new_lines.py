"""A new regression where the fit expects too few rows: greedy EM (Verbeek and others 2003)."""

import numpy as np

from ppmix._search.settings import SETTINGS
from ppmix._search.sketch import Edit, Sketch, guard
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.lines import Lines, Points, chances, least_squares, log_one_plus
from ppmix.data.residuals import reliable_weights
from ppmix.data.rows import Rows

_CANDIDATES = 96
_FINALISTS = 12  # that are judged on all the rows
_EM_STEPS = 6
_MOST_VIEWED_ROWS = 512
# The variance with which a line among all the rows starts, as a share of the typical one.
_NARROW = 1 / 16


def births(sketch: Sketch, data: DataPass) -> list[Edit]:
    """A line of a typical width through the worst explained of all rows."""
    rows, misfit = data.least_likely(sketch.stats.at._replace(log_noise=None), SETTINGS.misfits)
    kept = slice(max(len(data.rows) // 10, 8))
    return _best_line(sketch, rows.take(kept), -misfit[kept], data.rows.weights.sum(), 1.0)


def clumps(sketch: Sketch) -> list[Edit]:
    """A narrow line where the sample is far denser than the fit expects."""
    rows = sketch.sample.rows
    return _best_line(sketch, rows, sketch.log_density, rows.weights.sum(), _NARROW)


def _best_line(
    sketch: Sketch, rows: Rows, log_p: np.ndarray, total: float, first_variance: float
) -> list[Edit]:
    """Each candidate starts through a few rows, and climbs with the fit's density p held.

    With the weight w and the density q it gains sum ln(1 - w + w q / p), over `total` rows of which
    all that q reaches are among these.
    """
    starts = sketch.starts
    complete = np.flatnonzero(~np.isnan(rows.x).any(1) & (rows.weights > 0))
    joint = starts.family.coordinates(rows)[complete]
    n, d = len(joint), rows.n_columns
    r = joint.shape[1] - d
    if n < r + 3:
        return []
    weight = reliable_weights(rows, starts.summary.spread)[complete]
    total = total - (rows.weights[complete] - weight).sum()

    # The cells are measured in the typical residual, which has the covariance I.
    covariances = blocks.dense(blocks.inverse(sketch.stats.at.precision))
    typical = np.tensordot(sketch.count / sketch.count.sum(), covariances, 1)
    root = np.linalg.cholesky(typical * guard(typical))
    whitening = np.linalg.inv(root).T
    x = (joint[:, r:] - joint[0, r:]) @ whitening
    design = np.column_stack([np.ones(n), joint[:, :r]])
    log_p = log_p[complete] + np.log(root.diagonal()).sum()
    rounding = sketch.rounding[r:] @ whitening**2

    def log_odds(lines: Lines, log_joint: np.ndarray, part: slice) -> np.ndarray:
        return log_joint - np.log(np.maximum(total - lines.rows, 1))[:, None] - log_p[part]

    def share(lines: Lines) -> np.ndarray:
        return np.minimum(lines.rows / total, 1 - 1e-9)

    def gains(lines: Lines, odds: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return log_one_plus(odds) @ weight + total * np.log1p(-share(lines))

    few = slice(None, None, -(-n // _MOST_VIEWED_ROWS))
    viewed = weight[few] * (weight.sum() / weight[few].sum())
    points = Points(design[few], x[few], rounding)
    arrival = starts.rng.standard_exponential((_CANDIDATES, len(viewed))) / viewed
    through = arrival <= np.partition(arrival, r, axis=1)[:, r, None]
    lines = Lines(
        least_squares(points.design, points.x, through[:, None].astype(float)),
        np.full((_CANDIDATES, d), first_variance) + rounding,
        np.full(_CANDIDATES, weight.sum() / 8),
    )
    odds = log_odds(lines, points.log_joint(lines), few)
    for _ in range(_EM_STEPS):
        lines, log_joint = points.fitted(chances(odds) * viewed)
        odds = log_odds(lines, log_joint, few)

    lines = lines.take(np.argsort(-gains(lines, odds, viewed))[:_FINALISTS])
    odds = log_odds(lines, Points(design, x, rounding).log_joint(lines), slice(None))
    gain = gains(lines, odds, weight)
    best = gain.argmax()
    if gain[best] < (d * (r + 2) + 1) * np.log(total + 1) / 2:
        return []
    # As a Gaussian, on covariates that are spread as those of all the rows.
    coefficients = root @ lines.coefficients[best]
    lift = np.vstack([np.eye(r), coefficients[:, 1:]])
    covariance = lift @ lift.T
    covariance[r:, r:] += root * lines.variance[best] @ root.T
    mean = np.r_[np.zeros(r), joint[0, r:] + coefficients[:, 0]]
    covariance = (covariance * guard(covariance))[None, None]
    return [Edit(gain[best], (), share(lines)[[best]] * sketch.total, mean[None], covariance)]
