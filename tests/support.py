"""Data and references that several test files use."""

import jax
import numpy as np
from numpyro.infer import Trace_ELBO
from scipy.special import multigammaln

from ppmix._sweep.data_pass import MOST_EAGER_ROWS

MANY = MOST_EAGER_ROWS + 832  # rows enough for the compiled pass
TRIANGLE = np.array([[0.0, 0.0], [8.0, 0.0], [4.0, 7.0]])


def blobs(n=300, centres=TRIANGLE, seed=0, df=None):
    """Unit clusters of equal size, and each row's cluster."""
    rng = np.random.default_rng(seed)
    centres = np.asarray(centres, dtype=float)
    z = rng.permutation(np.arange(n) % len(centres))
    scale = 1 if df is None else np.sqrt(df / rng.chisquare(df, (n, 1)))
    return centres[z] + scale * rng.standard_normal((n, centres.shape[1])), z


def with_holes(x, share=0.2, seed=1):
    return np.where(np.random.default_rng(seed).random(x.shape) < share, np.nan, x)


def exact_evidence(x, mean, mean_precision, dof, scatter):
    """ln p(x) for one Gaussian under a Normal-Wishart prior."""
    n, d = x.shape
    centred, gap = x - x.mean(0), x.mean(0) - mean
    after = scatter + centred.T @ centred
    after = after + mean_precision * n / (mean_precision + n) * np.outer(gap, gap)
    return (
        d / 2 * (np.log(mean_precision / (mean_precision + n)) - n * np.log(np.pi))
        + (dof * np.linalg.slogdet(scatter)[1] - (dof + n) * np.linalg.slogdet(after)[1]) / 2
        + multigammaln((dof + n) / 2, d)
        - multigammaln(dof / 2, d)
    )


def numpyro_elbo(fit, x, explicit=True, draws=400):
    """NumPyro's own estimate of a fit's ELBO, and its standard error."""

    def one(key):
        return -Trace_ELBO().loss(key, {}, fit.model, fit.guide, x, explicit=explicit)

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.PRNGKey(0), draws)
        values = np.asarray(jax.jit(lambda keys: jax.lax.map(one, keys))(keys))
    return values.mean(), values.std() / np.sqrt(draws)
