"""Every route through the data pass gives the statistics of a plain loop over the rows."""

import numpy as np
import pytest
from scipy.special import digamma, logsumexp
from scipy.stats import multivariate_normal, multivariate_t
from support import with_holes

from ppmix import blocks
from ppmix.data.rows import Rows
from ppmix.engine import geometry, kernel, programs, slabs
from ppmix.engine.data_pass import DataPass
from ppmix.guides import Components, Observation

K, D = 3, 5


def by_hand(x, weight, at):
    covariances = blocks.dense(blocks.inverse(at.precision))
    logits, sums = np.zeros((len(x), K)), [np.zeros(s) for s in (K, K, (K, D), (K, D, D), K)]
    for n, row in enumerate(x):
        o, terms = ~np.isnan(row), []
        for k, (mean, cov) in enumerate(zip(at.mean, covariances)):
            gain = np.linalg.solve(cov[o][:, o], cov[o]).T
            offset, left = gain @ (row - mean)[o], cov - gain @ cov[o]
            if at.shape is None:
                density, scale, log_scale = multivariate_normal(mean[o], cov[o][:, o]), 1, 0
            else:
                density = multivariate_t(mean[o], cov[o][:, o], df=2 * at.shape[k])
                shape = at.shape[k] + o.sum() / 2
                rate = at.rate[k] + offset @ np.linalg.solve(cov, offset) / 2
                scale, log_scale = shape / rate, digamma(shape) - np.log(rate)
            logits[n, k] = at.log_weight[k] + density.logpdf(row[o])
            terms.append(
                (1, scale, scale * offset, scale * np.outer(offset, offset) + left, log_scale)
            )
        for k, r in enumerate(weight[n] * np.exp(logits[n] - logsumexp(logits[n]))):
            for total, term in zip(sums, terms[k]):
                total[k] += r * term
    return logits, sums


@pytest.mark.parametrize(
    "layout", [slabs.EAGER, programs.compiled_layout()], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("size", [D, 1], ids=["full", "diagonal"])
@pytest.mark.parametrize(
    ("route", "student"),
    [("expanded", False), ("centred", True), ("holes", False), ("holes", True)],
)
def test_statistics(layout, size, route, student, rng, monkeypatch):
    x, weight = 2 * rng.standard_normal((300, D)) + 50, rng.random(300)
    if route == "holes":
        x = with_holes(x, 0.15)
        x[:70] = np.where([0, 1, 0, 1, 0], np.nan, 49 + rng.standard_normal((70, D)))
    if route == "centred":
        monkeypatch.setattr(geometry, "_MOST_CANCELLATION", 0)
    root = rng.standard_normal((K, D, D))
    precision = blocks.from_dense(root @ root.mT / 10 + np.eye(D) / 4, size)
    at = Components.gaussian(np.array([0.2, 0.3, 0.5]), 50 + rng.standard_normal((K, D)), precision)
    if student:
        at = at._replace(shape=np.array([1.5, 3, 20]), rate=np.array([1.5, 3, 20]))
    data = DataPass(
        Rows(x, weight), Observation(D, size, (), None, None), layout._replace(common_rows=32)
    )

    logits, (count, pull, first, second, log_scale) = by_hand(x, weight, at)
    stats = data(at)
    np.testing.assert_allclose(data.each_row(at, kernel.log_joint), logits, atol=1e-10)
    assert stats.value == pytest.approx(weight @ logsumexp(logits, axis=1), abs=1e-9)
    np.testing.assert_allclose(stats.count, count, atol=1e-10)
    np.testing.assert_allclose(stats.pull, pull, atol=1e-10)
    np.testing.assert_allclose(stats.first, first, atol=1e-9)
    np.testing.assert_allclose(stats.second, blocks.from_dense(second, size), atol=1e-9)
    if student:
        np.testing.assert_allclose(stats.log_scale, log_scale, atol=1e-9)
