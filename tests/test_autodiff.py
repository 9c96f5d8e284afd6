"""The autodiff route, against closed forms, quadrature, SciPy and NumPyro's own ELBO."""

import pickle
from functools import cache
from math import lgamma

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Trace_ELBO
from scipy import optimize, special, stats

import ppmix
from ppmix._reading.reading import by_autodiff

RNG = np.random.default_rng(17)
Z = RNG.integers(2, size=300)
COUNTS = RNG.poisson(np.array([3.0, 11.0])[Z])


def each(name, prior, k):
    return numpyro.sample(name, prior.expand([k]).to_event(1))


def observe(x, k, components):
    weights = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


def poisson(x, k):
    observe(x, k, dist.Poisson(each("rate", dist.Gamma(2.0, 0.5), k)))


def log_normal(x, k):
    sd = each("sd", dist.HalfNormal(1), k)
    observe(x, k, dist.LogNormal(each("level", dist.Normal(0, 5), k), sd))


def lines(x, k, covariates):
    level = each("level", dist.Normal(0, 5), k)
    slope = each("slope", dist.Normal(0, 5), k)
    sd = each("sd", dist.HalfNormal(2), k)
    observe(x, k, dist.Normal(level + slope * covariates[:, None], sd))


@cache
def two_poissons(objective="vb"):
    return ppmix.fit(COUNTS, poisson, objective, n_components=2)


def poisson_terms(share, rates, x=COUNTS):
    """(..., N, 2) ln p(row, component) and the (...) ln prior, for (...) and (..., 2) values."""
    weights = np.stack([share, 1 - share], -1)[..., None, :]
    joint = np.log(weights) + stats.poisson.logpmf(x[:, None], rates[..., None, :])
    return joint, stats.gamma.logpdf(rates, 2.0, scale=2.0).sum(-1)


def test_one_poisson_has_its_exact_evidence_mean_and_predictive():
    x = COUNTS[:12]
    fit = ppmix.fit(x, poisson, n_components=1)
    shape, rate = 2 + x.sum(), 0.5 + len(x)
    exact = 2 * np.log(0.5) + lgamma(shape) - shape * np.log(rate) - special.gammaln(x + 1).sum()
    assert exact - 0.01 < fit.log_evidence < exact + 4 * fit.elbo_error
    assert fit.parameters["rate"] == pytest.approx([shape / rate], rel=1e-3)
    predictive = stats.nbinom.logpmf(np.arange(15), shape, rate / (rate + 1))
    np.testing.assert_allclose(fit.score_samples(np.arange(15)), predictive, atol=0.01)


def test_the_bound_and_the_guide_agree_with_quadrature_and_with_numpyro():
    fit = two_poissons()
    axes = np.linspace(0.3, 0.7, 31), np.linspace(2, 4.2, 31), np.linspace(9, 13, 31)
    share, low, high = np.meshgrid(*axes, indexing="ij")
    values, repeats = np.unique(COUNTS, return_counts=True)
    joint, prior = poisson_terms(share, np.stack([low, high], -1), values)
    density = special.logsumexp(joint, -1) @ repeats + prior
    one_mode = special.logsumexp(density) + sum(np.log(axis[1] - axis[0]) for axis in axes)
    assert one_mode - 0.05 < fit.elbo < one_mode + 4 * fit.elbo_error
    assert fit.log_evidence == pytest.approx(fit.elbo + np.log(2))
    mass = special.softmax(density)
    means = [(mass * part).sum() for part in (share, low, high)]
    np.testing.assert_allclose([fit.weights[0], *fit.parameters["rate"]], means, rtol=3e-3)
    with jax.enable_x64(True), numpyro.validation_enabled(False):
        elbo = Trace_ELBO(500)
        loss = jax.jit(lambda key: elbo.loss(key, {}, fit.model, fit.guide, COUNTS))
        assert -float(loss(jax.random.key(0))) == pytest.approx(fit.elbo, abs=0.05)


@pytest.mark.parametrize("objective", ["map", "byy"])
def test_a_point_is_where_scipy_finds_it(objective):
    def loss(point):
        joint, prior = poisson_terms(point[0], point[1:])
        harmony = (special.softmax(joint, -1) * joint).sum()
        return -prior - (harmony if objective == "byy" else special.logsumexp(joint, -1).sum())

    options = {"xatol": 1e-7, "fatol": 1e-10}
    best = optimize.minimize(loss, [0.5, 3, 11], method="Nelder-Mead", options=options)
    fit = two_poissons(objective)
    np.testing.assert_allclose([fit.weights[0], *fit.parameters["rate"]], best.x, rtol=1e-5)
    assert fit.history[-1] == pytest.approx(-best.fun) and fit.elbo is None


def test_a_gaussian_model_that_is_forced_gives_what_its_closed_form_does():
    def model(x, k):
        precision = each("precision", dist.Gamma(2.0, 2.0), k)
        mean = numpyro.sample("mean", dist.Normal(0, (0.05 * precision) ** -0.5).to_event(1))
        observe(x, k, dist.Normal(mean, precision**-0.5))

    x = np.random.default_rng(1).normal(7.0 * Z, 1)
    closed, closed_map = (ppmix.fit(x, model, o, n_components=2, tol=1e-9) for o in ("vb", "map"))
    with by_autodiff():
        forced, forced_map = (ppmix.fit(x, model, o, n_components=2) for o in ("vb", "map"))
    assert closed.routes["components"].startswith("closed form")
    assert forced.routes["components"].startswith("autodiff")
    for name, value in closed_map.parameters.items():
        np.testing.assert_allclose(forced_map.parameters[name], value, rtol=1e-5)
    # Clusters so far apart leave the closed form nearly exact.
    assert forced.log_evidence == pytest.approx(closed.log_evidence, abs=0.1)
    np.testing.assert_allclose(forced.covariances, closed.covariances, rtol=0.02)


def test_lines_that_cross_at_their_centre_are_found():
    rng = np.random.default_rng(2)
    t = rng.uniform(-2, 2, len(Z))
    x = np.array([1.5, -1.5])[Z] * t + rng.normal(0, 0.3, len(Z))
    fit = ppmix.fit(x, lines, covariates=t, max_components=3)
    np.testing.assert_allclose(np.sort(fit.parameters["slope"]), [-1.5, 1.5], atol=0.08)
    assert max(fit.path, key=fit.path.get) == fit.clusters().n_clusters == 2
    drawn = fit.sample(400, seed=0, covariates=np.full(400, 2.0))
    assert np.abs(np.abs(drawn) - 3).mean() < 0.4 and 0.35 < (drawn > 0).mean() < 0.65


def test_weights_equal_repeats_and_many_chunks_equal_one():
    rng = np.random.default_rng(3)
    x = rng.lognormal(2.0 * Z, 0.4)
    weight = rng.integers(10, 30, len(x))
    one = ppmix.fit(x, log_normal, "map", n_components=2, sample_weight=weight, weighting="counts")
    assert weight.sum() > 4096
    many = ppmix.fit(np.repeat(x, weight), log_normal, "map", n_components=2, weighting="counts")
    assert many.history[-1] == pytest.approx(one.history[-1], abs=1e-6)
    np.testing.assert_allclose(many.parameters["sd"], one.parameters["sd"], rtol=1e-6)


def test_labels_fix_their_rows_components():
    fit = ppmix.fit(COUNTS, poisson, "map", labels=np.array(["b", "a"])[Z], n_components=2)
    modes = [(1 + COUNTS[j == Z].sum()) / (0.5 + (j == Z).sum()) for j in (1, 0)]
    np.testing.assert_allclose(fit.parameters["rate"], modes, rtol=1e-6)
    assert fit.predict([1, 15]).tolist() == ["b", "a"]


def test_unlike_components_keep_their_places_and_may_lack_moments():
    def model(x):
        share = numpyro.sample("share", dist.Beta(1, 1))
        wide = dist.Cauchy(numpyro.sample("far", dist.Normal(0, 9)), 2.0)
        narrow = dist.Normal(numpyro.sample("near", dist.Normal(0, 9)), 0.3)
        mixing = dist.Categorical(jnp.stack([share, 1 - share]))
        numpyro.sample("y", dist.Mixture(mixing, [wide, narrow]), obs=x)

    rng = np.random.default_rng(4)
    fit = ppmix.fit(np.where(Z, 6 + 2 * rng.standard_cauchy(300), rng.normal(0, 0.3, 300)), model)
    assert fit.parameters["far"] == pytest.approx(6, abs=0.6)
    assert fit.predict([6.0, 0.0]).tolist() == [0, 1]
    assert fit.log_evidence == fit.elbo
    assert fit.means is None and fit.covariances is None and "far" in fit.summary()


def test_copies_are_evidence_where_they_have_a_probability():
    def censored(x, k):
        reading = dist.Normal(each("mean", dist.Normal(0, 3), k), each("sd", dist.HalfNormal(2), k))
        observe(x, k, dist.RightCensoredDistribution(reading, x[:, None] >= 0.3))

    true = np.random.default_rng(5).normal(size=300)
    fit = ppmix.fit(np.minimum(true, 0.3), censored, "map", n_components=1)
    expected = stats.norm.fit(stats.CensoredData.right_censored(np.minimum(true, 0.3), true >= 0.3))
    np.testing.assert_allclose(
        [*fit.parameters["mean"], *fit.parameters["sd"]], expected, atol=0.01
    )
    piled = ppmix.fit(np.r_[np.exp(true), np.full(80, 2.0)], log_normal, n_components=1)
    assert piled.counts.sum() < 305 and "Copies are no new evidence" in piled.notes[0]


def test_no_component_is_left_on_tied_rows():
    x = np.r_[np.random.default_rng(6).lognormal(0, 1, 200), np.full(100, 30.0)]
    fit = ppmix.fit(x, log_normal, "map", max_components=2, weighting="counts")
    assert fit.parameters["sd"].min() > 0.1
    with pytest.raises(ValueError, match="site 'y' has collapsed on tied rows"):
        ppmix.fit(x, log_normal, n_components=2, init=x == 30, weighting="counts")


def test_a_hierarchical_scale_does_not_collapse():
    def model(x, k):
        spread = numpyro.sample("spread", dist.HalfNormal(1))
        centre = numpyro.sample("centre", dist.Normal(0, 2))
        sd = each("sd", dist.LogNormal(centre, spread), k)
        observe(x, k, dist.LogNormal(each("level", dist.Normal(0, 5), k), sd))

    rng = np.random.default_rng(7)
    fit = ppmix.fit(rng.lognormal(2.0 * rng.integers(3, size=300), 0.3), model, n_components=3)
    assert 0.02 < fit.parameters["spread"] < 0.6
    np.testing.assert_allclose(fit.parameters["level"], [0, 2, 4], atol=0.1)


def test_predictions_sum_to_one_and_survive_saving(tmp_path):
    fit = two_poissons()
    chances = np.exp(fit.score_samples(np.arange(80)))
    assert chances.sum() == pytest.approx(1)
    drawn = np.bincount(fit.sample(4000, seed=0).ravel().astype(int), minlength=80)
    assert np.abs(drawn / 4000 - chances).max() < 0.02
    fit.save(tmp_path / "fit.ppmix")
    bare = ppmix.load(tmp_path / "fit.ppmix")
    assert bare.summary() == fit.summary()
    with pytest.raises(ValueError, match=r"ppmix\.load\(path, model="):
        bare.predict([1])
    for again in (ppmix.load(tmp_path / "fit.ppmix", poisson), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(np.exp(again.score_samples(np.arange(80))), chances)


@pytest.mark.parametrize("value", [-1, 2.5])
def test_a_row_outside_the_support_is_named_with_its_site(value):
    message = f"x is {value} in row 300, outside the support of the likelihood at site 'y'"
    with pytest.raises(ValueError, match=message):
        ppmix.fit(np.r_[COUNTS, value], poisson)
    with pytest.raises(ValueError, match=message):
        two_poissons().predict(np.r_[COUNTS, value])


def test_a_message_length_is_refused():
    with pytest.raises(ValueError, match="objective='mml' is not available for Autodiff"):
        ppmix.fit(COUNTS, poisson, "mml")
