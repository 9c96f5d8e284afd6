"""A fitted model as a plain record. `ppmix.Fit` adds what can be done with it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ppmix._fitted import by_kinds
from ppmix._fitted.declaration import Declaration
from ppmix._fitted.density import Density
from ppmix._fitted.marginals import Marginals
from ppmix._fitted.recorded import Recorded
from ppmix._util.frozen import ReadOnly
from ppmix.data.census import Census
from ppmix.data.profile import Profile
from ppmix.data.summary import Summary
from ppmix.families import Family
from ppmix.families.covariances import Covariances
from ppmix.families.records import OwnComponents, owners
from ppmix.guides import Factor
from ppmix.models import Model


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fitted(ReadOnly):
    """`ppmix.Fit` describes the fields."""

    weights: np.ndarray
    means: np.ndarray | None
    compact_covariances: Covariances | None  # over the fitted columns
    df: np.ndarray | None
    counts: np.ndarray
    classes: tuple[Hashable, ...] | None
    objective: str
    elbo: float | None
    log_evidence: float | None
    history: np.ndarray
    path: dict[int, float]
    converged: bool
    stop_reason: str
    notes: tuple[str, ...]
    density: Density
    declaration: Declaration
    data: Summary
    census: Census
    # The parts of `posterior`. Without factors and counts of its own, it has the declaration's.
    posterior_factors: tuple[Factor, ...] | None = None
    posterior_counts: np.ndarray | None = None
    observed: np.ndarray | None = None
    dither: np.ndarray | None = None
    profile: Profile | None = None  # of the covariates and errors, for the intervals
    marginals: Marginals | None = None  # in a loaded fit whose intervals came from draws
    k_limits: tuple[int, int | None] | None = None  # None in a file that does not say

    @cached_property
    def covariances(self) -> np.ndarray | None:
        if self.compact_covariances is None:
            return None
        matrices = self.density.columns.measured_covariances(self.compact_covariances.dense())
        matrices.flags.writeable = False
        return matrices

    @property
    def variances(self) -> np.ndarray | None:
        """(K, d) the diagonals of `covariances`, which it does not build."""
        if self.compact_covariances is None:
            return None
        columns = self.density.columns
        return self.compact_covariances.variances(columns)[:, columns.measured]

    @property
    def kinds(self) -> dict[Hashable, str]:
        """Each column's: "numeric", "categorical" or "count"."""
        # Under autodiff, the family knows nothing of the kinds that a built-in model declares.
        return by_kinds.kinds(self.data.kinds, self.density.columns)

    @property
    def level_probabilities(self) -> dict[Hashable, dict[Hashable, np.ndarray]]:
        """`{column: {level: (K,)}}` of the categorical columns, and of numeric ones' spikes."""
        return by_kinds.level_probabilities(*self._by_kinds, self.density.columns)

    @property
    def rates(self) -> dict[Hashable, np.ndarray]:
        """`{column: (K,)}` of the counts."""
        return by_kinds.rates(*self._by_kinds, self.density.columns)

    @property
    def _is_log_linear(self) -> bool:
        """Whether its counts and categories are regressed on covariates."""
        return self.data.kinds is not None and self.data.basis is not None

    @property
    def _by_kinds(self) -> tuple[Family, OwnComponents]:
        if self.data.kinds is None or not self._is_log_linear:
            return self.density.family, self.density.components
        return by_kinds.at_centre(self.data.kinds, self.parameters["log_means"])

    @property
    def n_components(self) -> int:
        return len(self.weights)

    @property
    def component_classes(self) -> np.ndarray | None:
        """(K,) with labels, each component's class or new cluster, as an index into `classes`."""
        if self.classes is None:
            return None
        n_classes = len(self.census.labelled)
        owner = owners(self.declaration.guide.owner, self.n_components, n_classes)
        return np.where(owner < 0, n_classes + np.cumsum(owner < 0) - 1, owner)

    @property
    def component_names(self) -> list[Hashable]:
        """Numbers, or with labels the classes; "a (2)" is the second component of class "a"."""
        if self.classes is None or (index := self.component_classes) is None:
            return list(range(self.n_components))
        ranks = np.tril(index == index[:, None]).sum(1)
        names = (self.classes[j] for j in index)
        return [name if rank == 1 else f"{name} ({rank})" for name, rank in zip(names, ranks)]

    @property
    def n_iter(self) -> int:
        """The number of sweeps at the final K."""
        return len(self.history)

    @property
    def elbo_error(self) -> float | None:
        """The standard error of `elbo` and `log_evidence`; 0.0 where they are exact."""
        errors = [factor.error for factor in self.declaration.guide.factors]
        return None if self.elbo is None else float(np.linalg.norm(errors))

    @property
    def n_rows(self) -> int:
        return self.declaration.n_rows

    @property
    def noise_weight(self) -> float:
        return self.density.noise_weight

    @property
    def group_weights(self) -> dict[Hashable, np.ndarray] | None:
        """With `groups=`, each group's (K,) weights. `weights` is their mean over the rows."""
        weights = self.density.group_weights
        is_built_in = isinstance(self.declaration.function, Model)
        if weights is None and is_built_in and self.density.extras.groups:
            # On the autodiff route they are a site like any other.
            weights = self.parameters["group_weights"][:, : self.n_components]
        return None if weights is None else dict(zip(self.density.extras.groups, weights))

    @property
    def columns(self) -> tuple[Hashable, ...] | None:
        """The names of the columns, if x had any."""
        return self.density.columns.names

    @property
    def resolution(self) -> np.ndarray | None:
        """(d,) steps to which the columns were taken to be rounded; 0 where they were not."""
        steps, columns = self.declaration.guide.observation.resolution, self.density.columns
        if steps is None:
            return None
        if isinstance(self.declaration.function, Model):
            steps = steps / np.sqrt(self.data.dithered)
        if (kinds := self.data.kinds) is not None:
            steps = kinds.in_cells(steps, self.data.centre)
        return np.bincount(columns.kept, steps, len(columns))

    @property
    def posterior(self) -> Recorded:
        """What intervals and draws start from: the variational posterior near this fit."""
        guide = self.declaration.guide
        if self.posterior_factors is not None:
            family = guide.observation.with_resolution(self.dither)
            guide = replace(guide, factors=self.posterior_factors, observation=family)
        counts = self.counts if self.posterior_counts is None else self.posterior_counts
        return Recorded(guide, counts, self.observed, self.dither)

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """The posterior mean of each latent site of the model, or its point estimate."""
        means = self.declaration.guide.means()
        return {name: np.array(value, dtype=float) for name, value in means.items()}

    @property
    def hyper_parameters(self) -> dict[str, np.ndarray]:
        """The learned value of each `numpyro.param` site of the model."""
        return self.declaration.guide.params()

    @property
    def routes(self) -> dict[str, str]:
        """How the weights, the components and any tails were fitted."""
        return {role: f.route for f in self.declaration.guide.factors for role in f.roles}

    @property
    def model_name(self) -> str:
        function = self.declaration.function
        return getattr(function, "__name__", None) or repr(function)

    @property
    def model(self) -> Callable[..., None]:
        """The NumPyro model `model(x, explicit=False)`, with K and its hyper-parameters frozen."""
        return self.declaration.model

    @property
    def guide(self) -> Callable[..., None]:
        """The NumPyro guide `guide(x, explicit=False)`."""
        return self.declaration.guide_fn
