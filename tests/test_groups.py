"""Components that groups share, with weights for each group."""

from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import Trace_ELBO
from scipy.integrate import quad
from scipy.optimize import approx_fprime
from scipy.special import digamma, gammaln, softmax
from scipy.stats import beta
from support import MANY, TRIANGLE, exact_evidence, with_holes

import ppmix
from ppmix._sweep import bodies, slabs
from ppmix._sweep.data_pass import DataPass
from ppmix.data.rows import Rows
from ppmix.guides import hierarchy
from ppmix.guides.hierarchy import Hierarchy, Table
from ppmix.models import DNW, dnw, flat, student_t


def grouped(weights, sizes, centres=TRIANGLE, seed=0):
    """Unit clusters with these weights in each group; the rows' groups and their clusters."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(weights)), sizes))
    z = (np.cumsum(weights, 1)[groups, :-1] < rng.random((len(groups), 1))).sum(1)
    centres = np.asarray(centres, dtype=float)
    return centres[z] + rng.standard_normal((len(z), centres.shape[1])), groups, z


# In the order of the fit, which is by the first column.
SHARES = np.array([[0.7, 0.0, 0.3], [0.2, 0.5, 0.3]])
X, CODES, Z = grouped(SHARES, [600, 300], TRIANGLE[[0, 2, 1]])
GROUPS = np.array(["control", "=case"])[CODES]
COUNTED = np.array([np.bincount(Z[g == CODES], minlength=3) / np.sum(g == CODES) for g in (0, 1)])


@pytest.fixture(scope="module")
def fit():
    return ppmix.fit(X, groups=GROUPS)


def test_each_group_has_its_own_weights_and_may_lack_a_component(fit):
    assert fit.n_components == 3
    np.testing.assert_allclose(fit.group_weights["control"], COUNTED[0], atol=0.003)
    np.testing.assert_allclose(fit.group_weights["=case"], COUNTED[1], atol=0.005)
    np.testing.assert_allclose(fit.weights, np.bincount(Z) / len(Z), atol=0.002)
    assert fit.log_evidence > ppmix.fit(X, n_components=3).log_evidence + 100
    assert fit.clusters().n_clusters == 3


def test_a_row_is_scored_with_its_groups_weights_or_else_the_populations(fit):
    x = np.array([[2.0, 3.5], [6.0, 3.5], [4.0, 0.0]])
    for name, weights in fit.group_weights.items():
        expected = fit.density.reweighted(weights).score_samples(x)
        np.testing.assert_allclose(fit.score_samples(x, groups=[name] * 3), expected)
    unknown = fit.density.reweighted(fit.weights).score_samples(x)
    np.testing.assert_allclose(fit.score_samples(x, groups=["new"] * 3), unknown)
    np.testing.assert_allclose(fit.score_samples(x), unknown)
    equal = fit.predict_proba(x, "equal", groups=["control"] * 3)
    np.testing.assert_allclose(equal, fit.predict_proba(x, "equal"))


def test_new_rows_follow_their_groups(fit):
    names = np.repeat(["control", "=case"], 1500)
    model = handlers.substitute(fit.model, fit.declaration.guide.values())

    def draw(key):
        return handlers.trace(handlers.seed(model, key)).get_trace(groups=names)["x"]["value"]

    drawn = jax.jit(draw)(jax.random.PRNGKey(0))
    for x in (fit.sample(3000, seed=0, groups=names), np.asarray(drawn)):
        found = [np.bincount(z, minlength=3) / 1500 for z in fit.predict(x).reshape(2, -1)]
        np.testing.assert_allclose(found, COUNTED, atol=0.08)


def test_a_saved_fit_keeps_its_groups(fit, tmp_path):
    fit.save(tmp_path / "fit")
    loaded = ppmix.load(tmp_path / "fit")
    np.testing.assert_equal(loaded.group_weights, fit.group_weights)
    scores = (each.score_samples(X, groups=GROUPS) for each in (loaded, fit))
    np.testing.assert_array_equal(*scores)


def test_one_component_has_the_exact_evidence():
    prior = {"mean": np.zeros(2), "mean_precision": 0.1, "dof": 4.5, "scatter": np.eye(2)}
    fit = ppmix.fit(X, dnw(**prior), groups=GROUPS, n_components=1)
    assert fit.log_evidence == pytest.approx(exact_evidence(X, **prior), abs=1e-8)


@pytest.mark.parametrize(
    "model",
    [
        student_t(4, noise=True, covariance="diag"),
        dnw(weights="stick_breaking", concentration=3.0, noise=True, covariance="diag"),
    ],
    ids=["dirichlet", "sticks"],
)
def test_the_elbo_is_numpyros(model):
    weights = np.random.default_rng(0).dirichlet([4, 4], 5)
    x, groups, _ = grouped(weights, 20, [[0, 0], [3, 1]])
    fit = ppmix.fit(x, model, groups=groups, n_components=2, labels=["a"] + [None] * 99)

    def one(key):
        return -Trace_ELBO().loss(key, {}, fit.model, fit.guide, x, explicit=True, groups=groups)

    with jax.enable_x64(True):
        keys = jax.random.split(jax.random.PRNGKey(0), 2000)
        values = np.asarray(jax.jit(lambda keys: jax.lax.map(one, keys))(keys))
    error = values.std() / np.sqrt(len(values))
    assert error < 0.15 and fit.elbo == pytest.approx(values.mean(), abs=4 * error)


@pytest.mark.parametrize("alpha", [0.3, 8.0, 3000.0])
def test_the_weights_part_of_the_elbo_against_quadrature(alpha):
    counts = np.array([[30.0, 0.0, 4.5], [1.0, 12.0, 0.2]])
    table = Table(counts, counts.sum(0), np.full(2, 2.0), True)
    q = Hierarchy(table, np.array([0.8, 0.2]), np.full(3, alpha))
    log = digamma(q.concentration) - digamma(q.concentration.sum(0))
    base = beta(*q.base)

    def log_prior(b):
        own = alpha * np.array([b, 1 - b])
        of_groups = 3 * (gammaln(alpha) - gammaln(own).sum()) + (own - 1) @ log.sum(1)
        return of_groups + beta.logpdf(b, 2, 2)

    expected = quad(lambda b: base.pdf(b) * log_prior(b), *base.ppf([1e-13, 1 - 1e-13]))[0]
    entropy = base.entropy() + beta(*q.concentration).entropy().sum()
    assert q.value == pytest.approx((counts * log).sum() + expected + entropy, abs=1e-6)


@pytest.mark.parametrize("concentration", [3.0, 60.0])
def test_it_learns_how_alike_the_groups_are(concentration):
    weights = np.random.default_rng(1).dirichlet(concentration * np.array([0.5, 0.3, 0.2]), 100)
    x, groups, _ = grouped(weights, 40)
    fit = ppmix.fit(x, groups=groups, n_components=3, init=TRIANGLE)
    learned = fit.hyper_parameters["group_concentration"]
    np.testing.assert_allclose(np.log(learned), np.log(concentration), atol=0.5)


def test_a_thousand_alike_groups_cost_no_component():
    x, groups, _ = grouped(np.tile([0.6, 0.3, 0.1], (1000, 1)), 4, TRIANGLE / 2, seed=2)
    fit = ppmix.fit(x, groups=groups, max_components=5)
    assert fit.n_components == 3
    assert fit.log_evidence > ppmix.fit(x, n_components=3).log_evidence - 20


def test_a_component_of_one_small_group_is_found_beside_a_large_one():
    weights = np.vstack([np.tile([0.0, 0.6, 0.4], (150, 1)), [0.7, 0.2, 0.1]])
    x, groups, z = grouped(weights, [200] * 150 + [100], [[-2.5, 0], [0, 0], [8, 0]], seed=3)
    fit = ppmix.fit(x, groups=groups)
    assert fit.n_components == 3
    assert fit.group_weights[150][0] == pytest.approx(np.mean(z[groups == 150] == 0), abs=0.15)
    assert max(fit.group_weights[g][0] for g in range(150)) < 0.01


@pytest.mark.parametrize("kind", ["in runs", "with gaps", "too small for runs"])
def test_the_compiled_pass_sums_as_numpy_does(kind, monkeypatch):
    if kind == "too small for runs":
        monkeypatch.setattr(DataPass, "_has_runs", False)
    weights = np.random.default_rng(0).dirichlet(np.ones(3), 7)
    x, groups, _ = grouped(weights, MANY // 7, TRIANGLE / 3)
    fit = ppmix.fit(x[:300], dnw(noise=True), groups=groups[:300], n_components=3, init=TRIANGLE)
    guide = fit.declaration.guide
    groups = np.random.default_rng(0).permutation(groups)
    x[::5, 0] = np.nan if kind == "with gaps" else 0
    rows = Rows(x, 1.0 + groups % 2, extras={"groups": groups.astype(np.int32)})
    passes = [DataPass(rows, guide.observation, layout) for layout in (None, slabs.EAGER)]
    compiled, eager = (data(guide.components()) for data in passes)
    assert passes[0]._has_runs == (kind != "too small for runs")
    np.testing.assert_allclose(*(data.each_row(compiled.at, bodies.log_density) for data in passes))
    np.testing.assert_allclose(compiled.group_share, eager.group_share, rtol=1e-9)
    np.testing.assert_allclose(eager.group_share.sum(0), np.bincount(groups, rows.weight))
    assert compiled.value == pytest.approx(eager.value, rel=1e-12)


@pytest.mark.parametrize(
    ("model", "objective"),
    [
        (dnw(), "map"),
        (flat(), "vb"),
        (dnw(covariance="factor"), "vb"),
        (dnw(noise=True), "vb"),
        (dnw(noise=True), "byy"),
    ],
)
def test_other_models_and_objectives_with_missing_cells(model, objective):
    x = with_holes(X, 0.02)
    fit = ppmix.fit(x, model, objective, groups=GROUPS, max_components=4)
    np.testing.assert_allclose(fit.group_weights["=case"], COUNTED[1], atol=0.03)


def test_a_stick_breaking_base(tmp_path):
    fit = ppmix.fit(X, dnw(weights="stick_breaking"), groups=GROUPS, max_components=4)
    assert fit.routes["weights"] == "closed form (GroupSticks)"
    largest_first = np.argsort(-np.bincount(Z))
    np.testing.assert_allclose(fit.group_weights["=case"], COUNTED[1, largest_first], atol=0.005)
    fit.save(tmp_path / "fit")
    low, high = ppmix.load(tmp_path / "fit").intervals().parameters["sticks"].T
    assert ((low < fit.parameters["sticks"]) & (fit.parameters["sticks"] < high)).all()


def test_the_slope_of_a_stick_breaking_prior_is_scipys():
    table = Table(None, None, np.array([1.0, 1, 1, 2.5]), True, np.tile([1, 2.5], (3, 1)))

    def log_prior(log):
        m = softmax(log)
        v = (m / np.cumsum(m[::-1])[::-1])[:-1]
        return (beta.logpdf(v, 1, 2.5) + np.log(v * (1 - v))).sum()

    m = np.array([0.5, 0.1, 0.3, 0.1])
    slope = table.prior_slope(m)
    expected = approx_fprime(np.log(m), log_prior)
    np.testing.assert_allclose(slope - m * slope.sum(), expected, atol=1e-6)


def test_any_other_prior_on_the_weights_goes_by_autodiff():
    class LogisticNormal(DNW):
        def _sample_weights(self, size):
            logits = numpyro.sample("logits", dist.Normal(0.0, 1.0).expand((size,)).to_event(1))
            return jax.nn.softmax(logits)

    model = LogisticNormal(covariance="spherical", learn=False)
    fit = ppmix.fit(X, model, groups=GROUPS, n_components=3, init=Z)
    assert fit.routes["weights"].startswith("autodiff")
    found = fit.group_weights["=case"][np.argsort(fit.means[:, 0])]
    np.testing.assert_allclose(found, COUNTED[1], atol=0.02)


def test_steps_that_wait_end_where_eager_ones_do(monkeypatch):
    weights = np.random.default_rng(4).dirichlet([8, 5, 3], 60)
    x, groups, _ = grouped(weights, 30, TRIANGLE / 2.5)
    fit = partial(ppmix.fit, x, groups=groups, n_components=3, init=TRIANGLE / 2.5, tol=1e-5)
    waited = fit()
    monkeypatch.setattr(hierarchy, "_MOST_WAITED", 0)
    assert waited.elbo == pytest.approx(fit().elbo, abs=0.01)


def test_streamed_rows_give_the_same_fit(fit):
    streamed = ppmix.fit(lambda: iter(np.array_split(X, 4)), groups=GROUPS)
    assert streamed.elbo == pytest.approx(fit.elbo, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "mml"}, "'mml' cannot fit groups="),
        ({"objective": "dirichlet-byy"}, "'dirichlet-byy' cannot fit groups="),
    ],
)
def test_what_has_no_weights_by_group_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ppmix.fit(X, groups=GROUPS, **options)
