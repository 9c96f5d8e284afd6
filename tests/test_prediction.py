"""The predictive density, and what is computed from it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import blobs, with_holes

import ppmix
from ppmix.models import dnw, student_t

MODELS = [dnw(), dnw(covariance="diag"), student_t(), student_t(5, noise=True)]
every_model = pytest.mark.parametrize("model", MODELS, ids=repr)
# Dense in the middle, and reaching far enough for the noise's tails.
GRID = 3 * np.sinh(np.linspace(-12, 12, 8001))


@every_model
@pytest.mark.parametrize("objective", ["vb", "map"])
def test_the_density_has_mass_one_and_samples_follow_it(model, objective):
    fit = ppmix.fit(blobs(20, [[-4], [4]])[0], model, objective, n_components=2)
    density = np.exp(fit.score_samples(GRID))
    assert np.trapezoid(density, GRID) == pytest.approx(1, abs=1e-4)
    shares = np.trapezoid(density[:, None] * fit.predict_proba(GRID), GRID, axis=0)
    np.testing.assert_allclose(shares[:2], fit.weights, atol=1e-4)
    mass = density * np.gradient(GRID)
    drawn = fit.sample(20_000, seed=0)[:, 0]
    assert stats.kstest(drawn, lambda v: np.interp(v, GRID, mass.cumsum() - mass / 2)).pvalue > 0.01


@every_model
def test_marginals_conditionals_and_imputation_agree_with_integration(model):
    x = blobs(60, [[0, 0], [5, 5]])[0] @ np.array([[1, 0.6], [0, 1]])
    fit = ppmix.fit(x, model, n_components=2)
    log_joint = fit.score_samples(np.column_stack([np.full(len(GRID), 2.5), GRID]))
    joint = np.exp(log_joint)
    marginal = np.trapezoid(joint, GRID)
    assert np.exp(fit.score_samples([[2.5, np.nan]])) == pytest.approx(marginal, rel=2e-4)
    given = fit.condition({0: 2.5}).score_samples(GRID)
    np.testing.assert_allclose(given, log_joint - np.log(marginal), atol=2e-4)
    mean = np.trapezoid(GRID * joint, GRID) / marginal
    np.testing.assert_allclose(fit.impute([[2.5, np.nan]]), [[2.5, mean]], rtol=1e-3)


def test_a_conditional_keeps_both_branches(rng):
    u, side = rng.standard_normal(400), np.arange(400) % 2 * 2 - 1
    table = pd.DataFrame({"u": u, "v": side * (4 + u) + 0.3 * rng.standard_normal(400)})
    given = ppmix.fit(table).condition({"u": 1.0})
    np.testing.assert_allclose(np.sort(given.means[:, 0]), [-5, 5], atol=0.15)
    drawn = given.sample(2000, seed=0)
    assert drawn.shape == (2000, 1) and (drawn > 0).mean() == pytest.approx(0.5, abs=0.08)
    assert np.abs(drawn).std() == pytest.approx(0.3, abs=0.05)


def test_samples_come_in_random_order_and_follow_their_seed():
    fit = ppmix.fit(blobs()[0])
    drawn = fit.sample(900, seed=1)
    assert len(set(fit.predict(drawn[:30]))) == 3
    np.testing.assert_array_equal(drawn, fit.sample(900, seed=1))
    assert not np.array_equal(drawn, fit.sample(900, seed=2))


def test_rows_with_no_value_add_nothing():
    x = with_holes(blobs()[0], 0.1)
    padded = np.vstack([x, np.full((50, 2), np.nan)])
    fit = ppmix.fit(padded, n_components=3)
    assert fit.elbo == pytest.approx(ppmix.fit(x, n_components=3).elbo, abs=1e-8)
    assert fit.score_samples(padded)[-1] == pytest.approx(0, abs=1e-12)
    np.testing.assert_allclose(fit.predict_proba(padded)[-1], fit.weights)


def test_columns_are_matched_by_name():
    table = pd.DataFrame(blobs()[0], columns=["a", "b"], index=np.arange(300) * 2)
    fit = ppmix.fit(table)
    assert fit.columns == ("a", "b")
    shuffled = table[["b", "a"]].assign(note="text")
    np.testing.assert_array_equal(fit.predict(shuffled), fit.predict(table.to_numpy()))
    # At b = 7 there is one cluster, and at b = 0 there are two to average.
    holes = [(table.b - 7).abs().idxmin(), table.b.abs().idxmin()]
    shuffled.loc[holes, "a"] = np.nan
    filled = fit.impute(shuffled)
    assert list(filled.columns) == ["b", "a", "note"] and shuffled.loc[holes, "a"].isna().all()
    assert filled.loc[holes[0], "a"] == pytest.approx(table.a[table.b > 3.5].mean(), abs=0.05)
    for row in holes:
        joint = np.exp(fit.score_samples(pd.DataFrame({"a": GRID, "b": table.b[row]})))
        mean = np.trapezoid(GRID * joint, GRID) / np.trapezoid(joint, GRID)
        assert filled.loc[row, "a"] == pytest.approx(mean, abs=1e-3)
    pd.testing.assert_frame_equal(filled.drop(holes), shuffled.drop(holes))


def test_a_series_is_matched_by_name():
    table = pd.DataFrame(blobs()[0], columns=["a", "b"])
    fit = ppmix.fit(table.a, n_components=3)
    with pytest.raises(ValueError, match=r"lacks the fitted columns \['a'\]; it has \['b'\]"):
        fit.predict(table.b)
    for same in (table.a, table.a.rename(None), table.a.to_numpy()):
        np.testing.assert_array_equal(fit.predict(same), fit.predict(table))
    with pytest.raises(ValueError, match="single row"):
        ppmix.fit(table, n_components=3).predict(table.iloc[0].rename("first"))
