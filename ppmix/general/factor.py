"""The factor for whatever part of a prior has no closed form."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import gammaln

from ppmix import blocks
from ppmix.general import newton, start
from ppmix.general.joint import Joint
from ppmix.general.message import Chart
from ppmix.general.program import Evaluation, Features, Layout, Program
from ppmix.general.sites import Placed
from ppmix.guides import Factor, Statistics, Tilt, Trace, wishart
from ppmix.guides.weights import expected_weights

# Fresh pairs of draws are taken in rounds, until the ELBO's standard error is this small.
_GOOD_ERROR, _ROUND, _MOST_ROUNDS = 0.02, 250, 8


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
    order: np.ndarray | None = None  # in which the coordinates' components are reported


@dataclass(frozen=True, eq=False, kw_only=True)
class General(Factor):
    """Any prior. A finished one holds only arrays: no function and no compiled program."""

    roles: tuple[str, ...]  # type: ignore[misc]
    reason: str
    proper: bool
    fewest_rows: float
    program: Callable[[], Program] | None = field(compare=False)  # compiles on its first call
    layout: Layout | None = field(default=None, compare=False)  # what is kept of the program
    declared: Callable[[], Any] | None = field(default=None, compare=False)

    @classmethod
    def recognise(cls, trace: Trace) -> None:
        """The reader gives this factor what no other has claimed."""

    @np.errstate(all="ignore")
    def posterior(self, stats: Statistics) -> Self:
        program, q = self._program, self.q
        n, joint = program.n_params, Joint(program, stats, with_jacobian=True)
        if q is None or q.param_root is None:
            first = self._start(joint, stats)
            centre, root = first.centre, first.root(program, n)
            param_root = newton.Arrow.diagonal(first.scale[:n])
        else:
            centre, root, param_root = q.centre, q.root, q.param_root
        params, latents = centre[:n], centre[n:]

        def at(params: np.ndarray, points: np.ndarray) -> Evaluation:
            return joint(np.column_stack([np.tile(params, (len(points), 1)), points]))

        def of_latents(points: np.ndarray) -> Evaluation:
            found = at(params, points)
            return found._replace(gradients=found.gradients[:, n:])

        def of_params(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            draws = latents + root.times(newton.whitened_draws(*root.cross.shape))
            found = [at(point, draws if len(latents) else draws[:1]) for point in points]
            gradients = [one.gradients[:, :n].mean(0) for one in found]
            return np.array([one.values.mean() for one in found]), np.array(gradients)

        if n and (q is not None or not len(latents)):
            params, param_root, *_ = newton.mode(of_params, params, param_root)
        latents, root, _, found = newton.gaussian(of_latents, latents, root)
        centre, features = np.append(params, latents), found.features
        penalty = -_prior_terms(features, joint) - _entropy(root, len(latents))
        values = program.site_values(program.features(centre))
        expected = self._expected(features, stats)
        return replace(self, q=Approximation(centre, root, param_root, expected, values, penalty))

    @np.errstate(all="ignore")
    def mode(self, stats: Statistics, tilt: Tilt | None = None) -> Self:
        program, q, log_jacobian = self._program, self.q, 0.0
        joint = Joint(program, stats, tilt=tilt)
        if q is None or q.param_root is not None:
            first = self._start(joint, stats)
            centre, root = first.centre, first.root(program)
        else:
            centre, root = q.centre, q.root
        if tilt is None:
            summit = newton.mode(joint, centre, root)
        else:
            summit, log_jacobian = Chart.of(program).mode(joint, centre, root)
        features = summit.found.features
        expected, values = self._expected(features, stats), program.site_values(features)
        q = Approximation(
            summit.centre, summit.root, None, expected, values, -features.log_prior[0]
        )
        return replace(self, q=q._replace(log_jacobian=log_jacobian))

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

    def _expected(self, mean: Features, stats: Statistics) -> dict[str, Any]:
        """The `Components` that give each row its expected log density under these features."""
        if not np.isfinite(np.concatenate([part.ravel() for part in mean[3:]])).all():
            raise np.linalg.LinAlgError("the parameters are not finite")
        found: dict[str, Any] = {}
        if "weights" in self.roles:
            noise = len(mean.weight) > len(stats.count)
            found |= expected_weights(mean.weight, mean.log_weight, noise)
        if "components" in self.roles:
            precision = (mean.precision + mean.precision.mT) / 2
            shift = blocks.apply(blocks.inverse(precision), mean.pulled)
            found |= {
                "mean": stats.at.mean + shift,
                "precision": precision,
                "log_det": mean.log_det,
                "excess": np.maximum(mean.distance - np.vecdot(shift, mean.pulled), 0),
            }
        if "tails" in self.roles:
            slack = mean.shape * np.log(mean.rate) - gammaln(mean.shape) - mean.log_norm
            found |= {"shape": mean.shape, "rate": mean.rate, "slack": slack}
        return found

    @np.errstate(all="ignore")
    def finished(self, stats: Statistics) -> Self:
        """Fixed draws flatter the guide that was fitted to them, so fresh ones score it."""
        q, program = self.q, self._program
        done = replace(self, program=None, layout=program.layout)
        n, size = program.n_params, program.size - program.n_params
        if q.param_root is None or not size:
            return done
        joint, rng = Joint(program, stats, with_jacobian=True), np.random.default_rng(1)

        def scores(draws: np.ndarray) -> np.ndarray:
            """The log joint density less the guide's, up to a constant."""
            points = q.centre + np.pad(q.root.times(draws), ((0, 0), (n, 0)))
            return joint(points).values + (draws**2).sum(1) / 2

        fresh = np.zeros(0)
        for _ in range(_MOST_ROUNDS):
            draws = rng.standard_normal((_ROUND, size))
            fresh = np.append(fresh, (scores(draws) + scores(-draws)) / 2)
            if (error := fresh.std(ddof=1) / np.sqrt(len(fresh))) < _GOOD_ERROR:
                break
        if not np.isfinite(error):
            raise ValueError(
                f"The prior at sites {sorted(program.names)} is zero or NaN close to the fit, so "
                "the ELBO is not finite. Put a hard limit into a site's support, not a factor."
            )
        flattery = scores(newton.whitened_draws(*q.root.cross.shape)).mean() - fresh.mean()
        expected = q.expected | _predictive_dof(q.expected)
        q = q._replace(penalty=q.penalty + flattery, error=float(error), expected=expected)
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
        order, slots = self.q.order, (s for s in self._layout.slots if s.is_param == params)
        return {
            slot.site.name: values[slot.site.name]
            if order is None
            else slot.reordered(values[slot.site.name], order)
            for slot in slots
        }

    def bound(self, model: Callable[[], Any]) -> Self:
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
        q, n, (slots, place, held, _) = self.q, self.n_learned, self._layout
        normal = dist.Normal(jnp.zeros(len(q.centre) - n), 1).to_event(1)
        draw: Any = numpyro.sample("_general", normal, infer={"is_auxiliary": True})
        point = q.centre + jnp.pad(q.root.times(draw[None], jnp)[0], (n, 0))
        placed = Placed(slots, point[place], held)
        with numpyro.handlers.block(), placed:
            self.declared()
        log_jacobian = sum(placed.log_jacobians[site.name] for site in self.sites)
        return self._ordered(placed.values, params=False), -log_jacobian - q.root.log_det()

    @np.errstate(all="ignore")
    def arrange(self, stats: Statistics) -> np.ndarray | None:
        return None if self.is_exchangeable else start.best_order(self._program, stats)

    def take(self, order: np.ndarray) -> Self:
        if self.q is None:
            return self
        order = order if self.q.order is None else self.q.order[order]
        return replace(self, q=self.q._replace(order=order))

    def inherit(self, other: Factor) -> Self:
        return self

    @property
    def route(self) -> str:
        return f"general ({self.reason})"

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

    @property
    def min_count(self) -> float:
        return self.fewest_rows


def _prior_terms(mean: Features, joint: Joint) -> float:
    counted = joint.coefficients.log_jacobian > 0
    return mean.log_prior[0] + mean.log_jacobian[counted].sum()


def _entropy(root: newton.Arrow, size: int) -> float:
    return root.log_det() + size / 2 * (1 + np.log(2 * np.pi))


def _predictive_dof(expected: dict[str, Any]) -> dict[str, Any]:
    """That of the Wishart with the same gap between ln|E T| and E ln|T|, if T is uncertain."""
    if "precision" not in expected:
        return {}
    _, n_blocks, size, _ = expected["precision"].shape
    gap = (blocks.log_det(expected["precision"]).sum(1) - expected["log_det"]) / n_blocks
    if not (gap > 1e-9).all():
        return {}
    spare = size * (size + 1) / (2 * gap)
    for _ in range(20):
        dof = spare + size - 1
        spare = spare * np.sqrt((size * np.log(dof / 2) - wishart.multi_digamma(dof, size)) / gap)
    return {"dof": spare}
