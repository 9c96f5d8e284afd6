"""Dirichlet-Normal-Wishart mixtures of Gaussians and of Student-t's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ppmix._util.arguments import check_choice, check_count, check_numbers, is_option
from ppmix.data.describing import Rules
from ppmix.data.kinds import KINDS
from ppmix.data.summary import Summary
from ppmix.distributions import Beta, LowRankMixture, Mixture, MultivariateNormal, Wishart
from ppmix.families.elliptical.structure import FULL, STRUCTURES, Structure
from ppmix.families.low_rank.records import FACTOR_STRUCTURES, TIED_FACTORS
from ppmix.families.records import Array
from ppmix.models.base import Model, per_column, per_weight
from ppmix.models.low_rank import most_rank, sample_analysers

# A learned prior counts the rows twice, so it may weigh no more than this many for each column.
_MOST_PRIOR_ROWS = 30
# Beyond this df, rounding error outweighs the difference from a Gaussian.
_GAUSSIAN_DF = 1e9
_TAIL_RATE = 0.03
_LEAST_NARROWING = 1e-12  # rows closer than a millionth of a typical sd are taken to coincide
_MOST_FLOORS = 1e6
_ROOM_FOR_MEANS = 20.0  # across K, the least volume of a mean's prior, in those of its component
_OF_LIKENESS = ("level_rows", "rate_shape", "group_concentration")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DNW(Model):
    """The model that `dnw` returns."""

    concentration: Any = None
    mean: Any = None
    mean_precision: Any = None
    dof: Any = None
    scatter: Any = None
    learn: bool | str = True
    covariance: str = "full"
    weights: str = "dirichlet"
    rank: int | None = None
    kinds: Any = None

    def prior(self, summary: Summary, k: int) -> Mixture | LowRankMixture:
        weights = self._sample_weights(self._n_weights(k))
        if self._has_factors:
            d = len(summary.centre)
            # As vague as any other structure's prior on a mean, so that their evidences compare.
            vague = _most_mean_precision(summary.total, d) / 2
            rank, is_tied = most_rank(self.rank, d), self.covariance == TIED_FACTORS
            analysers = sample_analysers(summary, k, rank, vague, self._hyper, is_tied=is_tied)
            return LowRankMixture(weights, *analysers)
        narrowing = self._narrowing(k)
        precisions = self._sample_precisions(summary, k, narrowing)
        means = self._sample_means(summary, k, precisions, narrowing)
        return Mixture(weights, means, precisions, **self._sample_tails(k))

    def _sample_weights(self, size: int) -> Array:
        if self.weights == "dirichlet":
            concentration = 2.0 if self.concentration is None else self.concentration
            return numpyro.sample("weights", dist.Dirichlet(per_weight(concentration, size)))
        concentration = 1.0 if self.concentration is None else self.concentration
        sticks = numpyro.sample("sticks", Beta(1.0, concentration).expand((size - 1,)).to_event(1))
        xp = sticks.__array_namespace__()  # type: ignore[union-attr]
        return xp.append(sticks, 1.0) * xp.append(1.0, xp.cumprod(1 - sticks))

    def _narrowing(self, k: int) -> Array:
        """(K,) or (1,) factors on the scatter and the mean precision."""
        shared = self.scatter is None and self._learns("scatter") and not self._structure.is_tied
        if not shared or is_option(self.mean, "free"):
            return np.ones(1)
        above_zero = constraints.greater_than(_LEAST_NARROWING)
        return numpyro.param("narrowing", np.ones(k), constraint=above_zero)

    def _sample_precisions(self, summary: Summary, k: int, narrowing: Array) -> Array:
        d = len(summary.centre)
        size = self._structure.block_size(d)
        if self.dof is not None and not self.dof > size - 1:
            raise ValueError(f"dof must be above {size - 1} for {d} columns, not {self.dof}.")
        cells = d if self._structure.is_spherical else 1  # that one row adds to the dof
        most = size + 1 + cells * min(_MOST_PRIOR_ROWS * d, summary.total)
        dof = self._hyper("dof", size + 1.0, constraints.interval(size, most))
        scatter = self._scatter(summary, size + 1.0 if self.dof is None else self.dof)
        if self._structure.has_matrices:
            prior = Wishart(dof, rate_matrix=narrowing[:, None, None] * scatter)
            prior = prior.expand((self._structure.n_blocks(k, d),))
            return numpyro.sample("precisions", prior.to_event(1))
        prior = dist.Gamma(dof / 2, narrowing[:, None] * scatter / 2).expand((k, len(scatter)))
        return numpyro.sample("precisions", prior.to_event(2))

    def _scatter(self, summary: Summary, dof: float) -> Array:
        """(d, d) for full and tied covariances, (d,) for diagonal ones, (1,) for spherical."""
        d = len(summary.centre)
        if self.scatter is not None:
            return self._given_scatter(d)
        start = dof * summary.spread
        floor = summary.floor
        if self._structure.has_matrices and self._learns("scatter"):
            # Any higher, and the floor of nearly collinear columns is lost in the sum's rounding.
            start = np.minimum(start, dof * _MOST_FLOORS * floor)
        if self._structure.is_spherical:
            start, floor = start.mean(keepdims=True), floor.mean(keepdims=True)
        if not self._structure.has_matrices:
            return floor + self._hyper("scatter", start, constraints.positive)
        if self.learn == "full":
            return np.diag(floor) + self._hyper(
                "scatter", np.diag(start), constraints.positive_definite
            )
        return np.eye(d) * (floor + self._hyper("scatter", start, constraints.positive))

    def _given_scatter(self, d: int) -> np.ndarray:
        scatter = np.asarray(self.scatter, dtype=float)
        if scatter.ndim < 2:
            scatter = np.diag(per_column("scatter", scatter, d))
        if scatter.shape != (d, d):
            raise ValueError(f"scatter has shape {scatter.shape}, but x has {d} columns.")
        if self._structure.has_matrices:
            return scatter
        diagonal = scatter.diagonal()
        if np.count_nonzero(scatter) > d or (self._structure.is_spherical and np.ptp(diagonal)):
            wanted = "a number" if self._structure.is_spherical else "diagonal"
            raise ValueError(f"With covariance={self.covariance!r}, scatter must be {wanted}.")
        return diagonal[: self._structure.n_blocks(1, d)]

    def _sample_means(self, summary: Summary, k: int, precisions: Array, narrowing: Array) -> Array:
        d = len(summary.centre)
        if is_option(self.mean, "free"):
            return numpyro.sample("means", dist.ImproperUniform(constraints.real, (), (k, d)))
        if is_option(self.mean, "shared"):
            mean = numpyro.param("mean", summary.centre)
        else:
            mean = summary.centre if self.mean is None else per_column("mean", self.mean, d)
        most = _most_mean_precision(summary.total, d)
        start = min(1 / max(np.mean(summary.variance / summary.spread), 2.0), most / 2)
        beta = self._hyper("mean_precision", start, constraints.interval(0.0, most))
        beta = beta * narrowing[:, None]
        prior: dist.Distribution
        if self._structure.has_matrices:
            prior = MultivariateNormal(mean, precision_matrix=beta[:, None] * precisions)
        else:
            prior = dist.Normal(mean, (beta * precisions) ** -0.5).to_event(1)  # type: ignore[arg-type]
        return numpyro.sample("means", prior.expand((k,)).to_event(1))

    def _slope_precision(self, summary: Summary, k: int) -> Array:
        if is_option(self.mean, "free"):
            return None
        most = _most_mean_precision(summary.total, len(summary.centre))
        if self._has_factors:
            most = max(summary.total, 1.0)  # as for its means
        precision = min(super()._slope_precision(summary, k), most / 2)
        if self.learn and summary.basis is not None and summary.basis.rank:
            bounds = constraints.interval(0.0, most)
            precision = numpyro.param("slope_precision", precision, constraint=bounds)
        return precision if self._has_factors else precision * self._narrowing(k)

    def _sample_tails(self, k: int) -> dict[str, Any]:
        return {}

    def _hyper(self, name: str, start: Array, constraint: constraints.Constraint) -> Array:
        """The value that the user gave, or else one from the data, learned if asked."""
        if (given := getattr(self, name)) is not None:
            return given
        return numpyro.param(name, start, constraint=constraint) if self._learns(name) else start

    def _discrete_hyper(self, name: str, start: Array, constraint: constraints.Constraint) -> Array:
        return super()._discrete_hyper(name, start, constraint) if self.learn else start

    def _learns(self, name: str) -> bool:
        return name == "mean_precision" if self.learn == "means" else bool(self.learn)

    @property
    def _has_factors(self) -> bool:
        return self.covariance in FACTOR_STRUCTURES

    @property
    def _structure(self) -> Structure:
        return STRUCTURES[self.covariance]

    @property
    def follows_data(self) -> bool:
        gave_mean = self.mean is not None and not isinstance(self.mean, str)
        return super().follows_data and self.scatter is None and not gave_mean

    @property
    def rules(self) -> Rules:
        """A prior in the data's units, or a subclass's own, is written for every numeric column."""
        has_steps = self.resolution is not None and not isinstance(self.resolution, str)
        by_values = self.follows_data and not has_steps and type(self).prior is DNW.prior
        return Rules(self.kinds, by_values, self.follows_data)

    @property
    def detects_rounding(self) -> bool:
        return self.scatter is None

    def candidates(self, summary: Summary) -> tuple[Self, ...]:
        d = summary.n_numeric
        forms: tuple[bool | str, ...] = (self.learn,)
        learns_scatter = self.learn is True and self._learns("scatter") and self.scatter is None
        if d and learns_scatter and not self._has_factors:
            if self._structure.is_tied:
                # One precision would pay for a learned scatter, and then again for itself.
                forms = (True, "means")
            elif self._structure is FULL and d > 1 and summary.total > d * max(d + 1, 12) / 2:
                # A full scatter shares the clusters' shape; a diagonal one has less to pay for.
                forms = (True, "full")
        return tuple(replace(self, summary=summary, learn=form) for form in forms)

    def params_across_k(
        self, learned: dict[str, np.ndarray], starts: dict[str, np.ndarray], k: int
    ) -> dict[str, np.ndarray]:
        """For p(K | x), values in place of those learned with k components that suit no other K.

        Few components say little of how components differ: one learns that all are copies of it.
        So `dof` gains at most 1 for each number in which their covariances can differ. And a
        learned `mean_precision` puts a further mean on top of the fitted ones, where no rows could
        tell against it. Its cap costs each mean the same, whatever d is.
        """
        assert self.summary is not None
        d = self.summary.n_numeric
        params = {name: starts[name] for name in _OF_LIKENESS if k == 1 and name in learned}
        if {"dof", "scatter"} <= learned.keys() and not self._has_factors:
            free = self._structure.n_parameters
            most = starts["dof"] + free(k, d) - free(1, d)
            params["dof"] = np.minimum(learned["dof"], most)
            params["scatter"] = learned["scatter"] * (params["dof"] / learned["dof"])
        if "mean_precision" in learned:
            most = _ROOM_FOR_MEANS ** (-2 / d)
            params["mean_precision"] = np.minimum(learned["mean_precision"], most)
        return params

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("covariance", self.covariance, (*STRUCTURES, *FACTOR_STRUCTURES))
        check_choice("weights", self.weights, ("dirichlet", "stick_breaking"))
        check_choice("learn", self.learn, (True, False, "means", "diagonal", "full"))
        for name in ("concentration", "mean_precision", "dof"):
            if (value := getattr(self, name)) is not None:
                check_numbers(name, value, low=0)
                if np.ndim(value) and (name, self.weights) != ("concentration", "dirichlet"):
                    raise ValueError(f"{name} must be one number, not {value!r}.")
        if isinstance(self.mean, str):
            check_choice("mean", self.mean, ("shared", "free"))
            if self.mean == "free" and self.mean_precision is not None:
                raise ValueError("mean='free' puts no prior on the means: drop mean_precision.")
        elif self.mean is not None:
            check_numbers("mean", self.mean)
        if self.scatter is not None:
            _check_scatter(self.scatter)
        if self.kinds is not None:
            _check_kinds(self.kinds)
        if self.rank is not None:
            check_count("rank", self.rank)
            if not self._has_factors:
                raise ValueError(f"rank needs covariance='factor', not {self.covariance!r}.")
        if self._has_factors and not (self.mean is None and self.scatter is None):
            raise ValueError(
                f"covariance={self.covariance!r} takes mean and scatter from the rows: drop them."
            )

    def __repr__(self) -> str:
        return self._call_text("dnw")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StudentT(DNW):
    """The model that `student_t` returns."""

    df: Any = None

    def _sample_tails(self, k: int) -> dict[str, Any]:
        if self.df is not None and not isinstance(self.df, str):
            return {} if self.df > _GAUSSIAN_DF else {"df": self.df}
        df = numpyro.sample("df", dist.Exponential(_TAIL_RATE / 2).expand((k,)).to_event(1))
        if self.df is None:
            return {"df": df}
        rate = numpyro.sample("rate", dist.Exponential(_TAIL_RATE).expand((k,)).to_event(1))
        return {"df": df, "rate": rate}

    def _learns(self, name: str) -> bool:
        # A free rate already sets each component's size, which a learned Wishart would contest.
        return super()._learns(name) and (
            name == "mean_precision" or not is_option(self.df, "free")
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._has_factors:
            raise ValueError(
                f"covariance={self.covariance!r} is for Gaussians: use dnw, with noise=True."
            )
        if isinstance(self.df, str):
            check_choice("df", self.df, ("free",))
        elif np.ndim(self.df):
            raise ValueError(f"df must be one number, None or 'free', not {self.df!r}.")
        elif self.df not in (None, np.inf):
            check_numbers("df", self.df, low=0)

    def __repr__(self) -> str:
        return self._call_text("student_t")


def _most_mean_precision(n: float, d: int) -> float:
    """A cap away from the value that suits chance groups of few rows, which is about d / 4.

    Below that value, each group pays for its mean. Above it, a single Gaussian pays less.
    """
    return min(2.0, n / 15) if d <= 2 else min(1.0, n / (50 * d))


def _check_kinds(kinds: object) -> None:
    if isinstance(kinds, str):
        check_choice("kinds", kinds, KINDS)
    elif isinstance(kinds, Mapping):
        for column, kind in kinds.items():
            check_choice(f"The kind of column {column!r}", kind, KINDS)
    else:
        raise TypeError(f"kinds must be {{column: kind}} or one kind, not {kinds!r:.60}.")


def _check_scatter(scatter: Any) -> None:
    check_numbers("scatter", scatter, low=0 if np.ndim(scatter) < 2 else -np.inf)
    if np.ndim(scatter) < 2:
        return
    matrix = np.asarray(scatter, dtype=float)
    if matrix.shape == matrix.shape[:1] * 2 and (matrix.diagonal() > 0).all():
        correlation = matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
        if np.allclose(correlation, correlation.T) and np.linalg.eigvalsh(correlation)[0] > 1e-15:
            return
    raise ValueError("scatter must be a symmetric, positive definite matrix.")


def dnw(
    concentration: Any = None,
    mean: Any = None,
    mean_precision: float | None = None,
    dof: float | None = None,
    scatter: Any = None,
    learn: bool | str = True,
    covariance: str = "full",
    noise: bool = False,
    resolution: Any = "auto",
    weights: str = "dirichlet",
    rank: int | None = None,
    kinds: Mapping[Any, str] | str | None = None,
) -> DNW:
    """A Gaussian mixture with a Dirichlet-Normal-Wishart prior.

        weights ~ Dirichlet(concentration)
        T_k     ~ Wishart(dof, rate_matrix=scatter)
        mean_k  ~ Normal(mean, (mean_precision T_k)^-1)

    A value that is given is held, in the data's units. The others start from the data.

    Args:
        concentration: of each component's weight; 2, or 1 for stick-breaking.
        mean: held at the data's centre unless given. "shared" learns it. "free" gives each
            component its own, which is the same as no prior on the means.
        mean_precision: learned up to min(1, N / (50 d)); in one or two columns, min(2, N / 15).
        dof: learned up to the weight of 30 d rows, or of N if that is less.
        scatter: a number, a diagonal or a matrix.
        learn: False holds the starting values, and "means" all but `mean_precision`. "diagonal"
            and "full" set the form of a learned scatter, and True takes the better one.
        covariance: "full", "diag", "spherical", "tied", "factor" or "tied_factor". For "diag" and
            "spherical" each precision is Gamma(dof / 2, scatter / 2). "factor" is
            W_k W_k' + diag(psi), with the prior of `ppmix.models.low_rank`. "tied_factor" has one
            W for all components.
        noise: add a uniform background component, which K does not count.
        resolution: the steps to which the columns were rounded, or None. "auto" detects them,
            unless `scatter` is given.
        weights: "dirichlet", or "stick_breaking" for a truncated Dirichlet process.
        rank: with factors, the number of columns of each W_k. A component leaves at 0 those that
            its rows do not support. By default there are d / 2, or 64 if that is less.
        kinds: `{column: "numeric", "categorical" or "count"}`, by name or position, or one kind
            for all columns but text. By default a column's type and values decide: text, flags
            and short scales are categorical. The priors above are those of the numeric columns.
    """
    return DNW(**locals())


def student_t(df: Any = None, **options: Any) -> StudentT:
    """A Student-t mixture: `dnw`, with each row's precision scaled by a Gamma(df/2, df/2) latent.

    Args:
        df: None learns one for each component, under df / 2 ~ Exponential(0.03). A number fixes
            it. "free" also learns the Gamma's rate, as Mohammad-Djafari's model does, and
            holds `dof` and `scatter`.
        **options: those of `dnw`.

    Example:
        ppmix.fit(x, ppmix.models.student_t(4, covariance="diag"))
    """
    return StudentT(df=df, **options)
