"""Own models of angles, whose range has two ends that meet, and of counts out of a total."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special

import ppmix


def test_a_direction_may_lie_where_its_range_ends():
    def model(x, k):
        direction = numpyro.sample("direction", dist.Uniform(-np.pi, np.pi).expand([k]))
        mixing = dist.Categorical(np.full(k, 1 / k))
        numpyro.sample("x", dist.MixtureSameFamily(mixing, dist.VonMises(direction, 5.0)), obs=x)

    half = np.random.default_rng(0).vonmises(np.pi, 5, 25)
    x = np.r_[half, -half]
    fit = ppmix.fit(x, model, n_components=1)
    # The posterior is von Mises around pi.
    concentration = -5 * np.cos(x).sum()
    exact = np.log(special.i0(concentration)) - len(x) * np.log(2 * np.pi * special.i0(5))
    assert fit.log_evidence == pytest.approx(exact, abs=0.02)
    (direction,) = fit.parameters["direction"]
    assert abs(direction) == pytest.approx(np.pi, abs=0.01)
    ends = fit.intervals(0.9).parameters["direction"][0] - np.sign(direction) * np.pi
    np.testing.assert_allclose(ends * concentration**0.5, [-1.645, 1.645], atol=0.15)


def test_a_binomial_draws_from_totals_that_are_covariates():
    def model(x, k, covariates):
        chance = numpyro.sample("chance", dist.Beta(1, 1).expand([k]))
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Categorical(np.full(k, 1 / k)))
            numpyro.sample("x", dist.Binomial(covariates, chance[z]), obs=x)

    totals = np.arange(20, 60, 2)
    fit = ppmix.fit(totals // 2, model, "map", n_components=1, covariates=totals)
    few, many = fit.sample(2, seed=0, covariates=[1, 10_000]).ravel()
    assert few in (0, 1) and many == pytest.approx(5000, abs=200)


def test_compare_says_when_only_one_fit_discounts_copies():
    x = np.r_[np.random.default_rng(1).normal(size=100), np.full(60, 0.3)]
    fits = [ppmix.fit(x, n_components=1, weighting=kind) for kind in ("counts", None)]
    with pytest.raises(ValueError, match=r"only 1 discounts.*weighting='counts'"):
        ppmix.compare(fits)
