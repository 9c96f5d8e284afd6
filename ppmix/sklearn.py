"""Estimators for scikit-learn's pipelines and searches. Each keeps its `Fit` as `fit_`."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from numbers import Integral, Number
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from ppmix import fitting
from ppmix._clusters import Clusters
from ppmix._reading.tracing import ModelFn
from ppmix._util.arguments import check_count, is_option
from ppmix.data.cells import has_masks, is_missing
from ppmix.data.frames import as_frame, check_index, index_of, is_series
from ppmix.data.labels import Unstated, as_classes
from ppmix.data.table import as_labels, as_numeric_table, as_weights, one_per_row
from ppmix.models.named import named_model
from ppmix.objectives import Objective
from ppmix.result import Fit


@dataclass(eq=False, repr=False, kw_only=True)
class _Mixture(BaseEstimator):
    model: str | ModelFn = "dnw"
    covariance_type: str = "full"
    noise: bool = False
    objective: str | Objective = "vb"
    weighting: str | None = None
    max_iter: int = 2000
    tol: float | None = None
    random_state: Any = 0

    def score_samples(self, X: Any) -> np.ndarray:
        """(N,) log posterior predictive densities."""
        rows = self._rows(X)
        return self.fit_.score_samples(rows)

    def _rows(self, X: Any, reset: bool = False) -> Any:
        """A checked array, or a frame as it is."""
        if not reset:
            check_is_fitted(self)
        # scikit-learn's conversion would turn dates into numbers, and drop masks.
        if as_frame(X) is not None and not is_series(X):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        if has_masks(X) and np.ndim(X) == 2:
            X = as_numeric_table(X).values
        return validate_data(self, X, reset=reset, ensure_all_finite="allow-nan")

    def _fit(self, rows: Any, sample_weight: Any, **options: Any) -> Self:
        _check_order(rows, sample_weight=sample_weight)
        fit = self.fit_ = fitting.fit(
            rows,
            self._model(),
            self.objective,
            sample_weight=as_weights(sample_weight, len(rows)),
            weighting=self.weighting,
            max_iter=self.max_iter,
            tol=self.tol,
            seed=self._seed(),
            **options,
        )
        self.weights_ = fit.weights
        self.means_ = fit.means
        self.n_components_ = fit.n_components
        self.n_iter_ = fit.n_iter
        self.converged_ = fit.converged
        self.lower_bound_ = fit.elbo
        return self

    @property
    def covariances_(self) -> np.ndarray | None:
        check_is_fitted(self)
        return self.fit_.covariances

    def _model(self) -> ModelFn:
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
        clusters: what `predict`, `predict_proba` and `sample` speak of. None is the components,
            "auto" the clusters that `Fit.clusters` joins them into, and a number so many clusters.
        model: the name of one of `ppmix.models`, or any model that `ppmix.fit` takes.
        covariance_type: "full", "diag", "spherical", "tied", "factor" or "tied_factor".
        noise: adds a uniform component to a model given by name. Its rows are predicted as -1.
        objective, weighting, max_iter, tol: as for `ppmix.fit`.
        random_state: the seed of the starts and of `sample`.

    Attributes:
        fit_: the `Fit`, with everything that this class leaves out.
        clusters_: the `fit_.clusters()` that predict, or None where the components do.
        n_components_, weights_, means_, converged_, n_iter_: those of `fit_`.
        covariances_: (K, d, d) for every `covariance_type`.
        lower_bound_: the complete ELBO of all rows, or None.

    Example:
        >>> MixtureModel(n_components=3).fit(ppmix.datasets.galaxies().reshape(-1, 1)).means_.shape
        (3, 1)
    """

    n_components: int | None = None
    max_components: int | None = None
    clusters: int | Literal["auto"] | None = None

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the rows. `y` is ignored, and weights mean what they do in `ppmix.fit`."""
        n_clusters = self._n_clusters()
        rows = self._rows(X, reset=True)
        self._fit(
            rows, sample_weight, n_components=self.n_components, max_components=self.max_components
        )
        self.clusters_ = None if self.clusters is None else self.fit_.clusters(n_clusters)
        return self

    def _n_clusters(self) -> int | None:
        if self.clusters is None or is_option(self.clusters, "auto"):
            return None
        if isinstance(self.clusters, str):
            raise ValueError(f"clusters must be None, 'auto' or a number, not {self.clusters!r}.")
        check_count("clusters", self.clusters)
        return self.clusters

    @property
    def _predictor(self) -> Fit | Clusters:
        return self.clusters_ or self.fit_

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """(N,) most probable components, or clusters."""
        rows = self._rows(X)
        return self._predictor.predict(rows)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of the K components or the C clusters, with a last column for any noise."""
        rows = self._rows(X)
        return self._predictor.predict_proba(rows)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        _check_order(X, sample_weight=sample_weight)
        scores = self.score_samples(X)
        return float(np.average(scores, weights=as_weights(sample_weight, len(scores))))

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """New rows, and the component or the cluster of each."""
        check_is_fitted(self)
        rng = np.random.default_rng(self._seed())
        x = self.fit_.sample(n_samples, rng)
        # A component drawn given its row has the same joint law as one drawn before it.
        chances = self._predictor.predict_proba(x)
        z = rng.multinomial(1, chances).argmax(1)
        if self.fit_.density.noise is not None:
            z[z == chances.shape[1] - 1] = -1
        return x, z


@dataclass(eq=False, repr=False, kw_only=True)
class MixtureClassifier(ClassifierMixin, _Mixture):
    """One component for each class: Bayesian discriminant analysis, which unlabelled rows inform.

    It takes the arguments of `MixtureModel` except those for K, and has its attributes.

    Args:
        unlabelled: the value of `y` that marks a row without a class, such as -1 or NaN. None
            always does. Left out, -1 beside 0 is refused; with `unlabelled=None` it is a class.

    Example:
        >>> x = [[0.1], [0.4], [0.2], [5.0], [5.3], [5.1]]
        >>> MixtureClassifier().fit(x, list("aaabbb")).predict([[4.8]]).tolist()
        ['b']
    """

    unlabelled: Hashable = Unstated

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._rows(X, reset=True)
        if y is None:
            raise ValueError("MixtureClassifier requires y to be passed, but the target y is None.")
        _check_order(X, y=y)
        known, given = self._labelled(y, len(rows))
        if not known.any():
            raise ValueError("No row of y has a class. To cluster, use MixtureModel.")
        if isinstance(given[0], Number):  # which may be a regression's target
            check_classification_targets(given)
        # Fitted by number, the components come in the order of classes_, whatever their type.
        self.classes_, numbers = np.unique(given, return_inverse=True)
        labels = np.full(len(rows), np.nan)
        labels[known] = numbers
        k = len(self.classes_)
        self._fit(rows, sample_weight, labels=labels, n_components=k)
        names, _ = as_labels(self.classes_, k)
        noise = (self.fit_.classes or ())[k:]
        self.fit_ = replace(self.fit_, classes=(*names, *noise))
        return self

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
        _check_order(X, y=y, sample_weight=sample_weight)
        known, given = self._labelled(y, len(predicted))
        if not known.any():
            raise ValueError("No row of y has a class to score against.")
        if isinstance(given[0], str) != isinstance(self.classes_[0], str):
            raise ValueError(f"y holds {given[0]!r}, but the classes are {self.classes_}.")
        weight = as_weights(sample_weight, len(known))
        weight = None if weight is None else weight[known]
        return float(np.average(given == predicted[known], weights=weight))

    def _labelled(self, y: Any, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Which rows have a class, and their classes."""
        is_list = isinstance(y, list | tuple)  # where one name would turn a marker into text
        y = column_or_1d(np.array(y, object) if is_list else _with_gaps(y), warn=True)
        if len(y) != n_rows:
            raise ValueError(f"y has {len(y)} rows, but X has {n_rows}.")
        if self.unlabelled is None or not is_missing(self.unlabelled):
            _refuse_nan(y)
        _, codes = as_classes(y, n_rows, self.unlabelled, "y")
        known = codes >= 0
        given = y[known]
        was_mixed = y.dtype == object and (is_list or not known.all())
        if was_mixed and all(map(np.isscalar, given)):
            given = np.array(given.tolist())
        return known, given


def _with_gaps(y: Any) -> Any:
    """y with its masks and Arrow's nulls, which scikit-learn's conversion would fill."""
    is_nullable = is_series(y) and index_of(y) is None
    if is_nullable or (np.ma.isMaskedArray(y) and y.ndim == 1):
        return one_per_row(y, len(y), "y")
    return y


def _refuse_nan(y: np.ndarray) -> None:
    is_nan = [cell is not None and is_missing(cell) for cell in y] if y.dtype == object else y != y
    if np.any(is_nan):
        raise ValueError(
            f"y contains NaN, in row {np.argmax(is_nan)}. If such rows have no class, pass "
            "unlabelled=np.nan."
        )


def _check_order(X: Any, **per_row: Any) -> None:
    """scikit-learn matches rows by position, so refuse only indexes that contradict that."""
    if index_of(X) is not None:
        check_index({"X": X} | per_row, may_be_renumbered=True)
