"""A guide as a description of the values as recorded: without the dither that it was fitted to."""

from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ppmix._util import blocks
from ppmix.distributions import dither
from ppmix.guides import Components, Guide


@runtime_checkable
class WishartPrior(Protocol):
    """A factor whose precisions have the prior Wishart(dof, narrowing x scatter)."""

    @property
    def dof(self) -> float | np.ndarray: ...

    @property
    def normalised(self) -> bool: ...

    @property
    def narrowing(self) -> np.ndarray | None: ...


def inverse_scales(at: Components) -> np.ndarray:
    """(K, B, b, b) inverse scale matrices: T for a Gaussian, and T E[u] for a Student-t."""
    if at.shape is None:
        return at.precision
    return at.precision * (at.shape / at.rate)[:, None, None, None]


class Recorded(NamedTuple):
    """A guide, with what it takes to remove its dither.

    Each component is narrowed about its mean by a linear map. For a Normal-Wishart, that gives
    the posterior with the same assignments and the dither's share taken out of the scatter.
    """

    guide: Guide
    counts: np.ndarray  # (K,) the rows in each component
    observed: np.ndarray | None  # (K, d) the share of them with each cell; None if all have it
    steps: np.ndarray | None  # (d,) of the dither to remove

    @property
    def of_amounts(self) -> "Recorded":
        """That of the weights and the numeric columns alone, which there must be."""
        if (kinds := self.guide.observation.kinds) is None:
            return self
        observed = None if self.observed is None else self.observed[:, kinds.numeric]
        steps = None if self.steps is None else self.steps[kinds.numeric]
        return Recorded(self.guide.of_amounts, self.counts, observed, steps)

    def components(self) -> Components:
        """The guide's expectations."""
        at = self.guide.components()
        if self.steps is None:
            return at
        if self.guide.observation.kinds is not None:
            return at._replace(numeric=self.of_amounts.components())
        precision = dither.narrowed(at.precision, self.undithering(inverse_scales(at)))
        gain = (blocks.log_det(precision) - blocks.log_det(at.precision)).sum(1)
        return at._replace(precision=precision, log_det=at.log_det + gain)

    def undithering(self, precision: np.ndarray, of_prior: bool = False) -> np.ndarray:
        """The (K, B, b, b) maps, for components whose scale matrices have these inverses.

        Of n rows, m observe a column. Each row added r to its scatter, and a prior of v rows adds
        the whole column's R if it was learned. So the dither's share is (n r + v R) / (m + v).
        """
        size = precision.shape[-1]
        if self.steps is None:
            return np.broadcast_to(blocks.identity(size), precision.shape)
        counts = np.zeros_like(self.counts) if of_prior else self.counts
        added = self._pooled(counts[:, None] * self.steps**2 / 12)
        prior = self.guide.factor("components")
        prior_rows = 1e-9
        if isinstance(prior, WishartPrior) and prior.normalised:
            prior_rows = float(np.mean(prior.dof))
            if "scatter" in prior.learned:
                whole = self.cell**2 / 12
                if self.guide.structured.structure.is_spherical:
                    whole = whole.mean()
                narrowing = 1 if prior.narrowing is None else prior.narrowing[:, None]
                added = added + narrowing * prior_rows * whole
        rows = self._pooled(counts[:, None] * self.shares) + prior_rows
        # A column that is constant in a component keeps the variance of one row a step away.
        least = np.minimum(12 / rows.max(1), 1)[:, None, None]
        return dither.undithering(np, precision, blocks.from_diagonal(added / rows, size), least)

    @property
    def shares(self) -> np.ndarray:
        """`observed`, always as a (K, d) array."""
        shape = (len(self.counts), self.guide.observation.n_columns)
        return np.ones(shape) if self.observed is None else self.observed

    @property
    def cell(self) -> np.ndarray:
        """(d,) the steps of one observed cell. `steps` spreads their dither over all cells."""
        if self.steps is None:
            return np.zeros(self.guide.observation.n_columns)
        share = np.average(self.shares, axis=0, weights=self.counts + 1e-9)
        return self.steps / np.sqrt(np.maximum(share, 1e-9))

    def unobserved_rows(self) -> np.ndarray:
        """(K, d) how many of the rows behind each variance lack its cell."""
        return self._pooled(self.counts[:, None] * (1 - self.shares))

    def _pooled(self, sums: np.ndarray) -> np.ndarray:
        """(K, d) sums, added up wherever the structure shares a variance."""
        shared_axes = self.guide.structured.structure.shared_axes
        return np.broadcast_to(sums.sum(shared_axes, keepdims=True), sums.shape)
