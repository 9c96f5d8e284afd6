"""The factor of the autodiff route, which fits all of a model's sites."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from ppmix._reading.autodiff.ascent import Foothold
from ppmix._reading.autodiff.joint import Joint, fitted_to
from ppmix._reading.autodiff.moments import described, with_weights
from ppmix._reading.autodiff.space import Space
from ppmix._reading.general import newton
from ppmix._reading.general.approximate import Approximate, Approximation, drawn, fresh_mean
from ppmix._reading.general.newton import Arrow, Evaluation
from ppmix._reading.general.sites import split
from ppmix.families.autodiff.family import Autodiff
from ppmix.families.autodiff.records import Gradients, Position
from ppmix.guides import Tilt
from ppmix.guides.abilities import Refines
from ppmix.guides.wishart import LOG_2PI

# An update in the search takes so many steps of L-BFGS, or ends on one that gains this little.
_STEPS = 6
_LEAST_GAIN = 5e-3
# Up to this many coordinates, every pair may be correlated in the end.
_MOST_DENSE = 128
_LOST = 1e15
_NO_PARAMS = Arrow.diagonal(np.zeros(0))


@dataclass(frozen=True, eq=False, kw_only=True)
class Climber(Approximate, Refines):
    """Climbs the log joint density, with the assignments summed out, by its gradients.

    In the search, VB's guide is Laplace's, at the curvature that known assignments would give:
    a cheap likeness of the mean-field bound. Once `refined`, it is the Gaussian that maximises

        E_q [ln prior + sum_n ln sum_k p(row n, component k)] + entropy of q.

    A sweep is taken at the centre, so `penalty` is all that this falls short of the sweep's value.
    A finished factor holds only arrays.
    """

    wraps_angles: ClassVar[bool] = True

    space: Callable[[], Space] | None = field(compare=False)
    family: Autodiff | None = field(compare=False)
    is_refined: bool = False
    #: The value of the sweep after an update that has converged, which need not be made again.
    settled_at: float | None = field(default=None, compare=False)

    def posterior(self, stats: Gradients) -> Self:
        return self._updated(stats, is_point=False)

    def mode(self, stats: Gradients, tilt: Tilt | None = None) -> Self:
        if tilt is not None:
            raise ValueError("A message length is not available on the autodiff route.")
        return self._updated(stats, is_point=True)

    def refined(self) -> Self:
        """From now on, with the bound itself and with the whole curvature."""
        return replace(self, is_refined=True)

    @np.errstate(all="ignore")
    def _updated(self, stats: Gradients, is_point: bool) -> Self:
        at, space = stats.at, self._space
        if not (isinstance(at, Position) and at.is_whole and at.size == space.k):
            return self._laplace(self._fitted_to(stats), stats, is_point)
        if stats.has_collapsed and self.q is not None:
            # The loop could not drop that component, so any other trial must win.
            return replace(self, q=self.q._replace(penalty=_LOST))
        if stats.value == self.settled_at and is_point == self.is_point:
            return self
        joint = Joint(space, stats, with_jacobian=not is_point)
        first = at.memo or Foothold(at.point[space.index], 0.0, at.point, space.start_root)
        if self.is_refined:
            return self._mode(joint, first) if is_point else self._gaussian(joint, first)
        return self._laplace(joint.stepped(first, _STEPS, _LEAST_GAIN), stats, is_point)

    def _fitted_to(self, stats: Gradients) -> Foothold:
        space, family = self._space, self._family
        assert space.program.sample is not None
        assigned = family.assignment(stats.at, space.program.sample)
        found = fitted_to(space, assigned, stats.total, family.noise is not None)
        if not (np.isfinite(found.value) and np.isfinite(found.gradient).all()):
            raise ValueError(self._explained(found))
        return found._replace(pairs=())

    def _laplace(self, found: Foothold, stats: Gradients, is_point: bool) -> Self:
        space, root = self._space, found.root
        found = found._replace(point=space.unwound(found.point))
        penalty = -space.prior(found.point[None], with_jacobian=not is_point).values[0]
        if not is_point:
            of_params = root.shared[: space.n_params]
            log_det = root.log_det() - np.linalg.slogdet(of_params @ of_params.T)[1] / 2
            penalty -= log_det + (len(found.point) - space.n_params) / 2 * LOG_2PI
        return self._at(found, root, penalty, stats, is_point)

    def _mode(self, joint: Joint, first: Foothold) -> Self:
        root = self._widest(first.root)
        if len(first.point) > _MOST_DENSE:
            found = joint.stepped(first, 10 * _STEPS, 1e-9)
        else:
            found = first._replace(point=newton.mode(joint, first.point, root, 20, 1e-6).centre)
        penalty = -self._space.prior(found.point[None], with_jacobian=False).values[0]
        swept = joint.swept(found.point)
        return replace(self._at(found, root, penalty, swept, True), settled_at=swept.value)

    def _gaussian(self, joint: Joint, first: Foothold) -> Self:
        """Newton steps at fixed draws. The params stay where the search left them."""
        n = self._space.n_params
        params, root = first.point[:n], first.root
        if n:
            root = Arrow.diagonal(root.row_norms()[n:], *root.own.shape[:2])

        def of_latents(latents: np.ndarray) -> Evaluation:
            found = joint(np.column_stack([np.tile(params, (len(latents), 1)), latents]))
            return found._replace(gradients=found.gradients[:, n:])

        fewest = _n_pairs(joint.stats.total)
        summit = newton.gaussian(of_latents, first.point[n:], self._widest(root), fewest)
        if not abs(summit.value) < 1e150:
            raise ValueError(self._unbounded())
        found = first._replace(point=np.append(params, summit.centre))
        swept = joint.swept(found.point)
        bound = summit.value + len(summit.centre) / 2 * (1 + LOG_2PI)
        done = self._at(found, summit.root, swept.value - bound, swept, is_point=False)
        return replace(done, settled_at=swept.value)

    @staticmethod
    def _widest(root: Arrow) -> Arrow:
        return root.dense() if len(root.row_norms()) <= _MOST_DENSE else root

    def _at(
        self, found: Foothold, root: Arrow, penalty: float, stats: Gradients, is_point: bool
    ) -> Self:
        space, centre = self._space, found.point
        k, n_own = space.k, space.n_own
        sd = root.row_norms()
        position = Position(
            weight=np.ones(k),
            log_weight=np.zeros(k),
            own_log_weight=np.zeros(k),
            point=centre[space.place],
            size=k,
            order=np.arange(k),
            own=centre[len(centre) - k * n_own :].reshape(k, n_own),
            own_sd=sd[len(sd) - k * n_own :].reshape(k, n_own),
            axes=found.root.times(found.root.axes())[:, space.place],
            memo=found,
        )
        share = np.append(stats.count, stats.share[k:].clip(0)) + 1e-3
        expected = {"position": with_weights(position, share / share.sum())}
        values = space.program.site_values(position.points)
        q = Approximation(centre, root, None if is_point else _NO_PARAMS, expected, values, penalty)
        return replace(self, q=q)

    @np.errstate(all="ignore")
    def finished(self, stats: Gradients) -> Self:
        """Scored on fresh draws, since those that the guide was fitted to overstate the ELBO."""
        q, space = self.q, self._space
        if stats.has_collapsed:
            raise ValueError(
                f"A component of site {space.program.site!r} has collapsed on tied rows, where its "
                "density grows without end. Lower n_components, or give its scale a prior with no "
                "mass near 0, such as an InverseGamma or a TruncatedNormal with low= above 0."
            )
        at = q.expected["position"]._replace(memo=None, axes=None, owner=stats.at.owner)
        size = len(q.centre) - space.n_params
        if size and not self.is_point:
            joint = Joint(space, stats, with_jacobian=True)

            def scores(draws: np.ndarray) -> np.ndarray:
                """The log joint density less the guide's."""
                log_guide = -((draws**2).sum(1) + size * LOG_2PI) / 2 - q.root.log_det()
                vectors = drawn(q.centre, q.root, draws)
                return joint.values(vectors) + space.recentring(vectors, q.centre) - log_guide

            n_pairs = _n_pairs(stats.total)
            bound, error = fresh_mean(scores, size, n_pairs, most_rounds=n_pairs // 3)
            if not abs(bound) < 1e150:
                raise ValueError(self._unbounded())
            q = q._replace(penalty=stats.value - bound, error=error)
            draws = _spread(newton.whitened_draws(*q.root.cross.shape, n_pairs), n_pairs)
            at = at._replace(draws=drawn(q.centre, q.root, draws)[:, space.place])
            # The mean direction of a wrapped normal is its centre.
            directions = {name: q.values[name] for name in space.program.outline.angles}
            q = q._replace(means=space.program.site_values(at.points) | directions)
        assert space.program.sample is not None
        at = described(at, space.program, self._family.assignment(at, space.program.sample))
        q = q._replace(expected={"position": at._replace(owner=None)})
        return replace(self, q=q, space=None, family=None, settled_at=None)

    def expected(self) -> dict[str, Any]:
        position = self.q.expected["position"]
        return {"position": position if self.q.order is None else position.take(self.q.order)}

    @np.errstate(all="ignore")
    def worth(self, stats: Gradients) -> float:
        return self._fitted_to(stats).value

    @property
    def route(self) -> str:
        return f"autodiff ({self.reason})"

    @property
    def n_tied(self) -> int:
        return self._layout.n_tied

    @property
    def min_count(self) -> float:
        """A point can have an infinite density on as many rows as it has coordinates to meet."""
        if self.q is None or not self.is_point or self.space is None:
            return 0.5
        sample = self._space.program.sample
        assert sample is not None
        n_met = sample.n_columns + self._family.predictors(sample.take(np.arange(1))).shape[1]
        return max(min(self._family.n_each - 1, n_met), 0) + 0.5

    @property
    def _space(self) -> Space:
        if self.space is None:
            raise ValueError("This guide is finished. Pass its fit as init= to fit it further.")
        return self.space()

    @property
    def _family(self) -> Autodiff:
        assert self.family is not None
        return self.family

    def _explained(self, found: Foothold) -> str:
        space = self._space
        slots = space.program.slots
        if not np.isfinite(space.prior(found.point[None], with_jacobian=True).values[0]):
            return (
                f"The prior at sites {[site.name for site in self.sites]} is zero or NaN at the "
                "start. Check its arguments, and put a hard limit into a site's support."
            )
        pieces = split(found.gradient[space.place], (slot.free_shape for slot in slots))
        names = [s.site.name for s, piece in zip(slots, pieces) if not np.isfinite(piece).all()]
        return (
            f"The gradient at sites {names} is NaN at the start. Look in the prior, and in the "
            f"likelihood at site {space.program.site!r}, for a logarithm, a square root or a norm "
            "of zero."
        )

    def _unbounded(self) -> str:
        return (
            f"The prior, or the likelihood at site {self._space.program.site!r}, is zero or NaN "
            "close to the fit, so the ELBO is not finite. Put a hard limit on a parameter into its "
            "site's support, or use objective='map'."
        )


def _n_pairs(total: float) -> int:
    """Of draws. The more rows, the more nearly Gaussian the posterior, and the fewer are needed."""
    return int(np.clip(1000 / np.sqrt(total), 12, 64))


def _spread(draws: np.ndarray, n_pairs: int) -> np.ndarray:
    """At most twice so many pairs of antithetic draws, for a prediction to average over."""
    half = draws[: min(len(draws) // 2, 2 * n_pairs)]
    return np.concatenate([half, -half])
