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
from ppmix.distributions import Grouped, Mixture
from ppmix.families.records import Array, allowed, owners
from ppmix.guides import Guide


def model(
    name: str,
    observed: Mixture | Grouped,
    x: Array,
    label: np.ndarray | None,
    owner: np.ndarray | None,
) -> None:
    """The sites of the (N, d) rows, inside their plate; or new rows, if `x` is None.

    z ~ Categorical(weights), u ~ Gamma(a_z, b_z) and x ~ Normal(mean_z, (u T_z)^-1).
    """
    weights = jnp.asarray(observed.weights)
    mixture = observed.mixture if isinstance(observed, Grouped) else observed
    k, d = jnp.shape(mixture.means)
    drawn: Array = numpyro.sample("assignments", dist.Categorical(weights))
    if label is not None:
        size = len(mixture.weights)
        drawn_class = jnp.asarray(owners(owner, size, size))[drawn]
        numpyro.factor("labels", jnp.where((label < 0) | (label == drawn_class), 0, -jnp.inf))
    z = jnp.minimum(drawn, k - 1)
    is_noise = drawn == k
    scale: Array = jnp.ones(z.shape)
    if mixture.df is not None:
        shape, rate = (jnp.where(is_noise, 1, part[z]) for part in mixture.scale_prior)
        scale = numpyro.sample("scales", dist.Gamma(shape, rate))
    completed = x
    if x is not None and mixture.has_missing(x):
        # A cell that is not missing from a cluster's row is a spare standard normal.
        is_latent = jnp.isnan(x) & ~is_noise[:, None]
        spare = dist.Normal(jnp.zeros(d), 1).mask(~is_latent).to_event(1)
        completed = jnp.where(jnp.isnan(x), numpyro.sample("missing_cells", spare), x)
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
    numpyro.sample(name, cluster.mask(~is_noise), obs=completed)
    if mixture.resolution is not None:
        numpyro.factor("rounding", jnp.where(is_noise, 0, -scale * mixture.rounding[z] / 2))
    if mixture.noise is not None:
        numpyro.factor("noise", jnp.where(is_noise, mixture.noise.log_density(jnp, x), 0))


def assigned_model(
    name: str, mixture: Any, x: Array, label: np.ndarray | None, owner: np.ndarray | None
) -> None:
    """The same for any other mixture, whose rows have no latent but z: p(x, z) is one factor."""
    if x is None:
        raise ValueError("For these components, the explicit model needs the rows x.")
    joint = mixture.component_log_probs(x)
    k = joint.shape[-1]
    if label is not None:
        joint = jnp.where(allowed(label, owner, k), joint, -jnp.inf)
    z: Array = numpyro.sample("assignments", dist.Categorical(np.full(k, 1 / k)).mask(False))
    numpyro.factor(name, joint[jnp.arange(len(joint)), z])


def assignments(fitted: Guide, rows: Rows) -> Array:
    """q(z) = the responsibilities."""
    data = DataPass(rows, fitted.observation)
    chances = data.each_row(fitted.components(), bodies.probabilities)
    return numpyro.sample("assignments", dist.Categorical(jnp.asarray(chances)))


def guide(fitted: Guide, rows: Rows) -> None:
    """The best guide for each row's latents, given the guide of the parameters.

    With c observed cells at the squared distance D, and the missing cells m:

        q(z) = the responsibilities
        q(u | z) = Gamma(a_z + c / 2, b_z + D_z / 2)
        q(x_m | u, z) = Normal(the regression of component z, (u T_z[m, m])^-1)
    """
    at = fitted.components()
    family = fitted.elliptical
    k, d = at.mean.shape
    drawn = assignments(fitted, rows)
    z = jnp.minimum(drawn, k - 1)
    is_noise = drawn == k
    missing = np.isnan(rows.x)
    unlabelled = DataPass(Rows(rows.x), family)
    chosen = jnp.arange(len(rows)), z
    scale: Array = jnp.ones(len(rows))
    if at.shape is not None:
        distances = unlabelled.each_row(at, bodies.distances) + family.excess(at)
        shape = jnp.asarray(at.shape)[z] + (~missing).sum(1) / 2
        rate = jnp.asarray(at.rate + distances / 2)[chosen]
        shape, rate = (jnp.where(is_noise, 1, part) for part in (shape, rate))
        scale = numpyro.sample("scales", dist.Gamma(shape, rate))
    if missing.any():
        alone = (at.take(np.array([j]))._replace(log_noise=None) for j in range(k))
        regressions = jnp.stack([unlabelled.each_row(one, bodies.completed) for one in alone], 1)
        # As in the model, every other cell is a spare standard normal.
        is_latent = missing & ~is_noise[:, None]
        precision = jnp.asarray(blocks.dense(at.precision))[z] * scale[:, None, None]
        precision = jnp.where(is_latent[:, None] & is_latent[:, :, None], precision, jnp.eye(d))
        mean = jnp.where(is_latent, regressions[chosen], 0)
        numpyro.sample("missing_cells", dist.MultivariateNormal(mean, precision_matrix=precision))
