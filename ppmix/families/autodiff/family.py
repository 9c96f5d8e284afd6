"""The family for whatever likelihood no other one knows."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import numpyro.distributions as dist
from scipy.special import softmax

from ppmix.data.kinds import Kinds
from ppmix.data.rows import Rows, flat_extras
from ppmix.data.summary import Summary
from ppmix.distributions import NoiseBox
from ppmix.families.autodiff.kernel import Counting, Differentiating
from ppmix.families.autodiff.records import (
    NO_DENSITY,
    Assignment,
    Gradients,
    Moments,
    Position,
    Program,
)
from ppmix.families.base import FAMILIES, Family, Likelihood
from ppmix.families.records import Counts, Kernel, Request, allowed, occupied

# Scores are differences over this share of a standard deviation.
_STEP = 0.1


@dataclass(frozen=True, eq=False)
class Autodiff(Family):
    """Components that only the model can score.

    It needs the model's programs, which are no field of it: a saved file holds no code.

    Attributes:
        label: the components' name.
        n_each: about how many parameters a component has.
        first_k: a K that the model runs at.
        log_scale: (d,) above which a skewed column is embedded by its logarithm; 0 if it is not.
        is_circular, is_discrete: whether the cells are angles, and whether all lie on a grid.
        ceiling: a log density that only a spike on one value of the fitted rows can pass.
        fitted: (P,) the point of a finished fit, whose K is `first_k`.
        column_kinds: which columns are categories and counts, where the model says.
    """

    roles: ClassVar[tuple[str, ...]] = ("components",)
    takes_missing_cells: ClassVar[bool] = True  # where the model's density does

    n_columns: int
    label: str = "own"
    noise: NoiseBox | None = None
    n_each: int = 1
    first_k: int = 1
    log_scale: np.ndarray | None = None
    is_circular: bool = False
    is_discrete: bool = False
    ceiling: float = np.inf
    fitted: np.ndarray | None = None
    column_kinds: Kinds | None = None

    def with_programs(self, programs: Callable[[int], Program] | None) -> Self:
        """With the function that gives the model's program at each K."""
        bound = copy(self)
        vars(bound)["_programs"] = programs
        return bound

    @property
    def programs(self) -> Any:
        return vars(self).get("_programs")

    def program(self, k: int) -> Program:
        if self.programs is None:
            raise ValueError(
                "Only the model can score these components, and a saved fit holds no code. Use "
                "ppmix.load(path, model=...) with the function that was fitted."
            )
        return self.programs(k)

    # Reading a model

    @classmethod
    def read(cls, observed: dist.Distribution) -> Likelihood | None:
        """Any mixture. Its weights may vary by row, so equal ones stand in for them."""
        if not hasattr(observed, "component_log_probs"):
            return None
        # ppmix's own mixtures have `weights` and `noise`, or wrap a `mixture` that has.
        mixture = getattr(observed, "mixture", observed)
        noise = getattr(mixture, "noise", None)
        n_weights = getattr(observed, "mixture_size", None) or np.shape(observed.weights)[-1]
        family = cls(
            n_columns=int(np.prod(observed.event_shape)),
            label=_label(observed),
            noise=noise,
            is_discrete=observed.support is not None and observed.support.is_discrete,
            column_kinds=getattr(mixture, "kinds", None),
        )
        return Likelihood(family, n_weights - bool(noise), np.full(n_weights, 1 / n_weights), {})

    def extras_for(self, x: Any, given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return given if self.programs is None else self.programs.extras_for(x, given)

    def check_rows(self, rows: Rows, missing: bool) -> None:
        rows.everywhere(lambda: self._check_support(rows))

    def _check_support(self, rows: Rows) -> None:
        program = self.program(self.first_k)
        for batch in rows.batches():
            left = np.flatnonzero(batch.weight > 0)
            for point in self._trial_points(program):
                extras = {name: values[left] for name, values in batch.extras.items()}
                left = left[program.log_joint(point, batch.x[left], extras).max(0) <= NO_DENSITY]
                if not left.size:
                    break
            else:
                raise ValueError(_impossible(program.site, batch.x[left[0]], batch.start + left[0]))

    def _trial_points(self, program: Program) -> Any:
        if self.fitted is not None:
            yield self.fitted
        yield from program.trial_points

    # The data pass

    def components(self, **expected: Any) -> Position:
        return expected["position"]

    def terms(self, at: Position) -> Position:
        return at

    def prepare(self, at: Position | Assignment, request: Request) -> tuple[Kernel, Any]:
        if isinstance(at, Assignment):
            return Counting(), None
        program = self.program(at.size)
        return Differentiating(program, self.noise, request.predictive, self.ceiling), at

    def statistics(
        self, at: Position, prepared: tuple[Any, Any], counts: Counts, sums: Any
    ) -> Gradients:
        """A component that has collapsed counts no rows, so that the loop drops it."""
        gradients, shift, is_spike = sums
        count = (counts.share if counts.count is None else counts.count)[: len(at.weight)]
        count = np.where(is_spike, 0, count)
        value = float(counts.value - shift)
        has_collapsed = bool(np.any(is_spike))
        return Gradients(at, count, counts.share, gradients, value, counts.total, has_collapsed)

    # The search

    def coordinates(self, rows: Rows) -> np.ndarray:
        return np.column_stack([self.embed(rows.x), self.predictors(rows)])

    def embed(self, x: np.ndarray) -> np.ndarray:
        if self.is_circular:
            return np.column_stack([np.cos(x), np.sin(x)])
        if self.log_scale is None:
            return x.copy()
        is_skewed = self.log_scale > 0
        return np.where(is_skewed, np.arcsinh(x / np.where(is_skewed, self.log_scale, 1)), x)

    def predictors(self, rows: Rows) -> np.ndarray:
        """(n, p) the extras on which a component's place may depend."""
        extras = {name: v for name, v in rows.extras.items() if name not in ("errors", "groups")}
        columns = np.column_stack([np.zeros((len(rows), 0)), *flat_extras(extras)])
        return np.nan_to_num(columns, posinf=0, neginf=0)

    def guess(self, rows: Rows, k: int, summary: Summary) -> Assignment:
        assert rows.label is not None
        chances = (rows.label == np.arange(k)[:, None]).astype(float)
        return Assignment(rows, chances, None if self.noise is None else float(-np.log(k + 1)))

    def assigned(
        self, rows: Rows, chances: np.ndarray, total: float, owner: np.ndarray | None
    ) -> Gradients:
        """A start with these (K, n) responsibilities, for rows that stand for `total`."""
        count = chances @ rows.weights * (total / rows.weights.sum())
        log_noise, share = None, count
        if self.noise is not None:
            share = np.append(count, max(total - count.sum(), 0.01 * total))
            log_noise = float(np.log(share[-1] / total))
        at = Assignment(rows, chances, log_noise, owner)
        return Gradients(at, count, share, np.zeros((0, 0)), -np.inf, total)

    def assignment(self, at: Position | Assignment, rows: Rows) -> Assignment:
        """The responsibilities of these components for some rows, unless they are a start."""
        if isinstance(at, Assignment):
            return at
        logits = self.program(at.size).log_joint(at.point, rows.x, rows.extras)
        logits = np.concatenate([logits[at.order], logits[at.size :]])
        if rows.label is not None:
            logits = np.where(allowed(rows.label, at.owner, len(logits)).T, logits, -np.inf)
        chances = softmax(np.maximum(logits, 10 * NO_DENSITY), axis=0)
        return Assignment(rows, chances[: len(at.order)], at.log_noise, at.owner)

    def scores(self, at: Position, rows: Rows) -> np.ndarray:
        """(K, n, m) derivatives of each row's ln p(row, component) along the `axes`."""
        assert at.axes is not None
        program = self.program(at.size)
        points = at.point + _STEP * np.concatenate([np.zeros((1, len(at.point))), at.axes])
        logits = np.stack([program.log_joint(p, rows.x, rows.extras)[at.order] for p in points], -1)
        is_possible = (logits > NO_DENSITY).all(-1, keepdims=True)
        return np.where(is_possible, logits[..., 1:] - logits[..., :1], 0) / _STEP

    def n_parameters(self, k: int) -> int:
        return k * self.n_each

    def n_distinct(self, stats: Gradients, n_classes: int) -> int:
        at, held = stats.at, occupied(stats.count, n_classes)
        if not at.own.size:
            return len(held)
        gaps = ((at.own[held] - at.own[held, None]) / at.own_sd[held]) ** 2
        return len(held) - int(np.tril(gaps.sum(2) < 1, -1).any(1).sum())

    def locations(self, at: Position | Assignment) -> tuple[np.ndarray, np.ndarray]:
        moments = at.moments() if isinstance(at, Assignment) else at.moments
        if moments is None:
            # Until a fit is finished, its components lie in the order that they have.
            place = np.repeat(np.arange(len(at.weight))[:, None], self.n_columns, axis=1)
            return place.astype(float), np.ones(place.shape)
        return moments.means, np.sqrt(moments.covariances.diagonal(axis1=1, axis2=2))

    def imagined(self, stats: Gradients, size: float, reach: float) -> Gradients:
        """A step along gradients finds its own length."""
        return stats

    def n_effective(self, count: np.ndarray, prior_rows: float, n_each: float) -> np.ndarray:
        return np.full(len(count), n_each)

    # A finished fit

    def predictive(self, at: Position, cell: np.ndarray) -> tuple["Autodiff", Position]:
        finished = replace(self, first_k=at.size, fitted=at.point)
        return finished.with_programs(self.programs), at

    def moments(self, terms: Position) -> tuple[np.ndarray, np.ndarray]:
        found: Moments | None = terms.moments
        assert found is not None
        return found.means, found.covariances

    def has_moments(self, at: Position) -> tuple[bool, bool]:
        assert at.moments is not None
        return at.moments.has_means, at.moments.has_covariances

    def at_point(self, at: Position) -> Position:
        return at._replace(draws=None)

    def draw(self, terms: Position, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.draw_given(terms, z, {}, rng)

    def draw_given(
        self, terms: Position, z: np.ndarray, extras: dict[str, np.ndarray], rng: Any
    ) -> np.ndarray:
        """Each row takes one of the posterior's draws."""
        program, points = self.program(terms.size), terms.points
        chosen = rng.integers(len(points), size=len(z))
        x = np.empty((len(z), self.n_columns))
        for index in np.unique(chosen):
            rows = np.flatnonzero(chosen == index)
            given = {name: values[rows] for name, values in extras.items()}
            x[rows] = program.draw(points[index], given, terms.order[z[rows]], rng.integers(2**31))
        return x

    def row_weights(self, at: Position, extras: dict[str, np.ndarray]) -> np.ndarray:
        """(n, K) the weights of rows with these extras, or (1, K) for all. Any noise is last."""
        n = max(map(len, extras.values()), default=1)
        program = self.program(at.size)
        weights = np.asarray(sum(program.weights(point, extras, n) for point in at.points))
        tilted = weights[:, at.order] * np.exp(at.log_weight - at.own_log_weight)
        weights = np.hstack([tilted, weights[:, at.size :]])
        return weights / weights.sum(1, keepdims=True)

    def row_means(self, at: Position, rows: Rows) -> np.ndarray:
        """(n, K, d) at the fitted point. Where the model gives none, those of the fitted rows."""
        means = self.program(at.size).row_means(at.point, rows.extras, len(rows))
        means = self.locations(at)[0] if means is None else means[:, at.order]
        return np.broadcast_to(means, (len(rows), len(at.order), self.n_columns))

    def name(self, at: Position) -> str:
        return self.label


FAMILIES.append(Autodiff)  # the last to be tried


def _label(observed: Any) -> str:
    """The class of the components, if they have one."""
    part = getattr(observed, "component_distribution", None)
    while isinstance(part, dist.Independent | dist.ExpandedDistribution):
        part = part.base_dist
    return getattr(observed, "component_name", "own") if part is None else type(part).__name__


def _impossible(site: str, row: np.ndarray, number: int) -> str:
    cells = ", ".join(f"{cell:g}" for cell in row[:8]) + ", ..." * (len(row) > 8)
    if np.isnan(row).any():
        return (
            f"x has a missing cell in row {number} ({cells}), which the likelihood at site "
            f"{site!r} cannot integrate out. Drop or fill such rows, or use a built-in model."
        )
    return (
        f"x is {cells} in row {number}, outside the support of the likelihood at site {site!r}. "
        "ppmix can fit only rows that some component can give: remove or transform the row, or "
        "choose components whose support holds it."
    )
