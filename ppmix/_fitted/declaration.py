"""A fit as ordinary NumPyro callables: `fit.model` and `fit.guide`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp

from ppmix._fitted import row_sites
from ppmix._reading.spelling import HiddenLikelihood, OwnModel
from ppmix._reading.tracing import ModelFn
from ppmix.data.columns import Columns
from ppmix.data.rows import Rows
from ppmix.data.weighting import Weighting
from ppmix.distributions import Mixture
from ppmix.families.abilities import Ellipsoids, required
from ppmix.families.records import Array, allowed
from ppmix.guides import Guide


@dataclass(frozen=True, eq=False)
class Declaration:
    """The model as it was fitted: its K, its learned hyper-parameters, the weights and labels."""

    function: ModelFn
    x: np.ndarray  # the rows that the prior was read on; one stub row for a built-in model
    guide: Guide
    columns: Columns
    n_rows: int
    given_weight: np.ndarray | None  # 0 for the rows without a value
    label: np.ndarray | None
    missing: bool
    weighting: Weighting
    kept_rows: Rows | None = field(default=None, kw_only=True)  # for intervals; never saved

    @cached_property
    def weight(self) -> np.ndarray | None:
        """(N,) effective weights, to which the model raises each row's density."""
        return self.weighting.effective(self.given_weight, self.n_rows)

    def mixture(
        self,
        params: dict[str, Array] | None = None,
        x: Array = None,
        extras: Mapping[str, Array] | None = None,
    ) -> tuple[str, Any]:
        """Emit the prior's sites, and return the observed site's name and distribution.

        Args:
            params: replace learned hyper-parameters.
            x, extras: the (n, d) rows that the distribution is for, and all their extras, as
                `Rows` has them. Both may be traced. They matter only if the rows' mixtures differ.
        """
        extras = extras or {}
        if x is None or not (extras or isinstance(self.function, OwnModel)):
            x = self.x
        with _Intercept(len(x), self.guide.params() | (params or {})) as observed:
            self.function(x, self.n_components, **extras)
        return observed["name"], self.guide.observation.declared(observed["fn"], self.missing)

    @cached_property
    def n_components(self) -> int:
        return len(self.guide.components().weight)

    def model(self, x: Array = None, explicit: bool = False) -> None:
        """The NumPyro model. Without `x` it draws as many rows as were fitted.

        `explicit=True` gives each row's assignment, and its latent scale and missing cells if it
        has them, a site of its own. Otherwise they are integrated out.
        """
        name, mixture = self.mixture()
        rows = None if x is None else self._fitted_columns(x)
        if rows is not None and not mixture.event_shape:
            rows = rows[:, 0]
        with _EachRow(self.n_rows if rows is None else len(rows), self.weight):
            if explicit:
                required(self.guide.observation, Ellipsoids, "explicit=True")
                row_sites.model(name, mixture, rows, self.label, self.guide.owner)
            else:
                known = rows is not None and self.label is not None
                labelled = Labelled(mixture, self.label, self.guide.owner) if known else mixture
                numpyro.sample(name, labelled, obs=rows)

    def guide_fn(self, x: Array = None, explicit: bool = False) -> None:
        """The fitted guide. `explicit=True` adds the sites of each row, for the explicit model."""
        for factor in self.guide.factors:
            factor.bound(self._run).sample()
        if explicit:
            required(self.guide.observation, Ellipsoids, "explicit=True")
            if x is None or isinstance(x, jax.core.Tracer):
                raise ValueError(
                    "The explicit guide needs the rows x as an array, outside any jit."
                )
            rows = np.asarray(self._fitted_columns(x))
            with _EachRow(len(rows), self.weight):
                row_sites.guide(self.guide, Rows(rows, label=self.label))

    def _run(self) -> None:
        self.function(self.x, self.n_components)

    def _fitted_columns(self, x: Array) -> Array:
        if isinstance(x, jax.Array):
            x = x.reshape(len(x), len(self.columns))
        else:
            x = np.asarray(self.columns.read(x).values, dtype=float)
        if len(x) != self.n_rows and not (self.weight is None and self.label is None):
            raise ValueError(
                f"This model holds the weights or labels of the {self.n_rows} fitted rows, "
                f"but x has {len(x)}."
            )
        if not self.columns.aside.size:
            return x
        if isinstance(x, jax.core.Tracer):
            return x[:, self.columns.kept]
        return self.columns.narrow(np.asarray(x))


class _EachRow(numpyro.plate):
    """The plate of the rows, with each row's density raised to its weight."""

    def __init__(self, size: int, weight: np.ndarray | None) -> None:
        self.weight = weight
        super().__init__("rows", size)

    def process_message(self, msg: dict[str, Any]) -> None:
        super().process_message(msg)
        if msg["type"] == "sample" and self.weight is not None:
            msg["scale"] = self.weight if msg["scale"] is None else msg["scale"] * self.weight


class _Intercept(HiddenLikelihood):
    """Also hold the model's params at the learned values."""

    def __init__(self, n_rows: int, params: dict[str, Array]) -> None:
        self.params = params
        super().__init__(n_rows)

    def process_message(self, msg: dict[str, Any]) -> None:
        super().process_message(msg)
        if msg["type"] == "param":
            msg["value"] = self.params.get(msg["name"], msg["args"][0])
            msg["stop"] = True


class Labelled(dist.Distribution):
    """The density of each row together with its class, where it has one (label >= 0)."""

    support = dist.constraints.real_vector
    pytree_data_fields = ("mixture", "label")
    pytree_aux_fields = ("owner",)

    def __init__(self, mixture: Mixture, label: Array, owner: Array) -> None:
        self.mixture = mixture
        self.owner = None if owner is None else tuple(owner)
        self.label = label
        super().__init__(jnp.shape(label), mixture.event_shape)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        joint = self.mixture.component_log_probs(value)
        owner = None if self.owner is None else np.array(self.owner)
        possible = allowed(self.label, owner, joint.shape[-1])
        return logsumexp(jnp.where(possible, joint, -jnp.inf), -1)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.mixture.sample(key, sample_shape + self.batch_shape)
