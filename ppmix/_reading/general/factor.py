"""The factor for whatever part of a prior has no closed form."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import zeta

from ppmix._reading.general import newton, start
from ppmix._reading.general.approximate import Approximate, Approximation, drawn, fresh_mean
from ppmix._reading.general.features import Features
from ppmix._reading.general.joint import Joint, expected_from, predictive_dof
from ppmix._reading.general.message import Chart
from ppmix._reading.general.newton import Evaluation
from ppmix._reading.general.program import Layout, Program
from ppmix.guides import Factor, Statistics, Tilt
from ppmix.guides.wishart import LOG_2PI

_PAIRS_PER_ROUND = 250
_MOST_ROUNDS = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class General(Approximate):
    """Any prior. A finished one holds only arrays: no function and no compiled program."""

    fewest_rows: float  # its `min_count`
    program: Callable[[], Program] | None = field(compare=False)  # compiles on its first call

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
            means=program.site_values(mean),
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

        def scores(draws: np.ndarray) -> np.ndarray:
            """The log joint density less the guide's, up to a constant."""
            return joint(drawn(q.centre, q.root, draws)).values + (draws**2).sum(1) / 2

        fresh, error = fresh_mean(scores, size, _PAIRS_PER_ROUND, _MOST_ROUNDS)
        if not np.isfinite(error):
            raise ValueError(
                f"The prior at sites {sorted(program.names)} is zero or NaN close to the fit, so "
                "the ELBO is not finite. Put a hard limit into a site's support, not a factor."
            )
        optimism = scores(newton.whitened_draws(*q.root.cross.shape)).mean() - fresh
        expected = q.expected | predictive_dof(q.expected)
        q = q._replace(penalty=q.penalty + optimism, error=float(error), expected=expected)
        return replace(done, q=q)

    def expected(self) -> dict[str, Any]:
        order = self.q.order
        return {
            name: value[order] if order is not None and np.ndim(value) else value
            for name, value in self.q.expected.items()
        }

    def log_jacobian(self) -> float:
        return float(self.q.log_jacobian)

    @np.errstate(all="ignore")
    def arrange(self, stats: Statistics) -> np.ndarray | None:
        return start.likely_order(self._program, stats)

    @np.errstate(all="ignore")
    def worth(self, stats: Statistics) -> float:
        return start.climbed(self._program, stats).value

    @property
    def route(self) -> str:
        return f"general ({self.reason})"

    @property
    def n_tied(self) -> int:
        return 0 if self.q is None else self._layout.n_tied

    @property
    def is_coded(self) -> bool:
        # A hyper-parameter is sent for free, and a scale that collapses shortens without end.
        return self.proper and not self._layout.has_hyperprior

    @property
    def min_count(self) -> float:
        return self.fewest_rows


def _fixed_draws(centre: np.ndarray, root: newton.Arrow) -> np.ndarray:
    return drawn(centre, root, newton.whitened_draws(*root.cross.shape))
