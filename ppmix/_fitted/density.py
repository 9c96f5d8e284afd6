"""The posterior predictive distribution of a new row."""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ppmix._fitted import by_kinds, quantiles
from ppmix._sweep import bodies
from ppmix._sweep.data_pass import DataPass
from ppmix._util.arguments import as_proportions, check_count
from ppmix._util.frozen import ReadOnly
from ppmix._util.isolation import one_blas_thread
from ppmix.data.columns import Columns
from ppmix.data.completing import completed
from ppmix.data.extras import NO_EXTRAS, Arrays, Extras
from ppmix.data.levels import decoded
from ppmix.data.rows import Rows
from ppmix.data.sources import pieces
from ppmix.data.table import Table, column_name
from ppmix.distributions import NoiseBox
from ppmix.families import Family
from ppmix.families.abilities import Conditions, Differentiates, required
from ppmix.families.product.completing import likeliest
from ppmix.families.records import OwnComponents
from ppmix.guides import GroupWeights

# Rows x K x d^2. Less work than this takes about as long as setting the limit on BLAS does.
_FEWEST_LIMITED = 10**6


@dataclass(frozen=True, eq=False, repr=False)
class Density(ReadOnly):
    """A normalised mixture over the user's columns.

    It is what a `Fit` predicts with, and what `Fit.condition` returns. A method that takes rows
    also takes their `covariates=`, `errors=` and `groups=`, if the fit had those.
    """

    family: Family
    components: OwnComponents  # over the fitted columns
    columns: Columns
    extras: Extras = NO_EXTRAS

    @classmethod
    def predictive(
        cls,
        family: Family,
        at: OwnComponents,
        columns: Columns,
        cell: np.ndarray,
        extras: Extras,
        groups: GroupWeights | None,
    ) -> Self:
        """The posterior predictive of a guide's components. `cell` is (d,) steps of rounding."""
        noise = None if at.log_noise is None else float(np.log(max(1 - at.weight.sum(), 1e-300)))
        at = at._replace(log_weight=np.log(at.weight), log_noise=noise)
        family, at = family.predictive(at, cell)
        if groups is not None:
            at = at._replace(group_offset=groups.offsets(predictive=True))
        return cls(family, at, columns, extras)

    @property
    def noise(self) -> NoiseBox | None:
        return self.family.noise

    @property
    def n_components(self) -> int:
        return len(self.components.weight)

    @property
    def weights(self) -> np.ndarray:
        """(K,), summing to 1 with `noise_weight`."""
        return self.components.weight.copy()

    @property
    def noise_weight(self) -> float:
        log_noise = self.components.log_noise
        return 0.0 if log_noise is None else float(np.exp(log_noise))

    @property
    def group_weights(self) -> np.ndarray | None:
        """(G, K) for a fit with groups. What a group's lack of 1 is its noise."""
        offset = getattr(self.components, "group_offset", None)
        return None if offset is None else self.weights * np.exp(offset[: self.n_components].T)

    @property
    def means(self) -> np.ndarray:
        """(K, d), without any text columns."""
        means = self.columns.widen(self.family.locations(self.components)[0])
        return means[:, self.columns.measured]

    @property
    def covariances(self) -> np.ndarray:
        """(K, d, d) scale matrices, which are the covariances of Gaussians."""
        return self.columns.measured_covariances(self.family.moments(self._terms)[1])

    @property
    def kinds(self) -> dict[Hashable, str]:
        """Each column's: "numeric", "categorical" or "count"."""
        return by_kinds.kinds(self.family.column_kinds, self.columns)

    @property
    def level_probabilities(self) -> dict[Hashable, dict[Hashable, np.ndarray]]:
        """`{column: {level: (K,)}}` of the categorical columns, and of numeric ones' spikes."""
        return by_kinds.level_probabilities(self.family, self.components, self.columns)

    @property
    def rates(self) -> dict[Hashable, np.ndarray]:
        """`{column: (K,)}` of the counts."""
        return by_kinds.rates(self.family, self.components, self.columns)

    @property
    def of_amounts(self) -> "Density | None":
        """That of the numeric columns alone, off their spikes; None if there are none."""
        family = self.family.of_amounts
        if family is None or family is self.family:
            return None if family is None else self
        columns = Columns.all(None, family.n_columns)
        return Density(family, self.components.of_amounts, columns, self.extras)

    @property
    def _terms(self) -> Any:
        return self.family.terms(self.components)

    def score_samples(self, x: Any, **extras: Any) -> np.ndarray:
        """(N,) log densities. Missing cells are integrated out."""
        rows = self.rows(x, **extras)
        surprise = self.columns.surprise(rows.x, *self.family.locations(self.components))
        return self.each_row(rows, bodies.log_density) - surprise

    def predict_proba(self, x: Any, **extras: Any) -> np.ndarray:
        """(N, K) probabilities of the components, with one more column for noise."""
        return self.each_row(self.rows(x, **extras), bodies.probabilities)

    def predict(self, x: Any, **extras: Any) -> np.ndarray:
        """(N,) most probable components; -1 is noise."""
        best = self.each_row(self.rows(x, **extras), bodies.most_probable)
        return best if self.noise is None else np.where(best == self.n_components, -1, best)

    def outlier_score(self, x: Any, **extras: Any) -> np.ndarray:
        """(N,) minus the log density under the clusters alone: the higher, the stranger."""
        clusters = replace(self, components=self.components._replace(log_noise=None))
        return np.log(self.components.weight.sum()) - clusters.score_samples(x, **extras)

    def impute(self, x: Any, **extras: Any) -> Any:
        """A copy of x with each missing cell at its expected value, given the rest of its row."""
        rows = self.rows(x, **extras)
        values = self._completed(rows)
        if self.family.kinds is None:
            self._make_valid(rows, values)
        values = self.columns.widen(values)
        for start, given in pieces(rows.x):
            np.copyto(values[start : start + len(given)], given, where=~np.isnan(given))
        return completed(x, self.columns, values)

    def _make_valid(self, rows: Rows, values: np.ndarray) -> None:
        """Where only the model knows the kinds: whole counts, and each gap's likeliest level."""
        known = self.family.column_kinds
        if known is not None:
            values[:, known.counts] = np.rint(values[:, known.counts])
        choices = list(by_kinds.choices(known, self.columns))
        for batch in rows.batches() if choices else ():
            for own, cells in choices:
                given = batch.x[:, own]
                if not (gaps := np.flatnonzero(np.isnan(given).any(1))).size:
                    continue
                tried = Rows(batch.x, extras=batch.extras).take(gaps.repeat(len(cells)))
                tried.x[:, own] = np.tile(cells, (len(gaps), 1))
                scores = self.each_row(tried, bodies.log_density).reshape(len(gaps), -1)
                agrees = ((given[gaps, None] == cells) | np.isnan(given[gaps, None])).all(2)
                best = np.where(agrees, scores, -np.inf).argmax(1)
                values[np.ix_(batch.start + gaps, own)] = cells[best]

    def sample(self, n: int, seed: Any = None, **extras: Any) -> np.ndarray:
        """(n, d) independent rows. The same `seed` gives the same rows; None gives new ones."""
        check_count("n", n, least=0)
        x = self.draw(n, self.given(n, extras), np.random.default_rng(seed))
        return decoded(self.columns.widen(x), self.columns.levels)

    def cdf(self, x: Any, columns: quantiles.Chosen = None, **extras: Any) -> np.ndarray:
        """(N, d) the probability that each column, taken alone, is at most the cell of x."""
        return quantiles.cdf(self, x, columns, extras)

    def quantile(self, q: Any, columns: quantiles.Chosen = None, **extras: Any) -> np.ndarray:
        """(len(q), d) the inverse of `cdf`. Any extras are those of one row."""
        return quantiles.quantile(self, q, columns, extras)

    def given(self, n: int, extras: dict[str, Any]) -> Arrays:
        """The checked extras of n rows that are yet to be drawn."""
        blank = np.broadcast_to(0.0, (n, len(self.columns)))
        table = Table(blank, self.columns.names, False, self.columns.levels)
        given = self.family.extras_for(None, self.extras.read(None, table, extras))
        rows = Rows(table.values, extras=given)
        return rows.with_columns(self.columns).extras_of(slice(None))

    def chances(self, extras: Arrays) -> np.ndarray:
        """(n, K) the weights for rows with these extras, or (1, K) for all. Any noise is last."""
        if extras and isinstance(self.family, Differentiates):
            return self.family.row_weights(self.components, extras)
        weights = self.weights[None]
        if "groups" in extras and (by_group := self.group_weights) is not None:
            weights = np.vstack([by_group, weights])[extras["groups"]]
        if self.noise is None:
            return weights
        return np.hstack([weights, np.maximum(1 - weights.sum(1, keepdims=True), 0)])

    def draw(self, n: int, extras: Arrays, rng: np.random.Generator) -> np.ndarray:
        """n rows over the fitted columns, with codes for levels."""
        return self.draw_from(chosen(self.chances(extras), n, rng), extras, rng)

    def draw_from(self, z: np.ndarray, extras: Arrays, rng: np.random.Generator) -> np.ndarray:
        """The same from the (n,) components z, where K is the noise."""
        x = np.empty((len(z), self.family.n_columns))
        is_noise = z == self.n_components
        given = {name: values[~is_noise] for name, values in extras.items()}
        x[~is_noise] = self.family.draw_given(self._terms, z[~is_noise], given, rng)
        if self.noise is not None:
            x[is_noise] = self.noise.quantile(np, rng.random(x[is_noise].shape))
        return x

    def condition(self, given: Mapping[Hashable, Any]) -> "Density":
        """The mixture over the other columns, given values of some, by name or by position."""
        row = self._partial_row(given)
        known = ~np.isnan(row[self.columns.kept])
        if known.all():
            raise ValueError(
                "The condition covers every fitted column, which leaves none to predict."
            )
        able = required(self.family, Conditions, "Conditioning")
        family, at = able.condition(self.components, row[self.columns.kept])
        chances, k = self.predict_proba(Table(row[None], None, False))[0], self.n_components
        if family.kinds is not None:
            chances[:k] *= at.weight / self.weights
            chances /= chances.sum()
        noise = None if self.noise is None else float(np.log(chances[k]))
        at = at._replace(weight=chances[:k], log_weight=np.log(chances[:k]), log_noise=noise)
        if self.group_weights is None:
            return Density(family, at, self.columns.given(row))
        # A group's odds against the pooled weights stay as they were, by Bayes' rule.
        offset = self.components.group_offset
        at = at._replace(group_offset=offset - np.log(chances @ np.exp(offset)))
        return Density(family, at, self.columns.given(row), self.extras.of_groups)

    def reweighted(self, weights: Any) -> Self:
        """With other weights for the components: K numbers, or "equal". Noise keeps its share."""
        weight = np.maximum(
            as_proportions(weights, self.n_components) * (1 - self.noise_weight), 1e-300
        )
        at = self.components._replace(weight=weight, log_weight=np.log(weight))
        if self.group_weights is not None:
            at = at._replace(group_offset=None)
        return replace(self, components=at)

    def rows(self, x: Any, **extras: Any) -> Rows:
        """New rows, checked against the fitted columns."""
        table = self.columns.read(x)
        given = self.family.extras_for(table.values, self.extras.read(x, table, extras))
        rows = Rows(table.values, extras=given)
        missing = rows.refuse_extremes(self.columns.names)
        rows = rows.with_columns(self.columns)
        by_kinds.check_counts(self.family, rows, self.columns)
        self.family.check_rows(rows, missing)
        return rows

    def each_row(self, rows: Rows, body: bodies.Body) -> np.ndarray:
        data = DataPass(rows, self.family, one_k=True)
        is_small = len(rows) * self.n_components * rows.n_columns**2 < _FEWEST_LIMITED
        with nullcontext() if is_small else one_blas_thread():
            return data.each_row(self.components, body, predictive=True)

    def alone(self, k: int) -> Self:
        """One component, whose regressions are those of the values as recorded, however narrow."""
        one = self.components.take(np.array([k]))._replace(log_noise=None)
        return replace(self, family=replace(self.family, cell=None), components=one)  # type: ignore[type-var]

    def _completed(self, rows: Rows) -> np.ndarray:
        """The fitted columns, with each component's regression weighted by its probability."""
        family, at = self.family, self.components
        if family.kinds is not None:
            parts = (self._valid(tile) for tile in by_kinds.tiles(rows, family))
            return np.concatenate(list(parts))
        if isinstance(family, Conditions) and family.cell is None:
            return self.each_row(rows, bodies.completed)
        chances = self.each_row(rows, bodies.probabilities)
        values = 0 if self.noise is None else chances[:, -1:] * self.noise.centre
        if isinstance(family, Differentiates) and "covariates" in rows.extras:
            means = family.row_means(at, rows.take(slice(None)))
            return values + np.einsum("nk,nkd->nd", chances[:, : self.n_components], means)
        if not isinstance(family, Conditions):
            return values + chances[:, : self.n_components] @ family.locations(at)[0]
        for k in range(self.n_components):
            values = values + chances[:, k, None] * self.alone(k).each_row(rows, bodies.completed)
        return np.asarray(values)

    def _valid(self, rows: Rows) -> np.ndarray:
        """`_completed` for rows of several kinds, in memory."""
        kinds, numeric, values = self.family.kinds, self.of_amounts, rows.x.copy()
        assert kinds is not None
        index = np.flatnonzero(np.isnan(values).any(1))
        if not index.size:
            return values
        rows = rows.take(index)
        chances = self.each_row(rows, bodies.probabilities)
        amounts = rows.x[:, :0]
        if numeric is not None:
            own = kinds.take_amounts(rows)
            each = (numeric.alone(k)._completed(own) for k in range(self.n_components))
            amounts = by_kinds.expected_amounts(self.family, self.components, chances, each)
        guess = likeliest(kinds, self.components.terms, rows.x, chances, amounts)
        values[index] = np.where(np.isnan(rows.x), guess, rows.x)
        return values

    def _partial_row(self, given: Mapping[Hashable, Any]) -> np.ndarray:
        if not isinstance(given, Mapping):
            raise TypeError(f"Give the condition as {{column: value}}, not {given!r}.")
        columns = self.columns
        row = np.full(len(columns), np.nan)
        for column, value in given.items():
            j = columns.index(column)
            name = column_name(columns.names, j)
            row[j] = columns.code(j, value)
            if columns.loading[columns.aside == j].any():
                raise ValueError(
                    f"The fit set aside {name} as a combination of others; give those."
                )
        return row

    def __repr__(self) -> str:
        return f"Density({self.n_components} components over {list(self.columns.labels())})"


def chosen(chances: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """(n,) components, drawn with (n, K) or (1, K) chances."""
    running = np.cumsum(chances, axis=1)
    uniform = rng.random(n)
    if len(chances) == 1:
        return np.searchsorted(running[0] / running[0, -1], uniform, side="right")
    return (running / running[:, -1:] <= uniform[:, None]).sum(1)
