"""A spelling of a model that has a fast route takes that route, and gives the same ELBO."""

import pickle
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from galaxy_spellings import SPELLINGS, X, assigned, in_a_plate, prior
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from own_models import SHORT, dirichlet, observe, routes
from own_models import X as FAITHFUL

import ppmix


@cache
def fitted(model, k=3):
    return ppmix.fit(X, model, n_components=k)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_galaxies_have_one_elbo_however_the_model_is_written(name):
    fit = fitted(SPELLINGS[name], None if "written" in name else 3)
    assert set(routes(fit).values()) == {"closed form"}
    assert fit.elbo == pytest.approx(fitted(in_a_plate).elbo, abs=1e-8)


def test_k_is_found_for_an_assignment_site():
    found, expected = (ppmix.fit(X, model) for model in (assigned, in_a_plate))
    assert found.path == pytest.approx(expected.path)


def test_an_assignment_site_is_read_without_the_streamed_rows():
    def model(x, k):
        weights, means, scales = prior(X, k)
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("x", dist.Normal(means[z], scales[z]), obs=x[:, 0])

    fit = ppmix.fit(lambda: iter([X[:40, None], X[40:, None]]), model, n_components=3)
    assert fit.elbo == pytest.approx(fitted(in_a_plate).elbo, abs=1e-6)


def test_another_k_than_the_one_written_in_is_refused():
    with pytest.raises(ValueError, match="3 components written in it, not 2"):
        ppmix.fit(X, SPELLINGS["K written in"], n_components=2)


def same_elbo(x, one, other, **options):
    fits = [ppmix.fit(x, model, n_components=2, **options) for model in (one, other)]
    assert fits[0].routes == fits[1].routes
    assert fits[0].elbo == pytest.approx(fits[1].elbo, abs=1e-6)
    return fits[0]


def test_a_site_for_each_column_is_one_diagonal_gaussian():
    def parameters(k):
        with numpyro.plate("components", k, dim=-2), numpyro.plate("columns", 2):
            precisions = numpyro.sample("precisions", dist.Gamma(2.0, 1.0))
            means = numpyro.sample("means", dist.Normal(0, (1e-4 * precisions) ** -0.5))
        return dirichlet(k), means, precisions**-0.5

    def by_column(x, k):
        weights, means, scales = parameters(k)
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("waiting", dist.Normal(means[z, 1], scales[z, 1]), obs=x[:, 1])
            numpyro.sample("eruption", dist.Normal(means[z, 0], scales[z, 0]), obs=x[:, 0])

    def by_plates(x, k):
        weights, means, scales = parameters(k)
        with numpyro.plate("rows", len(x), dim=-2):
            z = numpyro.sample("z", dist.Categorical(weights))[:, 0]
            with numpyro.plate("cells", 2):
                numpyro.sample("x", dist.Normal(means[z], scales[z]), obs=x)

    def together(x, k):
        weights, means, scales = parameters(k)
        observe(x, weights, dist.Normal(means, scales).to_event(1))

    x = FAITHFUL.copy()
    x[::7, 0] = np.nan
    for model in (by_column, by_plates):
        assert routes(same_elbo(x, model, together, init=SHORT))["components"] == "closed form"


def test_a_list_of_student_ts_keeps_their_route():
    def listed(x, k):
        weights, means, scales = prior(x, k)
        components = [dist.StudentT(4, mean, scale) for mean, scale in zip(means, scales)]
        numpyro.sample("x", dist.MixtureGeneral(dist.Categorical(weights), components), obs=x)

    def batched(x, k):
        weights, means, scales = prior(x, k)
        observe(x, weights, dist.StudentT(4, means, scales))

    assert (same_elbo(X, listed, batched).df == 4).all()


def test_the_tutorials_model_with_a_shared_scale_takes_the_general_route():
    def parameters(k):
        weights = numpyro.sample("weights", dist.Dirichlet(0.5 * jnp.ones(k)))
        scale = numpyro.sample("scale", dist.LogNormal(0.0, 2.0))
        with numpyro.plate("components", k):
            return weights, numpyro.sample("locs", dist.Normal(0.0, 10.0)), scale

    def tutorial(data, k):
        weights, locs, scale = parameters(k)
        with numpyro.plate("data", len(data)):
            assignment = numpyro.sample("assignment", dist.Categorical(weights))
            numpyro.sample("obs", dist.Normal(locs[assignment], scale), obs=data)

    def summed(x, k):
        weights, locs, scale = parameters(k)
        observe(x, weights, dist.Normal(locs, scale))

    fit = same_elbo(FAITHFUL[:, 0], tutorial, summed, init=SHORT)
    assert routes(fit) == {"weights": "closed form", "components": "general"}


def test_a_saved_or_pickled_fit_is_a_numpyro_model_in_single_precision(tmp_path):
    fit = fitted(assigned)
    fit.save(tmp_path / "fit")
    values = fit.declaration.guide.values()

    def joint(fit):
        return float(jax.jit(lambda x: log_density(fit.model, (x,), {}, values)[0])(X[:20]))

    expected = joint(fitted(in_a_plate))
    for again in (ppmix.load(tmp_path / "fit", assigned), pickle.loads(pickle.dumps(fit))):
        assert joint(again) == pytest.approx(expected, rel=1e-5)
    draw = Predictive(fit.model, {name: value[None] for name, value in values.items()})
    assert jax.eval_shape(draw, jax.random.key(0))["x"].shape == (1, len(X), 1)
