"""Covariates and known errors, for the components of any built-in model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from ppmix.data.summary import Summary
from ppmix.distributions import LinearLowRankMixture, LinearMixture, LowRankMixture, Slopes
from ppmix.families.records import Array

_LOG_MEAN_SD = 2.0


def as_columns(values: Any) -> Array:
    """Covariates or errors as an array with at least two axes. They may be traced."""
    values = values if isinstance(values, jax.Array) else np.asarray(values, dtype=float)
    return values[:, None] if values.ndim == 1 else values


def with_extras(
    mixture: Any,
    summary: Summary,
    slope_precision: Callable[[], Array],
    covariates: Array = None,
    errors: Array = None,
) -> Any:
    """The mixture of rows that have the summary's covariates and errors; itself if it has neither.

    With covariates c, component k's mean becomes means_k + coefficients_k (c - their centre). On
    the whitened covariates, each column of slopes is Normal(0, (slope_precision T_k)^-1). For
    factor analysers, T_k is that of what the factors leave, 1 / psi, and those that share their
    loadings share their slopes too.

    Args:
        slope_precision: gives one number or K, or None for a flat prior.
        covariates, errors: as `Rows` has them. Without them, a row lies at the covariates' centre
            and has no error.
    """
    basis = summary.basis
    if basis is None and not summary.has_errors:
        return mixture
    has_factors = isinstance(mixture, LowRankMixture)
    is_tied = has_factors and np.ndim(mixture.loadings) == 2
    k, d = np.shape(mixture.means)
    coefficients: Array = None
    if basis is not None:
        precision = slope_precision()
        precisions = mixture.precisions[None] if has_factors else mixture.precisions
        if precision is not None:
            precision = precision * np.ones(1 if is_tied else k)
        elif len(precisions) < k:
            precisions = precisions * np.ones((k, *(1,) * (precisions.ndim - 1)))
        prior = Slopes(precisions, precision, basis, np.sqrt(summary.spread))
        coefficients = numpyro.sample("shared_coefficients" if is_tied else "coefficients", prior)
        if is_tied:
            coefficients = numpyro.deterministic("coefficients", coefficients.repeat(k, 0))
        numpyro.deterministic("intercepts", mixture.means - coefficients @ basis.centre)
    if summary.has_errors and errors is None:
        errors = np.zeros((1 if covariates is None else len(covariates), d))
    linear = LinearLowRankMixture if has_factors else LinearMixture
    return linear(mixture, coefficients, basis, covariates, errors)


def sample_predictors(summary: Summary, k: int, covariates: Array = None) -> tuple[Array, Array]:
    """The (K, m) log rates and log odds, and their (n, K, m) shifts, for `LogLinearMixture`.

        log_means_kj ~ Normal(that of the whole table, 2)

    They hold at the covariates' centre, and each slope on a whitened covariate is Normal(0, 1).
    """
    kinds, basis = summary.kinds, summary.basis
    assert kinds is not None and basis is not None
    # A column of zeros has a mean too.
    typical = [np.log(summary.centre[kinds.counts] + 0.5 / summary.total)]
    if kinds.categories is not None:
        typical += [np.log(one.share[1:] / one.share[0]) for _, one in kinds.categories.each()]
    centre = np.concatenate(typical)
    m = len(centre)
    prior = dist.Normal(centre, _LOG_MEAN_SD).expand((k, m))
    log_means: Array = numpyro.sample("log_means", prior.to_event(2))
    coefficients: Array = numpyro.sample(
        "coefficients", Slopes(np.ones((1, m)), np.ones(k), basis, np.ones(m))
    )
    numpyro.deterministic("intercepts", log_means - coefficients @ basis.centre)
    if covariates is None:
        return log_means, np.zeros((1, k, m))
    return log_means, (basis.slopes(coefficients) @ basis.whitened(covariates).T).transpose(2, 0, 1)
