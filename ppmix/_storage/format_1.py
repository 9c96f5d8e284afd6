"""What a file of format 1 holds, in today's records, and its model as release 0.1.0 read it."""

import warnings
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from ppmix._fitted.density import Density
from ppmix._reading.supports import Image, base_constraint, support
from ppmix._reading.tracing import ModelFn, run_model
from ppmix._storage.own_models import SavedModel
from ppmix._util.isolation import scoped
from ppmix.data.columns import Columns
from ppmix.data.summary import Summary
from ppmix.distributions import Mixture, NoiseBox, as_mixture
from ppmix.families import Elliptical
from ppmix.families.covariances import Covariances
from ppmix.guides import Components, Guide
from ppmix.models import Model


def _density(
    components: Components, columns: Columns, noise: NoiseBox | None, independent_tails: bool
) -> Density:
    """Every density was of Gaussians or Student-t's."""
    d = components.mean.shape[1]
    block_size = components.precision.shape[-1]
    family = Elliptical(d, block_size, noise=noise, independent_tails=independent_tails)
    return Density(family, components, columns)


#: The records whose fields have changed.
RECORDS: dict[str, Callable[..., object]] = {
    "density": _density,
    "own model": partial(SavedModel, is_of_format_1=True),
}


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """With the fields that format 2 added."""
    facts = content["fit"]
    density = facts["density"]
    # A column was set aside if no row was over 0.002 cluster widths from its combination.
    tolerance = 2e-3 * np.abs(density.columns.loading) @ np.sqrt(facts["data"].spread)
    density = replace(density, columns=replace(density.columns, tolerance=tolerance))
    # Every weight and every copy counted in full, which is the default of `Weighting`.
    declaration = content["declaration"] | {"owner": None, "weighting": {}}
    kept = density.columns.kept
    covariances = Covariances(facts.pop("covariances")[:, None, kept[:, None], kept])
    facts |= {"density": density, "compact_covariances": covariances}
    return {"fit": facts, "declaration": declaration}


def as_fitted(model: ModelFn, guide: Guide) -> ModelFn:
    """A user's model with the meaning that it had when the guide was fitted to it."""
    if isinstance(model, Model):
        return _PriorAlone(model=model, guide=guide, summary=model.summary, resolution=None)
    return _StatedSupports(model)


def warn_if_out_of_bounds(model: ModelFn, x: np.ndarray, guide: Guide) -> None:
    """For a model from `as_fitted`, whose estimate nothing kept within a transformed prior."""
    k = len(guide.components().weight)
    with scoped():
        run = run_model(model, x, k, 0, guide.values() | guide.params())
        for name, site in run.messages.items():
            if not isinstance(site.get("fn"), _Opaque):
                continue
            to_bounds = dist.biject_to(support(site["fn"].prior))
            if not np.allclose(to_bounds(to_bounds.inv(site["value"])), site["value"]):
                warnings.warn(
                    f"ppmix 0.1.0 fitted the site {name!r} outside the bounds of its prior, so "
                    "this fit and its draws ignore them. Fit again to keep within them.",
                    stacklevel=5,
                )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _PriorAlone(Model):
    """A subclass of `Model`, with only the noise and the rounding that were fitted."""

    model: Model
    guide: Guide

    def prior(self, summary: Summary, k: int) -> Mixture:
        # A subclass of `DNW` has gained a narrowing since, which stays at 1.
        gained = {"narrowing"} - set(self.guide.params())
        with handlers.block(hide=list(gained)), _StatedSupports():
            mixture = copy(as_mixture(self.model.prior(summary, k)))
        assert mixture is not None
        mixture.noise = self.guide.observation.noise
        mixture.resolution = self.guide.observation.resolution
        return mixture

    def __repr__(self) -> str:
        return repr(self.model)


class _StatedSupports(Messenger):
    """Give each prior the support that NumPyro states: all sd > 0 for exp(Uniform(a, b)).

    The saved guide is a normal in the unconstrained coordinates of that support.
    """

    def process_message(self, msg: dict[str, Any]) -> None:
        is_latent = msg["type"] == "sample" and not msg["is_observed"]
        if is_latent and isinstance(base_constraint(support(msg["fn"])), Image):
            msg["fn"] = _Opaque(msg["fn"])

    def __repr__(self) -> str:
        return repr(self.fn)


class _Opaque(dist.Distribution):
    """A prior that does not show what it is a transform of."""

    pytree_data_fields = ("prior",)

    def __init__(self, prior: dist.Distribution) -> None:
        self.prior = prior
        super().__init__(prior.batch_shape, prior.event_shape)

    @property
    def support(self) -> dist.constraints.Constraint:
        return self.prior.support

    def log_prob(self, value: jax.Array, intermediates: None = None) -> jax.Array:
        return self.prior.log_prob(value)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.prior.sample(key, sample_shape)
