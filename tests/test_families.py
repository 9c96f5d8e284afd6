"""A family of the user's gets the search, labels, weights, streaming, comparing and saving."""

import ast
import runpy

import numpy as np
import numpyro
import numpyro.distributions as dist
import own_family
import pytest
from own_models import dirichlet, observe
from scipy import stats
from scipy.special import gammaln, logsumexp
from support import MANY, numpyro_elbo

import ppmix
from ppmix.families.base import FAMILIES

model = own_family.example()["model"]
SHAPE, DECAY = 1.0, 0.05  # its prior
RATES = np.array([[2.0, 30.0], [18.0, 2.0], [55.0, 40.0]])


def counts(n=300, rates=RATES, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.permutation(np.arange(n) % len(rates))
    return rng.poisson(rates[z]), z


X, Z = counts()


@pytest.fixture(autouse=True)
def poisson_family():
    with own_family.registered():
        yield


@pytest.fixture(scope="module")
def fit():
    with own_family.registered():
        return ppmix.fit(X, model)


def with_prior(prior):
    def own(x, n_components):
        weights = dirichlet(n_components)
        rates = numpyro.sample("rates", prior.expand((n_components, 2)).to_event())
        observe(x, weights, dist.Poisson(rates).to_event(1))

    return own


def exact_evidence(x, shape=SHAPE, decay=DECAY):
    """ln p(x) under one component, by the chain rule: a negative binomial for each next count."""
    x = x.reshape(len(x), -1)
    shapes = shape + x.cumsum(0) - x
    decays = decay + np.arange(len(x))[:, None]
    return stats.nbinom.logpmf(x, shapes, decays / (decays + 1)).sum()


def test_the_example_runs_on_public_names_and_is_short(capsys):
    source = own_family.PATH.read_text()
    for node in ast.walk(ast.parse(source)):
        for field in ("attr", "module", "name"):
            assert not any(p.startswith("_") for p in str(getattr(node, field, "")).split("."))
    assert len(source.splitlines()) <= 160
    runpy.run_path(str(own_family.PATH), run_name="__main__")
    assert capsys.readouterr().out.startswith("3 clusters, of 3 Poisson components")


@pytest.mark.parametrize("x", [X, X[:, 0], counts(MANY)[0]], ids=["table", "vector", "compiled"])
def test_the_evidence_of_one_component_is_exact(x):
    fit = ppmix.fit(x, model, n_components=1)
    assert fit.log_evidence == pytest.approx(exact_evidence(x), rel=1e-10)


def test_each_column_may_have_its_own_prior():
    shape, decay = np.array([0.5, 4.0]), np.array([0.25, 0.125])
    fit = ppmix.fit(X, with_prior(dist.Gamma(shape, decay)), n_components=1)
    assert fit.log_evidence == pytest.approx(exact_evidence(X, shape, decay), rel=1e-10)


def test_the_search_finds_the_clusters(fit):
    assert fit.converged and max(fit.path, key=fit.path.get) == 3
    np.testing.assert_array_equal(fit.predict(X), Z)
    expected = [(SHAPE + X[j == Z].sum(0)) / (DECAY + 100) for j in range(3)]
    np.testing.assert_allclose(fit.means, expected, rtol=1e-3)
    # No level of the descent has lost the clusters.
    assert min(score for k, score in fit.path.items() if k > 3) > fit.path[2]


def test_the_search_takes_a_vector():
    x, z = counts(600, RATES[:, 0])
    fit = ppmix.fit(x, model)
    assert fit.means.shape == (3, 1) and np.mean(fit.predict(x) == z) > 0.99


@pytest.mark.parametrize("seed", [5, 6, 7])
def test_a_rare_cluster_is_found_among_many_rows(seed):
    x, z = counts(50_000, np.array([[1.0, 12.0], [8.0, 2.0], [25.0, 20.0]]), seed)
    x[:12] = np.random.default_rng(seed).poisson([80, 3], (12, 2))
    z[:12] = 3
    fit = ppmix.fit(x, model)
    assert fit.n_components == 4 and fit.converged
    np.testing.assert_array_equal(np.flatnonzero(fit.predict(x) == 3), np.arange(12))
    assert fit.elbo > ppmix.fit(x, model, n_components=4, init=z).elbo - 0.1


def test_labels_name_their_clusters_and_the_rest_form_another():
    names = np.array(["low", "middle", None])
    fit = ppmix.fit(X, model, labels=np.where(np.arange(300) < 30, names[Z], None))
    assert fit.classes == ("low", "middle", "new 1")
    np.testing.assert_array_equal(fit.predict(X), np.array(fit.classes)[Z])


def test_the_evidence_of_labelled_rows_is_exact(rng):
    label = rng.integers(2, size=300)
    sizes = np.bincount(label)
    exact = sum(exact_evidence(X[label == j]) for j in range(2))
    exact += gammaln(sizes + 1).sum() - gammaln(300 + 2)
    assert ppmix.fit(X, model, labels=label, n_components=2).elbo == pytest.approx(exact, abs=1e-7)


def test_a_table_of_frequencies_is_its_rows():
    x = counts(2000, np.array([0.3, 9.0]))[0]
    values, frequency = np.unique(x, return_counts=True)
    fit = ppmix.fit(values, model, sample_weight=frequency)
    assert fit.n_components == 2 and fit.counts.sum() == pytest.approx(2000)
    assert fit.elbo == pytest.approx(ppmix.fit(x, model).elbo, abs=1e-6)
    assert fit.path[1] == pytest.approx(exact_evidence(x), abs=1e-6)


@pytest.mark.parametrize("n", [300, MANY])
def test_streamed_rows_give_the_same_fit(n):
    x = counts(n)[0]
    streamed, whole = ppmix.fit(lambda: iter(np.array_split(x, 7)), model), ppmix.fit(x, model)
    assert streamed.elbo == pytest.approx(whole.elbo, abs=1e-4)
    np.testing.assert_allclose(streamed.means, whole.means, rtol=1e-6)


@pytest.mark.parametrize("k", [None, 3])
def test_every_kind_of_start_reaches_the_fit(fit, k):
    for init in (fit, Z, RATES[::-1], ppmix.fit(X, n_components=3)):
        started = ppmix.fit(X, model, n_components=k, init=init)
        assert started.elbo == pytest.approx(fit.elbo, abs=1e-3)


def test_a_start_with_an_empty_component_keeps_the_others_apart(fit):
    started = ppmix.fit(X, model, init=np.vstack([RATES, [500, 500]]), search="prune")
    assert started.n_components == 3 and started.elbo == pytest.approx(fit.elbo, abs=1e-3)


def test_compare_ranks_it_beside_other_fits(fit):
    fits = {"one": ppmix.fit(X, model, n_components=1), "gaussian": ppmix.fit(X), "three": fit}
    for options in ({}, {"held_out": counts(3000, seed=1)[0], "by": "held_out"}):
        ranked = ppmix.compare(fits, **options)
        assert [entry.name for entry in ranked.entries] == ["three", "gaussian", "one"]


def test_a_saved_fit_opens_whole(fit, tmp_path):
    fit.save(tmp_path / "counts.ppmix")
    loaded = ppmix.load(tmp_path / "counts.ppmix")
    assert loaded.summary() == fit.summary()
    np.testing.assert_array_equal(loaded.score_samples(X), fit.score_samples(X))
    np.testing.assert_array_equal(loaded.sample(20, seed=0), fit.sample(20, seed=0))
    with pytest.raises(ValueError, match="not the model that was fitted"):
        ppmix.load(tmp_path / "counts.ppmix", with_prior(dist.Gamma(2.0, DECAY)))


def test_without_its_class_a_file_is_refused_and_a_model_takes_the_autodiff_route(fit, tmp_path):
    fit.save(tmp_path / "counts.ppmix")
    FAMILIES.remove(own_family.example()["Poisson"])
    with pytest.raises(ValueError, match=r"needs the family Poisson\. Register that class"):
        ppmix.load(tmp_path / "counts.ppmix")
    by_autodiff = ppmix.fit(X, model, n_components=fit.n_components)
    assert by_autodiff.routes["components"].startswith("autodiff")
    np.testing.assert_allclose(by_autodiff.means, fit.means, rtol=0.02)


def test_prediction_sums_to_one_and_samples_follow_it():
    # So few rows that the predictive is well wider than a Poisson.
    x, z = counts(4, np.array([[2.0, 9.0], [20.0, 3.0]]))
    fit = ppmix.fit(x, model, labels=z)
    grid = np.indices((120, 120)).reshape(2, -1).T
    log_mass = fit.score_samples(grid)
    mass = np.exp(log_mass)
    assert mass.sum() == pytest.approx(1, abs=1e-9)
    np.testing.assert_allclose(mass @ fit.predict_proba(grid), fit.weights, atol=1e-9)
    shapes = [SHAPE + x[z == j].sum(0) for j in range(2)]
    each = [stats.nbinom.logpmf(grid, s, (DECAY + 2) / (DECAY + 3)).sum(1) for s in shapes]
    np.testing.assert_allclose(log_mass, logsumexp(each, 0) - np.log(2), atol=1e-9)

    drawn = fit.sample(20_000, seed=0)
    assert (drawn == drawn.round()).all()
    seen = np.bincount((drawn @ [120, 1]).astype(int), minlength=len(grid))
    cell = np.where(mass > 5e-4, np.arange(len(grid)), len(grid))
    _, cell = np.unique(cell, return_inverse=True)
    assert stats.chisquare(np.bincount(cell, seen), np.bincount(cell, 20_000 * mass)).pvalue > 0.01


@pytest.mark.parametrize("x", [X, X[:, 0]], ids=["table", "vector"])
def test_numpyro_gives_the_elbo_of_a_saved_fit_with_labels_and_weights(x, rng, tmp_path):
    known = {"labels": Z, "sample_weight": rng.integers(1, 4, 300)}
    fit = ppmix.fit(x, model, **known)
    fit.save(tmp_path / "counts.ppmix")
    loaded = ppmix.load(tmp_path / "counts.ppmix", model, **known)
    assert numpyro_elbo(loaded, x, explicit=False, draws=5)[0] == pytest.approx(fit.elbo, abs=1e-5)


def test_numpyro_gives_a_slightly_tighter_bound_where_clusters_overlap():
    """It sums the assignments out for each draw of the rates, where the guide holds them apart."""
    x = counts(300, np.array([[3.0, 9.0], [9.0, 3.0]]))[0]
    fit = ppmix.fit(x, model, n_components=2)
    estimate, error = numpyro_elbo(fit, x, explicit=False)
    assert 2 * error < estimate - fit.elbo < 1
    estimate, error = numpyro_elbo(fit, x, explicit=True)
    assert abs(estimate - fit.elbo) < 4 * error


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, "x is -1.0 in row 7, column 1, which Poisson components cannot give"),
        (1234567.5, "x is 1234567.5 in row 7, column 1"),
        (np.nan, "x has missing cells, which Poisson cannot fit"),
    ],
)
def test_a_cell_that_is_no_count_is_refused(fit, value, message):
    x = X.astype(float)
    x[7, 1] = value
    for rows in (x, lambda: iter(np.array_split(x, 60))):
        with pytest.raises(ValueError, match=message):
            ppmix.fit(rows, model)
    with pytest.raises(ValueError, match=message):
        fit.predict(x)


def test_a_start_at_negative_rates_is_refused():
    with pytest.raises(ValueError, match="init holds means that Poisson components cannot have"):
        ppmix.fit(X, model, init=-RATES)


@pytest.mark.parametrize(
    "prior",
    [dist.LogNormal(1.0, 1.0), dist.Gamma(np.array([[1.0], [2.0]]), 1.0)],
    ids=["not conjugate", "one for each component"],
)
def test_a_prior_that_no_factor_fits_takes_the_autodiff_route(prior):
    x, z = counts(200, RATES[:2])
    fit = ppmix.fit(x, with_prior(prior), n_components=2)
    assert fit.routes["components"] == "autodiff (no closed form for rates)"
    found = fit.parameters["rates"][fit.predict(RATES[:2])]
    np.testing.assert_allclose(found, [x[z == j].mean(0) for j in range(2)], rtol=0.1)


@pytest.mark.parametrize("objective", ["byy", "mml"])
def test_an_objective_that_needs_more_of_a_family_is_refused(objective):
    with pytest.raises(ValueError, match=f"objective='{objective}' is not available for Poisson"):
        ppmix.fit(X, model, objective)


def test_what_it_cannot_do_is_named(fit):
    with pytest.raises(ValueError, match="Conditioning is not available for Poisson components"):
        fit.condition({0: 3})
