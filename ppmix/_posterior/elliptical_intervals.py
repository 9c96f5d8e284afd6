"""The marginals of a Normal-Wishart guide's means and sds, widened by linear response."""

import numpy as np
from scipy.special import gammaincinv, stdtrit

from ppmix._fitted.recorded import Recorded, inverse_scales
from ppmix._posterior.charts.elliptical import EllipticalChart
from ppmix._posterior.stretch import Stretch
from ppmix._util import blocks
from ppmix.data.columns import Columns
from ppmix.distributions.dither import narrowed


def means_and_sds(
    posterior: Recorded, q: EllipticalChart, widen: Stretch, columns: Columns, ends: np.ndarray
) -> np.ndarray:
    """(2, K, all columns, 2) quantiles at the two `ends`."""
    precision = inverse_scales(posterior.guide.components())
    undithering = posterior.undithering(precision)
    each = [_component(columns, q, widen, k, maps, ends) for k, maps in enumerate(undithering)]
    found = np.stack(each, axis=1)
    if posterior.observed is not None:
        least = np.array(_of_observed_cells(posterior, q, narrowed(precision, undithering), ends))
        kept = found[:, :, columns.kept]
        found[:, :, columns.kept, 0] = np.minimum(kept[..., 0], least[..., 0])
        found[:, :, columns.kept, 1] = np.maximum(kept[..., 1], least[..., 1])
    return found


def _widening(widen: Stretch, where: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """(n, 1) corrected sd / mean-field sd, of quantities with (n, p) gradients at `where`."""
    after = widen.variances(where, gradients)
    before = (gradients**2).sum(1)
    return np.sqrt(np.divide(after, before, out=np.ones(len(after)), where=before > 0))[:, None]


def _component(
    columns: Columns,
    q: EllipticalChart,
    widen: Stretch,
    k: int,
    undithering: np.ndarray,
    ends: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """A mean's Student-t and a variance's inverse Gamma, in each of the user's columns.

    With s^2 an entry on the diagonal of (E T)^-1, and t = dof - b + 1:

        mean ~ m + s sqrt(dof / (t strength)) StudentT(t)
        variance ~ s^2 dof / ChiSquare(t)

    Both (d, 2) intervals are then widened about their centres, the second on the log scale.
    """
    row, column = q.triangle
    d = q.mean.shape[1]
    size = q.root.shape[-1]
    free_k = k % len(q.root)
    precision_index = q.index.precisions[free_k]
    # Each column, as a combination of the component's whitened ones.
    inverse = (
        np.linalg.inv(np.broadcast_to(q.root[free_k], (d // size, size, size))) @ undithering.mT
    )
    loading = columns.widen(blocks.dense(inverse[None])[0], shift=False).T
    sd = np.sqrt((loading**2).sum(1, keepdims=True))
    unit = (loading / np.maximum(sd, 1e-300)).reshape(len(sd), -1, size)
    gradients = unit[..., row] * unit[..., column] * 2 / q.repeats
    if q.root.shape[1] == 1:
        gradients = gradients.sum(1, keepdims=True)
    gradients = (gradients * q.scale_at(precision_index)).reshape(len(sd), -1)

    dof = q.dof[free_k, 0]
    t_dof = dof - size + 1
    half_width = sd * stdtrit(t_dof, ends) * np.sqrt(dof / t_dof / q.strength[k])
    log_variance = np.log(dof / 2 / gammaincinv(t_dof / 2, ends[::-1]))
    log_centre = np.log(dof / t_dof)
    deviation = (log_variance - log_centre) * _widening(widen, precision_index.ravel(), gradients)
    means = columns.widen(q.mean[k])[:, None] + half_width * _widening(
        widen, q.index.locations[k, 0], loading
    )
    return means, sd * np.exp((log_centre + deviation) / 2)


def _of_observed_cells(
    posterior: Recorded, q: EllipticalChart, precision: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """(K, d, 2) intervals for the means and sds that no others may be narrower than.

    A column's residual, given the others, is known only from its observed cells and the prior.
    Where those are few, the tails are heavier than a linear correction makes them.
    """
    size = precision.shape[-1]
    prior_rows = q.mean_prior_rows[:, None]
    strength = prior_rows + (q.strength[:, None] - prior_rows) * posterior.shares
    dof = (q.dof[:, :1] - posterior.unobserved_rows())[..., None]
    marginal_variance = blocks.diagonal(blocks.inverse(precision))[..., None]
    # With no prior, a regression passes through so few cells exactly, and explains nothing.
    n_observed = posterior.counts[:, None] * posterior.shares + q.guide.prior_rows
    residual = np.where(
        n_observed[..., None] < size + 0.5,
        marginal_variance,
        1 / blocks.diagonal(precision)[..., None],
    )
    dof = np.maximum(dof, size)
    t_dof = dof - size + 1
    half_width = stdtrit(t_dof, ends) * np.sqrt(residual * dof / t_dof / strength[..., None])
    explained = np.maximum(marginal_variance - residual, 0)
    variance = explained + residual * dof / 2 / gammaincinv(t_dof / 2, ends[::-1])
    return q.mean[..., None] + half_width, np.sqrt(variance)
