"""Own models whose rows differ, from the fit to prediction, NumPyro and a saved file."""

import runpy
from functools import cache, partial
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from numpyro.infer.util import compute_log_probs
from own_models import ROOT, dirichlet
from scipy import special, stats

import ppmix

RNG = np.random.default_rng(0)
N = 120
DOSE = RNG.uniform(1, 9, N)
WARD = np.array(["north", "south", "east"])[np.arange(N) % 3]
Z = RNG.integers(2, size=N)
Y = np.array([-2, 3])[Z] * (DOSE - DOSE.mean()) + 2 * (WARD == "south") + RNG.normal(0, 0.3, N)
FITTED = {"covariates": DOSE, "groups": WARD}
NEW = {"covariates": np.array([12.0, 11.0]), "groups": ["south", "east"]}
NEW_Y = np.array([23.0, -12.0])


def wards(x, k, covariates, groups, sd=0.3):
    weights = dirichlet(k)
    slope = numpyro.sample("slope", dist.Normal(0, 5).expand([k]))
    shift = numpyro.sample("shift", dist.Normal(0, 5).expand([groups.max() + 1]))
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        line = shift[groups] + slope[z] * (covariates - covariates.mean())
        numpyro.sample("y", dist.Normal(line, sd), obs=x)


def closed(x, k, dose=DOSE):
    wards(x, k, dose, np.unique(WARD, return_inverse=True)[1])


def closed_over(x, k):
    closed(x, k)


@cache
def fitted(model):
    return ppmix.fit(Y, model, "map", n_components=2, init=Z, **(FITTED if model is wards else {}))


def save(fit, path):
    """Without its intervals, whose draws take long."""
    with mock.patch("ppmix._storage.saving.marginals_to_save", return_value=None):
        fit.save(path)


def by_hand(fit, y, covariates, groups):
    values = fit.parameters
    shift = values["shift"][[fit.density.extras.groups.index(name) for name in groups]]
    lines = shift[:, None] + values["slope"] * (covariates - DOSE.mean())[:, None]
    return special.logsumexp(stats.norm.logpdf(y[:, None], lines, 0.3), 1, values["weights"])


def test_new_rows_are_scored_with_the_fitted_centre_and_their_groups_parameters():
    fit = fitted(wards)
    np.testing.assert_allclose(np.sort(fit.parameters["slope"]), [-2, 3], atol=0.05)
    np.testing.assert_allclose(fit.score_samples(NEW_Y, **NEW), by_hand(fit, NEW_Y, **NEW))
    with pytest.raises(ValueError, match="pass groups="):
        fit.predict(NEW_Y, covariates=NEW["covariates"])
    with pytest.raises(ValueError, match="group of row 1 was not fitted"):
        fit.predict(NEW_Y, **NEW | {"groups": ["south", "west"]})


def test_the_numpyro_model_takes_the_three_keywords():
    fit = fitted(wards)
    values = fit.parameters

    @jax.jit
    def densities(y, covariates):
        given = NEW | {"covariates": covariates}
        return compute_log_probs(fit.model, (y,), given, values, sum_log_prob=False)[0]["y"]

    expected = by_hand(fit, NEW_Y, **NEW)
    np.testing.assert_allclose(densities(NEW_Y, NEW["covariates"]), expected, rtol=1e-3)
    draw = Predictive(fit.model, guide=fit.guide, num_samples=3)
    assert jax.eval_shape(partial(draw, **NEW), jax.random.key(0))["y"].shape == (3, 2)
    assert jax.eval_shape(draw, jax.random.key(0))["y"].shape == (3, N)


def test_a_saved_fit_needs_only_its_function_and_knows_it(tmp_path):
    fit = fitted(wards)
    save(fit, tmp_path / "fit")
    loaded = ppmix.load(tmp_path / "fit", wards)
    np.testing.assert_allclose(loaded.score_samples(NEW_Y, **NEW), by_hand(fit, NEW_Y, **NEW))
    with pytest.raises(ValueError, match=r"not the model that was fitted.*site 'y'"):
        ppmix.load(tmp_path / "fit", partial(wards, sd=0.4))
    with pytest.raises(ValueError, match="pass covariates="):
        loaded.model(Y)


def test_a_model_that_closes_over_its_rows_scores_those_alone(tmp_path):
    fit = fitted(closed_over)
    save(fit, tmp_path / "fit")
    expected = fitted(wards).score_samples(Y, **FITTED)
    for one in (fit, ppmix.load(tmp_path / "fit", closed_over)):
        np.testing.assert_allclose(one.score_samples(Y), expected, atol=0.01)
        with pytest.raises(ValueError, match=r"closes over.*covariates="):
            one.predict(Y[::-1])
    with pytest.raises(ValueError, match=r"not the model that was fitted.*row constant"):
        ppmix.load(tmp_path / "fit", partial(closed, dose=DOSE[::-1]))


#: The values from which each example draws its rows, and how far a fit to 500 may be from them.
EXAMPLES = {
    "regressions": ("slope", [-1, 2], 0.1),
    "negative_binomial": ("mean", [4, 60], 3),
    "wind_directions": ("direction", [0.8, 3.0], 0.1),
    "censored": ("mean", [1.5, 3.9], 0.1),
    "skewed": ("share", [0.2], 0.05),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_recovers_what_drew_its_rows(name):
    fit = runpy.run_path(str(ROOT / "models" / f"{name}.py"), run_name="__main__")["fit"]
    site, truth, error = EXAMPLES[name]
    np.testing.assert_allclose(np.sort(fit.parameters[site].ravel()), truth, atol=error)
