"""Gaussian mixtures with no prior, Jeffreys' prior, or a prior on the weights alone."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.typing import ArrayLike
from numpyro.distributions import constraints

from ppmix._util.arguments import check_numbers
from ppmix.data.summary import Summary
from ppmix.distributions import ImproperDirichlet, ImproperNormal, ImproperWishart, Mixture
from ppmix.models.base import Model, per_weight


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Improper(Model):
    """The model behind `flat`, `jeffreys` and `dirichlet`, which `name` tells apart."""

    name: str
    weights_only: bool = False
    concentration: ArrayLike = 0.25

    def prior(self, summary: Summary, k: int) -> Mixture:
        d = len(summary.centre)
        jeffreys_components = self.name == "jeffreys" and not self.weights_only
        n_parameters = d + d * (d + 1) / 2 if jeffreys_components else 0
        weights = self._sample_weights(self._n_weights(k), n_parameters)

        # Without the floor, a component on repeated rows would have an infinite density.
        # No other prior holds a thin component back here, so the floor is higher than dnw's.
        floor = 10 * summary.floor
        precisions_prior = ImproperWishart(
            0.0 if jeffreys_components else d + 1.0, rate_matrix=np.diag(floor)
        )
        precisions = numpyro.sample("precisions", precisions_prior.expand((k,)).to_event(1))

        if jeffreys_components:
            means_prior = ImproperNormal(precision_matrix=precisions).to_event(1)
        else:
            means_prior = dist.ImproperUniform(constraints.real, (), (k, d))
        means = numpyro.sample("means", means_prior)
        return Mixture(weights, means, precisions)

    def _sample_weights(self, size: int, n_parameters: float = 0) -> Any:
        """`n_parameters` of each component are under Jeffreys' prior."""
        prior: dist.Distribution
        if self.name == "flat":
            prior = dist.ImproperUniform(constraints.simplex, (), (size,))
        elif self.name == "dirichlet":
            prior = dist.Dirichlet(per_weight(self.concentration, size))
        else:
            concentration = np.full(size, 0.5)
            concentration[: size - self.noise] += n_parameters / 2
            prior = ImproperDirichlet(concentration)
        return numpyro.sample("weights", prior)

    def _slope_precision(self, summary: Summary, k: int) -> float | None:
        """Slopes have the prior that the means have."""
        return 0.0 if self.name == "jeffreys" and not self.weights_only else None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers("concentration", self.concentration, low=0)

    def __repr__(self) -> str:
        return self._call_text(self.name, hide=("name",))


def flat(*, noise: bool = False, resolution: ArrayLike | None = "auto") -> Improper:
    """No prior: VB, MAP and MML all give the maximum-likelihood fit.

    Example:
        ppmix.fit(x, ppmix.models.flat(), n_components=2)
    """
    return Improper(name="flat", noise=noise, resolution=resolution)


def jeffreys(
    weights_only: bool = False, *, noise: bool = False, resolution: ArrayLike | None = "auto"
) -> Improper:
    """Jeffreys' prior on every parameter, or on the weights alone.

    Example:
        ppmix.fit(x, ppmix.models.jeffreys(), "mml")  # Figueiredo and Jain's algorithm
    """
    return Improper(name="jeffreys", weights_only=weights_only, noise=noise, resolution=resolution)


def dirichlet(
    concentration: ArrayLike = 0.25, *, noise: bool = False, resolution: ArrayLike | None = "auto"
) -> Improper:
    """A Dirichlet prior on the weights, and none on the components.

    Example:
        ppmix.fit(x, ppmix.models.dirichlet(1.0))
    """
    return Improper(
        name="dirichlet", concentration=concentration, noise=noise, resolution=resolution
    )
