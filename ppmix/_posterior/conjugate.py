"""A conjugate guide as a function of independent, standardised coordinates.

Weights are normalised Gammas. A precision is L C C' L', where L L' is its mean and the triangular
C has Gammas on its diagonal and normals below (Bartlett). A mean is normal given its precision,
and a df is a Gamma. Each coordinate is one of those normals or a Gamma's logarithm, measured from
its mode and scaled so that the guide's curvature is 1.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln, log_softmax

from ppmix._posterior.draws import Draws
from ppmix._util import blocks
from ppmix.guides import (
    Dirichlet,
    EqualWeights,
    FixedTails,
    GammaTails,
    Guide,
    NormalWishart,
    StickBreaking,
    wishart,
)


def is_conjugate(guide: Guide) -> bool:
    """Whether `Conjugate` describes every factor of a guide, and knows its prior."""
    free_rate = any(getattr(f, "rate_prior", None) is not None for f in guide.factors)
    return has_known_prior(guide) and not free_rate


def has_known_prior(guide: Guide) -> bool:
    """Whether every factor is a built-in one, so that `Conjugate` allows for its prior."""
    known = (Dirichlet, EqualWeights, StickBreaking, NormalWishart, FixedTails, GammaTails)
    return all(type(factor) in known for factor in guide.factors)


class Parts(NamedTuple):
    """(..., P) coordinates, cut by what they stand for."""

    weights: np.ndarray  # (..., simplexes, entries)
    means: np.ndarray  # (..., K, d)
    precisions: np.ndarray  # (..., K', B', the lower triangle)
    df: np.ndarray  # (..., K), or (..., 0) if it is not fitted


@dataclass(frozen=True, eq=False)
class Conjugate:
    """The fit's own guide if that is conjugate; otherwise the one that its counts would give."""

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
    def of(cls, guide: Guide, counts: np.ndarray, total: float) -> "Conjugate":
        """`counts` are the rows in each component, and `total` includes the noise's."""
        at, seen = guide.components(), guide.elliptical
        prior: Any = guide.factor("components")
        known = isinstance(prior, NormalWishart)
        ratio = np.ones(len(counts)) if at.shape is None else at.shape / at.rate
        precision = at.precision * ratio[:, None, None, None]
        rows = np.broadcast_to(counts[:, None], precision.shape[:2]).sum(seen.pooled, keepdims=True)
        free = tuple(slice(n) for n in rows.shape)
        if at.dof is None:
            dof = np.maximum(rows + (prior.dof if known else 0), seen.block_size + 1)
        else:
            dof = at.dof[free[0], None] + seen.block_size - 1 + np.zeros(rows.shape)
        if at.excess.all():
            strength = seen.n_columns / at.excess / ratio
        else:
            given = prior.own_prior(prior.narrowing)[0] if known else None
            strength = np.maximum(counts + (0 if given is None else given), 1e-3)
        df, df_evidence, df_prior = None, np.zeros(0), (1.0, 0.01)
        if at.shape is not None:
            df, tails = 2 * at.shape, guide.factor("tails")
            if isinstance(tails, GammaTails):
                df_prior = (tails.shape_prior[0], tails.shape_prior[1] / 2)
            if not isinstance(tails, FixedTails):
                df_evidence = counts + df_prior[0]
        root = np.linalg.cholesky(precision[free])
        weights = _weights(guide, counts, total)
        return cls(guide, *weights, at.mean, strength, root, dof, df, df_evidence, df_prior)

    @cached_property
    def mean_prior_rows(self) -> np.ndarray:
        """(K,) how much of `strength` is the prior's; a little, even if there is none."""
        given = getattr(self.guide.factor("components"), "mean_precision", None)
        return np.clip(0 if given is None else given, 1e-3, self.strength)

    @cached_property
    def triangle(self) -> tuple[np.ndarray, ...]:
        return np.tril_indices(self.root.shape[-1])

    @cached_property
    def gamma_shapes(self) -> np.ndarray:
        """(P,) the shape of each coordinate's Gamma; 0 for a normal."""
        row, column = self.triangle
        bartlett = (self.dof[..., None] - row) / 2 * (row == column)
        return _joined(self.concentration, 0 * self.mean, bartlett, self.df_evidence)

    @cached_property
    def scale(self) -> np.ndarray:
        """(P,) what one unit of each coordinate is in ln Gamma, whitened mean or entry of C."""
        row, column = self.triangle
        per_mean = self.strength[:, None] + 0 * self.mean
        per_entry = self.dof[..., None] / (1 + (row == column))
        return _joined(self.concentration, per_mean, per_entry, self.df_evidence) ** -0.5

    @cached_property
    def weight_scores(self) -> np.ndarray:
        """The gradient of each log weight, in the weights' coordinates."""
        concentration = self.concentration
        paths = self.paths.reshape(len(self.paths), *concentration.shape)
        mean = concentration / concentration.sum(-1, keepdims=True)
        scores = (paths - paths.sum(-1, keepdims=True) * mean) / np.sqrt(concentration)
        return scores.reshape(len(paths), -1)

    def cut(self, values: np.ndarray) -> Parts:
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
        n, (row, column), size = len(coordinates), self.triangle, self.root.shape[-1]
        parts = self.cut(coordinates * self.scale)
        log_entries = log_softmax(parts.weights + np.log(self.concentration), axis=-1)
        weights = np.exp(log_softmax(log_entries.reshape(n, -1) @ self.paths.T, axis=-1))

        bartlett = np.zeros((n, *self.root.shape))
        bartlett[..., row, column] = parts.precisions
        on = np.arange(size)
        log_diagonal = bartlett[..., on, on] + np.log1p(-on / self.dof[..., None])
        # Below this, as for a starved component, a precision is singular in float64.
        bartlett[..., on, on] = np.exp(np.maximum(log_diagonal / 2, -12))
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

    def _weights_ratio(self, log_entries: np.ndarray) -> Any:
        def log_density(concentration: np.ndarray) -> np.ndarray:
            normaliser = gammaln(concentration).sum() - gammaln(concentration.sum(-1)).sum()
            return (log_entries * (concentration - 1)).sum((1, 2)) - normaliser

        prior = _weights_prior(self.guide, len(self.paths))
        return log_density(prior) - log_density(self.concentration)

    def _components_ratio(self, drawn: Draws, root: np.ndarray) -> np.ndarray:
        prior: Any = self.guide.factor("components")
        (k, d), size = self.mean.shape, root.shape[-1]
        log_det = 2 * np.log(root.diagonal(axis1=-2, axis2=-1)).sum(-1)
        free = drawn.precisions[:, : root.shape[1], : root.shape[2]]

        def log_wishart(dof: Any, scatter: np.ndarray, normalised: bool = True) -> np.ndarray:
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

    def _df_ratio(self, df: Any) -> Any:
        if not self.df_evidence.size:
            return 0.0

        def log_gamma(shape: Any, rate: Any) -> np.ndarray:
            return (shape * np.log(rate * df) - rate * df - gammaln(shape)).sum(1)

        return log_gamma(*self.df_prior) - log_gamma(self.df_evidence, self.df_evidence / self.df)


def _joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])


def _weights_prior(guide: Guide, size: int) -> np.ndarray:
    factor = guide.factor("weights")
    if isinstance(factor, StickBreaking):
        return factor.prior(size - 1)
    if isinstance(factor, EqualWeights):
        return np.ones((0, 1))
    return factor.prior(size)[None] if isinstance(factor, Dirichlet) else np.ones((1, size))


def _weights(guide: Guide, share: np.ndarray, total: float) -> tuple[np.ndarray, np.ndarray]:
    """The concentration and the paths."""
    factor, weights = guide.factor("weights"), guide.components().weight
    if guide.observation.noise is not None:
        share = np.append(share, max(total - share.sum(), 0))
        weights = np.append(weights, 1 - weights.sum())
    size, prior = len(share), _weights_prior(guide, len(share))
    if isinstance(factor, StickBreaking):
        paths = np.stack([np.eye(size, size - 1), np.tri(size, size - 1, -1)], axis=-1)
        paths = paths.reshape(size, -1)
    else:
        paths = np.eye(size, prior.size)
    if isinstance(factor, Dirichlet | StickBreaking):
        if factor.q.concentration is not None:
            return factor.q.concentration.reshape(prior.shape), paths
        weights = factor.q.mean
    if not prior.size:
        return prior, paths
    sums = (prior + (share @ paths).reshape(prior.shape)).sum(-1, keepdims=True)
    return np.maximum(sums * weights.reshape(prior.shape), prior.min() / 2), paths
