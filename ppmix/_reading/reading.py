"""Read a model's priors from its traces. Built-in models take the same way as a user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppmix._reading.autodiff import Route
from ppmix._reading.general import General, with_general
from ppmix._reading.params import learning, nudge
from ppmix._reading.tracing import ModelFn, Run, accounted, run_model, same_leaves
from ppmix._reading.validity import check_arguments
from ppmix._util.blocks import TOLERANCE
from ppmix._util.isolation import scoped
from ppmix.data.rows import Rows
from ppmix.distributions import GroupDirichlet
from ppmix.families import Family
from ppmix.families.abilities import Differentiates, Ellipsoids
from ppmix.guides import Factor, Guide
from ppmix.guides.abilities import Learns
from ppmix.guides.factor import FACTORS
from ppmix.guides.trace import changed

_N_PROBES = 3
# Fitted matrices are less well conditioned than probes.
_FITTED_TOLERANCE = 1e-6
_is_forced = ContextVar("is_forced", default=False)


@contextmanager
def by_autodiff() -> Iterator[None]:
    """Fit every model on the autodiff route, to check that against the faster ones."""
    token = _is_forced.set(True)
    try:
        yield
    finally:
        _is_forced.reset(token)


class Reading:
    """A model's prior at any K.

    Args:
        model: the NumPyro function.
        x: the rows to run it on.
        fixed_k: the only K that the model has to work for, if there is one.
        sample: of the rows to be fitted, which the autodiff route starts from.

    Attributes:
        one_fits_all: whether the same closed forms serve every K, so that one reading is enough.
    """

    def __init__(
        self, model: ModelFn, x: np.ndarray, fixed_k: int | None = None, sample: Rows | None = None
    ) -> None:
        self.model = model
        self.x = x
        self.sample = sample
        self._route: Route | None = None  # once no faster one has served
        self._guides: dict[int, Guide] = {}
        self._refuted: set[str] = set()  # roles whose conjugacy failed at fitted values
        try:
            k = max(fixed_k or 2, 2)
            first = self._read(k)
            is_closed = self._route is None and _is_closed(first)
            self.one_fits_all = is_closed and self._holds_at(first, k + 1)
        except Exception:
            # A prior written out for each of its components runs at no other K.
            if fixed_k is None or (fixed_k > 1 and not self._guides):
                raise
            self._route = None
            self._read(fixed_k)
            self.one_fits_all = False

    @property
    def any_guide(self) -> Guide:
        """The prior at some K, for what does not depend on K."""
        return next(iter(self._guides.values()))

    def guide(self, k: int, like: Guide | None = None) -> Guide:
        """The prior for k components, with the hyper-parameters that `like` has learned."""
        if self.one_fits_all:
            return (like or self.any_guide).cleared()
        guide = self._read(k)
        return guide if like is None else _inherit(guide, like).cleared()

    @scoped()
    def confirm(self, guide: Guide) -> Guide | None:
        """The guide with its sites shaped for its K, if the model at its values bears it out.

        Probes are evidence, not proof. After None, the reading has changed, so fit again.
        """
        k = len(guide.components().weight)
        if self.one_fits_all:
            again = self._unchanged(guide, run_model(self.model, self.x, k, 0, guide.params()))
            if again is None:
                self.one_fits_all = False
                return None
            factors = (replace(f, sites=other.sites) for f, other in zip(guide.factors, again))
            guide = replace(guide, factors=tuple(factors))
        fitted = run_model(self.model, self.x, k, 0, guide.values() | guide.params())
        again = list(guide.factors) if self._route else _reread(guide, fitted)
        refuted = {
            role for f, other in zip(guide.factors, again) if other is None for role in f.roles
        }
        if not refuted:
            check_arguments(fitted, fitted=True)
            return guide
        self._refuted |= refuted
        self._guides = {}
        self.one_fits_all = False
        self._read(k)
        return None

    @scoped()
    def _holds_at(self, guide: Guide, k: int) -> bool:
        """Whether the model has this prior and the same params at another K."""
        run = run_model(self.model, self.x, k, 0)
        _check_observation([self._first, run])
        # A param of ones may have one for each component.
        starts = (
            [1.0 if (p.value == 1).all() else p.value for p in one.params.values()]
            for one in (self._first, run)
        )
        return self._unchanged(guide, run) is not None and same_leaves(*starts)

    def _unchanged(self, guide: Guide, run: Run) -> list[Any] | None:
        """The factors as a run at another K shows them, unless a site or a bound differs."""
        again = _reread(guide, run)
        bounds = ([p.constraint for p in one.params.values()] for one in (self._first, run))
        same = None not in again and _site_names(run) == _site_names(self._first)
        return again if same and same_leaves(*bounds) else None

    @scoped()  # a distribution may compute a parameter when it is first asked for
    def _read(self, k: int) -> Guide:
        if k not in self._guides:
            self._guides[k] = self._route.guide(k) if self._route else self._recognised(k)
        return self._guides[k]

    def _recognised(self, k: int) -> Guide:
        """The guide of the fastest route that is exact for the model."""
        first = self._first = run_model(self.model, self.x, k, 0)
        check_arguments(first, fitted=False)
        if _is_forced.get() or isinstance(first.observation, Differentiates):
            return self._by_autodiff(first, "the likelihood has no closed form")
        runs = [first, *(run_model(self.model, self.x, k, probe) for probe in range(1, _N_PROBES))]
        _check_observation(runs)
        found = [_recognise(role, runs) for role in first.roles if role not in self._refuted]
        factors = [factor for factor in found if factor is not None]
        for name in first.params:
            factors = self._follow(name, first, factors)
        left = sorted(_site_names(first) - accounted(*factors))
        if len(factors) == len(first.roles) and not left:
            return Guide(tuple(factors), first.observation)
        # The general route takes the pooled statistics, which do not tell the groups apart.
        if not isinstance(first.observation, Ellipsoids) or first.trace.of_type(GroupDirichlet):
            return self._by_autodiff(first, f"no closed form for {', '.join(left) or 'the prior'}")
        first = first._replace(observation=self._moved_family(first))
        return Guide(tuple(with_general(factors, self.model, self.x, first)), first.observation)

    def _by_autodiff(self, run: Run, reason: str) -> Guide:
        """It serves every K from then on."""
        if self.sample is None:
            raise ValueError(f"This needs a model with a faster route than autodiff: {reason}.")
        self._route = Route(self.model, self.x, run, self.sample, reason)
        self._guides = {}
        return self._route.guide(run.trace.n_components)

    def _moved_family(self, run: Run) -> Family:
        """The family after the params have moved: they may start equal or diagonal by chance."""
        rng = np.random.default_rng(0)
        k = run.trace.n_components
        moved = {name: p.value + nudge(p, rng) for name, p in run.params.items()}
        return (run_model(self.model, self.x, k, 0, moved) if moved else run).observation

    def _follow(self, name: str, run: Run, factors: list[Factor]) -> list[Factor]:
        """Tell the factor that a param feeds to learn it; drop the factors that cannot."""
        param = run.params[name]
        rng = np.random.default_rng(0)
        moves = [nudge(param, rng) for _ in range(2)]
        k = run.trace.n_components
        runs = [run_model(self.model, self.x, k, 0, {name: param.value + move}) for move in moves]
        _check_observation([run, *runs])
        moved: list[list[Any]] = [[f.recognise(run.trace) for run in runs] for f in factors]
        fed = [i for i, f in enumerate(factors) if not all(_same(other, f) for other in moved[i])]
        if len(fed) == 1 and None not in moved[fed[0]]:
            learner = learning(factors[fed[0]], moved[fed[0]], name, param, moves)
            if learner is not None:
                return [learner if i in fed else factor for i, factor in enumerate(factors)]
        return [factor for i, factor in enumerate(factors) if i not in fed]


def _recognise(role: str, runs: list[Run]) -> Factor | None:
    """The first factor for a role whose hyper-parameters are the same in every run."""
    for kind in FACTORS:
        factor = kind.recognise(runs[0].trace) if role in kind.roles else None
        if factor and all(_same(kind.recognise(run.trace), factor) for run in runs[1:]):
            return factor
    return None


def _reread(guide: Guide, run: Run) -> list[Any]:
    """Each factor as another run shows it, or None where it differs."""
    parameters = guide.observation.conformed(run.trace.parameters)
    trace = run.trace._replace(parameters=parameters, tolerance=_FITTED_TOLERANCE)
    again = ((f, f if isinstance(f, General) else f.recognise(trace)) for f in guide.factors)
    return [new if new is f or _same(new, f, _FITTED_TOLERANCE) else None for f, new in again]


def _is_closed(guide: Guide) -> bool:
    return not any(isinstance(factor, General) for factor in guide.factors)


def _site_names(run: Run) -> set[str]:
    return {*run.sites, *run.others}


def _inherit(guide: Guide, like: Guide) -> Guide:
    """The guide with the hyper-parameters that `like` has learned."""
    earlier = {type(factor): factor for factor in like.factors}
    factors = (
        f.inherit(earlier[type(f)]) if isinstance(f, Learns) and type(f) in earlier else f
        for f in guide.factors
    )
    return replace(guide, factors=tuple(factors))


def _same(one: Factor | None, other: Factor, tolerance: float = TOLERANCE) -> bool:
    """Whether two readings are of one prior."""
    if one is None or type(one) is not type(other):
        return False
    return not changed(one.hyper_parameters(), other.hyper_parameters(), tolerance)


def _check_observation(runs: list[Run]) -> None:
    first, *rest = (jax.tree.leaves((r.observation.noise, r.observation.resolution)) for r in runs)
    if not all(same_leaves(first, other) for other in rest):
        raise ValueError(
            "A Mixture's noise and resolution must be constants, not latent or learned."
        )
