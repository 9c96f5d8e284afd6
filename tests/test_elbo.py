"""The bound and the updates, against closed forms, NumPyro and scikit-learn."""

import numpy as np
import pytest
from scipy.special import gammaln
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture
from support import MANY, blobs, exact_evidence, numpyro_elbo, with_holes

import ppmix
from ppmix.models import dnw, flat, jeffreys, student_t

SCATTER = np.array([[2.0, 3.0], [3.0, 90.0]])
PRIOR = {"mean": np.array([3.0, 60.0]), "mean_precision": 0.1, "dof": 4.5}


@pytest.mark.parametrize("covariance", ["full", "tied"])
def test_one_component_has_the_exact_evidence(covariance):
    x = ppmix.datasets.faithful()
    fit = ppmix.fit(x, dnw(**PRIOR, scatter=SCATTER, covariance=covariance), n_components=1)
    assert fit.elbo == pytest.approx(exact_evidence(x, **PRIOR, scatter=SCATTER), abs=1e-8)
    assert fit.log_evidence == fit.elbo


def test_one_diagonal_component_has_the_exact_evidence():
    x = ppmix.datasets.faithful()
    fit = ppmix.fit(x, dnw(**PRIOR, scatter=SCATTER.diagonal(), covariance="diag"), n_components=1)
    each = [
        exact_evidence(x[:, [j]], PRIOR["mean"][j], 0.1, 4.5, SCATTER[[j]][:, [j]]) for j in (0, 1)
    ]
    assert fit.elbo == pytest.approx(sum(each), abs=1e-8)


def test_one_spherical_component_has_the_exact_evidence():
    x = ppmix.datasets.faithful()
    fit = ppmix.fit(x, dnw(**PRIOR, scatter=7.0, covariance="spherical"), n_components=1)
    n, d = x.shape
    gap = x.mean(0) - PRIOR["mean"]
    after = 7 + n * x.var(0).sum() + 0.1 * n / (0.1 + n) * gap @ gap
    exact = d / 2 * (np.log(0.1 / (0.1 + n)) - n * np.log(np.pi)) + 4.5 / 2 * np.log(7)
    exact += gammaln((4.5 + n * d) / 2) - gammaln(4.5 / 2) - (4.5 + n * d) / 2 * np.log(after)
    assert fit.elbo == pytest.approx(exact, abs=1e-8)


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_the_predictive_density_is_a_ratio_of_evidences(covariance):
    x = ppmix.datasets.faithful()[:12]
    model = dnw(**PRIOR, scatter=5.0, covariance=covariance)
    before, after = (ppmix.fit(rows, model, n_components=1) for rows in (x[:-1], x))
    assert before.score_samples(x[-1:])[0] == pytest.approx(after.elbo - before.elbo, abs=1e-9)


OVERLAPPING = blobs(90, [[0, 0, 0], [3, 1, 0]], df=5)[0]
FORMS = {
    "default": (dnw(), {}),
    "diag": (dnw(covariance="diag"), {"holes": True}),
    "spherical": (dnw(covariance="spherical"), {}),
    "tied sticks": (dnw(covariance="tied", weights="stick_breaking"), {}),
    "jeffreys": (jeffreys(), {}),
    "rounded, weighted, labelled": (
        dnw(resolution=1.0),
        {"sample_weight": 1 + np.arange(90) % 3, "labels": ["a"] * 3 + [None] * 87},
    ),
    "t, noise, holes, rounded": (student_t(df=4, noise=True, resolution=0.5), {"holes": True}),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_elbo_is_numpyros(name):
    model, options = FORMS[name][0], dict(FORMS[name][1])
    x = with_holes(OVERLAPPING) if options.pop("holes", False) else OVERLAPPING
    fit = ppmix.fit(x, model, n_components=2, **options)
    estimate, error = numpyro_elbo(fit, x, draws=2000)
    assert error < 0.15
    assert fit.elbo == pytest.approx(estimate, abs=4 * error)


@pytest.mark.parametrize("df", [None, "free"])
def test_learned_tails_fall_short_of_numpyros_elbo_by_the_slack(df):
    fit = ppmix.fit(OVERLAPPING, student_t(df), n_components=2)
    estimate, error = numpyro_elbo(fit, OVERLAPPING, draws=2000)
    assert -3 * error < estimate - fit.elbo < 2 * 0.26 + 3 * error


def test_summing_out_the_latents_tightens_the_bound():
    x = with_holes(OVERLAPPING)
    fit = ppmix.fit(x, student_t(df=4, noise=True), n_components=2)
    estimate, error = numpyro_elbo(fit, x, explicit=False)
    assert fit.elbo + 3 * error < estimate < fit.elbo + 6


def _started_from(peer, x, z):
    def initialise(self, x, random_state, **_):
        self._initialize(x, np.eye(z.max() + 1)[z])

    return type("Started", (type(peer),), {"_initialize_parameters": initialise})(
        **peer.get_params()
    ).fit(x)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", ["full", "diag"])
@pytest.mark.parametrize("n", [300, MANY])
def test_vb_follows_scikit_learn(covariance, n):
    x, z = blobs(n, [[0, 0], [3, 0], [1, 3]])
    z[::3] = 0
    scatter = np.array([[2.0, 0.3], [0.3, 1.0]]) if covariance == "full" else np.array([2.0, 1.0])
    model = dnw(0.5, [1, 1], 0.2, 3.0, scatter, covariance=covariance)
    fit = ppmix.fit(x, model, n_components=3, init=z, tol=1e-11)
    peer = BayesianGaussianMixture(
        n_components=3,
        covariance_type=covariance,
        weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=0.5,
        mean_prior=[1, 1],
        mean_precision_prior=0.2,
        degrees_of_freedom_prior=3.0,
        covariance_prior=scatter,
        reg_covar=0,
        tol=0,
        max_iter=15,
    )
    if covariance == "full":
        fit = ppmix.fit(x, model, n_components=3, init=z, tol=0, max_iter=15)
        tolerance = 1e-10
    else:
        # scikit-learn's E ln|T| for a diagonal T is that of a full Wishart: O(1 / n) away.
        peer.set_params(max_iter=300)
        tolerance = 1e-3
    peer = _started_from(peer, x, z)
    order = np.argsort(peer.means_[:, 0])
    covariances = fit.covariances if covariance == "full" else fit.covariances.diagonal(0, 1, 2)
    np.testing.assert_allclose(fit.weights, peer.weights_[order], atol=tolerance)
    np.testing.assert_allclose(fit.means, peer.means_[order], atol=tolerance)
    np.testing.assert_allclose(covariances, peer.covariances_[order], atol=tolerance)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", ["full", "diag", "spherical", "tied"])
def test_a_vanishing_prior_gives_scikit_learns_em(covariance):
    x, z = blobs(300, [[0, 0], [3, 0], [1, 3]])
    # A mode under a conjugate prior divides by n + dof - b - 1, plus 1 for each mean.
    dof = {"full": 2.0, "diag": 1.0, "spherical": 1e-12, "tied": 1 + 1e-12}[covariance]
    model = dnw(1.0, [0, 0], 1e-12, dof, 1e-12, covariance=covariance)
    fit = ppmix.fit(x, model, "map", n_components=3, init=z, tol=0, max_iter=1)
    peer = GaussianMixture(3, covariance_type=covariance, reg_covar=0, tol=0, max_iter=1)
    peer = _started_from(peer, x, z)
    tolerance = 5e-3 if covariance == "tied" else 1e-9
    np.testing.assert_allclose(
        fit.means, peer.means_[np.argsort(peer.means_[:, 0])], atol=tolerance
    )
    np.testing.assert_allclose(fit.score_samples(x), peer.score_samples(x), atol=10 * tolerance)


def test_the_student_bound_tends_to_the_gaussian_one():
    x, z = blobs(150)
    prior = {"mean": [4, 2], "mean_precision": 0.1, "dof": 3, "scatter": 2.0}
    gaussian = ppmix.fit(x, dnw(**prior), n_components=3, init=z, tol=1e-9).elbo
    gaps = [
        abs(ppmix.fit(x, student_t(df, **prior), n_components=3, init=z, tol=1e-9).elbo - gaussian)
        for df in (1e2, 1e4, 1e6)
    ]
    assert gaps[0] > 30 * gaps[1] > 900 * gaps[2]
    assert gaps[2] < 1e-3


@pytest.mark.parametrize("objective", ["map", "mml", "byy"])
def test_an_objective_without_a_bound_reports_none(objective):
    fit = ppmix.fit(blobs(90)[0], objective=objective, n_components=3)
    assert fit.elbo is None and fit.log_evidence is None


def test_an_improper_prior_has_no_evidence():
    x = blobs(90)[0]
    assert ppmix.fit(x, jeffreys(), n_components=3).log_evidence is None
    assert ppmix.fit(x, flat(), n_components=3).elbo is None
