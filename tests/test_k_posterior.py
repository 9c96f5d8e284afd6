"""p(K | x), against sums over every assignment of a few rows."""

import pickle
from dataclasses import replace
from itertools import product

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp, softmax
from support import blobs, exact_evidence

import ppmix
from ppmix.models import dnw

ROWS = np.array([[-2.1, 0.3], [-1.6, -0.4], [0.2, 2.5], [1.9, 0.1], [2.6, -0.7], [6.3, 0.9]])
PRIOR = {"mean_precision": 0.2, "dof": 3.0}
UP_TO_4 = dict.fromkeys(range(1, 5), 1)


def dirichlet(concentration):
    def log_prob(counts):
        a = concentration(counts.shape[1])
        rising = (gammaln(a + counts) - gammaln(a)).sum(1)
        return rising + gammaln(a * counts.shape[1]) - gammaln((a + counts).sum(1))

    return log_prob


def sticks(counts):
    later = counts[:, ::-1].cumsum(1)[:, ::-1][:, 1:]
    return betaln(1 + counts[:, :-1], 1 + later).sum(1)


def enumerated(x, evidence, log_assignments, ks=UP_TO_4, noise=None):
    """`evidence` of a cluster's rows may have an entry for each point of a hyperprior's grid."""
    bits = 2 ** np.arange(len(x))
    subsets = [(code & bits) > 0 for code in range(1, 2 ** len(x))]
    table = np.array([np.atleast_1d(evidence(x[subset])) for subset in subsets])
    table = np.r_[np.zeros_like(table[:1]), table]
    totals = []
    for k in ks:
        size = k + (noise is not None)
        member = np.array(list(product(range(size), repeat=len(x))))[:, None] == np.c_[:size]
        joint = table[member[:, :k] @ bits].sum(1) + log_assignments(member.sum(2))[:, None]
        totals.append(
            logsumexp(joint if noise is None else joint + (member[:, k] @ noise)[:, None])
        )
    return dict(zip(ks, softmax(totals)))


def conjugate(x, scatter=1.0):
    d = x.shape[1]
    return exact_evidence(x, np.zeros(d), scatter=scatter * np.eye(d), **PRIOR)


def assert_near(found, exact):
    assert found.method == "sampling" and sum(found.values()) == pytest.approx(1)
    assert sum(abs(found[k] - p) for k, p in exact.items()) / 2 < 0.03
    for k, p in exact.items():
        assert abs(found[k] - p) < 4 * found.standard_error[k] + 1e-4


def observe(x, weights, components):
    with numpyro.plate("rows", len(x)):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=x)


@pytest.fixture(scope="module")
def tiny():
    return ppmix.fit(ROWS, dnw(1.0, mean=0.0, scatter=1.0, **PRIOR))


def test_a_built_in_prior_gives_the_exact_posterior(tiny):
    found = tiny.k_posterior()
    assert list(found) == [1, 2, 3, 4, 5, 6]
    assert_near(found, enumerated(ROWS, conjugate, dirichlet(lambda k: 1), ks=range(1, 7)))


def test_diagonal_components_beside_noise():
    fit = ppmix.fit(ROWS, dnw(mean=0.0, scatter=1.0, covariance="diag", noise=True, **PRIOR))
    noise = fit.density.noise.log_density(np, ROWS)

    def evidence(x):
        return conjugate(x[:, :1]) + conjugate(x[:, 1:])

    exact = enumerated(ROWS, evidence, dirichlet(lambda k: 2), noise=noise)
    assert_near(fit.k_posterior(UP_TO_4, tol=0.04), exact)


def test_missing_cells_are_integrated_out():
    x = ROWS[:5].copy()
    x[1, 1] = np.nan
    fit = ppmix.fit(x, dnw(mean=0.0, scatter=1.0, **PRIOR))
    angles = np.pi * ((np.arange(100) + 0.5) / 100 - 0.5)

    def evidence(x):
        if not np.isnan(x).any():
            return conjugate(x)
        values = [conjugate(np.nan_to_num(x, nan=np.tan(angle))) for angle in angles]
        return logsumexp(values, b=np.pi / 100 / np.cos(angles) ** 2)

    assert_near(fit.k_posterior(UP_TO_4, tol=0.04), enumerated(x, evidence, dirichlet(lambda k: 2)))


def test_a_count_is_so_many_rows_and_rounding_is_part_of_the_density():
    model = dnw(mean=0.0, scatter=0.2, resolution=1.0, **PRIOR)
    fit = ppmix.fit([-2, 1, 2, 9], model, sample_weight=[3, 2, 1, 0], weighting="counts")

    def evidence(x):
        widened = 0.2 + len(x) / 12
        return conjugate(x, widened) + PRIOR["dof"] / 2 * np.log(0.2 / widened)

    exact = enumerated(np.c_[[-2, -2, -2, 1, 1, 2]], evidence, dirichlet(lambda k: 2))
    assert_near(fit.k_posterior(UP_TO_4, tol=0.04), exact)


def test_a_component_takes_the_narrowing_of_one_of_the_fits():
    fit = ppmix.fit(ROWS[:, :1], dnw(mean=0.0, scatter=1.0, **PRIOR), n_components=2)
    weights, prior = fit.declaration.guide.factors
    narrowing = np.array([1.0, 0.05])
    guide = replace(
        fit.declaration.guide,
        factors=(weights, replace(prior, q=prior.q._replace(narrowing=narrowing))),
    )
    fit = replace(fit, declaration=replace(fit.declaration, guide=guide))

    def evidence(x):
        each = [exact_evidence(x, 0, 0.2 * s, 3.0, s * np.eye(1)) for s in narrowing]
        return logsumexp(each) - np.log(2)

    assert_near(
        fit.k_posterior(UP_TO_4, tol=0.04),
        enumerated(ROWS[:, :1], evidence, dirichlet(lambda k: 2)),
    )


def test_an_own_prior_with_a_hyperprior_sorted_means_and_a_prior_on_k():
    def model(x, k):
        numpyro.factor("k", -0.3 * k)
        weights = numpyro.sample("weights", dist.Dirichlet(np.full(k, 3 / k)))
        scale = numpyro.sample("scale", dist.LogNormal(0, 0.7))
        means = numpyro.sample("means", dist.Normal(0, 4).expand([k]).to_event(1))
        observe(x, weights, dist.Normal(jnp.sort(means), scale))

    scales = stats.lognorm(0.7).ppf((np.arange(200) + 0.5) / 200)

    def evidence(x):
        covariances = 16 + scales[:, None, None] ** 2 * np.eye(len(x))
        return (
            -(np.linalg.slogdet(2 * np.pi * covariances)[1] + np.linalg.inv(covariances) @ x @ x)
            / 2
        )

    def log_assignments(counts):
        return dirichlet(lambda k: 3 / k)(counts) - 0.3 * counts.shape[1]

    found = ppmix.fit(ROWS[:, 0], model, n_components=2).k_posterior(UP_TO_4, tol=0.06)
    assert "chains" in found.note
    assert_near(found, enumerated(ROWS[:, 0], evidence, log_assignments))


def test_categories_and_counts():
    x = np.array([[0, 1], [0, 0], [1, 2], [2, 5], [2, 7]])
    fit = ppmix.fit(x, dnw(learn=False, kinds={0: "categorical", 1: "count"}), n_components=2)
    a = 1 + 3 * np.array([0.4, 0.2, 0.4])
    shape = 1.1
    rate = shape / (3.0 + 0.5 / 5)

    def evidence(x):
        levels = np.bincount(x[:, 0], minlength=3)
        total = shape + x[:, 1].sum()
        by_levels = (gammaln(a + levels) - gammaln(a)).sum() + gammaln(6) - gammaln(6 + len(x))
        by_counts = gammaln(total) - gammaln(shape) + shape * np.log(rate)
        return by_levels + by_counts - total * np.log(rate + len(x))

    assert_near(fit.k_posterior(UP_TO_4, tol=0.04), enumerated(x, evidence, dirichlet(lambda k: 2)))


def test_what_one_component_learned_does_not_make_the_others_its_copies():
    fit = ppmix.fit(np.random.default_rng(7).normal(size=100))
    found = fit.k_posterior(dict.fromkeys(range(1, 9), 1), tol=0.1)
    assert found[1] > 0.7 and "dof = 2, scatter, mean_precision = 0.0025" in found.note


def test_a_prior_that_tells_components_apart_is_sampled_at_each_k():
    model = dnw(mean=0.0, scatter=1.0, covariance="diag", weights="stick_breaking", **PRIOR)
    fit = ppmix.fit(ROWS[:, :1], model)
    found = fit.k_posterior({2: 1, 3: 1})
    assert "each K" in found.note and found[1] == 0
    assert_near(found, enumerated(ROWS[:, :1], conjugate, sticks, ks=(2, 3)))


def test_a_prior_that_changes_with_k_is_not_taken_for_one_that_does_not(monkeypatch):
    def model(x, k):
        spread = 4.0 if k < 4 else 8.0
        means = numpyro.sample("means", dist.Normal(0, spread).expand([k]).to_event(1))
        observe(x, np.full(k, 1 / k), dist.Normal(means, 1.0))

    monkeypatch.setattr("ppmix._k_posterior.tempering._MOST_COORDINATES", 0)
    with pytest.raises(ValueError, match="depend on each other or on K"):
        ppmix.fit(ROWS[:, 0], model, n_components=2).k_posterior(UP_TO_4, method="sampling")


def test_a_file_holds_no_rows_so_a_loaded_fit_takes_them(tiny, tmp_path, capsys):
    tiny.save(tmp_path / "fit.npz")
    loaded = ppmix.load(tmp_path / "fit.npz")
    assert loaded.k_posterior().method == "bound" and "x=" in repr(loaded.k_posterior())
    found = loaded.k_posterior(x=ROWS[::-1], tol=0.1, seed=3, progress=True)
    assert "p(K | x)" in capsys.readouterr().err
    assert found == tiny.k_posterior(tol=0.1, seed=3)
    assert pickle.loads(pickle.dumps(found)).standard_error == found.standard_error
    with pytest.raises(ValueError, match="not the fitted rows"):
        loaded.k_posterior(x=ROWS + 1)


def test_limits_on_k_and_labels_are_kept():
    assert ppmix.fit(ROWS, n_components=2).k_posterior() == {2: 1.0}
    assert list(ppmix.fit(ROWS, max_components=2).k_posterior(lambda k: 0.5**k, tol=0.1)) == [1, 2]
    labelled = ppmix.fit(ROWS, labels=["a", "a", None, "b", "b", None]).k_posterior()
    assert labelled.method == "bound" and min(labelled) == 2 and "class" in labelled.note


def test_on_many_rows_it_is_sure_of_clean_clusters():
    fit = ppmix.fit(blobs(3000)[0])
    found = fit.k_posterior()
    assert fit.declaration.kept_rows is None and "1,000 rows" in found.note
    assert found[3] > 0.99 and list(found) == list(range(1, max(fit.path) + 1))


def test_a_ragged_path_allows_for_the_k_that_another_seed_found():
    """The paths are those of two searches on one skewed data set."""
    fit = ppmix.fit(blobs(1200)[0])
    paths = {
        16: {12: -26.0, 13: -29.4, 14: -26.5, 15: -1.9, 16: 0.0, 17: -3.2, 18: -13.5, 21: -64.6},
        18: {12: -23.8, 13: -26.7, 14: -6.8, 15: -5.5, 16: -1.1, 17: -0.1, 18: 0.0, 19: -4.6},
    }
    for path in paths.values():
        found = replace(fit, path=path).k_posterior()
        assert max(found.values()) < 0.5 and min(found[k] for k in paths) > 0.02
        assert list(found) == list(range(12, 22))
        keen = replace(fit, path=path).k_posterior(lambda k: 3.0**k)
        assert keen[18] / keen[16] == pytest.approx(9 * found[18] / found[16])


def test_bad_input_names_its_cause(tiny):
    with pytest.raises(ValueError, match=r"improper.*'means'"):
        ppmix.fit(ROWS, dnw(mean="free")).k_posterior()
    with pytest.raises(ValueError, match="not negative"):
        tiny.k_posterior({1: 1, 2: -1})
    with pytest.raises(ValueError, match="above 0"):
        tiny.k_posterior(lambda k: 0)
    with pytest.raises(TypeError, match="function of K or a dict"):
        tiny.k_posterior([0.5, 0.5])
    with pytest.raises(ValueError, match="method"):
        tiny.k_posterior(method="gibbs")
    with pytest.raises(ValueError, match="tol"):
        tiny.k_posterior(tol=0)
