"""On short tables, the default fit checks its full matrices against a tied one."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score as ari

import ppmix
from ppmix.models import dnw


def chained(seed, n, d, k):
    """Clusters 8 standard deviations apart, in columns that are correlated like a time series."""
    rng = np.random.default_rng(seed)
    z = np.arange(n) % k
    means = np.linalg.qr(rng.normal(size=(d, k)))[0].T * 8 / np.sqrt(2)
    lags = np.abs(np.subtract.outer(np.arange(d), np.arange(d)))
    return (means[z] + rng.normal(size=(n, d))) @ np.linalg.cholesky(0.9**lags).T, z


@pytest.mark.parametrize("n, d, k", [(300, 28, 3), (160, 20, 2), (300, 28, 4), (700, 40, 3)])
def test_clusters_that_full_matrices_merge_are_found(n, d, k):
    x, z = chained(0, n, d, k)
    found, full = ppmix.fit(x), ppmix.fit(x, dnw())
    assert full.n_components < k == found.n_components
    assert ari(z, found.predict(x)) > 0.97
    assert found.converged and found.log_evidence > full.log_evidence
    assert "covariance='tied' was chosen" in found.notes[-1]


@pytest.mark.parametrize("flaw", ["outliers", "gaps", "text", "groups", "errors", "covariates"])
def test_so_they_are_in_tables_that_are_not_plain(flaw, rng):
    x, z = chained(1, 300, 24, 3)
    x, extras = pd.DataFrame(x).add_prefix("x"), {}
    if flaw == "outliers":
        x.iloc[:3] += rng.normal(0, 30, (3, 24))
    elif flaw == "gaps":
        x = x.mask(rng.random(x.shape) < 0.03)
    elif flaw == "text":
        x["site"] = rng.choice(["north", "south"], len(x))
    elif flaw == "groups":
        extras["groups"] = rng.integers(2, size=len(x))
    elif flaw == "errors":
        extras["errors"] = rng.uniform(0.02, 0.1, x.shape)
        x += rng.normal(0, extras["errors"])
    else:
        extras["covariates"] = rng.normal(size=(len(x), 1))
        x += extras["covariates"]
    assert ari(z, ppmix.fit(x, **extras).predict(x, **extras)) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_one_skewed_cluster_is_not_tiled(seed):
    rng = np.random.default_rng(seed)
    x = rng.gamma(3, size=(600, 5)) @ rng.normal(size=(5, 24)) + rng.normal(size=(600, 24))
    full = ppmix.fit(x, dnw())
    assert ppmix.fit(x, dnw(covariance="tied")).n_components > full.n_components
    assert ppmix.fit(x).log_evidence == full.log_evidence


def test_nor_is_one_with_a_long_tail_that_tiles_would_fit_far_better(rng):
    x = rng.gamma(1.5, size=(1200, 10)) @ rng.normal(0, 2, (10, 32)) + rng.normal(size=(1200, 32))
    full, tiled = ppmix.fit(x, dnw()), ppmix.fit(x, dnw(covariance="tied"))
    assert tiled.log_evidence > full.log_evidence + 0.3 * len(x)
    assert ppmix.fit(x).log_evidence == full.log_evidence


def test_unlike_clusters_keep_their_own_matrices(rng):
    z = np.arange(600) % 3
    x = np.einsum("nr,nrd->nd", rng.normal(size=(600, 6)), rng.normal(size=(3, 6, 20))[z])
    x += rng.normal(size=x.shape)
    assert ppmix.fit(x).log_evidence == ppmix.fit(x, dnw()).log_evidence
