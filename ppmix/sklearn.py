"""Estimators for scikit-learn's pipelines and searches. Each keeps its `Fit` as `fit_`."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from ppmix import fitting
from ppmix.data.table import as_weights, is_missing
from ppmix.models.named import named_model
from ppmix.objectives import Objective


@dataclass(eq=False, repr=False, kw_only=True)
class _Mixture(BaseEstimator):
    model: str | Callable[..., Any] = "dnw"
    covariance_type: str = "full"
    noise: bool = False
    objective: str | Objective = "vb"
    max_iter: int = 2000
    tol: float = 1e-3
    random_state: Any = 0

    def score_samples(self, X: Any) -> np.ndarray:
        """(N,) log posterior predictive densities."""
        rows = self._rows(X)
        return self.fit_.score_samples(rows)

    def _rows(self, X: Any, reset: bool = False) -> np.ndarray:
        if not reset:
            check_is_fitted(self)
        return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")

    def _fit(self, rows: np.ndarray, **options: Any) -> Self:
        names = getattr(self, "feature_names_in_", None)
        x = rows if names is None else dict(zip(names, rows.T))
        options |= {"max_iter": self.max_iter, "tol": self.tol, "seed": self._seed()}
        fit = self.fit_ = fitting.fit(x, self._model(), self.objective, **options)
        self.weights_, self.means_, self.covariances_ = fit.weights, fit.means, fit.covariances
        self.n_components_, self.n_iter_ = fit.n_components, fit.n_iter
        self.converged_, self.lower_bound_ = fit.converged, fit.elbo
        return self

    def _model(self) -> Callable[..., Any]:
        if self.model is None or isinstance(self.model, str):
            return named_model(self.model or "dnw", self.covariance_type, self.noise)
        if self.covariance_type != "full" or self.noise:
            raise ValueError(
                "covariance_type and noise apply to a model given by name. Set them in the model "
                "itself, as in ppmix.models.dnw(covariance='diag', noise=True)."
            )
        return self.model

    def _seed(self) -> Any:
        if isinstance(self.random_state, Integral | np.random.Generator):
            return self.random_state
        return check_random_state(self.random_state).randint(2**31 - 1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


@dataclass(eq=False, repr=False)
class MixtureModel(DensityMixin, _Mixture):
    """`ppmix.fit` with the methods of `GaussianMixture`. NaN marks a missing cell.

    Args:
        n_components: fixes K. None finds it.
        max_components: a ceiling on K.
        model: the name of one of `ppmix.models`, or any model that `ppmix.fit` takes.
        covariance_type: "full", "diag", "spherical" or "tied", for a model given by name.
        noise: adds a uniform component to a model given by name. Its rows are predicted as -1.
        objective, max_iter, tol: as for `ppmix.fit`.
        random_state: the seed of the starts and of `sample`.

    Attributes:
        fit_: the `Fit`, with everything that this class leaves out.
        n_components_, weights_, means_, converged_, n_iter_: those of `fit_`.
        covariances_: (K, d, d) for every `covariance_type`.
        lower_bound_: the complete ELBO of all rows, or None.
    """

    n_components: int | None = None
    max_components: int | None = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the rows. `y` is ignored, and a weight counts as repeats of its row."""
        bounds = {"n_components": self.n_components, "max_components": self.max_components}
        return self._fit(self._rows(X, reset=True), sample_weight=sample_weight, **bounds)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """(N,) most probable components."""
        rows = self._rows(X)
        return self.fit_.predict(rows)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(N, K) probabilities of the components, with a last column for any noise."""
        rows = self._rows(X)
        return self.fit_.predict_proba(rows)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """New rows, and the component of each."""
        check_is_fitted(self)
        rng = np.random.default_rng(self._seed())
        x = self.fit_.sample(n_samples, rng)
        # A component drawn given its row has the same joint law as one drawn before it.
        z = rng.multinomial(1, self.fit_.predict_proba(x)).argmax(1)
        return x, np.where(z < self.n_components_, z, -1)


@dataclass(eq=False, repr=False, kw_only=True)
class MixtureClassifier(ClassifierMixin, _Mixture):
    """One component for each class: Bayesian discriminant analysis, which unlabelled rows inform.

    It takes the arguments of `MixtureModel` except those for K, and has its attributes.

    Args:
        unlabelled: the value of `y` that marks a row without a class, such as -1 or NaN. None
            always does.
    """

    unlabelled: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._rows(X, reset=True)
        if y is None:
            raise ValueError("MixtureClassifier requires y to be passed, but the target y is None.")
        known, given = self._labelled(y, len(rows))
        if not known.any():
            raise ValueError("No row of y has a class. To cluster, use MixtureModel.")
        check_classification_targets(given)
        self.classes_ = np.unique(given)
        labels, k = np.full(len(rows), None), len(self.classes_)
        labels[known] = given
        return self._fit(rows, labels=labels, sample_weight=sample_weight, n_components=k)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(N, classes) probabilities, given that a row is not noise."""
        rows = self._rows(X)
        chances = self.fit_.predict_proba(rows)[:, : len(self.classes_)] + 1e-300
        return chances / chances.sum(1, keepdims=True)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """(N,) most probable classes."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on the rows that have a class."""
        predicted = self.predict(X)
        known, given = self._labelled(y, len(predicted))
        if not known.any():
            raise ValueError("No row of y has a class to score against.")
        weight = as_weights(sample_weight, len(known))
        weight = None if weight is None else weight[known]
        return float(accuracy_score(given, predicted[known], sample_weight=weight))

    def _labelled(self, y: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Which rows have a class, and their classes."""
        is_list = isinstance(y, list | tuple)  # where one name would turn a marker into text
        y = column_or_1d(np.array(y, object) if is_list else y, warn=True)
        if len(y) != n_rows:
            raise ValueError(f"y has {len(y)} rows, but X has {n_rows}.")
        known = ~np.fromiter(map(is_missing, y), bool) if y.dtype == object else y == y
        marker = self.unlabelled
        if marker is None or not is_missing(marker):
            for row in (row for row in np.flatnonzero(~known) if y[row] is not None):
                raise ValueError(
                    f"y contains NaN, in row {row}. If such rows have no class, pass "
                    "unlabelled=np.nan."
                )
        if not is_missing(marker):
            known[known] = y[known] != marker
        is_mixed = y.dtype == object and (is_list or not known.all())
        return known, np.array(y[known].tolist()) if is_mixed else y[known]
