"""Gaussian components under a Normal-Wishart prior, with their parameters integrated out."""

from dataclasses import replace
from typing import Self

import numpy as np

from ppmix._fitted.declaration import Declaration
from ppmix._k_posterior.components import Clusters
from ppmix._reading.tracing import accounted, run_model
from ppmix._util import blocks
from ppmix._util.isolation import scoped
from ppmix.data.rows import Rows
from ppmix.families.elliptical.records import Components, Statistics
from ppmix.guides import Dirichlet, EqualWeights, NormalWishart, wishart
from ppmix.guides.trace import changed

_TOLERANCE = 1e-6


class Collapsed:
    """A `ComponentSampler`. A cluster's kind is the fitted component whose narrowing it has."""

    n_parameters = 0

    def __init__(
        self,
        prior: NormalWishart,
        x: np.ndarray,
        resolution: np.ndarray | None,
        rng: np.random.Generator,
    ) -> None:
        self.prior = prior
        self.x = np.asfortranarray(x)
        self.rng = rng
        self.narrowing = np.ones(1) if prior.narrowing is None else prior.narrowing
        self.n_kinds = len(self.narrowing)
        n, d = x.shape
        variance = np.zeros(d) if resolution is None else resolution**2 / 12 + np.zeros(d)
        self.dither = blocks.from_diagonal(variance, prior.size)
        self.cost = 1e-5 + 1e-9 * (n * (60 + d * (20 + prior.size)) + 150 * d * prior.size)

    @classmethod
    def of(
        cls, declaration: Declaration, rows: Rows, most: int, rng: np.random.Generator
    ) -> Self | None:
        """None unless the model has one such prior for every component, whatever K is."""
        guide = declaration.guide
        priors = [f for f in guide.factors if f.roles != ("weights",)]
        prior = priors[0]
        if len(priors) > 1 or type(prior) is not NormalWishart:
            return None
        if not prior.is_exchangeable or prior.structure.is_tied or np.ndim(prior.dof):
            return None
        if rows.extras or np.isnan(rows.x).any():
            return None
        if not all(_holds_at(declaration, prior, k) for k in sorted({2, 3, max(most, 2)})):
            return None
        return cls(prior, rows.x, guide.observation.resolution, rng)

    def propose(self, clusters: Clusters, is_new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With q the posterior, the weight is the evidence of a cluster's n rows. For Z the
        Wishart's normaliser, it is

            Z(dof_n, scatter_n) / Z(dof, scatter)  (beta / beta_n)^(d / 2)  (2 pi)^(-n d / 2)
        """
        prior, d = self.prior, self.x.shape[1]
        beta, scatter = prior.own_prior(self.narrowing[clusters.kind])
        _, beta_n, dof_n, scatter_n = self._posterior(clusters)
        by_block = wishart.log_normaliser(dof_n, blocks.log_det(scatter_n), prior.size)
        by_block -= wishart.log_normaliser(prior.dof, blocks.log_det(scatter), prior.size)
        by_mean = d / 2 * (np.log(beta / beta_n) - clusters.counts * wishart.LOG_2PI)
        return clusters.theta, by_block.sum(1) + by_mean

    def step(self, clusters: Clusters, is_warming: bool) -> np.ndarray:
        return clusters.theta

    def from_prior(self, chain: np.ndarray, kind: np.ndarray) -> np.ndarray:
        return np.zeros((len(chain), 0))

    def log_densities(self, clusters: Clusters) -> np.ndarray:
        """At T = R R' and mean = mean_n + R'^-1 e / sqrt(beta_n), with R by Bartlett's method."""
        size, (n, d) = self.prior.size, self.x.shape
        mean, beta, dof, scatter = self._posterior(clusters)
        diagonal = np.sqrt(self.rng.chisquare(dof[..., None] - np.arange(size)))
        bartlett = np.tril(self.rng.standard_normal(scatter.shape), -1)
        bartlett += diagonal[..., None] * blocks.identity(size)
        root = np.linalg.cholesky(blocks.inverse(scatter)) @ bartlett
        root = np.broadcast_to(root, (len(mean), d // size, size, size))
        offsets = self.x.T - mean[:, :, None]
        widths = blocks.diagonal(root)
        white = widths[:, :, None] * offsets if size == 1 else root[:, 0].mT @ offsets
        white -= (self.rng.standard_normal(mean.shape) / np.sqrt(beta)[:, None])[:, :, None]
        rounding = (root * (self.dither @ root)).sum((1, 2, 3))
        constant = np.log(widths).sum(1) - (rounding + d * wishart.LOG_2PI) / 2
        return constant[:, None] - np.einsum("kdn,kdn->kn", white, white) / 2

    def _posterior(
        self, clusters: Clusters
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The (B, d) mean_n, (B,) beta_n, (B, blocks) dof_n and (B, blocks, b, b) scatter_n."""
        prior = self.prior
        count = clusters.counts.astype(float)
        member = clusters.member.astype(float)
        is_empty = (count == 0)[:, None]
        centre = np.where(is_empty, prior.mean, member @ self.x / np.maximum(count, 1)[:, None])
        offsets = (self.x.T - centre[:, :, None]) * member[:, None]
        offsets = offsets.reshape(len(count), -1, prior.size, len(self.x))
        second = offsets @ offsets.mT + count[:, None, None, None] * self.dither
        at = Components(count, count, centre, second, count, count)  # only its mean is read
        stats = Statistics(at, count, count, count, count, np.zeros_like(centre), second, 0.0, 0.0)
        mean, beta, scatter = prior.updated(stats, self.narrowing[clusters.kind])
        return mean, beta, prior.dof + prior.rows_per_block(count), scatter


def _holds_at(declaration: Declaration, prior: NormalWishart, k: int) -> bool:
    """Whether the model, at this K and without a narrowing, has the prior that was fitted."""
    plain = replace(prior, q=prior.q._replace(narrowing=None))
    with scoped():
        run = run_model(declaration.function, declaration.x, k, 0, plain.params())
        weights = Dirichlet.recognise(run.trace) or EqualWeights.recognise(run.trace)
        read = NormalWishart.recognise(run.trace)
    if (
        weights is None
        or read is None
        or set(run.sites) != accounted(weights, read) | {*run.params}
    ):
        return False
    return not changed(read.hyper_parameters(), plain.hyper_parameters(), _TOLERANCE)
