"""The result of a fit."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import count, islice
from os import PathLike
from typing import Any, Self

import numpy as np

from ppmix import _k_posterior, _storage, report
from ppmix._clusters import Clusters, find_clusters, is_quick
from ppmix._fitted import proportions
from ppmix._fitted.declaration import Declaration
from ppmix._fitted.density import Density
from ppmix._fitted.imputing import imputations
from ppmix._fitted.quantiles import Chosen
from ppmix._fitted.record import Fitted
from ppmix._posterior import export
from ppmix._posterior.diagnosis import Diagnosis, diagnose
from ppmix._posterior.drawn_intervals import central_intervals
from ppmix._posterior.intervals import Intervals
from ppmix._posterior.plausible import plausible
from ppmix._posterior.settling import Settled
from ppmix._reading.tracing import ModelFn
from ppmix._sweep import bodies
from ppmix._util.arguments import as_proportions, check_count, check_level, check_numbers
from ppmix._util.isolation import one_blas_thread
from ppmix.data.rows import Rows
from ppmix.data.summary import Summary
from ppmix.families.abilities import Differentiates
from ppmix.families.records import owners


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Fitted):
    """A fitted mixture. Arrays are read-only NumPy float64, in the data's units.

    A method that takes rows also takes their `covariates=`, `errors=` and `groups=`.

    Attributes:
        weights: (K,), summing to 1 with `noise_weight`.
        means: (K, d). Labelled classes come first, then clusters by their means.
        covariances: (K, d, d), the inverse of the expected precision. For Student-t components
            these are scale matrices; the covariance is df / (df - 2) times as large. They are
            built when first asked for; `variances` has their (K, d) diagonals.
        df: (K,) for Student-t components, otherwise None.
        counts: (K,) the rows that each component holds.
        classes: with labels, the name of each column of `predict_proba`.
        elbo: the complete bound in nats; None where the objective has none.
        log_evidence: `elbo` + ln K! - (1/2) ln N for each learned hyper-parameter; None under an
            improper prior.
        history: the objective after each sweep at the final K.
        path: the best score found at each K that was tried.
        k_limits: the fewest and the most components that the fit was allowed; None for no ceiling.
        notes: what you should know about this fit.
        density: the posterior predictive distribution.
    """

    @classmethod
    def build(
        cls,
        declaration: Declaration,
        settled: Settled,
        classes: list[Hashable],
        data: Summary,
        **facts: Any,
    ) -> Self:
        """A fit with the parameters of the settled estimate."""
        estimate, posterior = settled
        at, columns = estimate.components(), declaration.columns
        family = estimate.guide.observation
        means = family.locations(at)[0]
        has_means = has_covariances = True
        if isinstance(family, Differentiates):
            has_means, has_covariances = family.has_moments(at)
        is_declared = posterior.guide is declaration.guide
        n_named = len(classes) + np.count_nonzero(
            owners(at.owner, len(at.weight), len(classes)) < 0
        )
        noise = [None] * (at.log_noise is not None)
        return cls(
            weights=at.weight.copy(),
            means=columns.widen(means)[:, columns.measured] if has_means else None,
            compact_covariances=family.covariances(family.terms(at)) if has_covariances else None,
            df=family.degrees_of_freedom(at),
            classes=(*classes, *_new_names(classes, int(n_named)), *noise) if classes else None,
            counts=estimate.counts,
            density=Density.predictive(
                family, at, columns, estimate.cell, data.extras, estimate.guide.groups
            ),
            data=data,
            posterior_factors=None if is_declared else posterior.guide.factors,
            posterior_counts=None if is_declared else posterior.counts,
            observed=posterior.observed,
            dither=posterior.steps,
            declaration=declaration,
            **facts,
        )

    def predict(self, x: Any, weights: Any = None, **extras: Any) -> np.ndarray:
        """(N,) most probable components, or classes. Noise is -1, or None beside classes.

        `weights` replaces the fitted proportions: one for each component or class, or "equal".
        """
        if self.classes is None:
            return self._reweighted(weights).predict(x, **extras)
        if self.declaration.guide.owner is None:
            best = self._reweighted(weights).predict(x, **extras)
        else:
            best = self.predict_proba(x, weights, **extras).argmax(1)
        plain = len(set(map(type, self.classes))) == 1 and np.isscalar(self.classes[0])
        return (np.array(self.classes) if plain else np.fromiter(self.classes, object))[best]

    def predict_proba(self, x: Any, weights: Any = None, **extras: Any) -> np.ndarray:
        """(N, K) probabilities of the components, or of `classes`. Any noise has a last column."""
        return self._by_class(self._reweighted(weights).predict_proba(x, **extras))

    def _by_class(self, chances: np.ndarray) -> np.ndarray:
        """(N, K) probabilities of components, added up within any classes."""
        index = self.component_classes
        if index is None or self.declaration.guide.owner is None:
            return chances
        k = self.n_components
        by_class = chances[:, :k] @ (index[:, None] == np.arange(index.max() + 1))
        return np.hstack([by_class, chances[:, k:]])

    def clusters(self, n_clusters: int | None = None) -> Clusters:
        """The components joined into clusters of any shape: as many as it finds, unless given."""
        class_of = owners(
            self.declaration.guide.owner, self.n_components, len(self.census.labelled)
        )
        with one_blas_thread():
            return find_clusters(self.density, self.counts, class_of, self.classes, n_clusters)

    def score_samples(self, x: Any, **extras: Any) -> np.ndarray:
        """(N,) log posterior predictive densities, over the columns that were not set aside."""
        return self.density.score_samples(x, **extras)

    def outlier_score(self, x: Any, **extras: Any) -> np.ndarray:
        """(N,) minus the log density under the clusters alone: the higher, the stranger."""
        return self.density.outlier_score(x, **extras)

    def sample(self, n: int, seed: Any = None, **extras: Any) -> np.ndarray:
        """(n, d) independent new rows. The same `seed` gives the same rows."""
        return self.density.sample(n, seed, **extras)

    def cdf(self, x: Any, columns: Chosen = None, **extras: Any) -> np.ndarray:
        """(N, d) the predictive probability that each column, alone, is at most the cell of x."""
        return self.density.cdf(x, columns, **extras)

    def quantile(self, q: Any, columns: Chosen = None, **extras: Any) -> np.ndarray:
        """(len(q), d) the inverse of `cdf`. Any extras are those of one row."""
        return self.density.quantile(q, columns, **extras)

    def impute(self, x: Any, draws: int | None = None, seed: Any = None, **extras: Any) -> Any:
        """A copy of x with each missing cell at its expected value, given the rest of its row.

        `draws=m` gives m copies whose gaps are drawn from the predictive, for multiple imputation:
        a list of frames, or one (m, N, d) array.
        """
        if draws is None:
            return self.density.impute(x, **extras)
        check_count("draws", draws)
        rng = np.random.default_rng(seed)
        with one_blas_thread():
            return imputations(self.density, plausible(self, draws, rng), x, extras, rng)

    def condition(self, given: Mapping[Hashable, float]) -> Density:
        """The mixture over the other columns, given `{column: value}` by name or position."""
        return self.density.condition(given)

    def proportions(
        self, x: Any, concentration: float = 1.0, *, level: float | None = None, **extras: Any
    ) -> np.ndarray:
        """(K,) the weights of the components, or classes, in a new batch, under a fresh Dirichlet.

        With a `level` such as 0.9, their (K, 2) central intervals instead.
        """
        check_numbers("concentration", concentration, low=0)
        if level is not None:
            check_level(level)
        rows = self.density.rows(x, **extras)
        with one_blas_thread():
            likelihood = self._likelihood(rows)
            k = likelihood.shape[1] - (self.density.noise is not None)
            weights = proportions.estimate(likelihood, concentration)
            if level is None:
                return weights[:k]
            # The components are uncertain too, and the estimate moves with them.
            others = plausible(self, proportions.N_PLAUSIBLE, np.random.default_rng(0))
            moved = (
                likelihood
                if other is self.density
                else replace(self, density=other)._likelihood(rows)
                for other in others
            )
            variance = np.var([proportions.estimate(each, concentration) for each in moved], axis=0)
            variance += proportions.variance(likelihood, concentration, weights)
            return proportions.intervals(weights, variance, level)[:k]

    def _likelihood(self, rows: Rows) -> np.ndarray:
        """(N, K) of the components or classes, up to a factor for each row. Any noise is last."""
        likelihood = self._by_class(self._reweighted("equal").each_row(rows, bodies.probabilities))
        k = likelihood.shape[1] - (self.density.noise is not None)
        likelihood[:, k:] *= (1 - self.noise_weight) / k / max(self.noise_weight, 1e-300)
        return likelihood

    def k_posterior(
        self,
        prior: _k_posterior.KPrior = None,
        *,
        x: Any = None,
        method: str = "auto",
        tol: float = _k_posterior.TOL,
        seed: Any = 0,
        progress: bool | None = None,
        covariates: Any = None,
        errors: Any = None,
        groups: Any = None,
    ) -> _k_posterior.KPosterior:
        """p(K | x) as `{K: probability}`, with a `.standard_error`, a `.method` and a `.note`.

        Args:
            prior: each K's weight, as a function or a dict. By default uniform.
            x, covariates, errors, groups: those that were fitted. Only a loaded fit needs them.
            method: "auto" samples on up to 1,000 rows, where the model allows. "sampling" refuses
                to do otherwise, and "bound" takes the scores in `path`, at once.
            tol: sampling stops at this standard error, in total variation.
            progress: None shows it for a slow run, on a terminal or in a notebook.
        """
        extras = {"covariates": covariates, "errors": errors, "groups": groups}
        return _k_posterior.k_posterior(self, prior, x, extras, method, tol, seed, progress)

    def summary(
        self, level: float = 0.9, *, n_clusters: int | None = None, full: bool = False
    ) -> str:
        """The fit as a table, with `clusters(n_clusters)`, `intervals(level)` and its notes.

        One that would not fit on a screen has a line for each component, unless it is `full`.
        """
        is_shown = n_clusters is not None or is_quick(self)
        with one_blas_thread():
            return report.summary(
                self, self.clusters(n_clusters) if is_shown else None, level, full
            )

    def intervals(self, level: float = 0.9) -> Intervals:
        """Central intervals, corrected for overlap, missing cells and a learned scatter."""
        with one_blas_thread():
            return central_intervals(self, level)

    def to_arviz(
        self,
        x: Any,
        draws: int = 1000,
        posterior: str = "corrected",
        *,
        chains: int = 4,
        log_likelihood: bool | None = None,
        prior: bool = False,
        prior_predictive: bool = False,
        posterior_predictive: bool = False,
        seed: Any = 0,
        **extras: Any,
    ) -> Any:
        """Posterior draws, in the form that the installed ArviZ takes.

        Args:
            x: the fitted rows.
            draws: for each chain. Only NUTS has several `chains`.
            posterior: "corrected" checks "linear_response" (for conjugate Gaussians) or "laplace"
                by k-hat, and resamples those draws or goes on to "nuts" where it must.
                "mean_field" is the raw guide.
            log_likelihood: whether to add it for each row. None does, up to 160 MB.
            prior, prior_predictive, posterior_predictive: whether to add these groups.
        """
        asked = export.Asked(log_likelihood, prior, prior_predictive, posterior_predictive)
        with one_blas_thread():
            return export.to_arviz(self, x, draws, posterior, chains, asked, seed, extras)

    def diagnose(
        self,
        x: Any,
        draws: int | None = None,
        posterior: str = "corrected",
        *,
        seed: Any = 0,
        **extras: Any,
    ) -> Diagnosis:
        """Check the draws of `to_arviz` against the model, on the fitted rows x."""
        with one_blas_thread():
            return diagnose(self, x, posterior, draws, seed, extras)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file for `ppmix.load`. It holds no code and none of the rows."""
        with one_blas_thread():
            _storage.save(self, path)

    def _reweighted(self, weights: Any) -> Density:
        """A class's weight is shared among its components as it was in the fit."""
        if weights is None:
            return self.density
        index = self.component_classes
        if index is None:
            return self.density.reweighted(weights)
        within = self.weights / np.bincount(index, self.weights)[index]
        return self.density.reweighted(as_proportions(weights, index.max() + 1)[index] * within)

    def __repr__(self) -> str:
        clusters = self.clusters() if is_quick(self) else None
        return f"Fit({report.headline(self, clusters)})"


def load(
    path: str | PathLike[str],
    model: ModelFn | None = None,
    *,
    x: Any = None,
    covariates: Any = None,
    errors: Any = None,
    groups: Any = None,
    labels: Any = None,
    sample_weight: Any = None,
    weighting: str | None = None,
) -> Fit:
    """Open a file that `Fit.save` wrote. No code in it is run, for it holds none.

    The path alone gives a fit that predicts, samples, summarises and compares. `fit.model`,
    `to_arviz` and `diagnose` also need what the file leaves out. Each is checked against the fit.

    Args:
        model: the NumPyro function, if the model was your own.
        x: the fitted rows, if that model's prior takes more from them than their number, mean and
            covariance.
        covariates, errors, groups: those of the fitted rows, in the same case.
        labels, sample_weight: those that were fitted, if any.
        weighting: never needed, since the file says how the weights were taken.
    """
    extras = {"covariates": covariates, "errors": errors, "groups": groups}
    return _storage.load(Fit, path, model, x, labels, sample_weight, weighting, extras)


def _new_names(classes: list[Any], k: int) -> list[Hashable]:
    """Names for the clusters that no label covers: further integers, or "new 1", "new 2", ..."""
    names: Any = (f"new {n}" for n in count(1))
    if classes and all(type(name) is int for name in classes):
        names = count(max(*classes, -1) + 1)
    return list(islice((name for name in names if name not in classes), k - len(classes)))
