"""The model that is fitted is the one declared: its limits, its constraints and its evidence."""

from math import lgamma

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from own_models import X, dirichlet, normal_gamma, observe
from support import blobs

import ppmix
from ppmix._reading.reading import Reading
from ppmix._reading.supports import support
from ppmix._util.isolation import scoped
from ppmix.fitting import limits
from ppmix.models import Model, dnw

LINE, ON_LINE = blobs(150, [[-8], [0], [8]], seed=3)
LINE = LINE[:, 0]


def each(name, prior, k):
    return numpyro.sample(name, prior.expand([k, *prior.batch_shape]).to_event())


def with_priors(mean=None, sd=None, arrange=lambda means, sds: (means, sds)):
    def model(x, k):
        means = each("means", mean or dist.Normal(0.0, 10.0), k)
        sds = each("sds", sd or dist.LogNormal(0.0, 0.5), k)
        observe(x, dirichlet(k), dist.Normal(*arrange(means, sds)))

    return model


def fit_line(model, **options):
    return ppmix.fit(LINE, model, n_components=3, init=ON_LINE, **options)


def transformed(base, *steps):
    return dist.TransformedDistribution(base, list(steps), validate_args=False)


def test_a_transformed_prior_has_the_fit_of_the_same_prior_with_a_plain_support():
    limited = transformed(dist.Uniform(np.log(0.1), np.log(0.5)), transforms.ExpTransform())
    fit, plain = (fit_line(with_priors(sd=sd)) for sd in (limited, dist.LogUniform(0.1, 0.5)))
    np.testing.assert_allclose(fit.covariances, plain.covariances, rtol=1e-3)
    assert fit.log_evidence == pytest.approx(plain.log_evidence, abs=0.2)
    for posterior in ("laplace", "mean_field"):
        drawn = fit.to_arviz(LINE, 100, posterior).posterior["sds"]
        assert 0.4 < drawn.min() < drawn.max() <= 0.5


@pytest.mark.parametrize(
    ("prior", "low", "high"),
    [
        (lambda: transformed(dist.Beta(2.0, 2.0), transforms.AffineTransform(5.0, -2.0)), 3, 5),
        (lambda: transformed(dist.LogNormal(), transforms.AffineTransform(2.0, 1.0)), 2, np.inf),
        (lambda: transformed(dist.Uniform(4.0, 9.0), transforms.PowerTransform(0.5)), 2, 3),
    ],
)
def test_the_coordinates_cover_a_transformed_priors_range_and_no_more(prior, low, high):
    with scoped():
        ends = dist.biject_to(support(prior().expand([2]).to_event(1)))(np.array([-800.0, 800.0]))
        np.testing.assert_allclose(np.sort(ends), [low, high])


def with_matrix(**matrix):
    ((name, make),) = matrix.items()

    def model(x, k):
        means = each("means", dist.Normal(np.zeros(2), 50.0), k)
        made = make(each("matrices", dist.InverseWishart(4.0, np.eye(2)), k))
        observe(x, dirichlet(k), dist.MultivariateNormal(means, **{name: made}))

    return model


def with_upper_prior(x, k):
    means = each("means", dist.MultivariateNormal(np.zeros(2), scale_tril=np.tri(2).T), k)
    observe(x, dirichlet(k), dist.Normal(means, 1.0).to_event(1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_matrix(scale_tril=jax.scipy.linalg.cholesky), "scale_tril at site 'x' must be lower"),
        (with_matrix(covariance_matrix=jnp.tril), "covariance_matrix at site 'x' must be symm"),
        (with_upper_prior, "scale_tril at site 'means' must be lower"),
    ],
)
def test_a_matrix_of_the_wrong_form_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        ppmix.fit(X, model, n_components=2)


def test_a_negative_scale_is_refused_at_the_fit_but_not_at_a_made_up_point():
    with pytest.raises(ValueError, match="scale at site 'x' must be positive"):
        fit_line(with_priors(arrange=lambda means, sds: (means, -sds)))
    assert Reading(with_priors(sd=dist.Normal(1.0, 0.1)), LINE).any_guide.is_proper


def test_limits_that_no_support_can_hold_are_refused():
    halves = dist.Categorical(np.ones(2) / 2)
    for prior in (
        dist.FoldedDistribution(dist.Uniform(-1.0, 2.0)),
        dist.MixtureGeneral(halves, [dist.Uniform(0.1, 0.2), dist.Uniform(0.3, 0.4)]),
    ):
        with pytest.raises(ValueError, match="'sds' has hard limits"):
            Reading(with_priors(sd=prior), LINE)


def under(handler):
    def model(x, k):
        with handler():
            means = each("means", dist.Normal(0.0, 10.0), k)
        observe(x, dirichlet(k), dist.Normal(means, 1.0))

    return model


def test_a_prior_without_its_whole_density_has_no_evidence():
    masked = dist.Normal(0.0, 1.0).mask(False)
    assert fit_line(with_priors(mean=masked)).log_evidence is None
    for model in (
        with_priors(sd=transformed(masked, transforms.ExpTransform())),
        under(lambda: numpyro.handlers.mask(mask=False)),
        under(lambda: numpyro.handlers.scale(scale=0.5)),
    ):
        assert not Reading(model, LINE).any_guide.is_proper


@pytest.mark.parametrize(
    ("arrange", "n_modes"),
    [
        (lambda m, s: (jnp.sort(m), s), 6),
        (lambda m, s: (m[jnp.argsort(-m)], s[jnp.argsort(-m)]), 6),
        (lambda m, s: (m[::-1], s), 6),
        (lambda m, s: (m, s * np.array([1.0, 2.0, 1.0])), 2),
    ],
    ids=["sorted", "sorted together", "reversed", "one apart"],
)
def test_the_evidence_counts_every_mode(arrange, n_modes):
    fit = fit_line(with_priors(arrange=arrange))
    assert fit.log_evidence == pytest.approx(fit.elbo + np.log(n_modes))
    if n_modes == 6:
        assert fit.log_evidence == pytest.approx(fit_line(with_priors()).log_evidence, abs=0.2)


def test_conjugate_components_with_the_same_prior_count_as_alike():
    def model(x, k):
        weights = numpyro.sample("weights", dist.Dirichlet(np.array([5.0, 1.0, 1.0])))
        observe(x, weights, dist.Normal(*normal_gamma(x, k)))

    fit = fit_line(model)
    assert fit.log_evidence == pytest.approx(fit.elbo + lgamma(3))


class Subclass(Model):
    def prior(self, summary, k):
        with numpyro.plate("components", k):
            precisions = numpyro.sample("precisions", dist.Gamma(np.full(1, 2.0), 2.0).to_event(1))
            prior = dist.Normal(0.0, (0.01 * precisions) ** -0.5)
            means = numpyro.sample("means", prior.to_event(1))
        return ppmix.Mixture(dirichlet(self.n_weights(k)), means, precisions)

    def n_weights(self, k):
        return k


class WithNoiseWeight(Subclass):
    def n_weights(self, k):
        return k + self.noise


@pytest.mark.parametrize("kind", [Subclass, WithNoiseWeight])
def test_a_subclass_has_the_noise_and_the_resolution_that_it_is_given(kind):
    x = np.append(LINE, np.linspace(-200, 200, 30))
    fit = ppmix.fit(x, kind(noise=True, resolution=0.01), n_components=3)
    assert fit.noise_weight == pytest.approx(30 / 180, abs=0.03)
    np.testing.assert_allclose(fit.means[:, 0], [-8, 0, 8], atol=0.5)
    np.testing.assert_allclose(fit.resolution, [0.01])


def test_the_memory_limit_is_noted_and_leaves_diagonal_models_more_room(monkeypatch):
    x = blobs(500, 12 * np.eye(5))[0]
    monkeypatch.setattr(limits, "MOST_STATE", 3 * 5 * 5)
    full, diagonal = ppmix.fit(x), ppmix.fit(x, dnw(covariance="diag"))
    assert full.n_components == 3 and "fit in memory" in full.notes[-1]
    assert diagonal.n_components == 5 and not diagonal.notes
