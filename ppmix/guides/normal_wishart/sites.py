"""The ways in which a model may spell a Normal-Wishart prior."""

from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from numpyro.distributions import constraints

from ppmix._util import blocks
from ppmix.distributions import ImproperNormal, ImproperWishart, MultivariateNormal, Wishart
from ppmix.guides.trace import Latent, Site, Trace, shared

_GAMMAS = (dist.Gamma, dist.InverseGamma)
_WISHARTS = (Wishart, ImproperWishart, dist.Wishart, dist.InverseWishart)
_INVERTED = (dist.InverseGamma, dist.InverseWishart)
_NORMALS = (MultivariateNormal, dist.MultivariateNormal, dist.Normal)


def read(trace: Trace) -> dict[str, Any] | None:
    """The fields of a `NormalWishart`, or None if the prior is something else."""
    means = trace.find(trace.means, *_NORMALS, ImproperNormal, dist.ImproperUniform)
    found = _find_precisions(trace)
    if means is None or found is None or means.site.shape[:1] != trace.means.shape[:1]:
        return None
    mean_prior = _read_means(trace, means)
    if mean_prior is None:
        return None
    precisions, pooled, shape = found
    dof, scatter = _read_precisions(precisions, shape)
    return mean_prior | {
        "sites": (precisions.site, means.site),
        "dof": float(dof.flat[0]) if (dof == dof.flat[0]).all() else shared(dof),
        "scatter": shared(scatter),
        "normalised": type(precisions.prior) is not ImproperWishart,
        "inverted": type(precisions.prior) in _INVERTED,
        "pooled": pooled,
    }


def block_guide(
    site: Site, dof: np.ndarray, scatter: np.ndarray, inverted: bool
) -> dist.Distribution:
    """The distribution of (K', B') Wishart blocks, in the shape and coordinates of a site."""
    scatter = scatter.reshape(site.shape)
    if scatter.size == dof.size:
        gamma = dist.InverseGamma if inverted else dist.Gamma
        return gamma(dof.reshape(site.shape) / 2, scatter / 2)
    if inverted:
        return dist.InverseWishart(dof.reshape(site.shape[:-2]), scale_matrix=scatter)
    return Wishart(dof.reshape(site.shape[:-2]), rate_matrix=scatter)


def _find_precisions(trace: Trace) -> tuple[Latent, tuple[int, ...], tuple[int, ...]] | None:
    """The site that the precisions come from, the axes that share it, and its shape as blocks."""
    full = trace.precisions.shape
    for latent in trace.of_type(*_WISHARTS, *_GAMMAS):
        size = 1 if type(latent.prior) in _GAMMAS else latent.site.shape[-1]
        # With K = d and equal precisions, only the site's shape tells spherical from tied.
        singly = ((1,), (0,)) if latent.site.shape == (full[0], 1) else ((0,), (1,))
        for pooled in ((), *singly, (0, 1)):
            shape = tuple(1 if axis in pooled else n for axis, n in enumerate(full))
            if size != full[-1] or latent.value.size != np.prod(shape):
                continue
            value = latent.value.reshape(shape)
            value = blocks.inverse(value) if type(latent.prior) in _INVERTED else value
            if trace.close(value, trace.precisions):
                return latent, pooled, shape
    return None


def _read_precisions(latent: Latent, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The (K', B') dof and the scatter of the prior on blocks of this shape."""
    prior, site = latent.prior, latent.site
    if type(prior) in _GAMMAS:
        dof = np.broadcast_to(2 * latent.parameter("concentration"), site.shape)
        scatter = 2 * latent.parameter("rate")
    else:
        dof = np.broadcast_to(np.asarray(prior.concentration, dtype=float), site.shape[:-2])
        if type(prior) is dist.Wishart:
            scatter = _inverse_of_square(prior.scale_tril)
        elif type(prior) is dist.InverseWishart:
            scatter = np.asarray(prior.scale_matrix, dtype=float)
        else:
            scatter = np.asarray(prior.rate_matrix, dtype=float)
    scatter = np.broadcast_to(scatter, site.shape).reshape(shape)
    if type(prior) is not ImproperWishart:
        if not (dof > shape[-1] - 1).all():
            raise ValueError(
                f"The concentration at site {site.name!r} must be above {shape[-1] - 1}."
            )
        try:
            valid = np.isfinite(blocks.log_det(scatter)).all()
        except np.linalg.LinAlgError:
            valid = False
        if not valid:
            raise ValueError(f"The scale at site {site.name!r} must be positive definite.")
    return dof.reshape(shape[:2]), scatter


def _read_means(trace: Trace, latent: Latent) -> dict[str, Any] | None:
    """The prior's `mean` and `mean_precision`, if it is flat or has a multiple of each T."""
    k, d = trace.means.shape
    prior = latent.prior
    if type(prior) is dist.ImproperUniform:
        is_flat = prior.support.base_constraint in (constraints.real, constraints.real_vector)
        return {"mean": np.zeros((1, d)), "mean_precision": None} if is_flat else None

    def per_cell(name: str) -> np.ndarray:
        return np.broadcast_to(latent.parameter(name), latent.site.shape).reshape(k, d)

    if type(prior) is dist.Normal:
        # As blocks, so that K diagonal precisions take no K x d x d entries.
        precision = blocks.from_diagonal(per_cell("scale") ** -2, 1)
    elif prior.event_shape != (d,):
        return None
    elif type(prior) is dist.MultivariateNormal:
        precision = _inverse_of_square(prior.scale_tril).reshape(-1, 1, d, d)
    else:
        precision = np.asarray(prior.precision_matrix, dtype=float).reshape(-1, 1, d, d)
    size = max(precision.shape[-1], trace.precisions.shape[-1])
    precision = blocks.resized(precision, size)
    observed = blocks.resized(trace.precisions, size)
    ratio = precision[:, 0, 0, 0] / observed[:, 0, 0, 0]
    if not trace.close(precision, ratio[:, None, None, None] * observed):
        return None
    if type(prior) is ImproperNormal:
        return {"mean": np.zeros((1, d)), "mean_precision": np.zeros(1)}
    loc = per_cell("loc")
    return {"mean": loc[:1] if (loc == loc[0]).all() else loc, "mean_precision": shared(ratio)}


def _inverse_of_square(tril: ArrayLike) -> np.ndarray:
    """(L L')^-1."""
    root = np.asarray(tril, dtype=float)
    return blocks.inverse(root @ root.mT)
