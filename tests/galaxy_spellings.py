"""One conjugate mixture for the galaxies, in the ways that modellers write it."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.ops.indexing import Vindex

import ppmix

X = np.asarray(ppmix.datasets.galaxies()).ravel()


def prior(x, k):
    weights = numpyro.sample("weights", dist.Dirichlet(np.ones(k)))
    with numpyro.plate("components", k):
        precisions = numpyro.sample("precisions", dist.Gamma(2.0, x.var() / 10))
        means = numpyro.sample("means", dist.Normal(np.mean(x), (0.01 * precisions) ** -0.5))
    return weights, means, precisions**-0.5


def same_family(x, k):
    weights, means, scales = prior(x, k)
    return dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, scales))


def in_a_plate(x, k):
    mixture = same_family(x, k)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", mixture, obs=x)


def without_a_plate(x, k):
    numpyro.sample("x", same_family(x, k), obs=x)


def expanded(x, k):
    numpyro.sample("x", same_family(x, k).expand([len(x)]).to_event(1), obs=x)


def batched_by_row(x, k):
    weights, means, scales = prior(x, k)
    mixing = dist.Categorical(jnp.broadcast_to(weights, (len(x), k)))
    components = dist.Normal(means, scales).expand([len(x), k])
    numpyro.sample("x", dist.MixtureSameFamily(mixing, components), obs=x)


def by_ppmix(x):
    weights, means, scales = prior(x, 3)
    mixture = ppmix.Mixture(weights, means[:, None], scales[:, None] ** -2)
    numpyro.sample("x", mixture, obs=x[:, None])


def a_list(x, k):
    weights, means, scales = prior(x, k)
    components = [dist.Normal(means[j], scales[j]) for j in range(k)]
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.Mixture(dist.Categorical(weights), components), obs=x)


def assigned(x, k, infer=None, pick=lambda values, z: values[z]):
    weights, means, scales = prior(x, k)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights), infer=infer)
        numpyro.sample("x", dist.Normal(pick(means, z), pick(scales, z)), obs=x)


def by_logits_without_a_plate(x, k):
    weights, means, scales = prior(x, k)
    z = numpyro.sample("z", dist.Categorical(logits=jnp.log(weights)), sample_shape=x.shape)
    centres = numpyro.deterministic("centres", means[z])
    numpyro.sample("x", dist.Normal(centres, scales[z]).to_event(1), obs=jnp.asarray(x))


def by_row_number(x, k):
    weights, means, scales = prior(x, k)
    with numpyro.plate("rows", len(x)) as row:
        z = numpyro.sample("z", dist.Categorical(weights))
        centres = jnp.tile(means, (len(x), 1))[row, z]
        numpyro.sample("x", dist.Normal(centres, scales[z]), obs=x)


def as_vectors(x, k):
    weights, means, scales = prior(x, k)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        component = dist.MultivariateNormal(means[z, None], scales[z, None, None] ** 2)
        numpyro.sample("x", component, obs=x[:, None])


def with_an_option(x, shrinkage=1):
    weights, means, scales = prior(x, 3)
    components = dist.Normal(means / shrinkage, scales)
    numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


SPELLINGS = {
    "without a plate": without_a_plate,
    "expanded": expanded,
    "batched by row": batched_by_row,
    "a list": a_list,
    "an assignment": assigned,
    "enumerated": partial(assigned, infer={"enumerate": "parallel"}),
    "Vindex": partial(assigned, pick=lambda values, z: Vindex(values)[..., z]),
    "one-hot": partial(assigned, pick=lambda values, z: jnp.eye(len(values))[z] @ values),
    "logits": by_logits_without_a_plate,
    "row numbers": by_row_number,
    "vectors": as_vectors,
    "K written in": lambda x: in_a_plate(x, 3),
    "K written into an assignment": partial(assigned, k=3),
    "K written into a list": lambda velocities: a_list(velocities, 3),
    "K written in beside an option": with_an_option,
    "K written into a ppmix.Mixture": by_ppmix,
    "K by keyword": lambda x, *, n_components: assigned(x, n_components),
}
