"""Users' spellings of conjugate models, models that are nearly so, and bad ones."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from own_models import CENTRE, SCATTER, SHORT, X, dirichlet, example, normal_gamma, observe, routes
from support import blobs, numpyro_elbo

import ppmix
from ppmix._posterior.scatter import honest_guide
from ppmix._reading.reading import Reading
from ppmix.models import dnw, student_t

Y = X[:, 0]
PRIOR = {"concentration": 1.0, "mean": CENTRE, "mean_precision": 0.1, "dof": 4.0}


def fit_two(model, x=X, init=SHORT):
    return ppmix.fit(x, model, n_components=2, init=init, tol=1e-9)


def test_a_hand_typed_model_that_reads_x_has_the_built_ins_elbo():
    fit, built_in = (
        ppmix.fit(X, m) for m in (example("hand_typed_dnw"), dnw(**PRIOR, scatter=SCATTER))
    )
    assert fit.n_components == built_in.n_components
    assert fit.elbo == pytest.approx(built_in.elbo, abs=1e-6)
    assert set(routes(fit).values()) == {"closed form"} and fit.elbo_error == 0


def by_scale_matrix(x, k):
    prior = dist.Wishart(4, scale_matrix=np.linalg.inv(SCATTER))
    t = numpyro.sample("t", prior.expand((k,)).to_event(1))
    m = numpyro.sample("m", dist.MultivariateNormal(CENTRE, jnp.linalg.inv(t) / 0.1).to_event(1))
    observe(x, dirichlet(k), dist.MultivariateNormal(m, precision_matrix=t))


def by_covariance(x, k, df=None):
    with numpyro.plate("components", k):
        c = numpyro.sample("c", dist.InverseWishart(4.0, rate_matrix=np.linalg.inv(SCATTER)))
        m = numpyro.sample("m", dist.MultivariateNormal(CENTRE, c / 0.1))
    tril = jnp.linalg.cholesky(c)
    gaussian = dist.MultivariateNormal(m, scale_tril=tril)
    observe(x, dirichlet(k), gaussian if df is None else dist.MultivariateStudentT(df, m, tril))


def tied(x, k):
    t = numpyro.sample("t", dist.Wishart(4.0, rate_matrix=SCATTER))
    with numpyro.plate("components", k):
        m = numpyro.sample("m", dist.MultivariateNormal(CENTRE, precision_matrix=0.1 * t))
    observe(x, dirichlet(k), dist.MultivariateNormal(m, precision_matrix=t))


def in_two_plates(x, k):
    with numpyro.plate("components", k, dim=-2), numpyro.plate("columns", 2, dim=-1):
        v = numpyro.sample("v", dist.InverseGamma(2.0, SCATTER.diagonal() / 2))
        m = numpyro.sample("m", dist.Normal(CENTRE, (v / 0.1) ** 0.5))
    observe(x, dirichlet(k), dist.Normal(m, v**0.5).to_event(1))


SPELLINGS = {
    "scale matrix": (by_scale_matrix, dnw(**PRIOR, scatter=SCATTER)),
    "inverse Wishart": (by_covariance, dnw(**PRIOR, scatter=SCATTER)),
    "Student-t": (lambda x, k: by_covariance(x, k, 4), student_t(4, **PRIOR, scatter=SCATTER)),
    "tied": (tied, dnw(**PRIOR, scatter=SCATTER, covariance="tied")),
    "inverse Gamma": (in_two_plates, dnw(**PRIOR, scatter=SCATTER.diagonal(), covariance="diag")),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings_have_it_too(name):
    own, built_in = map(fit_two, SPELLINGS[name])
    assert set(routes(own).values()) == {"closed form"}
    assert own.elbo == pytest.approx(built_in.elbo, abs=1e-6)


def test_a_prior_that_depends_on_k_is_read_at_each_k():
    def model(x, k):
        observe(x, dirichlet(k, 1 / k), dist.Normal(*normal_gamma(x, k)))

    fit = ppmix.fit(Y, model, n_components=4, tol=1e-9)
    built_in = ppmix.fit(Y, dnw(0.25, 3.0, 0.1, 4.0, 2.0), n_components=4, init=fit, tol=1e-9)
    assert fit.elbo == pytest.approx(built_in.elbo, abs=1e-5)


def test_each_components_own_prior_gets_the_cluster_that_suits_it():
    def model(x, k):
        t = numpyro.sample("t", dist.Gamma(20.0, np.array([4.0, 1.0])))
        m = numpyro.sample("m", dist.Normal(3.0, (0.1 * t) ** -0.5))
        observe(x, dirichlet(k), dist.Normal(m, t**-0.5))

    one, other = (fit_two(model, Y, init) for init in (SHORT, 1 - SHORT))
    assert one.means[1, 0] < 3 and one.elbo == pytest.approx(other.elbo, abs=1e-6)
    assert one.log_evidence == one.elbo
    estimate, error = numpyro_elbo(one, Y)
    assert one.elbo == pytest.approx(estimate, abs=4 * error)


def test_a_param_of_a_conjugate_prior_is_learned_in_closed_form():
    def model(x, k, held=None):
        strength = held or numpyro.param("strength", 5.0, constraint=constraints.positive)
        observe(x, dirichlet(k), dist.Normal(*normal_gamma(x, k, strength)))

    fit = fit_two(model, Y)
    best = float(fit.hyper_parameters["strength"])
    assert routes(fit)["components"] == "closed form"
    for held in (0.9 * best, 1.1 * best):
        assert fit_two(lambda x, k, held=held: model(x, k, held), Y).elbo < fit.elbo


def nearly(change):
    def model(x, k):
        weights, (means, scales) = dirichlet(k), normal_gamma(x, k)
        observe(x, weights, dist.Normal(*change(weights, means, scales)))

    return model


def distant_wall(weights, means, scales):
    numpyro.factor("wall", jnp.where(scales < 1e-4, -1e3, 0.0).sum())
    return means, scales


@pytest.mark.parametrize(
    ("change", "general"),
    [
        (lambda w, m, s: (m, (s**2 + 1e-6) ** 0.5), {"components"}),
        (lambda w, m, s: (m, 1 / s), {"components"}),
        (lambda w, m, s: (m + 1e-6 * w, s), {"weights", "components"}),
        (distant_wall, {"components"}),
    ],
    ids=["jitter", "precision as a variance", "means that use the weights", "distant wall"],
)
def test_a_nearly_conjugate_model_is_not_read_as_conjugate(change, general):
    factors = Reading(nearly(change), Y).any_guide.factors
    assert {r for f in factors if f.route.startswith("general") for r in f.roles} == general


def test_a_clip_that_only_the_fit_reaches_is_honoured():
    def model(x, k):
        t = numpyro.sample("t", dist.Gamma(2.0, np.full(k, 1e-6)))
        m = numpyro.sample("m", dist.Normal(0.0, (0.1 * t) ** -0.5))
        observe(x, dirichlet(k), dist.Normal(m, jnp.minimum(t, 1e4) ** -0.5))

    fit = fit_two(model, Y / 1000)
    assert routes(fit)["components"] == "general"
    assert fit.covariances.min() >= 0.999e-4


def plain(x, k):
    observe(x, dirichlet(k), dist.Normal(*normal_gamma(x, k)))


def with_means(prior, factor=None):
    def model(x, k):
        means = numpyro.sample("means", prior.expand((k,)))
        if factor:
            numpyro.factor("extra", factor(means))
        observe(x, dirichlet(k), dist.Normal(means, 1.0))

    return model


def subsampled(x, k):
    with numpyro.plate("rows", len(x), subsample_size=10):
        plain(x, k)


WIDE = dist.Normal(0.0, 5.0)
BAD = {
    "(?s)no observed site.*MixtureSameFamily": lambda x, k: dirichlet(k),
    r"several observed sites, \['x', 'y'\]": lambda x, k: (
        plain(x, k),
        numpyro.sample("y", WIDE, obs=1.0),
    ),
    "'x' is a Laplace, which is no mixture": lambda x, k: numpyro.sample(
        "x", dist.Laplace(numpyro.sample("centre", WIDE)), obs=x
    ),
    "ignores n_components.*'x' has 2": lambda x, k: plain(x, 2),
    "failed .* n_components=3": lambda x, k: observe(
        x, dirichlet(k), dist.Normal(*normal_gamma(x, 2))
    ),
    "'x' is scaled or masked.*sample_weight": numpyro.handlers.scale(plain, 0.5),
    "'x' is scaled or masked.*NaN for missing": numpyro.handlers.mask(plain, False),
    "'x' observes something other than x": lambda x, k: plain(x - 1, k),
    "weights at site 'x' must be positive and sum to 1": lambda x, k: observe(
        x, np.ones(k), dist.Normal(*normal_gamma(x, k))
    ),
    "'rows' subsamples": subsampled,
    "prior at site 'means' is NaN": with_means(dist.Normal(np.nan, 1.0, validate_args=False)),
    "scale at site 'means' must be positive": with_means(dist.Normal(0, -1, validate_args=False)),
    "prior at site 'extra' is NaN": with_means(WIDE, lambda m: jnp.log(-(m**2)).sum()),
    r"gradient at sites \['means'\] is NaN": with_means(
        WIDE, lambda m: (((m - m[:, None]) ** 2) ** 0.5).sum()
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_model_is_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        ppmix.fit(Y, BAD[message], init=SHORT)


def learned_wishart(bounds):
    def model(x, k):
        dof = numpyro.param("dof", bounds(k)[0] + 1, constraint=constraints.interval(*bounds(k)))
        scatter = numpyro.param("scatter", 4 * np.eye(2), constraint=constraints.positive_definite)
        with numpyro.plate("components", k):
            precisions = numpyro.sample("precisions", dist.Wishart(dof, rate_matrix=scatter))
            prior = dist.MultivariateNormal(np.zeros(2), precision_matrix=0.01 * precisions)
            means = numpyro.sample("means", prior)
        observe(x, dirichlet(k), dist.MultivariateNormal(means, precision_matrix=precisions))

    return model


def test_a_bound_that_depends_on_k_holds_at_the_k_that_is_found():
    x = blobs(300, 10 * np.arange(5)[:, None] * [1, -1])[0]
    fit = ppmix.fit(x, learned_wishart(lambda k: (2.0, min(20.0, 4 + 48 / k))))
    assert fit.n_components == 5
    assert fit.hyper_parameters["dof"] == pytest.approx(13.6)


def test_the_draws_keep_a_learned_dof_within_its_bounds():
    fit = ppmix.fit(blobs(120, [[0, 0], [9, 0]])[0], learned_wishart(lambda k: (100.0, 200.0)))
    assert fit.hyper_parameters["dof"] > 110
    assert honest_guide(fit).factor("components").dof == pytest.approx(100)
