"""Kinds of column, groups and covariates where they meet each other and the fit's methods."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import ppmix
from ppmix.models import dnw, student_t


def test_clusters_that_differ_in_a_level_outlast_stray_rows():
    penguins = ppmix.datasets.penguins().dropna(subset="sex")
    x = penguins.drop(columns=["island", "year"], errors="ignore")
    by_species_and_sex = pd.factorize(x.species + x.sex)[0]
    known = ppmix.fit(x, n_components=6, init=by_species_and_sex)
    assert ppmix.fit(x).path[6] > known.log_evidence - 1


@pytest.mark.parametrize(
    ("model", "columns"),
    [(dnw(), "uv"), (dnw(noise=True), "uvt"), (student_t(4), "uv")],
    ids=["plain", "noise and text", "tails"],
)
def test_a_condition_keeps_each_groups_weights(model, columns):
    rng = np.random.default_rng(0)
    z = rng.random(200) < 0.5
    groups = np.where(rng.random(200) < np.where(z, 0.85, 0.15), "case", "control")
    x = pd.DataFrame(3 * z[:, None] + rng.normal(size=(200, 2)), columns=["u", "v"])
    x = x.assign(t=rng.choice(["p", "q"], 200))[list(columns)]
    fit = ppmix.fit(x, model, groups=groups, n_components=2)

    new, of_new = x[:3].assign(u=1.5), ["case", "control", "unseen"]
    given = fit.condition({"u": 1.5})
    margin = fit.score_samples(new[["u"]].reindex(columns=x.columns), groups=of_new)
    expected = fit.score_samples(new, groups=of_new) - margin
    found = given.score_samples(new.drop(columns="u"), groups=of_new)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_regressions_of_counts_and_flags_impute_valid_values():
    rng = np.random.default_rng(0)
    dose = rng.normal(size=200)
    arm = np.digitize(3 * dose + rng.logistic(size=200), [-1.5, 1.5])
    x = pd.DataFrame({f"arm {j}": 1.0 * (arm == j) for j in range(3)})
    x["visits"] = rng.poisson(np.exp(1 + dose / 2))
    x["well"] = np.where(3 * dose + rng.logistic(size=200) > 0, 5.0, 2.0)
    fit = ppmix.fit(x, dnw(kinds={"visits": "count"}), "map", covariates=dose, n_components=1)

    new = pd.DataFrame(np.nan, range(3), x.columns)
    new.loc[2, "arm 0"] = 1
    filled = fit.impute(new, covariates=[-2.0, 2.0, 2.0])
    assert filled.to_numpy()[:, :3].tolist() == [[1, 0, 0], [0, 0, 1], [1, 0, 0]]
    assert filled.well.tolist() == [2, 5, 5]
    assert filled.visits[0] == 1 and filled.visits[1] in (7, 8)
    with pytest.raises(ValueError, match="row 0, column 'visits'"):
        fit.score_samples(x.assign(visits=0.5), covariates=dose)
    assert fit.kinds == dict.fromkeys(x, "categorical") | {"visits": "count"}
    assert fit.rates["visits"] == pytest.approx(np.exp(1 + dose.mean() / 2), rel=0.1)
    at_centre = [fit.level_probabilities[f"arm {j}"][1] for j in range(3)]
    np.testing.assert_allclose(np.transpose(at_centre), fit.means[:, :3])
    assert 2 + 3 * fit.level_probabilities["well"][5] == pytest.approx(fit.means[:, 4])


def test_a_concentration_for_each_component_orders_clusters_of_levels():
    z = (np.arange(90) % 3 == 0).astype(int)
    x = pd.DataFrame({"u": 8 * z + np.sin(np.arange(90)), "t": np.array(["p", "q"])[z]})
    fit = ppmix.fit(x, dnw(concentration=[1, 9]), n_components=2, init=z)
    np.testing.assert_allclose(fit.weights, [0.31, 0.69], atol=0.001)


def test_new_rows_take_errors_that_skip_the_text():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"t": rng.choice(["p", "q"], 50), "u": rng.normal(size=50)})
    fit = ppmix.fit(x, errors=np.full(50, 0.1), n_components=1)
    assert fit.sample(400, seed=0, errors=np.full(400, 9.0))[:, 1].std() == pytest.approx(9, abs=1)


def test_the_rates_of_a_point_estimate_lie_in_their_intervals():
    rng = np.random.default_rng(7)
    x = rng.poisson(np.where(rng.random(300) < 0.5, 3, 4.5))
    fit = ppmix.fit(x, dnw(kinds="count"), "map", n_components=2)
    low, high = fit.intervals().means.T
    assert ((low < fit.means.T) & (high > fit.means.T)).all()


@pytest.mark.parametrize("seed", range(3))
def test_byy_outlasts_a_starved_component_beside_a_flag(seed):
    rng = np.random.default_rng(seed)
    z = rng.integers(3, size=250)
    x = np.c_[12 * np.eye(5)[z] + rng.normal(size=(250, 5)), rng.random(250) < 0.04]
    assert adjusted_rand_score(z, ppmix.fit(x, objective="byy").predict(x)) == 1


@pytest.mark.parametrize("dtype", [str, "category"])
def test_a_fit_on_text_covariates_starts_another(dtype):
    known = ppmix.datasets.penguins().dropna(subset="sex")
    x, c = known[["bill_depth_mm", "species"]], known[["island", "body_mass_g", "sex"]]
    c = c.astype({"island": dtype, "sex": dtype})
    fit = ppmix.fit(x, covariates=c)
    again = ppmix.fit(x, covariates=c[c.columns[::-1]], init=fit, n_components=fit.n_components)
    assert again.elbo == pytest.approx(fit.elbo, abs=0.1)
    table = ppmix.select(x[["bill_depth_mm"]], covariates=c, covariance="full", noise=False)
    assert sorted(table) == ["gaussian full", "student_t full"]
