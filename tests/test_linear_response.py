"""Draws and intervals of every closed-form family, against likelihoods that are written here."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp, softmax, xlogy
from scipy.stats import beta, gamma, t

import ppmix
from ppmix._posterior import sampling
from ppmix.models import dnw, student_t

HELD = {"learn": False, "resolution": None}
rng = np.random.default_rng(0)
N = 600
GROUPS = np.arange(N) % 3
Z = (rng.random(N) < np.array([0.3, 0.5, 0.7])[GROUPS]).astype(int)
NOISE = rng.standard_normal((N, 2))
COVARIATES = np.column_stack([rng.uniform(3, 7, N), rng.random(N) < 0.3])
ERRORS = rng.lognormal(-0.3, 0.5, (N, 2))
CODES = (np.array([[0.7, 0.9], [0.1, 0.4]])[Z, None] < rng.random((N, 3, 1))).sum(2)
COUNTS = rng.poisson(np.array([2, 5])[Z]).astype(float)
COUNTS[:60] = np.nan
AMOUNTS = 3.2 * Z + NOISE[:, 0]
TABLE = pd.DataFrame(np.array(list("abc"))[CODES]).assign(y=AMOUNTS - 2 * Z, n=COUNTS)
LINES = (1 - 2 * Z) * 1.5 * (COVARIATES[:, 0] - 5) + COVARIATES[:, 1] + NOISE[:, 0]
BLURRED = np.array([[0, 0], [4.5, 1]])[Z] + NOISE + ERRORS * rng.standard_normal((N, 2))
BLURRED[::5, 1] = np.nan


def log_normal(x, means, variances):
    return -((x - means) ** 2 / variances + np.log(2 * np.pi * variances)) / 2


def one_column(sites, x, shift=0):
    """(S, K, N), as are the next four."""
    return log_normal(x, sites["means"] + shift, 1 / sites["precisions"][..., 0])


def of_groups(sites):
    return one_column(sites, AMOUNTS) + np.log(sites["group_weights"][:, GROUPS].mT)


def of_table(sites):
    levels = np.log(sites["probabilities_3"])[:, :, np.arange(3), CODES].sum(3)
    counts = np.nan_to_num(xlogy(COUNTS, sites["rates"]) - sites["rates"])
    counts -= np.array([np.log(np.arange(1, n + 1)).sum() for n in np.nan_to_num(COUNTS)])
    return one_column(sites, TABLE.y.to_numpy()) + levels + counts


def of_lines(sites):
    shift = sites["coefficients"][:, :, 0] @ (COVARIATES - COVARIATES.mean(0)).T
    return one_column(sites, LINES, shift)


def of_blurred(sites):
    covariances = np.linalg.inv(sites["precisions"])[..., None]
    first = covariances[:, :, 0, 0] + ERRORS[:, 0] ** 2
    slope = covariances[:, :, 0, 1] / first
    second = covariances[:, :, 1, 1] + ERRORS[:, 1] ** 2 - slope**2 * first
    offset = BLURRED.T - sites["means"][..., None]
    given_first = log_normal(offset[:, :, 1], slope * offset[:, :, 0], second)
    return log_normal(offset[:, :, 0], 0, first) + np.nan_to_num(given_first)


CASES = {
    "groups": (AMOUNTS, dnw(**HELD), {"groups": GROUPS}, of_groups),
    "kinds": (TABLE, dnw(**HELD, kinds={"n": "count"}), {}, of_table),
    "covariates": (LINES, dnw(**HELD), {"covariates": COVARIATES}, of_lines),
    "errors": (BLURRED, dnw(**HELD), {"errors": ERRORS}, of_blurred),
}


@cache
def fitted(name, k=2):
    x, model, extras, _ = CASES[name]
    return ppmix.fit(x, model, n_components=k, init=Z % k, **extras)


@cache
def weighted(name, k=2, n=2000):
    """The default approximation's draws, and their log importance weights."""
    x, _, extras, log_joint = CASES[name]
    fit = fitted(name, k)
    rows = sampling.fitted_rows(fit, x, **extras)
    how = sampling.method(fit, "corrected")
    draws = sampling.independent_draws(fit, rows, how, n, np.random.default_rng(1))
    joint = log_joint(draws.sites) + np.log(draws.sites.get("weights", np.ones((1, 1))))[..., None]
    return draws.sites, draws.log_ratio + np.logaddexp.reduce(joint, axis=1).sum(1)


@pytest.mark.parametrize("name", ["groups", "kinds", "covariates"])
def test_the_draws_of_one_component_are_exact(name):
    np.testing.assert_allclose(weighted(name, k=1, n=20)[1], fitted(name, 1).elbo, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_draws_have_the_posteriors_spread(name):
    sites, log_weights = weighted(name)
    weights = softmax(log_weights)
    assert 1 / (weights @ weights) > 0.25 * len(weights)
    assert 0 < logsumexp(log_weights) - np.log(len(weights)) - fitted(name).elbo < 6
    for values in sites.values():
        variance = np.average((values - np.average(values, 0, weights)) ** 2, 0, weights)
        np.testing.assert_allclose(values.std(0), np.sqrt(variance), rtol=0.2)


@pytest.mark.parametrize("name", CASES)
def test_the_intervals_of_a_loaded_fit_are_those_of_the_draws(name, tmp_path):
    fit = fitted(name)
    fit.save(tmp_path / "fit")
    found = ppmix.load(tmp_path / "fit").intervals()
    np.testing.assert_equal(found._asdict(), fit.intervals()._asdict())
    assert found.parameters.keys() == fit.parameters.keys()
    for site, values in weighted(name)[0].items():
        ends = np.moveaxis(np.quantile(values, [0.05, 0.95], axis=0), 0, -1)
        assert found.parameters[site].shape == (*fit.parameters[site].shape, 2)
        assert (abs(found.parameters[site] - ends) < 0.2 * np.diff(ends)).all(), site
    for ends, estimate in ((found.means, fit.means), (found.sds, np.sqrt(fit.variances))):
        assert (ends[..., 0] < estimate).all() and (estimate < ends[..., 1]).all()


def test_distant_components_have_the_guides_own_intervals():
    flag = rng.random(N) < 0.2
    frame = pd.DataFrame({"y": NOISE[:, 0] + 50 * Z, "flag": flag, "n": COUNTS})
    fit = ppmix.fit(frame, dnw(**HELD, kinds={"n": "count"}), n_components=2, groups=GROUPS)
    found, ends = fit.intervals(), np.array([0.05, 0.95])
    for k in (0, 1):
        rows, counts = np.sum(k == Z), COUNTS[(k == Z) & ~np.isnan(COUNTS)]
        flags = beta(flag[k == Z].sum() + 1.4, (~flag[k == Z]).sum() + 2.6)
        np.testing.assert_allclose(found.means[k, 1], flags.ppf(ends), atol=0.004)
        rates = gamma(counts.sum() + 1, scale=1 / len(counts))
        np.testing.assert_allclose(found.means[k, 2], rates.ppf(ends), atol=0.03)
        y = frame.y[k == Z]
        means = t(rows - 1, y.mean(), y.std() / np.sqrt(rows))
        np.testing.assert_allclose(found.means[k, 0], means.ppf(ends), atol=0.02)
    held = np.sum(Z[GROUPS == 0])
    np.testing.assert_allclose(
        found.group_weights[0][1], beta(held, 200 - held).ppf(ends), atol=0.02
    )


def test_many_groups_that_differ_a_little_are_as_uncertain_as_they_are_varied():
    """Their scores show how varied they are. The learned concentration is far too high here."""
    rng = np.random.default_rng(2)
    weights = rng.beta(20, 20, 400)
    groups = np.arange(400).repeat(20)
    z = (rng.random(8000) < weights[groups]).astype(int)
    x = 2.5 * z + rng.standard_normal(8000)
    fit = ppmix.fit(x, groups=groups, n_components=2, init=z)
    low, high = np.array([ends[1] for ends in fit.intervals().group_weights.values()]).T
    scores = 4 * expit(2.5 * (x - 1.25)) - 2
    information = 20 * np.mean(scores**2)
    between = np.var(np.bincount(groups, scores) / information) - 1 / information
    assert np.mean(high - low) == pytest.approx(3.29 * np.sqrt(between), rel=0.1)


@pytest.mark.parametrize(
    ("model", "objective"),
    [(student_t(noise=True, covariance="diag"), "vb"), (dnw(covariance="tied"), "map")],
)
def test_all_of_it_at_once(model, objective):
    frame = TABLE.drop(columns="n").assign(y=LINES, w=BLURRED[:, 1])
    errors = np.zeros((N, 5))
    errors[:, 3:] = ERRORS / 4
    labels = np.where(np.arange(N) < 30, Z, np.nan)
    extras = {"covariates": COVARIATES, "errors": errors, "groups": GROUPS}
    fit = ppmix.fit(frame, model, objective, n_components=2, labels=labels, init=Z, **extras)
    found = fit.intervals(0.999)
    low, high = np.moveaxis(found.parameters["coefficients"][:, 0], -1, 0)
    truth = np.array([[1.5, 1], [-1.5, 1]])
    assert (low < truth).all() and (truth < high).all() and (high - low < 1.2).all()
    assert all(np.isfinite(ends).all() for ends in found.parameters.values())
