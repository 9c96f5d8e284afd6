"""What Gaussians and Student-t's have in common, with or without covariates and errors."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.special import digamma, zeta

from ppmix._util import blocks
from ppmix.data.summary import Summary
from ppmix.distributions import Mixture, NoiseBox
from ppmix.families.base import Family, Likelihood
from ppmix.families.covariances import Covariances
from ppmix.families.elliptical import kernel, predictive
from ppmix.families.elliptical.frame import FisherFrame
from ppmix.families.elliptical.records import Components, Statistics
from ppmix.families.elliptical.structure import Structure, structure_of
from ppmix.families.records import Counts, occupied

_FIRST_NOISE_WEIGHT = 0.05


@dataclass(frozen=True, eq=False)
class EllipticalBase(Family):
    """A family whose `terms` are `Components`, and whose statistics are `Statistics`."""

    roles = ("components", "tails")
    takes_missing_cells = True

    n_columns: int
    block_size: int = 1  # d for matrices, 1 for diagonals
    pooled: tuple[int, ...] = ()  # the block axes along which precisions are shared
    noise: NoiseBox | None = None
    resolution: np.ndarray | None = None
    # Of a predictive density:
    independent_tails: bool = False  # each column has a Student-t of its own
    cell: np.ndarray | None = None  # (d,) steps that no density is narrower than; draws may be

    @property
    def structure(self) -> Structure:
        return structure_of(self.n_columns, self.block_size, self.pooled)

    @property
    def structure_name(self) -> str:
        return self.structure.name

    def name(self, at: Components) -> str:
        return "Gaussian" if at.shape is None else "Student-t"

    def n_parameters(self, k: int) -> int:
        return k * self.n_columns + self.n_precision_parameters(k)

    def n_precision_parameters(self, k: int) -> int:
        return self.structure.n_parameters(k, self.n_columns)

    # Reading a model

    @classmethod
    def of_mixture(cls, mixture: Mixture, **more: Any) -> Likelihood:
        """The structure is the sparsest that the precisions' values allow."""
        means = np.asarray(mixture.means, dtype=float)
        k, d = means.shape
        precisions = blocks.from_any(np.asarray(mixture.precisions, dtype=float), k, d)
        pooled = tuple(
            axis
            for axis in (0, 1)
            if precisions.shape[axis] > 1 and blocks.close(precisions.take([0], axis), precisions)
        )
        noise = None if mixture.noise is None else mixture.noise.in_columns(d)
        resolution = _filled_to(d, mixture.resolution)
        family = cls(d, precisions.shape[-1], pooled, noise, resolution, **more)
        tails = {"df": _filled_to(k, mixture.df), "rate": _filled_to(k, mixture.rate)}
        parameters = {"means": means, "precisions": precisions} | tails
        return Likelihood(family, k, np.asarray(mixture.weights), parameters)

    def roles_in(self, parameters: dict[str, Any]) -> tuple[str, ...]:
        return self.roles[:1] if parameters["df"] is None else self.roles

    def conformed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Fitted matrices that happen to be diagonal are still matrices."""
        precisions = parameters["precisions"]
        size = max(self.block_size, precisions.shape[-1])
        return parameters | {"precisions": blocks.resized(precisions, size)}

    def signature(self, parameters: dict[str, Any]) -> dict[str, Any]:
        root = np.sqrt(blocks.diagonal(parameters["precisions"]))
        correlations = blocks.dense(parameters["precisions"]) / (root[:, None] * root[..., None])
        # Away from 0, where no relative tolerance holds.
        return parameters | {"precisions": root, "correlations": 2 + correlations}

    # The data pass

    def components(self, **expected: Any) -> Components:
        return Components(**expected)

    def terms(self, at: Components) -> Components:
        return at

    def excess(self, at: Components) -> np.ndarray:
        """(K,) what rounding and the means' uncertainty add to each squared distance."""
        if self.resolution is None:
            return at.excess
        return at.excess + blocks.diagonal(at.precision) @ (self.resolution**2 / 12)

    def statistics(
        self, at: Components, prepared: tuple[Any, kernel.Terms], counts: Counts, sums: kernel.Sums
    ) -> Statistics:
        k, (arithmetic, terms) = len(at.mean), prepared
        pull, first, second = arithmetic.geometry.collect(sums.moments, at.mean - terms.origin)
        if self.resolution is not None:
            rounding = blocks.from_diagonal(self.resolution**2 / 12, self.block_size)
            second = second + pull[:, None, None, None] * rounding
        share = pull if counts.share is None else counts.share
        count = share if counts.count is None else counts.count
        tails = (None if part is None else part[:k] for part in (sums.log_scale, sums.curvature))
        moments = (share[:k], pull, first, second)
        return Statistics(at, count[:k], share, *moments, counts.value, counts.total, *tails)

    # The search

    def _typical(self, means: np.ndarray, summary: Summary) -> Components:
        """Equal components of a typical width."""
        k = len(means)
        diagonal = blocks.from_diagonal(1 / summary.spread, self.block_size)
        return self._start(
            np.full(k, 1 / k), means, np.broadcast_to(diagonal, (k, *diagonal.shape))
        )

    def _start(self, weight: np.ndarray, means: np.ndarray, precision: np.ndarray) -> Components:
        log_noise = None if self.noise is None else float(np.log(_FIRST_NOISE_WEIGHT))
        return Components.gaussian(weight, means, precision)._replace(log_noise=log_noise)

    def locations(self, at: Components) -> tuple[np.ndarray, np.ndarray]:
        """The widths are standard deviations given the other columns."""
        return at.mean, blocks.diagonal(at.precision) ** -0.5

    def n_distinct(self, stats: Statistics, n_classes: int) -> int:
        """Two coincide if the rows of either could not tell them apart by a nat."""
        held = occupied(stats.count, n_classes)
        if len(held) < 2:
            return len(held)
        at, count = stats.at.take(held), stats.count[held]
        k, d = at.mean.shape
        trace = at.precision.reshape(k, -1) @ blocks.inverse(at.precision).reshape(k, -1).T
        divergence = trace - d + self._squared_gaps(at)
        same = (divergence + divergence.T) * np.minimum(count, count[:, None]) < 2
        return k - int(np.tril(same, -1).any(1).sum())

    def _squared_gaps(self, at: Components) -> np.ndarray:
        """(K, K) from each component to every mean, in its own metric."""
        k = len(at.mean)
        gaps = (at.mean - at.mean[:, None]).reshape(k, k, -1, at.precision.shape[-1]).swapaxes(1, 2)
        return np.vecdot(gaps @ at.precision, gaps).sum(1)

    def rounding_error(self, stats: Statistics) -> float:
        """It grows with the condition of nearly singular covariances."""
        precision = stats.at.precision
        condition = (blocks.diagonal(precision) * blocks.diagonal(blocks.inverse(precision))).sum(1)
        return float(1e-14 * stats.count @ condition)

    def frame(self, stats: Statistics, guide: Any) -> FisherFrame:
        return FisherFrame(stats, guide)

    # Objectives

    def at_point(self, at: Components) -> Components:
        point = Components.gaussian(at.weight, at.mean, at.precision)
        kept = ("log_noise", "shape", "rate", "owner", "group_offset", "slopes")
        return point._replace(**{name: getattr(at, name) for name in kept})

    def n_shrunk(self, count: np.ndarray, prior_rows: float) -> float:
        share = prior_rows / (prior_rows + self._rows_behind(count) + 1e-9)
        return float(share.mean() * self.n_precision_parameters(len(count)))

    def n_effective(self, count: np.ndarray, prior_rows: float, n_each: float) -> np.ndarray:
        entries = self.n_precision_parameters(len(count)) / len(count)
        rows = self._rows_behind(count)
        behind = rows + prior_rows + 1e-9
        # A covariance with few rows behind it overfits by more than its number of entries.
        inflation = np.maximum(behind / np.maximum(behind - self.block_size - 2, 0.5), 1)
        return (n_each - entries + entries * rows / behind) * inflation

    def _rows_behind(self, count: np.ndarray) -> np.ndarray:
        """(K,) those that each covariance is fitted to."""
        return np.full(len(count), count.sum()) if self.structure.is_tied else count

    def log_det_power(self, k: int) -> float:
        """|F| has a factor |T_k| for each mean, and |T|^-(b + 1) for each free block of size b."""
        free = self.structure.n_blocks(k, self.n_columns) / (k * self.n_columns / self.block_size)
        return ((self.block_size + 1) * free - 1) / 2

    def imagined(self, stats: Statistics, size: float, reach: float) -> Statistics:
        """So many that no variance changes by more than the factor `reach`."""
        at = stats.at
        root = np.linalg.cholesky(at.precision)
        stretch = np.linalg.eigvalsh(root.mT @ stats.second @ root).reshape(len(root), -1)
        scale = 1.0 if at.shape is None else at.shape / at.rate
        drift = np.sqrt(self._squared_drift(stats) / scale)
        least = np.minimum(stats.mass, stats.pull / scale)
        rows = np.maximum.reduce(
            [
                stats.count / size - least,
                (stats.mass - reach * stretch.min(1)) / (reach - 1),
                (stretch.max(1) - reach * stats.mass) / (reach - 1),
                2 * drift - least,
                np.zeros(len(root)),
            ]
        )
        second = stats.second + rows[:, None, None, None] * blocks.inverse(at.precision)
        stats = stats._replace(
            mass=stats.mass + rows, pull=stats.pull + rows * scale, second=second
        )
        if stats.log_scale is None:
            return stats
        shape, power = at.shape, at.shape + self.n_columns / 2
        bend = shape**2 * (zeta(2, power) - 2 / power) + shape * (shape + 1) / (power + 1)
        return stats._replace(
            log_scale=stats.log_scale + rows * (digamma(shape) - np.log(at.rate)),
            curvature=stats.curvature + rows * bend,
        )

    def _squared_drift(self, stats: Statistics) -> np.ndarray:
        """(K,) the squared length of the gradient in each component's location."""
        return blocks.quadratic(stats.at.precision, stats.first)

    # A finished fit

    def predictive(self, at: Components, cell: np.ndarray) -> tuple[Self, Components]:
        separate = not (self.structure.has_matrices or self.structure.is_spherical)
        family = replace(
            self,
            pooled=(),
            resolution=None,
            independent_tails=separate and at.shape is None and at.dof is not None,
            cell=cell if cell.any() else None,
        )
        return family, predictive.integrated(at)

    def draw(self, terms: Components, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return predictive.draw(terms, z, self.independent_tails, rng)

    def moments(self, terms: Components) -> tuple[np.ndarray, np.ndarray]:
        """A Student-t gives its scale matrix."""
        return terms.mean.copy(), blocks.dense(terms.scale_blocks())

    def covariances(self, terms: Components) -> Covariances:
        return Covariances(terms.scale_blocks())

    def degrees_of_freedom(self, at: Components) -> np.ndarray | None:
        return None if at.shape is None else 2 * at.shape

    def cdf(
        self, at: Components, direction: np.ndarray, values: np.ndarray, extras: dict[str, Any]
    ) -> np.ndarray | None:
        if "errors" in extras or (self.independent_tails and np.count_nonzero(direction) > 1):
            return None
        return predictive.cdf(at, direction, values)

    def widening(self, at: Components, distance: np.ndarray, other: np.ndarray) -> np.ndarray:
        if at.shape is None or self.independent_tails:
            return np.ones(distance.shape)
        return np.sqrt((2 * at.rate + distance) / (2 * at.rate + other))

    def condition(self, at: Components, row: np.ndarray) -> tuple[Self, Components]:
        return self._over(predictive.conditional(at, row, self.independent_tails), row)

    def marginal(self, at: Components, kept: np.ndarray) -> tuple[Self, Components]:
        scales = blocks.inverse(at.precision)
        scales = scales[:, kept] if self.block_size == 1 else scales[:, :, kept][..., kept]
        new = Components.gaussian(at.weight, at.mean[:, kept], blocks.inverse(scales))
        family, new = self._over(new, np.where(kept, np.nan, 0))
        noise = self.noise and self.noise.over(kept)
        return replace(family, noise=noise), new._replace(shape=at.shape, rate=at.rate)

    def _over(self, new: Components, row: np.ndarray) -> tuple[Self, Components]:
        """The family of components over the NaN cells of a row."""
        family = replace(
            self,
            n_columns=new.mean.shape[1],
            block_size=new.precision.shape[-1],
            noise=self.noise and self.noise.given(row),
            cell=None if self.cell is None else self.cell[np.isnan(row)],
        )
        return family, new


def _filled_to(n: int, values: Any) -> np.ndarray | None:
    return None if values is None else np.full(n, np.asarray(values, dtype=float))
