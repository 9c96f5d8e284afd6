"""What a finished fit on the autodiff route reports of its components."""

import numpy as np

from ppmix._reading.autodiff.program import ModelProgram
from ppmix.families.autodiff.records import Assignment, Moments, Position


def described(at: Position, program: ModelProgram, assigned: Assignment) -> Position:
    """With the model's weights, averaged over the rows and the draws, and with its moments."""
    rows = assigned.rows
    share = rows.weights / rows.weights.sum()
    at = at._replace(moments=_moments(program.moments(at.point, rows), assigned))
    each = (program.weights(point, rows.extras, len(rows)) for point in at.points)
    weight = np.mean([w[0] if len(w) == 1 else share @ w for w in each], axis=0)
    weight = np.maximum(weight / weight.sum(), 1e-300)
    return with_weights(at, weight)


def with_weights(at: Position, weight: np.ndarray) -> Position:
    """These (K,) weights, or (K + 1,) with noise, as the averages of the model's own."""
    k = at.size
    log_weight = np.log(weight)
    log_noise = float(log_weight[k]) if len(weight) > k else None
    return at._replace(
        weight=weight[:k],
        log_weight=log_weight[:k],
        own_log_weight=log_weight[:k],
        log_noise=log_noise,
    )


def _moments(found: dict[str, np.ndarray], assigned: Assignment) -> Moments:
    """Those that vary by row are pooled over a component's rows, by the law of total variance."""
    moments = assigned.moments()
    mass = assigned.chances * assigned.rows.weights + 1e-300
    mass = (mass / mass.sum(1, keepdims=True)).T

    def pooled(values: np.ndarray) -> np.ndarray:
        return values[0] if len(values) == 1 else np.einsum("nk,nk...->k...", mass, values)

    if "means" not in found or not np.isfinite(found["means"]).all():
        return moments
    means = pooled(found["means"])
    moments = moments._replace(means=means, has_means=True)
    if "covariances" in found:
        within = pooled(found["covariances"])
    elif "variances" in found:
        within = pooled(found["variances"])[..., None] * np.eye(means.shape[1])
    else:
        return moments
    offsets = found["means"] - means
    covariances = within + np.einsum("nk,nki,nkj->kij", mass, offsets, offsets)
    if not (np.isfinite(covariances).all() and (covariances.diagonal(axis1=1, axis2=2) > 0).all()):
        return moments
    return moments._replace(covariances=covariances, has_covariances=True)
