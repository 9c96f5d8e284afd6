"""Student-t components and the noise component."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score
from support import blobs

import ppmix
from ppmix.guides import GammaTails
from ppmix.models import dnw, student_t


@pytest.mark.parametrize("form", [None, "free"])
@pytest.mark.parametrize("df", [3, 5])
def test_degrees_of_freedom_are_recovered_in_few_sweeps(form, df):
    x, z = blobs(6000, 2 * np.array([[0, 0, 0], [8, 0, 0], [4, 7, 0]]), seed=df, df=df)
    fit = ppmix.fit(x, student_t(form), n_components=3, init=z)
    np.testing.assert_allclose(fit.df, df, rtol=0.2)
    np.testing.assert_allclose(fit.covariances, [np.eye(3)] * 3, atol=0.15)
    assert fit.converged
    assert fit.history[min(29, fit.n_iter - 1)] > fit.history[-1] - 0.05


def test_a_leap_that_loses_is_undone(monkeypatch):
    leap, leaps = GammaTails.leap, []

    def reckless(self, statistics, factors):
        leaps.append(statistics.log_scale is not None)
        if leaps[-1]:
            statistics = statistics._replace(log_scale=statistics.log_scale - 1e3)
        return leap(self, statistics, factors)

    monkeypatch.setattr(GammaTails, "leap", reckless)
    x, z = blobs(600, df=5)
    fit = ppmix.fit(x, student_t(), n_components=3, init=z, tol=0, max_iter=15)
    assert sum(leaps) == 15
    assert np.diff(fit.history).min() > 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", [dnw, student_t])
def test_gross_outliers_go_to_the_noise(family, seed):
    x, z = blobs(600, seed=seed)
    x[:60] = np.random.default_rng(seed).uniform(-30, 30, (60, 2))
    fit = ppmix.fit(x, family(noise=True))
    assert fit.n_components == 3
    assert fit.noise_weight == pytest.approx(0.1, abs=0.025)
    assert adjusted_rand_score(z[60:], fit.predict(x[60:])) > 0.95
    assert fit.predict_proba(x).shape == (600, 4)
    assert fit.predict([[1e3, 1e3]]) == -1


def test_the_predictive_density_is_close_to_the_guides_own_average(rng):
    x = blobs(60, [[0.0, 0.0]], df=4)[0]
    fit = ppmix.fit(x, student_t(4), n_components=1)
    q, new = fit.declaration.guide.factor("components").q, x[:20]
    dof, beta = q.dof.item(), q.mean_precision.item()
    densities = []
    for precision in stats.wishart(dof, q.precision[0, 0] / dof).rvs(1500, random_state=rng):
        scale = np.linalg.inv(precision)
        mean = rng.multivariate_normal(q.mean[0], scale / beta)
        densities.append(stats.multivariate_t(mean, scale, df=4).logpdf(new))
    exact = logsumexp(densities, axis=0) - np.log(1500)
    plug_in = stats.multivariate_t(fit.means[0], fit.covariances[0], df=4).logpdf(new)
    error = np.abs(fit.score_samples(new) - exact).mean()
    assert error < 0.01 and error < np.abs(plug_in - exact).mean()
