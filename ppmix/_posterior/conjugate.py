"""A conjugate guide as a function of independent, standardised coordinates.

Weights are normalised Gammas. A precision is L C C' L', where L L' is its mean and the triangular
C has Gammas on its diagonal and normals below (Bartlett). A mean is normal given its precision,
and a df is a Gamma. Each coordinate is one of those normals or a Gamma's logarithm, measured from
its mode and scaled so that the guide's curvature is 1.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
from scipy.special import gammaln, log_softmax

from ppmix._fitted.recorded import inverse_scales
from ppmix._posterior.draws import Draws
from ppmix._util import blocks
from ppmix.guides import (
    Dirichlet,
    EqualWeights,
    FixedTails,
    GammaTails,
    Guide,
    MatrixNormalWishart,
    NormalWishart,
    StickBreaking,
    wishart,
)


def is_conjugate(guide: Guide) -> bool:
    """Whether `Conjugate` describes every factor of a guide, and knows its prior."""
    tails = (factor for factor in guide.factors if isinstance(factor, GammaTails))
    return has_known_prior(guide) and all(factor.rate_prior is None for factor in tails)


def has_known_prior(guide: Guide) -> bool:
    """Whether every factor is a built-in one, so that `Conjugate` allows for its prior."""
    known = (Dirichlet, EqualWeights, StickBreaking, NormalWishart, FixedTails, GammaTails)
    return all(type(factor) in (*known, MatrixNormalWishart) for factor in guide.factors)


class Parts(NamedTuple):
    """(..., P) coordinates, cut by what they stand for."""

    weights: np.ndarray  # (..., simplexes, entries)
    means: np.ndarray  # (..., K, d)
    precisions: np.ndarray  # (..., K', B', the lower triangle)
    df: np.ndarray  # (..., K), or (..., 0) if it is not fitted


@dataclass(frozen=True, eq=False)
class Conjugate:
    """The fit's own guide, or for a point estimate the one that its counts would give.

    K' and B' are K and B, or 1 where the structure shares a block. P is the number of coordinates.
    """

    guide: Guide
    concentration: np.ndarray  # (simplexes, entries): one Dirichlet, or a Beta for each stick
    paths: np.ndarray  # (weights, simplexes x entries): which entries multiply to each weight
    mean: np.ndarray  # (K, d)
    strength: np.ndarray  # (K,) a mean's precision, as a multiple of T
    root: np.ndarray  # (K', B', b, b) L
    dof: np.ndarray  # (K', B')
    df: np.ndarray | None  # (K,)
    df_evidence: np.ndarray  # (K,) or (0,): the shape of each df's Gamma
    df_prior: tuple[float, float]  # a Gamma's shape and rate

    @classmethod
    def of(cls, guide: Guide, counts: np.ndarray, total: float) -> Self:
        """For a guide with `has_known_prior`, (K,) rows in the components, and the noise's too."""
        at = guide.components()
        family = guide.elliptical
        prior = cast(NormalWishart, guide.factor("components"))
        precision = inverse_scales(at)
        rows = np.broadcast_to(counts[:, None], precision.shape[:2])
        rows = rows.sum(family.structure.shared_axes, keepdims=True)
        n_free, n_blocks = rows.shape
        if at.dof is None:
            dof = np.maximum(rows + prior.dof, family.block_size + 1)
        else:
            dof = at.dof[:n_free, None] + family.block_size - 1 + np.zeros(rows.shape)
        if at.excess.all():
            mean_scale = 1 if at.shape is None else at.shape / at.rate
            strength = family.n_columns / at.excess / mean_scale
        else:
            given = prior.own_prior(prior.narrowing)[0]
            strength = np.maximum(counts + (0 if given is None else given), 1e-3)
        df = family.degrees_of_freedom(at)
        df_evidence = np.zeros(0)
        df_prior = (1.0, 0.01)
        if df is not None and isinstance(tails := guide.factor("tails"), GammaTails):
            df_prior = (tails.shape_prior[0], tails.shape_prior[1] / 2)
            df_evidence = counts + df_prior[0]
        root = np.linalg.cholesky(precision[:n_free, :n_blocks])
        weights = _weights(guide, counts, total)
        return cls(guide, *weights, at.mean, strength, root, dof, df, df_evidence, df_prior)

    @property
    def prior(self) -> NormalWishart:
        """Of the means and precisions."""
        return cast(NormalWishart, self.guide.factor("components"))

    @property
    def size(self) -> int:
        """P."""
        return len(self.scale)

    @cached_property
    def index(self) -> Parts:
        """The position of each coordinate."""
        return self.cut(np.arange(self.size))

    @cached_property
    def mean_prior_rows(self) -> np.ndarray:
        """(K,) how much of `strength` is the prior's; a little, even if there is none."""
        given = self.prior.mean_precision
        return np.clip(0 if given is None else given, 1e-3, self.strength)

    @cached_property
    def triangle(self) -> tuple[np.ndarray, ...]:
        """The rows and the columns of a block's lower triangle."""
        return np.tril_indices(self.root.shape[-1])

    @cached_property
    def repeats(self) -> np.ndarray:
        """For each entry of the triangle, how often a matrix plus its transpose holds it."""
        return np.where(np.equal(*self.triangle), 2, 1)

    @cached_property
    def gamma_shapes(self) -> np.ndarray:
        """(P,) the shape of each coordinate's Gamma; 0 for a normal."""
        row, column = self.triangle
        bartlett = np.where(row == column, (self.dof[..., None] - row) / 2, 0)
        return _joined(self.concentration, np.zeros_like(self.mean), bartlett, self.df_evidence)

    @cached_property
    def scale(self) -> np.ndarray:
        """(P,) what one unit of each coordinate is in ln Gamma, whitened mean or entry of C."""
        per_mean = self.strength.repeat(self.mean.shape[1])
        per_entry = self.dof[..., None] / self.repeats
        return _joined(self.concentration, per_mean, per_entry, self.df_evidence) ** -0.5

    @cached_property
    def weight_scores(self) -> np.ndarray:
        """(weights, simplexes x entries) the gradient of each log weight, in their coordinates."""
        concentration = self.concentration
        paths = self.paths.reshape(len(self.paths), *concentration.shape)
        mean = concentration / concentration.sum(-1, keepdims=True)
        scores = (paths - paths.sum(-1, keepdims=True) * mean) / np.sqrt(concentration)
        return scores.reshape(len(paths), -1)

    def cut(self, values: np.ndarray) -> Parts:
        """(..., P) values, by what they stand for."""
        shapes = (
            self.concentration.shape,
            self.mean.shape,
            (*self.dof.shape, len(self.triangle[0])),
            self.df_evidence.shape,
        )
        pieces = np.split(values, np.cumsum([np.prod(shape) for shape in shapes])[:-1], axis=-1)
        return Parts(*(p.reshape(*values.shape[:-1], *shape) for p, shape in zip(pieces, shapes)))

    def sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """(n, P) coordinates drawn from the guide."""
        is_gamma = self.gamma_shapes > 0
        shape = self.gamma_shapes[is_gamma]
        # A Gamma of small shape underflows, so its logarithm is drawn.
        log = np.log(rng.gamma(shape + 1, size=(n, len(shape))) / shape)
        log -= rng.exponential(size=log.shape) / shape
        coordinates = rng.standard_normal((n, len(is_gamma)))
        coordinates[:, is_gamma] = log / self.scale[is_gamma]
        return coordinates

    def log_density(self, coordinates: np.ndarray) -> np.ndarray:
        """Of (n, P) coordinates under the guide, up to a constant."""
        is_gamma = self.gamma_shapes > 0
        log = coordinates[:, is_gamma] * self.scale[is_gamma]
        squares = (coordinates[:, ~is_gamma] ** 2).sum(1)
        return (log - np.expm1(log)) @ self.gamma_shapes[is_gamma] - squares / 2

    def draws(self, coordinates: np.ndarray) -> Draws:
        """The parameters at (n, P) coordinates, with ln prior - ln guide."""
        n = len(coordinates)
        row, column = self.triangle
        size = self.root.shape[-1]
        parts = self.cut(coordinates * self.scale)
        log_entries = log_softmax(parts.weights + np.log(self.concentration), axis=-1)
        weights = np.exp(log_softmax(log_entries.reshape(n, -1) @ self.paths.T, axis=-1))

        bartlett = np.zeros((n, *self.root.shape))
        bartlett[..., row, column] = parts.precisions
        j = np.arange(size)
        log_diagonal = bartlett[..., j, j] + np.log1p(-j / self.dof[..., None])
        # Below this, as for a starved component, a precision is singular in float64.
        bartlett[..., j, j] = np.exp(np.maximum(log_diagonal / 2, -12))
        root = self.root @ bartlett
        white = parts.means.reshape(n, len(self.mean), -1, size, 1)
        offsets = white / root if size == 1 else np.linalg.solve(root.mT, white)
        precisions = np.broadcast_to(root @ root.mT, (*white.shape[:-1], size))

        df = None if self.df is None else np.tile(self.df, (n, 1))
        if df is not None and self.df_evidence.size:
            df *= np.exp(parts.df)
        drawn = Draws(weights, self.mean + offsets.reshape(parts.means.shape), precisions, df, {})
        log_ratio = self._weights_ratio(log_entries) + self._components_ratio(drawn, root)
        return drawn._replace(log_ratio=log_ratio + self._df_ratio(df))

    def _weights_ratio(self, log_entries: np.ndarray) -> np.ndarray:
        """(n,) ln prior - ln guide, as are the next two."""

        def log_density(concentration: np.ndarray) -> np.ndarray:
            normaliser = gammaln(concentration).sum() - gammaln(concentration.sum(-1)).sum()
            return (log_entries * (concentration - 1)).sum((1, 2)) - normaliser

        prior = _weights_prior(self.guide, len(self.paths))
        return log_density(prior) - log_density(self.concentration)

    def _components_ratio(self, drawn: Draws, root: np.ndarray) -> np.ndarray:
        prior = self.prior
        k, d = self.mean.shape
        size = root.shape[-1]
        log_det = 2 * np.log(root.diagonal(axis1=-2, axis2=-1)).sum(-1)
        free = drawn.precisions[:, : root.shape[1], : root.shape[2]]

        def log_wishart(
            dof: np.ndarray, scatter: np.ndarray, normalised: bool = True
        ) -> np.ndarray:
            each = ((dof - size - 1) * log_det - (scatter * free).sum((-2, -1))) / 2
            if normalised:
                each = each - wishart.log_normaliser(dof, blocks.log_det(scatter), size)
            return each.sum((1, 2))

        def log_normal(mean: np.ndarray, strength: np.ndarray) -> np.ndarray:
            white = (drawn.means - mean).reshape(len(root), k, -1, 1, size) @ root
            constant = d * np.log(strength / (2 * np.pi)) if strength.all() else 0
            each = constant - strength * (white**2).sum((2, 3, 4))
            return (each.sum(1) + log_det.mean((1, 2)) * k * d / size) / 2

        scatter = self.dof[..., None, None] * blocks.inverse(self.root @ self.root.mT)
        mean_precision, prior_scatter = prior.own_prior(prior.narrowing)
        ratio = log_wishart(prior.dof, prior_scatter, prior.normalised)
        if mean_precision is not None:
            ratio += log_normal(prior.mean, mean_precision)
        return ratio - log_wishart(self.dof, scatter) - log_normal(self.mean, self.strength)

    def _df_ratio(self, df: np.ndarray | None) -> np.ndarray | float:
        if df is None or not self.df_evidence.size:
            return 0.0

        def log_gamma(shape: np.ndarray | float, rate: np.ndarray | float) -> np.ndarray:
            return (shape * np.log(rate * df) - rate * df - gammaln(shape)).sum(1)

        return log_gamma(*self.df_prior) - log_gamma(self.df_evidence, self.df_evidence / self.df)


def _joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])


def _weights_prior(guide: Guide, size: int) -> np.ndarray:
    """(simplexes, entries) concentrations, for `size` weights."""
    factor = guide.factor("weights")
    if isinstance(factor, StickBreaking):
        return factor.prior(size - 1)
    if isinstance(factor, EqualWeights):
        return np.ones((0, 1))
    return cast(Dirichlet, factor).prior(size)[None]


def _weights(guide: Guide, share: np.ndarray, total: float) -> tuple[np.ndarray, np.ndarray]:
    """The `concentration` and the `paths` of `Conjugate`, from the (K,) rows in the components."""
    factor = guide.factor("weights")
    if guide.observation.noise is not None:
        share = np.append(share, max(total - share.sum(), 0))
    size = len(share)
    prior = _weights_prior(guide, len(share))
    if not isinstance(factor, Dirichlet | StickBreaking):
        return prior, np.zeros((size, 0))
    paths = np.eye(size)
    if isinstance(factor, StickBreaking):
        # Weight k is v_k times (1 - v_j) for each j < k.
        paths = np.stack([np.eye(size, size - 1), np.tri(size, size - 1, -1)], axis=-1)
        paths = paths.reshape(size, -1)
    if factor.q.concentration is not None:
        return factor.q.concentration.reshape(prior.shape), paths
    if not prior.size:
        return prior, paths
    # A point becomes the mean of a Dirichlet that is as concentrated as its counts would make it.
    sums = (prior + (share @ paths).reshape(prior.shape)).sum(-1, keepdims=True)
    return np.maximum(sums * factor.q.mean.reshape(prior.shape), prior.min() / 2), paths
