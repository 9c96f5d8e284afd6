"""Categories and counts: their maths, and what a fit of them can do."""

from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import Predictive, Trace_ELBO
from scipy import stats
from scipy.special import gammaln
from sklearn.metrics import adjusted_rand_score as ari
from support import TRIANGLE

import ppmix
from ppmix._sweep import programs, slabs
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows
from ppmix.models import dnw, student_t

COUNTS = {"visits": "count"}
COLOURS = np.array(["red", "green", "blue"])


def table(n=300, seed=0):
    """Every kind of column, and the cluster of each row."""
    rng = np.random.default_rng(seed)
    z = rng.integers(3, size=n)
    frame = pd.DataFrame(TRIANGLE[z] + rng.standard_normal((n, 2)), columns=["u", "v"])
    frame["colour"] = COLOURS[np.where(rng.random(n) < 0.8, z, rng.integers(3, size=n))]
    frame["smokes"] = 1.0 * (rng.random(n) < np.array([0.1, 0.5, 0.9])[z])
    frame[["north", "south", "east"]] = np.eye(4)[rng.integers(4, size=n)][:, :3]
    frame["visits"] = rng.poisson(np.array([1, 4, 12])[z])
    frame["spent"] = np.where(rng.random(n) < 0.4, 0, rng.gamma(3, 3, n))
    return frame, z


def holed(frame, share=0.1):
    return frame.mask(np.random.default_rng(1).random(frame.shape) < share)


FRAME, Z = table()


@cache
def fitted():
    return ppmix.fit(holed(FRAME), dnw(kinds=COUNTS), n_components=3, init=Z)


def assert_valid(rows):
    rows = pd.DataFrame(rows, columns=FRAME.columns)
    assert set(rows.colour) <= set(COLOURS) and set(rows.smokes) <= {0, 1}
    regions = rows[["north", "south", "east"]].to_numpy(float)
    assert set(regions.ravel()) <= {0, 1} and regions.sum(1).max() == 1
    visits = rows.visits.to_numpy(float)
    assert (visits == visits.round()).all() and visits.min() >= 0 and rows.spent.min() == 0


def log_beta(concentration):
    return gammaln(concentration).sum() - gammaln(concentration.sum())


@pytest.mark.parametrize("learn", [True, False])
def test_one_component_has_the_exact_evidence(learn):
    frame = holed(FRAME[["colour", "smokes", "visits"]])
    fit = ppmix.fit(frame, dnw(kinds=COUNTS, learn=learn), n_components=1)
    values = fit.declaration.guide.values()
    with handlers.trace() as sites, handlers.substitute(data=values):
        fit.declaration.mixture()
    exact = 0
    for name, site in (("smokes", "probabilities_2"), ("colour", "probabilities_3")):
        prior = np.ravel(ppmix.distributions.unwrap(sites[site]["fn"]).concentration)
        exact += log_beta(prior + frame[name].value_counts().sort_index().to_numpy())
        exact -= log_beta(prior)
    # The counts one by one, each under the negative binomial that the earlier ones give.
    gamma = ppmix.distributions.unwrap(sites["rates"]["fn"])
    counts = frame.visits.dropna().to_numpy()
    shape = gamma.concentration.item() + counts.cumsum() - counts
    decay = gamma.rate.item() + np.arange(len(counts))
    exact += stats.nbinom.logpmf(counts, shape, decay / (decay + 1)).sum()
    assert fit.elbo == pytest.approx(exact, abs=1e-7)


def test_the_evidences_of_one_component_add_over_the_kinds():
    model = dnw(kinds=COUNTS, learn=False)
    whole = ppmix.fit(FRAME[["u", "v", "colour", "visits"]], model, n_components=1)
    numbers = ppmix.fit(FRAME[["u", "v"]], dnw(learn=False), n_components=1)
    others = ppmix.fit(FRAME[["colour", "visits"]], model, n_components=1)
    assert whole.elbo == pytest.approx(numbers.elbo + others.elbo, abs=1e-7)


def test_numpyro_agrees_with_the_elbo():
    frame = holed(FRAME)[["colour", "visits"]].assign(u=FRAME.u)[:100]
    fit = ppmix.fit(frame, dnw(kinds=COUNTS, covariance="diag"), n_components=3, init=Z[:100])
    with jax.enable_x64(True):
        elbo = Trace_ELBO(600)
        loss = jax.jit(lambda key: elbo.loss(key, {}, fit.model, fit.guide, frame, explicit=True))
        assert -loss(jax.random.PRNGKey(0)) == pytest.approx(fit.elbo, abs=0.3)


def test_the_pass_scores_rows_as_the_declared_distribution_does():
    """At a point, where nothing is left to average over."""
    frame = holed(FRAME)
    fit = ppmix.fit(frame, dnw(kinds=COUNTS, noise=True), "map", n_components=3, init=Z)
    rows = fit.density.rows(frame)
    with jax.enable_x64(True), handlers.substitute(data=fit.declaration.guide.values()):
        declared = jax.jit(lambda x: fit.declaration.mixture()[1].log_prob(x))(rows.x)
    np.testing.assert_allclose(declared, fit.score_samples(frame), atol=1e-8)


def test_the_density_of_a_hurdle_has_a_mass_of_one():
    spent = fitted().condition(FRAME.iloc[0].drop("spent").to_dict())
    root = np.linspace(-6, 6, 6000)  # of a grid that is fine where the density is steep
    amounts = np.trapezoid(np.exp(spent.score_samples(root**3)) * 3 * root**2, root)
    assert amounts + np.exp(spent.score_samples([0.0])[0]) == pytest.approx(1, abs=2e-3)


def test_a_frame_of_every_kind_with_gaps():
    fit = fitted()
    assert ari(Z, fit.predict(FRAME)) > 0.98 and fit.clusters().n_clusters == 3
    numeric = {"u": "numeric", "v": "numeric", "spent": "numeric"}
    assert fit.kinds == dict.fromkeys(FRAME, "categorical") | numeric | COUNTS
    order = [np.bincount(Z[fit.predict(FRAME) == k]).argmax() for k in range(3)]
    numbers = FRAME.drop(columns="colour")
    np.testing.assert_allclose(fit.means, numbers.groupby(Z).mean().loc[order], 0.15, 0.13)
    np.testing.assert_allclose(fit.rates["visits"], np.array([1, 4, 12])[order], rtol=0.2)
    assert [fit.level_probabilities["colour"][name].argmax() for name in COLOURS[order]] == [
        0,
        1,
        2,
    ]
    np.testing.assert_allclose(fit.level_probabilities["smokes"][True], fit.means[:, 2])
    np.testing.assert_allclose(fit.level_probabilities["spent"][0], 0.4, atol=0.1)


def test_samples_are_valid_and_have_the_fits_moments():
    fit = fitted()
    assert_valid(fit.sample(2000, seed=0))
    one = fit.density.reweighted([0, 1, 0])
    numbers = np.delete(one.sample(40_000, seed=0), 2, axis=1).astype(float)
    sds = np.sqrt(fit.variances[1])
    assert np.abs((numbers.mean(0) - fit.means[1]) / sds).max() < 0.03
    assert np.abs((np.cov(numbers.T) - fit.covariances[1]) / np.outer(sds, sds)).max() < 0.08


def test_imputed_cells_are_valid_and_informed():
    gaps = holed(FRAME, 0.25)
    filled = fitted().impute(gaps)
    assert_valid(filled)
    assert np.mean((filled.colour == FRAME.colour)[gaps.colour.isna()]) > 0.7
    assert np.abs(filled.u - FRAME.u)[gaps.u.isna()].median() < 1
    for copy in fitted().impute(gaps, draws=2, seed=0):
        assert_valid(copy)


def test_the_density_sums_to_one_and_an_unseen_level_is_unknown():
    fit = fitted()
    row = FRAME.iloc[[0]]
    blank = fit.score_samples(row.assign(colour=None))
    each = fit.score_samples(pd.concat([row.assign(colour=name) for name in COLOURS]))
    assert np.logaddexp.reduce(each) == pytest.approx(blank[0])
    assert fit.score_samples(row.assign(colour="mauve")) == pytest.approx(blank)
    unknown = fit.score_samples(row.assign(smokes=np.nan))
    assert fit.score_samples(row.assign(smokes=7)) == pytest.approx(unknown)
    counts = row.loc[[0] * 200].assign(visits=np.arange(200))
    without = fit.score_samples(row.assign(visits=np.nan))[0]
    assert np.logaddexp.reduce(fit.score_samples(counts)) == pytest.approx(without)


@pytest.mark.parametrize(
    "given", [{"colour": "red", "u": 1.0}, {"spent": 0, "visits": 3}, {"north": 1, "spent": 8.0}]
)
def test_a_condition_is_the_ratio_of_densities(given):
    fit = fitted()
    rows = FRAME[FRAME.north == 1][:20].assign(**given)
    known = pd.DataFrame([given], columns=FRAME.columns)
    ratio = fit.score_samples(rows) - fit.score_samples(known)
    np.testing.assert_allclose(fit.condition(given).score_samples(rows), ratio)


def test_a_condition_on_an_indicator_that_is_off_leaves_the_other_levels():
    chances = fitted().condition({"north": 0}).level_probabilities["south"][1]
    before = fitted().level_probabilities
    np.testing.assert_allclose(chances, before["south"][1] / before["north"][0])


def test_cdf_agrees_with_samples():
    columns = ["u", "smokes", "east", "visits", "spent"]
    drawn = pd.DataFrame(fitted().sample(20_000, seed=1), columns=FRAME.columns)[columns]
    below = [(drawn.astype(float) <= row).mean() for _, row in FRAME[columns][:4].iterrows()]
    np.testing.assert_allclose(fitted().cdf(FRAME[:4], columns), below, atol=0.012)


def test_the_numpyro_model_draws_valid_rows():
    fit = fitted()
    with jax.enable_x64(True):
        at = {name: value[None] for name, value in fit.declaration.guide.values().items()}
        rows = np.array(jax.jit(Predictive(fit.model, at))(jax.random.PRNGKey(0))["x"][0], object)
    rows[:, 2] = np.sort(COLOURS)[rows[:, 2].astype(int)]
    assert_valid(rows)
    rows = pd.DataFrame(rows, columns=FRAME.columns).infer_objects()
    assert fit.score_samples(rows).mean() == pytest.approx(fit.score_samples(FRAME).mean(), abs=0.4)


def test_a_saved_fit_is_whole(tmp_path):
    fit = ppmix.fit(holed(FRAME), student_t(kinds=COUNTS, noise=True), n_components=3, init=Z)
    fit.save(tmp_path / "fit")
    loaded = ppmix.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.score_samples(FRAME), fit.score_samples(FRAME))
    np.testing.assert_array_equal(loaded.sample(50, seed=0), fit.sample(50, seed=0))
    assert loaded.kinds == fit.kinds and loaded.declaration.x.shape == (1, 9)
    assert_valid(loaded.density.reweighted([1, 1, 1]).sample(500, seed=0))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (dnw(kinds=COUNTS, covariance="factor"), {}),
        (dnw(kinds=COUNTS, covariance="tied", weights="stick_breaking"), {}),
        (dnw(kinds=COUNTS), {"labels": np.where(np.arange(300) < 30, Z, np.nan)}),
        (dnw(kinds=COUNTS), {"groups": np.arange(300) % 3}),
        (dnw(kinds=COUNTS), {"errors": np.outer(np.full(300, 0.3), np.arange(9) < 2)}),
    ],
    ids=["factor", "tied sticks", "labels", "groups", "errors"],
)
def test_kinds_combine_with_other_options(model, options):
    frame = FRAME.assign(**holed(FRAME)[["colour", "visits", "north"]])
    fit = ppmix.fit(frame, model, max_components=4, **options)
    assert fit.n_components == 3 and ari(Z, fit.predict(FRAME)) > 0.98
    assert_valid(fit.impute(holed(FRAME)))


def test_lines_beside_categories(rng):
    t = rng.uniform(-2, 2, 300)
    frame = FRAME[["colour", "smokes"]].assign(y=(Z - 1) * 2 * t + 0.3 * rng.standard_normal(300))
    fit = ppmix.fit(frame, covariates=t, max_components=4)
    slopes = np.sort(fit.parameters["coefficients"].ravel())
    np.testing.assert_allclose(slopes, [-2, 0, 2], atol=0.1)
    assert set(fit.sample(300, seed=0, covariates=t)[:, 0]) == set(COLOURS)


def test_warm_starts_match_columns_and_levels_by_name():
    later, z = table(200, seed=5)
    later = later[later.columns[::-1]].replace("green", "amber")
    for init in (fitted(), np.asarray(fitted().means)[:, ::-1]):
        fit = ppmix.fit(later, dnw(kinds=COUNTS), init=init, n_components=3)
        assert ari(z, fit.predict(later)) > 0.98


def test_streamed_rows_give_the_same_fit():
    frame = holed(FRAME)
    fit = ppmix.fit([frame[:100], frame[100:]], dnw(kinds=COUNTS), n_components=3, init=Z)
    assert fit.elbo == pytest.approx(fitted().elbo)


@pytest.mark.parametrize("n_levels", [3, 90])
def test_the_compiled_pass_agrees_with_numpy(n_levels, rng):
    frame = table(400)[0].assign(colour=rng.integers(n_levels, size=400))
    x = frame.assign(visits=holed(frame).visits, colour=holed(frame).colour).to_numpy(float)
    x = x[:, :-1]
    guide = ppmix.fit(
        x,
        dnw(kinds={2: "categorical", 7: "count"}, noise=True),
        n_components=3,
        init=np.nan_to_num(x[:3]),
    ).declaration.guide
    layouts = (slabs.EAGER, programs.compiled_layout())
    eager, compiled = (
        DataPass(Rows(x), guide.observation, on)(guide.components()) for on in layouts
    )
    for one, other in zip(*map(jax.tree.leaves, (eager, compiled))):
        np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("value", [-1, 2.5])
def test_a_wrong_count_is_named(value):
    frame = FRAME.astype({"visits": float})
    frame.loc[17, "visits"] = value
    with pytest.raises(ValueError, match="row 17, column 'visits'"):
        ppmix.fit(frame, dnw(kinds=COUNTS))
    with pytest.raises(ValueError, match="row 17, column 'visits'"):
        fitted().predict(frame)


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"age": "count"}, "no column 'age'"),
        ({"colour": "count"}, "'colour' 'count', but it holds text"),
        ({"u": "ordinal"}, "kind of column 'u'"),
    ],
)
def test_wrong_kinds_are_refused(kinds, message):
    with pytest.raises(ValueError, match=message):
        ppmix.fit(FRAME, dnw(kinds=kinds))


def test_a_count_has_no_error():
    with pytest.raises(ValueError, match="column 'visits' an error"):
        ppmix.fit(FRAME[["u", "visits"]], dnw(kinds=COUNTS), errors={"visits": 0.1})


def test_one_error_is_for_the_measurements_alone():
    x = FRAME[["u", "visits"]]
    one, named = (ppmix.fit(x, dnw(kinds=COUNTS), errors=e) for e in (0.1, {"u": 0.1}))
    assert one.elbo == pytest.approx(named.elbo, abs=1e-6)
    assert "errors of ['visits'] are not used" in "".join(one.notes) and not named.notes
