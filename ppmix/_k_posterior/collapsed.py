"""Gaussian components under a Normal-Wishart prior, with their parameters integrated out."""

from dataclasses import replace

import numpy as np

from ppmix._k_posterior.components import Clusters
from ppmix._k_posterior.declared import Declared
from ppmix._reading.tracing import accounted, run_model
from ppmix._util import blocks
from ppmix._util.isolation import scoped
from ppmix.families.elliptical.records import Components, Statistics
from ppmix.guides import Dirichlet, EqualWeights, NormalWishart, wishart
from ppmix.guides.trace import changed

_TOLERANCE = 1e-6
_TINY = 1e-100  # keeps a chi-square of nearly no degrees of freedom from being 0


class Collapsed:
    """A `ComponentSampler`. Each chain has its own values for the missing cells.

    Args:
        completed: (chains, N, d) the rows, with first values for their `missing` cells.
        resolution: (d,) the steps of the model's dither, if it has one.
    """

    n_parameters = 0

    def __init__(
        self,
        prior: NormalWishart,
        completed: np.ndarray,
        missing: np.ndarray,
        resolution: np.ndarray | None,
        rng: np.random.Generator,
    ) -> None:
        self.prior = prior
        self.columns = completed.mT.copy()
        self.missing = missing.T
        self.rng = rng
        self.narrowing = np.ones(1) if prior.narrowing is None else prior.narrowing
        self.n_kinds = len(self.narrowing)
        n, d = missing.shape
        variance = np.zeros(d) if resolution is None else resolution**2 / 12 + np.zeros(d)
        self.dither = blocks.from_diagonal(variance, prior.size)
        self.cost = 1e-5 + 1e-9 * (n * (80 + d * (8 + prior.size)) + 150 * d * prior.size)

    def propose(self, clusters: Clusters, is_new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With q the posterior, the weight is the evidence of a cluster's n rows. For Z the
        Wishart's normaliser, it is

            Z(dof_n, scatter_n) / Z(dof, scatter)  (beta / beta_n)^(d / 2)  (2 pi)^(-n d / 2)
        """
        prior = self.prior
        d = prior.n_columns
        beta, scatter = prior.own_prior(self.narrowing[clusters.kind])
        _, beta_n, dof_n, scatter_n = self._posterior(clusters)
        by_block = wishart.log_normaliser(dof_n, blocks.log_det(scatter_n), prior.size)
        by_block -= wishart.log_normaliser(prior.dof, blocks.log_det(scatter), prior.size)
        by_mean = d / 2 * (np.log(beta / beta_n) - clusters.counts * wishart.LOG_2PI)
        return clusters.theta, by_block.sum(1) + by_mean

    def step(self, clusters: Clusters, is_warming: bool) -> np.ndarray:
        """Draw each column's missing cells, given the rest of their rows."""
        if not self.missing.any():
            return clusters.theta
        mean, root = self._drawn(clusters)
        precision = blocks.dense(root @ root.mT)
        for j in np.flatnonzero(self.missing.any(1)):
            cluster, row = np.nonzero(clusters.member & self.missing[j])
            chain = clusters.chain[cluster]
            offsets = self.columns[chain, :, row] - mean[cluster]
            own = precision[cluster, j, j]
            regressed = np.vecdot(precision[cluster, j], offsets) / own
            self.columns[chain, j, row] += self.rng.standard_normal(len(row)) / own**0.5 - regressed
        return clusters.theta

    def from_prior(self, chain: np.ndarray, kind: np.ndarray) -> np.ndarray:
        return np.zeros((len(chain), 0))

    def log_densities(self, clusters: Clusters) -> np.ndarray:
        mean, root = self._drawn(clusters)
        offsets = self.columns[clusters.chain] - mean[:, :, None]
        widths = blocks.diagonal(root)
        white = widths[:, :, None] * offsets if self.prior.size == 1 else root[:, 0].mT @ offsets
        rounding = (root * (self.dither @ root)).sum((1, 2, 3))
        constant = np.log(widths).sum(1) - (rounding + mean.shape[1] * wishart.LOG_2PI) / 2
        return constant[:, None] - np.einsum("kdn,kdn->kn", white, white) / 2

    def _drawn(self, clusters: Clusters) -> tuple[np.ndarray, np.ndarray]:
        """From the posterior, (B, d) means and blocks R with T = R R', by Bartlett's method."""
        size = self.prior.size
        mean, beta, dof, scatter = self._posterior(clusters)
        diagonal = np.sqrt(self.rng.chisquare(dof[..., None] - np.arange(size)) + _TINY)
        bartlett = np.tril(self.rng.standard_normal(scatter.shape), -1)
        bartlett += diagonal[..., None] * blocks.identity(size)
        root = np.linalg.cholesky(blocks.inverse(scatter)) @ bartlett
        root = np.broadcast_to(root, (len(mean), mean.shape[1] // size, size, size))
        white = self.rng.standard_normal(mean.shape) / np.sqrt(beta)[:, None]
        return mean + blocks.apply(1 / root if size == 1 else np.linalg.inv(root.mT), white), root

    def _posterior(
        self, clusters: Clusters
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The (B, d) mean_n, (B,) beta_n, (B, blocks) dof_n and (B, blocks, b, b) scatter_n."""
        prior = self.prior
        count = clusters.counts.astype(float)
        member = clusters.member.astype(float)
        offsets = self.columns[clusters.chain]
        centre = (offsets @ member[:, :, None])[..., 0] / np.maximum(count, 1)[:, None]
        centre[count == 0] = prior.mean
        offsets -= centre[:, :, None]
        offsets *= member[:, None]
        offsets = offsets.reshape(len(count), -1, prior.size, member.shape[1])
        second = offsets @ offsets.mT + count[:, None, None, None] * self.dither
        at = Components(count, count, centre, second, count, count)  # only its mean is read
        stats = Statistics(at, count, count, count, count, np.zeros_like(centre), second, 0.0, 0.0)
        mean, beta, scatter = prior.updated(stats, self.narrowing[clusters.kind])
        return mean, beta, prior.dof + prior.rows_per_block(count), scatter


def conjugate_prior(declared: Declared, most: int) -> NormalWishart | None:
    """The prior of each component, if `Collapsed` can take it and it is the same at every K."""
    prior, *others = (f for f in declared.declaration.guide.factors if f.roles != ("weights",))
    if others or type(prior) is not NormalWishart or declared.rows.extras:
        return None
    if not prior.is_exchangeable or prior.structure.is_tied or np.ndim(prior.dof):
        return None
    if declared.n_noise and np.isnan(declared.rows.x).any():
        return None
    first, *later = (_read_at(declared, k) for k in (2, 3, most))
    if first is None or not first.is_exchangeable:
        return None
    for read in later:
        if read is None or changed(read.hyper_parameters(), first.hyper_parameters(), _TOLERANCE):
            return None
    return replace(first, q=prior.q)  # which holds the narrowing


def _read_at(declared: Declared, k: int) -> NormalWishart | None:
    """The prior at this K and without a narrowing, if the model has nothing else but weights."""
    declaration = declared.declaration
    with scoped():
        run = run_model(declaration.function, declaration.x, k, 0, declared.shared_params)
        weights = Dirichlet.recognise(run.trace) or EqualWeights.recognise(run.trace)
        read = NormalWishart.recognise(run.trace)
    if weights is None or read is None:
        return None
    return read if set(run.sites) == accounted(weights, read) | {*run.params} else None
