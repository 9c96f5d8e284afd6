"""What holds for every model and objective. A new one joins by adding a line to a table."""

from functools import cache
from itertools import product

import numpy as np
import numpyro
import numpyro.distributions as dist
import own_family
import own_models
import pytest
from scipy.spatial.distance import cdist
from support import MANY, blobs

import ppmix
from ppmix.models import dirichlet, dnw, flat, jeffreys, student_t

MODELS = {
    "dnw": dnw(),
    "held": dnw(learn=False),
    "shared mean": dnw(mean="shared"),
    "free mean": dnw(mean="free"),
    "diag": dnw(covariance="diag"),
    "spherical": dnw(covariance="spherical"),
    "tied": dnw(covariance="tied"),
    "sticks": dnw(weights="stick_breaking"),
    "noise": dnw(noise=True),
    "t": student_t(),
    "t, fixed, diag": student_t(4, covariance="diag"),
    "t, free, noise": student_t("free", noise=True),
    "flat": flat(),
    "jeffreys": jeffreys(),
    "jeffreys weights": jeffreys(weights_only=True),
    "dirichlet": dirichlet(),
}
OF_KINDS = {"counts": dnw(kinds="count"), "categories": dnw(kinds="categorical"), "mixed": dnw()}
WITH_EXTRAS = {"regression": dnw(), "t regression": student_t(), "errors": dnw(), "groups": dnw()}
WITH_EXTRAS["groups, sticks"] = dnw(weights="stick_breaking")
OBJECTIVES = ["vb", "map", "mml", "byy"]
# The paper's own forms, each with models that it is derived for.
PAPER_CELLS = [
    ("jeffreys", "laplace-vb"),
    ("jeffreys weights", "laplace-vb"),
    ("dnw", "dirichlet-byy"),
    ("dirichlet", "dirichlet-byy"),
    ("free mean", "predictive-byy"),
    ("dnw", "minibatch-byy"),
]
OWN_CELLS = [*product(["own conjugate"], OBJECTIVES), ("own general", "vb"), ("own family", "vb")]
OWN_CELLS += [("own autodiff", "vb")]
EXTRA_CELLS = [
    ("regression", "vb"),
    ("regression", "byy"),
    ("t regression", "map"),
    ("errors", "vb"),
    ("errors", "mml"),
    ("groups", "vb"),
    ("groups", "map"),
    ("groups", "byy"),
    ("groups, sticks", "vb"),
]
CELLS = [*product(MODELS, OBJECTIVES), *PAPER_CELLS, *OWN_CELLS, *EXTRA_CELLS]
CELLS += [*product(OF_KINDS, ["vb"]), ("counts", "byy"), ("categories", "mml"), ("mixed", "map")]

X, Z = blobs(150, seed=3)
X[:, 1] += 0.3 * X[:, 0]
OVERLAPPING = blobs(240, [[0, 0], [3, 0.5], [1, 3.5]], seed=4, df=8)[0]
COUNTS = np.random.default_rng(3).poisson(np.array([[3, 30], [30, 3], [40, 40]])[Z])
OVERLAPPING_COUNTS = np.random.default_rng(4).poisson(np.array([[3, 8], [8, 3], [9, 9]])[Z])
FLAGS = np.random.default_rng(5).integers(2, size=(240, 4))
CODES = Z[:, None] / 2 + 2 * FLAGS[:150]
OVERLAPPING_CODES = np.where(
    FLAGS[90:], Z[:, None], np.random.default_rng(6).integers(3, size=(150, 4))
)
#: Clear rows and overlapping ones, where those are not `X` and `OVERLAPPING`.
OTHER_ROWS = {
    "own family": (COUNTS, OVERLAPPING_COUNTS),
    "own autodiff": (COUNTS, OVERLAPPING_COUNTS),
    "counts": (COUNTS, OVERLAPPING_COUNTS),
    "categories": (CODES, OVERLAPPING_CODES),
    "mixed": (np.c_[X, FLAGS[:150, 0]], np.c_[OVERLAPPING, FLAGS[:, 0]]),
}

pytestmark = pytest.mark.usefixtures("poisson_family")


@pytest.fixture(scope="module")
def poisson_family():
    with own_family.registered():
        yield


def normal_wishart(rows, is_conjugate):
    """A user's model whose prior is on the scale of `rows`, whichever rows it is fitted to."""
    centre, scatter = rows.mean(0), np.diag(rows.var(0)) / 4

    def model(x, n_components):
        weights = own_models.dirichlet(n_components)
        with numpyro.plate("components", n_components):
            precisions = numpyro.sample("precisions", dist.Wishart(4.0, rate_matrix=scatter))
            held = 0.05 * (precisions if is_conjugate else np.linalg.inv(scatter))
            means = numpyro.sample("means", dist.MultivariateNormal(centre, precision_matrix=held))
        own_models.observe(x, weights, dist.MultivariateNormal(means, precision_matrix=precisions))

    return model


def negative_binomial(x, n_components):
    weights = own_models.dirichlet(n_components)
    means = numpyro.sample("means", dist.LogNormal(2, 3).expand([n_components, 2]).to_event(2))
    own_models.observe(x, weights, dist.NegativeBinomial2(means, 100.0).to_event(1))


def model_for(name, rows):
    if name == "own autodiff":
        return negative_binomial
    if name == "own family":
        return own_family.example()["model"]
    if name in ("own conjugate", "own general"):
        return normal_wishart(rows.astype(float), is_conjugate=name == "own conjugate")
    return (MODELS | WITH_EXTRAS | OF_KINDS)[name]


def extras(name, x, unit=1.0):
    """Extras that follow from each row, so that they repeat and move with it."""
    unrelated = np.sin(1000 * x)
    if name.startswith("groups"):
        return {"groups": unrelated[:, 0] > 0}
    if name == "errors":
        return {"errors": (0.3 + 0.3 * unrelated) * unit}
    return {"covariates": unrelated[:, :1]} if name in WITH_EXTRAS else {}


def clear_rows(name):
    return OTHER_ROWS[name][0] if name in OTHER_ROWS else X


def every_cell(but=()):
    """Run a test on each pair of a model and an objective, but for those named."""
    cells = [cell for cell in CELLS if not set(cell) & set(but)]
    return pytest.mark.parametrize(("name", "objective"), cells)


def limit(name):
    """The general and autodiff routes compile for each K, so they are given the right one."""
    return {"n_components": 3} if name in ("own general", "own autodiff") else {"max_components": 4}


@cache
def reference(name, objective):
    x = clear_rows(name)
    return ppmix.fit(x, model_for(name, x), objective, **limit(name), **extras(name, x))


# Laplace VB's M-step maximises another objective, and minibatches take a noisy walk.
@every_cell(but=["laplace-vb", "minibatch-byy"])
def test_the_objective_never_falls_and_converged_means_converged(name, objective):
    x = OTHER_ROWS[name][1] if name in OTHER_ROWS else OVERLAPPING
    model, options = model_for(name, x), {"n_components": 3, "init": x[:3]} | extras(name, x)
    fit = ppmix.fit(x, model, objective, **options)
    long = ppmix.fit(x, model, objective, **options, tol=0, max_iter=250)
    assert len(long.history) == long.n_iter == 250
    assert np.diff(long.history).min() > -1e-8
    assert np.diff(fit.history).min() > -1e-8
    assert fit.converged and fit.history[-1] > long.history[-1] - 1


@every_cell()
def test_clear_clusters_are_found(name, objective):
    x, fit = clear_rows(name), reference(name, objective)
    assert fit.n_components == 3
    centres = np.array([x[j == Z].mean(0) for j in range(3)])
    place = cdist(centres, fit.means).argmin(1)
    np.testing.assert_array_equal(fit.predict(x, **extras(name, x)), place[Z])
    np.testing.assert_allclose(fit.means[place], centres, atol=0.2)
    np.testing.assert_allclose(fit.weights, 1 / 3, atol=0.02)
    assert fit.weights.sum() + fit.noise_weight == pytest.approx(1)
    assert np.linalg.eigvalsh(fit.covariances).min() > 0.1
    assert max(fit.path, key=fit.path.get) == 3


# Counts and levels have no units.
@every_cell(but=OTHER_ROWS)
def test_units_offsets_and_float32_do_not_matter(name, objective):
    unit = np.array([1e-6, 1e-6 if name == "spherical" else 1e4])
    moved = ((X + np.array([100, -30])) * unit).astype(np.float32)
    given = extras(name, X, unit)
    fit = ppmix.fit(moved, model_for(name, moved), objective, **limit(name), **given)
    same = reference(name, objective)
    np.testing.assert_array_equal(fit.predict(moved, **given), same.predict(X, **extras(name, X)))
    np.testing.assert_allclose(fit.covariances / np.outer(unit, unit), same.covariances, atol=0.01)
    assert fit.means.dtype == np.float64
    if same.log_evidence is not None:
        assert fit.elbo + len(X) * np.log(unit).sum() == pytest.approx(same.elbo, abs=0.02)


@every_cell()
def test_weights_equal_repeats_in_any_order_on_every_run(name, objective, rng):
    x = clear_rows(name)
    model, weight = model_for(name, x), rng.integers(0, 4, len(x))
    repeated = rng.permutation(np.repeat(x, weight, axis=0))
    one = ppmix.fit(x, model, objective, sample_weight=weight, **limit(name), **extras(name, x))
    other = ppmix.fit(repeated, model, objective, **limit(name), **extras(name, repeated))
    assert one.history[-1] == pytest.approx(other.history[-1], abs=1e-6)
    np.testing.assert_allclose(one.means, other.means, atol=1e-6)
    np.testing.assert_allclose(one.weights, other.weights, atol=1e-6)


def test_the_users_models_take_the_routes_that_they_stand_for():
    assert own_models.routes(reference("own conjugate", "vb"))["components"] == "closed form"
    assert own_models.routes(reference("own general", "vb"))["components"] != "closed form"


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("n", [300, MANY])
def test_a_seed_repeats_exactly_and_another_keeps_the_order(objective, n):
    x = blobs(n)[0]
    first, again, other = (ppmix.fit(x, objective=objective, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.history, again.history)
    np.testing.assert_array_equal(first.covariances, again.covariances)
    np.testing.assert_allclose(first.means, other.means, atol=1e-2)


def test_starved_sticks_do_not_lower_the_message_length():
    fit = ppmix.fit(X, MODELS["sticks"], "mml", n_components=6, tol=0, max_iter=40)
    assert np.diff(fit.history).min() > -1e-6
