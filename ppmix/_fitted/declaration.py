"""A fit as ordinary NumPyro callables: `fit.model` and `fit.guide`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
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
from ppmix.data.extras import NO_EXTRAS, Extras
from ppmix.data.rows import Rows
from ppmix.data.table import Table
from ppmix.data.weighting import Weighting
from ppmix.distributions import Grouped, Mixture, unwrap
from ppmix.families.abilities import Ellipsoids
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
    extras: Extras = NO_EXTRAS
    kept_rows: Rows | None = field(default=None, kw_only=True)  # for sampling; never saved

    @cached_property
    def weight(self) -> np.ndarray | None:
        """(N,) effective weights, to which the model raises each row's density."""
        return self.weighting.effective(self.given_weight, self.n_rows)

    def mixture(
        self,
        params: dict[str, Array] | None = None,
        x: Array = None,
        extras: Mapping[str, Array] | None = None,
        n_components: int | None = None,
    ) -> tuple[str, Any]:
        """Emit the prior's sites, and return the observed site's name and distribution.

        Args:
            params: replace learned hyper-parameters.
            x, extras: the (n, d) rows that the distribution is for, and all their extras, as
                `Rows` has them. Both may be traced. They matter only if the rows' mixtures differ.
            n_components: another K than the fitted one.
        """
        extras = extras or {}
        if x is None or not (extras or isinstance(self.function, OwnModel)):
            x = self.x
        with _Intercept(len(x), self.guide.params() | (params or {})) as observed:
            self.function(x, n_components or self.n_components, **extras)
        declared = partial(self.guide.observation.declared, missing=self.missing)
        if isinstance(grouped := unwrap(observed["fn"]), Grouped):
            return observed["name"], grouped.over(declared(grouped.mixture))
        return observed["name"], declared(observed["fn"])

    @cached_property
    def n_components(self) -> int:
        return len(self.guide.components().weight)

    def model(self, x: Array = None, explicit: bool = False, **extras: Any) -> None:
        """The NumPyro model. Without `x` it draws as many rows as were fitted, or as have extras.

        `explicit=True` gives each row's assignment, and its latent scale and missing cells if it
        has them, a site of its own. Otherwise they are integrated out. The `extras` are the rows'
        `covariates=`, `errors=` and `groups=`, as `fit` takes them.
        """
        rows = None if x is None else self._fitted_columns(x)
        of_rows = self._extras_of(x, extras)
        n = next((len(part) for part in (rows, *of_rows.values()) if part is not None), self.n_rows)
        self._check_length(n)
        blank = np.broadcast_to(0.0, (n, len(self.columns.kept)))
        name, mixture = self.mixture(x=blank if rows is None else rows, extras=of_rows)
        if rows is not None and not mixture.event_shape:
            rows = rows[:, 0]
        with _EachRow(n, self.weight):
            if explicit and self._has_row_latents:
                row_sites.model(name, mixture, rows, self.label, self.guide.owner)
            elif explicit:
                row_sites.assigned_model(name, mixture, rows, self.label, self.guide.owner)
            else:
                known = rows is not None and self.label is not None
                labelled = Labelled(mixture, self.label, self.guide.owner) if known else mixture
                numpyro.sample(name, labelled, obs=rows)

    def guide_fn(self, x: Array = None, explicit: bool = False, **extras: Any) -> None:
        """The fitted guide. `explicit=True` adds the sites of each row, for the explicit model."""
        for factor in self.guide.factors:
            factor.bound(self._run).sample()
        if not explicit:
            return
        if x is None or any(map(_is_traced, (x, *extras.values()))):
            raise ValueError("The explicit guide needs the rows x as an array, outside any jit.")
        cells = np.asarray(self._fitted_columns(x))
        self._check_length(len(cells))
        rows = Rows(cells, label=self.label, extras=self._extras_of(x, extras))
        with _EachRow(len(rows), self.weight):
            if self._has_row_latents:
                row_sites.guide(self.guide, rows)
            else:
                row_sites.assignments(self.guide, rows)

    @property
    def _has_row_latents(self) -> bool:
        """Whether `row_sites` knows the rows' scales and missing cells."""
        return isinstance(self.guide.observation, Ellipsoids) and {*self.extras.names} <= {"groups"}

    def _run(self) -> None:
        self.function(self.x, self.n_components)

    def _fitted_columns(self, x: Array) -> Array:
        if isinstance(x, jax.Array):
            x = x.reshape(len(x), len(self.columns))
        else:
            x = np.asarray(self.columns.read(x).values, dtype=float)
        if not self.columns.aside.size:
            return x
        if isinstance(x, jax.core.Tracer):
            return x[:, self.columns.kept]
        return self.columns.narrow(np.asarray(x))

    def _check_length(self, n: int) -> None:
        if n != self.n_rows and not (self.weight is None and self.label is None):
            raise ValueError(
                f"This model holds the weights or labels of the {self.n_rows} fitted rows, "
                f"but x has {n}."
            )

    def _extras_of(self, x: Array, given: Mapping[str, Any]) -> dict[str, Array]:
        """As `Rows` has them. Under a trace, only their shapes can be checked."""
        given = {name: values for name, values in given.items() if values is not None}
        has_own = isinstance(self.function, OwnModel) and self.function.own
        if not (given or self.extras.names or has_own):
            return {}
        cells = None
        if x is not None and not _is_traced(x):
            cells = np.asarray(self.columns.read(x).values, dtype=float)
        parts: list[Array] = [cells, x, *given.values()]
        n = next((len(part) for part in parts if np.ndim(part)), self.n_rows)
        if isinstance(self.function, OwnModel) and not given and self.function.holds(n, cells):
            return self.function.fitted_extras
        traced = {name: values for name, values in given.items() if _is_traced(values)}
        if "groups" in traced:
            raise ValueError("groups= must be the groups' names as an array, outside any jit.")
        given |= {name: np.zeros(values.shape) for name, values in traced.items()}
        blank = np.broadcast_to(0.0, (n, len(self.columns)))
        table = Table(
            blank if cells is None else cells, self.columns.names, False, self.columns.levels
        )
        arrays = self.extras.read(None if cells is None else x, table, given)
        arrays |= {name: values.reshape(arrays[name].shape) for name, values in traced.items()}
        if isinstance(self.function, OwnModel):
            return self.function.extras_for(cells, arrays)
        if "errors" in arrays and self.columns.aside.size:
            kept = self.columns.kept
            errors = arrays["errors"][:, kept]
            arrays["errors"] = errors if errors.ndim == 2 else errors[..., kept]
        return arrays


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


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
        return self.mixture.expand(self.batch_shape).sample(key, sample_shape)
