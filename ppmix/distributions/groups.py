"""Mixtures whose weights differ between groups of rows."""

from copy import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

from ppmix.distributions.priors import Deferred


class GroupDirichlet(Deferred):
    """Each group's weights: Dirichlet(concentration_g x base), as a (G, K) batch.

    Args:
        base: (K,) the weights that a group has on average.
        concentration: (G,) how many rows that average is worth to each group.
        shares: (G,) of all the rows that each group holds.
    """

    support = constraints.simplex
    pytree_data_fields = ("base", "concentration", "shares")

    def __init__(self, base: Any, concentration: Any, shares: Any) -> None:
        self.base = base
        self.concentration = concentration
        self.shares = shares
        super().__init__(jnp.shape(concentration), jnp.shape(base))

    def pooled(self, value: Any) -> Any:
        """The (K,) weights of a row whose group is unknown, from the groups' (G, K)."""
        return self.shares @ value

    def _built(self) -> dist.Distribution:
        return dist.Dirichlet(self.concentration[:, None] * self.base)


class Grouped(dist.Distribution):
    """A batch of n rows from a mixture's components, each with the weights of its group.

    Args:
        mixture: has `component_log_probs` and (K,) `weights`, which serve the group -1.
        group_weights: (G, K).
        groups: (n,) the number of each row's group.
    """

    pytree_data_fields = ("mixture", "group_weights", "groups")

    def __init__(self, mixture: Any, group_weights: Any, groups: Any) -> None:
        self.mixture = mixture
        self.group_weights = group_weights
        self.groups = groups
        super().__init__(jnp.shape(groups), mixture.event_shape)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return self.mixture.support

    @property
    def weights(self) -> jax.Array:
        """(n, K) each row's."""
        return jnp.vstack([self.group_weights, self.mixture.weights])[self.groups]

    def over(self, mixture: Any) -> "Grouped":
        """The same groups, over the components of another mixture."""
        return Grouped(mixture, self.group_weights, self.groups)

    def component_log_probs(self, value: Any) -> jax.Array:
        """ln p(row, component) of (..., n, d) rows, as (..., n, K), with any noise last."""
        unweighted = self._with_weights(np.ones(jnp.shape(self.mixture.weights)))
        return unweighted.component_log_probs(value) + jnp.log(self.weights)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return logsumexp(self.component_log_probs(value), axis=-1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        """Every component proposes each row, and the row's group chooses among them."""
        choosing, proposing = jax.random.split(key)
        shape = (*sample_shape, *self.batch_shape)
        drawn = jax.random.categorical(choosing, jnp.log(self.weights), shape=shape)
        copies = shape[: len(shape) - len(self.mixture.batch_shape)]
        one_hot = jnp.eye(len(self.mixture.weights))
        proposed = jax.lax.map(lambda w: self._with_weights(w).sample(proposing, copies), one_hot)
        chosen = drawn.reshape(1, *shape, *(1,) * self.event_dim)
        return jnp.take_along_axis(proposed, chosen, axis=0)[0]

    def _with_weights(self, weights: Any) -> Any:
        mixture = copy(self.mixture)
        mixture.weights = weights
        return mixture
