"""The explicit form of a model and its guide, with latent sites for each row.

The reported ELBO is the bound of this pair. Summing the latents out gives a tighter one.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix.data.rows import Rows
from ppmix.distributions import Mixture
from ppmix.guides import Guide


def allowed(label: Any, size: int) -> Any:
    """(N, size): the components that each row may belong to."""
    return (label[:, None] < 0) | (label[:, None] == np.arange(size))


def model(name: str, mixture: Mixture, x: Any, label: np.ndarray | None) -> None:
    """The sites of the rows, inside their plate."""
    k, d = jnp.shape(mixture.means)
    drawn: Any = numpyro.sample("assignments", dist.Categorical(jnp.asarray(mixture.weights)))
    if label is not None:
        numpyro.factor("labels", jnp.where((label < 0) | (label == drawn), 0, -jnp.inf))
    z, is_noise = jnp.minimum(drawn, k - 1), drawn == k
    scale: Any = jnp.ones(z.shape)
    if mixture.df is not None:
        shape, rate = (jnp.where(is_noise, 1, part[z]) for part in mixture.scale_prior)
        scale = numpyro.sample("scales", dist.Gamma(shape, rate))
    whole = x
    if x is not None and mixture.has_missing(x):
        # A cell that is not missing from a cluster's row is a spare standard normal.
        wanted = jnp.isnan(x) & ~is_noise[:, None]
        spare = dist.Normal(jnp.zeros(d), 1).mask(~wanted).to_event(1)
        whole = jnp.where(jnp.isnan(x), numpyro.sample("missing_cells", spare), x)
    root = mixture.recorded_tril if x is None else mixture.scale_tril
    cluster = dist.MultivariateNormal(
        jnp.asarray(mixture.means)[z], scale_tril=root[z] / jnp.sqrt(scale)[:, None, None]
    )
    if x is None:
        if mixture.noise is None:
            numpyro.sample(name, cluster)
            return
        shares = numpyro.sample("noise_quantiles", dist.Uniform(jnp.zeros(d), 1).to_event(1))
        background = mixture.noise.quantile(jnp, shares)
        members = numpyro.sample("cluster_rows", cluster)
        numpyro.deterministic(name, jnp.where(is_noise[:, None], background, members))
        return
    numpyro.sample(name, cluster.mask(~is_noise), obs=whole)
    if mixture.resolution is not None:
        numpyro.factor("rounding", jnp.where(is_noise, 0, -scale * mixture.rounding[z] / 2))
    if mixture.noise is not None:
        numpyro.factor("noise", jnp.where(is_noise, mixture.noise.log_density(jnp, x), 0))


def guide(fitted: Guide, rows: Rows) -> None:
    """The best guide for each row's latents, given the guide of the parameters."""
    at, x = fitted.components(), rows.x
    k, d = at.mean.shape
    chances = DataPass(rows, fitted.elliptical).each_row(at, bodies.probabilities)
    drawn: Any = numpyro.sample("assignments", dist.Categorical(jnp.asarray(chances)))
    missing = np.isnan(x)
    if at.shape is None and not missing.any():
        return
    z, is_noise = jnp.minimum(drawn, k - 1), drawn == k
    precision, mean = jnp.asarray(blocks.dense(at.precision))[z], jnp.asarray(at.mean)[z]
    offset = jnp.where(missing, 0, np.nan_to_num(x) - mean)
    wanted = missing & ~is_noise[:, None]
    if missing.any():
        inner = jnp.where(wanted[:, None] & wanted[:, :, None], precision, jnp.eye(d))
        force = jnp.einsum("nij,nj->ni", precision, offset) * wanted
        offset -= jnp.linalg.solve(inner, force[..., None])[..., 0]
    scale: Any = jnp.ones(len(x))
    if at.shape is not None:
        excess = jnp.asarray(fitted.elliptical.excess(at))[z]
        distance = jnp.einsum("ni,nij,nj->n", offset, precision, offset) + excess
        shape = jnp.asarray(at.shape)[z] + (~missing).sum(1) / 2
        rate = jnp.asarray(at.rate)[z] + distance / 2
        scale = numpyro.sample(
            "scales", dist.Gamma(*(jnp.where(is_noise, 1, p) for p in (shape, rate)))
        )
    if missing.any():
        scaled = inner * jnp.where(wanted[:, None] & wanted[:, :, None], scale[:, None, None], 1)
        cells = dist.MultivariateNormal(
            jnp.where(wanted, mean + offset, 0), precision_matrix=scaled
        )
        numpyro.sample("missing_cells", cells)
