"""Priors without a closed form, against closed forms, quadrature, NumPyro's ELBO and NUTS."""

import pickle
import runpy
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, init_to_value
from own_models import ROOT, SHORT, X, dirichlet, example, normal_gamma, observe, routes
from support import blobs, numpyro_elbo

import ppmix
from ppmix._reading.general.features import compiled
from ppmix._reading.reading import Reading
from ppmix.guides.factor import FACTORS
from ppmix.models import dnw

Y = X[:, 0]
OBJECTIVES = ["vb", "map", "mml", "byy"]


def fit_two(model, x=X, objective="vb", init=SHORT, **options):
    return ppmix.fit(x, model, objective, n_components=2, init=init, **options)


def forced():
    return mock.patch("ppmix._reading.reading.FACTORS", [])


def assert_numpyros_elbo(fit, x):
    estimate, error = numpyro_elbo(fit, x, draws=2000)
    assert fit.elbo == pytest.approx(estimate, abs=4 * np.hypot(error, fit.elbo_error))
    assert error < 0.1 and 0 < fit.elbo_error < 0.1


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_forced_on_a_conjugate_model_it_finds_the_closed_form(objective):
    closed = fit_two(example("hand_typed_dnw"), X, objective, tol=1e-9)
    with forced():
        general = fit_two(example("hand_typed_dnw"), X, objective, tol=1e-9)
    assert set(routes(general).values()) == {"general"}
    for part in ("weights", "means", "covariances"):
        tolerance = 1e-3 if objective == "vb" else 1e-4
        np.testing.assert_allclose(getattr(general, part), getattr(closed, part), atol=tolerance)
    if objective == "vb":
        assert closed.elbo - 0.1 < general.elbo < closed.elbo
        np.testing.assert_allclose(general.score_samples(X), closed.score_samples(X), atol=0.02)
    else:
        assert general.history[-1] == pytest.approx(closed.history[-1], abs=1e-4)


def test_blocks_for_many_parameters_lose_nothing_with_noise_and_missing_cells():
    x, z = blobs(400, 6 * np.eye(8)[:4])
    x[::7, 0] = np.nan
    model = dnw(1.0, 0.0, 0.1, 3.0, 2.0, covariance="diag", noise=True)
    closed = ppmix.fit(x, model, n_components=4, init=z)
    with forced():
        general = ppmix.fit(x, model, n_components=4, init=z)
    assert general.declaration.guide.factors[0].q.root.own.shape == (4, 16, 16)
    assert closed.elbo - 0.5 < general.elbo < closed.elbo
    np.testing.assert_allclose(general.means, closed.means, atol=1e-3)


@pytest.fixture(scope="module")
def lkj():
    return fit_two(example("lkj"))


def test_the_elbo_is_numpyros_and_the_scores_agree_with_it(lkj):
    assert_numpyros_elbo(lkj, X)
    assert lkj.log_evidence == pytest.approx(lkj.elbo + np.log(2)) == lkj.path[2]
    assert np.diff(lkj.history).min() > -1e-9


def test_posterior_means_agree_with_nuts(lkj):
    with jax.enable_x64(True):
        key = jax.random.PRNGKey(0)
        draws = Predictive(lkj.guide, num_samples=1000)(key, X)
        start = init_to_value(values=lkj.declaration.guide.values())
        chain = MCMC(
            NUTS(lkj.model, init_strategy=start),
            num_warmup=150,
            num_samples=400,
            progress_bar=False,
        )
        chain.run(key, X)
        theirs, ours = jax.tree.map(np.asarray, (chain.get_samples(), draws))
    assert set(theirs) == {"weights", "means", "scales", "correlations"}
    for name, values in theirs.items():
        assert (abs(ours[name].mean(0) - values.mean(0)) <= values.std(0) / 2 + 1e-12).all()


def test_a_fit_holds_no_program_and_a_second_compiles_none(lkj):
    pickle.dumps(lkj.declaration.guide)
    before = compiled.cache_info().misses
    assert fit_two(example("lkj")).elbo == lkj.elbo
    assert compiled.cache_info().misses == before


def test_the_guide_serves_svi_and_predictive_in_float32():
    fit, key = fit_two(shrunk(1.0), Y), jax.random.PRNGKey(0)
    svi = SVI(fit.model, fit.guide, numpyro.optim.Adam(0.1), Trace_ELBO())
    loss = jax.jit(lambda key: svi.update(svi.init(key, Y), Y)[1])(key)
    assert -loss == pytest.approx(fit.elbo, abs=3)
    rows = jax.jit(Predictive(fit.model, guide=fit.guide, num_samples=20))(key)["x"]
    assert rows.shape == (20, 272, 1) and rows.mean() == pytest.approx(Y.mean(), abs=0.1)


def shrunk(width, spread=None):
    def model(x, k):
        with numpyro.plate("components", k):
            means = numpyro.sample("means", dist.Laplace(3.0, width))
            scales = numpyro.sample("scales", dist.HalfNormal(1.0)) if spread is None else spread
        observe(x, dirichlet(k), dist.Normal(means, scales))

    return model


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_tightening_a_prior_moves_the_fit(objective):
    loose, tight = (fit_two(shrunk(width), Y, objective).means for width in (1.0, 0.01))
    assert (abs(tight - 3) < abs(loose - 3) - 0.03).all()


def test_one_component_has_the_evidence_by_quadrature():
    x, grid = Y[:20], np.linspace(0, 7, 70001)
    joint = -abs(grid - 3) - np.log(2) - ((x[:, None] - grid) ** 2 + np.log(2 * np.pi)).sum(0) / 2
    fit = ppmix.fit(x, shrunk(1.0, spread=1.0), n_components=1)
    assert fit.elbo == pytest.approx(np.log(np.trapezoid(np.exp(joint), grid)), abs=0.02)


def test_k_is_found_and_a_factor_on_k_counts():
    def reluctant(x, k):
        numpyro.factor("prior_on_k", -200.0 * k)
        observe(x, dirichlet(k), dist.Normal(*normal_gamma(x, k)))

    x = blobs(300, [[-4], [3], [10]])[0][:, 0]
    fit = ppmix.fit(x, shrunk(1.0))
    assert fit.n_components == 3 and fit.path[3] == fit.log_evidence == max(fit.path.values())
    assert ppmix.fit(Y, reluctant).n_components == 1


def hierarchy(centred):
    def model(x, k):
        centre = numpyro.sample("centre", dist.Normal(x.mean(0), x.std(0)).to_event(1))
        reach = numpyro.sample("reach", dist.HalfNormal(x.std(0)).to_event(1))
        with numpyro.plate("components", k):
            prior = dist.Normal(centre, reach) if centred else dist.Normal(np.zeros(2), 1.0)
            drawn = numpyro.sample("drawn", prior.to_event(1))
            scales = numpyro.sample("scales", dist.HalfNormal(x.std(0)).to_event(1))
        means = drawn if centred else centre + reach * drawn
        observe(x, dirichlet(k), dist.Normal(means, scales).to_event(1))

    return model


def test_a_hyperprior_is_blind_to_units_and_keeps_the_components_exchangeable():
    scale, offset = np.array([1e-6, 1e6]), np.array([1.0, -1e11])
    plain, moved = (fit_two(hierarchy(True), x) for x in (X, X * scale + offset))
    np.testing.assert_allclose((moved.means - offset) / scale, plain.means, rtol=1e-5)
    assert moved.elbo == pytest.approx(plain.elbo, abs=1e-3)
    assert plain.log_evidence == pytest.approx(plain.elbo + np.log(2))


def test_a_message_length_does_not_depend_on_the_coordinates():
    one, other = (fit_two(hierarchy(centred), X, "mml", tol=1e-8) for centred in (True, False))
    assert one.history[-1] == pytest.approx(other.history[-1], abs=1e-3)


def test_a_collapsed_hyperprior_does_not_win_on_message_length():
    x = blobs(60, [[0, 0]])[0]
    assert ppmix.fit(x, hierarchy(True), "mml", init=np.arange(60) % 2).n_components == 1


def test_params_are_learned():
    def model(x, k):
        weights = numpyro.param("weights", np.ones(k) / k, constraint=constraints.simplex)
        width = numpyro.param("width", 9.0, constraint=constraints.positive)
        means = numpyro.sample("means", dist.Laplace(np.full(k, 3.0), width))
        observe(x, weights, dist.Normal(means, 0.4))

    fit = fit_two(model, Y, tol=1e-8)
    np.testing.assert_allclose(fit.hyper_parameters["weights"], fit.counts / 272, atol=1e-4)
    assert fit.hyper_parameters["width"] == pytest.approx(abs(fit.means - 3).mean(), abs=1e-3)
    assert fit.log_evidence == pytest.approx(fit.elbo + np.log(2) - np.log(272))


def test_ordered_means_take_the_clusters_in_order_whatever_the_start():
    def model(x, k):
        base = dist.Normal(np.zeros(k), 5.0).to_event(1)
        prior = dist.TransformedDistribution(base, dist.transforms.OrderedTransform())
        observe(x, dirichlet(k), dist.Normal(numpyro.sample("means", prior), 0.4))

    one, other = (fit_two(model, Y, init=init) for init in (SHORT, 1 - SHORT))
    assert one.elbo == pytest.approx(other.elbo, abs=1e-3) and one.log_evidence == one.elbo
    np.testing.assert_allclose(one.means[:, 0], [2.05, 4.3], atol=0.05)


def test_tails_and_a_support_that_depends_on_another_site():
    def model(x, k):
        most = numpyro.sample("most", dist.LogNormal(3.0, 0.3))
        df = numpyro.sample("df", dist.Uniform(np.ones(k), 2 + most))
        observe(x, dirichlet(k), dist.StudentT(df, *normal_gamma(x, k)))

    x, z = blobs(600, [[8], [-3]], df=3)
    fit = fit_two(model, x[:, 0], init=z)
    assert routes(fit) == {
        "weights": "closed form",
        "components": "closed form",
        "tails": "general",
    }
    assert fit.n_iter < 40 and (abs(fit.df - 3) < 1.5).all()
    assert_numpyros_elbo(fit, x[:, 0])


def test_a_prior_computed_with_jax_leaves_no_pass_over_the_rows_in_the_program():
    def model(x, k):
        means = numpyro.sample("means", dist.Laplace(jnp.mean(x), jnp.std(x)).expand((k,)))
        observe(x, dirichlet(k), dist.Normal(means, 0.4))

    built = Reading(model, Y).any_guide.factor("components").program()
    with jax.enable_x64(True):
        text = jax.jit(built._features).lower(built.start, built.no_origin).as_text()
    assert "tensor<2xf64>" in text and "tensor<272" not in text


def test_too_many_parameters_are_refused():
    reading = Reading(example("lkj"), np.random.default_rng(0).standard_normal((10, 100)))
    with pytest.raises(ValueError, match="too many for the general route"):
        reading.any_guide.factor("components").program()


GENERAL_ROLES = {
    "hand_typed_dnw": set(),
    "lkj": {"components"},
    "laplace_hyperprior": {"components"},
    "logistic_normal": {"weights"},
    "repulsive": {"components"},
    "independent_normal_wishart": {"weights", "components"},
    "student_t_df": {"tails"},
}


@pytest.mark.parametrize(
    "path",
    [ROOT / "models" / f"{name}.py" for name in (*GENERAL_ROLES, "structures")],
    ids=lambda p: p.stem,
)
def test_the_example_models_run(path, capsys):
    fit = runpy.run_path(str(path), run_name="__main__").get("fit")
    if path.stem == "structures":
        assert "stick-breaking" in capsys.readouterr().out
        return
    assert {r for r, how in routes(fit).items() if how == "general"} == GENERAL_ROLES[path.stem]
    np.testing.assert_allclose(fit.means, [[2.04, 54.5], [4.29, 80]], rtol=0.01)
    assert (fit.log_evidence is None) == (path.stem == "repulsive")


def test_a_hand_written_factor_agrees_with_the_general_route():
    before = list(FACTORS)
    try:
        names = runpy.run_path(str(ROOT / "guides" / "known_scale.py"), run_name="__main__")
        closed = {o: fit_two(names["model"], Y, o, tol=1e-9) for o in OBJECTIVES}
    finally:
        FACTORS[:] = before
    for objective, fit in closed.items():
        general = fit_two(names["model"], Y, objective, tol=1e-9)
        assert fit.routes["components"] == "closed form (KnownScale)"
        assert routes(general)["components"] == "general"
        assert general.history[-1] == pytest.approx(fit.history[-1], abs=1e-5)


def test_intervals_follow_a_prior_with_no_closed_form():
    def known_scale(x, n_components):
        weights = numpyro.sample("weights", dist.Dirichlet(np.ones(n_components)))
        means = numpyro.sample("means", dist.Laplace(3, 2).expand([n_components]))
        mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means, 0.4))
        numpyro.sample("x", mixture, obs=x)

    fit = ppmix.fit(ppmix.datasets.faithful()[:, 0], known_scale, n_components=2)
    assert "90% interval" in fit.summary()
    ends = fit.intervals()
    widths = np.ptp(ends.means[:, 0], axis=1)
    np.testing.assert_allclose(widths, 3.29 * 0.4 / np.sqrt(fit.counts), rtol=0.1)
    np.testing.assert_allclose(ends.sds, 0.4)
