"""A Gaussian guide over a model's unconstrained coordinates, however it was fitted."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from ppmix._reading.general import newton
from ppmix._reading.general.program import Layout
from ppmix._reading.general.sites import Placed
from ppmix.families.records import Array, Namespace
from ppmix.guides import Factor, Trace

# Fresh pairs of draws are taken in rounds, until the ELBO's standard error is this small.
_GOOD_ERROR = 0.02


class Approximation(NamedTuple):
    """A Gaussian over the unconstrained coordinates, or a point. Params are always a point."""

    centre: np.ndarray
    root: newton.Arrow  # of the latents' covariance; at a point, of the inverse Hessian
    param_root: newton.Arrow | None  # None at a point
    expected: dict[str, Any]
    values: dict[str, np.ndarray]  # of the sites, at the centre
    penalty: float
    error: float = 0.0
    log_jacobian: float = 0.0
    previous: np.ndarray | None = None  # the centre before the last update
    order: np.ndarray | None = None  # in which the coordinates' components are reported
    means: dict[str, np.ndarray] | None = None  # of the sites; None where `values` serve


@dataclass(frozen=True, eq=False, kw_only=True)
class Approximate(Factor):
    """A factor whose `q` is an `Approximation`."""

    wraps_angles: ClassVar[bool] = False

    roles: tuple[str, ...]  # type: ignore[misc]
    reason: str  # what has no closed form
    proper: bool
    layout: Layout | None = field(default=None, compare=False)  # what is kept of the program
    declared: Callable[[], object] | None = field(default=None, compare=False)

    @classmethod
    def recognise(cls, trace: Trace) -> None:
        """The reader gives this factor what no other has claimed."""

    @property
    def _layout(self) -> Layout:
        assert self.layout is not None
        return self.layout

    def penalty(self) -> float:
        return float(self.q.penalty)

    def values(self) -> dict[str, np.ndarray]:
        return self._ordered(self.q.values, params=False)

    def means(self) -> dict[str, np.ndarray]:
        return self._ordered(self.q.means or self.q.values, params=False)

    def params(self) -> dict[str, np.ndarray]:
        return {} if self.q is None else self._ordered(self.q.values, params=True)

    def _ordered(self, values: dict[str, Any], params: bool) -> dict[str, Any]:
        """The values of the params, or else of the latents, in the reported order."""
        return {
            slot.site.name: slot.reordered(values[slot.site.name], self.q.order)
            for slot in self._layout.slots
            if slot.is_param == params
        }

    def bound(self, model: Callable[[], object]) -> Self:
        return replace(self, declared=model)

    def sample(self) -> None:
        if not self.sites:
            return
        values, log_density = self.values(), 0.0
        if not self.is_point:
            values, log_density = self._draw()
        for site in self.sites:
            batch = site.shape[: len(site.shape) - site.event_dim]
            share = jnp.broadcast_to(log_density / len(self.sites) / prod(batch), batch)
            numpyro.sample(site.name, dist.Delta(values[site.name], share, site.event_dim))

    def _draw(self) -> tuple[dict[str, Any], Any]:
        """Values of the sites, and the log density that they add to that of standard normals."""
        if self.declared is None:
            raise ValueError("A support may depend on other sites, so draw through fit.guide.")
        q, layout = self.q, self._layout
        normal = dist.Normal(jnp.zeros(len(q.centre) - self.n_learned), 1).to_event(1)
        draw: Any = numpyro.sample("_general", normal, infer={"is_auxiliary": True})
        point = drawn(q.centre, q.root, draw[None], jnp)[0]
        centre = q.centre[layout.place] if self.wraps_angles else None
        placed = Placed(layout.slots, point[layout.place], layout.held, centre)
        with numpyro.handlers.block(), placed:
            self.declared()
        log_jacobian = sum(placed.log_jacobians[site.name] for site in self.sites)
        return self._ordered(placed.values, params=False), -log_jacobian - q.root.log_det()

    def take(self, order: np.ndarray) -> Self:
        if self.q is None:
            return self
        order = order if self.q.order is None else self.q.order[order]
        return replace(self, q=self.q._replace(order=order))

    @property
    def error(self) -> float:
        return self.q.error

    @property
    def n_learned(self) -> int:
        return sum(prod(slot.free_shape) for slot in self._layout.slots if slot.is_param)

    @property
    def is_proper(self) -> bool:
        return self.proper

    @property
    def is_point(self) -> bool:
        return self.q.param_root is None

    @property
    def is_exchangeable(self) -> bool:
        return self._layout.is_exchangeable

    def kinds(self, k: int) -> np.ndarray:
        kinds = self._layout.kinds
        return super().kinds(k) if kinds is None else kinds

    @property
    def n_sorted(self) -> int:
        return self._layout.n_sorted


def drawn(centre: np.ndarray, root: newton.Arrow, draws: Array, xp: Namespace = np) -> Array:
    """Points whose params, which come first, stay at the centre."""
    return centre + xp.pad(root.times(draws, xp), ((0, 0), (len(centre) - draws.shape[1], 0)))


def fresh_mean(
    scores: Callable[[np.ndarray], np.ndarray], size: int, n_pairs: int, most_rounds: int
) -> tuple[float, float]:
    """The mean of a function of (n, size) standard normal draws, and its standard error."""
    rng = np.random.default_rng(1)
    fresh = np.zeros(0)
    for _ in range(most_rounds):
        draws = rng.standard_normal((n_pairs, size))
        fresh = np.append(fresh, (scores(draws) + scores(-draws)) / 2)
        if not (error := fresh.std(ddof=1) / np.sqrt(len(fresh))) >= _GOOD_ERROR:
            break
    return float(fresh.mean()), float(error)
