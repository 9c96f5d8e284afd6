"""The protocol of a factor: a prior over one block of the parameters, and its fitted guide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
import numpyro
import numpyro.distributions as dist

from ppmix.families.records import Array, OwnStatistics
from ppmix.guides.trace import Site, Trace


class Tilt(NamedTuple):
    """Terms that turn a mode into a minimum message length estimate: -(1/2) ln|Fisher|."""

    log_weight: np.ndarray  # multiplies each ln weight
    log_det: float  # multiplies each ln|T_k|


class Learned(NamedTuple):
    """A `numpyro.param` site that a hyper-parameter follows as slope * value + intercept."""

    site: str
    shape: tuple[int, ...]
    slope: float
    intercept: np.ndarray
    low: float  # bounds on the hyper-parameter
    high: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Factor(ABC):
    """A prior and its current guide `q`. Every method returns a new factor.

    A subclass is a frozen dataclass whose own fields are the prior's hyper-parameters. Keep the
    number of components out of their shapes where the prior does not depend on it: one reading of
    the model then serves every K. `q` is a named tuple of arrays with the components first.

    It must write `roles` and the six abstract methods. The rest are optional, and their defaults
    suit a proper prior that treats the components alike. `docs/own-models.md` lists them all.
    """

    #: "weights", or roles of a family: "components" (means and precisions) and "tails" (df).
    roles: ClassVar[tuple[str, ...]]

    #: The latent sites that it accounts for.
    sites: tuple[Site, ...] = field(default=(), compare=False)
    #: By field, the params that it accounts for; empty unless it is a `Learns`.
    learned: dict[str, Learned] = field(default_factory=dict, compare=False)
    q: Any = field(default=None, compare=False)

    @classmethod
    @abstractmethod
    def recognise(cls, trace: Trace) -> Self | None:
        """The factor with the hyper-parameters of this run, or None if the prior is another.

        The reader calls this at several values of the latents and accepts the factor only if its
        hyper-parameters stay the same.
        """

    @abstractmethod
    def posterior(self, stats: OwnStatistics) -> Self:
        """The coordinate update of variational Bayes."""

    @abstractmethod
    def expected(self) -> dict[str, Any]:
        """This factor's fields of `Components`, or its `terms` for a `PlainFamily`."""

    @abstractmethod
    def penalty(self) -> float:
        """KL(q || prior), or -ln prior at a point estimate."""

    @abstractmethod
    def values(self) -> dict[str, np.ndarray]:
        """A central value of each site, in the site's shape."""

    @abstractmethod
    def sample(self) -> None:
        """Emit the guide's NumPyro sites."""

    # Optional: point estimates

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> Self:
        """The point that maximises the prior times the likelihood of the statistics."""
        raise ValueError(f"{type(self).__name__} has no mode(), so it needs objective='vb'.")

    @property
    def is_point(self) -> bool:
        """Whether any of the block is held as a point, which leaves no bound on the evidence."""
        return False

    def log_jacobian(self) -> float:
        """ln|d(weights, means, precisions) / d(sites)| at a point. A message length includes it."""
        return 0.0

    # Optional: what the scores across K need to know of the prior

    @property
    def is_proper(self) -> bool:
        """Whether the prior integrates to 1, without which there is no evidence."""
        return True

    @property
    def is_flat(self) -> bool:
        """Whether there is no prior at all. Every objective then fits a point."""
        return False

    @property
    def is_coded(self) -> bool:
        """Whether a message length pays for all of the block, so that it can rank K."""
        return not self.is_flat

    @property
    def n_tied(self) -> int:
        """How many entries of the means and precisions the model fixes or ties to others."""
        return 0

    @property
    def prior_rows(self) -> float:
        """How many rows the prior on a component's covariance is worth."""
        return 0.0

    @property
    def min_count(self) -> float:
        """The number of rows at or below which a component is dropped."""
        return 0.5

    def hyper_parameters(self) -> dict[str, Any]:
        """The numbers by which two readings of the prior are compared."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.compare}

    def params(self) -> dict[str, np.ndarray]:
        """The values of the `numpyro.param` sites that this factor learns."""
        return {}

    @property
    def n_learned(self) -> int:
        """The number of free entries in those."""
        return 0

    # Optional: the order of the components

    @property
    def is_exchangeable(self) -> bool:
        """Whether the prior is the same under any order. If so, only `take` below is used."""
        return True

    def take(self, order: np.ndarray) -> Self:
        """With the components of an exchangeable factor in another order."""
        if self.q is None:
            return self
        k = len(order)
        moved = (
            np.concatenate([f[order], f[k:]]) if np.ndim(f) and len(f) >= k else f for f in self.q
        )
        return replace(self, q=type(self.q)(*moved))

    def kinds(self, k: int) -> np.ndarray:
        """(K, ...) equal for the components that the prior treats alike."""
        return np.arange(k)

    @property
    def n_sorted(self) -> int:
        """How many sets of K latents the model sorts before it uses them."""
        return 0

    def arrange(self, stats: OwnStatistics) -> np.ndarray | None:
        """(K,) a guess at the order of the clusters that suits the prior."""
        return None

    def worth(self, stats: OwnStatistics) -> float:
        """This factor's part of the ELBO after an update, by which orders are compared."""
        fitted = self.posterior(stats)
        expected = fitted.expected()
        value = -fitted.penalty()
        if "weights" in self.roles:
            value += stats.share[: len(stats.count)] @ expected["log_weight"]
        if "components" in self.roles:
            at = stats.at._replace(**expected)
            distances = (at.precision * stats.about(at).second).sum() + stats.pull @ at.excess
            value += (stats.mass @ at.log_det - distances) / 2
        return float(value)

    # Optional: the ascent, and the finished fit

    def leap(self, stats: OwnStatistics, factors: tuple["Factor", ...]) -> tuple["Factor", ...]:
        """After an update, a bolder one for any of the factors. It is undone if it loses."""
        return factors

    def means(self) -> dict[str, np.ndarray]:
        """The mean of each site under q, where `values` is another central value."""
        return self.values()

    def finished(self, stats: OwnStatistics) -> Self:
        """As a `Fit` keeps it, after the sweep that gave `stats`."""
        return self

    def bound(self, model: Callable[[], object]) -> Self:
        """Ready to `sample`, for a factor that has to run the model to do so."""
        return self

    @property
    def error(self) -> float:
        """The standard error of `penalty`."""
        return 0.0

    @property
    def route(self) -> str:
        """Its entry in `fit.routes`."""
        return f"closed form ({type(self).__name__})"


class Constant(Factor):
    """A block that the model fixes: it has no sites, and every objective updates it alike."""

    def mode(self, stats: OwnStatistics, tilt: Tilt | None = None) -> Self:
        return self.posterior(stats)

    def penalty(self) -> float:
        return 0.0

    def values(self) -> dict[str, np.ndarray]:
        return {}

    def sample(self) -> None:
        """There is no site."""


def emit(site: Site, guide: dist.Distribution) -> Array:
    """Sample a guide at a site, with the event dimensions that the model has there."""
    return numpyro.sample(site.name, guide.to_event(site.event_dim - guide.event_dim))


def emit_point(site: Site, value: Array) -> Array:
    """Hold a site at a point."""
    return numpyro.sample(site.name, dist.Delta(value, event_dim=site.event_dim))


FACTORS: list[type[Factor]] = []
_FactorType = TypeVar("_FactorType", bound=type[Factor])


def register(factor: _FactorType) -> _FactorType:
    """Class decorator: try this factor, before earlier ones, whenever a model is read."""
    FACTORS.insert(0, factor)
    return factor
