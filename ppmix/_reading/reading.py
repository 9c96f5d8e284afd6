"""Read a model's priors from its traces. Built-in models take the same way as a user's."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpyro.distributions import biject_to, constraints

from ppmix._reading.general import General, with_general
from ppmix._reading.supports import base_constraint
from ppmix._reading.tracing import ModelFn, Run, made_up, run_model
from ppmix._reading.validity import check_arguments
from ppmix._util.blocks import TOLERANCE
from ppmix._util.isolation import scoped
from ppmix.families import Family
from ppmix.guides import Factor, Guide
from ppmix.guides.factor import FACTORS, Learned, param_value
from ppmix.guides.trace import agree, changed

_N_PROBES = 3
# Fitted matrices are less well conditioned than probes.
_FITTED_TOLERANCE = 1e-6


class Reading:
    """A model's prior at any K.

    Args:
        model: the NumPyro function.
        x: the rows to run it on.
        fixed_k: the only K that the model has to work for, if there is one.
    """

    def __init__(self, model: ModelFn, x: np.ndarray, fixed_k: int | None = None) -> None:
        self.model, self.x = model, x
        self._guides: dict[int, Guide] = {}
        self._refuted: set[str] = set()  # roles whose conjugacy failed at fitted values
        try:
            k = max(fixed_k or 2, 2)
            first = self._read(k)
            self.one_fits_all = _is_closed(first) and self._holds_at(first, k + 1)
        except Exception:
            # A prior written out for each of its components runs at no other K.
            if fixed_k is None or (fixed_k > 1 and not self._guides):
                raise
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
        again = _borne_out(guide, fitted)
        refuted = {
            role for f, other in zip(guide.factors, again) if other is None for role in f.roles
        }
        if not refuted:
            check_arguments(fitted, fitted=True)
            return guide
        self._refuted |= refuted
        self._guides, self.one_fits_all = {}, False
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
        return self._unchanged(guide, run) is not None and _same_leaves(*starts)

    def _unchanged(self, guide: Guide, run: Run) -> list[Any] | None:
        """The factors as a run at another K shows them, unless a site or a bound differs."""
        again = _borne_out(guide, run)
        bounds = ([p.constraint for p in one.params.values()] for one in (self._first, run))
        same = None not in again and _site_names(run) == _site_names(self._first)
        return again if same and _same_leaves(*bounds) else None

    @scoped()  # a distribution may compute a parameter when it is first asked for
    def _read(self, k: int) -> Guide:
        if k not in self._guides:
            runs = [run_model(self.model, self.x, k, probe) for probe in range(_N_PROBES)]
            _check_observation(runs)
            first = self._first = runs[0]
            check_arguments(first, fitted=False)
            found = [_recognise(role, runs) for role in first.roles if role not in self._refuted]
            factors = [factor for factor in found if factor is not None]
            for name in first.params:
                factors = self._follow(name, first, factors)
            if len(factors) < len(first.roles) or _site_names(first) != _accounted(factors):
                first = first._replace(observation=self._structure(first))
                factors = with_general(factors, self.model, self.x, first)
            self._guides[k] = Guide(tuple(factors), first.observation)
        return self._guides[k]

    def _structure(self, run: Run) -> Family:
        """Params may start equal or diagonal, and not stay so."""
        rng, k = np.random.default_rng(0), run.trace.n_components
        moved = {name: p.value + _nudge(*p, rng) for name, p in run.params.items()}
        return (run_model(self.model, self.x, k, 0, moved) if moved else run).observation

    def _follow(self, name: str, run: Run, factors: list[Factor]) -> list[Factor]:
        """Tell the factor that a param feeds to learn it; drop the factors that cannot."""
        start, constraint = run.params[name]
        rng = np.random.default_rng(0)
        moves = [_nudge(start, constraint, rng) for _ in range(2)]
        k = run.trace.n_components
        runs = [run_model(self.model, self.x, k, 0, {name: start + move}) for move in moves]
        _check_observation([run, *runs])
        moved = [[type(factor).recognise(run.trace) for run in runs] for factor in factors]
        fed = [i for i, f in enumerate(factors) if not all(_same(other, f) for other in moved[i])]
        if len(fed) == 1 and None not in moved[fed[0]]:
            factor = _learning(factors[fed[0]], moved[fed[0]], name, start, moves, constraint)
            if factor is not None:
                return [factor if i in fed else other for i, other in enumerate(factors)]
        return [factor for i, factor in enumerate(factors) if i not in fed]


def _recognise(role: str, runs: list[Run]) -> Factor | None:
    """The first factor for a role whose hyper-parameters are the same in every run."""
    for kind in FACTORS:
        factor = kind.recognise(runs[0].trace) if role in kind.roles else None
        if factor and all(_same(kind.recognise(run.trace), factor) for run in runs[1:]):
            return factor
    return None


def _borne_out(guide: Guide, run: Run) -> list[Any]:
    """Each factor as another run shows it, or None where it differs."""
    parameters = guide.observation.conformed(run.trace.parameters)
    trace = run.trace._replace(parameters=parameters, tolerance=_FITTED_TOLERANCE)
    again = ((f, f if isinstance(f, General) else f.recognise(trace)) for f in guide.factors)
    return [new if new is f or _same(new, f, _FITTED_TOLERANCE) else None for f, new in again]


def _is_closed(guide: Guide) -> bool:
    return not any(isinstance(factor, General) for factor in guide.factors)


def _same_leaves(one: Any, other: Any) -> bool:
    (ours, form), (theirs, other_form) = jax.tree.flatten(one), jax.tree.flatten(other)
    return form == other_form and all(map(np.array_equal, ours, theirs))  # type: ignore[operator]


def _site_names(run: Run) -> set[str]:
    return {latent.site.name for latent in run.trace.latents} | {*run.others, *run.params}


def _accounted(factors: list[Factor]) -> set[str]:
    return {name for factor in factors for name in factor.names}


def _inherit(guide: Guide, like: Guide) -> Guide:
    earlier = {type(factor): factor for factor in like.factors}
    factors = (f.inherit(earlier[type(f)]) if type(f) in earlier else f for f in guide.factors)
    return replace(guide, factors=tuple(factors))


def _same(one: Factor | None, other: Factor, tolerance: float = TOLERANCE) -> bool:
    return type(one) is type(other) and not _changed(one, other, tolerance)  # type: ignore[arg-type]


def _changed(one: Factor, other: Factor, tolerance: float = TOLERANCE) -> list[str]:
    """The hyper-parameters in which two factors of one type differ."""
    return changed(one.hyper_parameters(), other.hyper_parameters(), tolerance)


def _check_observation(runs: list[Run]) -> None:
    fixed = [jax.tree.leaves((run.observation.noise, run.observation.resolution)) for run in runs]
    if not all(np.array_equal(a, b) for other in fixed[1:] for a, b in zip(fixed[0], other)):
        raise ValueError(
            "A Mixture's noise and resolution must be constants, not latent or learned."
        )


def _nudge(start: np.ndarray, constraint: Any, rng: np.random.Generator) -> np.ndarray:
    """A change of a param in every entry, on its own scale, that keeps it valid."""
    base = base_constraint(constraint)
    if base is constraints.positive_definite:
        scale = np.sqrt(start.diagonal(axis1=-2, axis2=-1))
        return made_up(base, start.shape, rng, 0.2) * scale[..., None] * scale[..., None, :]
    if base.event_dim:
        with scoped():
            transform = biject_to(constraint)
            free = transform.inv(jax.numpy.asarray(start))
            return np.asarray(transform(free + rng.uniform(0.1, 0.5, free.shape))) - start
    room = np.minimum(getattr(base, "upper_bound", np.inf) - start, np.where(start, abs(start), 1))
    return rng.uniform(0.1, 0.5, start.shape) * np.where(room > 0, room, -0.1 * abs(start))


def _learning(
    factor: Factor,
    moved: list[Any],
    site: str,
    start: np.ndarray,
    moves: list[Any],
    constraint: Any,
) -> Factor | None:
    """The factor set to learn a param, if one hyper-parameter is a rising linear function of it."""
    names = {name for other in moved for name in _changed(other, factor)}
    base = base_constraint(constraint)
    bounds = [getattr(base, "lower_bound", -np.inf), getattr(base, "upper_bound", np.inf)]
    if base is constraints.positive_definite:
        bounds[0] = 0.0
    elif not (base is constraints.real or np.isfinite(bounds[0]).all()) or any(
        map(np.ndim, bounds)
    ):
        return None
    if len(names) > 1 and (start == 1).all():
        how = Learned(site, start.shape, 1.0, 0.0, float(bounds[0]), float(bounds[1]))
        found = [factor.follow(how, start + move, other) for move, other in zip(moves, moved)]
        return found[0] if all(found) else None
    if len(names) != 1 or (name := names.pop()) in factor.learned:
        return None
    value = np.asarray(getattr(factor, name), dtype=float)
    as_diagonal = value.ndim == 4 and value.size == start.size**2
    if value.size != start.size and not as_diagonal:
        return None

    def embed(param: np.ndarray) -> np.ndarray:
        return (np.diag(param.ravel()) if as_diagonal else param).reshape(value.shape)

    if any(np.shape(getattr(other, name)) != value.shape for other in moved):
        return None
    rises = param_value(getattr(moved[0], name) - value, start.shape) / moves[0]
    slope = float(f"{rises.flat[0]:.8g}")
    linear = all(
        agree(getattr(other, name), value + slope * embed(move), 1e-7)
        for other, move in zip(moved, moves)
    )
    intercept = value - slope * embed(start)
    intercept = np.where(abs(intercept) < 1e-12 * abs(value), 0, intercept)
    shift = float(intercept.flat[0]) if value.size == 1 and value.ndim < 4 else 0
    low, high = (slope * float(bound) + shift for bound in bounds)
    learned = Learned(site, start.shape, slope, intercept, low, high)
    if slope > 0 and linear and factor.claim(name, learned):
        return replace(factor, learned=factor.learned | {name: learned})
    return None
