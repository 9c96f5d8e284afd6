"""Priors that NumPyro lacks, and three of its own that wait to compute with JAX."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints


class Deferred(dist.Distribution):
    """Stands for a NumPyro distribution, which is built only to be sampled or scored.

    NumPyro factorises a matrix in the constructor. That compiles a dozen programs for each new
    shape, merely to read a model.
    """

    def _built(self) -> dist.Distribution:
        raise NotImplementedError

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self._built().sample(key, sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return self._built().log_prob(value)


class Wishart(Deferred):
    """NumPyro's `Wishart(concentration, rate_matrix=...)`, with mean concentration / rate."""

    support = constraints.positive_definite
    pytree_data_fields = ("concentration", "rate_matrix")
    reparametrized_params: ClassVar = ["rate_matrix"]

    def __init__(self, concentration: Any, *, rate_matrix: Any) -> None:
        self.concentration = concentration
        self.rate_matrix = rate_matrix
        shape = jnp.shape(rate_matrix)
        super().__init__(np.broadcast_shapes(jnp.shape(concentration), shape[:-2]), shape[-2:])

    def _built(self) -> dist.Distribution:
        return dist.Wishart(self.concentration, rate_matrix=jnp.asarray(self.rate_matrix))


class MultivariateNormal(Deferred):
    """NumPyro's `MultivariateNormal(loc, precision_matrix=...)`."""

    support = constraints.real_vector
    pytree_data_fields = ("loc", "precision_matrix")
    reparametrized_params: ClassVar = ["loc", "precision_matrix"]

    def __init__(self, loc: Any, *, precision_matrix: Any) -> None:
        self.loc = loc
        self.precision_matrix = precision_matrix
        shape = jnp.shape(precision_matrix)
        super().__init__(np.broadcast_shapes(jnp.shape(loc)[:-1], shape[:-2]), shape[-1:])

    def _built(self) -> dist.Distribution:
        return dist.MultivariateNormal(self.loc, precision_matrix=self.precision_matrix)


class Beta(Deferred):
    """NumPyro's `Beta`, whose constructor stacks its arguments with JAX."""

    support = constraints.unit_interval
    arg_constraints = dist.Beta.arg_constraints
    pytree_data_fields = ("concentration1", "concentration0")
    reparametrized_params: ClassVar = ["concentration1", "concentration0"]

    def __init__(self, concentration1: Any, concentration0: Any) -> None:
        self.concentration1 = concentration1
        self.concentration0 = concentration0
        super().__init__(np.broadcast_shapes(jnp.shape(concentration1), jnp.shape(concentration0)))

    def _built(self) -> dist.Distribution:
        return dist.Beta(self.concentration1, self.concentration0)


# The densities without a normaliser are `ImproperUniform`s, which NumPyro starts without sampling.


class ImproperDirichlet(dist.ImproperUniform):
    """The density prod_k w_k^(concentration_k - 1), without its normaliser."""

    pytree_data_fields = ("concentration",)

    def __init__(self, concentration: Any) -> None:
        self.concentration = concentration
        super().__init__(constraints.simplex, (), jnp.shape(concentration))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return ((self.concentration - 1) * jnp.log(value)).sum(-1)


class ImproperWishart(dist.ImproperUniform):
    """The density |T|^((concentration - d - 1) / 2) exp(-tr(rate_matrix T) / 2).

    A concentration of d + 1 is flat, and 0 is Jeffreys'. A small rate keeps a covariance from
    collapsing onto repeated rows.
    """

    pytree_data_fields = ("concentration", "rate_matrix")

    def __init__(self, concentration: Any, *, rate_matrix: Any) -> None:
        self.concentration = concentration
        self.rate_matrix = rate_matrix
        super().__init__(constraints.positive_definite, (), jnp.shape(rate_matrix))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        power = self.concentration - self.event_shape[-1] - 1
        return (power * jnp.linalg.slogdet(value)[1] - (self.rate_matrix * value).sum((-2, -1))) / 2


class ImproperNormal(dist.ImproperUniform):
    """The density |T|^(1/2) of a mean: Normal(m, (beta T)^-1) in the limit of beta = 0."""

    pytree_data_fields = ("precision_matrix",)

    def __init__(self, *, precision_matrix: Any) -> None:
        self.precision_matrix = precision_matrix
        shape = jnp.shape(precision_matrix)
        super().__init__(constraints.real_vector, shape[:-2], shape[-1:])

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return jnp.linalg.slogdet(self.precision_matrix)[1] / 2 + jnp.zeros(jnp.shape(value)[:-1])
