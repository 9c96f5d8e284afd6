"""The canonical model's mixture, where the rows' differ or NumPyro has no class for it."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

from ppmix._reading.spelling.likelihood import Arrays, Part, RowLikelihood
from ppmix._reading.supports import base_constraint
from ppmix.families.records import Array


class RowMixture(dist.Distribution):
    """A mixture for each of n rows, with the methods of NumPyro's mixtures.

    A row outside a component's support has no density under it. A NaN cell is integrated out, if
    it is independent of the rest given the component.

    Args:
        values: of the model's latent and param sites.
        extras: the (n, ...) arrays that the likelihood needs. Without any, all rows are alike.
    """

    pytree_data_fields = ("values", "extras")
    pytree_aux_fields = ("likelihood",)

    def __init__(self, likelihood: RowLikelihood, values: Arrays, extras: Arrays) -> None:
        self.likelihood = likelihood
        self.values = dict(values)
        self.extras = dict(extras)
        batch_shape = next((np.shape(array)[:1] for array in extras.values()), ())
        super().__init__(batch_shape, likelihood.source.rows["x"].shape[1:])

    @property
    def mixture_size(self) -> int:
        return self.likelihood.source.form.n_components

    @property
    def component_name(self) -> str:
        """The classes of its distributions."""
        kinds = (type(part.distribution).__name__ for part in self.likelihood.outline)
        return " and ".join(dict.fromkeys(name.removesuffix("Distribution") for name in kinds))

    @property
    def support(self) -> constraints.Constraint:
        """That of every cell if they have one, without parameters; or else a wider one."""
        supports = [base_constraint(p.distribution.support) for p in self.likelihood.outline]
        first = supports[0]
        is_shared = all(support is first for support in supports) and not vars(first)
        if not (is_shared and first.event_dim <= self.event_dim):
            is_discrete = all(support.is_discrete for support in supports)
            first = constraints.integer_greater_than(-(2**31)) if is_discrete else constraints.real
        return constraints.independent(first, self.event_dim - first.event_dim)

    @property
    def mixing_distribution(self) -> dist.Distribution:
        argument = self._each_row(lambda row: self.likelihood.mixing(self.values, row))
        return dist.Categorical(**argument)

    @property
    def component_mean(self) -> Array:
        """(n, K, ...)."""
        return self._moment("mean")

    @property
    def component_variance(self) -> Array:
        """Of cells that are independent given the component, so these are all its covariance."""
        if any(prod(part.distribution.event_shape) > 1 for part in self.likelihood.outline):
            raise NotImplementedError("The cells of one event may depend on each other.")
        return self._moment("variance")

    def component_log_probs(self, value: Array) -> Array:
        """(..., K) ln p(row, component)."""

        def joint(row: Arrays) -> Array:
            def density(parts: list[Part]) -> Array:
                return sum(_log_density(part, part.cells(row["x"])) for part in parts)

            return self._log_weights(row) + self.likelihood.each(density, self.values, row)

        return self._each_row(joint, value)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        return logsumexp(self.component_log_probs(value), axis=-1)

    def component_sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """(..., n, K, ...) a row from each component."""

        def drawn(row: Arrays) -> Array:
            components = jnp.arange(self.mixture_size)
            if "x" not in self.likelihood.needs:
                return self._drawn(row)
            return jax.vmap(lambda z: self._drawn_from(row, z))(components)

        rows = self._each_row(drawn, sample_shape=sample_shape, key=key)
        return rows.reshape(*rows.shape[:-1], *self.event_shape)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        def drawn(row: Arrays) -> Array:
            z = jax.random.categorical(jax.random.fold_in(row["key"], 0), self._log_weights(row))
            return self._drawn_from(row, z)

        rows = self._each_row(drawn, sample_shape=sample_shape, key=key)
        return rows.reshape(self.shape(sample_shape))

    def _log_weights(self, row: Arrays) -> Array:
        mixing = dist.Categorical(**self.likelihood.mixing(self.values, row))
        return jax.nn.log_softmax(mixing.logits)

    def _drawn_from(self, row: Arrays, z: Array) -> Array:
        """(d,) cells. A site may depend on earlier ones: with the same key, each round adds one."""
        sites = self.likelihood.source.form.observed
        for _ in range(len(sites) if "x" in self.likelihood.needs else 1):
            row = {**row, "x": self._drawn(row)[z]}
        return row["x"]

    def _drawn(self, row: Arrays) -> Array:
        """(K, d)."""

        def draw(part: Part) -> Array:
            shape = part.full_shape[: len(part.full_shape) - part.distribution.event_dim]
            key = jax.random.fold_in(row["key"], 1 + part.columns[0])
            return _with_whole_totals(part.distribution).expand(shape).sample(key)

        return self._cells(draw, row)

    def _moment(self, name: str) -> Array:
        sites = self.likelihood.source.form.observed
        if len(sites) > 1 and "x" in self.likelihood.needs:
            raise NotImplementedError("Columns that depend on each other have no known moments.")
        moments = self._each_row(
            lambda row: self._cells(lambda part: getattr(part.distribution, name), row)
        )
        return moments.reshape(*moments.shape[:-1], *self.event_shape)

    def _cells(self, function: Callable[[Part], Array], row: Arrays) -> Array:
        """(K, d) what `function` gives for each observed site, in the columns of x."""

        def joined(parts: list[Part]) -> Array:
            each = [jnp.broadcast_to(function(p), p.full_shape).reshape(p.width, -1) for p in parts]
            columns = [column for part in parts for column in part.columns]
            return jnp.concatenate(each, axis=1, dtype=float)[:, np.argsort(columns)]

        return self.likelihood.each(joined, self.values, row)

    def _each_row(
        self,
        function: Callable[[Arrays], Any],
        x: Array = None,
        sample_shape: tuple[int, ...] = (),
        key: jax.Array | None = None,
    ) -> Any:
        """Map over the rows, each with its extras, its (d,) "x" (or ones) and its own "key"."""
        x = np.ones(self.shape(sample_shape)) if x is None else x
        batch_shape = np.shape(x)[: np.ndim(x) - self.event_dim]
        batch_shape = np.broadcast_shapes(batch_shape, self.batch_shape)
        n = prod(batch_shape)

        def flat(array: Array, entry_shape: tuple[int, ...]) -> Array:
            return jnp.broadcast_to(array, batch_shape + entry_shape).reshape(n, prod(entry_shape))

        rows = {name: flat(array, np.shape(array)[1:]) for name, array in self.extras.items()}
        rows["x"] = flat(x, self.event_shape).astype(float)
        if key is not None:
            rows["key"] = jax.random.split(key, n)
        made = jax.vmap(function)(rows)
        return jax.tree.map(lambda array: array.reshape(batch_shape + array.shape[1:]), made)


def log_prob(distribution: dist.Distribution, value: Array) -> Array:
    """At cells of x, which are floats where NumPyro may index with them."""
    is_discrete = distribution.support is not None and distribution.support.is_discrete
    return distribution.log_prob(value.astype(int) if is_discrete else value)


def _with_whole_totals(distribution: Any) -> dist.Distribution:
    """Covariates are floats, and NumPyro draws a binomial only from a total that is an integer."""
    changed = copy(distribution)
    if isinstance(distribution, dist.BinomialProbs | dist.BinomialLogits | dist.BetaBinomial):
        changed.total_count = jnp.asarray(distribution.total_count).astype(int)
    elif "base_dist" in vars(distribution):
        changed.base_dist = _with_whole_totals(distribution.base_dist)
    return changed


def _log_density(part: Part, value: Array) -> Array:
    """(width,). NumPyro continues a density past the ends of its support."""
    distribution = part.distribution
    support = distribution.support or constraints.real
    event_axes = tuple(range(-distribution.event_dim, 0))
    is_missing = jnp.isnan(value).all(event_axes)
    is_possible = ~is_missing
    if base_constraint(support) is not constraints.real:
        is_possible &= support(value)
    # Where the density is not used, it must still have a gradient.
    with suppress(NotImplementedError):
        inside = jax.lax.stop_gradient(support.feasible_like(value))
        value = jnp.where(jnp.expand_dims(is_possible, event_axes), value, inside)
    density = jnp.where(is_possible, log_prob(distribution, value), -jnp.inf)
    return jnp.where(is_missing, 0, density).reshape(part.width, -1).sum(1)
