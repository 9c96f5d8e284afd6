"""The posterior predictive distribution of a new row."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import digamma, zeta

from ppmix._sweep import kernel
from ppmix._sweep.data_pass import DataPass
from ppmix._util import blocks
from ppmix._util.arguments import check_count
from ppmix._util.frozen import ReadOnly
from ppmix.data.columns import Columns
from ppmix.data.completing import completed
from ppmix.data.processes import is_global
from ppmix.data.rows import Rows
from ppmix.data.sources import Source, pieces
from ppmix.data.table import column_name, matched
from ppmix.distributions import NoiseBox
from ppmix.distributions.dither import CELL_VARIANCE, no_narrower
from ppmix.guides import Components, Observation


@dataclass(frozen=True, eq=False, repr=False)
class Density(ReadOnly):
    """A normalised mixture of Gaussians or Student-t's, over the user's columns.

    It is what a `Fit` predicts with, and what `Fit.condition` returns.
    """

    components: Components  # over the fitted columns
    columns: Columns
    noise: NoiseBox | None = None
    independent_tails: bool = False  # each column has a Student-t of its own
    # Where `components` were widened to a cell of rounded columns, the precisions before that.
    recorded_precision: np.ndarray | None = None

    @classmethod
    def predictive(cls, at: Components, observation: Observation, columns: Columns) -> Self:
        """Integrate a guide's uncertainty into the tails of its components."""
        shape, rate = at.shape, at.rate
        widening = 1 + at.excess / at.mean.shape[1] * (1 if shape is None else shape / rate)
        if at.dof is not None:
            wishart = (at.dof / 2, (at.dof + observation.block_size - 1) / 2)
            shape, rate = wishart if shape is None else _gamma_product((shape, rate), wishart)
        precision = at.precision / widening[:, None, None, None]
        point = Components.gaussian(at.weight, at.mean, precision)._replace(shape=shape, rate=rate)
        if at.log_noise is not None:
            point = point._replace(log_noise=float(np.log(max(1 - at.weight.sum(), 1e-300))))
        separate = (
            observation.block_size == 1 < observation.n_columns and 1 not in observation.pooled
        )
        independent = separate and at.shape is None and shape is not None
        return cls(point, columns, observation.noise, independent)

    def no_narrower_than(self, steps: np.ndarray) -> Self:
        """With no component giving a cell of these (d,) steps a probability above 1.

        That holds for densities and memberships. Samples and regressions keep the recorded spread.
        """
        if not steps.any():
            return self
        at = self.components
        floor = blocks.from_diagonal(CELL_VARIANCE * steps**2, at.precision.shape[-1])
        if at.shape is not None:
            floor = floor * (at.shape / at.rate)[:, None, None, None]
        precision = no_narrower(at.precision, floor)
        if precision is at.precision:
            return self
        widened = _with_precision(at, precision)
        return replace(self, components=widened, recorded_precision=at.precision)

    @property
    def _recorded(self) -> Components:
        if self.recorded_precision is None:
            return self.components
        return _with_precision(self.components, self.recorded_precision)

    @property
    def n_components(self) -> int:
        return len(self.components.mean)

    @property
    def weights(self) -> np.ndarray:
        """(K,), summing to 1 with `noise_weight`."""
        return self.components.weight.copy()

    @property
    def noise_weight(self) -> float:
        log_noise = self.components.log_noise
        return 0.0 if log_noise is None else float(np.exp(log_noise))

    @property
    def means(self) -> np.ndarray:
        """(K, d)."""
        return self.columns.widen(self.components.mean.copy())

    @property
    def covariances(self) -> np.ndarray:
        """(K, d, d) scale matrices, which are the covariances of Gaussians."""
        return self.columns.widen_covariances(self._recorded.scale_matrices())

    def score_samples(self, x: Any) -> np.ndarray:
        """(N,) log densities. Missing cells are integrated out."""
        rows, at = self.rows(x), self.components
        surprise = self.columns.surprise(rows, at.mean, blocks.diagonal(at.precision))
        return self.each_row(rows, kernel.log_density) - surprise

    def predict_proba(self, x: Any) -> np.ndarray:
        """(N, K) probabilities of the components, with one more column for noise."""
        return self.each_row(self.rows(x), kernel.probabilities)

    def predict(self, x: Any) -> np.ndarray:
        """(N,) most probable components; -1 is noise."""
        best = self.each_row(self.rows(x), kernel.most_probable)
        return best if self.noise is None else np.where(best == self.n_components, -1, best)

    def outlier_score(self, x: Any) -> np.ndarray:
        """(N,) minus the log density under the clusters alone: the higher, the stranger."""
        clusters = replace(self, components=self.components._replace(log_noise=None), noise=None)
        return np.log(self.components.weight.sum()) - clusters.score_samples(x)

    def impute(self, x: Any) -> Any:
        """A copy of x with each missing cell at its expected value, given the rest of its row."""
        rows = self.rows(x)
        values = self.columns.widen(self._completed(rows))
        for start, given in pieces(rows.x):
            np.copyto(values[start : start + len(given)], given, where=~np.isnan(given))
        if isinstance(rows.x, Source) or isinstance(x, Mapping) or is_global(x):
            return values
        return completed(x, self.columns.names, values)

    def sample(self, n: int, seed: Any = None) -> np.ndarray:
        """(n, d) independent rows. The same `seed` gives the same rows; None gives new ones."""
        check_count("n", n, least=0)
        at, rng = self._recorded, np.random.default_rng(seed)
        k, d = at.mean.shape
        chances = np.append(at.weight, self.noise_weight)
        drawn = rng.choice(k + 1, n, p=chances / chances.sum())
        x = rng.standard_normal((n, d))
        root = np.linalg.cholesky(blocks.inverse(at.precision))
        for j in range(k):
            white = x[drawn == j]
            if at.shape is not None:
                size = (len(white), d if self.independent_tails else 1)
                white /= np.sqrt(np.maximum(rng.gamma(at.shape[j], 1 / at.rate[j], size), 1e-200))
            offsets = white @ root[j, 0].T if root.shape[1] == 1 else white * root[j, :, 0, 0]
            x[drawn == j] = at.mean[j] + offsets
        if self.noise is not None:
            x[drawn == k] = self.noise.quantile(np, rng.random(((drawn == k).sum(), d)))
        return self.columns.widen(x)

    def condition(self, given: Mapping[Hashable, float]) -> "Density":
        """The mixture over the other columns, given values of some, by name or by position."""
        row = self._partial_row(given)
        known = ~np.isnan(row[self.columns.kept])
        if known.all():
            raise ValueError(
                "The condition covers every fitted column, which leaves none to predict."
            )
        at, rest = self._recorded, ~known
        chances = self.predict_proba(row[None])[0]
        offset = np.nan_to_num(row[self.columns.kept] - at.mean)
        force = blocks.apply(at.precision, offset)
        inner = _within(at.precision, rest)
        shift = -blocks.apply(blocks.inverse(inner), force[:, rest])
        new = Components.gaussian(chances[: len(inner)], at.mean[:, rest] + shift, inner)
        new = new._replace(shape=at.shape, rate=at.rate)
        if at.shape is not None and not self.independent_tails:
            distance = np.vecdot(offset, force) + np.vecdot(shift, force[:, rest])
            new = new._replace(shape=at.shape + known.sum() / 2, rate=at.rate + distance / 2)
        noise = self.noise and self.noise.given(row[self.columns.kept])
        if noise:
            new = new._replace(log_noise=float(np.log(chances[-1])))
        recorded = None
        if self.recorded_precision is not None:
            recorded = inner
            new = _with_precision(new, _within(self.components.precision, rest))
        return Density(new, self.columns.given(row), noise, self.independent_tails, recorded)

    def reweighted(self, weights: Any) -> Self:
        """With other weights for the components: K numbers, or "equal". Noise keeps its share."""
        k = self.n_components
        given = (
            np.ones(k) if isinstance(weights, str) and weights == "equal" else np.asarray(weights)
        )
        if (
            given.shape != (k,)
            or given.dtype.kind not in "fiu"
            or not (given >= 0).all()
            or not 0 < given.sum() < np.inf
        ):
            raise ValueError(
                f"weights must be 'equal' or {k} numbers, none negative, not {weights!r}."
            )
        weight = np.maximum(given / given.sum() * (1 - self.noise_weight), 1e-300)
        return replace(
            self, components=self.components._replace(weight=weight, log_weight=np.log(weight))
        )

    def rows(self, x: Any) -> Rows:
        """New rows, checked against the fitted columns."""
        rows = Rows(matched(x, self.columns.names, len(self.columns)))
        rows.refuse_extremes(self.columns.names)
        return rows.with_columns(self.columns)

    def each_row(self, rows: Rows, body: Callable[..., Any]) -> np.ndarray:
        at = self.components
        observation = Observation(at.mean.shape[1], at.precision.shape[-1], (), self.noise, None)
        return DataPass(rows, observation, one_k=True).each_row(at, body, self.independent_tails)

    def _completed(self, rows: Rows) -> np.ndarray:
        """The fitted columns, with each component's regression weighted by its probability."""
        if self.recorded_precision is None:
            return self.each_row(rows, kernel.completed)
        chances, at = self.each_row(rows, kernel.probabilities), self._recorded
        values = np.zeros((len(chances), at.mean.shape[1]))
        for k in range(self.n_components):
            one = at.take(np.array([k]))._replace(log_noise=None)
            alone = Density(one, self.columns, None, self.independent_tails)
            values += chances[:, k, None] * alone.each_row(rows, kernel.completed)
        if self.noise is not None:
            values += chances[:, -1:] * self.noise.centre
        return values

    def _partial_row(self, given: Mapping[Hashable, float]) -> np.ndarray:
        if not isinstance(given, Mapping):
            raise TypeError(f"Give the condition as {{column: value}}, not {given!r}.")
        columns = self.columns
        row = np.full(len(columns), np.nan)
        for column, value in given.items():
            j = columns.index(column)
            name = column_name(columns.names, j)
            if (
                np.ndim(value)
                or np.asarray(value).dtype.kind not in "fiub"
                or not np.isfinite(value)
            ):
                raise ValueError(f"The value for {name} must be one finite number, not {value!r}.")
            if columns.loading[columns.aside == j].any():
                raise ValueError(
                    f"The fit set aside {name} as a combination of others; give those."
                )
            row[j] = value
        return row

    def __repr__(self) -> str:
        return f"Density({self.n_components} components over {list(self.columns.labels())})"


def _with_precision(at: Components, precision: np.ndarray) -> Components:
    return at._replace(precision=precision, log_det=blocks.log_det(precision).sum(1))


def _within(precision: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The precision blocks of some columns, given the others."""
    inner = blocks.dense(precision)[:, chosen][:, :, chosen]
    return blocks.from_dense(inner, min(precision.shape[-1], int(chosen.sum())))


def _gamma_product(one: tuple[Any, Any], other: tuple[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The Gamma whose logarithm has the mean and variance of that of a product of two."""
    variance = zeta(2, one[0]) + zeta(2, other[0])
    shape = 0.5 + 1 / variance
    for _ in range(12):
        trigamma = zeta(2, shape)
        shape = shape - trigamma * (1 - trigamma / variance) / (2 * zeta(3, shape))
    return shape, one[1] * other[1] * np.exp(digamma(shape) - digamma(one[0]) - digamma(other[0]))
