"""Every fit is a stationary point of an independently written objective, and climbs to it."""

import numpy as np
import pytest
from objective_formulas import eq23, eq30, eq37, log_gaussians, standard, value_and_gradient
from support import blobs

import ppmix
from ppmix.models import dirichlet, dnw, flat, jeffreys, student_t
from ppmix.objectives import DirichletBYY, LaplaceVB, PredictiveBYY

# Unequal clusters that overlap, so that no term of an objective is idle.
CENTRES = np.array([[0, 0], [0, 0], [4.4, 0.3], [2, 4.3]])
SHAPES = np.array([[[1, 0.4], [0, 0.7]]] * 2 + [[[0.8, -0.3], [0, 1.1]], [[1.4, 0], [0, 0.6]]])
N, D, K = 240, 2, 3
STATIONARY = 2e-3


def rows(df=None):
    x, z = blobs(N, np.zeros((4, D)), df=df)
    return CENTRES[z] + np.einsum("ni,nij->nj", x, SHAPES[z])


X, HEAVY = rows(), rows(df=4)
NOISY = np.r_[X[:210], np.random.default_rng(1).uniform(-9, 13, (30, D))]
PAPER = {"concentration": 0.25, "mean_precision": 1.0, "dof": D + 1.0, "scatter": 1.0}

CELLS = {
    "flat": flat(),
    "jeffreys weights": jeffreys(weights_only=True),
    "dirichlet": dirichlet(),
    "jeffreys": jeffreys(),
    "dnw fixed": dnw(**PAPER),
    "dnw": dnw(learn="diagonal"),
    "dnw shared": dnw(mean="shared", learn="full"),
    "dnw free": dnw(mean="free", learn="full"),
}
VARIANTS = {
    **{name: (dnw(covariance=name), X) for name in ("diag", "spherical", "tied")},
    "learned df": (student_t(), HEAVY),
    "fixed df": (student_t(df=4), HEAVY),
    "diag with learned df": (student_t(covariance="diag"), HEAVY),
    "tied with fixed df": (student_t(df=4, covariance="tied"), HEAVY),
    "sticks": (dnw(1.0, weights="stick_breaking"), X),
    "rounded": (dnw(resolution=1.0), X.round()),
    "noise": (dnw(noise=True), NOISY),
    "jeffreys with noise": (jeffreys(noise=True), NOISY),
}


def converged(x, model, objective):
    fit = ppmix.fit(x, model, objective, n_components=K, init=CENTRES[1:], tol=1e-11)
    assert fit.converged
    return fit


def declared(model, objective, fit, x):
    """The constants of `standard` that a model and an objective stand for."""
    name, noise = getattr(model, "name", "dnw"), model.noise
    full_jeffreys = name == "jeffreys" and not model.weights_only
    normal_means = name == "dnw" and not (isinstance(model.mean, str) and model.mean == "free")
    guide, vb, mml = fit.declaration.guide, objective == "vb", objective == "mml"
    sticks = getattr(model, "weights", None) == "stick_breaking"
    coupled = full_jeffreys and not mml
    own = {"flat": 1, "jeffreys": (1 + coupled * (D + D * (D + 1) / 2)) / 2}.get(name)
    own = own or model.concentration or guide.factor("weights").concentration.item()
    tails = guide.factor("tails") if fit.df is not None else None
    return {
        "concentration": np.r_[[own] * K, [0.5 if name == "jeffreys" else own] * noise],
        "proper_weights": name in ("dirichlet", "dnw") and not sticks,
        "sticks": sticks,
        "resolution": 0 if model.resolution == "auto" else model.resolution,
        "proper_precisions": name == "dnw",
        "proper_means": normal_means,
        "means_follow_precisions": normal_means or full_jeffreys,
        "q_weights": vb and name != "flat",
        "q_precisions": vb and (name == "dnw" or full_jeffreys),
        "q_means": vb and (normal_means or full_jeffreys),
        "coded_weights": mml and name != "flat",
        "coded_components": mml and (name == "dnw" or full_jeffreys),
        "harmony": objective == "byy",
        "learned_df": tails is not None and model.df is None,
        "df_rate": tails.shape_prior[1] / 2 if hasattr(tails, "shape_prior") else 1.0,
        "log_background": guide.observation.noise.log_density(np, x) if noise else np.zeros(N),
    }


def fitted_point(fit):
    """The arguments of `standard`. Those that a cell lacks get a value that it ignores."""
    guide = fit.declaration.guide
    prior = guide.factor("components")
    q = prior.q
    counts = guide.factor("weights").q.concentration
    if counts is None:
        counts = np.r_[guide.components().weight, [fit.noise_weight] * bool(fit.noise_weight)]
    at = {
        "log_counts": np.log(counts),
        "means": q.mean,
        "roots": np.linalg.cholesky(q.precision),
        "log_dof": np.full(q.log_det.shape, 3.0) if q.dof is None else np.log(q.dof),
        "log_certainty": np.zeros(K) if q.mean_precision is None else np.log(q.mean_precision),
        "mean": prior.mean,
        "log_mean_precision": np.log(np.max(prior.mean_precision or 1.0)),
        "dof": prior.dof,
        "scatter": prior.scatter,
    }
    return at if fit.df is None else at | {"log_df": np.log(fit.df)}


def without_held(gradient, fit):
    """Drop the hyper-parameters that are held, or that press against a cap."""
    prior, gradient = fit.declaration.guide.factor("components"), dict(gradient)
    for name, key in [(n, n) for n in ("mean", "dof", "scatter")] + [
        ("mean_precision", "log_mean_precision")
    ]:
        slope, how = gradient.pop(key, None), prior.learned.get(name)
        if how is None:
            continue
        if name == "scatter" and len(how.shape) < 2:
            slope = np.diagonal(slope, axis1=-2, axis2=-1)
        if not (np.all(getattr(prior, name) == how.high) and slope > 0):
            gradient[key] = slope
    return gradient


def steepest(gradient):
    return max(np.abs(slope).max() for slope in gradient.values())


def assert_climbed(fit, value, gradient):
    assert steepest(gradient) < STATIONARY, gradient
    assert fit.history[-1] == pytest.approx(value, abs=1e-7)
    assert np.diff(fit.history).min() > -1e-8
    assert fit.history[-1] > fit.history[0] + 1e-4


def check(model, objective, x):
    fit = converged(x, model, objective)
    given = declared(model, objective, fit, x)
    value, gradient = value_and_gradient(standard, fitted_point(fit), given, x)
    if not given["learned_df"]:
        gradient.pop("log_df", None)
    assert_climbed(fit, value, without_held(gradient, fit))
    return fit


@pytest.mark.parametrize("objective", ["map", "mml", "byy", "vb"])
@pytest.mark.parametrize("cell", CELLS)
def test_the_papers_cells(cell, objective):
    fit = check(CELLS[cell], objective, X)
    has_bound = objective == "vb" and cell in ("jeffreys", "dnw fixed", "dnw", "dnw shared")
    assert fit.elbo == (fit.history[-1] if has_bound else None)
    assert (fit.log_evidence is not None) == (has_bound and cell != "jeffreys")


@pytest.mark.parametrize("objective", ["map", "mml", "byy"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_structures_and_families(variant, objective):
    model, x = VARIANTS[variant]
    check(model, objective, x)


@pytest.mark.parametrize("other", ["mml", "byy"])
def test_one_objectives_optimum_is_not_anothers(other):
    fit = converged(X, CELLS["dnw fixed"], "map")
    given = declared(CELLS["dnw fixed"], other, fit, X)
    _, gradient = value_and_gradient(standard, fitted_point(fit), given, X)
    assert steepest(without_held(gradient, fit)) > 100 * STATIONARY


@pytest.mark.parametrize("weights_only", [False, True])
def test_eq23_is_stationary_in_the_assignments_and_takes_maps_m_step(weights_only):
    fit = converged(X, jeffreys(weights_only), LaplaceVB())
    full, n, floor = not weights_only, fit.counts, np.diag(10 * fit.data.floor)
    shift, precisions = (full * 5 - 1) / 2, np.linalg.inv(fit.covariances)
    logits = np.asarray(log_gaussians(X, fit.means, precisions), float) + np.log(fit.weights)
    logits -= 1 / (2 * (n + shift)) + full * (D / (2 * n) + D * (D + 1) / (4 * (n - D)))
    given = {"full": full, "weights": fit.weights, "means": fit.means}
    given |= {"precisions": precisions, "floor": floor}
    value, gradient = value_and_gradient(eq23, {"assignments": logits}, given, X)
    assert steepest(gradient) < 1e-5
    assert fit.history[-1] == pytest.approx(value, abs=1e-6)

    r = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    offsets = X[:, None] - fit.means
    scatter = np.einsum("nk,nki,nkj->kij", r, offsets, offsets) + floor
    np.testing.assert_allclose(fit.weights, (n + shift) / (n + shift).sum(), atol=1e-5)
    np.testing.assert_allclose(fit.means, r.T @ X / n[:, None], atol=1e-4)
    np.testing.assert_allclose(fit.covariances, scatter / (n - full * D)[:, None, None], atol=1e-4)
    assert fit.elbo is None


def with_last_state(x, model, objective):
    """A fit, and the state before its components were sorted, which holds the Yang's weights."""
    states = []

    class Watched(type(objective)):
        def step(self, state, sweep):
            states.append(super().step(state, sweep))
            return states[-1]

    return converged(x, model, Watched(objective.learn)), states[-1]


def weights_point(weights):
    return {
        "yang": np.log(weights.yang),
        "ying": np.log(weights.ying),
        "log_strength": np.log(weights.strength),
    }


def without_held_weights(gradient, weights, learn):
    if learn:
        assert np.ptp(weights.yang) > 0.1
        capped = weights.strength == N and gradient["log_strength"] > 0
        return {k: v for k, v in gradient.items() if not (k == "log_strength" and capped)}
    np.testing.assert_allclose(weights.strength * weights.yang, 0.25)
    return {k: v for k, v in gradient.items() if k not in ("yang", "log_strength")}


@pytest.mark.parametrize("learn", [False, True])
def test_eq30(learn):
    fit, state = with_last_state(X, dirichlet(), DirichletBYY(learn))
    weights, at = state.memo[1], state.stats.at
    point = weights_point(weights) | {"means": at.mean}
    point["roots"] = np.linalg.cholesky(at.precision[:, 0])
    value, gradient = value_and_gradient(eq30, point, {"floor": np.diag(10 * fit.data.floor)}, X)
    assert_climbed(fit, value, without_held_weights(gradient, weights, learn))
    np.testing.assert_allclose(np.sort(fit.weights), np.sort(weights.ying))


@pytest.mark.parametrize(
    ("options", "learn"),
    [
        ({"learn": "full"}, True),
        ({"learn": "diagonal"}, True),
        ({"scatter": 6.0}, True),
        ({"scatter": 4.0, "dof": 8.0}, False),
    ],
)
def test_eq37(options, learn):
    fit, state = with_last_state(X, dnw(0.25, mean="free", **options), PredictiveBYY(learn))
    weights, prior = state.memo[1][0], state.guide.factor("components")
    point = weights_point(weights) | {"dof": prior.dof, "scatter": prior.scatter[0, 0]}
    point["means"] = prior.q.mean
    point["roots"] = np.linalg.cholesky(prior.q.precision[:, 0] / prior.q.dof[:, :, None])
    value, gradient = value_and_gradient(eq37, point, {}, X)
    gradient = without_held(without_held_weights(gradient, weights, learn), fit)
    assert_climbed(fit, value, gradient)
    assert fit.elbo is None
