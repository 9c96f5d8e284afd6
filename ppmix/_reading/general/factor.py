"""The factor for whatever part of a prior has no closed form."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import zeta

from ppmix._reading.general import newton, start
from ppmix._reading.general.features import Features
from ppmix._reading.general.joint import Joint, expected_from, predictive_dof
from ppmix._reading.general.message import Chart
from ppmix._reading.general.newton import Evaluation
from ppmix._reading.general.program import Layout, Program
from ppmix._reading.general.sites import Placed
from ppmix.families.records import Array, Namespace
from ppmix.guides import Factor, Statistics, Tilt, Trace
from ppmix.guides.wishart import LOG_2PI

# Fresh pairs of draws are taken in rounds, until the ELBO's standard error is this small.
_GOOD_ERROR = 0.02
_PAIRS_PER_ROUND = 250
_MOST_ROUNDS = 8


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


@dataclass(frozen=True, eq=False, kw_only=True)
class General(Factor):
    """Any prior. A finished one holds only arrays: no function and no compiled program."""

    roles: tuple[str, ...]  # type: ignore[misc]
    reason: str  # the sites that have no closed form
    proper: bool
    fewest_rows: float  # its `min_count`
    program: Callable[[], Program] | None = field(compare=False)  # compiles on its first call
    layout: Layout | None = field(default=None, compare=False)  # what is kept of the program
    declared: Callable[[], object] | None = field(default=None, compare=False)

    @classmethod
    def recognise(cls, trace: Trace) -> None:
        """The reader gives this factor what no other has claimed."""

    @np.errstate(all="ignore")
    def posterior(self, stats: Statistics) -> Self:
        """Newton steps on the params, then on a Gaussian over the latents, at fixed draws."""
        program, q = self._program, self.q
        n = program.n_params
        joint = Joint(program, stats, with_jacobian=True)
        if q is None or q.param_root is None:
            first = self._start(joint, stats)
            centre = first.centre
            root = first.root(program, n)
            param_root = newton.Arrow.diagonal(first.scale[:n])
        else:
            centre, root, param_root = q.centre, q.root, q.param_root
        params, latents = centre[:n], centre[n:]

        def of_latents(points: np.ndarray) -> Evaluation:
            found = joint(np.column_stack([np.tile(params, (len(points), 1)), points]))
            return found._replace(gradients=found.gradients[:, n:])

        def of_params(points: np.ndarray) -> Evaluation:
            found = [joint(_fixed_draws(np.append(point, latents), root)) for point in points]
            gradients = [one.gradients[:, :n].mean(0) for one in found]
            return Evaluation(np.array([one.values.mean() for one in found]), np.array(gradients))

        if n and (q is not None or not len(latents)):
            params, param_root, *_ = newton.mode(of_params, params, param_root)
        latents, root, _, found = newton.gaussian(of_latents, latents, root)
        return self._at(np.append(params, latents), root, param_root, found.features, stats)

    @np.errstate(all="ignore")
    def mode(self, stats: Statistics, tilt: Tilt | None = None) -> Self:
        program, q = self._program, self.q
        joint = Joint(program, stats, tilt=tilt)
        if q is None or q.param_root is not None:
            first = self._start(joint, stats)
            centre, root = first.centre, first.root(program)
        else:
            centre, root = q.centre, q.root
        if tilt is None:
            summit, log_jacobian = newton.mode(joint, centre, root), 0.0
        else:
            summit, log_jacobian = Chart.of(program).mode(joint, centre, root)
        return self._at(
            summit.centre, summit.root, None, summit.found.features, stats, log_jacobian
        )

    @np.errstate(all="ignore")
    def leap(self, stats: Statistics, factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
        """Lengthen the tails' last EM step to about a Newton step.

        The factor is the information with the latent scales known, over that without them.
        """
        q, program = self.q, self._program
        if "tails" not in self.roles or stats.log_scale is None or q.previous is None:
            return factors
        shape = stats.at.shape
        reach = program.reaches_tails
        complete = stats.mass * shape * (shape * zeta(2, shape) - 1) @ reach
        observed = np.maximum(complete - stats.curvature @ reach, complete / 200)
        step = (q.centre - q.previous) * ((complete + 1) / (observed + 1) - 1)
        centre = q.centre + np.clip(step, -1, 1)
        points = centre[None] if self.is_point else _fixed_draws(centre, q.root)
        found = Joint(program, stats)(points)
        if not (step.any() and np.isfinite(found.values).all()):
            return factors
        bolder = self._at(centre, q.root, q.param_root, found.features, stats, q.log_jacobian)
        return tuple(bolder if factor is self else factor for factor in factors)

    def _at(
        self,
        centre: np.ndarray,
        root: newton.Arrow,
        param_root: newton.Arrow | None,
        mean: Features,
        stats: Statistics,
        log_jacobian: float = 0.0,
    ) -> Self:
        """With this guide, under which the features average `mean`."""
        program = self._program
        penalty = -mean.log_prior[0]
        central = mean
        if param_root is not None:
            n_latent = program.size - program.n_params
            entropy = root.log_det() + n_latent / 2 * (1 + LOG_2PI)
            penalty -= entropy + mean.log_jacobian[program.is_latent].sum()
            central = program.features(centre)
        q = Approximation(
            centre,
            root,
            param_root,
            expected=expected_from(mean, stats),
            values=program.site_values(central),
            penalty=penalty,
            log_jacobian=log_jacobian,
            previous=None if self.q is None else self.q.centre,
        )
        return replace(self, q=q)

    @property
    def _program(self) -> Program:
        if self.program is None:
            raise ValueError("This guide is finished. Pass its fit as init= to fit it further.")
        return self.program()

    @property
    def _layout(self) -> Layout:
        return self.layout or self._program.layout

    def _start(self, joint: Joint, stats: Statistics) -> start.Start:
        first = start.matched(self._program, stats)
        found = joint(first.centre[None])
        if not (np.isfinite(found.values).all() and np.isfinite(found.gradients).all()):
            raise ValueError(self._program.explain(found))
        return first

    @np.errstate(all="ignore")
    def finished(self, stats: Statistics) -> Self:
        """Scored on fresh draws, since those that the guide was fitted to overstate the ELBO."""
        q, program = self.q, self._program
        done = replace(self, program=None, layout=program.layout)
        size = program.size - program.n_params
        if q.param_root is None or not size:
            return done
        joint = Joint(program, stats, with_jacobian=True)
        rng = np.random.default_rng(1)

        def scores(draws: np.ndarray) -> np.ndarray:
            """The log joint density less the guide's, up to a constant."""
            return joint(_drawn(q.centre, q.root, draws)).values + (draws**2).sum(1) / 2

        fresh = np.zeros(0)
        for _ in range(_MOST_ROUNDS):
            draws = rng.standard_normal((_PAIRS_PER_ROUND, size))
            fresh = np.append(fresh, (scores(draws) + scores(-draws)) / 2)
            if (error := fresh.std(ddof=1) / np.sqrt(len(fresh))) < _GOOD_ERROR:
                break
        if not np.isfinite(error):
            raise ValueError(
                f"The prior at sites {sorted(program.names)} is zero or NaN close to the fit, so "
                "the ELBO is not finite. Put a hard limit into a site's support, not a factor."
            )
        optimism = scores(newton.whitened_draws(*q.root.cross.shape)).mean() - fresh.mean()
        expected = q.expected | predictive_dof(q.expected)
        q = q._replace(penalty=q.penalty + optimism, error=float(error), expected=expected)
        return replace(done, q=q)

    def expected(self) -> dict[str, Any]:
        order = self.q.order
        return {
            name: value[order] if order is not None and np.ndim(value) else value
            for name, value in self.q.expected.items()
        }

    def penalty(self) -> float:
        return float(self.q.penalty)

    def log_jacobian(self) -> float:
        return float(self.q.log_jacobian)

    def values(self) -> dict[str, np.ndarray]:
        return self._ordered(self.q.values, params=False)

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
        point = _drawn(q.centre, q.root, draw[None], jnp)[0]
        placed = Placed(layout.slots, point[layout.place], layout.held)
        with numpyro.handlers.block(), placed:
            self.declared()
        log_jacobian = sum(placed.log_jacobians[site.name] for site in self.sites)
        return self._ordered(placed.values, params=False), -log_jacobian - q.root.log_det()

    @np.errstate(all="ignore")
    def arrange(self, stats: Statistics) -> np.ndarray | None:
        return start.likely_order(self._program, stats)

    @np.errstate(all="ignore")
    def worth(self, stats: Statistics) -> float:
        return start.climbed(self._program, stats).value

    def take(self, order: np.ndarray) -> Self:
        if self.q is None:
            return self
        order = order if self.q.order is None else self.q.order[order]
        return replace(self, q=self.q._replace(order=order))

    @property
    def route(self) -> str:
        return f"general ({self.reason})"

    @property
    def error(self) -> float:
        return self.q.error

    @property
    def n_tied(self) -> int:
        return 0 if self.q is None else self._layout.n_tied

    @property
    def n_learned(self) -> int:
        return sum(prod(slot.free_shape) for slot in self._layout.slots if slot.is_param)

    @property
    def is_proper(self) -> bool:
        return self.proper

    @property
    def is_coded(self) -> bool:
        # A hyper-parameter is sent for free, and a scale that collapses shortens without end.
        return self.proper and not self._layout.has_hyperprior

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

    @property
    def min_count(self) -> float:
        return self.fewest_rows


def _fixed_draws(centre: np.ndarray, root: newton.Arrow) -> np.ndarray:
    return _drawn(centre, root, newton.whitened_draws(*root.cross.shape))


def _drawn(centre: np.ndarray, root: newton.Arrow, draws: Array, xp: Namespace = np) -> Array:
    """Points whose params, which come first, stay at the centre."""
    return centre + xp.pad(root.times(draws, xp), ((0, 0), (len(centre) - draws.shape[1], 0)))
