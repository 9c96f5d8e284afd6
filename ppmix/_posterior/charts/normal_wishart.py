"""Gaussians, Student-t's and their regressions.

A precision is L C C' L', where L L' is its mean and the triangular C has Gammas on its diagonal and
normals below (Bartlett). A mean and its slopes are normal given the precision. A df is a Gamma.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self, cast

import numpy as np
from scipy.special import gammaln

from ppmix._fitted.recorded import inverse_scales
from ppmix._posterior.charts.base import Point
from ppmix._posterior.draws import Sites
from ppmix._util import blocks
from ppmix.data.basis import Basis
from ppmix.families.elliptical.base import EllipticalBase
from ppmix.guides import GammaTails, Guide, NormalWishart, wishart


class Parts(NamedTuple):
    """(..., p) coordinates, cut by what they stand for."""

    locations: np.ndarray  # (..., K, 1 + r, d) a mean, and then its slopes
    precisions: np.ndarray  # (..., K', B', the lower triangle)
    df: np.ndarray  # (..., K), or (..., 0) if it is not fitted


@dataclass(frozen=True, eq=False, kw_only=True)
class NormalWishartCoordinates:
    """The fit's own guide, or for a point estimate the one that its counts would give.

    K' and B' are K and B, or 1 where the structure shares a block. There are r slopes in each
    column, on the whitened covariates.
    """

    start: int
    guide: Guide  # of the numeric columns alone
    location: np.ndarray  # (K, 1 + r, d)
    strength: np.ndarray  # (K,) a mean's precision, as a multiple of T
    #: (K, 1 + r, 1 + r) upper triangular W, with a first entry of 1. Each column of `location`
    #: has the covariance W' W / strength, in units of T^-1.
    mixing: np.ndarray
    root: np.ndarray  # (K', B', b, b) L
    dof: np.ndarray  # (K', B')
    df: np.ndarray | None  # (K,)
    df_evidence: np.ndarray  # (K,) or (0,): the shape of each df's Gamma
    df_prior: tuple[float, float]  # a Gamma's shape and rate

    @classmethod
    def of(cls, start: int, guide: Guide, counts: np.ndarray, **more: object) -> Self:
        """With (K,) rows in the components."""
        at = guide.components()
        family = guide.structured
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
        location = at.mean[:, None]
        if at.slopes is not None:
            location = np.concatenate([location, at.slopes.mT], axis=1)
        mixing = np.tile(np.eye(location.shape[1]), (len(counts), 1, 1))
        if prior.q.slope_covariance is not None:
            mixing[:, 0, 1:] = -prior.q.slope_centre
            relative = prior.q.slope_covariance * prior.q.mean_precision[:, None, None]
            mixing[:, 1:, 1:] = np.linalg.cholesky(relative).mT
        df = family.degrees_of_freedom(at)
        df_evidence = np.zeros(0)
        df_prior = (1.0, 0.01)
        if df is not None and isinstance(tails := guide.factor("tails"), GammaTails):
            df_prior = (tails.shape_prior[0], tails.shape_prior[1] / 2)
            df_evidence = counts + df_prior[0]
        return cls(
            start=start,
            guide=guide,
            location=location,
            strength=strength,
            mixing=mixing,
            root=np.linalg.cholesky(precision[:n_free, :n_blocks]),
            dof=dof,
            df=df,
            df_evidence=df_evidence,
            df_prior=df_prior,
            **more,
        )

    @property
    def family(self) -> EllipticalBase:
        return self.guide.structured

    @property
    def prior(self) -> NormalWishart:
        """Of the means and precisions."""
        return cast(NormalWishart, self.guide.factor("components"))

    @property
    def basis(self) -> Basis | None:
        """Of the covariates, if there are any."""
        return getattr(self.family, "basis", None)

    @property
    def mean(self) -> np.ndarray:
        """(K, d)."""
        return self.location[:, 0]

    @cached_property
    def index(self) -> Parts:
        """The place of each coordinate."""
        return self._cut(self.start + np.arange(len(self.scale)))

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
        row, column = self.triangle
        bartlett = np.where(row == column, (self.dof[..., None] - row) / 2, 0)
        return _joined(np.zeros_like(self.location), bartlett, self.df_evidence)

    @cached_property
    def scale(self) -> np.ndarray:
        """(p,) what one unit of each coordinate is in whitened location, entry of C or ln df."""
        per_location = self.strength.repeat(self.location[0].size)
        per_entry = self.dof[..., None] / self.repeats
        return _joined(per_location, per_entry, self.df_evidence) ** -0.5

    def covariate_moments(self, k: int, count: float) -> tuple[np.ndarray, np.ndarray]:
        """The (r,) mean and (r, r) covariance of the whitened covariates of component k's rows.

        The precision of its location is the sum of (1, u) (1, u)' over them, plus the prior's.
        """
        inverse = np.linalg.inv(self.mixing[k])
        sums = inverse @ inverse.T * self.strength[k]
        if self.prior.q.slope_covariance is not None and self.prior.mean_precision is not None:
            sums -= np.diag(self._prior_strength[k])
        moments = sums / max(sums[0, 0], count / 2, 1.0)
        mean = moments[0, 1:]
        return mean, moments[1:, 1:] - np.outer(mean, mean)

    @cached_property
    def _prior_strength(self) -> np.ndarray:
        """(K, 1 + r) the prior's precision of a mean and of each slope, as multiples of T."""
        stated = self.prior.hyper_parameters()
        strength = np.empty(self.location.shape[:2])
        strength[:, 0] = stated["mean_precision"]
        if self.basis is not None:
            strength[:, 1:] = stated["slope_precision"][:, None]
        return strength

    def scale_at(self, places: np.ndarray) -> np.ndarray:
        """That of some of the coordinates, as `index` numbers them."""
        return self.scale[places - self.start]

    def _cut(self, values: np.ndarray) -> Parts:
        shapes = self.location.shape, (*self.dof.shape, len(self.repeats)), self.df_evidence.shape
        pieces = np.split(values, np.cumsum([np.prod(shape) for shape in shapes])[:-1], axis=-1)
        return Parts(*(p.reshape(*values.shape[:-1], *shape) for p, shape in zip(pieces, shapes)))

    def point(self, coordinates: np.ndarray) -> Point:
        n = len(coordinates)
        k, n_located, d = self.location.shape
        row, column = self.triangle
        size = self.root.shape[-1]
        parts = self._cut(coordinates * self.scale)

        bartlett = np.zeros((n, *self.root.shape))
        bartlett[..., row, column] = parts.precisions
        j = np.arange(size)
        log_diagonal = bartlett[..., j, j] + np.log1p(-j / self.dof[..., None])
        # Below this, as for a starved component, a precision is singular in float64.
        bartlett[..., j, j] = np.exp(np.maximum(log_diagonal / 2, -12))
        root = self.root @ bartlett
        white = (parts.locations.mT @ self.mixing).reshape(n, k, -1, size, n_located)
        offsets = white / root if size == 1 else np.linalg.solve(root.mT, white)
        location = self.location + offsets.reshape(n, k, d, n_located).mT

        precisions = np.broadcast_to(root @ root.mT, (*white.shape[:-1], size))
        fields = {"mean": location[:, :, 0], "precision": precisions}
        if self.basis is not None:
            fields["slopes"] = location[:, :, 1:].mT
        df = None
        if self.df is not None:
            df = self.df * (np.exp(parts.df) if self.df_evidence.size else np.ones((n, 1)))
            fields |= {"shape": df / 2, "rate": df / 2}
        log_det = 2 * np.log(root.diagonal(axis1=-2, axis2=-1)).sum(-1)
        fields["log_det"] = np.broadcast_to(log_det, precisions.shape[:3]).sum(2)
        fields["excess"] = np.zeros((n, k))

        ratio = self._wishart_ratio(root, log_det) + self._df_ratio(df)
        ratio += self._location_ratio(location, parts.locations, root, fields["log_det"])
        sites = sites_of_ellipsoids(self.guide, fields["mean"], precisions, df)
        if self.basis is not None:
            sites[self.prior.sites[2].name] = self.basis.coefficients(fields["slopes"])
        return Point(fields, sites, ratio)

    def _wishart_ratio(self, root: np.ndarray, log_det: np.ndarray) -> np.ndarray:
        """(S,) ln prior - ln guide, as are the next two."""
        prior = self.prior
        size = root.shape[-1]
        precisions = root @ root.mT

        def log_wishart(dof: np.ndarray, scatter: np.ndarray, normalised: bool) -> np.ndarray:
            each = ((dof - size - 1) * log_det - (scatter * precisions).sum((-2, -1))) / 2
            if normalised:
                each = each - wishart.log_normaliser(dof, blocks.log_det(scatter), size)
            return each.sum((1, 2))

        scatter = self.dof[..., None, None] * blocks.inverse(self.root @ self.root.mT)
        of_prior = log_wishart(prior.dof, prior.own_prior(prior.narrowing)[1], prior.normalised)
        return of_prior - log_wishart(self.dof, scatter, normalised=True)

    def _location_ratio(
        self, location: np.ndarray, white: np.ndarray, root: np.ndarray, log_det: np.ndarray
    ) -> np.ndarray:
        """From (S, K, 1 + r, d) locations, their coordinates times `scale`, and (S, K) ln|T|."""
        prior = self.prior
        n, k, n_located, d = location.shape

        def log_normal(squares: np.ndarray, strength: np.ndarray) -> np.ndarray:
            """Of (S, K, 1 + r) squared distances in T, under (K, 1 + r) multiples of it."""
            constant = d * np.log(strength / (2 * np.pi)) if strength.all() else 0
            return (constant + log_det[..., None] - strength * squares).sum((1, 2)) / 2

        ratio = d * np.log(self.mixing.diagonal(axis1=1, axis2=2)).sum()
        ratio = ratio - log_normal((white**2).sum(3), self.strength[:, None])
        if prior.mean_precision is None:
            return ratio
        offsets = location.copy()
        offsets[:, :, 0] -= prior.mean
        by_block = offsets.reshape(n, k, n_located, -1, root.shape[-1]).swapaxes(2, 3)
        return ratio + log_normal(((by_block @ root) ** 2).sum((2, 4)), self._prior_strength)

    def _df_ratio(self, df: np.ndarray | None) -> np.ndarray | float:
        if df is None or not self.df_evidence.size:
            return 0.0

        def log_gamma(shape: np.ndarray | float, rate: np.ndarray | float) -> np.ndarray:
            return (shape * np.log(rate * df) - rate * df - gammaln(shape)).sum(1)

        return log_gamma(*self.df_prior) - log_gamma(self.df_evidence, self.df_evidence / self.df)


def sites_of_ellipsoids(
    guide: Guide, means: np.ndarray, precisions: np.ndarray, df: np.ndarray | None
) -> Sites:
    """At (S, K, d) means, (S, K, B, b, b) inverse scale matrices and (S, K) df."""
    factor = cast(NormalWishart, guide.factor("components"))
    shared = (slice(1 if axis in factor.pooled else None) for axis in (0, 1))
    free = np.concatenate(precisions[:, *shared])
    drawn = list(zip(factor.sites, [blocks.inverse(free) if factor.inverted else free, means]))
    if df is not None:
        drawn += zip(guide.factor("tails").sites, [df])
    return {site.name: values.reshape(len(means), *site.shape) for site, values in drawn}


def _joined(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parts])
