"""What the built-in models share: priors that start from a summary of the rows."""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from numpyro.distributions.constraints import Constraint

from ppmix._util.arguments import check_choice, check_numbers, is_option
from ppmix._util.frozen import ReadOnly
from ppmix.data.describing import Rules, describe
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.data.table import Table, as_table
from ppmix.distributions import (
    LogLinearMixture,
    LowRankMixture,
    Mixture,
    NoiseBox,
    ProductMixture,
    ProductNoise,
    as_mixture,
)
from ppmix.models.discrete import sample_probabilities, sample_rates
from ppmix.models.groups import by_group
from ppmix.models.regression import as_columns, sample_predictors, with_extras


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(ReadOnly, ABC):
    """A NumPyro model whose priors depend on the rows only through their `Summary`."""

    noise: bool = False
    resolution: Any = "auto"
    summary: Summary | None = None

    def __call__(
        self,
        x: Any,
        n_components: int,
        groups: Any = None,
        covariates: Any = None,
        errors: Any = None,
    ) -> None:
        if self.summary is None and isinstance(x, jax.core.Tracer):
            raise TypeError(
                "A built-in model takes its prior from x, so x cannot be traced. Close over x, "
                "or use fit.model, whose prior is frozen."
            )
        of_rows = {"covariates": covariates, "errors": errors}
        of_rows = {
            name: as_columns(values) for name, values in of_rows.items() if values is not None
        }
        extras = of_rows if groups is None else of_rows | {"groups": groups}
        summary = self.summary or self._summary_of(as_table(x), extras)
        if not (isinstance(x, np.ndarray | jax.Array) and x.dtype.kind not in "OSU"):
            x = np.asarray(as_table(x).values, float)

        def declare() -> Any:
            if summary.kinds is None:
                return self._of_amounts(summary, n_components, of_rows)
            return self._of_kinds(summary, n_components, of_rows)

        sizes = summary.group_rows
        mixture = declare() if sizes is None else by_group(declare, sizes, groups)
        # A fit reads the model on one row. That needs no plate, whose indices would start JAX.
        with numpyro.plate("rows", len(x)) if len(x) > 1 else nullcontext():
            numpyro.sample("x", mixture, obs=x[:, None] if x.ndim == 1 else x)

    @abstractmethod
    def prior(self, summary: Summary, k: int) -> Mixture | LowRankMixture:
        """Sample the parameters, and return the distribution of one row.

        The model's `noise` and `resolution` are added to it, unless it has its own. With noise,
        give K + 1 weights, or else K that share what a Beta(1, K) noise weight leaves.
        """

    def _summary_of(self, table: Table, extras: dict[str, Any]) -> Summary:
        rules = self.rules._replace(sets_aside=False)
        return describe(Rows(table.values, extras=extras), table, rules, missing=False).summary

    def _of_amounts(self, summary: Summary, k: int, extras: dict[str, Any]) -> Any:
        """The distribution of a row's numeric cells, from their summary."""
        mixture = self._observed(self.prior(summary, k), summary)
        return with_extras(mixture, summary, lambda: self._slope_precision(summary, k), **extras)

    def _slope_precision(self, summary: Summary, k: int) -> Any:
        """That of a regression's slopes, as a multiple of T: one number or K; None if flat."""
        return 1 / max(np.mean(summary.variance / summary.spread), 2.0)

    def _of_kinds(self, summary: Summary, k: int, extras: dict[str, Any]) -> Any:
        """The distribution of a row with categories or counts."""
        kinds, amounts = summary.kinds, summary.of_amounts
        assert kinds is not None
        if amounts is not None and "errors" in extras:
            extras = extras | {
                "errors": kinds.errors(extras["errors"], np.zeros((1, len(kinds.numeric))))
            }
        numeric = None if amounts is None else self._of_amounts(amounts, k, extras)
        weights = self._sample_weights(self._n_weights(k)) if numeric is None else numeric.weights
        box = None if numeric is None else numeric.noise
        noise = None
        if self.noise or box is not None:
            noise = ProductNoise(kinds, box, (summary.high[kinds.counts] + 1) / 2)
        if summary.basis is not None:
            predictors = sample_predictors(summary, k, extras.get("covariates"))
            return LogLinearMixture(weights, kinds, *predictors, noise)
        probabilities = sample_probabilities(summary, k, self._discrete_hyper)
        rates = sample_rates(summary, k, self._discrete_hyper)
        return ProductMixture(weights, kinds, numeric, probabilities, rates, noise)

    def _sample_weights(self, size: int) -> Any:
        """For a table without numeric columns, on which `prior` cannot run."""
        raise ValueError(
            f"{self!r} needs a numeric column. For text alone, use ppmix.models.dnw()."
        )

    def _discrete_hyper(self, name: str, start: np.ndarray, constraint: Constraint) -> Any:
        return numpyro.param(name, start, constraint=constraint)

    def _observed(
        self, declared: Mixture | LowRankMixture, summary: Summary
    ) -> Mixture | LowRankMixture:
        """With the noise component and the rounding that the model's options ask for."""
        mixture = copy(declared if isinstance(declared, LowRankMixture) else as_mixture(declared))
        if mixture is None:
            raise TypeError(f"prior must return a ppmix.Mixture, not {type(declared).__name__}.")
        for name, value in self.observation(summary).items():
            if getattr(mixture, name) is None:
                setattr(mixture, name, value)
        k = len(mixture.means)
        if self.noise and len(mixture.weights) == k:
            share: Any = numpyro.sample("noise_weight", dist.Beta(1.0, float(k)))
            mixture.weights = jnp.append((1 - share) * mixture.weights, share)
        return mixture

    @property
    def follows_data(self) -> bool:
        """Whether no prior was given in the data's units, so columns may be set aside."""
        return np.ndim(self.resolution) == 0

    @property
    def rules(self) -> Rules:
        """What is decided from the rows. `prior` is given every column that is not text."""
        return Rules(sets_aside=self.follows_data)

    @property
    def detects_rounding(self) -> bool:
        """Whether `resolution="auto"` looks at the rows. A given scale is fitted as it stands."""
        return True

    def candidates(self, summary: Summary) -> tuple[Self, ...]:
        """The model with its summary frozen; several where the search is to choose a form."""
        return (replace(self, summary=summary),)

    def observation(self, summary: Summary) -> dict[str, Any]:
        """The `Mixture` arguments for the noise component and for rounding."""
        # A box that ended on the outermost rows would be fitted to them, and win their evidence.
        margin = np.maximum(summary.resolution, np.sqrt(summary.spread)) / 2
        box = NoiseBox(summary.low - margin, summary.high + margin)
        if summary.bulk is not None:
            box = NoiseBox(summary.bulk[0] - margin, summary.bulk[1] + margin, outer=box)
        if isinstance(self.resolution, str):
            # Rows that lie exactly on a mean would drive a Student-t's df to 0. A dither of a
            # quarter of the floor's variance stops that, and is far too small to blur a cluster.
            on_heaps = np.where(summary.heaped, np.sqrt(3 * summary.floor), 0)
            steps = np.where(summary.resolution > 0, summary.resolution, on_heaps)
            if not self.detects_rounding:
                steps = np.zeros_like(steps)
        else:
            given = 0 if self.resolution is None else self.resolution
            steps = per_column("resolution", given, len(margin))
        # `Mixture` charges every cell for rounding, so the observed ones' share is spread over all.
        steps = steps * np.sqrt(summary.dithered)
        return {"noise": box if self.noise else None, "resolution": steps if steps.any() else None}

    def __post_init__(self) -> None:
        check_choice("noise", self.noise, (False, True))
        if self.resolution is not None and not is_option(self.resolution, "auto"):
            check_numbers("resolution", self.resolution, low=0, inclusive=True)
        super().__post_init__()

    def __repr__(self) -> str:
        return self._call_text(type(self).__name__)

    def _n_weights(self, k: int) -> int:
        """k, or k + 1 with noise."""
        return k + 1 if self.noise else k

    def _call_text(self, name: str, hide: tuple[str, ...] = ()) -> str:
        given = [
            f"{option.name}={np.asarray(value).tolist()!r}"
            for option in fields(self)
            if option.name not in ("summary", *hide)
            and not np.array_equal(value := getattr(self, option.name), option.default)  # type: ignore[arg-type]
        ]
        return f"{name}({', '.join(given)})"


def per_column(name: str, value: ArrayLike, d: int) -> np.ndarray:
    """An option that is one number or d, as (d,)."""
    if np.shape(value) not in ((), (d,)):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but x has {d} columns; give one value or {d}."
        )
    return np.broadcast_to(np.asarray(value, dtype=float), (d,))


def per_weight(concentration: ArrayLike, size: int) -> np.ndarray:
    """A concentration that is one number or `size`, as (size,)."""
    if np.shape(concentration) not in ((), (size,)):
        raise ValueError(
            f"concentration has shape {np.shape(concentration)}, but there are {size} weights. "
            "Give one number, or fix n_components to match."
        )
    return np.full(size, concentration, dtype=float)
